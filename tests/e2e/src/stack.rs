//! The rendered template, created in the sandbox as CloudFormation would create it in an account.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use muster_aws::Resources;
use muster_core::config::Config;
use muster_sandbox::aws::{ACCOUNT, Aws, REGION, lambda};
use muster_stack::Bundle;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::policy::Policy;

/// The functions' logical ids, which are also the access keys that they sign with.
pub const WEBHOOK: &str = "WebhookFunction";
pub const RECONCILER: &str = "ReconcilerFunction";

pub struct Stack {
    pub config: Arc<Config>,
    template: Value,
    /// What `Ref` and `Fn::GetAtt` give, under names such as `Table` and `Table.Arn`.
    values: BTreeMap<String, String>,
    layer: TempDir,
}

impl Stack {
    /// Saves `config` as `muster.toml` in `directory`, and creates the stack that it describes.
    pub fn from_config(config: &str, directory: &Path, aws: &Aws) -> Self {
        let path = directory.join("muster.toml");
        std::fs::write(&path, config).unwrap();
        Self::create(&Bundle::read(&path).unwrap_or_else(|error| panic!("{error}")), aws)
    }

    /// Creates the table, the bucket, the secret, the cluster and the task definitions.
    pub fn create(bundle: &Bundle, aws: &Aws) -> Self {
        let template = muster_stack::template(bundle).expect("the config renders");
        let config = Arc::new(bundle.config.clone());
        let mut stack = Self { config, template, values: BTreeMap::new(), layer: TempDir::new().unwrap() };
        bundle.write(stack.layer.path()).unwrap();
        let name = &bundle.config.stack.name;
        let arn =
            |service: &str, resource: String| format!("arn:aws:{service}:{REGION}:{ACCOUNT}:{resource}");
        for (key, value) in [
            ("AWS::Partition", "aws"),
            ("AWS::Region", REGION),
            ("AWS::AccountId", ACCOUNT),
            ("AWS::StackName", name),
            ("AWS::StackId", &arn("cloudformation", format!("stack/{name}/1"))),
            ("SubnetA", "subnet-0000000000000000a"),
            ("SubnetB", "subnet-0000000000000000b"),
            ("SecurityGroup.GroupId", "sg-0000000000000000a"),
        ] {
            stack.values.insert(key.into(), value.into());
        }
        for id in stack.ids("AWS::IAM::Role") {
            let path = stack.property(&id, "Path");
            stack.made(
                &id,
                &id,
                format!("arn:aws:iam::{ACCOUNT}:role{}{name}-{id}", path.as_str().unwrap_or("/")),
            );
        }
        for id in stack.ids("AWS::Lambda::NetworkConnector") {
            let connector = arn("lambda", format!("network-connector:{id}"));
            aws.microvms().configure(|microvms| microvms.connectors.push(connector.clone()));
            stack.made(&id, &id, connector);
        }
        for id in stack.ids("AWS::Logs::LogGroup") {
            let group = text(&stack.property(&id, "LogGroupName"));
            stack.made(&id, &group, arn("logs", format!("log-group:{group}:*")));
        }

        let mut table = stack.properties("Table");
        table.as_object_mut().unwrap().remove("TimeToLiveSpecification");
        table["TableName"] = json!(format!("{name}-table"));
        stack.made("Table", &text(&table["TableName"]), aws.dynamodb().create_table(&table).unwrap());
        let bucket = format!("{}-bucket", name.to_ascii_lowercase());
        stack.made("Bucket", &bucket, aws.s3().create_bucket(&bucket));
        let empty = text(&stack.property("Secret", "SecretString"));
        stack.values.insert("Secret".into(), aws.secrets().create(name, empty.as_str()));

        let cluster = stack.properties("RunnerCluster");
        aws.ecs().configure(|ecs| ecs.cluster = text(&cluster["ClusterName"]));
        stack.made("RunnerCluster", &text(&cluster["ClusterName"]), aws.ecs().cluster_arn());
        for id in stack.ids("AWS::ECS::TaskDefinition") {
            let request = muster_stack::in_api_spelling(stack.properties(&id));
            stack.values.insert(id, aws.ecs().register_task_definition(&request).unwrap());
        }
        let environment = stack.environment(WEBHOOK);
        let list = |name: &str| environment[name].split(',').map(String::from).collect();
        aws.ecs().configure(|ecs| {
            ecs.subnets = list("MUSTER_SUBNETS");
            ecs.security_groups = list("MUSTER_SECURITY_GROUPS");
            ecs.capacity_providers = serde_json::from_value(cluster["CapacityProviders"].clone()).unwrap();
        });
        stack
    }

