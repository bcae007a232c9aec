//! Everything that Muster knows about AWS at run time: an adapter for each of the engine's ports, and the formats of
//! Lambda, CloudFormation and CloudWatch. The stack's template is in `muster-stack`.

pub mod cloudformation;
pub mod cloudwatch;
#[cfg(feature = "sdk")]
mod deployed;
#[cfg(feature = "sdk")]
mod dynamodb;
pub mod ecs;
pub mod lambda;
#[cfg(feature = "sdk")]
mod microvms;
#[cfg(feature = "sdk")]
mod s3;
#[cfg(feature = "sdk")]
mod sdk;
#[cfg(feature = "sdk")]
mod secrets_manager;

#[cfg(feature = "sdk")]
pub use self::{
    deployed::{Function, Resources, function_from_env},
    dynamodb::Dynamo,
    ecs::client::Ecs,
    s3::S3,
    sdk::call_error,
    secrets_manager::SecretsManager,
};
