//! The start script as a process, with a fake runner and a clock that the test moves.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use muster_e2e::tools;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tempfile::TempDir;

pub const CONNECT_TIMEOUT: u32 = 100;
pub const IDLE_TIMEOUT: u32 = 200;
pub const JOB_TIMEOUT: u32 = 300;
pub const SECRET: &str = r#"{"token":"marker-secret"}"#;

/// A shell function that makes each `sleep` of whole seconds last until the test says that they have passed.
const FAKE_CLOCK: &str = r#"sleep() {
  echo "$1" >>"$STAGE/timers"
  case $1 in *.*) command sleep "$1" && return ;; esac
  until [ -e "$STAGE/cue.$1" ]; do command sleep 0.05; done
  echo "$1" >>"$STAGE/expired"
}
"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    GitHub,
    Gitea,
}
pub const BOTH: &[Kind] = &[Kind::GitHub, Kind::Gitea];

/// Runs `story` for each kind of runner under each shell, all in parallel.
pub fn play(kinds: &[Kind], story: impl Fn(Setup) + Sync) {
    thread::scope(|scope| {
        for &kind in kinds {
            for shell in ["dash", "busybox"] {
                let story = &story;
                thread::Builder::new()
                    .name(format!("{kind:?} under {shell}"))
                    .spawn_scoped(scope, move || story(Setup::new(kind, shell)))
                    .unwrap();
            }
        }
    });
}

pub struct Setup {
    pub kind: Kind,
    command: Command,
    prelude: String,
    stage: TempDir,
    links: Option<TempDir>,
}

impl Setup {
    fn new(kind: Kind, shell: &str) -> Self {
        let stage = tempfile::Builder::new().prefix("start script ").tempdir().unwrap();
        let (name, program, version) = match kind {
            Kind::GitHub => ("github", "Runner.Listener", "2.330.0"),
            Kind::Gitea => ("gitea", "gitea-runner", "gitea-runner version v3.3.0"),
        };
        let [bin, tmp] = ["bin", "tmp"].map(|name| stage.path().join(name));
        fs::create_dir(&bin).unwrap();
        fs::create_dir(&tmp).unwrap();
        let fake = tools::root().join("tests/e2e/tests/e2e/start_script/fake-runner.sh");
        symlink(fake, bin.join(program)).unwrap();
        symlink(tools::path(shell), bin.join("sh")).unwrap();
        if shell == "busybox" {
            // As on Alpine, the utilities are busybox's too.
            for applet in
                "base64 cat chmod cp dirname grep head id ln mkdir mkfifo mktemp readlink rm sed seq sleep \
                 sort tail tr"
                    .split(' ')
            {
                symlink(tools::path(shell), bin.join(applet)).unwrap();
            }
        }

        // Tests that were started in the background ignore INT, and the script must not inherit that.
        let mut command = Command::new("/usr/bin/env");
        command
            .arg("--default-signal=INT")
            .arg(bin.join("sh"))
            .env_clear()
            .current_dir("/proc") // Nobody can write here.
            .env("PATH", format!("{}:/usr/bin:/bin", bin.display()))
            .env("HOME", stage.path())
            .env("TMPDIR", tmp)
            .env("STAGE", stage.path())
            .env("FAKE_VERSION", version)
            .env("MUSTER_RUNNER_KIND", name)
            .env("MUSTER_CREDENTIAL", BASE64_STANDARD.encode(SECRET))
            .env("MUSTER_CONNECT_TIMEOUT", CONNECT_TIMEOUT.to_string())
            .env("MUSTER_IDLE_TIMEOUT", IDLE_TIMEOUT.to_string())
            .env("MUSTER_JOB_TIMEOUT", JOB_TIMEOUT.to_string());
        Self { kind, command, prelude: FAKE_CLOCK.into(), stage, links: None }
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    /// Lets the script install its hook, by giving it a `TMPDIR` without spaces and no Docker daemon.
    pub fn allow_hooks(mut self) -> Self {
        let links = tempfile::tempdir().unwrap();
        symlink(self.stage.path().join("tmp"), links.path().join("tmp")).unwrap();
        self.command.env("TMPDIR", links.path().join("tmp"));
        self.command.env("DOCKER_HOST", format!("unix://{}/absent", links.path().display()));
        Self { links: Some(links), ..self }
    }

    pub fn real_clock(mut self) -> Self {
        self.prelude.clear();
        self
    }

    /// Makes one of the script's utilities do nothing.
    pub fn disable_utility(mut self, name: &str) -> Self {
        self.prelude += &format!("{name}() {{ :; }}\n");
        self
    }

    pub fn user_id(mut self, id: u32) -> Self {
        self.prelude += &format!("id() {{ echo {id}; }}\n");
        self
    }

    /// Returns the first directory on `PATH`.
    pub fn bin(&self) -> PathBuf {
        self.stage.path().join("bin")
    }

    /// Puts a fake program on `PATH`.
    pub fn program(self, name: &str, body: &str) -> Self {
        // Another process writes the file. If this process had it open for writing when a parallel test
        // forked, the file could not be executed.
        let path = self.bin().join(name);
        let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0""#;
        assert!(Command::new("sh").args(["-c", write]).arg(&path).arg(body).status().unwrap().success());
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        self
    }

    /// Starts the script as ECS does. `plot` is what the fake runner does.
    pub fn start(mut self, plot: &str) -> Task {
        let script = fs::read_to_string(tools::root().join("infra/runner/start.sh")).unwrap();
        let output = fs::File::create(self.stage.path().join("output")).unwrap();
        self.command.args(["-c", &(self.prelude + &script)]).env("FAKE_PLOT", plot).process_group(0);
        self.command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output);
        Task { process: self.command.spawn().unwrap(), stage: self.stage, _links: self.links }
    }
}

