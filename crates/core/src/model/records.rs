//! Stored items, and the planner's picture of one forge that is built from them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, RangeInclusive};
use std::time::Duration;

use crate::model::allowance::Allowance;
use crate::model::exposure::ScopeChecks;
use crate::model::format1;
use crate::model::health::{PlannerHealth, Unreadable};
use crate::model::image::Images;
use crate::model::job::Job;
use crate::model::ledger::Ledger;
use crate::model::notes::{PauseState, Push, ScanReport};
use crate::model::runner::Runner;
use crate::time::{Time, minutes};
use crate::timing::CLOCKS_DIFFER_BY;

/// The planner sees a closed record for this long, so that it can count what became of it.
const CLOSED_KEPT_FOR: Duration = minutes(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stored<T> {
    /// How often the item has been written. Zero means that it has never been stored.
    pub version: u64,
    pub written_at: Time,
    pub value: T,
}

impl<T> Deref for Stored<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Stored<T> {
    /// Whether an answer that was requested at `asked_at` is newer than this record. A record that seems to come from
    /// the future was written before the clock was set back.
    pub fn predates(&self, asked_at: Time, now: Time) -> bool {
        self.written_at <= asked_at || self.written_at > now + CLOCKS_DIFFER_BY
    }

    pub fn with<U>(&self, value: U) -> Stored<U> {
        Stored { version: self.version, written_at: self.written_at, value }
    }
}

/// One kind of record.
pub trait Kind: Clone + PartialEq + Into<Record> + TryFrom<Record> + Send + Sync {}

macro_rules! records {
    ($($kind:ident = $stored_name:literal,)*) => {
        #[derive(Clone, Debug, PartialEq, serde::Serialize)]
        #[serde(untagged)]
        pub enum Record {
            $($kind($kind)),*
        }

        impl Record {
            /// Returns the name that is stored beside the record's fields, and that says which type to read them as.
            pub fn kind(&self) -> &'static str {
                match self {
                    $(Self::$kind(_) => $stored_name),*
                }
            }

            fn read<'de, D: serde::Deserializer<'de>>(kind: &str, fields: D) -> Result<Self, D::Error> {
                match kind {
                    $($stored_name => serde::Deserialize::deserialize(fields).map(Self::$kind),)*
                    _ => Err(serde::de::Error::custom(format!("unknown kind of record {kind:?}"))),
                }
            }
        }

        $(
            impl Kind for $kind {}

            impl From<$kind> for Record {
                fn from(value: $kind) -> Self {
                    Self::$kind(value)
                }
            }

            impl TryFrom<Record> for $kind {
                type Error = ();

                fn try_from(record: Record) -> Result<Self, ()> {
                    if let Record::$kind(value) = record { Ok(value) } else { Err(()) }
                }
            }
        )*
    };
}

// The names on the right are stored in each item, so they must stay the same when a type is renamed.
records! {
    Job = "Job",
    Runner = "Runner",
    Push = "Push",
    PauseState = "Switches",
    Allowance = "Allowance",
    ScanReport = "ScanReport",
    Ledger = "Ledger",
    ScopeChecks = "ScopeChecks",
    PlannerHealth = "PlannerHealth",
    Images = "Images",
    Unreadable = "Unreadable",
}

/// The format in which records are written. `docs/formats.md` describes it.
pub const FORMAT: u32 = 2;

impl Record {
    /// Reads a record that was stored in this or an earlier format.
    pub fn read_format<'de, D: serde::Deserializer<'de>>(
        format: u32,
        kind: &str,
        fields: D,
    ) -> Result<Self, D::Error> {
        match (format, kind) {
            (1, "Ledger") => <format1::Ledger as serde::Deserialize>::deserialize(fields)
                .map(|old| Ledger::from(old).into()),
            (1..=FORMAT, _) => Self::read(kind, fields),
            _ => Err(serde::de::Error::custom(format!(
                "it is in format {format}, and this version of Muster reads formats up to {FORMAT}"
            ))),
        }
    }
}

pub type Item = Stored<Record>;

/// A position in the table's index, by time of last write. Live records run from the oldest to the newest and
/// closed ones back again, so the recent writes of both lie side by side and one query reads them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Live(Time),
    Closed(Reverse<Time>),
}

impl Place {
    /// Returns the range of the live records written since `live` and the closed ones written since `closed`. A query
    /// reads the live records first, so if it sees a write to one, it also sees every record that was closed before
    /// that write. A closed record that is written again during the query may be left for the next query.
    pub fn written_since(live: Time, closed: Time) -> RangeInclusive<Self> {
        Self::Live(live)..=Self::Closed(Reverse(closed))
    }

    pub fn live_within(first: Time, last: Time) -> RangeInclusive<Self> {
        Self::Live(first)..=Self::Live(last)
    }

    pub fn closed_within(first: Time, last: Time) -> RangeInclusive<Self> {
        Self::Closed(Reverse(last))..=Self::Closed(Reverse(first))
    }
}

/// Formats the index's sort key, whose text sorts in the same order as the places do.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LAST: i64 = 9_999_999_999_999;
        match self {
            Self::Live(at) => write!(f, "live#{:013}", at.0.clamp(0, LAST)),
            Self::Closed(Reverse(at)) => write!(f, "past#{:013}", LAST - at.0.clamp(0, LAST)),
        }
    }
}

