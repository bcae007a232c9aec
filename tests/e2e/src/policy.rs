//! Checks of the functions' AWS calls against the template's policies.

use std::collections::BTreeSet;

use muster_sandbox::aws::{Access, Call};
use serde_json::Value;
use wildmatch::WildMatch;

use crate::stack::{RECONCILER, Stack, WEBHOOK};

/// Lambda itself calls these services, under the function's role.
const MADE_BY_LAMBDA: [&str; 2] = ["logs:", "ec2:"];

/// An IAM policy. Only the syntax that the template uses is supported, and any other causes a panic.
pub struct Policy(Vec<Value>);

impl Policy {
    /// Reads a role's `Policies`, in which every reference must already be resolved.
    pub fn new(policies: &Value) -> Self {
        let statements = each(policies).flat_map(|policy| each(&policy["PolicyDocument"]["Statement"]));
        Self(statements.cloned().collect())
    }

    /// Reads a resource's policy document, in which every reference must already be resolved.
    pub fn of_resource(document: &Value) -> Self {
        Self(each(&document["Statement"]).cloned().collect())
    }

    /// Whether a statement refuses `access`, whatever else allows it.
    pub fn denies(&self, access: &Access) -> bool {
        self.0.iter().any(|rule| rule["Effect"] == "Deny" && covers(rule, access))
    }

    pub fn allows(&self, access: &Access) -> bool {
        self.0.iter().any(|rule| rule["Effect"] == "Allow" && covers(rule, access)) && !self.denies(access)
    }

    /// Returns each allowed pair of an action and a resource that none of `accesses` needed.
    pub fn unused(&self, accesses: &BTreeSet<Access>) -> Vec<String> {
        let mut unused = Vec::new();
        for statement in self.0.iter().filter(|statement| statement["Effect"] == "Allow") {
            for action in texts(&statement["Action"]) {
                let used_on = |resource: &&str| {
                    let pattern = WildMatch::new(resource);
                    accesses.iter().any(|access| access.action == action && pattern.matches(&access.resource))
                };
                if !MADE_BY_LAMBDA.iter().any(|service| action.starts_with(service)) {
                    let idle = texts(&statement["Resource"]).filter(|resource| !used_on(resource));
                    unused.extend(idle.map(|resource| format!("{action} on {resource}")));
                }
            }
        }
        unused
    }
}

impl Stack {
    /// Whether a role may use the bucket so, by its own policy and the bucket's. `role` is the logical id of one of
    /// the stack's roles, or the ARN of a role that has no policy.
    pub fn bucket_allows(&self, role: &str, access: &Access) -> bool {
        let (arn, own) = match role.starts_with("arn:") {
            true => (role, Policy(Vec::new())),
            false => (self.value(&format!("{role}.Arn")), self.policy(role)),
        };
        let mut access = access.clone();
        access.conditions.insert("aws:PrincipalArn", arn.into());
        Policy([own.0, self.bucket_policy().0].concat()).allows(&access)
    }

    pub fn bucket_policy(&self) -> Policy {
        Policy::of_resource(&self.properties("BucketPolicy")["PolicyDocument"])
    }
}

/// Panics unless each function's policy allows every call that was signed with its logical id.
pub fn assert_allowed(stack: &Stack, calls: &[Call]) {
    let by_functions = [WEBHOOK, RECONCILER].map(|function| (function, accesses(function, calls)));
    assert!(by_functions.iter().any(|(_, made)| !made.is_empty()), "neither function made a call");
    for (function, made) in by_functions {
        let policy = stack.policy_of(function);
        let refused: Vec<_> = made.iter().filter(|access| !policy.allows(access)).collect();
        assert!(refused.is_empty(), "the policy of {function} refuses {refused:#?}");
        for access in made.iter().filter(|access| access.action.starts_with("s3:")) {
            assert!(
                stack.bucket_allows(&function.replace("Function", "Role"), access),
                "{function}: {access:?}"
            );
        }
    }
}

/// Returns the accesses that `caller` needed permission for.
pub fn accesses(caller: &str, calls: &[Call]) -> BTreeSet<Access> {
    calls.iter().filter(|call| call.caller == caller).flat_map(Call::accesses).cloned().collect()
}

fn covers(statement: &Value, access: &Access) -> bool {
    let like =
        |patterns: &Value, text: &str| texts(patterns).any(|pattern| WildMatch::new(pattern).matches(text));
    let holds = |operator: &str, key: &str, wanted: &Value| match (operator, access.conditions.get(key)) {
        ("StringEquals" | "Bool", given) => {
            texts(wanted).any(|wanted| given.is_some_and(|given| given == wanted))
        }
        ("ArnEquals", given) => given.is_some_and(|given| like(wanted, given)),
        ("ArnNotEquals", given) => !given.is_some_and(|given| like(wanted, given)),
        ("Null", given) => (wanted == "true") == given.is_none(),
        _ => panic!("the condition operator {operator} is not modelled"),
    };
    let applies = |element: &str, text| match statement.get(format!("Not{element}")) {
        Some(exceptions) => !like(exceptions, text),
        None => like(&statement[element], text),
    };
    let principal = access.conditions.get("aws:PrincipalArn");
    statement["Principal"]["AWS"].as_str().is_none_or(|named| principal.is_some_and(|arn| arn == named))
        && applies("Action", &access.action)
        && applies("Resource", &access.resource)
        && fields(&statement["Condition"])
            .all(|(operator, keys)| fields(keys).all(|(key, wanted)| holds(operator, key, wanted)))
}

/// Returns the items of a list, or the value itself, because IAM takes one value wherever it takes a list.
fn each(value: &Value) -> impl Iterator<Item = &Value> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    items.iter().filter(|item| !item.is_null())
}

fn texts(value: &Value) -> impl Iterator<Item = &str> {
    each(value).map(|item| item.as_str().expect("references are resolved"))
}

fn fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}
