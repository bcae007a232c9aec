//! What `muster synth` renders.

use std::fs;
use std::path::Path;
use std::process::Command;

use muster_e2e::policy::Policy;
use muster_e2e::stack::{RECONCILER, Stack, WEBHOOK};
use muster_e2e::tools::{self, root};
use muster_sandbox::aws::{Access, Aws, host};
use muster_stack::{Bundle, Error, start_script};
use serde_json::{Value, json};
use tempfile::TempDir;

const FORGE: &str = "[forges.github]\nkind = 'github'\nrepos = ['acme/*']\n";
const OWN_VM_ROLE: &str = "arn:aws:iam::123456789012:role/ci/publish";
const POOL: &str = "[pools.linux]\nlabels = ['fargate']\n";

fn bundle(path: &str) -> Bundle {
    Bundle::read(&root().join(path)).unwrap()
}

fn every_option() -> Bundle {
    bundle("tests/fixtures/stack/every-option.toml")
}

fn read(config: &str, ca: &str) -> Result<Bundle, Error> {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("muster.toml"), config).unwrap();
    fs::write(directory.path().join("ca.crt"), ca).unwrap();
    Bundle::read(&directory.path().join("muster.toml"))
}

fn refusal(config: &str) -> String {
    muster_stack::template(&read(config, "").unwrap()).unwrap_err().to_string()
}

fn created(bundle: &Bundle) -> Stack {
    Stack::create(bundle, &Aws::start(host::idle()))
}

