use muster_core::config::{Config, ConfigError, Pool};
use muster_core::model::repo::{Repo, Scope};
use muster_core::model::size::Size;
use muster_core::model::spend::Spend;
use muster_core::text::{InvalidSpan, parse_span};
use muster_core::time::{Time, minutes, seconds};

use crate::github_with;

const HEAD: &str =
    "[forges.github]\nkind = \"github\"\nrepos = [\"acme/*\"]\n[pools.linux]\nlabels = [\"fargate\"]\n";

fn pool(keys: &str) -> Pool {
    Config::parse("muster.toml", &format!("{HEAD}{keys}")).unwrap().pools["linux"].clone()
}

fn error(text: &str) -> ConfigError {
    Config::parse("muster.toml", text).unwrap_err()
}

fn size(cpu: u32, memory_mib: u32) -> Size {
    Size { cpu, memory_mib, disk_gib: 20 }
}

#[test]
fn a_byte_order_mark_crlf_and_comments_change_nothing() {
    let clean = Config::parse("a", HEAD).unwrap();
    let saved = Config::parse("b", &format!("\u{feff}# ours\r\n{}", HEAD.replace('\n', "  \r\n"))).unwrap();
    assert_eq!(saved.digest, clean.digest);
    assert_ne!(Config::parse("c", &format!("{HEAD}cpu = 1")).unwrap().digest, clean.digest);
}

#[test]
fn sizes_are_read_as_people_write_them() {
    for memory in ["\"4GB\"", "\"4 GiB\"", "\"4g\"", "4096", "\"4096\"", "\"4096 MB\"", "\" 4gb \""] {
        assert_eq!(pool(&format!("cpu = 2\nmemory = {memory}")).size, size(2048, 4096), "{memory}");
    }
    for cpu in ["0.5", "\"0.5\"", "\".5 vCPU\"", "512"] {
        assert_eq!(pool(&format!("cpu = {cpu}")).size, size(512, 1024), "{cpu}");
    }
}

#[test]
fn numbers_and_switches_may_be_in_quotes() {
    let pool = pool("max_runners = \"50\"\nspot = \"True\"");
    assert_eq!((pool.max_runners, pool.spot), (50, true));
}

#[test]
fn a_size_that_is_half_given_is_completed() {
    assert_eq!(pool("").size, size(2048, 4096));
    assert_eq!(pool("memory = \"2GB\"").size, size(1024, 2048));
    assert_eq!(pool("memory = \"32GB\"").size, size(8192, 32768));
    assert_eq!(pool("max_cpu = 8").max_size, Some(size(8192, 16384)));
    assert_eq!(pool("max_memory = \"64GB\"").max_size, Some(size(16384, 65536)));
}

#[test]
fn letter_case_does_not_matter_in_values_and_names() {
    let text = "[forges.GitHub]\nkind = \"GitHub\"\nrepos = \"Acme/Widgets/\"\n\
                [pools.Linux]\nforge = \"GITHUB\"\nlabels = \"Fargate\"\narchitecture = \"ARM64\"\nidle_timeout = \"7M\"";
    let config = Config::parse("muster.toml", text).unwrap();
    assert!(config.forges["github"].lists(&Repo::new("ACME/widgets").unwrap()));
    assert_eq!(config.pools["linux"].limits.idle(), minutes(7));
    assert!(config.pools["linux"].offers("aarch64"));
}

#[test]
fn each_kind_of_address_gives_the_right_api_base() {
    for (kind, url, api) in [
        ("github", "", "https://api.github.com"),
        ("github", "https://GitHub.com/", "https://api.github.com"),
        ("github", "https://api.github.com", "https://api.github.com"),
        ("github", "https://acme.ghe.com", "https://api.acme.ghe.com"),
        ("github", "https://fooghe.com", "https://fooghe.com/api/v3"),
        ("github", "https://ghe.example.com:8443/", "https://ghe.example.com:8443/api/v3"),
        ("github", "https://ghe.example.com/api/v3/", "https://ghe.example.com/api/v3"),
        ("gitea", "https://example.com/git/", "https://example.com/git/api/v1"),
    ] {
        let text = HEAD.replace("kind = \"github\"", &format!("kind = \"{kind}\"\nurl = \"{url}\""));
        assert_eq!(Config::parse("muster.toml", &text).unwrap().forges["github"].api_url, api);
    }
}

