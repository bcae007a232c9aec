//! `muster demo`, on a machine that has nothing else installed.

use std::process::Command;

use muster_e2e::world::binaries;

#[test]
fn the_demo_needs_nothing_and_tells_its_story_in_plain_lines() {
    // The machine has no programs and no certificates, and its proxy is down.
    let machine = [("PATH", ""), ("SSL_CERT_FILE", "/dev/null"), ("http_proxy", "http://127.0.0.1:1")];
    let output = Command::new(binaries::muster()).arg("demo").env_clear().envs(machine).output().unwrap();
    let story = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{story}{:?}", output.stderr.escape_ascii());

    for line in story.lines() {
        assert!(line.chars().count() <= 80 && !line.contains(char::is_control), "{line:?}");
    }
    let words = story.split_whitespace().collect::<Vec<_>>().join(" ");
    for told in [
        "records 40 jobs and sees that 8 are duplicates",
        "no capacity for 1 of 41 launches",
        "finds 13 jobs that no webhook announced",
        "jobs that succeeded 53 of 53 tasks started 53",
        "tasks still running 0 registrations left 0 credentials left 0",
        r#"Change "fargte" to "fargate""#,
    ] {
        assert!(words.contains(told), "{told:?} is not in:\n{story}");
    }
}
