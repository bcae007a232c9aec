//! The promises, judged by what happens to jobs, tasks, registrations and objects, not by what Muster believes.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::time::Duration;

use muster_core::facts::Record;
use muster_core::repo::Repo;
use muster_core::route::route;
use muster_core::runner::{Purpose, Runner};
use muster_core::spend::hourly_cost;
use muster_core::time::{Time, hours, minutes, seconds};
use muster_sandbox::forge::{Change, Event, JobId, JobState};

use crate::ecs::{SimTask, TaskId};
use crate::world::{State, World};

const ROUND: Duration = seconds(20);
/// A registration that no record accounts for is found by the slowest rotation, so it gets this many patiences.
const PATIENCES_FOR_A_REGISTRATION: u32 = 4;
/// Fargate bills from the image pull, which comes at least this long after RunTask.
const UNBILLED: Duration = seconds(2);
const SETTLES_WITHIN: Duration = hours(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    /// A job never ran, or waited too long in a healthy world while its pool had room for it.
    Stranded,
    /// Muster ended a running job before its time limit.
    Killed,
    OverTheCap,
    /// A task, registration, credential or live record outlasted its use.
    Leaked,
    /// Somebody else's runner or task was touched.
    Trespassed,
    /// A runner was reserved after the day's spend limit was reached.
    Overspent,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Breach {
    pub promise: Promise,
    pub at: Time,
    pub what: String,
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}: {}", self.at, self.promise, self.what)
    }
}

struct Queued {
    pool: String,
    repo: Repo,
    since: Time,
    neglected: Duration,
}

#[derive(Default)]
pub(crate) struct Referee {
    breaches: Vec<Breach>,
    /// The jobs that Muster owes a runner, by site and id.
    queued: BTreeMap<(usize, JobId), Queued>,
    /// What has no use any more, and for how long a healthy world has kept it.
    litter: BTreeMap<String, Duration>,
    /// A day's beginning, and what the tasks that have stopped cost on that day.
    settled: (Time, f64),
}

impl World {
    /// Lets the jobs finish and Muster tidy up, and returns every breach since the world began. Whatever is
    /// left after three hours is a breach too.
    pub async fn settle(&self) -> Vec<Breach> {
        let deadline = self.now() + SETTLES_WITHIN;
        while self.now() < deadline && !self.state().unfinished().is_empty() {
            self.pass(minutes(1)).await;
        }
        let mut state = self.state();
        state.unfinished().into_iter().for_each(|(promise, what)| state.breach(promise, what));
        state.referee.breaches.clone()
    }

    /// The breaches so far.
    pub fn breaches(&self) -> Vec<Breach> {
        self.state().referee.breaches.clone()
    }

    /// Muster owes this queued job no runner: the forge withholds it, say, or its pool is paused.
    pub fn excuse(&self, forge: &str, job: JobId) {
        let mut state = self.state();
        let site = state.site_named(forge);
        state.referee.queued.remove(&(site, job));
    }

    pub(crate) async fn keep_watch(self) {
        loop {
            self.pass(ROUND).await;
            (0..self.config().forges.len()).for_each(|site| self.act(site, |forge, now| forge.advance(now)));
            let mut state = self.state();
            if state.conditions.is_healthy() {
                state.judge_waits();
                state.judge_litter();
            }
        }
    }
}

impl State {
    pub fn breach(&mut self, promise: Promise, what: String) {
        self.referee.breaches.push(Breach { promise, at: self.clock.now(), what });
    }

    pub fn note_job_event(&mut self, site: usize, event: &Event) {
        if event.change == Change::Offered {
            return;
        }
        let (key, at) = ((site, event.job), Time::from(event.at));
        if let Some(queued) = self.referee.queued.remove(&key) {
            self.note_left_queue(site, event, at.since(queued.since));
        }
        let forge = &self.sites[site].forge;
        let Some(job) = forge.job(event.job).filter(|_| event.change == Change::Queued) else { return };
        let home = forge.repo(job.repo);
        let Ok(repo) = Repo::new(&home.full_name) else { return };
        let settings = &self.config.forges[&self.sites[site].name];
        if let Ok(route) = route(&self.config, settings, &repo, !home.private, &job.spec.labels) {
            let queued = Queued { pool: route.pool.name.clone(), repo, since: at, neglected: Duration::ZERO };
            self.referee.queued.insert(key, queued);
        }
    }

    pub fn is_owed_a_runner(&self, site: usize, job: JobId) -> bool {
        self.referee.queued.contains_key(&(site, job))
    }

    fn is_on_offer(&self, (site, job): (usize, JobId)) -> bool {
        self.sites[site].forge.job(job).is_some_and(|job| job.is_on_offer())
    }

