//! `infra/runner/start.sh`, run as a real process under dash and busybox sh.

mod deregistration;
mod real_runner;
mod signs_of_a_job;
mod task;

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::{Signal, killpg};
use task::Kind::{GitHub, Gitea};
use task::{BOTH, CONNECT_TIMEOUT, IDLE_TIMEOUT, JOB_TIMEOUT, SECRET, Setup, play};

const IDLES: &str = "heed_signals; online; await never";
const WORKS: &str = "heed_signals; online; job; await finish";

#[test]
fn a_job_ends_with_0_after_the_version_and_the_runners_output() {
    play(BOTH, |setup| {
        let version = match setup.kind {
            GitHub => "muster: Runner.Listener version 2.330.0\n",
            Gitea => "muster: gitea-runner version 3.3.0\n",
        };
        let plot = r"online; job; printf '%s\n%s' '  a\n * $(b) %s' 'no newline'";
        let output = setup.start(plot).ends(0, "ran a job");
        assert!(output.starts_with(version), "{output}");
        assert!(output.ends_with("\n  a\\n * $(b) %s\nno newline\nmuster: ran a job\n"), "{output}");
    });
}

#[test]
fn gitea_runs_under_its_older_name_with_limits_beyond_the_jobs() {
    play(&[Gitea], |setup| {
        fs::rename(setup.bin().join("gitea-runner"), setup.bin().join("act_runner")).unwrap();
        let setup = setup.env("FAKE_VERSION", "act_runner version v0.2.12");
        let output = setup.start(r#"echo "$1 $2"; cat "$3"; online; job"#).ends(0, "ran a job");
        assert!(output.contains("daemon --config\nrunner:\n  timeout: 360s\n  shutdown_timeout: 420s\n"));
    });
}

#[test]
fn bad_settings_cannot_start() {
    for (name, value) in [
        ("MUSTER_CREDENTIAL", ""),
        ("MUSTER_CREDENTIAL", "x"),
        ("MUSTER_RUNNER_KIND", "gitlab"),
        ("MUSTER_JOB_TIMEOUT", "5m"),
        ("MUSTER_IDLE_TIMEOUT", ""),
        ("MUSTER_SHORT_IDLE_TIMEOUT", "soon"),
        ("TMPDIR", "/proc"),
    ] {
        play(&[Gitea], |setup| drop(setup.env(name, value).start("online; job").ends(81, name)));
    }
}

#[test]
fn a_missing_or_broken_program_cannot_start() {
    play(&[Gitea], |setup| {
        fs::remove_file(setup.bin().join("gitea-runner")).unwrap();
        setup.start("").ends(81, "no gitea-runner or act_runner");
    });
    play(&[GitHub], |setup| {
        fs::remove_file(setup.bin().join("Runner.Listener")).unwrap();
        setup.program("Runner.Listener", "echo no libicu; exit 1").start("").ends(81, "no libicu");
    });
}

#[test]
fn a_runner_that_ends_before_it_is_online_could_not_start_even_with_status_0() {
    for plot in ["exit 0", "exit 1"] {
        play(BOTH, |setup| drop(setup.start(plot).ends(81, "before it was online")));
    }
}

#[test]
fn a_runner_too_old_for_one_job_mode_is_not_started() {
    play(BOTH, |setup| {
        let version = if setup.kind == GitHub { "2.99.0" } else { "act_runner version v0.2.9" };
        let mut task = setup.env("FAKE_VERSION", version).start("online; job");
        task.ends(82, "too old");
        assert_eq!(task.read("runner.pid"), "");
    });
}

#[test]
fn a_development_build_without_a_version_runs() {
    play(&[Gitea], |setup| drop(setup.env("FAKE_VERSION", "dev").start("online; job").ends(0, "ran a job")));
}

#[test]
fn a_runner_that_github_refuses_is_too_old_whatever_its_status() {
    for plot in [
        "online; echo 'Runner version v2.330.0 is deprecated and cannot receive messages.'; exit 0",
        r#"[ "$ACTIONS_RUNNER_RETURN_VERSION_DEPRECATED_EXIT_CODE" = 1 ] && exit 7"#,
    ] {
        play(&[GitHub], |setup| drop(setup.start(plot).ends(82, "GitHub refuses version 2.330.0")));
    }
}

#[test]
fn a_runner_that_never_comes_online_is_stopped() {
    play(BOTH, |setup| {
        let mut task = setup.start("heed_signals; echo connecting; await never");
        task.prints("connecting");
        task.pass(CONNECT_TIMEOUT);
        task.ends(83, "not online after 100 s");
    });
}

#[test]
fn a_deregistered_runner_was_idle() {
    for plot in ["online; exit 0", "online; exit 1"] {
        play(BOTH, |setup| drop(setup.start(plot).ends(80, "idle")));
    }
}

#[test]
fn an_idle_github_runner_retires() {
    play(&[GitHub], |setup| {
        let mut task = setup.start(IDLES);
        task.pass(IDLE_TIMEOUT);
        task.pass(1);
        assert!(task.ends(80, "no job came in 200 s").contains("got INT"));
    });
}

#[test]
fn a_short_idle_timeout_replaces_the_pools() {
    play(BOTH, |setup| {
        let freeze = if setup.kind == GitHub { 1 } else { 4 };
        let mut task = setup.env("MUSTER_SHORT_IDLE_TIMEOUT", "30").start(IDLES);
        for seconds in [30, freeze, 1] {
            task.pass(seconds);
        }
        task.ends(80, "no job came in 30 s");
        assert_eq!(task.timers(IDLE_TIMEOUT), 0);
    });
}

#[test]
fn an_idle_gitea_runner_is_drained_between_two_fetches() {
    play(&[Gitea], |setup| {
        let mut task = setup.start(IDLES);
        task.pass(IDLE_TIMEOUT);
        task.until("the freeze", || task.runner_is_frozen());
        task.pass(4);
        task.sets_timer(1);
        assert!(!task.runner_is_frozen() && !task.read("output").contains("got TERM"));
        task.pass(1);
        assert!(task.ends(80, "no job came in 200 s").contains("got TERM"));
    });
}

#[test]
fn a_job_announced_as_the_idle_timer_fires_is_not_cancelled() {
    play(BOTH, |setup| {
        let mut task = setup.start("heed_signals; online; (await assigned; job) & echo forked; await finish");
        task.prints("forked");
        task.pass(IDLE_TIMEOUT);
        task.until("the freeze", || task.runner_is_frozen());
        task.cue("assigned");
        task.sets_timer(JOB_TIMEOUT);
        for timer in ["1", "4", "finish"] {
            task.cue(timer);
        }
        assert!(!task.ends(0, "ran a job").contains("got "));
    });
}

#[test]
fn a_gitea_job_that_begins_during_the_drain_gets_its_full_time_limit() {
    play(&[Gitea], |setup| {
        let mut task = setup.start("trap job TERM; online; await finish");
        for seconds in [IDLE_TIMEOUT, 4, 1, CONNECT_TIMEOUT] {
            task.pass(seconds);
        }
        task.sets_timer(JOB_TIMEOUT);
        task.run_out(60);
        task.cue("finish");
        task.ends(0, "ran a job");
    });
}

#[test]
fn the_time_limit_counts_from_the_jobs_start_and_imitated_markers_change_nothing() {
    play(BOTH, |setup| {
        let mut task =
            setup.start("heed_signals; online; await assigned; job; online; job; echo imitated; await never");
        task.sets_timer(IDLE_TIMEOUT);
        assert_eq!(task.timers(JOB_TIMEOUT), 0);
        task.cue("assigned");
        task.prints("imitated");
        task.run_out(CONNECT_TIMEOUT);
        task.run_out(IDLE_TIMEOUT);
        task.pass(JOB_TIMEOUT);
        task.ends(84, "time limit of 300 s");
        assert_eq!(
            [task.timers(IDLE_TIMEOUT), task.timers(JOB_TIMEOUT), task.timers(1), task.timers(4)],
            [1, 1, 0, 0]
        );
    });
}

#[test]
fn the_time_limit_holds_on_the_real_clock() {
    play(BOTH, |setup| {
        drop(setup.real_clock().env("MUSTER_JOB_TIMEOUT", "1").start(WORKS).ends(84, "time limit"))
    });
}

#[test]
fn a_signal_reaches_each_runner_as_the_one_it_understands() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        play(BOTH, |setup| {
            let forwarded = if setup.kind == GitHub { "got INT" } else { "got TERM" };
            let mut task = setup.start(WORKS);
            task.sets_timer(JOB_TIMEOUT);
            task.signal(signal);
            assert!(task.ends(85, "signal").contains(forwarded));
        });
    }
}

