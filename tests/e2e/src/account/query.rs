//! CloudFormation and EC2, which take forms and answer in XML.

use std::collections::BTreeMap;

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use muster_sandbox::aws::{ACCOUNT, REGION};

use super::{Contents, Route};

const VPC: &str = "vpc-0000000000000000a";

type Form = BTreeMap<String, String>;
/// The reply's content, or an error's code and message.
type Answer = Result<String, (&'static str, String)>;

pub fn answer(contents: &mut Contents, service: &str, body: &[u8]) -> Response {
    let mut form: Form = form_urlencoded::parse(body).into_owned().collect();
    let [action, version] = ["Action", "Version"].map(|name| form.remove(name).unwrap_or_default());
    let answer = match (contents.denial(&format!("{service}:{action}")), service, &*version, &*action) {
        (Some(denial), "ec2", ..) => Err(("UnauthorizedOperation", denial)),
        (Some(denial), ..) => Err(("AccessDenied", denial)),
        (_, "cloudformation", "2010-05-15", "DescribeStacks") => stacks(contents, &form),
        (_, "cloudformation", "2010-05-15", "DeleteStack") => delete_stack(contents, &form),
        (_, "ec2", "2016-11-15", "DescribeSubnets") => subnets(contents, form),
        (_, "ec2", "2016-11-15", "DescribeRouteTables") => route_tables(contents, &form),
        (_, "ec2", "2016-11-15", "DescribeSecurityGroups") => security_groups(contents, form),
        _ => Err(("InvalidAction", format!("{action} is not valid in version {version}"))),
    };
    let (status, xml) = match answer {
        Ok(content) => (StatusCode::OK, tag(&format!("{action}Response"), content)),
        Err((code, message)) => {
            let error = tag("Error", text("Code", code) + &text("Message", message));
            let xml = match service {
                "ec2" => tag("Response", tag("Errors", error) + &text("RequestID", "account-request")),
                _ => tag("ErrorResponse", error),
            };
            (StatusCode::BAD_REQUEST, xml)
        }
    };
    (status, [("content-type", "text/xml")], format!("<?xml version=\"1.0\"?>\n{xml}")).into_response()
}

/// Returns the stack's name from `StackName`, which may hold a name or an id.
fn stack_name(form: &Form) -> &str {
    let given = form.get("StackName").map_or("", String::as_str);
    given.split('/').nth(1).unwrap_or(given)
}

fn delete_stack(contents: &mut Contents, form: &Form) -> Answer {
    let name = stack_name(form);
    let forced = form.get("DeletionMode").is_some_and(|mode| mode == "FORCE_DELETE_STACK");
    if forced && contents.stack_states.get(name) != Some(&"DELETE_FAILED") {
        return Err(("ValidationError", "only a stack in DELETE_FAILED can be deleted by force".into()));
    }
    if contents.undeletable.is_some() && !forced {
        contents.stack_states.insert(name.into(), "DELETE_FAILED");
    } else {
        contents.stacks.remove(name);
        contents.stack_states.remove(name);
    }
    Ok(String::new())
}

fn stacks(contents: &Contents, form: &Form) -> Answer {
    let name = stack_name(form);
    let missing = || ("ValidationError", format!("Stack with id {name} does not exist"));
    let outputs = contents.stacks.get(name).ok_or_else(missing)?.iter();
    let outputs =
        outputs.map(|(key, value)| tag("member", text("OutputKey", key) + &text("OutputValue", value)));
    let reason =
        contents.undeletable.map(|id| format!("The following resource(s) failed to delete: [{id}]."));
    let stack = [
        text("StackName", name),
        text("StackId", format!("arn:aws:cloudformation:{REGION}:{ACCOUNT}:stack/{name}/1")),
        text("CreationTime", "2026-01-01T00:00:00Z"),
        text("StackStatus", contents.stack_states.get(name).unwrap_or(&"CREATE_COMPLETE")),
        text("StackStatusReason", reason.unwrap_or_default()),
        tag("Outputs", outputs.collect()),
    ];
    Ok(tag("DescribeStacksResult", tag("Stacks", tag("member", stack.concat()))))
}

fn subnets(contents: &Contents, form: Form) -> Answer {
    let found = by_id(&contents.subnets, form, "SubnetId", "InvalidSubnetID.NotFound")?;
    let subnets = found.into_iter().map(|(id, subnet)| {
        text("subnetId", id) + &text("vpcId", VPC) + &text("availableIpAddressCount", subnet.free_addresses)
    });
    Ok(set("subnetSet", subnets))
}

/// Answers DescribeRouteTables with one table on each page, which EC2 is free to do.
fn route_tables(contents: &Contents, form: &Form) -> Answer {
    let field = |name: &str| form.get(name).map(String::as_str);
    if (field("Filter.1.Name"), field("Filter.1.Value.1")) != (Some("vpc-id"), Some(VPC)) {
        return Ok(set("routeTableSet", []));
    }
    let own = contents.subnets.iter().filter(|(_, subnet)| subnet.route.is_some());
    let own = own.map(|(id, subnet)| table(text("main", false) + &text("subnetId", id), subnet.route));
    let tables: Vec<_> = own.chain([table(text("main", true), contents.main_route)]).collect();
    let page: usize = field("NextToken").map_or(0, |token| token.parse().unwrap());
    let next = (page + 1 < tables.len()).then(|| text("nextToken", page + 1));
    Ok(set("routeTableSet", [tables[page].clone()]) + &next.unwrap_or_default())
}

fn table(association: String, default: Option<Route>) -> String {
    let route = |destination, Route { target, blackhole }| {
        let field = if target.starts_with("nat-") { "natGatewayId" } else { "gatewayId" };
        let state = if blackhole { "blackhole" } else { "active" };
        text("destinationCidrBlock", destination) + &text(field, target) + &text("state", state)
    };
    let routes = [("10.0.0.0/16", Route::to("local")), ("0.0.0.0/0", default)];
    let routes = routes.into_iter().filter_map(|(destination, to)| Some(route(destination, to?)));
    text("vpcId", VPC) + &set("routeSet", routes) + &set("associationSet", [association])
}

fn security_groups(contents: &Contents, form: Form) -> Answer {
    let rule = |&(protocol, from, to): &(&str, u16, u16)| {
        let ports =
            if protocol == "-1" { String::new() } else { text("fromPort", from) + &text("toPort", to) };
        text("ipProtocol", protocol) + &ports + &set("ipRanges", [text("cidrIp", "0.0.0.0/0")])
    };
    let groups = by_id(&contents.security_groups, form, "GroupId", "InvalidGroup.NotFound")?.into_iter().map(
        |(id, rules)| {
            text("groupId", id) + "<ipPermissions/>" + &set("ipPermissionsEgress", rules.iter().map(rule))
        },
    );
    Ok(set("securityGroupInfo", groups))
}

/// Returns the resources that `LIST.1`, `LIST.2` and so on name. One unknown id fails the whole call.
fn by_id<'a, T>(
    all: &'a BTreeMap<String, T>,
    form: Form,
    list: &str,
    not_found: &'static str,
) -> Result<Vec<(String, &'a T)>, (&'static str, String)> {
    let find = |(key, id): (String, String)| {
        if !key.starts_with(&format!("{list}.")) || key.ends_with(".0") {
            return Err(("UnknownParameter", format!("The parameter {key} is not recognized")));
        }
        let found = all.get(&id).ok_or_else(|| (not_found, format!("The ID '{id}' does not exist")))?;
        Ok((id, found))
    };
    form.into_iter().map(find).collect()
}

fn set(name: &str, items: impl IntoIterator<Item = String>) -> String {
    tag(name, items.into_iter().map(|item| tag("item", item)).collect())
}

fn tag(name: &str, content: String) -> String {
    if content.is_empty() { format!("<{name}/>") } else { format!("<{name}>{content}</{name}>") }
}

fn text(name: &str, value: impl ToString) -> String {
    tag(name, value.to_string().replace('&', "&amp;").replace('<', "&lt;"))
}