fn access(action: &str, resource: &str, conditions: &[(&'static str, &str)]) -> Access {
    let conditions = conditions.iter().map(|(key, value)| (*key, value.to_string())).collect();
    Access { action: action.into(), resource: resource.into(), conditions }
}

/// Runs `script` where a pool's container would run the start script.
fn in_container(stack: &Stack, task: &str, script: &str) -> String {
    let container = stack.properties(task)["ContainerDefinitions"][0].take();
    assert_eq!(container["Command"], json!([start_script()]));
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let entry_point: Vec<_> = container["EntryPoint"].as_array().unwrap().iter().map(text).collect();
    let variables = container["Environment"].as_array().unwrap();
    let scratch = TempDir::new().unwrap();
    fs::write(scratch.path().join("system.pem"), "the system's authorities\n").unwrap();
    let output = Command::new(&entry_point[0])
        .args(&entry_point[1..])
        .arg(script)
        .env("TMPDIR", scratch.path())
        .env("SSL_CERT_FILE", scratch.path().join("system.pem"))
        .envs(variables.iter().map(|variable| (text(&variable["Name"]), text(&variable["Value"]))))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_committed_template_is_the_rendering_of_its_config() {
    let committed = fs::read_to_string(root().join("infra/sam/template.json")).unwrap();
    let fresh = muster_stack::render(&bundle("infra/sam/muster.toml")).unwrap();
    assert!(committed == fresh, "infra/sam/template.json is stale: run `make -C infra/sam`");
}

#[test]
fn the_default_stack_has_no_hourly_cost_inbound_rule_or_reserved_concurrency() {
    let rendered = |name| muster_stack::render(&bundle(&format!("samples/configs/{name}.toml"))).unwrap();
    let template = rendered("two-forges") + &rendered("docker");
    for absent in ["NatGateway", "AWS::EC2::EIP", "VPCEndpoint", "Ingress", "ReservedConcurrent", "Retain"] {
        assert!(!template.contains(absent), "{absent}");
    }
}

#[tokio::test]
async fn variables_that_look_like_template_syntax_reach_the_job_as_they_were_written() {
    let template = muster_stack::render(&every_option()).unwrap();
    assert!(!template.contains("{{") && !template.contains("{Token["));

    let script = r#"printf '%s|' "$SUBSTITUTION" "$REFERENCE" "$TOKEN""#;
    assert_eq!(
        in_container(&created(&every_option()), "PoolBigarmTask", script),
        "${AWS::Region} ${Table} $HOME|it's {{resolve:ssm:/private}}\n|${Token[TOKEN.1]} #{Token[TOKEN.1]}|"
    );
}

#[tokio::test]
async fn a_private_authority_is_trusted_by_functions_and_jobs_beside_the_systems() {
    let pem = fs::read_to_string(root().join("tests/fixtures/stack/private-ca.pem")).unwrap();
    let stack = created(&every_option());
    assert_eq!(fs::read_to_string(&stack.environment(WEBHOOK)["MUSTER_CA_FILE"]).unwrap(), pem);
    assert_eq!(in_container(&stack, "PoolDockerTask", r#"cat "$NODE_EXTRA_CA_CERTS""#), pem);
    for variable in ["SSL_CERT_FILE", "GIT_SSL_CAINFO", "CURL_CA_BUNDLE"] {
        let trusted = in_container(&stack, "PoolDockerTask", &format!("cat \"${variable}\""));
        assert!(trusted.starts_with(&format!("{pem}the system's authorities\n")), "{variable}: {trusted}");
    }
}

#[test]
fn only_certificates_are_taken_from_the_ca_file() {
    let config = format!("[stack]\nca_file = 'ca.crt'\n{FORGE}{POOL}");
    let key = "-----BEGIN PRIVATE KEY-----\r\nS2V5S2V5\r\n-----END PRIVATE KEY-----\r\n";
    let both = format!("\u{feff}{key}-----BEGIN CERTIFICATE-----\r\nQ2VydA==\r\n-----END CERTIFICATE-----");
    let template = muster_stack::render(&read(&config, &both).unwrap()).unwrap();
    assert!(template.contains(r"-----\nQ2VydA==\n-----") && !template.contains("S2V5S2V5"));
    assert!(read(&config, key).unwrap_err().to_string().contains("holds no PEM certificate"));
}

#[tokio::test]
async fn by_default_only_gitea_tasks_install_the_runner_and_retire_it_themselves() {
    let stack = created(&bundle("samples/configs/two-forges.toml"));
    let settings =
        "echo $MUSTER_RUNNER_KIND $MUSTER_CONNECT_TIMEOUT $MUSTER_IDLE_TIMEOUT $MUSTER_JOB_TIMEOUT";
    assert_eq!(in_container(&stack, "PoolLinuxTask", settings), "github 120 420 21600\n");
    assert_eq!(in_container(&stack, "PoolSmallTask", settings), "gitea 120 300 21600\n");

    let containers = |task| stack.properties(task)["ContainerDefinitions"].as_array().unwrap().clone();
    assert_eq!(containers("PoolLinuxTask").len(), 1);
    let [runner, install] = &containers("PoolSmallTask")[..] else { panic!("two containers") };
    assert_eq!(runner["DependsOn"], json!([{"ContainerName": install["Name"], "Condition": "SUCCESS"}]));
    assert_eq!(runner["MountPoints"][0]["SourceVolume"], install["MountPoints"][0]["SourceVolume"]);
}

#[tokio::test]
async fn a_managed_instances_provider_is_left_for_ecs_to_attach() {
    let providers = created(&every_option()).properties("RunnerCluster")["CapacityProviders"].take();
    assert_eq!(providers, json!(["FARGATE", "FARGATE_SPOT", "ci-instances"]));
}

#[tokio::test]
async fn a_credential_can_be_read_only_by_ecs_and_a_forges_token_only_by_the_functions() {
    let stack = created(&every_option());
    let get = |key| access("s3:GetObject", &format!("{}/{key}", stack.value("Bucket.Arn")), &[]);
    let forges = access("secretsmanager:GetSecretValue", stack.value("Secret"), &[]);
    let readable = [get("credentials/github/docker/one.env"), get("cache/github/token"), forges];
    for (role, expected) in [
        ("WebhookRole", [false, true, true]),
        ("ReconcilerRole", [false, true, true]),
        ("PoolDockerExecutionRole", [true, false, false]),
        ("TaskRole", [false, false, false]),
    ] {
        assert_eq!(readable.each_ref().map(|access| stack.policy(role).allows(access)), expected, "{role}");
    }
}

#[tokio::test]
async fn ecs_may_fetch_what_the_pools_name_and_no_more() {
    let stack = created(&every_option());
    let [big, managed] = ["PoolBigarmExecutionRole", "Pool2managedExecutionRole"];
    for (role, action, named, other) in [
        (big, "secretsmanager:GetSecretValue", "secret:npm-AbCdEf", "secret:registry-AbCdEf"),
        (big, "ssm:GetParameters", "parameter/ci/licence", "parameter/ci/other"),
        (big, "ecr:BatchGetImage", "repository/ci/runner", "repository/shop"),
        (big, "ecr:BatchImportUpstreamImage", "repository/ci/runner", "repository/shop"),
        (big, "ecr:CreateRepository", "repository/ci/runner", "repository/shop"),
        (managed, "ecr:BatchGetImage", "repository/mirror/gitea-runner", "repository/mirror"),
        (managed, "secretsmanager:GetSecretValue", "secret:registry-AbCdEf", "secret:npm-AbCdEf"),
        ("ImageBuildRole", "ecr:BatchGetImage", "repository/ci/base", "repository/ci/runner"),
    ] {
        let policy = stack.policy(role);
        let (service, _) = action.split_once(':').unwrap();
        let on = |name| access(action, &format!("arn:aws:{service}:eu-west-1:123456789012:{name}"), &[]);
        assert!(policy.allows(&on(named)), "{named}");
        assert!(!policy.allows(&on(other)), "{other}");
    }
}

#[tokio::test]
async fn the_functions_can_launch_only_their_own_tasks_with_their_own_roles() {
    let stack = created(&every_option());
    let cluster = stack.value("RunnerCluster.Arn");
    let definition = stack.value("PoolDockerTask");
    let run =
        |definition: &str, cluster: &str| access("ecs:RunTask", definition, &[("ecs:cluster", cluster)]);
    let pass = |role: &str, service| access("iam:PassRole", role, &[("iam:PassedToService", service)]);
    let own_role = "arn:aws:iam::123456789012:role/ci/deploy";
    let ecs = "ecs-tasks.amazonaws.com";
    for policy in [WEBHOOK, RECONCILER].map(|function| stack.policy_of(function)) {
        assert!(policy.allows(&run(definition, cluster)));
        assert!(!policy.allows(&run(definition, &format!("{cluster}-2"))));
        assert!(!policy.allows(&run(&definition.replace("ci-runners", "ci-runners-2"), cluster)));
        assert!(policy.allows(&pass(own_role, ecs)));
        assert!(!policy.allows(&pass(own_role, "lambda.amazonaws.com")));
        assert!(!policy.allows(&pass(stack.value("ReconcilerRole.Arn"), ecs)));
    }
}

#[tokio::test]
async fn as_many_pools_as_fit_in_lambdas_environment_are_accepted_and_more_are_refused() {
    let with_pools = |count| {
        let pools =
            (0..count).map(|n| format!("[pools.a-pool-with-a-long-name-{n:02}]\nlabels = ['l{n}']\n"));
        format!("{FORGE}{}", String::from_iter(pools))
    };
    let renders = |count: &usize| muster_stack::template(&read(&with_pools(*count), "").unwrap()).is_ok();
    let most = (1..).take_while(renders).last().unwrap();
    let environment = created(&read(&with_pools(most), "").unwrap()).environment(WEBHOOK);
    let size = json!(environment).to_string().len();
    assert!((3072..=4096).contains(&size), "{most} pools take {size} bytes");
    assert!(refusal(&with_pools(most + 1)).contains("move some pools to a second stack"));
}

#[test]
fn a_stack_can_have_the_35_pools_that_the_manual_promises() {
    let pools = String::from_iter((0..35).map(|n| format!("[pools.p{n}]\nlabels = ['l{n}']\n")));
    muster_stack::template(&read(&format!("{FORGE}{pools}"), "").unwrap()).unwrap();
}

#[test]
fn what_aws_would_refuse_as_too_large_is_refused_with_the_cause() {
    let pool =
        |n, bytes| format!("[pools.p{n}]\nlabels = ['l{n}']\nenvironment.A = '{}'\n", "x".repeat(bytes));
    assert!(refusal(&format!("{FORGE}{}", pool(0, 60_000))).starts_with("the task definition of pool p0"));
    let pools = String::from_iter((0..20).map(|n| pool(n, 40_000)));
    assert!(refusal(&format!("{FORGE}{pools}")).starts_with("the template would take"));
    let secrets =
        (0..99).map(|n| format!("secrets.S{n} = 'arn:aws:secretsmanager:us-east-1:1:secret:s{n}'\n"));
    let config = format!("{FORGE}{POOL}{}", String::from_iter(secrets));
    assert!(refusal(&config).starts_with("the policy of PoolLinuxExecutionRole"));
}

#[test]
fn instances_are_refused_in_a_vpc_that_gives_their_tasks_no_way_out() {
    assert!(refusal(&format!("{FORGE}{POOL}capacity_provider = 'ec2'")).contains("set stack.vpc"));
}

#[test]
fn a_written_project_builds_its_layer_wherever_it_and_the_checkout_are() {
    let scratch = TempDir::new().unwrap();
    let [checkout, project, layer] =
        ["it's $(a) checkout", "a project", "a layer"].map(|name| scratch.path().join(name));
    let write = || muster_stack::write_sam_project(&every_option(), &checkout, &project);
    fs::create_dir(&checkout).unwrap();
    assert!(write().unwrap_err().to_string().contains("is not a checkout of Muster"));

    for directory in ["functions/webhook", "target/lambda/muster-webhook"] {
        fs::create_dir_all(checkout.join(directory)).unwrap();
    }
    fs::write(checkout.join("target/lambda/muster-webhook/bootstrap"), "built").unwrap();
    fs::create_dir(&layer).unwrap();
    write().unwrap();
    let targets = ["--silent", "--assume-old=functions", "build-ConfigLayer", "build-WebhookFunction"];
    let make = Command::new("make").args(targets).current_dir(&project).env("ARTIFACTS_DIR", &layer).status();
    assert!(make.unwrap().success());

    let contents = |path: &Path| fs::read_to_string(path).unwrap();
    assert_eq!(
        contents(&layer.join("muster.toml")),
        contents(&root().join("tests/fixtures/stack/every-option.toml"))
    );
    assert!(contents(&layer.join("ca.pem")).starts_with("-----BEGIN CERTIFICATE-----"));
    assert_eq!(contents(&layer.join("bootstrap")), "built");
    assert!(
        contents(&project.join("samconfig.toml"))
            .contains("stack_name = \"ci-runners\"\nregion = \"eu-west-1\"\n")
    );
}

#[tokio::test]
async fn no_task_role_can_touch_the_bucket_or_the_secret_however_wide_its_own_permissions() {
    let stack = created(&every_option());
    let bucket = stack.bucket_policy();
    let secret = Policy::of_resource(&stack.properties("SecretPolicy")["ResourcePolicy"]);
    let object = format!("{}/cache/github/token", stack.value("Bucket.Arn"));
    for (policy, action, resource) in [
        (&bucket, "s3:DeleteBucketPolicy", stack.value("Bucket.Arn")),
        (&bucket, "s3:ListBucket", stack.value("Bucket.Arn")),
        (&bucket, "s3:DeleteObject", &object),
        (&secret, "secretsmanager:GetSecretValue", stack.value("Secret")),
        (&secret, "secretsmanager:DeleteResourcePolicy", stack.value("Secret")),
    ] {
        let denied = |role| policy.denies(&access(action, resource, &[("aws:PrincipalArn", role)]));
        assert!(denied(stack.value("TaskRole.Arn")), "{action}");
        assert!(denied("arn:aws:iam::123456789012:role/ci/deploy"), "{action}");
        assert!(denied(stack.value("PoolVmMicrovmRole.Arn")) && denied(OWN_VM_ROLE), "{action}");
        assert!(!denied(stack.value("ReconcilerRole.Arn")), "{action}");
        assert!(!denied("arn:aws:iam::123456789012:role/operator"), "{action}");
    }
}

#[tokio::test]
async fn each_pool_starts_its_tasks_with_a_role_that_reads_only_its_own_credentials_and_secrets() {
    let stack = created(&every_option());
    let role = stack.value("PoolDockerExecutionRole.Arn");
    assert_eq!(stack.properties("PoolDockerTask")["ExecutionRoleArn"], role);
    let npm = "arn:aws:secretsmanager:eu-west-1:123456789012:secret:npm-AbCdEf";
    assert!(!stack.policy("PoolDockerExecutionRole").allows(&access(
        "secretsmanager:GetSecretValue",
        npm,
        &[]
    )));

    let keys = [
        "github/docker/one.env",
        "github/big-arm/one.env",
        "gitea/2_managed/one.env",
        "github/vm/one~0a.json",
    ];
    let read = |key| access("s3:GetObject", &format!("{}/credentials/{key}", stack.value("Bucket.Arn")), &[]);
    assert_eq!(
        keys.map(|key| stack.bucket_allows("PoolDockerExecutionRole", &read(key))),
        [true, false, false, false]
    );
    let pass = access("iam:PassRole", role, &[("iam:PassedToService", "ecs-tasks.amazonaws.com")]);
    assert!(stack.policy_of(WEBHOOK).allows(&pass));
}

#[tokio::test]
async fn a_job_in_a_microvm_can_only_read_and_replace_objects_of_its_pool_whose_keys_it_knows() {
    let stack = created(&every_option());
    let bucket = stack.value("Bucket.Arn");
    let on = |action, key: &str, conditions| access(action, &format!("{bucket}/{key}"), conditions);
    let replacing = &[("s3:if-match", "tag")][..];
    for (role, own, other) in
        [("PoolVmMicrovmRole", "github/vm", "gitea/own-image"), (OWN_VM_ROLE, "gitea/own-image", "github/vm")]
    {
        for (pool, is_allowed) in [(own, true), (other, false)] {
            let read = on("s3:GetObject", &format!("credentials/{pool}/one~0a.json"), &[]);
            let report = on("s3:PutObject", &format!("reports/{pool}/one~0a"), replacing);
            assert_eq!([read, report].map(|access| stack.bucket_allows(role, &access)), [is_allowed; 2]);
        }
    }
    // These hold even for a role that may do everything.
    for mut denied in [
        access("s3:ListBucket", bucket, &[]),
        on("s3:GetObject", "credentials/github/docker/one.env", &[]),
        on("s3:GetObject", "cache/github/token", &[]),
        on("s3:PutObject", "reports/github/vm/new", &[]),
        on("s3:PutObject", "credentials/github/vm/one~0a.json", replacing),
        on("s3:PutObject", "images/github/one.zip", replacing),
        on("s3:DeleteObject", "reports/github/vm/one~0a", &[]),
    ] {
        denied.conditions.insert("aws:PrincipalArn", OWN_VM_ROLE.into());
        assert!(stack.bucket_policy().denies(&denied), "{denied:?}");
    }
    let image = "arn:aws:lambda:us-east-1:123456789012:microvm-image:ci-runners_0a_0b";
    for action in ["lambda:TerminateMicrovm", "lambda:GetMicrovm", "lambda:RunMicrovm"] {
        assert!(!stack.policy("PoolVmMicrovmRole").allows(&access(action, image, &[])), "{action}");
        assert!(stack.policy_of(WEBHOOK).allows(&access(action, image, &[])), "{action}");
        assert!(!stack.policy_of(WEBHOOK).allows(&access(
            action,
            &image.replace("runners", "runners-2"),
            &[]
        )));
    }
}

#[tokio::test]
async fn githubs_runner_is_copied_into_any_image_and_only_a_private_one_gets_the_password() {
    let secret = "arn:aws:secretsmanager:us-east-1:123456789012:secret:registry-AbCdEf";
    let pool = format!(
        "image = 'registry.example.com/rust:1'\nrunner_image = 'ghcr.io/actions/actions-runner:latest'\n\
         image_credentials = '{secret}'"
    );
    let stack = created(&read(&format!("{FORGE}{POOL}{pool}"), "").unwrap());
    let containers = stack.properties("PoolLinuxTask")["ContainerDefinitions"].take();
    let [runner, install] = &containers.as_array().unwrap()[..] else { panic!("two containers") };
    assert_eq!(runner["RepositoryCredentials"]["CredentialsParameter"], secret);
    assert_eq!(install["RepositoryCredentials"], Value::Null);
    assert_eq!(
        install["Command"],
        json!(["-R", "/home/runner/.", runner["MountPoints"][0]["ContainerPath"]])
    );
}

#[test]
fn a_dockerfile_gives_the_same_archive_however_it_was_saved_and_a_fault_in_it_is_named() {
    let archive = |keys: &str, dockerfile: &[u8]| {
        let directory = TempDir::new().unwrap();
        let path = |name| directory.path().join(name);
        fs::write(path("muster.toml"), format!("{FORGE}{POOL}docker = true\n{keys}")).unwrap();
        fs::write(path("Dockerfile"), dockerfile).unwrap();
        Bundle::read(&path("muster.toml"))
            .map_err(|error| error.to_string())?
            .write(&path("bundle"))
            .unwrap();
        Ok::<_, String>(
            String::from_utf8_lossy(&fs::read(path("bundle/image-linux.zip")).unwrap()).into_owned(),
        )
    };
    let own = |dockerfile: &[u8]| archive("dockerfile = 'Dockerfile'", dockerfile);
    let clean = own(b"FROM debian\nRUN true\n").unwrap();
    assert!(
        clean.contains("FROM debian\nRUN true\n\nUSER root\nCOPY --from=ghcr.io/")
            && !clean.contains("ubuntu")
    );
    assert_eq!(own(b"\xef\xbb\xbfFROM debian\r\nRUN true"), Ok(clean));
    assert!(own(b"\xff\xfeF\0R\0O\0M\0").unwrap_err().contains("UTF-8"));
    assert!(own(b"FROM debian\nCOPY a b").unwrap_err().contains("has `COPY a b`"));
    assert!(archive("dockerfile = 'missing'", b"").unwrap_err().starts_with("pools.linux.dockerfile: "));
    let with_packages = archive("packages = ['ffmpeg', 'g++-14']", b"").unwrap();
    assert!(
        with_packages.contains("docker-compose-v2") && with_packages.contains("recommends ffmpeg g++-14 &&")
    );
}

/// The fixture is what has been deployed. A change to it has to be one that CloudFormation makes in place.
#[test]
fn no_update_replaces_the_table_the_bucket_or_the_secret() {
    let deployed = fs::read_to_string(root().join("tests/fixtures/stack/storage.json")).unwrap();
    let deployed: Value = serde_json::from_str(&deployed).unwrap();
    for bundle in [bundle("infra/sam/muster.toml"), every_option()] {
        let mut template = muster_stack::template(&bundle).unwrap();
        // CloudFormation adds and removes this property in place.
        let bucket = template["Resources"]["Bucket"]["Properties"].as_object_mut().unwrap();
        assert_eq!(bucket.remove("NotificationConfiguration").is_some(), bundle.config.has_microvms());
        for id in ["Table", "Bucket", "Secret"] {
            assert_eq!(template["Resources"][id], deployed[id], "{id}");
        }
    }
}

#[tokio::test]
async fn no_string_changes_its_type_when_sam_writes_the_template_as_yaml() {
    let values = "1e3 1E+3 1.5e3 -.5 +.5e3 0o755 -0o7 0x1F 0755 -08 1_000 _ 3.10 7 yes y N off ~ null .inf \
        .NaN 17:00 2027-01-04 2027-01-04T10:00:00Z = << 727e99976071";
    let variables = values.split(' ').enumerate().map(|(n, value)| format!("environment.V{n} = '{value}'\n"));
    let pool =
        format!("[pools.1e3]\nlabels = 'ci'\nenvironment.Y = 'named'\n{}", String::from_iter(variables));
    let odd = read(&format!("{FORGE}{pool}"), "").unwrap();
    let echo = String::from_iter((0..values.split(' ').count()).map(|n| format!("\"$V{n}\" ")));
    let echoed = in_container(&created(&odd), "Pool1e3Task", &format!("echo {echo} \"$Y\""));
    assert_eq!(echoed, format!("{values} named\n"));

    // This config's fingerprint is 727e99976071, which a YAML parser could read as a number.
    let sample = fs::read_to_string(root().join("infra/sam/muster.toml")).unwrap();
    let cap = sample.lines().find(|line| line.starts_with("max_runners")).unwrap();
    let unlucky = read(&sample.replace(cap, "max_runners = 261"), "").unwrap();
    assert!(unlucky.config.digest.ends_with("727e99976071"), "{}", unlucky.config.digest);

    let scratch = TempDir::new().unwrap();
    let template = scratch.path().join("template.json");
    for bundle in [odd, unlucky, every_option()] {
        fs::write(&template, muster_stack::render(&bundle).unwrap()).unwrap();
        let script = root().join("tests/e2e/tests/e2e/stack/retyped_strings.py");
        let output =
            Command::new(tools::path("python")).arg("-B").arg(script).arg(&template).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(String::from_utf8(output.stdout).unwrap(), "");
    }
}
