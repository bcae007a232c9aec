//! The two functions, the layer that carries their config, and what invokes them.

use muster_core::config::{Architecture, Config, Pool};
use muster_core::timing::{RECONCILER_TIMEOUT, WEBHOOK_TIMEOUT};
use serde_json::{Value, json};

use crate::Error;
use crate::bundle::{CA_FILE, CONFIG_FILE};
use crate::cfn::{Template, arn, pool_id, reference, sub};
use crate::microvms::{BUILD_ROLE, CONNECTOR};
use crate::network::{Network, comma_list};
use crate::roles::PoolRole;

const WEBHOOK_MEMORY_MB: u32 = 256;
const RECONCILER_MEMORY_MB: u32 = 256;
const ENVIRONMENT_LIMIT: usize = 4096;

pub fn architecture(config: &Config) -> &'static str {
    match config.stack.architecture {
        Architecture::X86_64 => "x86_64",
        Architecture::Arm64 => "arm64",
    }
}

pub fn add(stack: &mut Template, config: &Config, network: &Network) -> Result<(), Error> {
    // `sam build` runs the Makefile's target `build-ID`.
    let built_by_make = json!({"BuildMethod": "makefile"});
    let layer =
        json!({"LayerName": sub("${AWS::StackName}-config"), "ContentUri": ".", "RetentionPolicy": "Delete"});
    stack.add("ConfigLayer", "AWS::Serverless::LayerVersion", layer)["Metadata"] = built_by_make.clone();

    let environment = environment(config, network)?;
    let subnets = &config.stack.function_subnets;
    let vpc = (!subnets.is_empty())
        .then(|| json!({"SubnetIds": subnets, "SecurityGroupIds": network.security_groups}));
    for (name, description, memory, timeout) in [
        ("Webhook", "Records deliveries and launches runners", WEBHOOK_MEMORY_MB, WEBHOOK_TIMEOUT),
        (
            "Reconciler",
            "Scans the forges, follows tasks and cleans up",
            RECONCILER_MEMORY_MB,
            RECONCILER_TIMEOUT,
        ),
    ] {
        let (id, logs) = (format!("{name}Function"), format!("{name}Logs"));
        stack.add_log_group(&logs, &name.to_ascii_lowercase(), config.stack.log_retention_days);
        let function = json!({
            "Description": description,
            "CodeUri": ".",
            "Runtime": "provided.al2023",
            "Handler": "bootstrap",
            "Architectures": [architecture(config)],
            "MemorySize": memory,
            "Timeout": timeout.as_secs(),
            "Role": arn(&format!("{name}Role")),
            "Layers": [reference("ConfigLayer")],
            "Environment": {"Variables": environment},
            "LoggingConfig": {"LogGroup": reference(&logs)},
            "VpcConfig": vpc,
        });
        let function = stack.add(&id, "AWS::Serverless::Function", function);
        function["Metadata"] = built_by_make.clone();
        function["DependsOn"] = json!(["BucketPolicy"]);
        stack.output(&id, description, reference(&id));
    }
    add_api(stack);
    add_rules(stack);
    Ok(())
}

fn environment(config: &Config, network: &Network) -> Result<Value, Error> {
    let (on_microvms, on_ecs): (Vec<_>, Vec<_>) = config.pools.values().partition(|pool| pool.is_microvm());
    let by_pool = |pools: &[&Pool], value: fn(&Pool) -> String| {
        let pairs = Vec::from_iter(pools.iter().map(|pool| format!("{}={}", pool.name, value(pool))));
        (!pairs.is_empty()).then(|| sub(pairs.join(",")))
    };
    let role =
        |pool: &Pool| pool.task_role.clone().unwrap_or(format!("${{{}.Arn}}", PoolRole::Microvm.id(pool)));
    Error::unless_within(
        ENVIRONMENT_LIMIT,
        longest_environment(config, network),
        "the functions' environment, which lists every pool,",
        "shorten the names of the stack and its pools, or move some pools to a second stack",
    )?;
    Ok(json!({
        "MUSTER_CONFIG": format!("/opt/{CONFIG_FILE}"),
        "MUSTER_CONFIG_DIGEST": config.digest,
        "MUSTER_CA_FILE": config.stack.ca_file.as_ref().map(|_| format!("/opt/{CA_FILE}")),
        "MUSTER_STACK": reference("AWS::StackName"),
        "MUSTER_DEPLOYMENT": reference("AWS::StackId"),
        "MUSTER_TABLE": reference("Table"),
        "MUSTER_BUCKET": reference("Bucket"),
        "MUSTER_SECRET": reference("Secret"),
        "MUSTER_CLUSTER": arn("RunnerCluster"),
        "MUSTER_SUBNETS": comma_list(&network.subnets),
        "MUSTER_SECURITY_GROUPS": comma_list(&network.security_groups),
        "MUSTER_TASK_DEFINITIONS": by_pool(&on_ecs, |pool| format!("${{{}}}", pool_id(pool, "Task"))),
        "MUSTER_MICROVM_ROLES": by_pool(&on_microvms, role),
        "MUSTER_BUILD_ROLE": config.has_microvms().then(|| arn(BUILD_ROLE)),
        "MUSTER_NETWORK_CONNECTOR": config.routes_microvms_through_vpc().then(|| arn(CONNECTOR)),
        "MUSTER_RUNNER_LOGS": reference("RunnerLogs"),
    }))
}

