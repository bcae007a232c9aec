//! The services that speak AWS's JSON protocol.

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::request::Parts;
use serde_json::{Value, json};

use super::{Contents, header};

const CONTENT_TYPE: &str = "application/x-amz-json-1.1";

/// The output, or the name of an exception.
type Answer = Result<Value, &'static str>;

pub fn answer(contents: &Contents, service: &str, head: &Parts, body: &[u8]) -> Response {
    let target = header(head, "x-amz-target").unwrap_or_default();
    let operation = target.rsplit('.').next().unwrap_or_default();
    let denial = contents.denial(&format!("{service}:{operation}"));
    let answer = match serde_json::from_slice(body) {
        _ if denial.is_some() => Err("AccessDeniedException"),
        Ok(input) if header(head, "content-type") == Some(CONTENT_TYPE) => {
            call(contents, service, target, &input)
        }
        _ => Err("SerializationException"),
    };
    let (status, output) = match answer {
        Ok(output) => (StatusCode::OK, output),
        Err(code) => {
            (StatusCode::BAD_REQUEST, json!({"__type": code, "message": denial.unwrap_or_default()}))
        }
    };
    (status, [("content-type", CONTENT_TYPE)], output.to_string()).into_response()
}

fn call(contents: &Contents, service: &str, target: &str, input: &Value) -> Answer {
    let text = |pointer: &str| input.pointer(pointer).and_then(Value::as_str).ok_or("ValidationException");
    let streams = || contents.logs.get(text("/logGroupName")?).ok_or("ResourceNotFoundException");
    let limit = input["limit"].as_u64().unwrap_or(50) as usize;
    match (service, target) {
        ("servicequotas", "ServiceQuotasV20190624.GetServiceQuota") => {
            let service = text("/ServiceCode")?;
            let code = text("/QuotaCode")?;
            let value = contents
                .quotas
                .get(code)
                .filter(|_| service == if code == "L-CD1C0CC4" { "lambda" } else { "fargate" });
            Ok(json!({"Quota": {"QuotaCode": code, "Value": value.ok_or("NoSuchResourceException")?}}))
        }
        ("ecs", "AmazonEC2ContainerServiceV20141113.DescribeTaskDefinition") => {
            let definition = contents.task_definitions.get(text("/taskDefinition")?);
            Ok(json!({"taskDefinition": definition.ok_or("ClientException")?}))
        }
        ("ecr", "AmazonEC2ContainerRegistry_V20150921.DescribeImages") => {
            let image = format!("{}:{}", text("/repositoryName")?, text("/imageIds/0/imageTag")?);
            let digest = contents.pushed.get(&image).ok_or("ImageNotFoundException")?;
            Ok(json!({"imageDetails": [{"imageDigest": digest}]}))
        }
        ("logs", "Logs_20140328.DescribeLogStreams") => {
            let by_time = input["orderBy"] == "LastEventTime";
            if limit > 50 || (by_time && input.get("logStreamNamePrefix").is_some()) {
                return Err("InvalidParameterException");
            }
            let mut names: Vec<_> = streams()?.iter().map(|(name, _)| name).collect();
            if !by_time {
                names.sort();
            }
            if input["descending"] == true {
                names.reverse();
            }
            let first = text("/nextToken").map_or(0, |token| token.parse().unwrap());
            let page = names.iter().skip(first).take(limit).map(|name| json!({"logStreamName": name}));
            let mut output = json!({"logStreams": Value::from_iter(page)});
            if first + limit < names.len() {
                output["nextToken"] = (first + limit).to_string().into();
            }
            Ok(output)
        }
        ("logs", "Logs_20140328.GetLogEvents") => {
            let wanted = text("/logStreamName")?;
            let (_, lines) =
                streams()?.iter().find(|(name, _)| name == wanted).ok_or("ResourceNotFoundException")?;
            let first = if input["startFromHead"] == true { 0 } else { lines.len().saturating_sub(limit) };
            let events = lines.iter().skip(first).take(limit).map(|line| json!({"message": line}));
            Ok(json!({"events": Value::from_iter(events)}))
        }
        _ => Err("UnknownOperationException"),
    }
}

/// Returns the DescribeTasks reply with the image's digest added to each container of a started task.
pub fn with_digests(contents: &Contents, reply: &[u8]) -> Value {
    let mut reply: Value = serde_json::from_slice(reply).unwrap();
    let tasks = reply.get_mut("tasks").and_then(Value::as_array_mut).into_iter().flatten();
    let started = tasks.filter(|task| task.get("startedAt").is_some());
    for container in started.flat_map(|task| task["containers"].as_array_mut().unwrap()) {
        if let Some(digest) = contents.pulled.get(container["image"].as_str().unwrap()) {
            container["imageDigest"] = digest.as_str().into();
        }
    }
    reply
}
