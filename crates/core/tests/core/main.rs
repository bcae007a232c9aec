//! Tests of the pure core, through its public interface.

mod allowance;
mod config;
mod jobs;
mod links;
mod planner;
mod planner_tester;
mod report;
mod routing;
mod spend;
mod stopping;

use muster_core::config::Config;

/// Returns a config that has one GitHub forge for `acme/*`, followed by `rest`.
fn github_with(rest: &str) -> Config {
    Config::parse("muster.toml", &format!("[forges.github]\nkind = \"github\"\nrepos = [\"acme/*\"]\n{rest}"))
        .unwrap()
}

fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(ToString::to_string).collect()
}
