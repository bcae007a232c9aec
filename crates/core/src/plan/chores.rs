//! Work other than launching: finding out, finishing what others left, and tidying up.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use super::fleet::{Fleet, Member, Role};
use super::gate::{api_closed_until, spend_points};
use super::queue::Queue;
use super::{Input, LAUNCH_CLAIM, Plan};
use crate::allowance::WRITE_POINTS;
use crate::config::ForgeKind;
use crate::job::Job;
use crate::ledger::{Attempts, Ledger};
use crate::notes::Switches;
use crate::repo::{Repo, Scope};
use crate::runner::{Cause, Purpose, Runner, RunnerState};
use crate::time::{Time, doubled, minutes, seconds};

const MOST_PER_PASS: usize = 40;
pub const MOST_RUNS_PER_AUDIT: usize = 10;
/// After these, what is left of a runner is the sweep's to remove.
const CLEANUP_TRIES: u32 = 5;

#[derive(Clone, Debug, PartialEq)]
pub enum Chore {
    /// Settle a doubt by asking the API.
    ReadJob(Job),
    /// Read these runs, then note on these runners that it was done.
    Audit {
        runs: Vec<RunJobs>,
        runners: Vec<String>,
    },
    /// Ask ECS about a task that no event has reported started.
    Inspect(Runner),
    /// Send the same RunTask again.
    Resume(Runner),
    /// Give up a reservation that never got as far as RunTask.
    Abandon(Runner),
    /// Deregister an idle runner, which the forge refuses if it has a job after all.
    Retire(Runner),
    Stop(Runner, StopReason),
    CleanUp {
        runner: Runner,
        deregister: bool,
        last_try: bool,
    },
}

/// A run, and its jobs that the table has as queued.
#[derive(Clone, Debug, PartialEq)]
pub struct RunJobs {
    pub repo: Repo,
    pub run_id: u64,
    pub queued: Vec<Job>,
}

/// The only grounds for StopTask. The first two are checked afresh just before it.
#[derive(Clone, Debug, PartialEq)]
pub enum StopReason {
    NeverStarted,
    JobOver(Box<Job>),
    PastTimeLimit,
}

pub(super) fn cleanup_key(runner: &Runner) -> String {
    format!("clean {}", runner.name)
}

/// How many removals have failed more than once and are still being tried.
pub fn failing_cleanups(ledger: &Ledger) -> u32 {
    let is_removal = |key: &str| ["clean ", "retire ", "stop "].iter().any(|verb| key.starts_with(verb));
    ledger.chores.iter().filter(|(key, attempts)| is_removal(key) && attempts.made > 2).count() as u32
}

/// The first and the longest wait before a chore is tried again.
#[derive(Clone, Copy)]
struct Retry(Duration, Duration);

/// The account and the points of the forge calls that a chore makes.
type Cost<'a> = Option<(&'a str, u32)>;

struct Agenda<'a, 'p> {
    input: Input<'a>,
    plan: &'p mut Plan,
}

pub(super) fn that_are_due<'a>(
    input: Input<'_>,
    fleet: &Fleet<'a>,
    queue: &Queue<'_>,
    mut wanting_places: HashMap<&'a str, usize>,
    plan: &mut Plan,
) {
    plan.ledger.chores.clear();
    let mut agenda = Agenda { input, plan };
    agenda.settle_doubts();
    agenda.audit(fleet, queue);

    for member in fleet.members.iter().filter(|member| member.role == Role::Leaving) {
        wanting_places.entry(&member.runner.pool).and_modify(|wanted| *wanted = wanted.saturating_sub(1));
    }
    for member in fleet.members.iter().filter(|member| !member.runner.progress.cleaned) {
        match member.runner.state() {
            RunnerState::Reserved => agenda.finish_launch(member),
            RunnerState::Launched => {
                agenda.watch_task(member);
                agenda.retire(member, wanting_places.get_mut(member.runner.pool.as_str()));
            }
            RunnerState::Finished | RunnerState::Failed => agenda.clean_up(member),
        }
    }
}

