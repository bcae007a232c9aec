//! Where runners and functions are attached: a small VPC of the stack's own, or the user's.

use muster_core::backend::Backend;
use muster_core::config::Config;
use serde_json::{Value, json};

use crate::Error;
use crate::cfn::{Template, reference};

/// The subnets and security groups, each as an id or as a reference to one.
pub struct Network {
    pub subnets: Vec<Value>,
    pub security_groups: Vec<Value>,
}

pub fn comma_list(ids: &[Value]) -> Value {
    json!({"Fn::Join": [",", ids]})
}

pub fn add(stack: &mut Template, config: &Config) -> Result<Network, Error> {
    let given = |ids: &[String]| ids.iter().map(|id| json!(id)).collect();
    let (vpc, subnets) = match &config.stack.vpc {
        Some(vpc) => (json!(vpc), given(&config.stack.subnets)),
        None => match config.pools.values().find(|pool| pool.backend == Backend::Instances) {
            Some(pool) => return Err(Error::NoEgress(pool.name.clone())),
            None => (reference("Vpc"), add_vpc(stack)),
        },
    };
    let security_groups = match config.stack.security_groups.as_slice() {
        [] => vec![add_security_group(stack, vpc)],
        ids => given(ids),
    };
    stack.output("Subnets", "Where runners start", comma_list(&subnets));
    Ok(Network { subnets, security_groups })
}

/// Adds a VPC with two public subnets and no NAT, so that nothing is billed by the hour.
fn add_vpc(stack: &mut Template) -> Vec<Value> {
    let vpc = reference("Vpc");
    let name = json!([{"Key": "Name", "Value": reference("AWS::StackName")}]);
    let properties = json!({"CidrBlock": "10.213.0.0/16", "EnableDnsHostnames": true, "Tags": name});
    stack.add("Vpc", "AWS::EC2::VPC", properties);
    stack.add("InternetGateway", "AWS::EC2::InternetGateway", json!({"Tags": name}));
    let attachment = json!({"VpcId": vpc, "InternetGatewayId": reference("InternetGateway")});
    stack.add("GatewayAttachment", "AWS::EC2::VPCGatewayAttachment", attachment);
    stack.add("RouteTable", "AWS::EC2::RouteTable", json!({"VpcId": vpc, "Tags": name}));
    let route = json!({
        "RouteTableId": reference("RouteTable"),
        "DestinationCidrBlock": "0.0.0.0/0",
        "GatewayId": reference("InternetGateway"),
    });
    stack.add("InternetRoute", "AWS::EC2::Route", route)["DependsOn"] = json!(["GatewayAttachment"]);

    let add_subnet = |(zone, id): (usize, &str)| {
        let subnet = json!({
            "VpcId": vpc,
            "CidrBlock": format!("10.213.{}.0/20", zone * 16),
            "AvailabilityZone": {"Fn::Select": [zone, {"Fn::GetAZs": ""}]},
            "Tags": name,
        });
        stack.add(id, "AWS::EC2::Subnet", subnet);
        let routes = json!({"SubnetId": reference(id), "RouteTableId": reference("RouteTable")});
        stack.add(&format!("{id}Routes"), "AWS::EC2::SubnetRouteTableAssociation", routes);
        reference(id)
    };
    ["SubnetA", "SubnetB"].into_iter().enumerate().map(add_subnet).collect()
}

fn add_security_group(stack: &mut Template, vpc: Value) -> Value {
    let group = json!({
        "VpcId": vpc,
        "GroupDescription": "Muster: anything out, nothing in",
        "SecurityGroupEgress": [{"IpProtocol": "-1", "CidrIp": "0.0.0.0/0"}],
    });
    stack.add("SecurityGroup", "AWS::EC2::SecurityGroup", group);
    json!({"Fn::GetAtt": ["SecurityGroup", "GroupId"]})
}
