//! Stand-ins for AWS and GitHub that suit `samples/events`, for running the functions by hand.

use anyhow::{Context, Result};
use muster_e2e::stack::WEBHOOK;
use muster_e2e::world::World;

#[tokio::main]
async fn main() -> Result<()> {
    let path = std::env::args().nth(1).context("name the file to write the functions' variables to")?;
    let world = World::github().start();
    let variables = world.stack.environment(WEBHOOK).into_iter().chain(world.aws.environment(WEBHOOK));
    let lines: String = variables.map(|(name, value)| format!("{name}='{value}'\n")).collect();
    std::fs::write(&path, lines).with_context(|| format!("cannot write {path}"))?;
    println!("The stand-ins are up, and {path} points the functions at them. Ctrl-C ends them.");
    tokio::signal::ctrl_c().await?;
    Ok(())
}
