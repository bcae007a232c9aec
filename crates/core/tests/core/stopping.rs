//! Stopping a task can end a job, so Muster stops one only on evidence that it is safe or necessary.

use muster_core::config::ForgeKind::{self, Gitea, Github};
use muster_core::model::job::{JobObservation, JobState};
use muster_core::planner::stop::StopReason::{self, JobOver, NeverStarted, PastTimeLimit, Retired, Revoked};
use muster_core::planner::stop::{Evidence, Removal, RunningJobs, TaskPhase, may_stop};
use muster_core::time::Time;

use crate::jobs::job;

const REASONS: [StopReason; 5] = [NeverStarted, JobOver, Retired, Revoked, PastTimeLimit];

fn reasons_allowed(forge: ForgeKind, evidence: &Evidence) -> Vec<StopReason> {
    REASONS.into_iter().filter(|reason| may_stop("ours", *reason, evidence, forge.capabilities())).collect()
}

fn own_job(state: JobState, runner: Option<&str>) -> Option<JobObservation> {
    Some(JobObservation {
        runner: runner.map(String::from),
        ..job(1, "acme/a", &[], state, Time(0)).as_observation()
    })
}

#[test]
fn a_task_that_ecs_does_not_show_or_is_already_stopping_is_left_alone() {
    for (forge, task) in [(Github, None), (Gitea, None), (Github, Some(TaskPhase::Stopping))] {
        let evidence = Evidence {
            task,
            removal: Some(Removal::Gone),
            running_jobs: Some(RunningJobs::ExcludeRunner),
            own_job: own_job(JobState::Done, None),
        };
        assert_eq!(reasons_allowed(forge, &evidence), []);
    }
}

#[test]
fn on_github_a_running_task_is_stopped_early_only_if_it_is_deregistered_and_no_running_job_names_it() {
    for (removal, running_jobs, allowed) in [
        (None, Some(RunningJobs::ExcludeRunner), false),
        (Some(Removal::Busy), Some(RunningJobs::ExcludeRunner), false),
        (Some(Removal::Gone), None, false),
        (Some(Removal::Gone), Some(RunningJobs::IncludeRunner), false),
        (Some(Removal::Gone), Some(RunningJobs::ExcludeRunner), true),
        (Some(Removal::Gone), Some(RunningJobs::Unlistable), true),
    ] {
        let own_job = own_job(JobState::Done, Some("ours"));
        let evidence = Evidence { task: Some(TaskPhase::Running), removal, running_jobs, own_job };
        let expected = if allowed { vec![JobOver, Retired, PastTimeLimit] } else { vec![PastTimeLimit] };
        assert_eq!(reasons_allowed(Github, &evidence), expected, "{evidence:?}");
    }
}

#[test]
fn on_gitea_a_job_is_over_for_its_runner_only_if_the_api_shows_it_ended_or_elsewhere() {
    for (own_job, is_over) in [
        (None, false),
        (own_job(JobState::Waiting, None), false),
        (own_job(JobState::Running, None), false),
        (own_job(JobState::Running, Some("ours")), false),
        (own_job(JobState::Running, Some("another")), true),
        (own_job(JobState::Done, Some("ours")), true),
    ] {
        let evidence = Evidence { task: Some(TaskPhase::Running), own_job, ..Evidence::default() };
        assert_eq!(reasons_allowed(Gitea, &evidence).contains(&JobOver), is_over, "{evidence:?}");
    }
}