    pub fn resources(&self) -> Resources {
        let variables = self.environment(WEBHOOK);
        Resources::from_variables(|name| variables.get(name).cloned()).unwrap()
    }

    /// Returns the value of a reference such as `Bucket` or `Table.Arn`.
    pub fn value(&self, name: &str) -> &str {
        self.values.get(name).unwrap_or_else(|| panic!("the sandbox has no value for {name}"))
    }

    pub fn properties(&self, id: &str) -> Value {
        self.resolve(&self.template["Resources"][id]["Properties"])
    }

    /// Returns the pattern of the EventBridge rule with this logical id, if the stack has that rule.
    pub fn event_pattern(&self, rule: &str) -> Option<Value> {
        Some(self.property(rule, "EventPattern")).filter(|pattern| !pattern.is_null())
    }

    pub fn environment(&self, function: &str) -> BTreeMap<String, String> {
        let variables = self.property(function, "Environment")["Variables"].take();
        with_layer_at(self.layer.path(), serde_json::from_value(variables).unwrap())
    }

    /// Returns a config for `program` with the timeout, memory and environment of the template's `function`.
    pub fn function(&self, function: &str, program: &Path, aws: &Aws) -> lambda::Config {
        let number = |name| self.property(function, name).as_u64().unwrap();
        lambda::Config {
            environment: self.environment(function).into_iter().chain(aws.environment(function)).collect(),
            timeout: Duration::from_secs(number("Timeout")),
            memory_mb: number("MemorySize").try_into().unwrap(),
            ..lambda::Config::new(function, program)
        }
    }

    /// Returns the policy of the role with this logical id.
    pub fn policy(&self, role: &str) -> Policy {
        Policy::new(&self.properties(role)["Policies"])
    }

    /// Returns the policy of the role that `function` runs under.
    pub fn policy_of(&self, function: &str) -> Policy {
        self.policy(&text(&self.template["Resources"][function]["Properties"]["Role"]["Fn::GetAtt"][0]))
    }

    fn made(&mut self, id: &str, name: &str, arn: String) {
        self.values.extend([(id.into(), name.into()), (format!("{id}.Arn"), arn)]);
    }

    fn ids(&self, kind: &str) -> Vec<String> {
        let resources = self.template["Resources"].as_object().unwrap();
        resources.iter().filter(|(_, resource)| resource["Type"] == kind).map(|(id, _)| id.clone()).collect()
    }

    fn property(&self, id: &str, name: &str) -> Value {
        self.resolve(&self.template["Resources"][id]["Properties"][name])
    }

    fn resolve(&self, value: &Value) -> Value {
        let fields = match value {
            Value::Object(fields) => fields,
            Value::Array(items) => return items.iter().map(|item| self.resolve(item)).collect(),
            other => return other.clone(),
        };
        let joined = |items: &Value, glue: &str| {
            self.resolve(items).as_array().unwrap().iter().map(text).collect::<Vec<_>>().join(glue)
        };
        match fields.iter().next().map(|(key, argument)| (key.as_str(), argument)) {
            Some(("Ref", name)) => self.value(&text(name)).into(),
            Some(("Fn::GetAtt", path)) => self.value(&joined(path, ".")).into(),
            Some(("Fn::Join", parts)) => joined(&parts[1], &text(&parts[0])).into(),
            Some(("Fn::Sub", Value::Array(parts))) => self.substitute(&text(&parts[0]), &parts[1]).into(),
            Some(("Fn::Sub", pattern)) => self.substitute(&text(pattern), &Value::Null).into(),
            _ => fields.iter().map(|(key, value)| (key.clone(), self.resolve(value))).collect(),
        }
    }

    fn substitute(&self, pattern: &str, variables: &Value) -> String {
        let Some((before, rest)) = pattern.split_once("${") else { return pattern.into() };
        let (name, after) = rest.split_once('}').expect("a closing brace");
        let value = variables[name].as_str().unwrap_or_else(|| self.value(name));
        [before, value, &self.substitute(after, variables)].concat()
    }
}

/// Returns a function's variables with the paths under `/opt`, where Lambda unpacks layers, moved to `layer`.
pub fn with_layer_at(layer: &Path, mut variables: BTreeMap<String, String>) -> BTreeMap<String, String> {
    for value in variables.values_mut() {
        if let Some(file) = value.strip_prefix("/opt/") {
            *value = layer.join(file).display().to_string();
        }
    }
    variables
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text")).to_owned()
}
