//! `muster local` against a real Gitea. Tasks run the real start script, around the stand-in runner.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use muster_e2e::gitea::{Gitea, Options, Visibility};
use muster_e2e::tools;
use muster_e2e::world::{LABEL, Local, REPO, eventually};
use muster_sandbox::forge::WEBHOOK_SECRET;
use nix::sys::signal::Signal;

async fn gitea_with(repos: &[&str], options: Options) -> Gitea {
    let gitea = Gitea::start_with(options).await;
    for owner in BTreeSet::from_iter(repos.iter().filter_map(|repo| repo.split('/').next())) {
        gitea.create_org(owner).await;
    }
    for repo in repos {
        gitea.create_repo(repo, Visibility::Private).await;
    }
    gitea
}

/// Starts `local` so that, after its first scan, it learns of jobs only through the hook on `scope`.
async fn start_with_webhooks_alone(local: &mut Local, gitea: &Gitea, scope: &str) {
    local.command.args(["--scan-interval", "1h"]);
    local.start().await;
    eventually(async || local.logged("scanned").pop()).await.expect("a first scan");
    gitea.add_hook(scope, &local.webhook_url(), WEBHOOK_SECRET, &["workflow_job"]).await;
}

/// Waits for `jobs` jobs in `runs` to succeed, each on its own task, with no task or registration to spare.
async fn assert_one_runner_for_each(jobs: usize, runs: &[(&str, u64)], gitea: &Gitea, local: &mut Local) {
    for stopped in 1..=jobs {
        let ended = || local.task_logs().iter().filter(|log| log.ends_with("muster: ran a job\n")).count();
        let next = eventually(async || (ended() >= stopped).then_some(()));
        next.await.expect("another task ends");
    }
    let mut runners = BTreeSet::new();
    for (repo, run) in runs {
        for job in gitea.jobs(repo, *run).await {
            assert_eq!(job.conclusion.as_deref(), Some("success"), "{job:?}");
            runners.insert(job.runner_name.expect("a runner's name"));
        }
    }
    assert_eq!(runners.len(), jobs);
    assert_eq!(gitea.runners("admin").await.len(), 0);

    assert!(local.stop(Signal::SIGTERM).await.success());
    let logs = local.task_logs();
    assert_eq!(logs.len(), jobs);
    assert!(logs.iter().all(|log| log.ends_with("muster: ran a job\n")), "{logs:#?}");
    assert!(!local.log().contains(gitea.token()));
}

fn scopes_of_launches(local: &Local) -> BTreeSet<String> {
    local.logged("launched").iter().map(|line| line["scope"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn a_matrix_of_53_runs_by_webhook_alone() {
    let gitea = gitea_with(&[REPO], Options::default()).await;
    let mut local = Local::for_gitea(&gitea, &[REPO], "max_runners = 60");
    start_with_webhooks_alone(&mut local, &gitea, &format!("repos/{REPO}")).await;

    let run = gitea.push_matrix(REPO, 53, &[LABEL]).await;
    assert_one_runner_for_each(53, &[(REPO, run)], &gitea, &mut local).await;
    assert_eq!(local.logged("scanned").len(), 1);
}

#[tokio::test]
async fn a_matrix_of_130_runs_by_scan_alone() {
    let gitea = gitea_with(&[REPO], Options::default()).await;
    let mut local = Local::for_gitea(&gitea, &[REPO], "max_runners = 20");
    local.start().await;

    let run = gitea.push_matrix(REPO, 130, &[LABEL]).await;
    assert_one_runner_for_each(130, &[(REPO, run)], &gitea, &mut local).await;
    assert!(local.logged("delivery").is_empty());
    assert!(
        local.logged("listing").iter().any(|line| line["returned_count"] == 130 && line["page_count"] == 3)
    );
}

#[tokio::test]
async fn a_cancelled_job_is_ended_by_its_own_task_though_gitea_sends_no_event() {
    let gitea = gitea_with(&[REPO], Options::default()).await;
    let mut local = Local::for_gitea(&gitea, &[REPO], "");
    local.set_job_time(Duration::from_secs(3600));
    start_with_webhooks_alone(&mut local, &gitea, &format!("repos/{REPO}")).await;
    let printed =
        async |text| eventually(async || local.task_logs().concat().contains(text).then_some(())).await;

    let run = gitea.push_matrix(REPO, 1, &[LABEL]).await;
    printed(" repo is ").await.expect("the job starts");
    gitea.cancel(REPO, run).await;
    printed("muster: ran a job, which Gitea has cancelled").await.expect("the task ends");
}

#[tokio::test]
async fn an_organisation_is_scanned_under_a_sub_path_at_three_items_a_page() {
    let repos = ["acme/a", "acme/b", "acme/c", "acme/d"];
    let options = Options { sub_path: "/git".into(), extra_ini: "[api]\nMAX_RESPONSE_ITEMS = 3".into() };
    let gitea = gitea_with(&repos, options).await;
    let runs = [
        ("acme/a", gitea.push_matrix("acme/a", 4, &[LABEL]).await),
        ("acme/d", gitea.push_matrix("acme/d", 7, &[LABEL]).await),
    ];
    let mut local = Local::for_gitea(&gitea, &["acme/*"], "scope = 'organization'");
    local.start().await;

    assert_one_runner_for_each(11, &runs, &gitea, &mut local).await;
    assert_eq!(scopes_of_launches(&local), ["acme/*".into()].into());
    assert!(
        local.logged("listing").iter().any(|line| line["returned_count"] == 11 && line["page_count"] == 4)
    );
}

#[tokio::test]
async fn the_instances_runners_serve_every_owner_and_the_sample_workflow_runs() {
    let gitea = gitea_with(&[REPO, "other/tools"], Options::default()).await;
    let found_by_scan = gitea.push_matrix("other/tools", 2, &[LABEL]).await;
    let mut local = Local::for_gitea(&gitea, &["*/*"], "scope = 'instance'");
    start_with_webhooks_alone(&mut local, &gitea, "admin").await;

    let sample = fs::read_to_string(tools::root().join("samples/workflows/gitea.yml")).unwrap();
    let announced = gitea.push_workflow(REPO, &sample).await;
    let runs = [("other/tools", found_by_scan), (REPO, announced)];
    assert_one_runner_for_each(6, &runs, &gitea, &mut local).await;
    assert_eq!(scopes_of_launches(&local).len(), 1);
}
