//! Tests of whole jobs, from a webhook through the built functions, RunTask and the start script to steps on
//! GitHub's real runner.

use std::fs;
use std::path::{Path, PathBuf};

use muster_e2e::real_runner::Proxy;
use muster_e2e::tools;
use muster_e2e::world::{LABEL, REPO, Tally, World};
use muster_sandbox::aws::host::{Container, ProcessHost, TaskHost};
use muster_sandbox::forge::{Conclusion, JobId, JobSpec, JobState, RunId, RunSpec};
use tempfile::TempDir;
use tokio::sync::watch;

const VARIABLE: &str = "marker-value-of-a-variable";
/// A step that leaves a daemon behind, signals that it has begun, and then outlasts any test.
const ENDLESS: &str = "setsid sleep 900 >/dev/null 2>&1 & touch $OUT/begun; exec sleep 900";

/// A world whose tasks are processes, and one job in it. Steps can write to the directory `$OUT`.
struct Trial {
    world: World,
    run: RunId,
    job: JobId,
    proxy: Proxy,
    host: ProcessHost,
    directory: TempDir,
}

impl Trial {
    /// Starts a job with `steps`. `pool` takes the directory `$OUT` and returns more lines of pool config.
    fn start(pool: impl FnOnce(&Path) -> String, steps: &[&str]) -> Self {
        Self::start_after(watch::channel(true).1, pool, steps)
    }

    /// Starts a job whose task does not finish booting until `booted` is true.
    fn start_after(
        booted: watch::Receiver<bool>,
        pool: impl FnOnce(&Path) -> String,
        steps: &[&str],
    ) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let proxy = Proxy::start();
        let path = |name| directory.path().join(name).display().to_string();
        ["out", "tmp"].into_iter().for_each(|name| fs::create_dir(path(name)).unwrap());
        let runner = tools::path("Runner.Listener");
        let mut image = proxy.environment().to_vec();
        image.push(("PATH", format!("{}:/usr/bin:/bin", runner.parent().unwrap().display())));
        image.extend([("TMPDIR", path("tmp")), ("OUT", path("out"))]);

