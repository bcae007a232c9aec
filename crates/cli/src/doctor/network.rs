//! Checks whether runners, and functions inside a VPC, have free addresses and a route out of the VPC.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use muster_aws::Resources;
use muster_core::config::Config;
use serde::Deserialize;

use super::check::{Check, Finding, unless_troubled};
use super::signed::Signed;
use crate::site::Site;
use crate::terminal::some_of;

/// A list in EC2's XML.
#[derive(Default, Deserialize)]
#[serde(default, bound = "T: Default + Deserialize<'de>")]
struct Set<T> {
    item: Vec<T>,
}

/// The reply to DescribeSubnets, DescribeRouteTables or DescribeSecurityGroups.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Described {
    subnet_set: Set<Subnet>,
    route_table_set: Set<RouteTable>,
    security_group_info: Set<SecurityGroup>,
    next_token: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Subnet {
    subnet_id: String,
    vpc_id: String,
    available_ip_address_count: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RouteTable {
    route_set: Set<Route>,
    association_set: Set<Association>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Route {
    destination_cidr_block: String,
    gateway_id: String,
    state: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Association {
    subnet_id: String,
    main: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SecurityGroup {
    ip_permissions_egress: Set<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    ip_protocol: String,
    from_port: i32,
    to_port: i32,
}

struct Vpc {
    subnets: Vec<Subnet>,
    tables: Vec<RouteTable>,
    groups: Vec<SecurityGroup>,
}

pub async fn examine(site: &Site, aws: &Signed<'_>, resources: &Result<Resources, String>) -> Vec<Check> {
    let findings = match resources {
        Err(why) => vec![Finding::unchecked(why)],
        Ok(resources) => match describe(aws, &site.config, resources).await {
            Ok(vpc) => judge(&site.config, resources, &vpc),
            Err(error) if error.to_string().contains(".NotFound") => {
                let fix = format!(
                    "name subnets and security groups that exist, and run `{}`",
                    site.command("deploy")
                );
                vec![Finding::fail(error, fix)]
            }
            Err(error) => vec![Finding::unchecked(error)],
        },
    };
    findings.into_iter().map(|finding| finding.of("stack", "network")).collect()
}

async fn describe(aws: &Signed<'_>, config: &Config, resources: &Resources) -> Result<Vpc> {
    let numbered = |list: &str, ids: &[String]| {
        let ids: BTreeSet<_> = ids.iter().cloned().collect();
        ids.into_iter().zip(1..).map(|(id, number)| (format!("{list}.{number}"), id)).collect::<Vec<_>>()
    };
    let subnets = numbered("SubnetId", &[&resources.subnets[..], &config.stack.function_subnets].concat());
    let subnets = aws.ec2::<Described>("DescribeSubnets", &subnets).await?.subnet_set.item;
    let groups = numbered("GroupId", &resources.security_groups);
    let groups = aws.ec2::<Described>("DescribeSecurityGroups", &groups).await?.security_group_info.item;

    let vpc = &subnets.first().context("EC2 described no subnet")?.vpc_id;
    let mut request =
        vec![("Filter.1.Name".into(), "vpc-id".into()), ("Filter.1.Value.1".into(), vpc.clone())];
    let mut tables = Vec::new();
    loop {
        let page: Described = aws.ec2("DescribeRouteTables", &request).await?;
        tables.extend(page.route_table_set.item);
        if page.next_token.is_empty() {
            return Ok(Vpc { subnets, tables, groups });
        }
        request.splice(2.., [("NextToken".into(), page.next_token)]);
    }
}

fn judge(config: &Config, resources: &Resources, vpc: &Vpc) -> Vec<Finding> {
    // Tasks on instances never get a public address.
    let in_vpc =
        || config.pools.values().filter(|pool| !pool.is_microvm() || config.routes_microvms_through_vpc());
    let public = in_vpc().all(|pool| config.gives_public_ip(pool));
    let of_runners = resources.subnets.iter().map(|id| vpc.judge_route("runners", id, public));
    let of_functions = config.stack.function_subnets.iter().map(|id| vpc.judge_route("functions", id, false));
    let mut findings: Vec<_> = of_runners.chain(of_functions).collect();

    let of_forges =
        config.forges.values().filter_map(|forge| url::Url::parse(&forge.url).ok()?.port_or_known_default());
    // Images and logs go over HTTPS, wherever the forge listens.
    for port in of_forges.chain([443]).collect::<BTreeSet<_>>() {
        let allows = |rule: &Rule| {
            rule.ip_protocol == "-1"
                || (rule.ip_protocol == "tcp" && (rule.from_port..=rule.to_port).contains(&port.into()))
        };
        if !vpc.groups.iter().flat_map(|group| &group.ip_permissions_egress.item).any(allows) {
            let groups = resources.security_groups.join(", ");
            findings.push(Finding::fail(
                format!("no rule of {groups} lets TCP port {port} out"),
                "add an outbound rule for it",
            ));
        }
    }
    let for_runners = vpc.subnets.iter().filter(|subnet| resources.subnets.contains(&subnet.subnet_id));
    let free: u32 = for_runners.map(|subnet| subnet.available_ip_address_count).sum();
    // MicroVMs share the addresses of their connector.
    let needed = config
        .pools
        .values()
        .filter(|pool| !pool.is_microvm())
        .fold(0_u32, |sum, pool| sum.saturating_add(pool.max_runners));
    if free < needed {
        let detail = format!("the subnets have {free} free addresses, and the caps need {needed}");
        findings.push(Finding::warn(detail, "add a subnet to stack.subnets, or lower max_runners"));
    }
    unless_troubled(
        findings,
        format!("there is a way out of {}, and {free} free addresses", some_of(&resources.subnets)),
    )
}

impl Vpc {
    fn judge_route(&self, who: &str, subnet: &str, public_address: bool) -> Finding {
        let table_with = |wanted: &dyn Fn(&Association) -> bool| {
            self.tables.iter().find(|table| table.association_set.item.iter().any(wanted))
        };
        let table = table_with(&|link| link.subnet_id == subnet).or_else(|| table_with(&|link| link.main));
        let routes = table.map_or(&[][..], |table| &table.route_set.item);
        let add_route = "route 0.0.0.0/0 from it to a NAT gateway";
        let place = format!("{subnet}, where {who} start,");
        match routes.iter().find(|route| route.destination_cidr_block == "0.0.0.0/0") {
            Some(route) if route.state != "active" => {
                Finding::fail(format!("{place} has a default route to something that is gone"), add_route)
            }
            Some(route) if route.gateway_id.starts_with("igw-") && !public_address => Finding::fail(
                format!("{place} leads to an internet gateway, but they have no public address"),
                format!("{add_route}; runners on Fargate may instead have stack.public_ip = true"),
            ),
            Some(_) => Finding::pass(""),
            None if routes.iter().any(|route| route.gateway_id.starts_with("vpce-")) => Finding::warn(
                format!("{place} has VPC endpoints but no default route"),
                format!("{add_route}, unless endpoints cover all that docs/deploy.md lists"),
            ),
            None => Finding::fail(format!("{place} has no default route"), add_route),
        }
    }
}
