//! This module serves ECS's operations, and says what IAM checks for each.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::request::RunTask;
use super::{Ecs, State, Task, cluster_arn, definition, invalid, require, task};
use crate::aws::endpoint::{Intent, JsonApi};
use crate::aws::wire::{ApiError, ApiResult, parse};
use crate::aws::{Access, lock};
use crate::cluster::StopCause;

const MAX_PAGE_SIZE: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
struct DescribeTasks {
    tasks: Vec<String>,
    include: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct ListTasks {
    #[serde(rename = "cluster")]
    _cluster: Option<String>,
    started_by: Option<String>,
    family: Option<String>,
    desired_status: Option<String>,
    max_results: Option<usize>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
struct StopTask {
    task: String,
    reason: Option<String>,
}

impl JsonApi for Ecs {
    fn intent(&self, operation: &str, input: &Value) -> Intent {
        let action = format!("ecs:{operation}");
        let cluster = cluster_of(input);
        let access = |resource: String| Access::new(&action, resource).with("ecs:cluster", &cluster);
        let on_task = |task: &Value| access(task::arn_of(&cluster, task.as_str().unwrap_or_default()));
        let mut accesses: Vec<_> = match operation {
            "RunTask" => {
                let (definition, implied) = lock(&self.state).run_task_needs(input, &cluster);
                std::iter::once(access(definition)).chain(implied).collect()
            }
            "DescribeTasks" => input["tasks"].as_array().into_iter().flatten().map(on_task).collect(),
            "StopTask" => vec![on_task(&input["task"])],
            _ => Vec::new(),
        };
        let first = if accesses.is_empty() { access("*".into()) } else { accesses.remove(0) };
        Intent { description: action, access: first, implied: accesses }
    }

    fn call(&self, operation: &str, input: Value) -> ApiResult {
        let mut state = lock(&self.state);
        if cluster_of(&input) != cluster_arn(&state.settings.cluster) {
            return Err(ApiError::new("ClusterNotFoundException", "Cluster not found."));
        }
        match operation {
            "RunTask" => self.run_task(&mut state, input),
            "DescribeTasks" => state.describe_tasks(parse(&input)?),
            "ListTasks" => state.list_tasks(parse(&input)?),
            "StopTask" => state.stop_task(parse(&input)?),
            _ => Err(ApiError::unknown_operation(operation)),
        }
    }
}

fn cluster_of(input: &Value) -> String {
    cluster_arn(input["cluster"].as_str().unwrap_or("default"))
}

impl State {
    /// Returns the task definition's ARN, and the other permissions that are needed to run it.
    fn run_task_needs(&self, input: &Value, cluster: &str) -> (String, Vec<Access>) {
        let request: RunTask = parse(input).unwrap_or_default();
        let Some(definition) = self.definition(&request.task_definition) else {
            return (definition::arn_of(&request.task_definition), Vec::new());
        };
        let task = request.overrides.task.or(&definition.task);
        let roles = [task.task_role_arn, task.execution_role_arn].into_iter().flatten();
        let passes = roles.map(|role| {
            Access::new("iam:PassRole", role).with("iam:PassedToService", "ecs-tasks.amazonaws.com")
        });
        let tagging = (!request.tags.is_empty()).then(|| {
            Access::new("ecs:TagResource", task::arn_of(cluster, "*")).with("ecs:CreateAction", "RunTask")
        });
        (definition.arn.clone(), passes.chain(tagging).collect())
    }

    fn visible_task(&self, id_or_arn: &str) -> Option<&Task> {
        self.task(id_or_arn).filter(|task| task.is_visible(Timestamp::now()))
    }

    fn describe_tasks(&self, request: DescribeTasks) -> ApiResult {
        require(!request.tasks.is_empty(), "Tasks cannot be empty.")?;
        require(request.tasks.len() <= MAX_PAGE_SIZE, "Tasks cannot be longer than 100.")?;
        let with_tags = request.include.iter().any(|field| field == "TAGS");
        let cluster = cluster_arn(&self.settings.cluster);
        let mut tasks = Vec::new();
        let mut failures = Vec::new();
        for name in &request.tasks {
            match self.visible_task(name) {
                Some(task) => tasks.push(task.describe(with_tags)),
                None => failures.push(json!({ "arn": task::arn_of(&cluster, name), "reason": "MISSING" })),
            }
        }
        Ok(json!({ "tasks": tasks, "failures": failures }))
    }

    fn list_tasks(&self, request: ListTasks) -> ApiResult {
        let ListTasks { started_by, family, desired_status, .. } = &request;
        require(
            started_by.is_none() || (family.is_none() && desired_status.is_none()),
            "When startedBy is specified, it must be the only filter.",
        )?;
        let limit = request.max_results.unwrap_or(MAX_PAGE_SIZE);
        require((1..=MAX_PAGE_SIZE).contains(&limit), "maxResults must be between 1 and 100.")?;
        let first = request.next_token.as_deref().map_or(Ok(0), str::parse);
        let first = first.map_err(|_| invalid("Invalid nextToken."))?;
        let mut matches = self.cluster.tasks.range(first..).map(|(_, task)| task).filter(|task| {
            task.is_visible(Timestamp::now())
                && task.desired_status() == desired_status.as_deref().unwrap_or("RUNNING")
                && (started_by.is_none() || task.launch.started_by == *started_by)
                && family.as_ref().is_none_or(|family| task.launch.definition.family == *family)
        });
        let arns: Value = matches.by_ref().take(limit).map(|task| task.arn.as_str()).collect();
        let mut reply = json!({ "taskArns": arns });
        if let Some(next) = matches.next() {
            reply["nextToken"] = next.number.to_string().into();
        }
        Ok(reply)
    }

    fn stop_task(&mut self, request: StopTask) -> ApiResult {
        let reason = request.reason.unwrap_or_else(|| "Task stopped by user".into());
        require(reason.chars().count() <= 255, "The reason can have at most 255 characters.")?;
        let task =
            self.visible_task(&request.task).ok_or_else(|| invalid("The referenced task was not found."))?;
        let number = task.number;
        self.stop(number, StopCause::Requested(reason.clone()));
        let task = self.cluster.task(number);
        task.stop_task_reasons.push(reason);
        Ok(json!({ "task": task.describe(false) }))
    }
}
