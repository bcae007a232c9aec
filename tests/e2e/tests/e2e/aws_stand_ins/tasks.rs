use std::time::Duration;

use aws_sdk_ecs::types::builders::ContainerOverrideBuilder;
use aws_sdk_ecs::types::{EnvironmentFile, EnvironmentFileType, TaskStopCode};
use muster_e2e::world::eventually;
use muster_sandbox::aws::ecs::{CLUSTER, Status};
use muster_sandbox::aws::host::{self, ProcessHost};
use tempfile::TempDir;

use super::ecs::{Cluster, runner, start};
use super::until_dead;

fn with_environment_file() -> ContainerOverrideBuilder {
    let file = EnvironmentFile::builder().r#type(EnvironmentFileType::S3).value("arn:aws:s3:::files/a.env");
    runner().environment_files(file.build().unwrap())
}

struct Processes {
    ecs: Cluster,
    host: ProcessHost,
    _logs: TempDir,
}

impl Processes {
    fn new() -> Self {
        let logs = tempfile::tempdir().unwrap();
        let host = ProcessHost::new(logs.path());
        Self { ecs: Cluster::new(host.clone()), host, _logs: logs }
    }

    /// Starts a task, and returns its ARN and the first line that it prints.
    async fn start(&self, container: ContainerOverrideBuilder) -> (String, String) {
        let arn = start(self.ecs.run_with(container)).await;
        let log = self.host.log_path(arn.rsplit('/').next().unwrap());
        let first_line = async || Some(std::fs::read_to_string(&log).ok()?.split_once('\n')?.0.to_owned());
        (arn, eventually(first_line).await.expect("the task prints a line"))
    }
}

#[tokio::test]
async fn a_task_reports_each_step_of_its_life_and_its_exit_code() {
    let ecs = Cluster::new(|_| async { 3 });
    let mut events = ecs.aws.ecs().subscribe();
    let arn = start(ecs.run().group("pool").started_by("ours")).await;

    for (status, version) in
        ["PROVISIONING", "PENDING", "RUNNING", "DEPROVISIONING", "STOPPED"].iter().zip(1..)
    {
        let detail = events.recv().await.unwrap()["detail"].take();
        assert_eq!((&detail["lastStatus"], &detail["version"]), (&(*status).into(), &version.into()));
        assert_eq!((&detail["group"], &detail["startedBy"]), (&"pool".into(), &"ours".into()));
        detail["createdAt"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    }
    let described = ecs.client.describe_tasks().cluster(CLUSTER).tasks(arn).send().await.unwrap();
    let task = &described.tasks()[0];
    assert_eq!(task.stop_code(), Some(&TaskStopCode::EssentialContainerExited));
    assert!(task.started_at().is_some() && task.stopped_at().is_some());
    let exits: Vec<_> =
        task.containers().iter().map(|container| (container.name(), container.exit_code())).collect();
    assert_eq!(exits, [(Some("init"), Some(0)), (Some("runner"), Some(3))]);
}

#[tokio::test]
async fn a_task_fails_to_start_without_its_environment_file_or_when_told_to() {
    let ecs = Cluster::new(host::idle());
    ecs.aws.ecs().fail_boots(1, "CannotPullContainerError");
    for expected in ["CannotPullContainerError", "ResourceInitializationError"] {
        let task = ecs.until(&start(ecs.run_with(with_environment_file())).await, Status::Stopped).await;
        let (code, stopped_reason) = task.stop_cause.as_ref().unwrap().code_and_reason();
        assert_eq!((code, task.exit_code), ("TaskFailedToStart", None));
        assert!(stopped_reason.starts_with(expected), "{stopped_reason}");
    }
}

#[tokio::test]
async fn a_task_can_be_interrupted_while_it_boots_but_only_on_spot() {
    let ecs = Cluster::new(host::idle());
    ecs.aws.ecs().configure(|settings| settings.boot_time = Duration::from_secs(3600));
    assert!(ecs.aws.ecs().interrupt(&start(ecs.run()).await).is_err());

    let arn = start(ecs.run_on("FARGATE_SPOT", 1)).await;
    ecs.aws.ecs().interrupt(&arn).unwrap();
    let task = ecs.until(&arn, Status::Stopped).await;
    assert_eq!(
        (task.stop_cause.as_ref().unwrap().code_and_reason().0, task.started_at),
        ("SpotInterruption", None)
    );
}

#[tokio::test]
async fn a_process_gets_the_tasks_variables_and_no_others() {
    let tasks = Processes::new();
    tasks.ecs.aws.s3().create_bucket("files");
    tasks
        .ecs
        .aws
        .s3()
        .put("files", "a.env", "FROM=file\nTOKEN=\"a=b\"\nEMPTY=\n#NO=1", Duration::ZERO)
        .unwrap();
    let (_, line) = tasks.start(with_environment_file().command("echo $FROM $TOKEN $(compgen -e)")).await;
    assert_eq!(line, "definition \"a=b\" FROM HOME PATH PWD SHLVL TOKEN");
}

#[tokio::test]
async fn a_stopped_process_gets_sigterm_and_then_sigkill_and_leaves_nothing_behind() {
    let tasks = Processes::new();
    for (trap, exit_code) in [("exit 7", 7), ("", 137)] {
        let script = format!("trap '{trap}' TERM; sleep 600 & echo $!; wait");
        let (arn, child) = tasks.start(runner().command(script)).await;
        tasks.ecs.stop(&arn).await;
        assert_eq!(tasks.ecs.until(&arn, Status::Stopped).await.exit_code, Some(exit_code));
        until_dead(&child).await;
    }
}

#[tokio::test]
async fn dropping_the_sandbox_kills_even_a_child_in_another_process_group() {
    let tasks = Processes::new();
    let (_, child) = tasks.start(runner().command("set -m; sleep 600 & echo $!; wait")).await;
    drop(tasks);
    until_dead(&child).await;
}
