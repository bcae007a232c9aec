//! `muster prune`.

use http::StatusCode;
use muster_core::model::runner::RunnerNames;
use muster_core::time::Time;
use muster_e2e::world::{FORGE, LABEL, REPO, Runners, World};
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{Call, Limits};

use super::Operator;

#[tokio::test]
async fn prune_lists_asks_and_removes_only_offline_runners_that_are_meant() {
    let world = World::github().runners(Runners::Idle).start();
    let operator = Operator::of(&world);
    let ours = RunnerNames::new(&world.resources.deployment.id, FORGE).name(900, Time(0));
    world.forge.with(|forge, _| {
        forge.add_runner(REPO, &ours, &[LABEL]);
        forge.add_runner(REPO, "laptop", &[]);
        for number in 0..30 {
            forge.add_runner("acme", &format!("old-{number}"), &[]);
        }
        let online = forge.add_runner("acme", "old-but-online", &[]);
        forge.bring_online(online).unwrap();
    });
    world.push_job();
    world.until("one of ours is booting", |world| world.tasks().len() == 1).await;

    let unasked = operator.run(&["prune"]).await;
    unasked.assert_says(&[&ours, "Found 1 offline runner."]);
    assert!(unasked.code == 2 && unasked.errors.contains("--yes"));
    operator
        .run(&["prune", "--name", "*", "--dry-run"])
        .await
        .assert_says(&["Found 32 offline runners.", "Nothing was removed."]);
    operator.run(&["prune", "--yes"]).await.assert_says(&["Removed 1, 0 failed."]);

    world.forge.faults().inject(
        "DELETE",
        1,
        Fault::reply(StatusCode::FORBIDDEN, &[], r#"{"message":"Must have admin rights"}"#),
    );
    let output = operator.run(&["prune", "--name", "OLD-*", "--yes"]).await;
    output.assert_says(&[
        "Found 30",
        "Failed: old-",
        "DELETE",
        "answered 403",
        "Must have admin rights",
        "Removed 29, 1 failed.",
    ]);
    assert!(output.code == 1 && output.errors.contains("Removing: 24 of 30"));
    assert_eq!(world.registrations().len(), 4, "the booting one, the laptop, the online one and the failure");
}

#[tokio::test]
async fn a_list_that_the_credentials_may_not_read_is_named_and_not_taken_for_empty() {
    let world = World::github().start();
    let forbidden = Fault::reply(StatusCode::FORBIDDEN, &[], "{}");
    world.forge.faults().inject("/orgs/acme/actions/runners", usize::MAX, forbidden);
    let output = Operator::of(&world).run(&["prune", "--name", "old-*", "--dry-run"]).await;
    output.assert_says(&["Not searched: acme/*", "Found 0 offline runners"]);
    assert_eq!(output.code, 0);
}

#[tokio::test]
async fn a_long_search_leaves_launches_the_last_fifth_of_the_calls_and_says_what_it_left_out() {
    let world = World::github()
        .repos(&["acme/*"])
        .prepare(|forge| {
            (1..250).for_each(|number| _ = forge.add_repo(format!("acme/repo-{number}").as_str()));
            forge.add_runner("acme/repo-1", "old-1", &[]);
            forge.settings.limits = Some(Limits::per_hour(200));
        })
        .start();
    let output = Operator::of(&world).run(&["prune", "--name", "old-*", "--dry-run"]).await;
    let usage = world.forge.with(|forge, _| forge.usage().of(Call::ListRunners));
    let unread = format!("Could not list: {} of 251 scopes", 251 - usage.paid);
    output.assert_says(&["old-1", &unread, "kept for launches", "Found 1"]);
    assert!(output.code == 1 && usage.paid < 170 && usage.refused() == 0, "{usage:?}");
}
