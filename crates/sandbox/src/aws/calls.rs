//! This module records what a call asked for, in IAM's terms.

use std::collections::BTreeMap;

use bytes::Bytes;
use jiff::Timestamp;

#[derive(Clone, Debug)]
pub struct Call {
    pub at: Timestamp,
    /// The access key id that signed the call.
    pub caller: String,
    pub request_id: String,
    pub access: Access,
    /// The other accesses that AWS checks, such as `iam:PassRole` for `ecs:RunTask`.
    pub implied: Vec<Access>,
    pub body: Bytes,
}

impl Call {
    /// Returns everything that the caller's policy must allow.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        std::iter::once(&self.access).chain(&self.implied)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Access {
    pub action: String,
    /// The resource is an ARN, or `*` for an action that names no resource.
    pub resource: String,
    /// The condition keys that AWS would set.
    pub conditions: BTreeMap<&'static str, String>,
}

impl Access {
    pub(super) fn new(action: impl Into<String>, resource: impl Into<String>) -> Self {
        Self { action: action.into(), resource: resource.into(), conditions: BTreeMap::new() }
    }

    pub(super) fn with(mut self, key: &'static str, value: impl Into<String>) -> Self {
        self.conditions.insert(key, value.into());
        self
    }
}
