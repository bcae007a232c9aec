//! Muster's CloudFormation stack, rendered once for SAM, CDK and the sandbox.

mod build_context;
mod bundle;
mod cfn;
mod cluster;
mod dockerfile;
mod error;
mod function_roles;
mod functions;
mod iam;
mod microvms;
mod monitoring;
mod network;
mod project;
mod roles;
mod storage;
mod storage_policies;
mod task;
mod yaml;

use serde_json::{Value, json};

pub use self::bundle::Bundle;
use self::cfn::{Template, without_nulls};
pub use self::error::Error;
pub use self::project::write_sam_project;
pub use self::storage::create_table_request;
pub use self::task::{image, in_api_spelling, start_script, task_definition_request};

/// CloudFormation takes 1 MB from S3. The rest is room for SAM, which rewrites the template as YAML.
const TEMPLATE_LIMIT: usize = 800_000;

/// The SAM template.
pub fn template(bundle: &Bundle) -> Result<Value, Error> {
    let config = &bundle.config;
    let mut stack = Template::default();
    storage::add(&mut stack, config);
    storage_policies::add(&mut stack, config);
    let network = network::add(&mut stack, config)?;
    roles::add(&mut stack, config)?;
    function_roles::add(&mut stack, config)?;
    cluster::add(&mut stack, bundle)?;
    functions::add(&mut stack, config, &network)?;
    microvms::add(&mut stack, bundle, &network)?;
    monitoring::add(&mut stack, config);
    stack.resources.values_mut().for_each(yaml::protect_strings);

    let mut template = without_nulls(json!({
        "AWSTemplateFormatVersion": "2010-09-09",
        "Transform": "AWS::Serverless-2016-10-31",
        "Description": "Muster: ephemeral CI runners. Rendered from muster.toml by `muster synth`.",
        "Metadata": {"Muster": {
            "Version": env!("CARGO_PKG_VERSION"),
            "ConfigDigest": config.digest,
            "StackName": config.stack.name,
            "Region": config.stack.region,
            "FunctionArchitecture": functions::architecture(config),
        }},
        "Resources": stack.resources,
        "Outputs": stack.outputs,
    }));
    template.sort_all_objects();
    Error::unless_within(
        TEMPLATE_LIMIT,
        template.to_string().len(),
        "the template",
        "move some pools to a second stack",
    )?;
    Ok(template)
}

/// The SAM template as `muster synth` prints it.
pub fn render(bundle: &Bundle) -> Result<String, Error> {
    Ok(format!("{:#}\n", template(bundle)?))
}
