//! Tests of the forge's client against a server whose replies come from a closure.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use muster_core::config::Config;
use muster_core::model::repo::Repo;
use muster_core::time::{Time, minutes, seconds};
use muster_engine::error::{CallError, Failure};
use muster_engine::forge::{Api, EtagCache, Gap, ScanBudget};
use muster_engine::ports::clock::Clock;
use muster_engine::ports::secrets::{ForgeSecrets, SecretCache, SecretSource, Secrets};
use muster_engine::ports::transport::{SendError, Transport};
use serde_json::json;

struct Server<F>(F);

#[async_trait]
impl<F: Fn(&Request<Bytes>) -> Response<Bytes> + Send + Sync> Transport for Server<F> {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, SendError> {
        Ok(self.0(&request))
    }
}

/// The token in the stack's secret, or why that cannot be read.
struct StoredToken(Mutex<Result<&'static str, Failure>>);

#[async_trait]
impl SecretSource for StoredToken {
    async fn read(&self) -> Result<Secrets, CallError> {
        let stored = *self.0.lock().unwrap();
        let token = stored.map_err(|failure| CallError::new(failure, "GetSecretValue", "secret", "no"))?;
        Ok(Secrets::new([(
            "a".into(),
            ForgeSecrets { token: Some(token.into()), ..ForgeSecrets::default() },
        )]))
    }
}

fn github(
    serve: impl Fn(&Request<Bytes>) -> Response<Bytes> + Send + Sync + 'static,
) -> (Api, Arc<StoredToken>) {
    let text = "[forges.a]\nkind = 'github'\nurl = 'https://forge.example'\nrepos = \
        ['*']\n[pools.a]\nlabels = ['a']";
    let forge = Config::parse("muster.toml", text).unwrap().forges["a"].clone();
    let clock = Clock::starting_at(Time(0));
    let token = Arc::new(StoredToken(Mutex::new(Ok("first"))));
    let secrets = Arc::new(SecretCache::new(token.clone(), clock));
    (Api::new(forge, Arc::new(Server(serve)), secrets, None, clock, seconds(10)), token)
}

fn repo() -> Repo {
    Repo::new("acme/widgets").unwrap()
}

fn page_number(request: &Request<Bytes>) -> u64 {
    let mut query = form_urlencoded::parse(request.uri().query().unwrap().as_bytes());
    query.find(|(name, _)| name == "page").map_or(1, |(_, page)| page.parse().unwrap())
}

fn jobs(ids: std::ops::Range<u64>, total: Option<u64>) -> Bytes {
    let jobs: Vec<_> = ids.map(|id| json!({ "id": id, "run_id": 1, "status": "queued" })).collect();
    json!({ "total_count": total, "jobs": jobs }).to_string().into()
}

fn link_to(host: &str, page: u64) -> String {
    format!("<https://{host}/api/v3/repositories/1/jobs?per_page=100&page={page}>; rel=\"next\"")
}

fn budget_of(calls: u32) -> ScanBudget {
    let budget = ScanBudget::new(Time(0) + minutes(1), EtagCache::default());
    budget.refill(calls, 0);
    budget
}

/// Answers with a page of a hundred rows. Its ETag covers only those rows, and its links name `host`.
fn paged(rows: u64, host: &str, request: &Request<Bytes>) -> Response<Bytes> {
    let page = page_number(request);
    let ids = (page - 1) * 100..rows.min(page * 100);
    let etag = format!("\"{ids:?}\"");
    if request.headers().get("if-none-match").is_some_and(|known| *known == etag) {
        return Response::builder().status(304).body(Bytes::new()).unwrap();
    }
    let mut response = Response::builder().header("etag", etag);
    if ids.end < rows {
        response = response.header("link", link_to(host, page + 1));
    }
    response.body(jobs(ids, None)).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_page_that_is_added_after_a_full_last_page_is_not_hidden_by_a_304() {
    static ROWS: AtomicU64 = AtomicU64::new(0);
    let (api, _) = github(|request| paged(ROWS.load(Relaxed), "forge.example", request));
    let budget = budget_of(100);
    for rows in [200, 201] {
        ROWS.store(rows, Relaxed);
        let listed = api.jobs_of_run(&repo(), 1, Some(&budget)).await.complete().unwrap();
        assert_eq!(listed.len() as u64, rows);
    }
}

#[tokio::test(start_paused = true)]
async fn one_page_with_no_next_is_complete_whatever_its_count_says() {
    for total in [0, 2, 40] {
        let (api, _) = github(move |_| Response::new(jobs(0..3, Some(total))));
        assert_eq!(api.jobs_of_run(&repo(), 1, None).await.complete().unwrap().len(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_that_names_another_host_is_followed_through_the_configured_one() {
    let (api, _) = github(|request| {
        assert!(request.uri().to_string().starts_with("https://forge.example/api/v3/repos"));
        paged(250, "internal.example:8443", request)
    });
    assert_eq!(api.jobs_of_run(&repo(), 1, None).await.complete().unwrap().len(), 250);
}

#[tokio::test(start_paused = true)]
async fn a_listing_that_runs_out_of_calls_goes_on_from_its_next_page() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let (api, _) = github(|request| {
        CALLS.fetch_add(1, Relaxed);
        paged(350, "forge.example", request)
    });
    let budget = budget_of(2);
    assert!(api.jobs_of_run(&repo(), 1, Some(&budget)).await.gap.unwrap().is_postponement());

    budget.take_spent();
    budget.refill(2, 0);
    let listed = api.jobs_of_run(&repo(), 1, Some(&budget)).await.complete().unwrap();
    assert_eq!((listed.len(), CALLS.load(Relaxed)), (350, 4));
}

#[tokio::test(start_paused = true)]
async fn large_pages_that_never_end_are_given_up_within_a_few_megabytes() {
    let (api, _) = github(|request| {
        let page = page_number(request);
        let job = json!({ "id": page, "run_id": 1, "status": "queued", "name": "n".repeat(1 << 20) });
        let response = Response::builder().header("link", link_to("forge.example", page + 1));
        response.body(json!({ "jobs": [job] }).to_string().into()).unwrap()
    });
    let listing = api.jobs_of_run(&repo(), 1, None).await;
    assert!(matches!(listing.gap, Some(Gap::Endless)) && listing.pages < 10, "{} pages", listing.pages);
}

#[tokio::test(start_paused = true)]
async fn a_secret_that_cannot_be_read_fails_a_call_with_its_own_class() {
    for failure in [Failure::Unknown, Failure::Refused] {
        let (api, token) = github(|_| unreachable!("no call is made without a credential"));
        *token.0.lock().unwrap() = Err(failure);

        let error = api.repository(&repo(), None).await.unwrap_err();
        assert_eq!((error.failure, error.sent), (failure, false));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_blocks_the_token_that_earned_it_and_not_its_replacement() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let (api, token) = github(|request| {
        CALLS.fetch_add(1, Relaxed);
        if request.headers()["authorization"] == "Bearer first" {
            return Response::builder().status(403).header("retry-after", "3000").body(Bytes::new()).unwrap();
        }
        Response::new(json!({ "full_name": "acme/widgets" }).to_string().into())
    });
    for _ in 0..2 {
        let error = api.repository(&repo(), None).await.unwrap_err();
        assert!(matches!(error.failure, Failure::RateLimited(_)), "{error}");
    }
    assert_eq!(CALLS.load(Relaxed), 1);

    *token.0.lock().unwrap() = Ok("second");
    tokio::time::sleep(seconds(10)).await;
    api.repository(&repo(), None).await.unwrap();
}
