use super::*;

#[test]
fn a_transferred_repository_takes_its_jobs_along_and_its_name_can_be_reused() {
    for (kind, api) in [(Kind::GitHub, ""), (Kind::Gitea, "/api/v1")] {
        let mut forge = forge(kind);
        let (_, job) = push_one(&mut forge, 0);
        let id = forge.job(job).unwrap().repo;
        forge.transfer_repo(REPO, "rival");

        let by_name = format!("GET {api}/repos/{REPO}");
        assert_eq!(call(&mut forge, &by_name, 1).status, 301);
        let by_id = call(&mut forge, &format!("GET {api}/repositories/{id}"), 1);
        assert_eq!(by_id.body["full_name"], "rival/widgets");
        let runners = ["acme", "rival"].map(|owner| forge.add_runner(owner, "a", &["linux"]));
        assert_eq!(runners.map(|runner| forge.fetch(runner, at(2))), [Ok(None), Ok(Some(job))]);

        let successor = forge.add_repo(REPO);
        assert_eq!(call(&mut forge, &by_name, 3).body["id"], successor);
    }
}

#[test]
fn a_repository_made_public_shows_in_the_public_list_and_voids_its_etag() {
    let mut github = forge(Kind::GitHub);
    let mut gitea = forge(Kind::Gitea);
    let line = format!("GET /repos/{REPO}");
    let before = call(&mut github, &line, 0);
    for forge in [&mut github, &mut gitea] {
        forge.add_repo("acme/secret");
        forge.set_private(REPO, false);
    }

    assert_eq!(
        send(&mut github, &line, &[("if-none-match", before.header("etag"))], Value::Null, 1).status,
        200
    );
    assert_eq!(call(&mut github, "GET /orgs/acme/repos?type=public", 1).body.as_array().unwrap().len(), 1);
    assert_eq!(call(&mut gitea, "GET /api/v1/repos/search?is_private=false", 1).count("data"), 1);
}

#[test]
fn a_runner_group_can_keep_public_repositories_off_its_runners() {
    let mut forge = forge(Kind::GitHub);
    forge.settings.group_admits_public = false;
    forge.set_private(REPO, false);
    let (_, job) = push_one(&mut forge, 0);

    let group = call(&mut forge, "GET /orgs/acme/actions/runner-groups/1", 1);
    assert_eq!(group.body["allows_public_repositories"], false);
    let runners = ["acme", REPO].map(|scope| forge.add_runner(scope, "a", &["linux"]));
    assert_eq!(runners.map(|runner| forge.fetch(runner, at(2))), [Ok(None), Ok(Some(job))]);
}
