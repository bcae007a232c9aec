//! This release can read what any release stored. A fixture never changes: a new format gets a new fixture.

use muster_aws::Dynamo;
use muster_core::model::allowance::{Account, Allowance, Points};
use muster_core::model::breaker::{Breaker, Step};
use muster_core::model::exposure::{Exposure, ScopeCheck, ScopeChecks};
use muster_core::model::health::{PlanFailure, PlannerHealth};
use muster_core::model::holdback::Holdback;
use muster_core::model::job::{Job, JobObservation, JobState, NeedsRefresh, Source};
use muster_core::model::ledger::{ActionKind, Attempts, Ledger, SpotHealth};
use muster_core::model::notes::{PauseState, Push, ScanClaim, ScanReport};
use muster_core::model::records::{FORMAT, Item, Record, Stored};
use muster_core::model::repo::{Repo, RepoInfo, Scope, ScopeId};
use muster_core::model::runner::{Assignment, Cause, End, Limits, Presence, Progress, Purpose, Runner};
use muster_core::model::size::Size;
use muster_core::model::spend::Spend;
use muster_core::text::stable_hash;
use muster_core::time::{Time, minutes};
use muster_engine::ports::store::Store;
use muster_sandbox::aws::{Aws, host};
use serde_json::{Value, json};

use crate::aws_stand_ins::call_raw;
use muster_core::model::image::{Build, BuildFailure, BuildFault, Images, PoolImages, Recipe};

pub const NOW: Time = Time(1_800_000_000_000);

fn repo() -> Repo {
    Repo::new("acme/widgets").unwrap()
}

