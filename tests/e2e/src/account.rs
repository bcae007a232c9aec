//! The parts of an AWS account that only the `muster` command uses, in front of the sandbox.
//!
//! It answers for CloudFormation, Lambda, EC2, Service Quotas, CloudWatch Logs and ECR, and adds task
//! definitions and image digests to ECS. Every other call goes on to the sandbox.

mod json;
mod query;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use axum::Router;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::StatusCode;
use http::request::Parts;
use muster_sandbox::aws::lambda::Failure;
use muster_sandbox::aws::{Aws, REGION};
use muster_sandbox::serve::Server;
use serde_json::{Value, json};

const ACCOUNT_SETTINGS: &str = "lambda:GetAccountSettings";

type Variables = BTreeMap<String, String>;
type Handler = Arc<dyn Fn(Value) -> BoxFuture<'static, Result<Value, Failure>> + Send + Sync>;

/// What the account holds. Tests change it through [`AwsAccount::edit`].
#[derive(Default)]
pub struct Contents {
    /// Each stack's outputs.
    pub stacks: BTreeMap<String, Variables>,
    /// The stacks that are not `CREATE_COMPLETE`, with their status.
    pub stack_states: BTreeMap<String, &'static str>,
    /// The logical id of a resource that CloudFormation fails to delete.
    pub undeletable: Option<&'static str>,
    pub functions: BTreeMap<String, Function>,
    /// Lambda's concurrent executions that no function has reserved.
    pub lambda_slots: u32,
    /// Fargate's quotas, by quota code.
    pub quotas: BTreeMap<String, f64>,
    pub subnets: BTreeMap<String, Subnet>,
    /// Where the VPC's main route table sends 0.0.0.0/0.
    pub main_route: Option<Route>,
    /// Each group's outbound rules: a protocol and its ports.
    pub security_groups: BTreeMap<String, Vec<(&'static str, u16, u16)>>,
    /// RegisterTaskDefinition requests, by ARN.
    pub task_definitions: BTreeMap<String, Value>,
    /// The digest that tasks got for each image.
    pub pulled: Variables,
    /// The digest that ECR holds for each `REPOSITORY:TAG`.
    pub pushed: Variables,
    /// Each log group's streams with their lines, oldest first.
    pub logs: BTreeMap<String, Vec<(String, Vec<String>)>>,
    /// Actions that the caller may not use, such as `ec2:DescribeSubnets`.
    pub denied: BTreeSet<&'static str>,
}

pub struct Function {
    pub variables: Variables,
    handler: Handler,
}

pub struct Subnet {
    pub free_addresses: u32,
    /// Where the subnet's own route table sends 0.0.0.0/0. Without such a table, the main one applies.
    pub route: Option<Route>,
}

#[derive(Clone, Copy)]
pub struct Route {
    /// The gateway's id, such as `igw-1` or `nat-1`.
    pub target: &'static str,
    pub blackhole: bool,
}

impl Route {
    pub fn to(target: &'static str) -> Option<Self> {
        Some(Self { target, blackhole: false })
    }
}

pub struct AwsAccount {
    shared: Arc<Shared>,
    environment: Variables,
    _server: Server,
}

struct Shared {
    contents: Mutex<Contents>,
    sandbox: String,
    http: reqwest::Client,
}

impl AwsAccount {
    /// Starts an account with no stack, 6 vCPUs of each kind, and Lambda's usual 1,000 concurrent executions.
    pub fn in_front_of(aws: &Aws) -> Self {
        let quotas = ["L-3032A538", "L-36FBB829"].map(|code| (code.into(), 6.0)).into();
        let shared = Arc::new(Shared {
            contents: Mutex::new(Contents { quotas, lambda_slots: 1000, ..Contents::default() }),
            sandbox: aws.url(),
            http: reqwest::Client::builder().no_proxy().build().unwrap(),
        });
        let server = Server::start(Router::new().fallback(answer).with_state(shared.clone()));
        let mut environment = aws.environment("operator");
        environment.insert("AWS_ENDPOINT_URL".into(), server.url());
        Self { shared, environment, _server: server }
    }

    /// Returns the variables that point `muster` at this account.
    pub fn environment(&self) -> &Variables {
        &self.environment
    }

    pub fn edit<T>(&self, change: impl FnOnce(&mut Contents) -> T) -> T {
        change(&mut self.shared.contents())
    }

    pub fn add_stack<'a>(&self, name: &str, outputs: impl IntoIterator<Item = (&'a str, &'a str)>) {
        let outputs = outputs.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        self.shared.contents().stacks.insert(name.into(), outputs);
    }