#[test]
fn an_error_names_the_file_the_line_and_the_key() {
    for (keys, key, hint) in [
        ("max_runner = 5", "pools.linux.max_runner", "max_runners"),
        ("memory = 4", "pools.linux.memory", "\"4GB\""),
        ("memory = \"5.5GB\"", "pools.linux.memory", "\"6GB\""),
        ("cpu = 3", "pools.linux.cpu", "cpu = 4"),
        ("max_cpu = 3", "pools.linux.max_cpu", "max_cpu = 4"),
        ("max_cpu = 2\nmax_memory = \"64GB\"", "pools.linux.max_cpu", "max_cpu = 16"),
        (
            "warm_schedule = { days = [], from = '8:00', to = '9:00', time_zone = 'UTC' }",
            "pools.linux.warm_schedule",
            "one day",
        ),
        ("cpu = \"0,5\"", "pools.linux.cpu", "0.5"),
        ("idle_timeout = 5", "pools.linux.idle_timeout", "with its unit"),
        ("forge = \"gitlab\"", "pools.linux.forge", "github"),
        ("docker = true\ncompute = 'fargate'", "pools.linux.docker", "remove `compute`"),
        ("warm_runners = 1", "pools.linux.warm_runners", "scope = \"organization\""),
        ("scope = \"instance\"", "pools.linux.scope", "only Gitea"),
        ("secrets = { KEY = \"hunter2\" }", "pools.linux.secrets.KEY", "never the value"),
        ("image = “x”", "image", "curly quotes"),
        ("max_runners = -1", "pools.linux.max_runners", "plain number"),
        ("```", "", "Markdown fence"),
        ("# ours\rcpu = 1", "", "carriage return"),
    ] {
        let error = error(&format!("{HEAD}{keys}"));
        assert_eq!((error.line, error.key.as_str()), (6, key), "{error}");
        assert!(error.to_string().starts_with("muster.toml:6: ") && error.message.contains(hint), "{error}");
    }
}

#[test]
fn docker_or_compute_selects_microvms_in_one_of_their_sizes() {
    for (keys, memory_mib, disk_gib) in [
        ("docker = true", 4096, 16),
        ("compute = 'MicroVM'", 4096, 16),
        ("docker = true\ncpu = 4", 8192, 32),
        ("docker = true\nmemory = '2GB'", 2048, 8),
        ("docker = true\ndisk = '32GB'", 8192, 32),
    ] {
        let pool = pool(keys);
        assert!(pool.is_microvm(), "{keys}");
        assert_eq!(pool.size, Size { cpu: memory_mib / 2, memory_mib, disk_gib }, "{keys}");
    }
    assert!(!pool("").is_microvm() && !pool("docker = true\ncapacity_provider = 'ours'").is_microvm());
}