/// Keys within a forge's partition.
pub mod key {
    pub const PAUSE_STATE: &str = "switches";
    pub const ALLOWANCE: &str = "allowance";
    pub const SCAN: &str = "scan";
    pub const LEDGER: &str = "ledger";
    pub const SCOPE_CHECKS: &str = "scope-checks";
    pub const PLANNER_HEALTH: &str = "planner-health";
    pub const IMAGES: &str = "images";

    pub fn job(id: u64) -> String {
        format!("job#{id}")
    }

    pub fn runner(name: &str) -> String {
        format!("runner#{name}")
    }
}

impl Record {
    pub fn key(&self) -> String {
        match self {
            Self::Job(job) => key::job(job.id),
            Self::Runner(runner) => key::runner(&runner.name),
            Self::Push(push) => format!("push#{}", push.id),
            Self::PauseState(_) => key::PAUSE_STATE.into(),
            Self::Allowance(_) => key::ALLOWANCE.into(),
            Self::ScanReport(_) => key::SCAN.into(),
            Self::Ledger(_) => key::LEDGER.into(),
            Self::ScopeChecks(_) => key::SCOPE_CHECKS.into(),
            Self::PlannerHealth(_) => key::PLANNER_HEALTH.into(),
            Self::Images(_) => key::IMAGES.into(),
            Self::Unreadable(item) => item.key.clone(),
        }
    }

    /// Returns the record's place in the index, or `None` for a record that is only ever read by its key.
    pub fn place(&self, written_at: Time) -> Option<Place> {
        let live = match self {
            Self::Job(job) => job.is_live(),
            Self::Runner(runner) => !runner.progress.cleaned,
            Self::Push(_) => false,
            Self::PauseState(_)
            | Self::Allowance(_)
            | Self::ScopeChecks(_)
            | Self::PlannerHealth(_)
            | Self::Images(_) => true,
            Self::Unreadable(item) => item.live,
            Self::ScanReport(_) | Self::Ledger(_) => return None,
        };
        Some(if live { Place::Live(written_at) } else { Place::Closed(Reverse(written_at)) })
    }
}

/// A forge's live records, and those closed too recently to forget.
#[derive(Clone, Debug, Default)]
pub struct Records {
    pub jobs: BTreeMap<u64, Stored<Job>>,
    pub runners: BTreeMap<String, Stored<Runner>>,
    pub pushes: BTreeMap<String, Push>,
    pub pause_state: Stored<PauseState>,
    pub allowance: Stored<Allowance>,
    pub scope_checks: Stored<ScopeChecks>,
    pub planner_health: Stored<PlannerHealth>,
    pub images: Stored<Images>,
    /// The live items that cannot be decoded, by key.
    pub unreadable: BTreeMap<String, Stored<Unreadable>>,
}

impl Records {
    /// Adds an item. Items may come twice or out of order, and the newest version is kept.
    pub fn absorb(&mut self, item: Item) {
        fn keep_newest<K: Ord, T>(map: &mut BTreeMap<K, Stored<T>>, key: K, new: Stored<T>) {
            if map.get(&key).is_none_or(|old| old.version < new.version) {
                map.insert(key, new);
            }
        }
        fn replace_if_newer<T>(old: &mut Stored<T>, new: Stored<T>) {
            if old.version < new.version {
                *old = new;
            }
        }
        self.unreadable.retain(|key, old| old.version >= item.version || *key != item.key());
        let stamp = item.with(());
        match item.value {
            Record::Job(job) => keep_newest(&mut self.jobs, job.id, stamp.with(job)),
            Record::Runner(runner) => keep_newest(&mut self.runners, runner.name.clone(), stamp.with(runner)),
            Record::Push(push) => drop(self.pushes.insert(push.id.clone(), push)),
            Record::PauseState(new) => replace_if_newer(&mut self.pause_state, stamp.with(new)),
            Record::Allowance(new) => replace_if_newer(&mut self.allowance, stamp.with(new)),
            Record::ScopeChecks(new) => replace_if_newer(&mut self.scope_checks, stamp.with(new)),
            Record::PlannerHealth(new) => replace_if_newer(&mut self.planner_health, stamp.with(new)),
            Record::Images(new) => replace_if_newer(&mut self.images, stamp.with(new)),
            Record::Unreadable(new) if new.live => {
                keep_newest(&mut self.unreadable, new.key.clone(), stamp.with(new))
            }
            _ => {}
        }
    }

    /// Drops the records that closed a while ago. A finished job stays as long as its runner does, since the job is
    /// what marks that runner as used.
    pub fn forget_closed(&mut self, now: Time) {
        let recent = now - CLOSED_KEPT_FOR;
        self.runners.retain(|_, runner| !runner.progress.cleaned || runner.written_at > recent);
        self.jobs.retain(|_, job| {
            job.is_live()
                || job.written_at > recent
                || job.runner.as_ref().is_some_and(|name| self.runners.contains_key(name))
        });
        self.pushes.retain(|_, push| push.at > recent);
    }
}
