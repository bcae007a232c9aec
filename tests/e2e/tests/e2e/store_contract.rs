//! One contract for the DynamoDB store and the simulation's, so that what is simulated is what is deployed.

use std::sync::Arc;

use muster_core::allowance::{Account, Allowance, Points};
use muster_core::brake::{Brake, Step};
use muster_core::facts::{Item, Place, Record, Stored, key};
use muster_core::job::{Doubt, Job, JobState, Sighting, Source};
use muster_core::ledger::{Attempts, Ledger, SpotHealth, Strikes};
use muster_core::notes::{Push, ScanClaim, ScanReport, Switches};
use muster_core::repo::{Repo, RepoInfo, Scope};
use muster_core::runner::{Cause, End, Limits, Progress, Purpose, Runner};
use muster_core::size::Size;
use muster_core::spend::Spend;
use muster_core::time::{Time, minutes, seconds};
use muster_engine::aws::Dynamo;
use muster_engine::store::{Advance, Put, Store};
use muster_sandbox::aws::{Aws, host};
use muster_sandbox::faults::Fault;
use muster_sim::{Mishap, simulate};

const FORGE: &str = "github";
const TWO_FORGES: &str = r#"
    forges.github = { kind = "github", repos = ["acme/*"] }
    forges.other = { kind = "github", repos = ["other/*"] }
    pools.a = { forge = "github", labels = ["a"] }
    pools.b = { forge = "other", labels = ["b"] }
"#;
const NOW: Time = Time(1_800_000_000_000);
const STATES: [JobState; 4] = [JobState::Waiting, JobState::Queued, JobState::Running, JobState::Done];

struct Subject {
    store: Arc<dyn Store>,
    /// Loses the reply to the next call of this action.
    lose_reply: Box<dyn Fn(&str)>,
}

macro_rules! for_both_stores {
    ($($clause:ident),* $(,)?) => {
        mod dynamodb {
            $(#[tokio::test]
            async fn $clause() {
                super::$clause(super::on_dynamodb()).await;
            })*
        }

        mod simulated {
            $(#[test]
            fn $clause() {
                super::in_the_simulation(super::$clause);
            })*
        }
    };
}

for_both_stores!(
    every_kind_of_record_comes_back_as_it_was_written,
    a_write_needs_the_version_before_its_own,
    a_webhook_moves_a_job_exactly_when_the_job_accepts_it,
    the_index_gives_live_records_oldest_first_and_then_closed_ones_newest_first,
    a_range_of_several_pages_is_read_whole,
    a_lease_has_one_holder_and_tells_it_of_other_requests,
    a_lease_that_ran_out_is_taken_over,
    a_write_whose_reply_is_lost_happens_once,
);

fn on_dynamodb() -> Subject {
    let aws = Aws::start(host::idle());
    aws.dynamodb().create_table(&muster_stack::create_table_request("records")).unwrap();
    Subject {
        store: Arc::new(Dynamo::new(&crate::aws_stand_ins::sdk(&aws), "records")),
        lose_reply: Box::new(move |action| aws.faults().inject(action, 1, Fault::LoseReply)),
    }
}

fn in_the_simulation(clause: impl AsyncFnOnce(Subject)) {
    simulate(1, TWO_FORGES, async |world| {
        world.set(|conditions| (conditions.schedule, conditions.items_per_page) = (false, 5));
        let (store, world) = (world.parts().store, world.clone());
        clause(Subject {
            store,
            lose_reply: Box::new(move |action| world.inject(action, 1, Mishap::LoseReply)),
        })
        .await;
    });
}

fn repo() -> Repo {
    Repo::new("acme/widgets").unwrap()
}

fn job(id: u64, state: JobState, found_by: Source, at: Time) -> Job {
    let sighting = Sighting {
        id,
        run_id: 30_000_000_000,
        repo: repo(),
        name: "test (ü)".into(),
        labels: vec!["self-hosted".into(), String::new()],
        state,
        runner: (state == JobState::Running).then(|| "a-runner".into()),
        conclusion: (state == JobState::Done).then(|| "success".into()),
        started_at: None,
        created_at: Some(NOW),
    };
    Job::new(sighting, &RepoInfo { id: Some(70), name: repo(), public: false }, found_by, at)
}

