//! Models one task's boot, start script and runner, as `docs/runners.md` describes them.

mod guest;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use muster_core::model::runner::Limits;
use muster_core::time::{Time, minutes, seconds};
use muster_engine::ports::bucket::credential_key;
use muster_sandbox::cluster::{StopCause, parse_environment_file};
use muster_sandbox::forge::{Conclusion, Credential, Gone, JobId, Kind, RunnerId, Scope};
use tokio::sync::Notify;

use crate::conditions::{Outage, between, chance, millis};
use crate::ecs::{self, TaskId};
use crate::world::{State, World};
use crate::{forges, referee};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Misbehaviour {
    None,
    /// The runner comes online after exactly this long.
    BootsIn(Duration),
    /// The task stays pending until it is stopped.
    NeverStarts,
    PullFails,
    NoAddresses,
    TooOld,
    NeverOnline,
    /// The runner comes online, and is killed before it takes a job.
    DiesIdle,
    /// The runner comes online, and within a second exits as if it had run a job.
    ClaimsAJob,
    /// A GitHub runner stays up after its registration is deleted, until its idle backstop.
    IgnoresDeregistration,
    /// The runner is online, but takes no job.
    Deaf,
    /// The start script hangs, so that only StopTask ends it.
    Hangs,
    /// Spot takes the task back this long after its launch.
    InterruptedAfter(Duration),
}

impl Misbehaviour {
    pub(crate) fn can_take_a_job(self) -> bool {
        matches!(
            self,
            Self::None | Self::BootsIn(_) | Self::IgnoresDeregistration | Self::InterruptedAfter(_)
        )
    }
}

/// The misbehaviours that a script has ordered.
#[derive(Default)]
pub(crate) struct Misbehaviours {
    /// A queue of misbehaviours, each with the number of new tasks that it still applies to.
    pub next: VecDeque<(usize, Misbehaviour)>,
    /// The misbehaviour of every task of a repository, by the repository's name.
    pub lasting: BTreeMap<String, Misbehaviour>,
}

impl Misbehaviours {
    fn take_next(&mut self) -> Option<Misbehaviour> {
        self.next.retain(|(tasks, _)| *tasks > 0);
        let (tasks, misbehaviour) = self.next.front_mut()?;
        *tasks -= 1;
        Some(*misbehaviour)
    }
}

const BOOT_FAILURES: [Misbehaviour; 4] = [
    Misbehaviour::PullFails,
    Misbehaviour::NoAddresses,
    Misbehaviour::NeverOnline,
    Misbehaviour::NeverStarts,
];

/// The time from the container's start until the runner is online.
const CONNECTING: Duration = seconds(3);
const NEVER: Time = Time(i64::MAX);

#[derive(Clone, Copy)]
enum Ending {
    FailedToStart(&'static str),
    Exit(i32),
    Stopped,
    Interrupted,
}

/// The variables that are the task's alone.
struct Environment {
    credential: Option<Credential>,
    short_idle_timeout: Option<Duration>,
    owners: Option<String>,
}

struct Lifecycle {
    world: World,
    id: TaskId,
    site: usize,
    kind: Kind,
    limits: Limits,
    wakeup: Arc<Notify>,
    misbehaviour: Misbehaviour,
    is_vm: bool,
    /// When AWS ends the task, by taking Spot back or because a MicroVM has reached its maximum duration.
    interrupted_at: Time,
}

pub(crate) fn spawn(state: &mut State, id: TaskId) {
    let task = &state.cluster.tasks[&id];
    let lasting = match task.scope() {
        Some(Scope::Repo(repo)) => {
            state.misbehaviours.lasting.get(&state.sites[task.site].forge.repo(repo).full_name).copied()
        }
        _ => None,
    };
    tokio::spawn(run(state.world(), id, lasting.or_else(|| state.misbehaviours.take_next())));
}

async fn run(world: World, id: TaskId, scripted: Option<Misbehaviour>) {
    let lifecycle = Lifecycle::new(world, id, scripted);
    lifecycle.world.state().cluster.task(id).is_doubtful = !lifecycle.misbehaviour.can_take_a_job();
    let (Ok(ending) | Err(ending)) = lifecycle.run().await;
    lifecycle.end(ending).await;
}

impl Lifecycle {
    fn new(world: World, id: TaskId, scripted: Option<Misbehaviour>) -> Self {
        let state = world.state();
        let task = &state.cluster.tasks[&id];
        let conditions = &state.conditions;
        let misbehaviour = scripted.unwrap_or_else(|| {
            if conditions.is_down(Outage::Registry) && task.vm.is_none() {
                Misbehaviour::PullFails
            } else if chance(conditions.boots_failing) {
                BOOT_FAILURES[fastrand::usize(..BOOT_FAILURES.len())]
            } else if task.runner.spot && chance(conditions.spot_interrupted) {
                Misbehaviour::InterruptedAfter(between(&(seconds(1)..minutes(5))))
            } else {
                Misbehaviour::None
            }
        });
        Self {
            world: world.clone(),
            id,
            site: task.site,
            kind: state.sites[task.site].forge.kind(),
            limits: task.runner.limits,
            wakeup: task.wakeup.clone(),
            misbehaviour,
            is_vm: task.vm.is_some(),
            interrupted_at: match misbehaviour {
                Misbehaviour::InterruptedAfter(time) => task.launched_at + time,
                _ if task.vm.is_some() => task.launched_at + task.runner.limits.longest_task(),
                _ => NEVER,
            },
        }
    }