        let host = ProcessHost::new(path("logs"));
        let processes = host.clone();
        let in_image = move |mut container: Container| {
            // A task's variables override those of its image.
            for (name, value) in &image {
                container.environment.entry((*name).into()).or_insert_with(|| value.clone());
            }
            let processes = processes.clone();
            let mut booted = booted.clone();
            async move {
                booted.wait_for(|booted| *booted).await.unwrap();
                processes.run(container).await
            }
        };
        let pool = pool(&directory.path().join("out"));
        let world = World::github().built_functions().pool(&pool).host(in_image).start();
        let job = JobSpec::new("build", &[LABEL]).var("PRIVATE", VARIABLE).steps(steps);
        let run = world.push(REPO, RunSpec::new([job]));
        Self { job: world.jobs_of(run)[0], world, run, proxy, host, directory }
    }

    fn output(&self, name: &str) -> PathBuf {
        self.directory.path().join("out").join(name)
    }

    fn task_log(&self) -> String {
        let read = |task: &_| fs::read_to_string(self.host.log_path(task)).unwrap_or_default();
        self.world.tasks().iter().map(|task| read(task.id.as_str())).collect()
    }

    /// Returns the commit message in the job's event, and the value of the job's variable.
    fn private_texts(&self) -> [String; 2] {
        [format!("The commit of run {}", self.run), VARIABLE.into()]
    }

    /// Checks how the job and its one task ended and that nothing is left, and returns the task's log.
    async fn ends(&self, conclusion: Conclusion, exit_code: i32) -> String {
        let jobs_run = usize::from(conclusion == Conclusion::Success);
        assert_eq!(self.world.finished().await, Tally { jobs_run, ..Tally::clean(1) });
        assert_eq!(self.world.state_of(self.job), JobState::Done(conclusion));
        let task = self.world.tasks().remove(0);
        assert_eq!(task.exit_code, Some(exit_code));
        assert_eq!(self.proxy.refused(), [""; 0]);
        self.world.until("the task's processes have ended", |_| !self.has_processes()).await;
        // A .NET process that is killed cannot remove its debugger's pipes, which hold no data.
        let mut left = fs::read_dir(self.directory.path().join("tmp")).unwrap().map(Result::unwrap);
        let file = left.find(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_file()));
        assert!(file.is_none(), "{file:?} is left");
        let log = self.task_log();
        assert!(!log.contains(&task.environment["MUSTER_CREDENTIAL"]));
        log
    }

    async fn ends_privately(&self, conclusion: Conclusion, exit_code: i32) -> String {
        let log = self.ends(conclusion, exit_code).await;
        assert!(!self.private_texts().iter().any(|text| log.contains(text)));
        log
    }

    fn has_processes(&self) -> bool {
        let mark = format!("OUT={}\0", self.directory.path().join("out").display());
        let environments = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .flat_map(|process| fs::read(process.path().join("environ")));
        environments.into_iter().any(|environment| String::from_utf8_lossy(&environment).contains(&mark))
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The task's log:\n{}", self.task_log());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_runs_its_steps_after_the_pools_own_hook_and_succeeds() {
    let with_hook = |out: &Path| {
        let hook = out.join("hook.sh");
        fs::write(&hook, "echo hook >>$OUT/order").unwrap();
        format!("environment = {{ ACTIONS_RUNNER_HOOK_JOB_STARTED = '{}' }}", hook.display())
    };
    let trial = Trial::start(
        with_hook,
        &[
            "echo $GITHUB_REPOSITORY >>$OUT/order; echo HANDED=on >>$GITHUB_ENV",
            "echo $HANDED >>$OUT/order; cp $GITHUB_EVENT_PATH $OUT/event; env >$OUT/environment",
        ],
    );
    let log = trial.ends_privately(Conclusion::Success, 0).await;
    assert!(log.ends_with("muster: ran a job\n"));

    let read = |name| fs::read_to_string(trial.output(name)).unwrap();
    assert_eq!(read("order"), format!("hook\n{REPO}\non\n"));
    assert!(read("event").contains(&trial.private_texts()[0]));
    let environment = read("environment");
    assert!(environment.contains("/job-started.sh\n"), "the pool's hook was called by the script's");
    assert!(!environment.contains(&trial.world.tasks()[0].environment["MUSTER_CREDENTIAL"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failing_step_fails_the_job_and_a_pool_can_ask_for_the_runners_log() {
    let printing = |_: &_| "environment = { ACTIONS_RUNNER_PRINT_LOG_TO_STDOUT = 'true' }".into();
    let trial = Trial::start(printing, &["touch $OUT/first; exit 3", "touch $OUT/second"]);
    let log = trial.ends(Conclusion::Failure, 0).await;
    assert!(trial.output("first").exists() && !trial.output("second").exists());
    assert!(trial.private_texts().iter().all(|text| log.contains(text)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_job_stops_its_step() {
    let trial = Trial::start(|_| String::new(), &[ENDLESS, "touch $OUT/second"]);
    trial.world.until("the step has begun", |_| trial.output("begun").exists()).await;
    trial.world.cancel(trial.run);
    let log = trial.ends_privately(Conclusion::Cancelled, 0).await;
    assert!(log.contains("Job build completed with result: Canceled"));
    assert!(!trial.output("second").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_is_stopped_at_its_time_limit() {
    let trial = Trial::start(|_| "job_timeout = '20s'".into(), &[ENDLESS, "touch $OUT/second"]);
    let log = trial.ends_privately(Conclusion::Failure, 84).await;
    assert!(log.ends_with("muster: the job passed its time limit of 20 s\n"));
    assert!(trial.output("begun").exists() && !trial.output("second").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_worker_is_a_runner_that_died() {
    let trial = Trial::start(|_| String::new(), &["kill -KILL $PPID"]);
    let log = trial.ends_privately(Conclusion::Failure, 86).await;
    assert!(log.ends_with("muster: the runner's worker died during its job, with status 137\n"));
}

#[tokio::test(flavor = "multi_thread")]
async fn no_step_runs_if_the_repository_moves_to_an_unlisted_owner_after_the_launch() {
    let (boot, booted) = watch::channel(false);
    let trial = Trial::start_after(booted, |_| String::new(), &["touch $OUT/first"]);
    trial.world.until("the task is launched", |world| world.tasks().len() == 1).await;
    trial.world.forge.with(|forge, _| forge.transfer_repo(REPO, "rival"));
    boot.send(true).unwrap();

    trial.world.until("the task has ended", |world| world.tasks()[0].exit_code.is_some()).await;
    trial.world.until("its processes have ended", |_| !trial.has_processes()).await;
    assert_eq!(trial.world.tasks()[0].exit_code, Some(87));
    assert!(trial.task_log().contains("muster: refused a job"));
    assert!(!trial.output("first").exists());
}
