//! The built function binaries, under the Lambda Runtime API, with the stand-in for GitHub.

use muster_e2e::world::{Tally, World};

#[tokio::test]
async fn a_job_runs_by_webhook() {
    let world = World::github().built_functions().app().start();
    world.push_matrix(2);
    assert_eq!(world.finished().await, Tally::clean(2));
}
