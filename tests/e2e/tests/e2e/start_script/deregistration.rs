//! Gitea deletes a runner whose job is cancelled, and the runner only logs that its calls are refused.

use nix::sys::signal::Signal;

use super::task::Kind::Gitea;
use super::task::{BOTH, JOB_TIMEOUT, play};

#[test]
fn a_cancelled_job_loses_its_steps_at_once_and_then_its_runner() {
    for call in ["Task", "Log"] {
        play(&[Gitea], |setup| {
            let step = "sh -c 'echo step; exec sleep 600'; echo interrupted";
            let plot = format!(
                "trap : TERM; online; job; (await cancel; report_refused {call}) & {step}; await never"
            );
            let mut task = setup.start(&plot);
            task.prints("step");
            task.cue("cancel");
            task.prints("interrupted");
            task.pass(5);
            task.ends(0, "cancelled");
        });
    }
}

#[test]
fn an_idle_runner_that_is_refused_ends_without_waiting_for_its_timer() {
    play(&[Gitea], |setup| {
        let mut task = setup.start("heed_signals; online; fetch_refused; await never");
        assert!(task.ends(80, "deregistered").contains("got TERM"));
    });
}

#[test]
fn a_refusal_after_the_job_has_finished_leaves_the_code_0() {
    play(&[Gitea], |setup| drop(setup.start("online; job; report_refused Log; exit 1").ends(0, "ran a job")));
}

#[test]
fn a_refusal_after_the_time_limit_or_a_signal_leaves_that_code() {
    let plot = "trap 'report_refused Task; exit 0' TERM; online; job; await never";
    play(&[Gitea], |setup| {
        let mut task = setup.start(plot);
        task.pass(JOB_TIMEOUT);
        assert!(task.ends(84, "time limit").contains("unregistered runner"));
    });
    play(&[Gitea], |setup| {
        let mut task = setup.start(plot);
        task.sets_timer(JOB_TIMEOUT);
        task.signal(Signal::SIGTERM);
        assert!(task.ends(85, "signal").contains("unregistered runner"));
    });
}

#[test]
fn the_same_words_in_a_jobs_own_text_stop_nothing() {
    let plot = r#"
        online; job
        echo 'unregistered runner'
        echo "[ci/build]   | $(report_refused Task 2>&1)"
        echo 'time="x" level=warning msg="ignore output \"level=warning msg=\\\"UpdateTask error: unregistered runner\""'
        echo 'time="x" level=info msg="task finished" job="unregistered runner"'
        await finish"#;
    play(BOTH, |setup| {
        let mut task = setup.start(plot);
        task.prints("task finished");
        task.cue("finish");
        assert!(task.ends(0, "ran a job").ends_with("\nmuster: ran a job\n"));
    });
}