    /// Adds a function. `handler` answers Invoke, in the form of the `result` of a sandbox invocation.
    pub fn add_function<F>(
        &self,
        name: &str,
        variables: Variables,
        handler: impl Fn(Value) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<Value, Failure>> + Send + 'static,
    {
        let handler = Arc::new(move |payload| handler(payload).boxed());
        self.shared.contents().functions.insert(name.into(), Function { variables, handler });
    }
}

async fn answer(State(shared): State<Arc<Shared>>, head: Parts, body: Bytes) -> Response {
    let target = header(&head, "x-amz-target").unwrap_or_default();
    let mut response = match signed_for(&head) {
        None => (StatusCode::FORBIDDEN, "the request is not signed for this Region").into_response(),
        Some(service @ ("cloudformation" | "ec2")) => query::answer(&mut shared.contents(), service, &body),
        Some("lambda") => shared.lambda(&head, &body).await,
        Some("ecs") if target.ends_with(".DescribeTasks") => {
            let (head, described) = shared.forward(&head, body).await.into_parts();
            let described = json::with_digests(&shared.contents(), &described);
            (head.status, axum::Json(described)).into_response()
        }
        Some(service)
            if ["servicequotas", "logs", "ecr"].contains(&service)
                || target.ends_with(".DescribeTaskDefinition") =>
        {
            json::answer(&shared.contents(), service, &head, &body)
        }
        Some(_) => shared.forward(&head, body).await.map(Into::into),
    };
    response.headers_mut().entry("x-amzn-requestid").or_insert("account-request".parse().unwrap());
    response
}

impl Shared {
    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap()
    }

    async fn forward(&self, head: &Parts, body: Bytes) -> http::Response<Bytes> {
        let request = self.http.request(head.method.clone(), format!("{}{}", self.sandbox, head.uri));
        let reply =
            request.headers(head.headers.clone()).body(body).send().await.expect("the sandbox answers");
        let mut response = http::Response::new(Bytes::new());
        let status = reply.status();
        *response.status_mut() = status;
        *response.headers_mut() = reply.headers().clone();
        *response.body_mut() = reply.bytes().await.expect("the sandbox answers");
        response
    }

    async fn lambda(&self, head: &Parts, body: &[u8]) -> Response {
        let refuse = |status, code: &'static str, message: String| {
            (status, [("x-amzn-errortype", code)], axum::Json(json!({"Message": message}))).into_response()
        };
        let path = head.uri.path().strip_prefix("/2015-03-31/functions/").unwrap_or_default();
        let (name, action) = match (head.method.as_str(), path.split_once('/')) {
            ("POST", Some((name, "invocations"))) => (name, "lambda:InvokeFunction"),
            ("GET", Some((name, "configuration"))) => (name, "lambda:GetFunctionConfiguration"),
            ("GET", None) if head.uri.path().starts_with("/2016-08-19/account-settings") => {
                ("", ACCOUNT_SETTINGS)
            }
            _ => return refuse(StatusCode::NOT_FOUND, "UnknownOperationException", path.into()),
        };
        if let Some(denial) = self.contents().denial(action) {
            return refuse(StatusCode::FORBIDDEN, "AccessDeniedException", denial);
        }
        if action == ACCOUNT_SETTINGS {
            let slots = self.contents().lambda_slots;
            let limit = json!({"ConcurrentExecutions": slots, "UnreservedConcurrentExecutions": slots});
            return axum::Json(json!({"AccountLimit": limit})).into_response();
        }
        let found = self.contents().functions.get(name).map(|f| (f.variables.clone(), f.handler.clone()));
        let Some((variables, handler)) = found else {
            let message = format!("Function not found: {name}");
            return refuse(StatusCode::NOT_FOUND, "ResourceNotFoundException", message);
        };
        if head.method == "GET" {
            let configuration = json!({"FunctionName": name, "Environment": {"Variables": variables}});
            return axum::Json(configuration).into_response();
        }
        let Ok(payload) = serde_json::from_slice(body) else {
            let message = "Could not parse request body into json".into();
            return refuse(StatusCode::BAD_REQUEST, "InvalidRequestContentException", message);
        };
        // Lambda reports a function's failure with status 200, and marks it with a header.
        let error = match handler(payload).await {
            Ok(result) => return axum::Json(result).into_response(),
            Err(Failure::Error(error)) => error,
            Err(throttled @ Failure::Throttled) => {
                return refuse(
                    StatusCode::TOO_MANY_REQUESTS,
                    "TooManyRequestsException",
                    throttled.to_string(),
                );
            }
            Err(other) => json!({"errorType": "Runtime.ExitError", "errorMessage": other.to_string()}),
        };
        ([("x-amz-function-error", "Unhandled")], axum::Json(error)).into_response()
    }
}

impl Contents {
    fn denial(&self, action: &str) -> Option<String> {
        self.denied.contains(action).then(|| format!("User: operator is not authorized to perform: {action}"))
    }
}

fn header<'a>(head: &'a Parts, name: &str) -> Option<&'a str> {
    head.headers.get(name)?.to_str().ok()
}

/// Returns the service that is named in the request's Signature Version 4.
fn signed_for(head: &Parts) -> Option<&str> {
    let credential = header(head, "authorization")?.strip_prefix("AWS4-HMAC-SHA256 Credential=")?;
    header(head, "x-amz-date")?;
    match credential.split('/').collect::<Vec<_>>()[..] {
        [_, _, REGION, service, _] => Some(service),
        _ => None,
    }
}
