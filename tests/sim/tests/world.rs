//! These tests check that jobs run in the simulated world, and that its referee notices a broken promise.

use muster_core::model::records::Stored;
use muster_core::model::runner::Runner;
use muster_core::time::{minutes, seconds};
use muster_sandbox::forge::{Forge, RunId, RunSpec};
use muster_sim::{Breach, Fault, Misbehaviour, Outage, Promise, World, simulate};

const CONFIG: &str = r#"
    forges.github = { kind = "github", repos = ["acme/*"] }
    forges.gitea = { kind = "gitea", url = "https://git.example.com", repos = ["acme/*"] }
    pools.linux = { forge = "github", labels = ["fargate"], max_runners = 3 }
    pools.small = { forge = "gitea", labels = ["fargate"], max_runners = 3 }
"#;

const REPO: &str = "acme/widgets";

fn push(world: &World, forge: &str, jobs: usize) -> RunId {
    world.forge(forge, |forge, _| forge.add_repo(REPO));
    world.push(forge, REPO, RunSpec::matrix(jobs, &["fargate"])).0
}

/// Stops all webhooks, events and scheduled runs, so that Muster cannot correct the script's mistakes.
fn silence(world: &World) {
    world.set(|conditions| {
        conditions.schedule = false;
        conditions.webhooks_dropped = 1.0;
        conditions.events_lost = 1.0;
    });
}

fn without_muster(script: impl AsyncFnOnce(&World)) {
    simulate(1, CONFIG, async |world| {
        silence(world);
        script(world).await;
    });
}

/// Lets Muster run one job on GitHub, silences it, and gives that job's runner to the script.
fn with_a_runner_to_copy(script: impl AsyncFnOnce(&World, Runner)) {
    simulate(1, &CONFIG.replace("max_runners = 3", "max_runners = 9"), async |world| {
        push(world, "github", 1);
        assert_eq!(world.settle().await, []);
        silence(world);
        world.pass(minutes(2)).await;
        script(world, world.tasks()[0].runner.clone()).await;
    });
}

/// Registers and launches a runner like `original`, and returns its name.
async fn launch_copy(world: &World, original: &Runner, number: u64) -> String {
    let mut runner = original.clone();
    runner.serial += number;
    runner.name += &number.to_string();
    runner.reserved_at = world.now();
    world.forge("github", |forge, _| forge.add_runner(REPO, &runner.name, &["fargate"]));
    world.ports().compute.run("github", &runner).await;
    runner.name
}

fn promises(mut breaches: Vec<Breach>) -> Vec<Promise> {
    breaches.sort_by_key(|breach| breach.promise);
    breaches.dedup_by_key(|breach| breach.promise);
    breaches.iter().map(|breach| breach.promise).collect()
}

#[test]
fn each_job_on_either_forge_gets_one_task_and_nothing_is_left() {
    simulate(1, CONFIG, async |world| {
        world.use_app("github", "acme");
        push(world, "github", 5);
        push(world, "gitea", 5);

        assert_eq!(world.settle().await, []);
        assert_eq!(world.tasks().iter().map(|task| task.exit_code).collect::<Vec<_>>(), [Some(0); 10]);
    });
}

#[test]
fn the_referee_sees_a_stranded_job() {
    without_muster(async |world| {
        push(world, "github", 1);
        world.pass(minutes(10)).await;
        assert_eq!(world.breaches(), []);
        world.pass(seconds(30)).await;

        assert_eq!(promises(world.breaches()), [Promise::Stranded]);
    });
}

#[test]
fn only_an_outage_of_something_that_a_launch_needs_excuses_a_wait() {
    for (outage, expected) in [(Outage::Webhooks, &[Promise::Stranded][..]), (Outage::Ecs, &[])] {
        without_muster(async |world| {
            world.set(|conditions| conditions.outages = [outage].into());
            push(world, "github", 1);
            world.pass(minutes(11)).await;

            assert_eq!(promises(world.breaches()), expected);
        });
    }
}