    pub fn is_working(&self, task: TaskId) -> bool {
        self.has_running_job(&self.cluster.tasks[&task])
    }

    fn has_running_job(&self, task: &SimTask) -> bool {
        task.job.and_then(|job| self.sites[task.site].forge.job(job)).is_some_and(|job| {
            job.state == JobState::Running && job.runner.as_ref().map(|(id, _)| *id) == task.registration
        })
    }

    /// Muster is ending this task, or its link to the forge.
    pub fn judge_ending(&mut self, id: TaskId, how: &str) {
        let task = &self.cluster.tasks[&id];
        let in_time = task.job_started_at.is_some_and(|at| self.clock.now() < at + task.runner.limits.job());
        if let Some(job) = task.job.filter(|_| in_time && self.has_running_job(task)) {
            self.breach(Promise::Killed, format!("job {job} on {}: {how}", task.runner.name));
        }
    }

    /// The cluster has the new task already.
    pub fn judge_launch(&mut self, runner: &Runner) {
        self.figures.tasks += 1;
        let config = self.config.clone();
        if let Some(pool) = config.pools.get(&runner.pool) {
            let in_pool = self.cluster.live().filter(|task| task.runner.pool == pool.name);
            let (count, in_scope) = (
                in_pool.clone().count() as u32,
                in_pool.filter(|task| task.runner.scope == runner.scope).count(),
            );
            self.figures.launches_to_the_cap += u64::from(count == pool.max_runners());
            if count > pool.max_runners()
                || pool.max_runners_per_repo.is_some_and(|cap| in_scope > cap as usize)
            {
                let what =
                    format!("pool {} has {count} tasks, {in_scope} of them for {}", pool.name, runner.scope);
                self.breach(Promise::OverTheCap, what);
            }
        }
        if let Some(limit) = config.spend.daily_limit {
            let spent = self.spent_until(runner.reserved_at);
            if spent >= limit {
                self.breach(Promise::Overspent, format!("{} at {spent:.4} of {limit}", runner.name));
            }
        }
    }

    pub fn note_task_stopped(&mut self, id: TaskId) {
        let now = self.clock.now();
        let (day, _) = self.config.spend.day(now);
        let (settled_on, settled) = self.referee.settled;
        let cost = self.cost(&self.cluster.tasks[&id], day, now);
        self.referee.settled = (day, cost + if settled_on == day { settled } else { 0.0 });
        self.figures.note_stopped(&self.cluster.tasks[&id]);
    }

    fn cost(&self, task: &SimTask, from: Time, until: Time) -> f64 {
        let time = until.since(from.max(task.launched_at + UNBILLED));
        hourly_cost(&self.config, &task.runner) * time.div_duration_f64(hours(1))
    }

    /// On the day of `time`, which is now or a moment ago.
    fn spent_until(&self, time: Time) -> f64 {
        let (day, _) = self.config.spend.day(time);
        let (settled_on, settled) = self.referee.settled;
        let running: f64 = self.cluster.live().map(|task| self.cost(task, day, time)).sum();
        running + if settled_on == day { settled } else { 0.0 }
    }

    fn patience(&self) -> Duration {
        self.conditions.patience + self.figures.reported_bound * u32::from(self.conditions.wait_for_rotation)
    }

    fn judge_waits(&mut self) {
        let config = &self.config;
        // Muster may stop a little early: it counts a task from RunTask until it hears of its end.
        if config.spend.daily_limit.is_some_and(|limit| self.spent_until(self.clock.now()) >= limit * 0.98) {
            return;
        }
        let patience = self.patience();
        for key in self.jobs_with_room() {
            let job = self.referee.queued.get_mut(&key).expect("it was just there");
            job.neglected += ROUND;
            self.figures.longest_neglect = self.figures.longest_neglect.max(job.neglected);
            if just_passed(job.neglected, patience) {
                let what = format!("job {} of {} has been queued since {}", key.1, job.repo, job.since);
                self.breach(Promise::Stranded, what);
            }
        }
    }