fn item(version: u64, written_at: Time, value: impl Into<Record>) -> Item {
    Stored { version, written_at, value: value.into() }
}

/// Each kind empty and full, with each shape of every enum in it.
fn records() -> Vec<Record> {
    let end = End::new(NOW, Cause::Quota, "no vCPUs");
    let size = Size { cpu: 2048, memory_mib: 4096, disk_gib: 20 };
    let runner = |name: &str, scope, purpose, progress| Runner {
        name: name.into(),
        serial: 7,
        pool: "linux".into(),
        scope,
        labels: vec!["fargate".into()],
        size,
        spot: true,
        purpose,
        limits: Limits::new(minutes(2), minutes(5), minutes(360)),
        reserved_at: NOW,
        progress,
    };
    let reserved = runner("reserved", Scope::Instance, Purpose::Warm, Progress::default());
    let progress = Progress {
        registration: Some(1),
        task: Some("arn".into()),
        started_at: Some(NOW),
        end: Some(end.clone()),
        cleaned: true,
        ..Progress::default()
    };
    let steps =
        [Step::Register(Scope::Org("acme".into())), Step::Launch("a".into(), size), Step::Boot("a".into())];
    let mut points = Points::default();
    points.spend(5, NOW);
    let ledger = Ledger {
        serial: 7,
        reservations: vec![reserved.clone()],
        brakes: steps.map(|step| Brake::new(step, &reserved, &end)).into(),
        chores: [("clean a".into(), Attempts { made: 2, next_at: NOW })].into(),
        strikes: [(100_000_000_001, Strikes { count: 3, parked_until: NOW })].into(),
        spot: [("a".into(), SpotHealth { avoid_until: NOW, interruptions: vec![NOW] })].into(),
        spend: Spend { day: NOW, settled: 0.1 + 0.2, accrued: 1e-9, at: NOW, hourly: 12.0 },
        points: points.clone(),
        wake_at: Some(NOW),
        ..Ledger::default()
    };
    let account = Account { limit: 5000, remaining: 1, resets_at: NOW, ..Account::default() };
    let doubt = Some(Doubt { since: NOW, hinted: JobState::Queued });
    let claim = Some(ScanClaim { holder: (1 << 63) - 1, until: NOW });
    vec![
        job(100_000_000_001, JobState::Waiting, Source::Scan, NOW).into(),
        Job { doubt, ..job(100_000_000_001, JobState::Running, Source::Webhook, NOW) }.into(),
        reserved.into(),
        runner("ended", Scope::Repo(repo()), Purpose::Job(100_000_000_001), progress).into(),
        Push { id: "1".into(), repo: repo(), public: true, git_ref: "refs/heads/main".into(), at: NOW }
            .into(),
        Switches::default().into(),
        Switches { paused: ["*".into()].into(), draining: ["a".into()].into() }.into(),
        Allowance::default().into(),
        Allowance { accounts: [("*".into(), account)].into(), scan_points: points }.into(),
        ScanReport::default().into(),
        ScanReport { claim, swept_at: Some(NOW), problems: vec!["404".into()], ..ScanReport::default() }
            .into(),
        Ledger::default().into(),
        ledger.into(),
    ]
}

async fn every_kind_of_record_comes_back_as_it_was_written(Subject { store, .. }: Subject) {
    for record in records() {
        let key = record.key();
        let version = store.get(FORGE, &key).await.unwrap().map_or(1, |old| old.version + 1);
        let written = item(version, NOW, record);

        assert_eq!(store.put(FORGE, written.clone()).await.unwrap(), Put::Written(written.clone()));
        assert_eq!(store.get(FORGE, &key).await.unwrap(), Some(written));
        assert_eq!(store.get("other", &key).await.unwrap(), None);
    }
}