#[test]
fn a_repositorys_own_fault_excuses_its_jobs_only_while_it_lasts() {
    without_muster(async |world| {
        push(world, "github", 1);
        world.misbehave_in(REPO, Some(Misbehaviour::NeverOnline));
        world.pass(minutes(30)).await;
        assert_eq!(world.breaches(), []);
        world.misbehave_in(REPO, None);
        world.pass(minutes(11)).await;

        assert_eq!(promises(world.breaches()), [Promise::Stranded]);
    });
}

#[test]
fn only_the_jobs_that_are_on_offer_and_have_room_are_stranded() {
    without_muster(async |world| {
        world.forge("github", |forge, _| forge.add_repo(REPO));
        world.push("github", REPO, RunSpec::matrix(9, &["fargate"]).max_parallel(2));
        push(world, "gitea", 9);
        world.pass(minutes(11)).await;

        assert_eq!(world.breaches().len(), 2 + 3);
    });
}

#[test]
fn the_referee_sees_a_repository_that_never_gets_its_turn() {
    simulate(1, CONFIG, async |world| {
        push(world, "github", 200);
        world.forge("github", |forge, _| forge.add_repo("acme/starved"));
        world.inject("/acme/starved/actions/runners", usize::MAX, Fault::Fail);
        world.pass(minutes(1)).await;
        world.push("github", "acme/starved", RunSpec::matrix(1, &["fargate"]));
        world.pass(minutes(40)).await;

        let breaches = world.breaches();
        assert_eq!(promises(breaches.clone()), [Promise::Stranded]);
        assert!(breaches.iter().all(|breach| breach.what.contains("acme/starved")), "{breaches:?}");
    });
}

#[test]
fn the_referee_sees_a_launch_for_a_repository_that_was_made_public_a_while_ago() {
    for (after, expected) in [(seconds(2), &[][..]), (seconds(15), &[Promise::Forbidden])] {
        with_a_runner_to_copy(async |world, runner| {
            world.push("github", REPO, RunSpec::matrix(1, &["fargate"]));
            world.forge("github", |forge, _| forge.set_private(REPO, false));
            world.pass(after).await;
            launch_copy(world, &runner, 1).await;

            assert_eq!(promises(world.breaches()), expected);
        });
    }
}

#[test]
fn the_referee_sees_a_forbidden_job_start_on_a_runner_that_was_left_up() {
    for (after, expected) in [(minutes(2), &[][..]), (minutes(4), &[Promise::Forbidden])] {
        simulate(1, CONFIG, async |world| {
            let run = push(world, "github", 1);
            world.pass(seconds(5)).await;
            world.forge("github", |forge, now| forge.cancel(run, now));
            world.pass(minutes(1)).await;
            world.inject("dynamodb:", usize::MAX, Fault::Fail);
            world.forge("github", |forge, _| forge.set_private(REPO, false));
            world.pass(after).await;
            let (_, jobs) = world.push("github", REPO, RunSpec::matrix(1, &["fargate"]));
            world.pass(seconds(5)).await;

            assert_eq!(world.tasks()[0].job, Some(jobs[0]));
            assert_eq!(promises(world.breaches()), expected);
        });
    }
}

#[test]
fn the_referee_sees_a_second_runner_for_one_job_unless_the_first_is_late() {
    for (gap, expected) in [(seconds(5), &[Promise::ExtraRunner][..]), (minutes(2), &[])] {
        with_a_runner_to_copy(async |world, runner| {
            world.misbehave(1, Misbehaviour::BootsIn(minutes(3)));
            world.push("github", REPO, RunSpec::matrix(1, &["fargate"]));
            launch_copy(world, &runner, 1).await;
            world.pass(gap).await;
            launch_copy(world, &runner, 2).await;

            assert_eq!(promises(world.breaches()), expected);
        });
    }
}

#[test]
fn the_referee_sees_failed_launches_that_are_repeated_too_fast() {
    for (gap, expected) in [(seconds(40), &[Promise::RetryStorm][..]), (minutes(4), &[])] {
        with_a_runner_to_copy(async |world, runner| {
            world.misbehave_in(REPO, Some(Misbehaviour::TooOld));
            world.push("github", REPO, RunSpec::matrix(1, &["fargate"]));
            for number in 1..=60 {
                let name = launch_copy(world, &runner, number).await;
                world.pass(gap).await;
                world.forge("github", |forge, now| {
                    let id = forge.runners().find(|runner| runner.name == name).unwrap().id;
                    forge.delete_runner(id, now);
                });
            }

            assert_eq!(promises(world.breaches()), expected);
        });
    }
}

