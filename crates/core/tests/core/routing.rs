use muster_core::backend::Backend;
use muster_core::config::Config;
use muster_core::model::repo::Repo;
use muster_core::model::size::Size;
use muster_core::route::{Refusal, route};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{github_with, strings};

const POOLS: &str = r#"
[pools.small]
labels = ["self-hosted", "fargate"]
max_cpu = 8
max_disk = "100GB"
[pools.large]
labels = ["self-hosted", "fargate", "large"]
cpu = 16
[pools.open]
labels = ["open"]
allow_public = true
"#;

fn routed(repo: &str, public: bool, labels: &[&str]) -> Result<(String, Size), Refusal> {
    let config = github_with(POOLS);
    route(&config, &config.forges["github"], &Repo::new(repo).unwrap(), public, &strings(labels))
        .map(|route| (route.pool.name.clone(), route.size))
}

fn pool(labels: &[&str]) -> Result<String, Refusal> {
    routed("acme/widgets", false, labels).map(|(pool, _)| pool)
}

#[test]
fn a_microvms_smaller_disk_does_not_draw_jobs_that_ask_for_no_docker() {
    let config =
        github_with("[pools]\ndocker = { labels = ['aws', 'docker'], docker = true }\nplain.labels = 'aws'");
    let routed =
        route(&config, &config.forges["github"], &Repo::new("acme/a").unwrap(), false, &strings(&["aws"]));
    assert_eq!(routed.unwrap().pool.name, "plain");
}

#[test]
fn the_smallest_pool_with_all_the_labels_serves_the_job() {
    assert_eq!(pool(&["Self-Hosted", "FARGATE", "linux", "x64"]).unwrap(), "small");
    assert_eq!(pool(&["fargate", "large"]).unwrap(), "large");
    assert_eq!(pool(&["large", "open"]), Err(Refusal::SplitLabels));
}

#[test]
fn generic_labels_alone_match_nothing() {
    for labels in [&[][..], &[""], &["self-hosted"], &["self-hosted", "Linux", "X64"], &["cpu-4"]] {
        assert_eq!(pool(labels), Err(Refusal::NoParticularLabel), "{labels:?}");
    }
}

#[test]
fn a_slip_in_a_label_is_named_with_the_nearest() {
    let unknown = |label: &str, nearest: Option<&str>| {
        Err(Refusal::UnknownLabel { label: label.into(), nearest: nearest.map(String::from) })
    };
    assert_eq!(pool(&["self-hosted", "fargaet"]), unknown("fargaet", Some("fargate")));
    assert_eq!(pool(&["ubuntu-latest"]), unknown("ubuntu-latest", None));
    assert_eq!(pool(&["fargate", "arm64"]), unknown("arm64", None));
}

#[test]
fn unlisted_and_public_repositories_are_refused() {
    assert_eq!(routed("acme-evil/widgets", false, &["fargate"]), Err(Refusal::Unlisted));
    assert!(matches!(routed("acme/widgets", true, &["fargate"]), Err(Refusal::Public { .. })));
    assert!(routed("acme/widgets", true, &["open"]).is_ok());
}

#[test]
fn size_labels_round_up_within_the_pools_limits() {
    let size = |labels| {
        routed("acme/widgets", false, labels).map(|(_, size)| (size.cpu, size.memory_mib, size.disk_gib))
    };
    assert_eq!(size(&["fargate", "cpu-3"]), Ok((4096, 8192, 20)));
    assert_eq!(size(&["fargate", "Memory-16GB", "disk-100gb"]), Ok((2048, 16384, 100)));
    assert_eq!(
        size(&["fargate", "cpu-8"]),
        Ok((8192, 16384, 20)),
        "an unset max_memory allows what max_cpu needs"
    );
    assert_eq!(size(&["fargate", "cpu-0.5"]), Ok((2048, 4096, 20)), "never less than the pool's own");
    assert_eq!(pool(&["fargate", "cpu-16"]).unwrap(), "large", "which is that size anyway");
    for over in [
        &["fargate", "cpu-17"],
        &["fargate", "memory-33gb"],
        &["fargate", "cpu-99999999999"],
        &["fargate", "disk-101gb"],
    ] {
        assert!(matches!(size(over), Err(Refusal::TooLarge { .. })), "{over:?}");
    }
    assert!(matches!(size(&["open", "cpu-4"]), Err(Refusal::SizesOff { .. })));
}

/// Returns a config that has a forge with `repos`, followed by `pools`.
fn listing(repos: &str, pools: &str) -> Config {
    Config::parse("muster.toml", &format!("[forges.github]\nkind = 'github'\nrepos = {repos}\n{pools}"))
        .unwrap()
}

