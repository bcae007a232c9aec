//! What a check found, and how the findings are shown.

use std::fmt::{self, Display};
use std::process::ExitCode;

use console::style;
use serde::Serialize;

use crate::terminal::{count, paragraph, plain};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Pass,
    Warn,
    Fail,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub outcome: Outcome,
    /// This is false if the check could not be made, which is a warning and never a pass.
    checked: bool,
    detail: String,
    fix: Option<String>,
}

#[derive(Serialize)]
pub struct Check {
    /// What was checked: `stack`, `forge NAME` or `pool NAME`.
    subject: String,
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
pub struct Report {
    ok: bool,
    checks: Vec<Check>,
}

impl Finding {
    pub fn pass(detail: impl Display) -> Self {
        Self { outcome: Outcome::Pass, checked: true, detail: detail.to_string(), fix: None }
    }

    pub fn warn(detail: impl Display, fix: impl Display) -> Self {
        Self { outcome: Outcome::Warn, fix: Some(fix.to_string()), ..Self::pass(detail) }
    }

    pub fn fail(detail: impl Display, fix: impl Display) -> Self {
        Self { outcome: Outcome::Fail, ..Self::warn(detail, fix) }
    }

    pub fn unchecked(why: impl Display) -> Self {
        Self { outcome: Outcome::Warn, checked: false, ..Self::pass(format!("not checked: {why:#}")) }
    }

    pub fn of(self, subject: &str, name: &'static str) -> Check {
        Check { subject: subject.into(), name, finding: self }
    }

    pub fn into_failure(self) -> Option<String> {
        (self.outcome == Outcome::Fail).then(|| format!("{}; {}", self.detail, self.fix.unwrap_or_default()))
    }
}

/// Returns the findings that did not pass or, if all passed, one pass that says `summary`.
pub fn unless_troubled(findings: impl IntoIterator<Item = Finding>, summary: impl Display) -> Vec<Finding> {
    let troubles: Vec<_> = findings.into_iter().filter(|finding| finding.outcome != Outcome::Pass).collect();
    if troubles.is_empty() { vec![Finding::pass(summary)] } else { troubles }
}

impl Report {
    pub(super) fn new(checks: Vec<Check>) -> Self {
        Self { ok: checks.iter().all(|check| check.finding.outcome != Outcome::Fail), checks }
    }

    pub fn exit_code(&self) -> ExitCode {
        if self.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for checks in self.checks.chunk_by(|one, other| one.subject == other.subject) {
            writeln!(f, "{}", style(plain(&checks[0].subject)).bold())?;
            for Check { name, finding, .. } in checks {
                let outcome = match finding.outcome {
                    Outcome::Pass => style("pass").green(),
                    Outcome::Warn => style("warn").yellow(),
                    Outcome::Fail => style("FAIL").red(),
                };
                writeln!(f, "{}", paragraph(&format!("  {outcome}  {name:<12}"), &finding.detail))?;
                if let Some(fix) = &finding.fix {
                    writeln!(f, "{}", paragraph(&format!("{:>20}", "fix: "), fix))?;
                }
            }
        }
        let with = |outcome| self.checks.iter().filter(|check| check.finding.outcome == outcome).count();
        let [passed, warned, failed] = [Outcome::Pass, Outcome::Warn, Outcome::Fail].map(with);
        write!(f, "{passed} passed, {}, {failed} failed.", count(warned, "warning"))
    }
}
