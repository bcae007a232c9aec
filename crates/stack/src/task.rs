//! A pool's task definition.

use std::collections::BTreeMap;

use muster_core::config::{Architecture, Config, ForgeKind, Pool};
use muster_core::model::size::INCLUDED_DISK_GIB;
use serde_json::{Value, json};

use crate::cfn::without_nulls;

pub const START_SCRIPT: &str = include_str!("start.sh");
pub const TRUST_CA: &str = include_str!("trust-ca.sh");

/// The start script looks here first for the runner.
pub const TOOLS_DIRECTORY: &str = "/opt/muster";

/// The start script as a task definition carries it. A template has a copy for each pool, so comments are left out.
pub fn start_script() -> String {
    START_SCRIPT.split_inclusive('\n').filter(|line| !line.trim_start().starts_with('#')).collect()
}

/// What a task definition needs from the stack around it.
pub struct Wiring<'a> {
    pub family: Value,
    pub execution_role: Value,
    pub task_role: Value,
    pub log_group: Value,
    pub region: Value,
    pub certificates: Option<&'a str>,
}

/// A pool's task definition as the body of a RegisterTaskDefinition request, for the sandbox.
/// The roles and the log group are made up.
pub fn task_definition_request(config: &Config, pool: &Pool, certificates: Option<&str>) -> Value {
    let stack = &config.stack.name;
    let role = |name| json!(format!("arn:aws:iam::123456789012:role/{stack}-{name}"));
    let wiring = Wiring {
        family: family(stack, pool).into(),
        execution_role: role("execution"),
        task_role: role("task"),
        log_group: format!("/muster/{stack}/runners").into(),
        region: "us-east-1".into(),
        certificates,
    };
    in_api_spelling(definition(config, pool, &wiring))
}

/// Returns the family of a pool's task definition. No stack's name holds `_`, so two stacks never share a family.
pub fn family(stack: &str, pool: &Pool) -> String {
    format!("{stack}_{}", pool.name)
}

/// The image that a pool's jobs run in.
pub fn image<'a>(config: &Config, pool: &'a Pool) -> &'a str {
    pool.image.as_deref().unwrap_or(config.forges[&pool.forge].capabilities().runner_program.default_image)
}

