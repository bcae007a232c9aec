//! Tests of valid and invalid input from the forges and ECS. The random cases are seeded.

mod client;
mod deliveries;
mod pagers;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