fn pool_for(config: &Config, repo: &str, labels: &[String]) -> Result<String, Refusal> {
    route(config, &config.forges["github"], &Repo::new(repo).unwrap(), false, labels)
        .map(|route| route.pool.name.clone())
}

#[test]
fn an_exclusion_wins_wherever_it_stands_and_is_told_from_an_unlisted_repository() {
    for repos in ["['acme/*', 'acme/sandbox', '!Acme/Sand*']", "['! acme/sand*/', 'acme/sandbox', 'acme/*']"]
    {
        let config = listing(repos, "[pools.linux]\nlabels = 'fargate'");
        let routed = |repo| pool_for(&config, repo, &strings(&["fargate"]));
        assert_eq!(routed("acme/widgets").unwrap(), "linux");
        assert_eq!(routed("acme/Sandbox"), Err(Refusal::Excluded { exclusion: "!acme/sand*".into() }));
        assert_eq!(routed("octo/sandbox"), Err(Refusal::Unlisted));
        assert_eq!(config.forges["github"].repos, ["acme/*"]);
    }
}

#[test]
fn a_pools_list_narrows_its_forges() {
    let config = listing(
        "['acme/*', '!acme/api-old']",
        "[pools.deploy]\nlabels = ['deploy', 'ecs']\nrepos = '*/api-*'\ncpu = 1\n\
         [pools.linux]\nlabels = ['fargate', 'ecs']\nrepos = '!acme/sandbox'",
    );
    let routed = |repo, label| pool_for(&config, repo, &strings(&[label]));
    let not_in = |pool: &str, exclusion: Option<&str>| {
        Err(Refusal::NotInPool { pool: pool.into(), exclusion: exclusion.map(String::from) })
    };
    assert_eq!(routed("acme/api-v2", "deploy").unwrap(), "deploy");
    assert_eq!(routed("acme/widgets", "deploy"), not_in("deploy", None));
    assert_eq!(routed("acme/widgets", "ecs").unwrap(), "linux", "the smaller pool is not open to it");
    assert_eq!(routed("acme/sandbox", "fargate"), not_in("linux", Some("!acme/sandbox")));

    let admits = |repo, public| config.pools["deploy"].admits(&Repo::new(repo).unwrap(), public);
    assert!(admits("acme/api-v2", false) && !admits("acme/api-v2", true));
    assert!(!admits("octo/api-v2", false) && !admits("acme/api-old", false), "it never widens the forge's");
}

#[test]
fn a_size_label_is_short_plain_text() {
    let padded = format!("cpu-{}4", "0".repeat(30));
    for label in ["cpu-4\u{3000}", "cpu- 4", "memory-16 gb", "cpu-4\n", &padded] {
        assert!(matches!(pool(&["fargate", label]), Err(Refusal::UnknownLabel { .. })), "{label:?}");
    }
}

#[test]
fn a_job_may_not_swell_its_runner_with_labels() {
    let config = github_with(POOLS);
    let with = |count: usize, width: usize| {
        let sizes = (1..=count).map(|number| format!("cpu-0.{number:0width$}"));
        pool_for(&config, "acme/widgets", &sizes.chain(["fargate".into()]).collect::<Vec<_>>())
    };
    assert!(with(64, 10).is_ok(), "64 labels of 16 bytes");
    assert_eq!(with(65, 10), Err(Refusal::TooManyLabels));
    assert!(with(94, 2).is_ok(), "the pool offers 6 labels");
    assert_eq!(with(95, 2), Err(Refusal::TooManyLabels));
    assert!(pool(&["FARGATE"; 100]).is_ok(), "a repeated label counts once");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn order_case_and_repetition_of_labels_change_no_route(
        labels in prop::collection::vec("self-hosted|fargate|large|open|linux|(cpu|memory|disk)-[0-9]{1,12}(gb)?|\\PC{0,6}", 0..5),
    ) {
        let plain: Vec<_> = labels.iter().map(String::as_str).collect();
        let shouted: Vec<_> = labels.iter().rev().chain(&labels).map(|label| label.to_ascii_uppercase()).collect();
        let routes = [plain, shouted.iter().map(String::as_str).collect()].map(|labels| routed("acme/widgets", false, &labels).ok());
        prop_assert_eq!(&routes[0], &routes[1]);
        if let Some((_, size)) = &routes[0] {
            prop_assert_eq!(Backend::Fargate.round_up(*size), Some(*size));
            prop_assert!(labels.iter().any(|label| ["fargate", "large", "open"].contains(&label.as_str())));
        }
    }
}
