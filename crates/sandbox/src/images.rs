//! The rules for an account's MicroVM images, with no I/O and no clock. The loopback server and the simulation both
//! drive this model, and each keeps its own details `T` with an image. The driver ends each build and each deletion.

use std::collections::BTreeMap;

use jiff::Timestamp;

const DEFAULT_QUOTA: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    Creating,
    Created,
    /// The build failed for this reason.
    CreateFailed(String),
    Deleting,
}

#[derive(Clone, Debug)]
pub struct Image<T> {
    pub status: Status,
    pub created_at: Timestamp,
    pub details: T,
}

/// Why the service refuses a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NameTaken,
    Quota,
    /// There is no such image, or it has no version that can run.
    NotFound,
    Building,
    HasVms,
}

pub struct Images<T> {
    pub all: BTreeMap<String, Image<T>>,
    pub quota: usize,
}

impl<T> Default for Images<T> {
    fn default() -> Self {
        Self { all: BTreeMap::new(), quota: DEFAULT_QUOTA }
    }
}

impl<T> Images<T> {
    pub fn create(&mut self, name: &str, details: T, now: Timestamp) -> Result<(), Refusal> {
        if self.all.contains_key(name) {
            return Err(Refusal::NameTaken);
        }
        if self.all.len() >= self.quota {
            return Err(Refusal::Quota);
        }
        self.all.insert(name.into(), Image { status: Status::Creating, created_at: now, details });
        Ok(())
    }

    pub fn finish_build(&mut self, name: &str, outcome: Result<(), String>) {
        let image = self.all.get_mut(name).expect("an image cannot be deleted during its build");
        image.status = outcome.map_or_else(Status::CreateFailed, |()| Status::Created);
    }

    pub fn runnable(&self, name: &str) -> Result<&Image<T>, Refusal> {
        self.all.get(name).filter(|image| image.status == Status::Created).ok_or(Refusal::NotFound)
    }

    /// Marks the image as being deleted. It counts toward the quota until the driver removes it.
    pub fn begin_deletion(&mut self, name: &str, has_live_vms: bool) -> Result<(), Refusal> {
        let image = self.all.get_mut(name).ok_or(Refusal::NotFound)?;
        if image.status == Status::Creating {
            return Err(Refusal::Building);
        }
        if has_live_vms {
            return Err(Refusal::HasVms);
        }
        image.status = Status::Deleting;
        Ok(())
    }
}