    /// Runs the task. Returns an error if it is ended from outside, or ends before it has a job.
    async fn run(&self) -> Result<Ending, Ending> {
        let environment = self.boot().await?;
        let registration = self.connect(environment.credential.as_ref()).await?;
        let job = self.wait_for_job(registration, &environment).await?;
        if self.world.state().cluster.task(self.id).refused_its_job {
            return Ok(Ending::Exit(87));
        }
        self.work(registration, job).await
    }

    /// Waits until the given time or a wake-up. Returns an error if the task was stopped or interrupted.
    async fn wait_until(&self, until: Time) -> Result<(), Ending> {
        let wake_at = until.min(self.interrupted_at);
        tokio::select! {
            biased;
            () = self.wakeup.notified() => {}
            () = self.world.clock.sleep_until(wake_at), if wake_at != NEVER => {}
        }
        if self.world.state().cluster.task(self.id).stop_reason.is_some() {
            return Err(Ending::Stopped);
        }
        if self.world.now() >= self.interrupted_at { Err(Ending::Interrupted) } else { Ok(()) }
    }

    async fn sleep(&self, time: Duration) -> Result<(), Ending> {
        let until = self.world.now() + time;
        while self.world.now() < until {
            self.wait_until(until).await?;
        }
        Ok(())
    }

    async fn boot(&self) -> Result<Environment, Ending> {
        let boot_time = match self.misbehaviour {
            Misbehaviour::BootsIn(time) => time,
            _ if self.is_vm => between(&self.world.state().conditions.vm_boot_time),
            _ => between(&self.world.state().conditions.boot_time),
        };
        self.world.state().figures.boots.add(boot_time);
        self.sleep(boot_time.saturating_sub(CONNECTING)).await?;
        match self.misbehaviour {
            Misbehaviour::NeverStarts => self.sleep(Duration::MAX).await?,
            Misbehaviour::PullFails => Err(Ending::FailedToStart("CannotPullContainerError: not found"))?,
            Misbehaviour::NoAddresses => Err(Ending::FailedToStart("InsufficientFreeAddressesInSubnet"))?,
            _ => {}
        }
        if self.is_vm {
            return self.start_guest().await;
        }
        let mut state = self.world.state();
        let runner = &state.cluster.tasks[&self.id].runner;
        let key = credential_key(&state.sites[self.site].name, &runner.pool, &runner.name);
        let file = state.bucket.get(&key).filter(|_| !state.conditions.is_down(Outage::S3));
        let file =
            file.ok_or(Ending::FailedToStart("ResourceInitializationError: failed to download env files"))?;
        let environment =
            Environment::new(parse_environment_file(file).expect("ECS accepts the file"), self.kind);
        state.cluster.task(self.id).start_container(self.world.now().timestamp());
        ecs::send_task_event(&mut state, self.id);
        Ok(environment)
    }

    async fn connect(&self, credential: Option<&Credential>) -> Result<RunnerId, Ending> {
        self.sleep(CONNECTING).await?;
        match self.misbehaviour {
            Misbehaviour::TooOld => Err(Ending::Exit(82))?,
            Misbehaviour::Hangs => self.sleep(Duration::MAX).await?,
            Misbehaviour::NeverOnline => {
                self.sleep(self.limits.boot()).await?;
                Err(Ending::Exit(83))?;
            }
            _ => {}
        }
        let mut state = self.world.state();
        let site = &mut state.sites[self.site];
        let connected = credential.and_then(|credential| site.forge.connect(credential).ok());
        let registration = connected.ok_or(Ending::Exit(81))?;
        site.connected.insert(registration, self.id);
        state.cluster.task(self.id).registration = Some(registration);
        if self.misbehaviour == Misbehaviour::DiesIdle { Err(Ending::Exit(137)) } else { Ok(registration) }
    }

    async fn wait_for_job(&self, registration: RunnerId, environment: &Environment) -> Result<JobId, Ending> {
        let short_idle_timeout = environment.short_idle_timeout;
        // GitHub's runner holds a request open; Gitea's asks every two seconds.
        let (deadline, reaction) = match self.kind {
            Kind::GitHub => (short_idle_timeout.unwrap_or(self.limits.idle_backstop()), 200..1000),
            Kind::Gitea => (short_idle_timeout.unwrap_or(self.limits.idle()) + seconds(5), 1..2000),
        };
        if self.misbehaviour == Misbehaviour::ClaimsAJob {
            self.sleep(millis(100..1000)).await?;
            return Err(Ending::Exit(0));
        }
        // Gitea's runner keeps polling after its registration is deleted.
        let exits_when_gone =
            self.kind == Kind::GitHub && self.misbehaviour != Misbehaviour::IgnoresDeregistration;
        let deadline = self.world.now() + deadline;
        loop {
            match self.fetch(registration, environment) {
                Ok(Some(job)) => return Ok(job),
                Err(Gone) if exits_when_gone => return Err(Ending::Exit(80)),
                _ if self.world.now() >= deadline => return Err(Ending::Exit(80)),
                _ => {}
            }
            self.wait_until(deadline).await?;
            self.sleep(millis(reaction.clone()).min(deadline.since(self.world.now()))).await?;
        }
    }

