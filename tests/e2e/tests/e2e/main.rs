//! One binary for all end-to-end tests, so that it is linked once.

mod aws_stand_ins;
mod capacity;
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
mod operator;
mod paging;
mod payloads;
mod real_gitea;
mod secrecy;
mod stack;
mod stack_ministack;
mod stack_policy;
mod start_script;
mod store_contract;
