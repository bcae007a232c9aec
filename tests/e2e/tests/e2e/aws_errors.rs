//! How the adapters interpret AWS's errors, tested through the real SDK.

use http::StatusCode;
use muster::embedded::sdk;
use muster_aws::{Dynamo, SecretsManager};
use muster_core::model::ledger::Ledger;
use muster_engine::error::Failure;
use muster_engine::ports::secrets::SecretSource;
use muster_engine::ports::store::{Put, Store};
use muster_sandbox::aws::{Aws, host};
use muster_sandbox::faults::Fault;
use serde_json::json;

use crate::stored_formats::{NOW, item};

fn error(status: StatusCode, code: &str) -> Fault {
    Fault::reply(status, &[], json!({ "__type": code, "message": "for the test" }).to_string())
}

#[tokio::test]
async fn a_write_outlasts_a_partition_that_throttles_it_five_times() {
    let aws = Aws::start(host::idle());
    aws.dynamodb().create_table(&muster_stack::create_table_request("records")).unwrap();
    let throttle = error(StatusCode::BAD_REQUEST, "ProvisionedThroughputExceededException");
    aws.faults().inject("dynamodb:PutItem", 5, throttle);
    aws.record_calls();

    let ledger = item(1, NOW, Ledger::default());
    let put = Dynamo::new(&sdk(&aws), "records").put("github", ledger.clone()).await;
    assert_eq!((put.unwrap(), aws.calls().len()), (Put::Written(ledger), 6));
}

#[tokio::test]
async fn only_a_secret_that_is_denied_counts_as_a_refusal() {
    for (status, code, failure) in [
        (StatusCode::BAD_REQUEST, "AccessDeniedException", Failure::Refused),
        (StatusCode::BAD_REQUEST, "ThrottlingException", Failure::Unknown),
        (StatusCode::INTERNAL_SERVER_ERROR, "InternalServiceError", Failure::Unknown),
    ] {
        let aws = Aws::start(host::idle());
        aws.faults().inject("secretsmanager:GetSecretValue", usize::MAX, error(status, code));
        let secret =
            SecretsManager::new(&crate::aws_stand_ins::sdk(&aws), &aws.secrets().create("muster", "{}"));

        let error = secret.read().await.unwrap_err();
        assert!(error.failure == failure && error.body.contains(code), "{error:?}");
    }
}