#[test]
fn a_signal_to_the_whole_process_group_still_lets_the_runner_finish() {
    play(BOTH, |setup| {
        let mut task =
            setup.start("trap 'echo stopping' TERM; trap : INT; online; await finish; echo goodbye");
        task.sets_timer(IDLE_TIMEOUT);
        killpg(task.pid(), Signal::SIGTERM).unwrap();
        task.until("the grace period", || task.timers(5) + task.timers(25) > 0);
        task.cue("finish");
        assert!(task.ends(85, "signal").contains("goodbye"));
    });
}

#[test]
fn stopping_a_busy_gitea_runner_ends_its_step_so_that_it_can_report() {
    play(&[Gitea], |setup| {
        let mut task =
            setup.start("trap : TERM; online; job; sh -c 'echo step; exec sleep 600'; echo reported");
        task.prints("step");
        task.pass(JOB_TIMEOUT);
        assert!(task.ends(84, "time limit").contains("reported"));
    });
}

#[test]
fn a_runner_that_ignores_signals_is_killed() {
    play(BOTH, |setup| {
        let grace = if setup.kind == GitHub { 25 } else { 5 };
        let mut task = setup.start("trap '' INT TERM; online; job; await never");
        task.pass(JOB_TIMEOUT);
        task.pass(grace);
        task.ends(84, "time limit");
    });
}

