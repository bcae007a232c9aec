//! The world itself: that jobs run in it, and that its referee notices a broken promise.

use muster_core::time::{minutes, seconds};
use muster_sandbox::forge::{Forge, RunSpec};
use muster_sim::{Breach, Misbehaviour, Mishap, Promise, World, simulate};

const CONFIG: &str = r#"
    forges.github = { kind = "github", repos = ["acme/*"] }
    forges.gitea = { kind = "gitea", url = "https://git.example.com", repos = ["acme/*"] }
    pools.linux = { forge = "github", labels = ["fargate"], max_runners = 3 }
    pools.small = { forge = "gitea", labels = ["fargate"], max_runners = 3 }
"#;

fn push(world: &World, forge: &str, jobs: usize) {
    world.forge(forge, |forge, _| forge.add_repo("acme/widgets"));
    world.push(forge, "acme/widgets", RunSpec::matrix(jobs, &["fargate"]));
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
        assert_eq!(world.tasks().iter().map(|task| task.exit_code()).collect::<Vec<_>>(), [Some(0); 10]);
    });
}

#[test]
fn the_referee_sees_a_stranded_job() {
    simulate(1, CONFIG, async |world| {
        world.set(|conditions| (conditions.schedule, conditions.webhooks_dropped) = (false, 1.0));
        push(world, "github", 1);
        world.pass(minutes(16)).await;

        assert_eq!(promises(world.breaches()), [Promise::Stranded]);
    });
}

#[test]
fn the_referee_sees_a_killed_job_and_a_foreign_task_stopped() {
    simulate(1, CONFIG, async |world| {
        push(world, "github", 1);
        world.pass(seconds(90)).await;
        let ecs = world.parts().compute;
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
        world.parts().compute.run("github", &fourth).await;

        assert_eq!(promises(world.breaches()), [Promise::OverTheCap]);
    });
}

#[test]
fn the_referee_sees_a_registration_that_is_never_removed() {
    simulate(1, CONFIG, async |world| {
        world.misbehave(1, Misbehaviour::PullFails);
        world.inject("DELETE", usize::MAX, Mishap::Fail);
        push(world, "gitea", 1);

        assert_eq!(promises(world.settle().await), [Promise::Leaked]);
        assert_eq!(world.forge("gitea", |forge: &mut Forge, _| forge.runners().count()), 1);
    });
}
