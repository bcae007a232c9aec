//! Decides which of the actions that are wanted get done in this pass.
//!
//! An action is wanted for as long as the records show its cause, so one that fails is simply wanted again. The
//! ledger spaces the tries out, and no scope can use up the room that it has for them.

use std::time::Duration;

use foldhash::HashMap;

use super::actions::Action;
use super::fleet::Member;
use super::pacing::{api_closed_until, spend_points};
use super::{Input, Plan};
use crate::model::ledger::{ActionKind, Attempts};
use crate::model::repo::ScopeId;
use crate::time::{Time, doubled, seconds};

/// The actions that did not fit in a pass are offered again after this long.
const NEXT_BATCH_AFTER: Duration = seconds(1);
const MAX_PER_PASS: usize = 40;
/// A scope has at most this many actions of one kind under way or failing.
const MAX_PER_SCOPE: usize = 40;
/// At most this many actions are under way or failing. Each takes about 50 bytes of the ledger.
const MAX_UNDER_WAY: usize = 1000;

/// When and how often an action is tried.
#[derive(Clone, Copy)]
pub(super) enum Timing {
    /// The action is tried at `due`, and again after a wait that doubles from `first` to `longest`.
    From { due: Time, first: Duration, longest: Duration },
    /// The action is tried in any pass that comes after `due` and at least `every` after the last try. No function
    /// stays awake for it.
    Periodic { due: Time, every: Duration },
}

pub(super) struct Wanted<'a> {
    pub kind: ActionKind,
    /// A hash that tells the action from the others of its kind.
    pub subject: u64,
    pub scope: ScopeId,
    pub timing: Timing,
    /// The account that pays for the action's calls to the forge, and the points that they cost.
    pub cost: Option<(&'a str, u32)>,
}

pub(super) struct Agenda<'a, 'p> {
    pub input: Input<'a>,
    pub plan: &'p mut Plan,
    /// How many actions are under way. The count includes the previous pass's, until this pass has shown which of
    /// them are over.
    under_way: usize,
    per_scope: HashMap<(ActionKind, ScopeId), usize>,
}

impl<'a, 'p> Agenda<'a, 'p> {
    pub fn new(input: Input<'a>, plan: &'p mut Plan) -> Self {
        let under_way = std::mem::take(&mut plan.ledger.attempts).values().map(|of_kind| of_kind.len()).sum();
        Self { input, plan, under_way, per_scope: HashMap::default() }
    }

    /// Plans the action if it is due and was not tried too recently. `action` is told the number of the try.
    pub fn offer(&mut self, wanted: Wanted<'_>, action: impl FnOnce(u32) -> Action) {
        let now = self.input.now;
        let (due, first, longest, wakes) = match wanted.timing {
            Timing::From { due, first, longest } => (due, first, longest, true),
            Timing::Periodic { due, every } => (due, every, every, false),
        };
        let known = self.input.ledger.attempts.get(&wanted.kind).and_then(|all| all.get(&wanted.subject));
        let mut attempts = known.copied().filter(|_| due <= now).unwrap_or_default();
        // The clock may have been set back.
        attempts.next_at = attempts.next_at.min(now + longest);
        let api_closed_until = || {
            let (owner, points) = wanted.cost?;
            api_closed_until(self.input, owner, points, &self.plan.ledger)
        };
        let later = Some(due.max(attempts.next_at)).filter(|at| *at > now).or_else(api_closed_until);
        if let Some(later) = later {
            if wakes {
                self.plan.plan_again_at(later);
            }
        } else if self.has_room_for(&wanted, attempts) {
            self.under_way += usize::from(attempts.made == 0);
            attempts = Attempts {
                made: attempts.made.saturating_add(1),
                next_at: now + doubled(first, attempts.made, longest),
            };
            spend_points(self.input, wanted.cost.map_or(0, |(_, points)| points), &mut self.plan.ledger);
            self.plan.actions.push(action(attempts.made));
        } else if !self.plan.actions.is_empty() {
            self.plan.plan_again_at(now + NEXT_BATCH_AFTER);
        }
        if attempts.made > 0 {
            *self.per_scope.entry((wanted.kind, wanted.scope)).or_default() += 1;
            self.plan.ledger.attempts.entry(wanted.kind).or_default().insert(wanted.subject, attempts);
        }
    }

    fn has_room_for(&self, wanted: &Wanted<'_>, attempts: Attempts) -> bool {
        let in_scope = self.per_scope.get(&(wanted.kind, wanted.scope)).copied().unwrap_or(0);
        let has_entry = attempts.made > 0 || (in_scope < MAX_PER_SCOPE && self.under_way < MAX_UNDER_WAY);
        has_entry && self.plan.actions.len() < MAX_PER_PASS
    }
}

impl<'a> Member<'a> {
    /// Describes an action on this runner, whose calls to the forge cost `points`.
    pub fn wants(&self, kind: ActionKind, timing: Timing, points: u32) -> Wanted<'a> {
        let cost = (points > 0).then(|| (self.runner.scope.owner(), points));
        Wanted { kind, subject: self.id, scope: self.scope, timing, cost }
    }
}