/// The properties of an `AWS::ECS::TaskDefinition`.
pub fn definition(config: &Config, pool: &Pool, wiring: &Wiring) -> Value {
    let forge = &config.forges[&pool.forge];
    let program = &forge.capabilities().runner_program;
    let by_default = (!program.is_in_default_image).then_some(program.default_runner_image);
    let runner_image = pool.runner_image.as_deref().or(by_default);
    let credentials =
        |image| pool.credentials_for(image, forge).map(|arn| json!({"CredentialsParameter": arn}));
    let logs = json!({"LogDriver": "awslogs", "Options": {
        "awslogs-group": wiring.log_group,
        "awslogs-region": wiring.region,
        "awslogs-stream-prefix": pool.name,
    }});
    let mount = |volume, path, read_only| {
        json!({
            "SourceVolume": volume,
            "ContainerPath": path,
            "ReadOnly": read_only,
        })
    };
    // Docker's overlay file system cannot sit on the container's own.
    let mounts: Vec<_> = [
        (runner_image.is_some(), mount("tools", TOOLS_DIRECTORY, true)),
        (pool.docker, mount("docker", "/var/lib/docker", false)),
    ]
    .into_iter()
    .filter_map(|(wanted, mount)| wanted.then_some(mount))
    .collect();
    let volumes = mounts.iter().map(|mount| json!({"Name": mount["SourceVolume"]})).collect();
    let secrets = pool.secrets.iter().map(|(name, arn)| json!({"Name": name, "ValueFrom": arn})).collect();
    let (entry_point, environment) = start(forge.kind, pool, wiring.certificates);

    // The container has no init process: the script reaps orphans itself, and an init's environment would keep the
    // credential. It has no CPU or memory limits either, so that an override of the task's size reaches it.
    let runner = json!({
        "Name": "runner",
        "Essential": true,
        "Image": image(config, pool),
        "RepositoryCredentials": credentials(image(config, pool)),
        "EntryPoint": entry_point,
        "Command": [start_script()],
        "Environment": environment,
        "Secrets": unless_empty(secrets),
        "MountPoints": unless_empty(mounts),
        "DependsOn": runner_image.map(|_| json!([{"ContainerName": "install", "Condition": "SUCCESS"}])),
        "Privileged": pool.docker.then_some(true),
        "StopTimeout": 120,
        "LogConfiguration": logs,
    });
    let install = runner_image.map(|image| {
        // `cp` takes `DIRECTORY/.` to mean what the directory holds.
        let path = program.path_in_runner_image;
        let source = if path.ends_with('/') { format!("{path}.") } else { path.to_owned() };
        json!({
            "Name": "install",
            "Essential": false,
            "Image": image,
            "RepositoryCredentials": credentials(image),
            // The volume belongs to root.
            "User": "0",
            "EntryPoint": ["cp"],
            "Command": ["-R", source, TOOLS_DIRECTORY],
            "MountPoints": [mount("tools", TOOLS_DIRECTORY, false)],
            "LogConfiguration": logs,
        })
    });
    let compatibility = match pool.capacity_provider {
        None => "FARGATE",
        Some(_) if pool.managed_instances => "MANAGED_INSTANCES",
        Some(_) => "EC2",
    };
    let architecture = match pool.architecture {
        Architecture::X86_64 => "X86_64",
        Architecture::Arm64 => "ARM64",
    };
    let disk = pool.size.disk_gib;
    without_nulls(json!({
        "Family": wiring.family,
        "RequiresCompatibilities": [compatibility],
        "NetworkMode": "awsvpc",
        "RuntimePlatform": {"OperatingSystemFamily": "LINUX", "CpuArchitecture": architecture},
        "Cpu": pool.size.cpu.to_string(),
        "Memory": pool.size.memory_mib.to_string(),
        "EphemeralStorage": (disk > INCLUDED_DISK_GIB).then(|| json!({"SizeInGiB": disk})),
        "ExecutionRoleArn": wiring.execution_role,
        "TaskRoleArn": pool.task_role.as_ref().map_or(wiring.task_role.clone(), |arn| json!(arn)),
        "Volumes": unless_empty(volumes),
        "ContainerDefinitions": [runner, install],
    }))
}

/// The entry point that runs the start script, and the variables that it begins with.
fn start(kind: ForgeKind, pool: &Pool, certificates: Option<&str>) -> (Value, Value) {
    let mut variables: BTreeMap<&str, _> = pool.script_variables(kind.capabilities());
    let mut prelude = String::new();
    for (name, value) in &pool.environment {
        // CloudFormation resolves `{{resolve:..}}` in any string, even a joined one, CDK does the
        // same to its tokens, and linters refuse `${..}`. None has an escape, so a shell joins such a value.
        if ["{{", "{Token[", "${"].iter().any(|syntax| value.contains(syntax)) {
            prelude += &format!("export {name}='{}'\n", value.replace('\'', r"'\''").replace('{', "{''"));
        } else {
            variables.insert(name, value.clone());
        }
    }
    if let Some(pem) = certificates {
        variables.insert("MUSTER_CA_CERTIFICATES", pem.to_owned());
        prelude += TRUST_CA;
    }
    let entry_point = match prelude.as_str() {
        "" => json!(["sh", "-c"]),
        _ => json!(["sh", "-c", prelude + "exec \"$@\"", "sh", "sh", "-c"]),
    };
    (entry_point, variables.iter().map(|(name, value)| json!({"Name": name, "Value": value})).collect())
}

fn unless_empty(items: Vec<Value>) -> Option<Vec<Value>> {
    (!items.is_empty()).then_some(items)
}

/// ECS's API spells CloudFormation's property names with a small first letter.
pub fn in_api_spelling(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .map(|(key, value)| (key[..1].to_ascii_lowercase() + &key[1..], in_api_spelling(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(in_api_spelling).collect(),
        other => other,
    }
}
