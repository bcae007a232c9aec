use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use muster_core::config::Config;
use muster_core::model::repo::Repo;
use muster_core::time::{Time, seconds};
use muster_engine::forge::Api;
use muster_engine::ports::clock::Clock;
use muster_engine::ports::secrets::{ForgeSecrets, SecretCache, Secrets};
use muster_engine::ports::transport::{SendError, Transport};
use proptest::prelude::*;
use serde_json::json;

/// What the server does with one request.
#[derive(Clone, Copy, Debug)]
enum Turn {
    Plain,
    /// This many rows leave the front of the list first, which shifts the pages.
    Shrink(usize),
    Status(u16),
    Body(&'static str),
    Hang,
}

struct Server {
    links: bool,
    page_size: usize,
    /// The largest page that the server can render without timing out.
    most_rendered: usize,
    rows: Mutex<VecDeque<u64>>,
    turns: Mutex<VecDeque<Turn>>,
}

#[async_trait]
impl Transport for Server {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, SendError> {
        let turn = self.turns.lock().unwrap().pop_front().unwrap_or(Turn::Plain);
        match turn {
            Turn::Plain => {}
            Turn::Shrink(count) => (0..count).for_each(|_| _ = self.rows.lock().unwrap().pop_front()),
            Turn::Status(status) => {
                return Ok(Response::builder()
                    .status(status)
                    .header("retry-after", "1")
                    .body("{}".into())
                    .unwrap());
            }
            Turn::Body(body) => return Ok(Response::new(body.into())),
            Turn::Hang => std::future::pending().await,
        }
        let mut query = form_urlencoded::parse(request.uri().query().unwrap().as_bytes());
        let page: usize = query.find(|(name, _)| name == "page").map_or(1, |(_, page)| page.parse().unwrap());
        let page_size = form_urlencoded::parse(request.uri().query().unwrap().as_bytes())
            .find(|(name, _)| name == "per_page")
            .map_or(usize::MAX, |(_, size)| size.parse().unwrap())
            .min(self.page_size);
        if page_size > self.most_rendered {
            return Ok(Response::builder().status(502).body(Bytes::new()).unwrap());
        }
        let rows = self.rows.lock().unwrap();
        let jobs = rows
            .iter()
            .skip((page - 1) * page_size)
            .take(page_size)
            .map(|id| json!({ "id": id, "run_id": 1, "status": "queued" }));
        let mut response = Response::builder();
        if self.links && page * page_size < rows.len() {
            let url = |page| {
                format!(
                    "https://forge.example/api/v3/repositories/1/jobs?a=b,c&per_page={page_size}&page={page}"
                )
            };
            response = response
                .header("link", format!("<{}>; rel=\"first\", <{}>; rel=\"next\"", url(1), url(page + 1)));
        }
        Ok(response
            .body(json!({ "total_count": rows.len(), "jobs": jobs.collect::<Vec<_>>() }).to_string().into())
            .unwrap())
    }
}

/// Returns the ids that were listed, whether the listing was reported as complete, and the ids that the
/// server has at the end.
fn list(
    github: bool,
    rows: u64,
    (page_size, most_rendered): (usize, usize),
    turns: Vec<Turn>,
) -> (BTreeSet<u64>, bool, BTreeSet<u64>) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let kind = if github { "github" } else { "gitea" };
        let text = format!(
            "[forges.a]\nkind = \"{kind}\"\nurl = \"https://forge.example\"\nrepos = \
             [\"*\"]\n[pools.a]\nlabels = [\"a\"]"
        );
        let forge = Config::parse("muster.toml", &text).unwrap().forges["a"].clone();
        let server = Arc::new(Server {
            links: github,
            page_size,
            most_rendered,
            rows: Mutex::new((0..rows).collect()),
            turns: Mutex::new(turns.into()),
        });
        let secrets = Secrets::new([(
            "a".into(),
            ForgeSecrets { token: Some("token".into()), ..ForgeSecrets::default() },
        )]);
        let clock = Clock::starting_at(Time(0));
        let api = Api::new(
            forge,
            server.clone(),
            Arc::new(SecretCache::new(Arc::new(secrets), clock)),
            None,
            clock,
            seconds(10),
        );
        let listing = api.jobs_of_run(&Repo::new("acme/widgets").unwrap(), 1, None).await;
        let remaining = server.rows.lock().unwrap().iter().copied().collect();
        (listing.items.iter().map(|job| job.id).collect(), listing.gap.is_none(), remaining)
    })
}

fn turn() -> impl Strategy<Value = Turn> {
    prop_oneof![
        4 => Just(Turn::Plain),
        2 => (1..40_usize).prop_map(Turn::Shrink),
        1 => prop::sample::select(&[204, 304, 403, 404, 429, 500, 502][..]).prop_map(Turn::Status),
        1 => prop::sample::select(&["", "{}", "{\"message\":\"ok\"}", "<html>", "{\"total_count\":5,\"jobs\":[{"][..]).prop_map(Turn::Body),
        1 => Just(Turn::Hang),
    ]
}

#[test]
fn pages_that_github_gives_up_on_are_asked_for_again_smaller() {
    let (listed, complete, _) = list(true, 88, (100, 30), Vec::new());
    assert!(complete && listed.len() == 88);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_steady_list_is_complete_at_any_length_and_page_size(github: bool, rows in 0..300_u64, page_size in 1..=100_usize) {
        prop_assert_eq!(list(github, rows, (page_size, 100), Vec::new()), ((0..rows).collect(), true, (0..rows).collect()));
    }

    #[test]
    fn a_listing_that_is_called_complete_lacks_no_row(github: bool, rows in 0..300_u64, page_size in 10..=100_usize, turns in prop::collection::vec(turn(), 0..20)) {
        let (listed, complete, remaining) = list(github, rows, (page_size, 100), turns);
        prop_assert!(!complete || listed == remaining, "listed {listed:?} of {remaining:?}");
    }
}
