//! A forge counts the API calls that it receives.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    /// The call reads the App or its installations.
    App,
    AccessToken,
    RateLimit,
    ListRepos,
    GetRepo,
    ListRuns,
    GetRun,
    ListJobs,
    GetJob,
    RegistrationToken,
    Register,
    ListRunners,
    GetRunner,
    DeleteRunner,
    GetRunnerGroup,
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    /// The calls that count toward GitHub's primary limit, even if it is off, and all calls to Gitea.
    pub paid: u64,
    /// A call is free if it gets a 304, asks for `/rate_limit`, or is made as the App.
    pub free: u64,
    pub refused_primary: u64,
    pub refused_secondary: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Usage(pub BTreeMap<Call, Count>);

impl Count {
    pub fn answered(self) -> u64 {
        self.paid + self.free
    }

    pub fn refused(self) -> u64 {
        self.refused_primary + self.refused_secondary
    }

    fn plus(self, other: Self) -> Self {
        Self {
            paid: self.paid + other.paid,
            free: self.free + other.free,
            refused_primary: self.refused_primary + other.refused_primary,
            refused_secondary: self.refused_secondary + other.refused_secondary,
        }
    }
}

impl Usage {
    pub fn of(&self, call: Call) -> Count {
        self.0.get(&call).copied().unwrap_or_default()
    }

    pub fn total(&self) -> Count {
        self.0.values().copied().fold(Count::default(), Count::plus)
    }

    pub(super) fn count(&mut self, call: Call) -> &mut Count {
        self.0.entry(call).or_default()
    }
}
