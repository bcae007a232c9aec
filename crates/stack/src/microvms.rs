//! What a stack needs only if it has a pool of MicroVMs. The images are not here: the reconciler builds them.

use serde_json::json;

use crate::cfn::{Template, arn, reference, sub};
use crate::functions::add_rule;
use crate::iam::{add_role, allow, pull_from_ecr, trust};
use crate::network::Network;
use crate::roles::{microvm_logs, microvm_trust};
use crate::storage::{BUILD_CONTEXTS, REPORTS, objects};
use crate::{Bundle, Error, dockerfile};

pub const BUILD_ROLE: &str = "ImageBuildRole";
pub const CONNECTOR: &str = "MicrovmConnector";

pub fn add(stack: &mut Template, bundle: &Bundle, network: &Network) -> Result<(), Error> {
    if !bundle.config.has_microvms() {
        return Ok(());
    }
    let mut statements = vec![allow(&["s3:GetObject"], objects(BUILD_CONTEXTS))];
    statements.extend(microvm_logs("*/build"));
    statements.extend(pull_from_ecr(bundle.dockerfiles.values().flat_map(|text| dockerfile::words(text))));
    add_role(stack, BUILD_ROLE, microvm_trust(), &statements)?;

    // Muster creates each report empty, and that needs no answer.
    let reports = json!({
        "source": ["aws.s3"],
        "detail-type": ["Object Created"],
        "detail": {
            "bucket": {"name": [reference("Bucket")]},
            "object": {"key": [{"prefix": REPORTS}], "size": [{"numeric": [">", 0]}]},
        },
    });
    add_rule(stack, "ReportEvents", json!({"EventPattern": reports}));

    // CloudFormation deletes the schedule first, so that no build starts once the reconciler has deleted the images.
    let images = json!({"ServiceToken": arn("ReconcilerFunction"), "ServiceTimeout": 600});
    stack.add("MicrovmImages", "Custom::MicrovmImages", images);
    stack.resources["Schedule"]["DependsOn"] = json!(["MicrovmImages"]);

    if bundle.config.routes_microvms_through_vpc() {
        add_connector(stack, network)?;
    }
    Ok(())
}

fn add_connector(stack: &mut Template, network: &Network) -> Result<(), Error> {
    const ROLE: &str = "MicrovmConnectorRole";
    add_role(stack, ROLE, trust("lambda"), &[])?["Properties"]["ManagedPolicyArns"] =
        json!([sub("arn:${AWS::Partition}:iam::aws:policy/AWSLambdaNetworkConnectorOperatorPolicy")]);
    let connector = json!({
        "OperatorRole": arn(ROLE),
        "Configuration": {"VpcEgressConfiguration": {
            "AssociatedComputeResourceTypes": ["MicroVm"],
            "NetworkProtocol": "IPv4",
            "SubnetIds": network.subnets,
            "SecurityGroupIds": network.security_groups,
        }},
    });
    stack.add(CONNECTOR, "AWS::Lambda::NetworkConnector", connector);
    Ok(())
}
