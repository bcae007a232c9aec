//! Tells a lost webhook from a late one.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, stream};
use muster_core::model::job::Job;
use muster_core::model::records::key;
use muster_core::time::{Time, minutes};
use serde::{Deserialize, Serialize};

use super::Scan;

const WEBHOOK_MAY_TAKE: Duration = minutes(3);
/// The most jobs that are remembered as unannounced. Three such jobs raise the alarm, so this is ample.
const MAX_UNHEARD: usize = 200;
const READS_AT_ONCE: usize = 16;

/// The jobs that scans have found before any webhook, each with the time at which it was found.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Unheard(BTreeMap<u64, Time>);

impl Unheard {
    pub fn add(&mut self, job: u64, now: Time) {
        if self.0.len() < MAX_UNHEARD {
            self.0.entry(job).or_insert(now);
        }
    }

    fn take_overdue(&mut self, now: Time) -> Vec<u64> {
        self.0.extract_if(.., |_, found_at| *found_at + WEBHOOK_MAY_TAKE <= now).map(|(job, _)| job).collect()
    }

    pub fn times_mut(&mut self) -> impl Iterator<Item = &mut Time> {
        self.0.values_mut()
    }
}

/// Counts the jobs that a scan found some minutes ago and about which no webhook has come since.
pub(super) async fn count(scan: &Scan<'_>) -> u32 {
    let overdue = scan.memory().unheard.take_overdue(scan.now());
    let reads = Vec::from_iter(overdue.into_iter().map(|id| is_unannounced(scan, id)));
    let answers: Vec<_> = stream::iter(reads).buffer_unordered(READS_AT_ONCE).collect().await;
    answers.into_iter().map(u32::from).sum()
}

async fn is_unannounced(scan: &Scan<'_>, id: u64) -> bool {
    let record = scan.scanner.records.table.get::<Job>(&key::job(id)).await;
    record.is_ok_and(|record| record.is_some_and(|job| job.heard_at.is_none()))
}