/// An upper bound on the environment's size as JSON, once CloudFormation has filled it in.
fn longest_environment(config: &Config, network: &Network) -> usize {
    const NAMES_AND_FIXED_TEXT: usize = 750;
    const MICROVM_VARIABLES: usize = 330;
    const MAX_ROLE_NAME: usize = 64;
    const VALUES_WITH_STACK_NAME: usize = 7;
    let stack = config.stack.name.len();
    let id = "subnet-0123456789abcdef0,".len();
    let definition = "=arn:aws-us-gov:ecs:ap-southeast-1:123456789012:task-definition/_:9999,".len() + stack;
    let role = "=arn:aws-us-gov:iam::123456789012:role/muster//ap-southeast-1/MicrovmRole/,".len()
        + stack
        + MAX_ROLE_NAME;
    let of_pool = |pool: &Pool| match &pool.task_role {
        _ if !pool.is_microvm() => definition + 2 * pool.name.len(),
        Some(own) => pool.name.len() + own.len() + "=,".len(),
        None => pool.name.len() + role,
    };
    NAMES_AND_FIXED_TEXT
        + if config.has_microvms() { MICROVM_VARIABLES } else { 0 }
        + VALUES_WITH_STACK_NAME * stack
        + (network.subnets.len() + network.security_groups.len()) * id
        + config.pools.values().map(of_pool).sum::<usize>()
}

fn allow_invocation(stack: &mut Template, id: &str, function: &str, service: &str, source: Value) {
    let permission = json!({
        "Action": "lambda:InvokeFunction",
        "FunctionName": reference(function),
        "Principal": format!("{service}.amazonaws.com"),
        "SourceArn": source,
    });
    stack.add(id, "AWS::Lambda::Permission", permission);
}

/// Adds the HTTP API. It is not throttled below the account's limit, because neither forge retries a delivery.
fn add_api(stack: &mut Template) {
    let api = reference("Api");
    stack.add(
        "Api",
        "AWS::ApiGatewayV2::Api",
        json!({"Name": reference("AWS::StackName"), "ProtocolType": "HTTP"}),
    );
    let integration = json!({
        "ApiId": api,
        "IntegrationType": "AWS_PROXY",
        "IntegrationUri": arn("WebhookFunction"),
        "PayloadFormatVersion": "2.0",
    });
    stack.add("ApiIntegration", "AWS::ApiGatewayV2::Integration", integration);
    let route = json!({
        "ApiId": api,
        "RouteKey": "POST /webhook/{forge}",
        "Target": sub("integrations/${ApiIntegration}"),
    });
    stack.add("ApiRoute", "AWS::ApiGatewayV2::Route", route);
    stack.add(
        "ApiStage",
        "AWS::ApiGatewayV2::Stage",
        json!({"ApiId": api, "StageName": "$default", "AutoDeploy": true}),
    );
    let source =
        sub("arn:${AWS::Partition}:execute-api:${AWS::Region}:${AWS::AccountId}:${Api}/*/POST/webhook/*");
    allow_invocation(stack, "ApiPermission", "WebhookFunction", "apigateway", source);
    stack.output("WebhookUrl", "Append /FORGE for a forge's webhook", sub("${Api.ApiEndpoint}/webhook"));
}

/// Adds an EventBridge rule that invokes the reconciler.
pub fn add_rule(stack: &mut Template, id: &str, mut rule: Value) {
    rule["Targets"] = json!([{"Id": "reconciler", "Arn": arn("ReconcilerFunction")}]);
    stack.add(id, "AWS::Events::Rule", rule);
    allow_invocation(stack, &format!("{id}Permission"), "ReconcilerFunction", "events", arn(id));
}

fn add_rules(stack: &mut Template) {
    let task_events = json!({
        "source": ["aws.ecs"],
        "detail-type": ["ECS Task State Change"],
        "detail": {"clusterArn": [arn("RunnerCluster")], "lastStatus": ["RUNNING", "STOPPED"]},
    });
    // This rate must match `SCHEDULE_PERIOD`, which the engine counts on.
    add_rule(stack, "Schedule", json!({"ScheduleExpression": "rate(1 minute)"}));
    add_rule(stack, "TaskEvents", json!({"EventPattern": task_events}));
    // Old events are dropped, since a sweep repairs whatever they were for. Lambda would otherwise queue six hours of
    // them.
    let retries = json!({
        "FunctionName": reference("ReconcilerFunction"),
        "Qualifier": "$LATEST",
        "MaximumEventAgeInSeconds": 300,
    });
    stack.add("ReconcilerRetries", "AWS::Lambda::EventInvokeConfig", retries);
}