impl Agenda<'_, '_> {
    /// Plans the chore if it is due and nobody has tried it too recently. `chore` is told the number of the try.
    fn offer(
        &mut self,
        due: Time,
        key: impl FnOnce() -> String,
        retry: Retry,
        cost: Cost<'_>,
        chore: impl FnOnce(u32) -> Chore,
    ) {
        let now = self.input.now;
        if due > now {
            return self.plan.look_again(due);
        }
        let key = key();
        let mut attempts = self.input.ledger.chores.get(&key).copied().unwrap_or_default();
        let closed_until =
            cost.and_then(|(owner, points)| api_closed_until(self.input, owner, points, &self.plan.ledger));
        if let Some(later) = closed_until.max(Some(attempts.next_at)).filter(|at| *at > now) {
            self.plan.look_again(later);
        } else if self.plan.chores.len() >= MOST_PER_PASS {
            self.plan.look_again(now + seconds(1));
        } else {
            attempts =
                Attempts { made: attempts.made + 1, next_at: now + doubled(retry.0, attempts.made, retry.1) };
            spend_points(self.input, cost.map_or(0, |(_, points)| points), &mut self.plan.ledger);
            self.plan.chores.push(chore(attempts.made));
        }
        if attempts.made > 0 {
            self.plan.ledger.chores.insert(key, attempts);
        }
    }

    fn settle_doubts(&mut self) {
        // A call could put a token back into a bucket that was emptied for deletion.
        if self.input.facts.switches.is_draining(Switches::ALL) {
            return;
        }
        for job in self.input.facts.jobs.values() {
            let Some(doubt) = job.doubt else { continue };
            let key = || format!("read {} {}", job.id, doubt.since.0);
            let retry = Retry(seconds(2), seconds(12));
            self.offer(Time(0), key, retry, Some((job.repo.owner(), 1)), |_| {
                Chore::ReadJob(job.value.clone())
            });
        }
    }

    /// A runner that seems to ignore its job has more likely taken one unannounced, so look before replacing it.
    fn audit(&mut self, fleet: &Fleet<'_>, queue: &Queue<'_>) {
        let mut due_in: BTreeMap<&Scope, Time> = BTreeMap::new();
        for member in &fleet.members {
            let due = match (member.role, member.paired) {
                (Role::Unexplained, Some(_)) => Some(Time(0)),
                (Role::Idle, Some(job)) => member.pickup_due(job),
                _ => None,
            };
            if let Some(due) = due {
                due_in
                    .entry(&member.runner.scope)
                    .and_modify(|earliest| *earliest = due.min(*earliest))
                    .or_insert(due);
            }
        }
        for (scope, due) in due_in {
            if due > self.input.now {
                self.plan.look_again(due);
                continue;
            }
            let runs = oldest_runs(queue, scope);
            let points = runs.iter().map(|run| 1 + run.queued.len() as u32 / 100).sum();
            self.offer(
                due,
                || format!("audit {scope}"),
                Retry(seconds(5), minutes(1)),
                Some((scope.owner(), points)),
                |_| {
                    let suspects = fleet.members.iter().filter(|member| {
                        member.runner.scope == *scope
                            && member.paired.is_some()
                            && member.role != Role::Starting
                    });
                    Chore::Audit {
                        runs,
                        runners: suspects.map(|member| member.runner.name.clone()).collect(),
                    }
                },
            );
        }
    }

    fn finish_launch(&mut self, member: &Member<'_>) {
        let runner = member.runner;
        let (verb, chore): (_, fn(Runner) -> Chore) =
            if member.recorded { ("resume", Chore::Resume) } else { ("abandon", Chore::Abandon) };
        let key = || format!("{verb} {}", runner.name);
        self.offer(runner.reserved_at + LAUNCH_CLAIM, key, Retry(seconds(10), LAUNCH_CLAIM), None, |_| {
            chore(runner.clone())
        });
    }

