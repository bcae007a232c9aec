//! The DynamoDB store and the simulated one pass the same tests, so that the simulation matches a deployment.

use std::sync::Arc;

use muster_aws::Dynamo;
use muster_core::model::job::{Job, JobState, NeedsRefresh, Source};
use muster_core::model::ledger::Ledger;
use muster_core::model::notes::PauseState;
use muster_core::model::records::{Place, Stored, key};
use muster_core::time::{Time, minutes, seconds};
use muster_engine::ports::store::{Advance, Put, Store};
use muster_sandbox::aws::{Aws, host};
use muster_sandbox::faults::Fault;
use muster_sim::simulate;

use crate::stored_formats::{NOW, item, job, records};

const FORGE: &str = "github";
const TWO_FORGES: &str = r#"
    forges.github = { kind = "github", repos = ["acme/*"] }
    forges.other = { kind = "github", repos = ["other/*"] }
    pools.a = { forge = "github", labels = ["a"] }
    pools.b = { forge = "other", labels = ["b"] }
"#;
const STATES: [JobState; 4] = [JobState::Waiting, JobState::Queued, JobState::Running, JobState::Done];

struct Subject {
    store: Arc<dyn Store>,
    /// Loses the reply to the next call of this action.
    lose_reply: Box<dyn Fn(&str)>,
}

for_both!(
    on_dynamodb,
    in_the_simulation,
    every_kind_of_record_comes_back_as_it_was_written,
    a_write_needs_the_version_before_its_own,
    a_webhook_moves_a_job_exactly_when_the_job_accepts_it,
    the_index_gives_live_records_oldest_first_and_then_closed_ones_newest_first,
    a_range_of_several_pages_is_read_whole,
    a_lease_has_one_holder_and_tells_it_of_other_requests,
    a_lease_that_ran_out_is_taken_over,
    a_lease_from_before_the_clock_was_set_back_is_taken_over,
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
        let store = world.ports().store;
        let world = world.clone();
        clause(Subject {
            store,
            lose_reply: Box::new(move |action| world.inject(action, 1, muster_sim::Fault::LoseReply)),
        })
        .await;
    });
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
    let mut id = 0;
    let later = NOW + seconds(1);
    for state in STATES {
        for (next, was_queued) in STATES.into_iter().flat_map(|next| [(next, false), (next, true)]) {
            id += 1;
            let needs_refresh = Some(NeedsRefresh { since: NOW, hinted: next });
            let old = Job {
                needs_refresh,
                queued_at: was_queued.then_some(NOW),
                ..job(id, state, Source::Scan, NOW)
            };
            let stored = item(1, NOW, old.clone());
            let news = job(id, next, Source::Webhook, later);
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
    store.put("other", item(1, at(2), PauseState::default())).await.unwrap();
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

async fn a_lease_from_before_the_clock_was_set_back_is_taken_over(Subject { store, .. }: Subject) {
    let acquire = async |holder, now| store.acquire(FORGE, holder, now, now + seconds(10)).await.unwrap();
    acquire(1, NOW).await.unwrap();

    assert_eq!(acquire(2, NOW - seconds(2)).await, None, "clocks differ a little");
    assert!(acquire(2, NOW - minutes(10)).await.is_some());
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