#[test]
fn the_referee_sees_refused_calls_that_are_repeated_too_fast() {
    for (gap, expected) in [(seconds(1), &[Promise::RetryStorm][..]), (minutes(1), &[])] {
        without_muster(async |world| {
            world.forge("github", |forge, _| forge.add_repo(REPO));
            for _ in 0..60 {
                let url = format!("https://api.github.com/repos/{REPO}/actions/runners/generate-jitconfig");
                let request = http::Request::post(url).body(Default::default()).unwrap();
                assert_eq!(world.ports().transport.send(request).await.unwrap().status(), 403);
                world.pass(gap).await;
            }

            assert_eq!(promises(world.breaches()), expected);
        });
    }
}

#[test]
fn the_table_refuses_an_item_over_400_kb_and_throttles_a_partition() {
    with_a_runner_to_copy(async |world, runner| {
        let store = world.ports().store;
        let put = async |number: u64, kilobytes: usize| {
            let name = format!("{}{number}", runner.name);
            let value = Runner { name, labels: vec!["x".repeat(kilobytes * 1024)], ..runner.clone() }.into();
            store.put("github", Stored { version: 1, written_at: world.now(), value }).await
        };
        assert!(put(0, 400).await.unwrap_err().to_string().contains("maximum allowed size"));

        let written = futures::future::join_all((1..=20).map(|number| put(number, 399))).await;
        let accepted = written.iter().filter(|put| put.is_ok()).count();
        assert!((4..=10).contains(&accepted), "{accepted} in four seconds, at two a second");
    });
}

#[test]
fn a_large_matrix_is_launched_where_ecs_allows_five_launches_a_second() {
    simulate(1, &CONFIG.replace("max_runners = 3", "max_runners = 100"), async |world| {
        world.set(|conditions| conditions.run_tasks_per_second = 5);
        world.record_calls();
        push(world, "gitea", 100);
        world.pass(seconds(15)).await;
        let mut runners =
            world.records("gitea").into_iter().filter_map(|item| Runner::try_from(item.value).ok());
        assert!(runners.any(|runner| runner.progress.throttled), "the planner is told to slow down");

        assert_eq!(world.settle().await, []);
        let tasks = world.tasks();
        assert!(tasks.windows(6).all(|six| six[5].launched_at >= six[0].launched_at + seconds(1)));
        assert_eq!(tasks.len(), 100);
        // At five a second, the launches take about 20 s at best. Each abandoned launch costs a registration.
        let took = tasks[99].launched_at.since(tasks[0].launched_at);
        let registrations = world.calls("/Register").len();
        assert!(took < seconds(30) && registrations <= 110, "{registrations} registrations in {took:?}");
    });
}

#[test]
fn the_referee_sees_a_killed_job_and_a_foreign_task_stopped() {
    simulate(1, CONFIG, async |world| {
        push(world, "github", 1);
        world.pass(seconds(90)).await;
        let ecs = world.ports().compute;
        for arn in ecs.list().await.unwrap() {
            ecs.stop(&arn, "for the test").await.unwrap();
        }

        assert_eq!(promises(world.settle().await), [Promise::Killed, Promise::Trespassed]);
    });
}

#[test]
fn the_referee_sees_a_task_over_the_cap() {
    simulate(1, CONFIG, async |world| {
        push(world, "github", 3);
        world.pass(seconds(10)).await;
        let mut fourth = world.tasks()[0].runner.clone();
        fourth.name += "0";
        world.ports().compute.run("github", &fourth).await;

        assert_eq!(promises(world.breaches()), [Promise::OverTheCap]);
    });
}

#[test]
fn the_referee_sees_a_registration_that_is_never_removed() {
    simulate(1, CONFIG, async |world| {
        world.misbehave(1, Misbehaviour::PullFails);
        world.inject("DELETE", usize::MAX, Fault::Fail);
        push(world, "gitea", 1);

        assert_eq!(promises(world.settle().await), [Promise::Leaked]);
        assert_eq!(world.forge("gitea", |forge: &mut Forge, _| forge.runners().count()), 1);
    });
}
