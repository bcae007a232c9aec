//! This stand-in for S3 takes path-style requests, which the SDK sends when the endpoint is an IP address.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::endpoint::{Intent, header};
use super::wire::response;
use super::{Access, lock};

pub(super) const ARN_PREFIX: &str = "arn:aws:s3:::";
const PAGE: usize = 1000;
const XML: &str = "application/xml";

type Bucket = BTreeMap<String, Object>;

#[derive(Default)]
pub struct S3 {
    buckets: Mutex<HashMap<String, Bucket>>,
    subscribers: Mutex<Vec<mpsc::UnboundedSender<Value>>>,
}

#[derive(Clone, Debug)]
pub struct Object {
    pub body: Bytes,
    pub modified: Timestamp,
}

impl S3 {
    /// Creates a bucket, and returns its ARN.
    pub fn create_bucket(&self, name: &str) -> String {
        lock(&self.buckets).entry(name.to_owned()).or_default();
        format!("{ARN_PREFIX}{name}")
    }

    /// Stores an object as if it had been written `age` ago.
    pub fn put(&self, bucket: &str, key: &str, body: impl Into<Bytes>, age: Duration) -> anyhow::Result<()> {
        let object = Object { body: body.into(), modified: Timestamp::now() - age };
        self.in_bucket(bucket, |objects| drop(objects.insert(key.to_owned(), object)))
    }

    pub fn object(&self, bucket: &str, key: &str) -> Option<Object> {
        lock(&self.buckets).get(bucket)?.get(key).cloned()
    }

    /// Returns every object in a bucket, by key.
    pub fn objects(&self, bucket: &str) -> anyhow::Result<BTreeMap<String, Object>> {
        self.in_bucket(bucket, |objects| objects.clone())
    }

    /// Returns the "Object Created" events that EventBridge gets from now on.
    pub fn subscribe(&self) -> mpsc::UnboundedReceiver<Value> {
        let (sender, events) = mpsc::unbounded_channel();
        lock(&self.subscribers).push(sender);
        events
    }

    fn publish(&self, bucket: &str, key: &str, object: &Object) {
        let detail = json!({"bucket": {"name": bucket}, "object": {"key": key, "size": object.body.len()}});
        let event = json!({"source": "aws.s3", "detail-type": "Object Created", "detail": detail});
        lock(&self.subscribers).retain(|subscriber| subscriber.send(event.clone()).is_ok());
    }

    fn in_bucket<T>(&self, name: &str, work: impl FnOnce(&mut Bucket) -> T) -> anyhow::Result<T> {
        lock(&self.buckets).get_mut(name).map(work).with_context(|| format!("bucket {name} does not exist"))
    }

    pub(super) fn call(&self, request: Request) -> Response<Bytes> {
        let reply = self.in_bucket(&request.bucket, |bucket| match request.operation {
            Operation::PutObject => {
                let reply = put(bucket, &request);
                if reply.status().is_success() {
                    self.publish(&request.bucket, &request.key, &bucket[&request.key]);
                }
                reply
            }
            Operation::GetObject => get(bucket, &request.key),
            Operation::DeleteObject => {
                bucket.remove(&request.key);
                response(StatusCode::NO_CONTENT, XML, "")
            }
            Operation::ListObjectsV2 => list(bucket, &request),
            Operation::Unsupported => error(
                StatusCode::NOT_IMPLEMENTED,
                "NotImplemented",
                "The sandbox does not implement this request",
            ),
        });
        reply.unwrap_or_else(|_| {
            error(StatusCode::NOT_FOUND, "NoSuchBucket", "The specified bucket does not exist")
        })
    }
}

#[derive(Clone, Copy, Debug)]
enum Operation {
    PutObject,
    GetObject,
    DeleteObject,
    ListObjectsV2,
    Unsupported,
}

pub(super) struct Request {
    operation: Operation,
    bucket: String,
    key: String,
    query: HashMap<String, String>,
    chunked: bool,
    if_match: Option<String>,
    body: Bytes,
}

impl Request {
    pub(super) fn new(head: &Parts, body: Bytes) -> Self {
        const PARAMETERS: [&str; 5] = ["x-id", "list-type", "prefix", "max-keys", "continuation-token"];
        const UNSUPPORTED_HEADERS: [&str; 3] = ["if-none-match", "range", "x-amz-copy-source"];

        let path = percent_decode_str(head.uri.path().trim_start_matches('/')).decode_utf8_lossy();
        let (bucket, key) = path.split_once('/').unwrap_or((&path, ""));
        let query = head.uri.query().unwrap_or_default().as_bytes();
        let query: HashMap<_, _> = form_urlencoded::parse(query).into_owned().collect();
        let if_match = header(head, "if-match").map(String::from);
        let understood = (if_match.is_none() || head.method == "PUT")
            && query.keys().all(|name| PARAMETERS.contains(&name.as_str()))
            && UNSUPPORTED_HEADERS.iter().all(|&name| !head.headers.contains_key(name));
        let operation = match (head.method.as_str(), key) {
            _ if !understood => Operation::Unsupported,
            ("GET", "") if query.contains_key("list-type") => Operation::ListObjectsV2,
            (_, "") => Operation::Unsupported,
            ("PUT", _) => Operation::PutObject,
            ("GET", _) => Operation::GetObject,
            ("DELETE", _) => Operation::DeleteObject,
            _ => Operation::Unsupported,
        };
        let chunked = header(head, "x-amz-content-sha256").is_some_and(|hash| hash.starts_with("STREAMING-"));
        Self { operation, bucket: bucket.to_owned(), key: key.to_owned(), query, chunked, if_match, body }
    }

