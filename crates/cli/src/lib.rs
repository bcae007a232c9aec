//! The commands of `muster`, one to a module. Each has clap `Args` and a `run` that returns the exit code:
//! 0 if all is well, 1 if the command worked and found something wrong. An error exits with 2.

pub mod check;
pub mod config_file;
pub mod connect;
pub mod demo;
pub mod deploy;
pub mod doctor;
pub mod embedded;
mod forge;
pub mod init;
pub mod local;
mod next_step;
pub mod operate;
mod site;
pub mod stack;
pub mod synth;
pub mod terminal;
