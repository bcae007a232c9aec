//! A stack in the sandbox and a GitHub stand-in, all behind HTTPS.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use muster_core::config::Config;
use muster_sandbox::aws::lambda::{self, Encoding, Function, Gateway};
use muster_sandbox::aws::{Aws, ecs, host};
use muster_sandbox::forge::{Forge, ForgeServer, RunSpec, TOKEN, WEBHOOK_SECRET};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::Programs;
use crate::https::Https;

/// The stack, its table, its bucket and its secret all have this name.
pub const NAME: &str = "muster";
pub const FORGE: &str = "github";
pub const REPO: &str = "acme/widgets";
pub const LABELS: [&str; 2] = ["self-hosted", "fargate"];

const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(60);
const RECONCILER_TIMEOUT: Duration = Duration::from_secs(120);

pub fn config_text(forge_url: &str, max_runners: usize) -> String {
    format!(
        r#"forges.{FORGE} = {{ kind = "github", url = "{forge_url}", repos = ["acme/*"] }}
           pools.linux = {{ labels = ["fargate"], max_runners = {max_runners} }}"#
    )
}

pub fn secret() -> String {
    json!({ "version": 1, "forges": { FORGE: { "webhook_secrets": [WEBHOOK_SECRET], "token": TOKEN } } })
        .to_string()
}

pub struct Bench {
    pub aws: Aws,
    pub forge: ForgeServer,
    pub forge_url: String,
    pub config: Config,
    pub https: Https,
    pub environment: BTreeMap<String, String>,
    _config_file: NamedTempFile,
}

impl Bench {
    /// Creates a stack whose tasks start and do nothing. ECS sends it no task events.
    pub fn new(programs: &Programs) -> Result<Self> {
        let aws = Aws::start(host::idle());
        let forge = ForgeServer::start(Forge::github());
        let mut https = Https::new(&programs.roots)?;
        let forge_url = https.in_front_of(forge.url())?;
        forge.with(|forge, _| {
            forge.settings.base_url = format!("{forge_url}/api/v3");
            forge.add_repo(REPO);
        });
        let text = config_text(&forge_url, 1000);
        let file = NamedTempFile::new()?;
        std::fs::write(&file, &text)?;
        let config = Config::parse("muster.toml", &text)?;

        aws.dynamodb().create_table(&muster_stack::create_table_request(NAME))?;
        aws.s3().create_bucket(NAME);
        // These values are Fargate's rate limit for RunTask.
        aws.ecs().configure(|ecs| (ecs.run_task_burst, ecs.run_task_per_second) = (20, 20));
        let definition = muster_stack::task_definition_request(&config, &config.pools["linux"], None);
        let mut environment = aws.environment("bench");
        environment.extend([https.variable()]);
        for (name, value) in [
            ("CONFIG", file.path().display().to_string()),
            ("CONFIG_DIGEST", config.digest.clone()),
            ("STACK", NAME.into()),
            ("DEPLOYMENT", NAME.into()),
            ("TABLE", NAME.into()),
            ("BUCKET", NAME.into()),
            ("SECRET", aws.secrets().create(NAME, secret().as_str())),
            ("CLUSTER", ecs::CLUSTER.into()),
            ("SUBNETS", ecs::SUBNETS.join(",")),
            ("SECURITY_GROUPS", ecs::SECURITY_GROUP.into()),
            ("TASK_DEFINITIONS", format!("linux={}", aws.ecs().register_task_definition(&definition)?)),
        ] {
            environment.insert(format!("MUSTER_{name}"), value);
        }
        let url = aws.url();
        let mut bench = Self { aws, forge, forge_url, config, https, environment, _config_file: file };
        for service in ["DYNAMODB", "ECS", "S3", "SECRETS_MANAGER"] {
            bench.send_calls(service, &url)?;
        }
        Ok(bench)
    }

    /// Sends the calls for `service` to `to`. Each service has its own address, and so its own handshake.
    pub fn send_calls(&mut self, service: &str, to: &str) -> Result<()> {
        self.environment.insert(format!("AWS_ENDPOINT_URL_{service}"), self.https.in_front_of(to)?);
        Ok(())
    }

    pub fn webhook(&self, programs: &Programs) -> Result<Function> {
        Function::new(self.function(programs, "muster-webhook", WEBHOOK_TIMEOUT)?)
    }

    /// Runs the function at the lowest priority, so that hundreds of instances do not starve the stand-ins.
    pub fn yielding_webhook(&self, programs: &Programs) -> Result<Function> {
        let config = self.function(programs, "muster-webhook", WEBHOOK_TIMEOUT)?;
        let arguments = vec!["-n19".into(), config.program.display().to_string()];
        Function::new(lambda::Config { program: "nice".into(), arguments, ..config })
    }

    pub fn reconciler(&self, programs: &Programs) -> Result<Function> {
        Function::new(self.function(programs, "muster-reconciler", RECONCILER_TIMEOUT)?)
    }

    fn function(&self, programs: &Programs, name: &str, timeout: Duration) -> Result<lambda::Config> {
        let program = std::path::absolute(programs.functions.join(name).join("bootstrap"))?;
        let environment = self.environment.clone();
        Ok(lambda::Config {
            environment,
            timeout,
            slots: lambda::Slots::new(1000),
            ..lambda::Config::new(name, program)
        })
    }

    /// Starts a run, and returns API Gateway's event for each of its jobs' `queued` webhooks.
    pub fn queue(&self, jobs: usize) -> Vec<Value> {
        let deliveries = self.forge.with(|forge, now| {
            forge.push(REPO, RunSpec::matrix(jobs, &LABELS), now);
            forge.take_deliveries()
        });
        let events = deliveries.iter().map(|delivery| {
            let headers: Vec<_> = delivery
                .headers
                .iter()
                .map(|(name, value)| (name, String::from_utf8_lossy(value.as_bytes())))
                .collect();
            Gateway::HttpApi.post(&format!("/webhook/{FORGE}"), &headers, &delivery.body, Encoding::Plain)
        });
        events.collect()
    }
}

/// Delivers a webhook and returns the time to the answer, which must say that the job is queued.
pub async fn deliver(function: &Function, event: &Value) -> Result<Duration> {
    let invocation = function.invoke(event).await;
    let answer = invocation.result.with_context(|| last_words(function))?;
    ensure!(answer["statusCode"] == 202, "the function answered {answer}\n{}", last_words(function));
    Ok(invocation.elapsed)
}

pub fn last_words(function: &Function) -> String {
    let output = function.output();
    let lines: Vec<_> = output.lines().collect();
    lines[lines.len().saturating_sub(5)..].join("\n")
}

pub fn peak_memory(function: &Function) -> Result<u64> {
    function.peak_rss().context("peak memory is known only on Linux")
}

/// Returns the processor time that the live function instances have used. Lambda rations it by memory size.
pub fn processor_time() -> Result<Duration> {
    let child = format!("\nPPid:\t{}\n", std::process::id());
    let used = std::fs::read_dir("/proc")?.flatten().filter_map(|process| {
        let read = |file| std::fs::read_to_string(process.path().join(file)).ok();
        read("status").filter(|status| status.contains(&child) && !status.contains("zombie"))?;
        read("schedstat")?.split(' ').next()?.parse().ok().map(Duration::from_nanos)
    });
    Ok(used.sum())
}
