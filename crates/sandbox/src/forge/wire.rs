//! The GitHub and Gitea handlers share these helpers for requests, pages and replies.

use std::borrow::Cow;
use std::str::FromStr;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use jiff::Timestamp;
use serde::Serialize;

pub struct Incoming<'a> {
    pub http: &'a Request<Bytes>,
    /// The segments of the path below the base URL. There are none if the path is outside the base URL.
    pub segments: Vec<&'a str>,
    pub query: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    pub now: Timestamp,
}

impl<'a> Incoming<'a> {
    pub fn new(http: &'a Request<Bytes>, base_path: &str, now: Timestamp) -> Self {
        let path = http.uri().path().strip_prefix(base_path).and_then(|path| path.strip_prefix('/'));
        Self {
            http,
            segments: path.map(|path| path.split('/').collect()).unwrap_or_default(),
            query: form_urlencoded::parse(http.uri().query().unwrap_or_default().as_bytes()).collect(),
            now,
        }
    }

    pub fn method(&self) -> &str {
        self.http.method().as_str()
    }

    pub fn header(&self, name: &str) -> Option<&'a str> {
        self.http.headers().get(name)?.to_str().ok()
    }

    /// Returns the credential that follows `Bearer` or `token` in the `Authorization` header.
    pub fn token(&self) -> Option<&'a str> {
        let (scheme, token) = self.header("authorization")?.split_once(' ')?;
        (scheme.eq_ignore_ascii_case("bearer") || scheme.eq_ignore_ascii_case("token")).then_some(token)
    }

    pub fn params(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.query.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_ref())
    }

    pub fn param(&self, name: &'static str) -> Option<&str> {
        self.params(name).last()
    }

    /// Returns a parameter if it is a positive number. Both forges ignore any other page number or size.
    pub fn positive(&self, name: &'static str) -> Option<usize> {
        self.param(name)?.parse().ok().filter(|&number| number > 0)
    }

    /// Returns `?query`, or an empty string if there is no query.
    pub fn query_suffix(&self) -> String {
        self.http.uri().query().map(|query| format!("?{query}")).unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
pub struct Page {
    /// The first page has the number 1.
    pub number: usize,
    pub size: usize,
}

impl Page {
    pub fn of<T>(self, rows: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
        rows.skip((self.number - 1).saturating_mul(self.size)).take(self.size)
    }

    /// Returns a `Link` header that repeats the request's query on `url`, unless there is only one page.
    pub fn link(self, total: usize, request: &Incoming, url: impl FnOnce() -> String) -> Option<String> {
        let last = total.div_ceil(self.size);
        let has_earlier = self.number > 1;
        let has_later = self.number < last;
        if !has_earlier && !has_later {
            return None;
        }
        let url = url();
        let link = |&(_, relation, page): &(bool, &str, usize)| {
            let query = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(request.query.iter().filter(|(key, _)| key != "page"))
                .append_pair("page", &page.to_string())
                .finish();
            format!("<{url}?{query}>; rel=\"{relation}\"")
        };
        let links = [
            (has_earlier, "prev", self.number - 1),
            (has_later, "next", self.number.saturating_add(1)),
            (has_later, "last", last),
            (has_earlier, "first", 1),
        ];
        Some(links.iter().filter(|(wanted, ..)| *wanted).map(link).collect::<Vec<_>>().join(", "))
    }
}

/// An answer other than success. Each forge formats the body in its own way.
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
    pub header: Option<(&'static str, String)>,
}

pub type Reply = Response<Bytes>;
pub type Answer = Result<Reply, Refusal>;

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), header: None }
    }

    /// Returns a refusal whose message is the status's standard phrase.
    pub fn plain(status: StatusCode) -> Self {
        Self::new(status, status.canonical_reason().unwrap_or_default())
    }

    pub fn not_found() -> Self {
        Self::plain(StatusCode::NOT_FOUND)
    }

    pub fn with_header(self, name: &'static str, value: String) -> Self {
        Self { header: Some((name, value)), ..self }
    }

    pub fn reply(&self, body: &impl Serialize) -> Reply {
        let mut response = json(self.status, body);
        if let Some((name, value)) = &self.header {
            set_header(response.headers_mut(), name, value);
        }
        response
    }
}

pub fn parse_id<T: FromStr>(segment: &str) -> Result<T, Refusal> {
    segment.parse().map_err(|_| Refusal::not_found())
}

pub fn to_json(body: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(body).expect("replies have string keys only")
}

pub fn json(status: StatusCode, body: &impl Serialize) -> Reply {
    let mut response = empty(status).map(|_| to_json(body).into());
    let content_type = HeaderValue::from_static("application/json; charset=utf-8");
    response.headers_mut().insert("content-type", content_type);
    response
}

pub fn ok(body: &impl Serialize) -> Reply {
    json(StatusCode::OK, body)
}

pub fn empty(status: StatusCode) -> Reply {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = status;
    response
}

pub fn set_header(headers: &mut HeaderMap, name: &'static str, value: &str) {
    headers.insert(name, value.parse().expect("header values hold no control characters"));
}

/// The envelope of most lists, which serialises as `{"total_count": total, key: rows}`.
pub struct Counted<T> {
    pub key: &'static str,
    pub total: usize,
    pub rows: Vec<T>,
}

impl<T: Serialize> Serialize for Counted<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;
        let mut map = serializer.serialize_map(Some(2))?;
        map.serialize_entry("total_count", &self.total)?;
        map.serialize_entry(self.key, &self.rows)?;
        map.end()
    }
}

/// Rounds a time down to whole seconds, because neither forge reports fractions of a second.
pub fn whole_seconds(time: Timestamp) -> Timestamp {
    time - jiff::SignedDuration::from_nanos(time.subsec_nanosecond().into())
}
