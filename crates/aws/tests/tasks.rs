//! How the tasks that ECS describes are read.

use muster_aws::ecs::EcsTask;
use muster_core::model::runner::Cause;
use muster_core::planner::stop::TaskPhase;
use muster_core::time::Time;
use muster_engine::ports::compute::Task;
use serde_json::{Value, json};

fn task(detail: Value) -> Task {
    serde_json::from_value::<EcsTask>(detail).unwrap().to_task(Time(0))
}

#[test]
fn a_stopped_task_is_read_by_its_stop_code_and_its_runners_exit_code() {
    let started = json!("2027-01-02T12:00:00.123Z");
    for (started_at, stop_code, reason, exit_code, cause) in [
        (&started, "EssentialContainerExited", "", json!(0), Cause::RanJob),
        (&started, "EssentialContainerExited", "", json!(80), Cause::Idle),
        (&started, "EssentialContainerExited", "OutOfMemoryError", json!(137), Cause::Died),
        (&started, "TerminationNotice", "", json!(85), Cause::SpotInterruption),
        (&started, "SomeNewCode", "", json!(0), Cause::RanJob),
        (&started, "SomeNewCode", "", Value::Null, Cause::Died),
        (&Value::Null, "TaskFailedToStart", "CannotPullContainerError", Value::Null, Cause::CouldNotStart),
        (
            &Value::Null,
            "TaskFailedToStart",
            "not authorized to perform: ssm:GetParameters on resource: arn",
            Value::Null,
            Cause::CouldNotStart,
        ),
        (&Value::Null, "TaskFailedToStart", "RESOURCE:MEMORY", Value::Null, Cause::NoCapacity),
        (
            &Value::Null,
            "TaskFailedToStart",
            "Capacity is unavailable at this time.",
            Value::Null,
            Cause::NoCapacity,
        ),
        (
            &Value::Null,
            "TaskFailedToStart",
            "You’ve reached the limit on the number of vCPUs",
            Value::Null,
            Cause::Quota,
        ),
    ] {
        let containers = json!([{ "name": "install", "exitCode": 0 }, { "name": "runner", "exitCode": exit_code, "new": {} }]);
        let detail = json!({ "lastStatus": "STOPPED", "startedAt": started_at, "stopCode": stop_code, "stoppedReason": reason, "containers": containers, "new": [1] });
        assert_eq!(task(detail).observation.end.unwrap().cause, cause, "{stop_code} {reason}");
    }
}

#[test]
fn an_unknown_status_frees_no_place_and_justifies_no_stop() {
    let task = task(json!({ "lastStatus": "HIBERNATING" }));
    assert!(task.observation.end.is_none() && task.phase.is_none());
}

#[test]
fn a_task_whose_container_has_exited_is_stopping_whatever_its_status() {
    let exited = json!([{ "name": "runner", "exitCode": 0 }]);
    for (detail, phase) in [
        (json!({ "lastStatus": "PENDING" }), TaskPhase::Pending),
        (json!({ "lastStatus": "RUNNING" }), TaskPhase::Running),
        (json!({ "lastStatus": "RUNNING", "containers": exited }), TaskPhase::Stopping),
        (json!({ "lastStatus": "DEPROVISIONING" }), TaskPhase::Stopping),
    ] {
        assert_eq!(task(detail).phase, Some(phase));
    }
}