    pub(super) fn intent(&self) -> Intent {
        let Self { operation, bucket, key, .. } = self;
        let access = match operation {
            Operation::ListObjectsV2 => Access::new("s3:ListBucket", format!("{ARN_PREFIX}{bucket}"))
                .with("s3:prefix", self.parameter("prefix").unwrap_or_default()),
            _ => Access::new(format!("s3:{operation:?}"), format!("{ARN_PREFIX}{bucket}/{key}")),
        };
        let access = self.if_match.iter().fold(access, |access, etag| access.with("s3:if-match", etag));
        Intent { description: format!("s3:{operation:?} {key}"), access, implied: Vec::new() }
    }

    fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }
}

fn put(bucket: &mut Bucket, request: &Request) -> Response<Bytes> {
    if request.key.len() > 1024 {
        return error(StatusCode::BAD_REQUEST, "KeyTooLongError", "Your key is too long");
    }
    match (&request.if_match, bucket.get(&request.key)) {
        (Some(_), None) => return no_such_key(),
        (Some(wanted), Some(object)) if *wanted != etag(object) => {
            return error(
                StatusCode::PRECONDITION_FAILED,
                "PreconditionFailed",
                "The object has another ETag",
            );
        }
        _ => {}
    }
    // The body is copied, because a slice would keep the connection's whole read buffer alive.
    let body = if request.chunked { join_chunks(&request.body) } else { Some(request.body.to_vec()) };
    let Some(body) = body else {
        return error(StatusCode::BAD_REQUEST, "IncompleteBody", "The request body terminated unexpectedly");
    };
    let object = Object { body: body.into(), modified: Timestamp::now() };
    let reply = with_header(response(StatusCode::OK, XML, ""), "etag", etag(&object));
    bucket.insert(request.key.clone(), object);
    reply
}

/// Decodes an `aws-chunked` body, which repeats `SIZE[;signature]\r\nDATA\r\n` until an empty chunk.
fn join_chunks(mut encoded: &[u8]) -> Option<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let (line, rest) = encoded.split_at(encoded.windows(2).position(|pair| pair == b"\r\n")?);
        let size = usize::from_str_radix(str::from_utf8(line).ok()?.split(';').next()?, 16).ok()?;
        if size == 0 {
            return Some(body);
        }
        let (chunk, rest) = rest[2..].split_at_checked(size)?;
        body.extend_from_slice(chunk);
        encoded = rest.strip_prefix(b"\r\n")?;
    }
}

fn get(bucket: &Bucket, key: &str) -> Response<Bytes> {
    let Some(object) = bucket.get(key) else { return no_such_key() };
    let reply = response(StatusCode::OK, "application/octet-stream", object.body.clone());
    let modified = object.modified.strftime("%a, %d %b %Y %H:%M:%S GMT").to_string();
    with_header(with_header(reply, "etag", etag(object)), "last-modified", modified)
}

fn list(bucket: &Bucket, request: &Request) -> Response<Bytes> {
    let invalid = |message| error(StatusCode::BAD_REQUEST, "InvalidArgument", message);
    let prefix = request.parameter("prefix").unwrap_or_default();
    let Ok(limit) = request.parameter("max-keys").map_or(Ok(PAGE), str::parse) else {
        return invalid("max-keys is not an integer in range");
    };
    let after = match request.parameter("continuation-token").map(hex::decode) {
        Some(Ok(key)) => String::from_utf8_lossy(&key).into_owned(),
        Some(Err(_)) => return invalid("The continuation token provided is incorrect"),
        None => String::new(),
    };
    let mut rest =
        bucket.range((Bound::Excluded(after), Bound::Unbounded)).filter(|(key, _)| key.starts_with(prefix));
    let page: Vec<_> = rest.by_ref().take(limit.min(PAGE)).collect();
    let token = rest.next().and(page.last()).map(|(key, _)| hex::encode(key));

    let mut xml = text("Name", &request.bucket) + &text("Prefix", prefix);
    xml += &text("KeyCount", page.len());
    xml += &text("IsTruncated", token.is_some());
    xml.extend(token.map(|token| text("NextContinuationToken", token)));
    for (key, object) in page {
        let fields = [
            text("Key", key),
            text("LastModified", object.modified.strftime("%Y-%m-%dT%H:%M:%S.000Z")),
            text("ETag", etag(object)),
            text("Size", object.body.len()),
        ];
        xml += &format!("<Contents>{}</Contents>", fields.concat());
    }
    response(StatusCode::OK, XML, format!("<ListBucketResult>{xml}</ListBucketResult>"))
}

fn no_such_key() -> Response<Bytes> {
    error(StatusCode::NOT_FOUND, "NoSuchKey", "The specified key does not exist.")
}

pub(super) fn error(status: StatusCode, code: &str, message: &str) -> Response<Bytes> {
    response(status, XML, format!("<Error>{}{}</Error>", text("Code", code), text("Message", message)))
}

fn text(element: &str, value: impl ToString) -> String {
    let escaped = value.to_string().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<{element}>{escaped}</{element}>")
}

fn etag(object: &Object) -> String {
    format!("\"{}\"", hex::encode(&Sha256::digest(&object.body)[..16]))
}

fn with_header(mut reply: Response<Bytes>, name: &'static str, value: String) -> Response<Bytes> {
    reply.headers_mut().insert(name, HeaderValue::try_from(value).expect("tags and dates are ASCII"));
    reply
}
