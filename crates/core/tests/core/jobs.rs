use muster_core::config::ForgeKind::{Gitea, Github};
use muster_core::model::job::JobState::{Done, Queued, Running, Waiting};
use muster_core::model::job::{Job, JobObservation, JobState, NeedsRefresh, Source};
use muster_core::model::repo::{Repo, RepoInfo};
use muster_core::time::Time;

use crate::strings;

pub fn job(id: u64, repo: &str, labels: &[&str], state: JobState, at: Time) -> Job {
    let repo = Repo::new(repo).unwrap();
    let labels = strings(labels);
    let observation = JobObservation {
        id,
        run_id: 1,
        repo,
        name: "build".into(),
        labels,
        state,
        runner: None,
        conclusion: None,
        started_at: None,
        created_at: None,
    };
    let repo = RepoInfo { id: None, name: observation.repo.clone(), public: false };
    Job::new(observation, &repo, Source::Webhook, at)
}

fn at(state: JobState, second: i64) -> Job {
    job(1, "acme/widgets", &["ecs"], state, Time::from_epoch_seconds(second))
}

#[test]
fn only_a_jobs_first_queued_is_believed() {
    assert!(at(Waiting, 0).accepts(Queued));
    let gated = at(Queued, 0).corrected(&at(Waiting, 40), Github, Time(40_000));
    assert_eq!(gated.state, Waiting);
    assert!(!gated.accepts(Queued) && gated.is_contradicted_by(&at(Queued, 50), Github));
}

#[test]
fn a_late_queued_is_doubted_only_where_ids_are_reused() {
    assert!(!at(Done, 0).is_contradicted_by(&at(Queued, 1), Github));
    assert!(at(Done, 0).is_contradicted_by(&at(Queued, 1), Gitea));
    assert_eq!(at(Done, 0).corrected(&at(Queued, 1), Gitea, Time(1000)).state, Queued);
}

#[test]
fn githubs_trailing_api_does_not_undo_a_start() {
    assert_eq!(at(Running, 0).corrected(&at(Queued, 5), Github, Time(5000)).state, Running);
    assert_eq!(
        at(Running, 0).corrected(&at(Queued, 90), Github, Time(90_000)).state,
        Queued,
        "a real requeue"
    );
    assert_eq!(at(Done, 0).corrected(&at(Queued, 90), Github, Time(90_000)).state, Done);
}

#[test]
fn one_early_read_does_not_settle_an_approval() {
    let approved =
        Job { needs_refresh: Some(NeedsRefresh { since: Time(0), hinted: Queued }), ..at(Waiting, 0) };
    assert!(approved.corrected(&at(Waiting, 1), Github, Time(1000)).needs_refresh.is_some());
    assert!(approved.corrected(&at(Queued, 20), Github, Time(20_000)).needs_refresh.is_none());
    assert!(approved.corrected(&at(Waiting, 31), Github, Time(31_000)).needs_refresh.is_none());
}

#[test]
fn a_job_that_answered_404_for_a_while_comes_back() {
    let record = at(Queued, 0);
    let gone = record.corrected(
        &Job::new(record.as_vanished(), &record.repo_info(), Source::Scan, Time(1)),
        Github,
        Time(1),
    );
    assert!(gone.is_presumed_over() && !gone.is_live());
    let back = gone.corrected(&at(Queued, 2), Github, Time(2000));
    assert_eq!((back.state, back.conclusion), (Queued, None));
}
