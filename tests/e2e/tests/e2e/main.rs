//! One binary for all end-to-end tests, so that it is linked once.

/// Makes two tests of each clause of a port's contract: one on the AWS adapter, and one in the simulation.
macro_rules! for_both {
    ($on_aws:ident, $in_the_simulation:ident, $($clause:ident),* $(,)?) => {
        mod aws {
            $(#[tokio::test]
            async fn $clause() {
                super::$clause(super::$on_aws()).await;
            })*
        }

        mod simulated {
            $(#[test]
            fn $clause() {
                super::$in_the_simulation(super::$clause);
            })*
        }
    };
}

mod aws_errors;
mod aws_stand_ins;
mod capacity;
mod compute_contract;
mod connect_gitea;
mod connect_github;
mod demo;
mod deploy;
mod doctor;
mod functions;
mod gitea_harness;
mod gitea_life;
mod github_stand_in;
mod init;
mod intake;
mod launch;
mod life_cycle;
mod local;
mod microvms;
mod operator;
mod paging;
mod payloads;
mod real_gitea;
mod real_jobs;
mod secrecy;
mod stack;
mod stack_ministack;
mod stack_policy;
mod start_script;
mod store_contract;
mod stored_formats;
mod takeover;