async fn a_write_needs_the_version_before_its_own(Subject { store, .. }: Subject) {
    let ledger = |version, serial| item(version, NOW, Ledger { serial, ..Ledger::default() });
    let put = async |item| store.put(FORGE, item).await.unwrap();

    assert_eq!(put(ledger(2, 1)).await, Put::Conflict(None));
    assert_eq!(put(ledger(1, 2)).await, Put::Written(ledger(1, 2)));
    for other in [ledger(1, 2), ledger(1, 3), ledger(3, 3)] {
        assert_eq!(put(other).await, Put::Conflict(Some(ledger(1, 2))));
    }
    assert_eq!(put(ledger(2, 4)).await, Put::Written(ledger(2, 4)));
}

async fn a_webhook_moves_a_job_exactly_when_the_job_accepts_it(Subject { store, .. }: Subject) {
    let (mut id, later) = (0, NOW + seconds(1));
    for state in STATES {
        for (next, was_queued) in STATES.into_iter().flat_map(|next| [(next, false), (next, true)]) {
            id += 1;
            let doubt = Some(Doubt { since: NOW, hinted: next });
            let old =
                Job { doubt, queued_at: was_queued.then_some(NOW), ..job(id, state, Source::Scan, NOW) };
            let (stored, news) = (item(1, NOW, old.clone()), job(id, next, Source::Webhook, later));
            store.put(FORGE, stored.clone()).await.unwrap();

            let expected = if old.accepts(next) {
                (Advance::Applied { was: Some(state) }, item(2, later, old.advanced(&news)))
            } else {
                (Advance::Refused(Box::new(stored.with(old))), stored)
            };
            assert_eq!(store.advance_job(FORGE, &news, later).await.unwrap(), expected.0);
            assert_eq!(store.get(FORGE, &key::job(id)).await.unwrap(), Some(expected.1));
        }

        id += 1;
        let first = job(id, state, Source::Webhook, NOW);
        assert_eq!(store.advance_job(FORGE, &first, NOW).await.unwrap(), Advance::Applied { was: None });
        assert_eq!(store.get(FORGE, &key::job(id)).await.unwrap(), Some(item(1, NOW, first)));
    }
}

async fn the_index_gives_live_records_oldest_first_and_then_closed_ones_newest_first(
    Subject { store, .. }: Subject,
) {
    let at = |second| NOW + seconds(second);
    for (id, state, second) in [
        (1, JobState::Queued, 1),
        (2, JobState::Queued, 2),
        (3, JobState::Queued, 3),
        (2, JobState::Done, 4),
        (4, JobState::Done, 5),
    ] {
        store.advance_job(FORGE, &job(id, state, Source::Webhook, at(second)), at(second)).await.unwrap();
    }
    store.put(FORGE, item(1, at(2), Ledger::default())).await.unwrap();
    store.put("other", item(1, at(2), Switches::default())).await.unwrap();
    store.acquire(FORGE, 1, at(2), at(12)).await.unwrap();
    let keys = async |places| -> Vec<_> {
        store.range(FORGE, places).await.unwrap().iter().map(|item| item.key()).collect()
    };

    assert_eq!(keys(Place::written_since(Time(0), Time(0))).await, ["job#1", "job#3", "job#4", "job#2"]);
    assert_eq!(keys(Place::written_since(at(3), at(5))).await, ["job#3", "job#4"]);
    assert_eq!(keys(Place::live_within(Time(0), Time(i64::MAX))).await, ["job#1", "job#3"]);
    assert_eq!(keys(Place::live_within(at(3), at(9))).await, ["job#3"]);
    assert_eq!(keys(Place::live_within(at(0), at(1))).await, ["job#1"]);
    assert_eq!(keys(Place::closed_within(Time(0), Time(i64::MAX))).await, ["job#4", "job#2"]);
    assert_eq!(keys(Place::closed_within(at(4), at(4))).await, ["job#2"]);
}

async fn a_range_of_several_pages_is_read_whole(Subject { store, .. }: Subject) {
    // DynamoDB ends a page at 1 MB.
    for id in 0..12 {
        let large = Job { name: "x".repeat(200_000), ..job(id, JobState::Queued, Source::Scan, NOW) };
        store.put(FORGE, item(1, NOW, large)).await.unwrap();
    }

    assert_eq!(store.range(FORGE, Place::live_within(NOW, NOW)).await.unwrap().len(), 12);
}

