//! `muster init`.

use std::fs;
use std::path::Path;

use muster_core::config::Config;
use muster_e2e::deployed::{Ran, muster_in};
use muster_e2e::tools;
use muster_e2e::world::binaries;
use tokio::process::Command;

async fn run(directory: &Path, arguments: &str) -> Ran {
    Ran::from(&mut muster_in(directory, arguments), "").await
}

fn written(directory: &Path) -> Config {
    muster::config_file::read(&directory.join("muster.toml")).unwrap()
}

#[tokio::test]
async fn one_flag_gives_a_config_that_check_accepts_and_that_fits_a_new_account() {
    let home = tempfile::tempdir().unwrap();
    run(home.path(), "init --repos acme/*,octo/site").await.expect(0, &["Next: muster deploy"]);

    let checked = run(home.path(), "check").await;
    checked.expect(0, &["https://github.com for acme/*, octo/site", "up to 3 runners of 2 vCPU"]);
    assert!(!checked.text.contains("warning"), "{}", checked.text);
}

#[tokio::test]
async fn every_setting_that_is_commented_out_is_valid_when_switched_on() {
    let home = tempfile::tempdir().unwrap();
    run(home.path(), "init --repos acme/widgets").await.expect(0, &[]);

    let text = fs::read_to_string(home.path().join("muster.toml")).unwrap();
    let is_setting = |line: &&str| line.split(' ').nth(1) == Some("=");
    let lines: Vec<_> =
        text.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line)).collect();
    let config = Config::parse("muster.toml", &lines.join("\n")).unwrap();
    assert!(config.pools["linux"].spot && !config.forges["github"].webhooks);
}

#[tokio::test]
async fn an_existing_file_is_replaced_only_with_force() {
    let home = tempfile::tempdir().unwrap();
    let gitea = "init --forge gitea --url https://git.example.com --repos acme/widgets --region eu-west-1";
    fs::write(home.path().join("muster.toml"), "mine").unwrap();

    run(home.path(), gitea).await.expect(2, &["already exists", "--force"]);
    assert_eq!(fs::read_to_string(home.path().join("muster.toml")).unwrap(), "mine");
    run(home.path(), &format!("{gitea} --config it's.toml"))
        .await
        .expect(0, &[r#"deploy --config "it's.toml""#]);
    run(home.path(), &format!("{gitea} --force")).await.expect(0, &[]);
    assert_eq!(written(home.path()).stack.region.as_deref(), Some("eu-west-1"));
}

#[tokio::test]
async fn missing_or_bad_answers_are_named_and_nothing_is_written() {
    let home = tempfile::tempdir().unwrap();
    for (arguments, complaint) in [
        ("init", "no terminal"),
        ("init --repos widgets", "\"widgets\" is not a repository"),
        ("init --repos a/b --forge gitea", "give Gitea's address"),
        ("init --repos a/b --url https://git.example.com", "--forge gitea"),
        ("init --repos a/b --label linux", "label particular to this pool"),
        ("init --repos a/b --stack x\"\ndashboard=false\n#", "a stack name is"),
    ] {
        run(home.path(), arguments).await.expect(2, &[complaint]);
    }
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn on_a_terminal_it_asks_and_asks_again_after_a_bad_answer() {
    // This script types each answer once its prompt has appeared.
    const TYPIST: &str = "
import os, pty, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execv(sys.argv[1], ['muster', 'init', '--forge', 'gitea'])
for prompt, answer in zip(sys.argv[2::2], sys.argv[3::2]):
    shown = b''
    while prompt.encode() not in shown:
        shown += os.read(terminal, 1)
    os.write(terminal, answer.encode())
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))";
    let home = tempfile::tempdir().unwrap();
    let dialogue = [
        ["Its address", "git.example.com\n"],
        ["write a whole address", "https://git.example.com\n"],
        ["Repositories", "acme/widgets, octo/*\n"],
        ["Region", "\n"],
    ];
    let mut typist = Command::new(tools::path("python3"));
    typist.args(["-c", TYPIST]).arg(binaries::muster()).args(dialogue.as_flattened());
    let typed = typist.current_dir(home.path()).env("TERM", "xterm").kill_on_drop(true).status();
    assert!(
        tokio::time::timeout(std::time::Duration::from_secs(60), typed).await.unwrap().unwrap().success()
    );

    let config = written(home.path());
    assert_eq!(config.forges["gitea"].url, "https://git.example.com");
    assert_eq!(config.forges["gitea"].repos, ["acme/widgets", "octo/*"]);
    assert_eq!(config.stack.region, None);
}

#[tokio::test]
async fn synth_writes_no_bundle_over_the_files_beside_the_config() {
    let home = tempfile::tempdir().unwrap();
    run(home.path(), "init --repos acme/widgets --config other.toml").await.expect(0, &[]);
    run(home.path(), "synth --config other.toml --bundle .").await.expect(2, &["name another directory"]);
    assert!(!home.path().join("muster.toml").exists());
}

#[tokio::test]
async fn a_reader_that_has_gone_causes_no_panic() {
    let home = tempfile::tempdir().unwrap();
    for (arguments, code) in [("init --repos acme/widgets", 0), ("check", 2), ("synth", 2)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        Ran::from(muster_in(home.path(), arguments).stdout(writer), "").await.expect(code, &[]);
    }
}
