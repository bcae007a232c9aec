//! Compares the image that each pool really runs with the one that the config names.

use anyhow::{Context, Result};
use aws_sdk_ecs::types::{DesiredStatus, Task};
use muster_aws::ecs::CONTAINER;
use muster_aws::{Resources, call_error};
use muster_core::config::Pool;
use serde_json::json;

use super::check::Finding;
use super::signed::{ECR, Signed};
use crate::site::Site;

/// Returns a page of running tasks and a page of stopped ones, which ECS remembers for about an hour.
pub async fn recent_tasks(site: &Site) -> Result<Vec<Task>> {
    let ecs = aws_sdk_ecs::Client::new(&site.stack.sdk);
    let cluster = site.stack.output("Cluster")?;
    let mut tasks = Vec::new();
    for status in [DesiredStatus::Running, DesiredStatus::Stopped] {
        let listed = ecs.list_tasks().cluster(cluster).desired_status(status).send().await;
        let arns = listed.map_err(|error| call_error("ecs:ListTasks", cluster, &error))?.task_arns;
        if arns.as_ref().is_some_and(|arns| !arns.is_empty()) {
            let described = ecs.describe_tasks().cluster(cluster).set_tasks(arns).send().await;
            let described = described.map_err(|error| call_error("ecs:DescribeTasks", cluster, &error))?;
            tasks.extend(described.tasks.unwrap_or_default());
        }
    }
    Ok(tasks)
}

pub async fn examine(
    site: &Site,
    aws: &Signed<'_>,
    pool: &Pool,
    resources: &Result<Resources, String>,
    tasks: &Result<Vec<Task>>,
) -> Finding {
    let wanted = muster_stack::image(&site.config, pool);
    let finding = async {
        let resources = resources.as_ref().map_err(|why| anyhow::anyhow!("{why}"))?;
        let definition = resources.task_definitions.get(&pool.name).context("the stack has no such pool")?;
        let deployed = image_of(site, definition).await?;
        if deployed != wanted {
            let detail = format!("the stack launches {deployed}, and the config names {wanted}");
            return Ok(Finding::fail(detail, format!("run `{}`", site.command("deploy"))));
        }
        let expected = match expected_digest(aws, wanted).await {
            Err(error) if format!("{error:#}").contains("NotFoundException") => {
                return Ok(Finding::fail(
                    format!("ECR has no image {wanted}"),
                    "push it, or correct the pool's `image`",
                ));
            }
            expected => expected?,
        };
        let tasks = tasks.as_ref().map_err(|why| anyhow::anyhow!("{why:#}"))?;
        let pulled = last_pulled(tasks, definition).with_context(|| {
            format!("the digest of {wanted}, as no task has started in the last hour; run a job")
        })?;
        anyhow::Ok(judge(wanted, pulled, expected.as_deref()))
    };
    finding.await.unwrap_or_else(Finding::unchecked)
}

async fn image_of(site: &Site, definition: &str) -> Result<String> {
    let ecs = aws_sdk_ecs::Client::new(&site.stack.sdk);
    let described = ecs.describe_task_definition().task_definition(definition).send().await;
    let described =
        described.map_err(|error| call_error("ecs:DescribeTaskDefinition", definition, &error))?;
    let mut containers =
        described.task_definition().into_iter().flat_map(|found| found.container_definitions());
    let image =
        containers.find(|container| container.name() == Some(CONTAINER)).and_then(|runner| runner.image());
    Ok(image.with_context(|| format!("{definition} has no container named {CONTAINER}"))?.into())
}

fn last_pulled<'a>(tasks: &'a [Task], definition: &str) -> Option<&'a str> {
    let pulls =
        tasks.iter().filter(|task| task.task_definition_arn() == Some(definition)).filter_map(|task| {
            let runner = task.containers().iter().find(|container| container.name() == Some(CONTAINER))?;
            Some((task.created_at(), runner.image_digest()?))
        });
    pulls.max().map(|(_, digest)| digest)
}

/// Returns the digest that the image should have. It is known only if the image is pinned or in this Region's ECR.
async fn expected_digest(aws: &Signed<'_>, image: &str) -> Result<Option<String>> {
    if let Some((_, digest)) = image.split_once('@') {
        return Ok(Some(digest.into()));
    }
    let (host, path) = image.split_once('/').unwrap_or_default();
    let Some((registry, _)) = host.split_once(&format!(".dkr.ecr.{}.amazonaws.", aws.region())) else {
        return Ok(None);
    };
    let (repository, tag) = path.split_once(':').unwrap_or((path, "latest"));
    let request =
        json!({"registryId": registry, "repositoryName": repository, "imageIds": [{"imageTag": tag}]});
    let described = aws.json(&ECR, "DescribeImages", &request).await?;
    Ok(Some(described["imageDetails"][0]["imageDigest"].as_str().context("ECR gave no digest")?.into()))
}

fn judge(image: &str, pulled: &str, expected: Option<&str>) -> Finding {
    match expected {
        None => Finding::pass(format!("the last task ran {image}, as configured; its digest was {pulled}")),
        Some(expected) if expected == pulled => {
            Finding::pass(format!("the last task ran {image}, with the expected {pulled}"))
        }
        Some(expected) => Finding::warn(
            format!("the last task ran {pulled}, but {image} is now {expected}"),
            "run a job and look again; on a capacity provider, pin the digest in `image` to get past an \
             instance's cache",
        ),
    }
}
