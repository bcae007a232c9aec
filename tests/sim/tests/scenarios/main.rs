//! Faults that dispatchers are known to meet, each played against the real engine in virtual time.
//! `SEED` in the environment plays them with other latencies and boot times.

mod access;
mod breakers;
mod busy_runners;
mod capacity;
mod clocks;
mod discovery;
mod events;
mod leftovers;
mod replacement;
mod reports;
mod scale;
mod scene;
mod warmth;
mod withheld;
