//! `why`, `jobs` and `prune` against a real Gitea, through `muster local`.

use std::time::Duration;

use muster_e2e::gitea::{Gitea, Visibility};
use muster_e2e::world::{LABEL, Local};
use muster_sandbox::forge::WEBHOOK_SECRET;

use super::Operator;

async fn serve(gitea: &Gitea, pool_keys: &str) -> (Local, Operator) {
    gitea.create_org("acme").await;
    // A scan that finds no repository at all reports a problem.
    gitea.create_repo("acme/app-quiet", Visibility::Private).await;
    let mut local = Local::for_gitea(gitea, &["acme/app-*"], pool_keys);
    local.command.args(["--scan-interval", "1h"]);
    local.set_job_time(Duration::from_secs(600));
    local.start().await;
    muster_e2e::world::eventually(async || local.logged("scanned").pop()).await.unwrap();
    let operator = Operator::at(local.address());
    (local, operator)
}

/// Pushes a workflow to a new repository, so that a run's number in its address soon differs from its id.
async fn push(
    gitea: &Gitea,
    local: Option<&Local>,
    repo: &str,
    visibility: Visibility,
    jobs: &str,
) -> String {
    gitea.create_repo(repo, visibility).await;
    if let Some(local) = local {
        gitea
            .add_hook(&format!("repos/{repo}"), &local.webhook_url(), WEBHOOK_SECRET, &["workflow_job"])
            .await;
    }
    gitea.push_workflow(repo, &format!("on: push\njobs:\n{jobs}")).await;
    format!("{}/{repo}/actions/runs/1", gitea.url().trim_end_matches('/'))
}

fn job(name: &str, label: &str, more: &str) -> String {
    format!("  {name}: {{ runs-on: {label}, {more} steps: [{{ run: 'true' }}] }}\n")
}

#[tokio::test]
async fn why_finds_each_job_by_the_index_in_its_address() {
    let gitea = Gitea::start().await;
    let (local, operator) = serve(&gitea, "max_runners = 1").await;
    let hooked = Some(&local);
    let build = job("build", LABEL, "");

    let unlisted = push(&gitea, hooked, "acme/other", Visibility::Private, &build).await;
    operator.verdict(&format!("{unlisted}/jobs/0"), "unlisted_repository").await;
    let public = push(&gitea, hooked, "acme/app-open", Visibility::Public, &build).await;
    operator.verdict(&format!("{public}/jobs/0"), "public_repository").await;
    let unhooked = push(&gitea, None, "acme/app-unhooked", Visibility::Private, &build).await;
    operator
        .verdict(&format!("{unhooked}/jobs/0"), "not_seen")
        .await
        .assert_says(&["no webhook has told Muster", "The scan should find it within"]);

    let jobs = [build.clone(), job("deploy", LABEL, "needs: build,"), job("lint", "ecs-smoll", "")].concat();
    let run = push(&gitea, hooked, "acme/app-main", Visibility::Private, &jobs).await;
    operator.verdict(&format!("{run}/jobs/0"), "started").await.assert_says(&[
        "Job: build",
        "announced by a webhook",
        ".log",
        "started on muster-",
    ]);
    operator.verdict(&format!("{run}/jobs/1"), "awaiting_approval").await.assert_says(&["Job: deploy"]);
    operator
        .verdict(&format!("{run}/jobs/2"), "unknown_label")
        .await
        .assert_says(&["Change \"ecs-smoll\" to \"ecs-small\"", "Job: lint"]);
    operator.run(&["jobs", &run]).await.assert_says(&[
        "total 3, collected 3, 1 page",
        "1 build running",
        "2 deploy waiting",
        "3 lint queued - unknown label",
    ]);
    assert!(operator.run(&["why", &format!("{run}/jobs/3")]).await.errors.contains("no such job"));

    let next = push(&gitea, hooked, "acme/app-next", Visibility::Private, &build).await;
    operator.verdict(&next, "pool_full").await;
    operator.run(&["pause"]).await;
    operator.verdict(&next, "paused").await;

    gitea.register_offline_runners("orgs/acme", (0..60).map(|number| format!("old-{number}"))).await;
    operator
        .run(&["prune", "--name", "old-*", "--yes"])
        .await
        .assert_says(&["Found 60", "Removed 60, 0 failed."]);
    assert_eq!(gitea.runners("admin").await.len(), 1, "the busy runner stays");
}

#[tokio::test]
async fn why_tells_a_time_limit_from_a_runner_that_died() {
    let gitea = Gitea::start().await;
    let (local, operator) = serve(&gitea, "job_timeout = \"1s\"").await;
    let slow =
        push(&gitea, Some(&local), "acme/app-slow", Visibility::Private, &job("build", LABEL, "")).await;
    operator
        .verdict(&slow, "time_limit")
        .await
        .assert_says(&["past the job_timeout of pool small", "exit code 84"]);

    // This wrapper runs the same runner program, and kills it a moment after it has taken its job.
    let program = local.home().join("bin/gitea-runner");
    let real = local.home().join("bin/real");
    std::fs::create_dir(&real).unwrap();
    std::fs::rename(&program, real.join("gitea-runner")).unwrap();
    std::fs::write(real.join("work-seconds"), "600").unwrap();
    let script = format!(
        "#!/bin/sh\n[ \"$1\" = daemon ] || exec {0}/gitea-runner \"$@\"\nmkfifo output\n{0}/gitea-runner \"$@\" >output 2>&1 &\n\
         while read -r line; do echo \"$line\"; case $line in *'repo is'*) kill -KILL $! $$ ;; esac; done <output\n",
        real.display()
    );
    std::fs::write(&program, script).unwrap();
    std::fs::set_permissions(&program, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let doomed =
        push(&gitea, Some(&local), "acme/app-doomed", Visibility::Private, &job("build", LABEL, "")).await;
    operator.verdict(&doomed, "runner_died").await.assert_says(&["The job lost its runner", "exit code 86"]);
}
