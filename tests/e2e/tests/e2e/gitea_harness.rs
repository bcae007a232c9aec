//! Tests that the harness's methods have the stated effect on a real Gitea.

use muster_e2e::gitea::{Gitea, Options, Visibility};

#[tokio::test]
async fn a_matrix_is_pushed_cancelled_and_rerun_under_a_sub_path() {
    let extra_ini = "[api]\nMAX_RESPONSE_ITEMS = 2".into();
    let gitea = Gitea::start_with(Options { extra_ini, sub_path: "/git".into() }).await;
    let repo = "acme/widgets";
    let scope = "repos/acme/widgets";
    gitea.create_org("acme").await;
    gitea.create_repo(repo, Visibility::Private).await;

    let run = gitea.push_matrix(repo, 3, &["small"]).await;
    let statuses = async || Vec::from_iter(gitea.jobs(repo, run).await.into_iter().map(|job| job.status));
    assert_eq!(statuses().await, ["queued"; 3]);
    gitea.cancel(repo, run).await;
    assert_eq!(statuses().await, ["completed"; 3]);
    gitea.rerun(repo, run).await;
    assert_eq!(statuses().await, ["queued"; 3]);

    gitea.register_offline_runners(scope, ["a", "b", "c"]).await;
    assert_eq!(gitea.runners(scope).await.len(), 3);
    for scope in [scope, "orgs/acme", "admin"] {
        let hook = gitea.add_hook(scope, gitea.url(), "secret", &["workflow_job"]).await;
        assert_eq!(gitea.hooks(scope).await[0]["id"], hook);
    }
}
