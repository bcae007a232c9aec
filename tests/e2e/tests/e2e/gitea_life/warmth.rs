//! Warm runners, pre-warming and size labels.

use muster_e2e::world::{FORGE, LABEL, REPO, World};
use serde_json::json;

use super::{SCOPE, Site};

impl Site {
    /// Sends a request to Gitea, and waits until Muster has dealt with a new delivery of `event`.
    async fn cause(&self, event: &str, path: &str, body: serde_json::Value) {
        let count = || {
            let deliveries = self.deliveries.lock().unwrap();
            deliveries.iter().filter(|(headers, _)| headers["x-gitea-event"] == event).count()
        };
        let before = count();
        self.gitea.post(&format!("{SCOPE}/{path}"), body).await;
        self.world.until("the webhook is answered", |_| count() > before).await;
        self.world.settled().await;
    }

    async fn commit(&self, file: &str, branch: &str) {
        let new_branch = Some(branch).filter(|branch| *branch != "main");
        self.cause(
            "push",
            &format!("contents/{file}"),
            json!({ "content": "aGk=", "new_branch": new_branch }),
        )
        .await;
    }

    /// Interrupts the one live task as Spot would, so that no spare runner is left.
    async fn lose_the_spare(&self) {
        self.world.aws.ecs().interrupt(&self.world.tasks().pop().unwrap().arn).unwrap();
        self.is_left_clean().await;
    }
}

#[tokio::test]
async fn a_warm_runner_takes_the_job_and_is_replaced() {
    let site = Site::start(World::gitea().pool("warm_runners = 2")).await;
    site.world.scan().await;
    let warm = site.idle_runners(2).await;

    let run = site.gitea.push_matrix(REPO, 1, &[LABEL]).await;
    let taker = site.succeeds(run).await.remove(0).runner_name.unwrap();
    assert!(warm.contains(&taker), "{taker} is not one of {warm:?}");
    assert!(!site.idle_runners(2).await.contains(&taker));
    assert!(site.world.logged("launched").iter().all(|line| line["purpose"] == "Warm"));
}

#[tokio::test]
async fn a_push_or_a_tag_warms_one_runner_unless_a_spare_waits_or_it_is_a_replay() {
    let site = Site::start(
        World::gitea().pool("spot = true\nprewarm = { branches = ['release/*'], tags = ['v*'] }"),
    )
    .await;
    let world = &site.world;
    let tasks = || site.world.tasks().len();
    site.commit("a", "main").await;
    site.cause("create", "tags", json!({ "tag_name": "nightly" })).await;
    assert_eq!(tasks(), 0);

    site.commit("b", "release/1").await;
    site.idle_runners(1).await;
    site.lose_the_spare().await;
    let deliveries = site.deliveries.lock().unwrap().clone();
    let mut decisions = Vec::new();
    for (headers, body) in deliveries {
        decisions.push(
            world.functions.post(&format!("/webhook/{FORGE}"), &headers, &body).await.unwrap().decision,
        );
    }
    decisions.retain(|decision| decision != "ignored");
    world.settled().await;
    assert_eq!((decisions, tasks()), (vec!["duplicate".to_owned()], 1));

    site.cause("create", "tags", json!({ "tag_name": "v1.0" })).await;
    let spare = site.idle_runners(1).await;
    site.commit("c", "release/2").await;
    assert_eq!(tasks(), 2);

    let run = site.gitea.push_matrix(REPO, 1, &[LABEL]).await;
    assert_eq!(site.succeeds(run).await[0].runner_name.as_ref(), spare.first());
}

#[tokio::test]
async fn size_labels_in_any_letter_case_size_the_task_and_one_over_the_limit_gets_a_reason() {
    let site = Site::start(World::gitea().pool("max_cpu = 4\nmax_memory = '16GB'\nmax_disk = '100GB'")).await;
    let job = |name, labels| format!("  {name}: {{ runs-on: [{labels}], steps: [{{ run: 'true' }}] }}\n");
    let jobs = [job("sized", "ECS-Small, CPU-3, Memory-9GB, disk-50gb"), job("huge", "ecs-small, cpu-8")];
    let run = site.gitea.push_workflow(REPO, &format!("on: push\njobs:\n{}", jobs.concat())).await;
    let jobs =
        site.until_jobs(run, "that fit succeed", |job| job.name == "huge" || job.status == "completed").await;

    let tasks = site.world.tasks();
    let overrides = &tasks[0].launch.request["overrides"];
    assert_eq!(
        json!([tasks.len(), overrides["cpu"], overrides["memory"], overrides["ephemeralStorage"]]),
        json!([1, "4096", "9216", { "sizeInGiB": 50 }])
    );
    let url = &jobs.iter().find(|job| job.name == "huge").unwrap().html_url;
    let why = json!(site.world.embedded().operate(json!({ "command": "why", "url": url })).await);
    assert_eq!(why["answer"]["verdict"]["code"], "too_large", "{why}");
}