#[test]
fn a_runner_that_dies_during_its_job_is_told_from_one_that_fails_after_it() {
    play(BOTH, |setup| drop(setup.start("online; job; kill -KILL $$").ends(86, "status 137")));
    let plot = "online; job; echo 'Job build completed with result: Failed'; exit 2";
    play(&[GitHub], |setup| drop(setup.start(plot).ends(0, "ran a job")));
}

#[test]
fn a_worker_that_dies_is_told_from_a_job_that_fails() {
    let plot = r#"
        online; job; mkdir _diag
        log() { echo "[2027-01-01 00:00:02Z INFO $2] $3" >>"_diag/Runner_$1-utc.log"; }
        log 20260101-000000 JobDispatcher 'Worker finished for job 0a-1b. Code: 134'
        log 20270101-000000 Terminal 'WRITE LINE: Running job: JobDispatcher] Worker finished for job 0. Code: 1'
        log 20270101-000000 JobDispatcher "Worker finished for job 2c-3d. Code: $STATUS"
        echo 'Job build completed with result: Failed'"#;
    for (status, code, reason) in [("102", 0, "ran a job"), ("137", 86, "status 137"), ("1", 86, "status 1")]
    {
        play(&[GitHub], |setup| drop(setup.env("STATUS", status).start(plot).ends(code, reason)));
    }
}