pub struct Task {
    process: Child,
    stage: TempDir,
    _links: Option<TempDir>,
}

impl Task {
    /// Returns the contents of a file that the script or the runner wrote into `$STAGE`.
    pub fn read(&self, name: &str) -> String {
        read(self.stage.path().join(name))
    }

    pub fn until(&self, what: &str, mut done: impl FnMut() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !done() {
            assert!(Instant::now() < deadline, "gave up waiting for {what}:\n{}", self.read("output"));
            thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn prints(&self, text: &str) {
        self.until(text, || self.read("output").contains(text));
    }

    /// Ends the runner's `await NAME`.
    pub fn cue(&self, name: &str) {
        fs::write(self.stage.path().join(format!("cue.{name}")), "").unwrap();
    }

    /// Returns how many timers of this length the script has set.
    pub fn timers(&self, seconds: u32) -> usize {
        self.read("timers").lines().filter(|line| *line == seconds.to_string()).count()
    }

    pub fn sets_timer(&self, seconds: u32) {
        self.until(&format!("a timer of {seconds} s"), || self.timers(seconds) > 0);
    }

    /// Waits for a timer of this length, and lets it run out.
    pub fn pass(&self, seconds: u32) {
        self.sets_timer(seconds);
        self.cue(&seconds.to_string());
    }

    /// Calls `pass` and waits until the timer has fired. This suits a timer that should have no effect.
    pub fn run_out(&self, seconds: u32) {
        self.pass(seconds);
        self.until("the timer to fire", || {
            self.read("expired").lines().any(|line| line == seconds.to_string())
        });
    }

    pub fn runner_is_frozen(&self) -> bool {
        let status = read(format!("/proc/{}/status", self.read("runner.pid").trim()));
        status.contains("(stopped)")
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// Returns the command line and environment of each live process that this task started.
    pub fn processes(&self) -> Vec<(String, String)> {
        let mark = format!("STAGE={}\0", self.stage.path().display());
        let entries = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        entries
            .map(|path| (read(path.join("environ")), path))
            .filter(|(environment, _)| environment.contains(&mark))
            .map(|(environment, path)| (read(path.join("cmdline")), environment))
            .collect()
    }

    /// Checks the exit code, the closing line and that nothing is left, and returns the output.
    pub fn ends(&mut self, code: i32, reason: &str) -> String {
        let stat = format!("/proc/{}/status", self.pid());
        self.until("the script to end", || read(&stat).contains("(zombie)"));
        self.until("its processes to end", || self.processes().is_empty());
        let output = self.read("output");
        assert_eq!(self.process.wait().unwrap().code(), Some(code), "{output}");
        let closing = output.lines().rfind(|line| line.starts_with("muster: "));
        assert!(closing.is_some_and(|line| line.contains(reason)), "{output}");
        assert!(!output.contains(SECRET) && !output.contains(&BASE64_STANDARD.encode(SECRET)));
        assert_eq!(fs::read_dir(self.stage.path().join("tmp")).unwrap().count(), 0, "files are left");
        output
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if thread::panicking() {
            let _ = killpg(self.pid(), Signal::SIGKILL);
            let _ = self.process.wait();
        }
    }
}

fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