    fn watch_task(&mut self, member: &Member<'_>) {
        let (runner, limits) = (member.runner, member.runner.limits);
        let launched_at = runner.progress.launched_at.unwrap_or(runner.reserved_at);
        let (due, reason) = match (member.took, runner.progress.started_at) {
            (Some(job), _) if member.role == Role::Leaving => (job.since + limits.pickup(), None),
            (None, None) if runner.progress.found_busy => return,
            (None, None) => {
                let (key, retry) =
                    (|| format!("inspect {}", runner.name), Retry(limits.boot() / 8, limits.boot()));
                self.offer(launched_at + limits.boot() * 3 / 5, key, retry, None, |_| {
                    Chore::Inspect(runner.clone())
                });
                if member.role == Role::Starting {
                    self.plan.look_again(launched_at + limits.boot());
                }
                (launched_at + limits.boot() * 3, Some(StopReason::NeverStarted))
            }
            // The sweep will tell when it started.
            (Some(_), None) => return,
            (_, Some(started_at)) => (started_at + limits.lifetime(), Some(StopReason::PastTimeLimit)),
        };
        let cost = member.took.filter(|_| reason.is_none()).map(|job| (job.repo.owner(), 1));
        let overstayed =
            runner.progress.started_at.is_some_and(|at| self.input.now >= at + limits.lifetime());
        self.offer(
            due,
            || format!("stop {}", runner.name),
            Retry(minutes(1), minutes(10)),
            cost,
            |_| {
                let job_over =
                    member.took.filter(|_| !overstayed).map(|job| StopReason::JobOver(Box::new(job.clone())));
                Chore::Stop(runner.clone(), reason.or(job_over).unwrap_or(StopReason::PastTimeLimit))
            },
        );
    }

    /// Gitea would delete a runner in mid-job, so there the start script's timer does this alone.
    fn retire(&mut self, member: &Member<'_>, wanting_places: Option<&mut usize>) {
        let runner = member.runner;
        let Some(started_at) =
            runner.progress.started_at.filter(|_| self.input.forge.kind == ForgeKind::Github)
        else {
            return;
        };
        let draining = self.input.facts.switches.is_draining(&runner.pool);
        let patience = match (member.role, member.paired, wanting_places) {
            (Role::Idle | Role::PassedOver, _, _) if draining => Duration::ZERO,
            (Role::Idle, None, Some(wanted)) if *wanted > 0 => {
                *wanted -= 1;
                runner.limits.pickup().min(runner.limits.idle())
            }
            (Role::Idle | Role::PassedOver, None, _) => runner.limits.idle(),
            _ => return,
        };
        let cost = Some((runner.scope.owner(), WRITE_POINTS));
        self.offer(
            started_at + patience,
            || format!("retire {}", runner.name),
            Retry(seconds(10), minutes(1)),
            cost,
            |_| Chore::Retire(runner.clone()),
        );
    }

    fn clean_up(&mut self, member: &Member<'_>) {
        let (runner, key) = (member.runner, cleanup_key(member.runner));
        if member.paired.is_none() {
            // Both forges remove a one-job runner that has finished its job.
            let gone = runner.progress.deregistered || runner.cause() == Some(Cause::RanJob);
            let never_registered =
                matches!(runner.cause(), Some(Cause::RegistrationRefused | Cause::RateLimited));
            let deregister = !gone && !never_registered && runner.purpose != Purpose::Adopted;
            let cost = deregister.then_some((runner.scope.owner(), WRITE_POINTS + 1));
            self.offer(
                Time(0),
                || key.clone(),
                Retry(seconds(10), minutes(5)),
                cost,
                |made| Chore::CleanUp { runner: runner.clone(), deregister, last_try: made >= CLEANUP_TRIES },
            );
        } else if let Some(end) = &runner.progress.end {
            self.plan.look_again(end.at + minutes(1));
        }
        self.plan.ledger.chores.entry(key).or_default();
    }
}

fn oldest_runs(queue: &Queue<'_>, scope: &Scope) -> Vec<RunJobs> {
    let mut jobs: Vec<_> = queue
        .demands
        .iter()
        .filter(|demand| demand.scope == *scope)
        .flat_map(|demand| &demand.jobs)
        .collect();
    jobs.sort_by_key(|job| job.since);
    let mut runs: Vec<RunJobs> = Vec::new();
    for job in jobs {
        match runs.iter().position(|run| run.run_id == job.run_id) {
            Some(position) => runs[position].queued.push((*job).clone()),
            None if runs.len() < MOST_RUNS_PER_AUDIT => runs.push(RunJobs {
                repo: job.repo.clone(),
                run_id: job.run_id,
                queued: vec![(*job).clone()],
            }),
            None => {}
        }
    }
    runs
}