async fn a_lease_has_one_holder_and_tells_it_of_other_requests(Subject { store, .. }: Subject) {
    let acquire = async |forge, holder| store.acquire(forge, holder, NOW, NOW + seconds(10)).await.unwrap();

    let first = acquire(FORGE, 1).await.unwrap();
    assert_eq!(acquire(FORGE, 2).await, None);
    assert!(store.release(FORGE, first).await.unwrap());

    let second = acquire(FORGE, 2).await.unwrap();
    assert!(acquire("other", 3).await.is_some());
    assert!(!store.release(FORGE, second).await.unwrap());
}

async fn a_lease_that_ran_out_is_taken_over(Subject { store, .. }: Subject) {
    let acquire = async |holder, now| store.acquire(FORGE, holder, now, now + seconds(10)).await.unwrap();
    let stalled = acquire(1, NOW).await.unwrap();

    assert_eq!(acquire(2, NOW + seconds(9)).await, None);
    assert!(acquire(2, NOW + seconds(10)).await.is_some());
    assert!(store.release(FORGE, stalled).await.unwrap());
    assert_eq!(acquire(3, NOW + seconds(11)).await, None, "a late release leaves the new holder's lease");
}

async fn a_write_whose_reply_is_lost_happens_once(Subject { store, lose_reply }: Subject) {
    for version in [1, 2] {
        let ledger = item(version, NOW, Ledger::default());
        lose_reply("dynamodb:PutItem");
        assert_eq!(store.put(FORGE, ledger.clone()).await.unwrap(), Put::Written(ledger));
    }

    let queued = job(1, JobState::Queued, Source::Webhook, NOW);
    lose_reply("dynamodb:UpdateItem");
    let stored = Box::new(Stored { version: 1, written_at: NOW, value: queued.clone() });
    assert_eq!(store.advance_job(FORGE, &queued, NOW).await.unwrap(), Advance::Refused(stored));

    lose_reply("dynamodb:UpdateItem");
    let lease = store.acquire(FORGE, 1, NOW, NOW + seconds(10)).await.unwrap().unwrap();
    lose_reply("dynamodb:UpdateItem");
    assert!(!store.release(FORGE, lease).await.unwrap());
    assert!(store.acquire(FORGE, 2, NOW, NOW + seconds(10)).await.unwrap().is_some());
}

/// The fixture is what format 1 wrote for [`records`]. It never changes: a new format gets a new one beside it.
#[tokio::test]
async fn items_of_format_1_still_open_whole() {
    let aws = Aws::start(host::idle());
    aws.dynamodb().create_table(&muster_stack::create_table_request("old")).unwrap();
    let store = Dynamo::new(&muster::embedded::sdk(&aws), "old");
    let fixture =
        std::fs::read_to_string(muster_e2e::tools::root().join("tests/fixtures/table-format-1.jsonl"))
            .unwrap();
    assert_eq!(fixture.lines().count(), records().len());
    for (stored, record) in fixture.lines().zip(records()) {
        let put = reqwest::Client::new()
            .post(aws.url())
            .header("x-amz-target", "DynamoDB_20120810.PutItem")
            .header("content-type", "application/x-amz-json-1.0")
            .header("authorization", "AWS4-HMAC-SHA256 Credential=old/20270102/us-east-1/dynamodb/aws4_request, SignedHeaders=host, Signature=0")
            .body(format!(r#"{{"TableName": "old", "Item": {stored}}}"#));
        put.send().await.unwrap().error_for_status().unwrap();
        let item = item(1, NOW, record);
        assert_eq!(store.get(FORGE, &item.key()).await.unwrap().as_ref(), Some(&item));
        if let Some(place) = item.place(NOW) {
            assert!(
                store.range(FORGE, place..=place).await.unwrap().contains(&item),
                "{stored} left the index"
            );
        }
    }
}
