//! The operator commands, run as a user runs them.

mod commands;
mod prune;
mod real_gitea;
mod trouble;
mod verdicts;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::Stdio;

use axum::extract::connect_info::MockConnectInfo;
use muster_e2e::world::{World, binaries, eventually};
use muster_sandbox::forge::{JobId, RunId};
use muster_sandbox::serve::Server;
use serde_json::Value;

/// A user at a terminal of 80 columns.
struct Operator {
    target: Vec<String>,
    variables: BTreeMap<String, String>,
    _server: Option<Server>,
}

struct Output {
    code: i32,
    text: String,
    errors: String,
}

impl Output {
    /// Whether the text says this, wherever its lines are broken.
    fn says(&self, words: &str) -> bool {
        self.text.split_whitespace().collect::<Vec<_>>().join(" ").contains(words)
    }

    #[track_caller]
    fn assert_says(&self, phrases: &[&str]) {
        let mut rest = &self.text.split_whitespace().collect::<Vec<_>>().join(" ")[..];
        for phrase in phrases {
            rest = rest
                .split_once(phrase)
                .unwrap_or_else(|| panic!("no {phrase:?}, in order, in:\n{}{}", self.text, self.errors))
                .1;
        }
    }
}

impl Operator {
    fn of(world: &World) -> Self {
        let server = serve(world, ([127, 0, 0, 1], 1).into());
        Self {
            target: vec!["--local".into(), server.addr().to_string()],
            variables: BTreeMap::new(),
            _server: Some(server),
        }
    }

    fn at(address: &str) -> Self {
        Self { target: vec!["--local".into(), address.into()], variables: BTreeMap::new(), _server: None }
    }

    fn command(&self, arguments: &[&str]) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(binaries::muster());
        command
            .args(arguments)
            .args(&self.target)
            .env_clear()
            .envs(&self.variables)
            .stdin(Stdio::null())
            .kill_on_drop(true);
        command
    }

    /// Runs a command, and checks that its output has no escape codes and fits in 80 columns. Only a line
    /// with one unbreakable word may be longer.
    async fn run(&self, arguments: &[&str]) -> Output {
        let output = self.command(arguments).output().await.unwrap();
        let [text, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!text.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'), "{text:?}");
        for line in text.lines().filter(|_| !arguments.contains(&"--json")) {
            assert!(line.chars().count() <= 80 || line.split_whitespace().count() == 1, "too wide: {line}");
        }
        println!("$ muster {}\n{text}{errors}", arguments.join(" "));
        Output { code: output.status.code().unwrap(), text, errors }
    }

    async fn json(&self, arguments: &[&str]) -> Value {
        let output = self.run(&[arguments, &["--json"]].concat()).await;
        serde_json::from_str(&output.text).unwrap_or_else(|_| panic!("{}{}", output.text, output.errors))
    }

    /// Waits until `why` gives the verdict `code`, and returns the command's text output.
    async fn verdict(&self, url: &str, code: &str) -> Output {
        let reached = eventually(async || {
            let before = self.json(&["why", url]).await["verdict"].take();
            if before["code"] != code {
                return None;
            }
            // A probe can change the verdict between the two calls, so the text must give the same next step.
            let output = self.run(&["why", url]).await;
            output.says(before["next_step"].as_str().unwrap()).then_some(output)
        });
        reached.await.unwrap_or_else(|| panic!("the verdict never became {code}"))
    }
}

fn serve(world: &World, peer: SocketAddr) -> Server {
    Server::start(world.embedded().router().layer(MockConnectInfo(peer)))
}

fn run_url(world: &World, repo: &str, run: RunId) -> String {
    format!("{}/{repo}/actions/runs/{run}", world.forge.url())
}

fn job_url(world: &World, repo: &str, job: JobId) -> String {
    let run = world.forge.with(|forge, _| forge.job(job).unwrap().run);
    format!("{}/job/{job}", run_url(world, repo, run))
}
