//! `muster local` as a process: how it starts, what its tasks get, and how it ends.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use muster_e2e::world::{AppKey, KINDS, LABEL, Local, REPO, eventually};
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{Conclusion, Forge, ForgeServer, JobState, Kind, RunSpec, TOKEN, WEBHOOK_SECRET};
use nix::sys::signal::Signal;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;

fn forge_with_a_job(kind: Kind) -> ForgeServer {
    let mut forge = Forge::new(kind);
    forge.add_repo(REPO);
    forge.push(REPO, RunSpec::matrix(1, &[LABEL]), jiff::Timestamp::now());
    ForgeServer::start(forge)
}

fn local_for(forge: &ForgeServer, more_config: &str) -> Local {
    Local::for_forge(forge.with(|forge, _| forge.kind()), forge.url(), TOKEN, &[REPO], more_config)
}

async fn until_job_is(state: JobState, forge: &ForgeServer) {
    let is_so = || forge.with(|forge, _| forge.jobs().any(|job| job.state == state));
    eventually(async || is_so().then_some(())).await.unwrap_or_else(|| panic!("the job is never {state:?}"));
}

fn registrations(forge: &ForgeServer) -> usize {
    forge.with(|forge, _| forge.runners().count())
}

/// Returns what `muster local` prints when it refuses to start.
fn refusal(local: &mut Local) -> String {
    let output = local.command.stderr(std::process::Stdio::piped()).output().unwrap();
    assert_eq!(output.status.code(), Some(2), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// Puts a runner on `local`'s PATH that runs `script` in place of a job, and returns the first task's log.
async fn log_of_a_task_that_runs(script: &str, local: &mut Local) -> String {
    let runner = local.home().join("bin/gitea-runner");
    fs::remove_file(&runner).unwrap();
    fs::write(&runner, format!("#!/bin/sh\n[ \"$1\" = --version ] && exec echo 3.3.0\n{script}\n")).unwrap();
    fs::set_permissions(&runner, fs::Permissions::from_mode(0o755)).unwrap();
    local.start().await;
    let ended = async || local.task_logs().into_iter().find(|log| log.contains("could not start"));
    eventually(ended).await.expect("a task ends")
}

#[tokio::test]
async fn it_answers_when_ready_and_runs_a_job_by_app_on_any_subnets_and_capacity() {
    let forge = forge_with_a_job(Kind::GitHub);
    forge.with(|forge, _| {
        forge.settings.app = Some(AppKey::shared().public());
        forge.install_app("acme");
    });
    let mut local = local_for(
        &forge,
        "capacity_provider = 'our-own'\ndocker = true\n\
         [stack]\nvpc = 'vpc-0123456789abcdef0'\nsubnets = ['subnet-0123456789abcdef0']",
    );
    local.command.env_remove("MUSTER_FORGE_TOKEN").env("MUSTER_FORGE_APP_ID", AppKey::APP_ID.to_string());
    local.command.env("MUSTER_FORGE_APP_PRIVATE_KEY", AppKey::shared().pkcs1());
    local.start().await;

    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let health = client.get(format!("http://{}/healthz", local.address())).send().await.unwrap();
    assert_eq!(health.status(), 200);
    for (size, status) in [(3 << 20, 401), ((6 << 20) + 1, 413)] {
        let reply = client.post(local.webhook_url()).body(vec![b' '; size]).send().await.unwrap();
        assert_eq!(reply.status(), status);
    }
    until_job_is(JobState::Done(Conclusion::Success), &forge).await;
    assert!(local.log().lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()));
}

#[tokio::test]
async fn it_runs_the_job_of_a_pool_of_microvms_as_a_process_too() {
    let forge = forge_with_a_job(Kind::Gitea);
    let mut local = local_for(&forge, "docker = true");
    local.start().await;
    until_job_is(JobState::Done(Conclusion::Success), &forge).await;
}

#[tokio::test]
async fn it_refuses_to_start_with_a_message_that_names_the_fault() {
    let forge = forge_with_a_job(Kind::Gitea);
    let mut local = local_for(&forge, "");
    local.command.env_remove("MUSTER_FORGE_WEBHOOK_SECRET");
    assert!(refusal(&mut local).contains("MUSTER_FORGE_WEBHOOK_SECRET is not set"));

    let error = refusal(&mut local_for(&forge, "max_runers = 3"));
    assert!(error.contains("muster.toml:8") && error.contains("max_runers"), "{error}");

    let mut local = local_for(&forge, "");
    local.start().await;
    assert!(refusal(&mut local).contains("already running with muster.toml"));
}

#[tokio::test]
async fn a_runner_program_that_is_not_on_path_is_a_warning() {
    let forge = forge_with_a_job(Kind::Gitea);
    let mut local = local_for(&forge, "");
    fs::remove_file(local.home().join("bin/gitea-runner")).unwrap();
    local.start().await;
    assert!(local.log().contains(r#""WARN","message":"gitea-runner is not on PATH"#));
}

#[tokio::test]
async fn a_task_inherits_no_secret_and_the_users_aws_settings_are_not_used() {
    let forge = forge_with_a_job(Kind::Gitea);
    let mut local = local_for(&forge, "environment = { GREETING = 'hello' }");
    local.command.env("AWS_ENDPOINT_URL", "http://127.0.0.1:1").env("AWS_SECRET_ACCESS_KEY", "users-own-key");
    let environment = log_of_a_task_that_runs("env", &mut local).await;
    assert!(environment.contains("GREETING=hello"), "{environment}");
    for secret in [TOKEN, WEBHOOK_SECRET, "users-own-key"] {
        assert!(!environment.contains(secret), "{environment}");
    }
}

#[tokio::test]
async fn the_configs_certificate_authority_is_trusted_by_muster_and_its_tasks() {
    let forge = forge_with_a_job(Kind::Gitea);
    let rcgen::CertifiedKey { cert, signing_key } =
        rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let key = signing_key.serialize_der().try_into().unwrap();
    let tls =
        ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    let tls = tls.unwrap().with_no_client_auth().with_single_cert(vec![cert.der().clone()], key);
    let tls = tokio_rustls::TlsAcceptor::from(Arc::new(tls.unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let behind = forge.url().replace("http://", "");
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let client = tls.accept(client);
            let forge = TcpStream::connect(behind.clone());
            tokio::spawn(async {
                tokio::io::copy_bidirectional(&mut client.await?, &mut forge.await?).await
            });
        }
    });

    let mut local = Local::for_forge(Kind::Gitea, &url, TOKEN, &[REPO], "[stack]\nca_file = 'ca.pem'");
    fs::write(local.home().join("ca.pem"), cert.pem()).unwrap();
    let trusted = log_of_a_task_that_runs(r#"head -n 3 "$SSL_CERT_FILE""#, &mut local).await;
    assert!(trusted.contains(cert.pem().lines().nth(1).unwrap()), "{trusted}");
}

#[tokio::test]
async fn a_signal_ends_its_tasks_and_removes_their_registrations() {
    for (kind, signal) in KINDS.into_iter().zip([Signal::SIGINT, Signal::SIGTERM]) {
        let forge = forge_with_a_job(kind);
        let mut local = local_for(&forge, "");
        local.set_job_time(Duration::from_secs(600));
        local.start().await;
        until_job_is(JobState::Running, &forge).await;

        assert!(local.stop(signal).await.success());
        assert_eq!(registrations(&forge), 0);
        let [log] = &local.task_logs()[..] else { panic!("there was more than one task") };
        assert!(log.ends_with("muster: stopped by a signal\n"), "{log}");
    }
}

#[tokio::test]
async fn without_a_terminal_a_hang_up_ends_no_job() {
    let forge = forge_with_a_job(KINDS[0]);
    let mut local = local_for(&forge, "");
    local.set_job_time(Duration::from_secs(2));
    local.start().await;
    until_job_is(JobState::Running, &forge).await;

    local.signal(Signal::SIGHUP);
    let ended = muster_e2e::world::eventually(async || local.logged("task stopped").pop()).await;
    assert_eq!(ended.unwrap()["cause"], "RanJob");
}

#[tokio::test]
async fn what_a_killed_run_left_is_removed_by_the_next_and_by_nobody_else() {
    let forge = forge_with_a_job(Kind::Gitea);
    // The runner is registered, and Muster dies before it has a task.
    forge.faults().inject("/Register", 1, Fault::LoseReply);
    forge.faults().inject("DELETE ", usize::MAX, Fault::Hang);
    forge.faults().inject("/Register", usize::MAX, Fault::Hang);
    let mut ours = local_for(&forge, "");
    ours.start().await;
    eventually(async || (registrations(&forge) == 1).then_some(())).await.expect("a registration");
    ours.stop(Signal::SIGKILL).await;
    let run = forge.with(|forge, _| forge.jobs().next().unwrap().run);
    forge.with(|forge, now| forge.cancel(run, now));
    forge.faults().clear();

    let mut theirs = local_for(&forge, "");
    theirs.start().await;
    eventually(async || theirs.logged("scanned").pop()).await.expect("a scan");
    assert_eq!(registrations(&forge), 1);

    ours.start().await;
    eventually(async || (registrations(&forge) == 0).then_some(())).await.expect("its removal");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn musters_own_environment_shows_no_secret_and_its_process_stays_the_same() {
    let forge = forge_with_a_job(Kind::Gitea);
    let mut local = local_for(&forge, "");
    local.command.env("GITEA_TOKEN", TOKEN).env("GREETING", "hello");
    local.start().await;
    until_job_is(JobState::Done(Conclusion::Success), &forge).await;

    match fs::read_to_string(format!("/proc/{}/environ", local.pid())) {
        // Only root may read the process's environment at all.
        Ok(environment) => {
            assert!(environment.contains("GREETING=hello"), "{environment}");
            assert!(!environment.contains(TOKEN) && !environment.contains(WEBHOOK_SECRET), "{environment}");
        }
        Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::PermissionDenied),
    }
}

#[tokio::test]
async fn its_aws_stand_ins_answer_no_other_process() {
    let forge = forge_with_a_job(Kind::Gitea);
    let mut local = local_for(&forge, "");
    local.start().await;
    until_job_is(JobState::Done(Conclusion::Success), &forge).await;

    let url = local.logged("listening")[0]["embedded_aws"].as_str().unwrap().to_owned();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let call = |target: &str| client.post(&url).header("x-amz-target", target).body("{}");
    for (request, refusal) in [
        (client.get(format!("{url}/muster?list-type=2")), "InvalidAccessKeyId"),
        (call("DynamoDB_20120810.Query"), "UnrecognizedClientException"),
        (call("AmazonEC2ContainerServiceV20141113.RunTask"), "UnrecognizedClientException"),
    ] {
        let signature =
            "AWS4-HMAC-SHA256 Credential=embedded/20270104/us-east-1/s3/aws4_request, Signature=0";
        let reply = request.header("authorization", signature).send().await.unwrap().text().await.unwrap();
        assert!(reply.contains(refusal), "{reply}");
    }
}
