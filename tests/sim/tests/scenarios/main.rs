//! Each scenario plays a fault that dispatchers are known to meet against the real engine, in virtual time.
//! The environment variable `SEED` plays the scenarios with other latencies and boot times.

mod access;
mod blindness;
mod breakers;
mod busy_runners;
mod capacity;
mod clocks;
mod credentials;
mod discovery;
mod events;
mod leftovers;
mod microvms;
mod moves;
mod replacement;
mod reports;
mod scale;
mod scan_memory;
mod scan_turns;
mod scenario;
mod warmth;
mod withheld;
