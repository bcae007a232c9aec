//! Pairs of pools that one job can ask for.

use super::{Config, Pool, is_generic_label};

/// Two pools that serve some repository of the same server, and share a particular label.
pub(super) struct Overlap<'a> {
    pub first: &'a Pool,
    pub second: &'a Pool,
    pub label: &'a str,
}

impl Config {
    pub(super) fn overlaps(&self) -> impl Iterator<Item = Overlap<'_>> {
        self.pools.values().flat_map(move |first| {
            let later = self.pools.values().filter(|second| second.name > first.name);
            later.filter_map(move |second| self.overlap(first, second))
        })
    }

    fn overlap<'a>(&self, first: &'a Pool, second: &'a Pool) -> Option<Overlap<'a>> {
        let label = first.labels.iter().find(|label| !is_generic_label(label) && second.offers(label))?;
        let same_server = self.forges[&first.forge].url == self.forges[&second.forge].url;
        (same_server && first.shares_a_repo_with(second)).then_some(Overlap { first, second, label })
    }
}