    /// Those for which the places that run no job would do, after all that come before them.
    fn jobs_with_room(&self) -> Vec<(usize, JobId)> {
        let mut line: Vec<_> =
            self.referee.queued.iter().filter(|(key, _)| self.is_on_offer(**key)).collect();
        line.sort_by_key(|(_, job)| job.since);
        let (mut with_room, mut held_since) = (Vec::new(), HashMap::new());
        for pool in self.config.pools.values() {
            let mut taken = HashMap::new();
            let used = self.cluster.live().filter(|task| task.runner.pool == pool.name && task.job.is_some());
            used.for_each(|task| *taken.entry(task.runner.scope.clone()).or_insert(0) += 1);
            let mut room = pool.max_runners().saturating_sub(taken.values().sum()) as usize;
            let waiting = || line.iter().filter(|(_, job)| job.pool == pool.name);
            // With fair shares any job may come before any other.
            if pool.fair_share && waiting().count() > room {
                room = 0;
            }
            for &(key, job) in waiting() {
                let taken = taken.entry(pool.scope_for(&job.repo)).or_insert(0);
                if room > 0 && pool.max_runners_per_repo.is_none_or(|cap| *taken < cap) {
                    (room, *taken) = (room - 1, *taken + 1);
                    with_room.push((*key, job, pool));
                } else {
                    held_since.entry((&pool.name, &job.repo)).or_insert(job.since);
                }
            }
        }
        // Where labels overlap, the forge gives a job's runner to an older job whose own pool is full.
        with_room.retain(|(_, job, own)| {
            let mut rivals = self.config.pools.values().filter(|pool| pool.forge == own.forge);
            !rivals.any(|pool| {
                pool.labels.iter().all(|label| own.offers(label))
                    && held_since.get(&(&pool.name, &job.repo)).is_some_and(|since| *since < job.since)
            })
        });
        with_room.into_iter().map(|(key, ..)| key).collect()
    }

    fn judge_litter(&mut self) {
        let before = std::mem::take(&mut self.referee.litter);
        for (what, patiences) in self.litter() {
            let kept = before.get(&what).copied().unwrap_or_default() + ROUND;
            if just_passed(kept, self.patience() * patiences) {
                self.breach(Promise::Leaked, format!("{what} for {kept:?}"));
            }
            self.referee.litter.insert(what, kept);
        }
    }

    /// What serves nothing at this moment, each with how many patiences it is allowed.
    fn litter(&self) -> Vec<(String, u32)> {
        let now = self.clock.now();
        let tasks: HashMap<_, _> =
            self.cluster.live().map(|task| (task.runner.name.as_str(), task)).collect();
        let useless = |task: &&SimTask| match (task.job, task.ecs.started_at) {
            (Some(_), _) => !self.has_running_job(task),
            (None, Some(started_at)) => now > Time::from(started_at) + task.runner.limits.idle_backstop(),
            (None, None) => now > task.launched_at + task.runner.limits.boot(),
        };
        let mut litter: Vec<_> = self
            .cluster
            .live()
            .filter(useless)
            .map(|task| (format!("task {}", task.runner.name), 1))
            .collect();
        for site in &self.sites {
            let ours = site.forge.runners().filter(|runner| runner.name.starts_with(&site.our_prefix));
            let orphans = ours.filter(|runner| !tasks.contains_key(runner.name.as_str()));
            litter.extend(
                orphans.map(|runner| (format!("registration {}", runner.name), PATIENCES_FOR_A_REGISTRATION)),
            );
        }
        for key in self.bucket.keys() {
            if let Some((_, name)) = key.strip_suffix(".env").and_then(|key| key.rsplit_once('/'))
                && tasks.get(name).is_none_or(|task| task.ecs.started_at.is_some())
            {
                litter.push((format!("credential {key}"), 1));
            }
        }
        litter
    }

    /// All that a world at rest does not have. It may have warm runners.
    fn unfinished(&self) -> Vec<(Promise, String)> {
        let queued = self.referee.queued.iter().filter(|(key, _)| self.is_on_offer(**key));
        let queued =
            queued.map(|((_, id), job)| (Promise::Stranded, format!("job {id} of {} never ran", job.repo)));
        let mut left: Vec<_> = self.litter().into_iter().map(|(what, _)| what).collect();
        let tasks =
            self.cluster.live().filter(|task| task.job.is_some() || task.runner.purpose != Purpose::Warm);
        left.extend(tasks.map(|task| format!("task {}", task.runner.name)));
        for (site, item) in
            self.sites.iter().flat_map(|site| self.table[&site.name].live().map(move |item| (site, item)))
        {
            let outdated = match &item.value {
                Record::Job(job) => site.forge.job(job.id).is_none_or(|job| job.state.conclusion().is_some()),
                Record::Runner(runner) => self.cluster.live().all(|task| task.runner.name != runner.name),
                _ => false,
            };
            left.extend(outdated.then(|| format!("live record {}", item.key())));
        }
        queued.chain(left.into_iter().map(|what| (Promise::Leaked, format!("{what} is left")))).collect()
    }
}

fn just_passed(time: Duration, limit: Duration) -> bool {
    time > limit && time - ROUND <= limit
}
