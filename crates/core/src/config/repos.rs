//! A `repos` list: the patterns that include repositories, and the `!` patterns that exclude some of them.

use std::fmt;

use wildmatch::WildMatch;

use super::error::{Problem, require};
use crate::model::repo::Repo;

/// A pattern of the form `owner/name` in lower case, where `*` stands for any run of characters.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Pattern {
    text: String,
    matcher: WildMatch,
}

impl Pattern {
    fn new(text: String) -> Self {
        Self { matcher: WildMatch::new(&text), text }
    }

    /// Returns the pattern for every repository of the owners that `owner` matches.
    pub fn all_of(owner: &str) -> Self {
        Self::new(format!("{owner}/*"))
    }

    fn parse(written: &str) -> Result<Self, Problem> {
        let text = match written.trim().trim_end_matches('/') {
            "*" => "*/*".into(),
            text => text.to_ascii_lowercase(),
        };
        // The message leaves the text out, since an address to clone from may hold a token.
        require(!text.contains([':', '@']), "repos", "give names such as \"acme/widgets\", not addresses")?;
        require(
            Repo::new(&text.replace('*', "x")).is_ok() && !text.ends_with(".git"),
            "repos",
            format!(
                "{text:?} is not a repository or pattern; write it like \"acme/widgets\", \"acme/*\" or \
                 \"!acme/sandbox\""
            ),
        )?;
        Ok(Self::new(text))
    }

    pub fn owner(&self) -> &str {
        self.text.split_once('/').map_or("", |(owner, _)| owner)
    }

    fn name(&self) -> &str {
        self.text.split_once('/').map_or("", |(_, name)| name)
    }

    /// The repository, if the pattern names one in full.
    pub fn as_repo(&self) -> Option<Repo> {
        Repo::new(&self.text).ok()
    }

    /// Whether this pattern matches everything that `other` matches. Only a `*` can match a `*` in `other`.
    pub fn covers(&self, other: &Self) -> bool {
        self.matcher.matches(&other.text)
    }

    /// Returns a pattern that matches only names which both patterns match, or `None` if there is no such name.
    pub fn intersect(&self, other: &Self) -> Option<Self> {
        let owner = intersect(self.owner(), other.owner())?;
        let name = intersect(self.name(), other.name())?;
        Some(Self::new(format!("{owner}/{name}")))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Two patterns with wildcards have a match in common exactly if their starts agree and their ends agree.
fn intersect(one: &str, other: &str) -> Option<String> {
    if WildMatch::new(one).matches(other) {
        return Some(other.into());
    }
    if WildMatch::new(other).matches(one) {
        return Some(one.into());
    }
    let one: Vec<_> = one.split('*').collect();
    let other: Vec<_> = other.split('*').collect();
    let ([start, middle @ .., end], [other_start, other_middle @ .., other_end]) = (&one[..], &other[..])
    else {
        return None;
    };
    let start = [*start, *other_start]
        .into_iter()
        .find(|own| own.starts_with(start) && own.starts_with(other_start))?;
    let end = [*end, *other_end].into_iter().find(|own| own.ends_with(end) && own.ends_with(other_end))?;
    Some([&[start], middle, other_middle, &[end]].concat().join("*"))
}

/// An exclusion wins over an inclusion, wherever it stands in the list.
#[derive(Clone, Debug, Default)]
pub(super) struct RepoList {
    pub included: Vec<Pattern>,
    pub excluded: Vec<Pattern>,
}

impl RepoList {
    pub fn parse(written: &[String]) -> Result<Self, Problem> {
        let mut list = Self::default();
        for entry in written {
            match entry.strip_prefix('!') {
                Some(pattern) => list.excluded.push(Pattern::parse(pattern)?),
                None => list.included.push(Pattern::parse(entry)?),
            }
        }
        Ok(list)
    }

    pub fn contains(&self, repo: &Repo) -> bool {
        self.includes(repo) && self.exclusion_of(repo).is_none()
    }

    pub fn includes(&self, repo: &Repo) -> bool {
        self.included.iter().any(|pattern| pattern.matcher.matches(repo.as_str()))
    }

    pub fn exclusion_of(&self, repo: &Repo) -> Option<&Pattern> {
        self.excluded.iter().find(|pattern| pattern.matcher.matches(repo.as_str()))
    }

    /// The including patterns that no exclusion cancels whole.
    pub fn in_effect(&self) -> impl Iterator<Item = &Pattern> {
        self.included.iter().filter(|pattern| !self.excludes_all(pattern))
    }

    pub fn excludes_all(&self, pattern: &Pattern) -> bool {
        self.excluded.iter().any(|exclusion| exclusion.covers(pattern))
    }

    /// Returns patterns for what the two lists share. Every repository that both contain has a pattern with its
    /// owner.
    pub fn shared_with(&self, other: &Self) -> Vec<Pattern> {
        self.included
            .iter()
            .flat_map(|own| other.included.iter().filter_map(|theirs| own.intersect(theirs)))
            .filter(|pattern| !self.excludes_all(pattern) && !other.excludes_all(pattern))
            .collect()
    }

    /// Whether the list contains any repository that `pattern` matches.
    pub fn contains_any(&self, pattern: &Pattern) -> bool {
        self.included.iter().filter_map(|own| own.intersect(pattern)).any(|both| !self.excludes_all(&both))
    }

    /// Whether an including pattern matches anything that `pattern` matches, whatever the exclusions say.
    pub fn includes_any(&self, pattern: &Pattern) -> bool {
        self.included.iter().any(|own| own.intersect(pattern).is_some())
    }

    /// Whether one including pattern matches everything that `pattern` matches, whatever the exclusions say.
    pub fn includes_all(&self, pattern: &Pattern) -> bool {
        self.included.iter().any(|own| own.covers(pattern))
    }
}

/// Formats the list as it would be written in the config, with the exclusions last.
impl fmt::Display for RepoList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let included = self.included.iter().map(Pattern::to_string);
        let excluded = self.excluded.iter().map(|pattern| format!("!{pattern}"));
        f.write_str(&included.chain(excluded).collect::<Vec<_>>().join(", "))
    }
}