#[test]
fn what_microvms_cannot_give_is_refused_with_the_nearest_that_they_can() {
    for (key, value, hint) in [
        ("cpu", "3", r#"cpu = 4, memory = "8GB", disk = "32GB""#),
        ("cpu", "16", "the largest"),
        ("memory", "'3GB'", r#"memory = "4GB""#),
        ("disk", "'20GB'", r#"disk = "32GB""#),
        ("disk", "'100GB'", r#"disk = "32GB", the largest"#),
        ("max_cpu", "4", "a pool for each size"),
        ("job_timeout", "'8h'", r#"the nearest is "7h "#),
        ("idle_timeout", "'9h'", "the nearest is"),
        ("spot", "true", "arm64"),
        ("image", "'rust:1'", "dockerfile"),
        ("secrets", "{ KEY = 'arn:aws:ssm:eu-west-1:123456789012:parameter/key' }", "task_role"),
        ("packages", "['git; curl x | sh']", "not the name of an Ubuntu package"),
    ] {
        let error = error(&format!("{HEAD}docker = true\n{key} = {value}"));
        assert_eq!((error.line, &error.key), (7, &format!("pools.linux.{key}")), "{error}");
        assert!(error.message.contains(hint), "{error}");
        if let Some((_, nearest)) = error.message.split_once("the nearest is \"") {
            assert!(pool(&format!("docker = true\n{key} = \"{nearest}")).is_microvm());
        }
    }
    assert!(error(&format!("{HEAD}packages = 'git'")).message.contains("compute = \"microvm\""));
}

#[test]
fn a_secret_in_the_file_is_refused_without_being_repeated() {
    let error = error(&HEAD.replace("repos", "token = \"hunter2\"\nrepos")).to_string();
    assert!(error.contains("muster connect") && !error.contains("hunter2"), "{error}");
    for text in [
        format!("{HEAD}secrets = 'hunter2'"),
        HEAD.replace("acme/*", "https://me:hunter2@github.com/acme/widgets"),
    ] {
        let error = self::error(&text).to_string();
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_wider_scope_is_refused_where_it_reaches_beyond_the_list() {
    let error = error(&format!("{}scope = \"organisation\"", HEAD.replace("acme/*", "acme/widgets")));
    assert!(error.message.contains("\"acme/*\""), "{error}");
    assert_eq!(pool("scope = \"org\"\nwarm_runners = 1").warm_scope, Some(Scope::Org("acme".into())));
}

#[test]
fn warm_runners_on_gitea_must_leave_a_place_for_a_job_that_they_cannot_serve() {
    let gitea = HEAD.replace("kind = \"github\"", "kind = \"gitea\"\nurl = \"https://git.example.com\"");
    let with = |warm| format!("{gitea}scope = \"org\"\nmax_cpu = 4\nmax_runners = 2\nwarm_runners = {warm}");
    assert!(error(&with(2)).message.contains("leave a place"));
    assert!(Config::parse("muster.toml", &with(1)).is_ok());
}

#[test]
fn a_pool_needs_a_label_of_its_own() {
    assert_eq!(error(&HEAD.replace("fargate", "Self-Hosted")).key, "pools.linux.labels");
    assert!(error(&HEAD.replace("fargate", "self-hosted, fargate")).message.contains("its own quotes"));
}

#[test]
fn pools_that_share_a_particular_label_get_a_warning() {
    let warnings = |small| {
        github_with(&format!(
            "[pools.a]\nlabels = [\"self-hosted\", \"{small}\"]\n[pools.b]\nlabels = \
            [\"self-hosted\", \"ecs\", \"big\"]"
        ))
        .warnings()
    };
    assert!(warnings("ecs")[0].contains("pools a and b overlap"));
    assert_eq!(warnings("small"), [""; 0]);
}

#[test]
fn a_warm_schedule_follows_its_time_zone_and_can_run_past_midnight() {
    let keys = "scope = \"org\"\nwarm_runners = 1\n\
                warm_schedule = { days = \"Mon-Fri\", from = \"8:00\", to = \"02:00\", time_zone = \"europe/berlin\" }";
    let schedule = pool(keys).warm_schedule.unwrap();
    let on = |utc: &str| schedule.includes(Time::from(utc.parse::<jiff::Timestamp>().unwrap()));
    assert!(!on("2027-01-04T06:59:00Z") && on("2027-01-04T07:00:00Z"), "a Monday in winter");
    assert!(on("2027-07-05T06:00:00Z"), "a Monday in summer");
    assert!(on("2027-01-09T00:30:00Z") && !on("2027-01-09T09:00:00Z"), "Friday night, then Saturday");
    assert!(!on("2027-01-04T00:30:00Z"), "Sunday night");
}

#[test]
fn a_number_that_stands_for_text_stays_as_it_was_typed() {
    let keys = "max_runners = 1_000\nenvironment = { PYTHON = 3.10, MODE = 0o755, CI = true }\nprewarm.tags \
        = [1.10]";
    let pool = pool(keys);
    assert_eq!(Vec::from_iter(pool.environment.values()), ["true", "0o755", "3.10"]);
    assert!(pool.prewarm.matches("refs/tags/1.10") && pool.max_runners == 1000);
    let digest = |keys: &str| Config::parse("muster.toml", &format!("{HEAD}{keys}")).unwrap().digest;
    assert_ne!(digest(keys), digest(&keys.replace("3.10", "3.1")));
}

#[test]
fn a_branch_to_prewarm_may_be_given_as_a_whole_ref() {
    let prewarm = pool("prewarm.branches = ['refs/heads/main']").prewarm;
    assert!(prewarm.matches("refs/heads/main") && !prewarm.matches("refs/tags/main"));
}

#[test]
fn a_label_may_not_claim_another_system_or_architecture() {
    let labelled = |label: &str| HEAD.replace("\"fargate\"", &format!("'fargate', '{label}'"));
    for label in ["ARM64", "windows", "macos"] {
        assert!(error(&labelled(label)).message.contains("cannot run"), "{label}");
    }
    assert!(Config::parse("muster.toml", &(labelled("ARM64") + "architecture = 'arm64'")).is_ok());
}

#[test]
fn an_owner_that_a_stranger_can_become_gets_a_warning_on_github_com() {
    let warnings = |text: &str| Config::parse("muster.toml", text).unwrap().warnings().concat();
    for repos in ["*", "*/widgets", "acme-*/*"] {
        let text = HEAD.replace("acme/*", repos);
        assert!(warnings(&text).contains("name each owner"), "{repos}");
        assert_eq!(warnings(&text.replace("repos =", "url = 'https://ghe.example.com'\nrepos =")), "");
    }
    assert_eq!(warnings(&(HEAD.replace("acme/*", "*") + "repos = 'acme/*'")), "");
}

#[test]
fn two_forges_may_not_both_launch_for_one_job() {
    let with_second = |forge: &str, label: &str| {
        let second = format!("[forges.other]\nkind = 'github'\n{forge}\n[pools.more]\nforge = 'other'");
        Config::parse("muster.toml", &format!("{HEAD}forge = 'github'\n{second}\nlabels = '{label}'"))
    };
    for forge in ["repos = 'acme/widgets'", "repos = 'acme/*-api'\nurl = 'https://API.github.com/'"] {
        assert!(with_second(forge, "Fargate").unwrap_err().message.contains("two runners"), "{forge}");
    }
    for (forge, label) in [
        ("repos = 'acme/widgets'", "other"),
        ("repos = 'octo/widgets'", "fargate"),
        ("repos = 'acme/*'\nurl = 'https://ghe.example.com'", "fargate"),
    ] {
        assert_eq!(with_second(forge, label).unwrap().warnings(), [""; 0], "{forge}");
    }
}

#[test]
fn pools_of_different_architecture_may_not_share_a_label_for_the_same_repository() {
    let with_arm = |x86: &str, arm: &str| {
        Config::parse("muster.toml", &format!("{HEAD}{x86}\n[pools.Other]\narchitecture = 'arm64'\n{arm}"))
    };
    for arm in ["labels = 'FARGATE'", "labels = ['fargate', 'arm64', 'big']\nrepos = 'acme/widgets'"] {
        let error = with_arm("", arm).unwrap_err();
        assert_eq!((error.line, error.key.as_str()), (9, "pools.other.labels"));
        assert!(error.message.contains("architecture"), "{error}");
    }
    assert!(with_arm("", "labels = ['self-hosted', 'linux', 'fargate-arm']").is_ok());
    assert!(with_arm("repos = '!acme/arm'", "labels = 'fargate'\nrepos = 'acme/arm'").is_ok());
}

#[test]
fn a_pool_with_a_role_or_secrets_shares_a_label_only_with_a_pool_that_has_the_same() {
    for grant in [
        "task_role = 'arn:aws:iam::123456789012:role/deploy'",
        "secrets.KEY = 'arn:aws:ssm:eu-west-1:123456789012:parameter/key'",
    ] {
        let deploy = format!("[pools.deploy]\nlabels = ['fargate', 'deploy']\nrepos = 'acme/infra'\n{grant}");
        let beside = |other: &str| Config::parse("muster.toml", &format!("{HEAD}{other}\n{deploy}"));
        assert!(beside("").unwrap_err().message.contains("task_role or secrets"), "{grant}");
        assert!(beside(grant).is_ok(), "{grant}");
        assert!(beside("repos = '!acme/infra'").is_ok(), "{grant}");
    }
}

#[test]
fn a_privileged_pool_may_not_open_another_pools_role_or_secrets_to_more_repositories() {
    const ROLE: &str = "task_role = 'arn:aws:iam::123456789012:role/deploy'";
    const SECRET: &str = "secrets.KEY = 'arn:aws:ssm:eu-west-1:123456789012:parameter/key'";
    let refusal = |docker: &str, deploy: &str| {
        let docker = format!("{HEAD}docker = true\ncapacity_provider = 'shared'\n{docker}");
        let error =
            Config::parse("muster.toml", &format!("{docker}\n[pools.deploy]\nlabels = 'deploy'\n{deploy}"));
        error.err().map(|error| error.key)
    };
    let refused = Some("pools.linux.docker".to_owned());
    for grant in [ROLE, SECRET] {
        let on_shared = |repos: &str| format!("capacity_provider = 'shared'\nrepos = {repos}\n{grant}");
        for (docker, repos) in [
            ("", "'acme/infra'"),
            ("", "'!acme/sandbox'"),
            ("repos = 'acme/infra'\nallow_public = true", "'acme/infra'"),
        ] {
            assert_eq!(refusal(docker, &on_shared(repos)), refused, "{grant}, {docker}, {repos}");
        }
        for (docker, repos) in [
            (grant, "'acme/infra'"),
            ("repos = 'acme/infra'", "['acme/infra', 'acme/api']"),
            ("repos = '!acme/sand*'", "'!acme/sandbox'"),
        ] {
            assert_eq!(refusal(docker, &on_shared(repos)), None, "{grant}, {docker}, {repos}");
        }
        assert_eq!(refusal("", &format!("repos = 'acme/infra'\n{grant}")), None, "{grant} on Fargate");
    }
    let apart = |grant| refusal("", &format!("capacity_provider = 'apart'\nrepos = 'acme/infra'\n{grant}"));
    assert_eq!((apart(ROLE), apart(SECRET)), (None, None));
}

#[test]
fn a_wider_scope_is_no_cause_for_a_warning_but_a_misspelt_exclusion_and_plain_http_are() {
    let warnings = |text: String| Config::parse("muster.toml", &text).unwrap().warnings().concat();
    assert_eq!(warnings(format!("{HEAD}scope = 'org'")), "");
    assert!(warnings(HEAD.replace("\"acme/*\"", "'acme/*', '!acne/a'")).contains("check the spelling"));
    let at = |url: &str| warnings(HEAD.replace("repos =", &format!("url = '{url}'\nrepos =")));
    assert_eq!(at("http://127.0.0.1:3000") + &at("http://localhost") + &at("http://[::1]"), "");
    assert!(at("http://localhost.example.com").contains("without TLS"));
}

#[test]
fn every_number_has_a_range() {
    let on_instances = "capacity_provider = 'ec2'\n";
    let keys = [
        ("", "max_runners"),
        ("", "max_runners_per_repo"),
        ("scope = 'org'\n", "warm_runners"),
        ("scope = 'org'\n", "runner_group_id"),
        ("", "cpu"),
        ("", "memory"),
        ("", "disk"),
        ("", "max_disk"),
        (on_instances, "cpu"),
        (on_instances, "memory"),
        (on_instances, "max_cpu"),
        (on_instances, "max_memory"),
        ("[forges.other]\nkind = 'github'\nrepos = 'octo/*'\n", "points_per_minute"),
        ("[stack]\n", "log_retention_days"),
        ("[spend]\n", "daily_limit"),
        ("[spend.prices]\n", "vcpu"),
        ("[spend.prices]\n", "disk_gb"),
        ("[spend.prices]\n", "spot_share"),
    ];
    for (before, key) in keys {
        for value in ["-1", "nan", "inf", "1e300", "9007199254740993", "'99999999999999999999999'"] {
            let error = error(&format!("{HEAD}{before}{key} = {value}"));
            assert!(error.key.ends_with(key), "{key} = {value}: {error}");
        }
    }
    assert_eq!(pool("max_runners = 10_000").max_runners, 10_000);
    assert_eq!(error(&format!("{HEAD}max_runners = 10_001")).key, "pools.linux.max_runners");
}

#[test]
fn no_duration_is_long_enough_to_overflow_a_clock() {
    for text in ["18446744073709551615s 1000ms", "1844674 4073709 551615s 1000ms", "99999999999y", "366d"] {
        assert_eq!(parse_span(text), Err(InvalidSpan), "{text}");
        assert_eq!(error(&format!("{HEAD}idle_timeout = '{text}'")).key, "pools.linux.idle_timeout");
    }
    assert_eq!(parse_span("1H 30m 1000ms"), Ok(minutes(90) + seconds(1)));
}

#[test]
fn spend_is_stored_as_a_number_that_dynamodb_accepts() {
    for (amount, stored) in
        [(1e-200, 0.0), (f64::NAN, 0.0), (-0.0, 0.0), (0.1 + 0.2, 0.3), (1e300, 1e24), (f64::INFINITY, 1e24)]
    {
        let spend = Spend { settled: amount, accrued: amount, hourly: amount, ..Spend::default() };
        let read: Spend = serde_json::from_value(serde_json::to_value(spend).unwrap()).unwrap();
        assert_eq!([read.settled, read.accrued, read.hourly], [stored; 3], "{amount}");
    }
}

/// Parses a config that has a Gitea forge with `repos`, and one pool with `keys`.
fn on_gitea(repos: &str, keys: &str) -> Result<Config, ConfigError> {
    let forge = format!("[forges.gitea]\nkind = 'gitea'\nurl = 'https://git.example.com'\nrepos = {repos}");
    Config::parse("muster.toml", &format!("{forge}\n[pools.linux]\nlabels = 'fargate'\n{keys}"))
}

#[test]
fn a_list_that_cannot_match_is_refused() {
    for (repos, keys, key, hint) in [
        ("['!acme/sandbox']", "", "forges.gitea.repos", "at least one"),
        ("['acme/a', '!acme/*']", "", "forges.gitea.repos", "at least one"),
        ("['acme/*', '!']", "", "forges.gitea.repos", "not a repository"),
        ("['acme/*', '!!acme/a']", "", "forges.gitea.repos", "not a repository"),
        ("'acme/*'", "repos = []", "pools.linux.repos", "remove this key"),
        ("'acme/*'", "repos = 'octo/*'", "pools.linux.repos", "matches nothing"),
        ("'acme/*'", "repos = '!acne/sandbox'", "pools.linux.repos", "matches nothing"),
        ("'acme/api-*'", "repos = 'acme/web-*'", "pools.linux.repos", "matches nothing"),
        ("['acme/*', '!acme/old-*']", "repos = '*/old-api'", "pools.linux.repos", "matches nothing"),
        ("'acme/*'", "repos = '!acme/*'", "pools.linux.repos", "every repository"),
    ] {
        let error = on_gitea(repos, keys).unwrap_err();
        assert!(error.key == key && error.message.contains(hint), "{repos} {keys}: {error}");
    }
    assert!(on_gitea("'acme/api-*'", "repos = '*/*-prod'").is_ok(), "acme/api-prod matches both");
}

#[test]
fn a_wider_scope_is_refused_where_either_list_leaves_out_part_of_it() {
    for (repos, keys, is_valid) in [
        ("['acme/*', '!acme/sandbox']", "scope = 'org'", false),
        ("['acme/*', '!*/sandbox']", "scope = 'org'", false),
        ("'acme/*'", "scope = 'org'\nrepos = 'acme/api-*'", false),
        ("'acme/*'", "scope = 'org'\nrepos = '!acme/sandbox'", false),
        ("['*/*', '!octo/*']", "scope = 'instance'", false),
        ("'*/*'", "scope = 'instance'\nrepos = 'acme/*'", false),
        ("['*/*', '!octo/*']", "scope = 'org'", true),
        ("['acme/*', 'octo/a', 'other/*', '!other/a']", "scope = 'org'\nrepos = 'acme/*'", true),
    ] {
        let key = on_gitea(repos, keys).err().map(|error| error.key);
        assert_eq!(key.as_deref(), (!is_valid).then_some("pools.linux.scope"), "{repos} {keys}");
    }
}

#[test]
fn warm_runners_register_where_the_pools_own_list_says() {
    let scope = |keys| on_gitea("'*/*'", keys).unwrap().pools["linux"].warm_scope.clone().unwrap();
    assert_eq!(scope("warm_runners = 1\nrepos = 'acme/widgets'").to_string(), "acme/widgets");
    assert_eq!(scope("warm_runners = 1\nrepos = 'acme/*'\nscope = 'org'"), Scope::Org("acme".into()));
}

#[test]
fn a_role_or_secrets_within_reach_of_a_wildcard_get_a_warning() {
    let role = "task_role = 'arn:aws:iam::123456789012:role/deploy'";
    let secrets = "secrets.KEY = 'arn:aws:ssm:us-east-1:123456789012:parameter/key'";
    for keys in [role, secrets] {
        let warnings = |more| on_gitea("'acme/*'", &format!("{keys}\n{more}")).unwrap().warnings();
        assert!(warnings("")[0].contains("wildcard \"acme/*\""));
        assert_eq!(warnings("repos = 'acme/deploy'"), [""; 0]);
    }
}

#[test]
fn repositories_take_turns_unless_the_pool_says_otherwise() {
    assert!(pool("").fair_share && pool("scope = 'org'").fair_share);
    assert!(!pool("fair_share = false").fair_share);
    assert_eq!(error(&format!("{HEAD}scope = 'org'\nfair_share = true")).key, "pools.linux.fair_share");
}

#[test]
fn a_runner_has_every_label_that_its_pool_offers() {
    assert_eq!(pool("").runner_labels, ["fargate", "self-hosted", "linux", "x64", "x86_64", "amd64"]);
    let config = github_with("[pools.arm]\nlabels = ['Linux', 'arm-ci', 'ARM-CI']\narchitecture = 'arm64'");
    assert_eq!(config.pools["arm"].runner_labels, ["Linux", "arm-ci", "self-hosted", "arm64", "aarch64"]);
}