pub fn job(id: u64, state: JobState, found_by: Source, at: Time) -> Job {
    let observation = JobObservation {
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
    Job::new(observation, &RepoInfo { id: Some(70), name: repo(), public: false }, found_by, at)
}

pub fn item(version: u64, written_at: Time, value: impl Into<Record>) -> Item {
    Stored { version, written_at, value: value.into() }
}

/// Returns the records in the fixture of format 1: each kind empty and full, with each variant of every enum.
fn records_of_format_1() -> Vec<Record> {
    let end = End::new(NOW, Cause::Quota, "no vCPUs");
    let size = Size { cpu: 2048, memory_mib: 4096, disk_gib: 20 };
    let runner = |name: &str, scope, purpose, progress: Progress| Runner {
        name: name.into(),
        serial: 7,
        image: None,
        pool: "linux".into(),
        scope,
        repo_id: None,
        labels: vec!["fargate".into()],
        size,
        spot: true,
        purpose,
        limits: Limits::new(minutes(2), minutes(5), minutes(360)),
        reserved_at: NOW,
        skipped_seconds: 0,
        progress: progress.into(),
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
    let org = Scope::Org("acme".into());
    let breaker = |step| Breaker::new(step, ScopeId::of_name(&org), &reserved, &end);
    let mut points = Points::default();
    points.spend(5, NOW);
    let ledger = Ledger {
        serial: 7,
        reservations: vec![reserved.clone()],
        breakers: vec![
            Breaker { scope_name: org.to_string(), ..breaker(Step::Register) },
            breaker(Step::Launch { pool: "a".into(), size }),
            breaker(Step::Start { pool: "a".into() }),
        ],
        counted_ends: [stable_hash("a")].into(),
        spot: [("a".into(), SpotHealth { avoid_until: NOW, interruptions: vec![NOW] })].into(),
        spend: Spend { day: NOW, settled: 0.1 + 0.2, accrued: 1e-9, at: NOW, hourly: 12.0 },
        points: points.clone(),
        wake_at: Some(NOW),
        ..Ledger::default()
    };
    let account = Account { limit: 5000, remaining: 1, resets_at: NOW, ..Account::default() };
    let needs_refresh = Some(NeedsRefresh { since: NOW, hinted: JobState::Queued });
    let claim = Some(ScanClaim { holder: (1 << 63) - 1, until: NOW });
    let job = |state, found_by| Job {
        repo_id: None,
        created_at: None,
        ..job(100_000_000_001, state, found_by, NOW)
    };
    vec![
        job(JobState::Waiting, Source::Scan).into(),
        Job { needs_refresh, ..job(JobState::Running, Source::Webhook) }.into(),
        reserved.into(),
        runner("ended", Scope::Repo(repo()), Purpose::Job(100_000_000_001), progress).into(),
        Push { id: "1".into(), repo: repo(), public: true, git_ref: "refs/heads/main".into(), at: NOW }
            .into(),
        PauseState::default().into(),
        PauseState { paused: ["*".into()].into(), draining: ["a".into()].into() }.into(),
        Allowance::default().into(),
        Allowance { accounts: [("*".into(), account)].into(), scan_points: points }.into(),
        ScanReport::default().into(),
        ScanReport { claim, swept_at: Some(NOW), problems: vec!["404".into()], ..ScanReport::default() }
            .into(),
        Ledger::default().into(),
        ledger.into(),
    ]
}

/// Returns the records of format 1, with the kinds and fields that format 2 adds.
pub fn records() -> Vec<Record> {
    let mut records = records_of_format_1();
    let Some(Record::Ledger(ledger)) = records.last_mut() else { panic!("the ledger comes last") };
    // Format 2 rounds amounts as it writes them.
    ledger.spend.settled = 0.3;
    let mut ledger = ledger.clone();
    let progress = Progress {
        presence: Some(Presence::Online),
        assignment: Some(Assignment { job: 1, repo: repo(), at: NOW }),
        exited_at: Some(NOW),
        throttled: true,
        revoked: true,
        ..Progress::default()
    };
    let runner = Runner {
        repo_id: Some(70),
        skipped_seconds: 9,
        progress: progress.into(),
        ..ledger.reservations[0].clone()
    };
    let end = End::new(NOW, Cause::RepositoryChanged, "");
    let mut holdback = Holdback::default();
    holdback.extend(NOW, true);
    holdback.record_misses(2, 1, NOW);
    let breaker = Breaker::new(Step::Connect { pool: "a".into() }, ScopeId::of_repo(70), &runner, &end);
    ledger.breakers.push(Breaker { skips_turn: true, ..breaker });
    ledger.counted_misses.insert(runner.id());
    ledger.holdbacks.insert(runner.id(), holdback);
    ledger.turns.insert(runner.id(), 7);
    ledger.attempts.insert(ActionKind::CleanUp, [(runner.id(), Attempts { made: 2, next_at: NOW })].into());
    ledger.clock.record_pass(true, NOW);
    let of_microvms = records_of_microvms(&runner);
    let mut checks = ScopeChecks::default();
    for (pool, exposure) in [("a", Exposure::Public(repo())), ("b", Exposure::Unknown("403".into()))] {
        checks.record(ScopeCheck { pool: pool.into(), scope: Scope::Instance, exposure, at: NOW });
    }
    records.extend([
        job(1, JobState::Queued, Source::Webhook, NOW).into(),
        runner.into(),
        ledger.into(),
        checks.into(),
        ScanReport { found_jobs: 2, departures: vec!["acme/moved".into()], ..ScanReport::default() }.into(),
        PlannerHealth { failure: Some(PlanFailure { since: NOW, error: "too large".into() }) }.into(),
    ]);
    records.extend(of_microvms);
    records
}

fn records_of_microvms(runner: &Runner) -> [Record; 3] {
    let recipe = Recipe { machine: "x86_64, 4096 MiB, Docker".into(), files: "0a1b".into() };
    let build = |name: &str| Build { name: name.into(), recipe: recipe.clone(), started_at: NOW };
    let failed = |cause| PoolImages {
        ready: Some(build("ready")),
        building: Some(build("building")),
        failure: Some(BuildFailure {
            cause,
            detail: "why".into(),
            build: build("failed"),
            count: 2,
            retry_at: NOW,
        }),
    };
    let causes = [BuildFault::Failed, BuildFault::Quota, BuildFault::Denied, BuildFault::NotStarted];
    let pools = ["a", "b", "c", "d"].into_iter().map(String::from).zip(causes.map(failed)).collect();
    let mut ledger = Ledger { microvm_launch_clock: NOW, ..Ledger::default() };
    ledger.attempts.insert(ActionKind::Terminate, [(runner.id(), Attempts { made: 1, next_at: NOW })].into());
    [
        Runner { image: Some("ready".into()), ..runner.clone() }.into(),
        Images { pools, retired: [("old".into(), NOW)].into(), searched_at: NOW }.into(),
        ledger.into(),
    ]
}

async fn assert_opens_as(fixture: &str, records: Vec<Record>) {
    let aws = Aws::start(host::idle());
    aws.dynamodb().create_table(&muster_stack::create_table_request("old")).unwrap();
    let store = Dynamo::new(&muster::embedded::sdk(&aws), "old");
    let fixture = std::fs::read_to_string(muster_e2e::tools::root().join(fixture)).unwrap();
    assert_eq!(fixture.lines().count(), records.len());
    for (stored, record) in fixture.lines().zip(records) {
        put_raw(&aws, "old", stored).await;
        let item = item(1, NOW, record);
        assert_eq!(store.get("github", &item.key()).await.unwrap().as_ref(), Some(&item));
        if let Some(place) = item.place(NOW) {
            let listed = store.range("github", place..=place).await.unwrap();
            assert!(listed.contains(&item), "{stored} left the index");
        }
    }
}

/// Writes an item, given in DynamoDB's JSON, without going through any of Muster's code.
pub async fn put_raw(aws: &Aws, table: &str, item: &str) {
    let item: Value = serde_json::from_str(item).unwrap();
    call_raw(aws, "dynamodb", "DynamoDB_20120810.PutItem", &json!({ "TableName": table, "Item": item }))
        .await;
}

#[tokio::test]
async fn items_of_format_1_open_whole() {
    assert_opens_as("tests/fixtures/table-format-1.jsonl", records_of_format_1()).await;
}

#[tokio::test]
async fn items_of_format_2_open_whole() {
    assert_opens_as("tests/fixtures/table-format-2.jsonl", records()).await;
}

#[tokio::test]
#[ignore = "writes the fixture of a format that has not been released yet"]
async fn write_the_fixture_of_the_current_format() {
    let aws = Aws::start(host::idle());
    let mut lines = String::new();
    for (position, record) in records().into_iter().enumerate() {
        // Several records have the same key, so each gets a table of its own.
        let table = format!("table-{position}");
        aws.dynamodb().create_table(&muster_stack::create_table_request(&table)).unwrap();
        Dynamo::new(&muster::embedded::sdk(&aws), &table).put("github", item(1, NOW, record)).await.unwrap();
        let mut stored = aws.dynamodb().items(&table).unwrap().remove(0);
        // The writer's id is random, and would make every line differ from one run to the next.
        stored["writer"]["N"] = "1".into();
        lines += &format!("{stored}\n");
    }
    let path = format!("tests/fixtures/table-format-{FORMAT}.jsonl");
    std::fs::write(muster_e2e::tools::root().join(path), lines).unwrap();
}