    fn fetch(&self, registration: RunnerId, environment: &Environment) -> Result<Option<JobId>, Gone> {
        let mut state = self.world.state();
        let now = self.world.now();
        let forge = &mut state.sites[self.site].forge;
        let job = match self.misbehaviour {
            Misbehaviour::Deaf => forge.runner(registration).map(|_| None).ok_or(Gone)?,
            _ => forge.fetch(registration, now.timestamp())?,
        };
        // An older Gitea runner has no job-started hook.
        let is_refused = self.kind == Kind::GitHub
            && job
                .and_then(|job| forge.job(job))
                .is_some_and(|job| environment.refuses(&forge.repo(job.repo).full_name));
        let task = state.cluster.task(self.id);
        task.refused_its_job = is_refused;
        task.job = job;
        task.job_started_at = job.map(|_| now);
        forges::dispatch_events(&mut state, self.site);
        Ok(job)
    }

    async fn work(&self, registration: RunnerId, job: JobId) -> Result<Ending, Ending> {
        let time = forges::job_time(&self.world.state(), self.site, job);
        let until = self.world.now() + time.min(self.limits.job());
        while self.world.now() < until {
            self.wait_until(until).await?;
            // An older Gitea runner never hears that its job was cancelled, so Muster has to stop the task.
            // Muster can prove nothing about a deleted repository, so there the start script has to notice.
            let state = self.world.state();
            let forge = &state.sites[self.site].forge;
            let repo_is_deleted = forge.job(job).is_some_and(|job| forge.repo(job.repo).removed);
            if (self.kind == Kind::GitHub || repo_is_deleted)
                && !state.has_running_job(&state.cluster.tasks[&self.id])
            {
                return Ok(Ending::Exit(0));
            }
        }
        let (conclusion, code) =
            if time > self.limits.job() { (Conclusion::Failure, 84) } else { (Conclusion::Success, 0) };
        self.world.act(self.site, |forge, now| forge.finish(registration, conclusion, now).ok());
        Ok(Ending::Exit(code))
    }

    async fn end(&self, ending: Ending) {
        let registration = self.world.state().cluster.task(self.id).registration;
        if let Some(registration) = registration {
            self.world.state().sites[self.site].connected.remove(&registration);
            self.world.act(self.site, |forge, now| {
                // On a signal, the start script makes the runner report its job as failed.
                forge.finish(registration, Conclusion::Failure, now).ok();
                forge.vanish(registration, now);
            });
        }
        if self.is_vm {
            return self.end_vm(ending).await;
        }
        self.note_stopping(ending);
        let stop_time = between(&self.world.state().conditions.stop_time);
        tokio::time::sleep(stop_time).await;

        let mut state = self.world.state();
        state.cluster.finish_stopping(self.id, self.world.now().timestamp());
        referee::note_task_stopped(&mut state, self.id);
        ecs::send_task_event(&mut state, self.id);
    }

    fn note_stopping(&self, ending: Ending) {
        let mut state = self.world.state();
        let task = state.cluster.task(self.id);
        let signalled = task.started_at.map(|_| 85);
        let (exit_code, cause) = match ending {
            Ending::FailedToStart(reason) => (None, StopCause::FailedToStart(reason.into())),
            Ending::Exit(code) => (Some(code), StopCause::ContainerExited),
            Ending::Stopped => (signalled, StopCause::ContainerExited),
            Ending::Interrupted => (signalled, StopCause::SpotInterruption),
        };
        task.end_container(exit_code, cause, self.world.now().timestamp());
    }
}

impl Environment {
    fn new(mut variables: BTreeMap<String, String>, kind: Kind) -> Self {
        let mut variable = |name| variables.remove(name);
        Self {
            credential: variable("MUSTER_CREDENTIAL")
                .and_then(|encoded| Credential::decode(kind, &encoded).ok()),
            short_idle_timeout: variable("MUSTER_SHORT_IDLE_TIMEOUT")
                .and_then(|count| count.parse().ok())
                .map(seconds),
            owners: variable("MUSTER_OWNERS"),
        }
    }

    /// Returns whether the start script refuses the repository's jobs. Any owner with a wildcard allows all.
    fn refuses(&self, repo: &str) -> bool {
        let repo = repo.to_ascii_lowercase();
        let matches = |owner: &str| owner.contains('*') || repo.starts_with(&format!("{owner}/"));
        self.owners.as_ref().is_some_and(|owners| !owners.split('|').any(matches))
    }
}