#[test]
fn githubs_diagnostic_log_is_printed_only_if_the_pool_asks() {
    for (asks, seen) in [("", "prints: unset\n"), ("1", "prints: 1\n")] {
        play(&[GitHub], |setup| {
            let setup = setup.env("ACTIONS_RUNNER_PRINT_LOG_TO_STDOUT", "1").env("MUSTER_PRINT_LOG", asks);
            let plot = r#"online; job; echo "prints: ${ACTIONS_RUNNER_PRINT_LOG_TO_STDOUT-unset}""#;
            assert!(setup.start(plot).ends(0, "ran a job").contains(seen));
        });
    }
}

#[test]
fn the_listener_is_restarted_three_times_at_most() {
    play(&[GitHub], |setup| {
        let mut task = setup.start("exit 2");
        task.pass(5);
        task.ends(81, "status 2");
        assert_eq!(task.read("runner.pid").lines().count(), 4);
    });
}

#[test]
fn the_listener_is_restarted_once_its_update_has_finished() {
    play(&[GitHub], |setup| {
        let plot = "if [ -e updated ]; then online; job; else (await update; touch updated update.finished; \
            echo updated) & exit 4; fi";
        let mut task = setup.start(plot);
        task.sets_timer(1);
        assert_eq!(task.read("runner.pid").lines().count(), 1);
        task.cue("update");
        task.prints("updated");
        task.pass(1);
        task.ends(0, "ran a job");
    });
}

#[test]
fn processes_that_a_job_leaves_behind_neither_delay_nor_outlive_the_script() {
    let plot =
        "online; job; sleep 600 & setsid sh -c \"trap '' TERM; echo daemon; sleep 600\" & await finish";
    play(BOTH, |setup| {
        let mut task = setup.start(plot);
        task.prints("daemon");
        task.cue("finish");
        task.ends(0, "ran a job");
    });
}

#[test]
fn only_the_runner_gets_the_credential() {
    let plot = r#"
        printf %s "${ACTIONS_RUNNER_INPUT_JITCONFIG:-$(base64 <.runner)}" >"$STAGE/received"
        unset ACTIONS_RUNNER_INPUT_JITCONFIG
        online; job; await look
        echo searched; find . -type f ! -name config.yaml | sed 's/^/found /'"#;
    play(BOTH, |setup| {
        let credential = BASE64_STANDARD.encode(SECRET);
        let mut task = setup.start(plot);
        task.sets_timer(JOB_TIMEOUT);
        assert_eq!(task.read("received"), credential);
        for (command_line, environment) in task.processes() {
            assert!(!command_line.contains(&credential));
            let elsewhere = environment.replace(&format!("_JITCONFIG={credential}"), "");
            assert!(!elsewhere.contains(&credential), "{environment}");
            assert!(elsewhere == environment || environment.contains("MUSTER_RUNNER_DIR="));
        }
        task.cue("look");
        let output = task.ends(0, "ran a job");
        assert!(output.contains("searched\n") && !output.contains("found"), "{output}");
    });
}

