//! An organisation's runner groups. Every id from 1 names one, and all have the same settings.

use serde_json::json;

use super::conditional;
use crate::forge::Forge;
use crate::forge::model::OwnerId;
use crate::forge::wire::{Answer, Incoming, Refusal};

const DEFAULT_GROUP: u64 = 1;

pub(super) fn get_runner_group(forge: &Forge, request: &Incoming, org: OwnerId, id: u64) -> Answer {
    let name = match id {
        0 => return Err(Refusal::not_found()),
        DEFAULT_GROUP => "Default".to_owned(),
        _ => format!("Group {id}"),
    };
    let login = &forge.owners[&org].login;
    let url = format!("{}/orgs/{login}/actions/runner-groups/{id}", forge.settings.base_url);
    let admits_public = forge.settings.group_admits_public;
    Ok(conditional(request, (id, admits_public), || {
        json!({
            "id": id, "name": name, "visibility": "all", "default": id == DEFAULT_GROUP, "inherited": false,
            "runners_url": format!("{url}/runners"), "allows_public_repositories": admits_public,
        })
    }))
}
