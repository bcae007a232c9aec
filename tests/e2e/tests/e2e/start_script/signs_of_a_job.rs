//! The script never mistakes a busy runner for an idle one, whichever signs of the job are missing.

use std::fs;

use super::task::Kind::{GitHub, Gitea};
use super::task::{BOTH, CONNECT_TIMEOUT, IDLE_TIMEOUT, JOB_TIMEOUT, Task, play};

const OWN_HOOK: &str = "ACTIONS_RUNNER_HOOK_JOB_STARTED";

/// Checks that the job has its time limit, and that it ends by itself.
fn finishes_its_job(mut task: Task) -> String {
    task.sets_timer(JOB_TIMEOUT);
    task.cue("finish");
    task.ends(0, "ran a job")
}

#[test]
fn giteas_newer_wording_announces_a_job() {
    let line = r#"time="2027-01-01T00:00:01Z" level=info msg="task started" job=build task_id=7"#;
    play(&[Gitea], |setup| {
        drop(finishes_its_job(setup.start(&format!("online; echo '{line}'; await finish"))))
    });
}

#[test]
fn the_hook_announces_a_job_of_which_nothing_is_printed() {
    play(BOTH, |setup| {
        let output = finishes_its_job(setup.allow_hooks().start("online; run_hook; await finish"));
        assert!(output.contains("the hook ended with 0\n"), "{output}");
    });
}

#[test]
fn the_hook_succeeds_even_if_it_cannot_reach_the_script() {
    play(BOTH, |setup| {
        let plot = "online; job; rm events; mkdir events; run_hook";
        let output = setup.allow_hooks().start(plot).ends(0, "ran a job");
        assert!(output.ends_with("\nthe hook ended with 0\nmuster: ran a job\n"), "{output}");
    });
}

#[test]
fn the_users_own_hook_still_runs_and_can_fail_the_job() {
    let directory = tempfile::tempdir().unwrap();
    let own = directory.path().join("own.sh");
    fs::write(&own, "echo \"ran $0\"\n(exit 3)\necho went on\n").unwrap();
    play(BOTH, |setup| {
        let setup = setup.allow_hooks().env(OWN_HOOK, own.to_str().unwrap());
        let output = finishes_its_job(setup.start("online; run_hook; await finish"));
        assert!(output.contains(&format!("ran {}\nthe hook ended with 3\n", own.display())), "{output}");
    });
}

#[test]
fn a_users_hook_that_ours_cannot_call_stays_in_place() {
    for own in ["/opt/hook.ps1", "/opt/my hook.sh"] {
        play(&[GitHub], |setup| {
            let mut task = setup.allow_hooks().env(OWN_HOOK, own).start("online; job; hook_path");
            assert!(task.ends(0, "ran a job").contains(&format!("\n{own}\n")));
        });
    }
}

#[test]
fn no_hook_is_set_where_it_might_fail_the_job() {
    let has_none = |mut task: Task| assert!(task.ends(0, "ran a job").contains("hook: <>"));
    let plot = r#"online; job; echo "hook: <$(hook_path)>""#;
    // The temporary directory's name has spaces.
    play(BOTH, |setup| has_none(setup.start(plot)));
    // The hook's file cannot be made executable.
    play(BOTH, |setup| has_none(setup.allow_hooks().disable_utility("chmod").start(plot)));
    // A job might run in a container. The fake runner connects to neither address.
    let socket = tempfile::NamedTempFile::new().unwrap();
    for host in [&format!("unix://{}", socket.path().display()), "tcp://127.0.0.1:1"] {
        play(&[Gitea], |setup| has_none(setup.allow_hooks().env("DOCKER_HOST", host).start(plot)));
    }
}

#[test]
fn a_gitea_runner_that_outlasts_its_drain_is_busy_and_not_killed() {
    for (greeting, timers) in [("online", &[IDLE_TIMEOUT, 4, 1, 60][..]), (":", &[CONNECT_TIMEOUT, 60])] {
        play(&[Gitea], |setup| {
            let task =
                setup.start(&format!("trap : TERM; {greeting}; echo ready; await finish; echo finished"));
            task.prints("ready");
            timers.iter().for_each(|&seconds| task.pass(seconds));
            assert!(finishes_its_job(task).contains("finished"));
        });
    }
}

#[test]
fn a_github_runner_with_a_worker_is_busy_and_not_interrupted() {
    for (greeting, timers) in [("online", &[IDLE_TIMEOUT, 1][..]), (":", &[CONNECT_TIMEOUT])] {
        play(&[GitHub], |setup| {
            let worker = r#"echo working; until [ -e "$STAGE/cue.finish" ]; do sleep 0.05; done"#;
            let plot = format!("heed_signals; {greeting}; Runner.Worker");
            let task = setup.program("Runner.Worker", worker).start(&plot);
            task.prints("working");
            timers.iter().for_each(|&seconds| task.pass(seconds));
            assert!(!finishes_its_job(task).contains("got INT"));
        });
    }
}