/// Adds Docker's programs to `setup`. All of them are fakes, so nothing here reaches a real daemon.
fn with_docker(setup: Setup, dockerd: &str) -> Setup {
    setup
        .env("MUSTER_DOCKER", "1")
        .program("dockerd", dockerd)
        .program("docker", r#"test -e "$STAGE/cue.docker""#)
        .program("sudo", r#"echo "$1 $2" >>"$STAGE/sudo"; shift; exec "$@""#)
}

#[test]
fn the_runner_waits_for_docker_which_takes_sudo_unless_root() {
    for (user, sudo) in [(0, ""), (1001, "-n dockerd\n-n sh\n")] {
        play(&[GitHub], |setup| {
            let dockerd = r#"echo $$ >"$2"; echo up >"$STAGE/dockerd"; exec sleep 600"#;
            let mut task = with_docker(setup.user_id(user), dockerd).start("online; job");
            task.until("dockerd", || !task.read("dockerd").is_empty());
            assert_eq!(task.read("runner.pid"), "");
            task.cue("docker");
            task.ends(0, "ran a job");
            assert_eq!(task.read("sudo"), sudo);
        });
    }
}

#[test]
fn a_docker_daemon_that_fails_or_stays_silent_cannot_start() {
    play(&[Gitea], |setup| {
        let output = with_docker(setup, "echo not privileged; exit 1").start("").ends(81, "dockerd");
        assert!(output.contains("not privileged"));
    });
    play(&[Gitea], |setup| {
        let mut task = with_docker(setup, "exec sleep 600").start("");
        task.pass(CONNECT_TIMEOUT);
        task.ends(81, "dockerd");
    });
}

#[test]
fn on_gitea_a_job_gets_a_container_with_the_tasks_files_and_variables_but_not_its_credential() {
    let docker = r#"echo "$*" >>"$STAGE/docker"; case $1 in image) exit 1 ;; import) cat >/dev/null ;; esac"#;
    let runner_file = BASE64_STANDARD.encode(r#"{"labels":["a:host","b:host"]}"#);
    let start = |setup, docker| {
        let setup = with_docker(setup, "exec sleep 600").program("docker", docker).env("COLOUR", "blue");
        let setup = setup.program("tar", r#"echo "$*" >"$STAGE/tar""#).env("MUSTER_CREDENTIAL", &runner_file);
        setup.start("cat .runner config.yaml; echo; online; job")
    };
    play(&[Gitea], |setup| {
        let mut task = start(setup, docker);
        let output = task.ends(0, "ran a job");
        assert!(output.contains(r#"["a:docker://muster/job","b:docker://muster/job"]"#), "{output}");
        assert!(output.contains("container:\n  force_pull: false\n"), "{output}");
        assert!(task.read("tar").contains("/tmp/muster."), "the directory with the credential is left out");
        let calls = task.read("docker");
        assert!(calls.contains("--env COLOUR ") && !calls.contains("--env MUSTER_"), "{calls}");
        assert!(calls.contains("import - muster/root\n") && calls.contains("commit muster-job muster/job\n"));
    });
    play(&[Gitea], |setup| {
        let output =
            start(setup, r#"[ "$1" != run ] || { echo no space left; exit 1; }"#).ends(81, "a container");
        assert!(output.contains("no space left"));
    });
}

#[test]
fn dockerd_gets_another_try_and_a_gitea_jobs_containers_are_killed_at_its_time_limit() {
    let dockerd =
        r#"[ -e "$STAGE/tried" ] || { touch "$STAGE/tried"; exit 1; }; touch "$STAGE/up"; exec sleep 600"#;
    let docker = r#"case $1 in info) test -e "$STAGE/up" ;; ps) echo a b ;; kill) echo "$*" >"$STAGE/cue.killed" ;; esac"#;
    play(&[Gitea], |setup| {
        let setup = with_docker(setup, dockerd).program("docker", docker).program("tar", "");
        let mut task = setup.start("trap : TERM; online; job; await killed; echo reported");
        task.pass(JOB_TIMEOUT);
        assert!(task.ends(84, "time limit").contains("reported"));
        assert_eq!(task.read("cue.killed"), "kill a b\n");
    });
}

#[test]
fn githubs_runner_does_without_icu_in_an_image_that_lacks_it() {
    let listener = r#"[ "$DOTNET_SYSTEM_GLOBALIZATION_INVARIANT" ] || { echo "$FAKE_FAULT"; exit 134; }
        [ "$1" = --version ] && echo 2.330.0 || echo 'Running job: build'"#;
    for (fault, code, reason) in [
        ("Couldn't find a valid ICU package installed on the system.", 0, "ran a job"),
        ("libstdc++.so.6: cannot open shared object file", 81, "libstdc++"),
    ] {
        play(&[GitHub], |setup| {
            std::fs::remove_file(setup.bin().join("Runner.Listener")).unwrap();
            setup.program("Runner.Listener", listener).env("FAKE_FAULT", fault).start("").ends(code, reason);
        });
    }
}
