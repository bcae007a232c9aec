use super::*;

fn on_offer(forge: &Forge, run: RunId) -> Vec<bool> {
    forge.run(run).unwrap().jobs.iter().map(|job| forge.job(*job).unwrap().is_on_offer()).collect()
}

fn run_one_job(forge: &mut Forge, second: i64) {
    let runner = forge.add_runner(REPO, "a", &["linux"]);
    assert!(forge.fetch(runner, at(second)).unwrap().is_some());
    forge.finish(runner, Conclusion::Success, at(second)).unwrap();
}

#[test]
fn github_announces_a_whole_matrix_and_releases_it_silently_within_max_parallel() {
    let mut forge = forge(Kind::GitHub);
    let run = forge.push(REPO, RunSpec::matrix(4, &["linux"]).max_parallel(2), at(0));
    assert_eq!(actions(&mut forge), ["queued"; 4]);
    assert_eq!(on_offer(&forge, run), [true, true, false, false]);

    run_one_job(&mut forge, 1);
    assert_eq!(actions(&mut forge), ["in_progress", "completed"]);
    assert_eq!(on_offer(&forge, run), [false, true, true, false]);
}

#[test]
fn a_concurrency_group_passes_to_the_next_run_of_its_repository() {
    let mut forge = forge(Kind::GitHub);
    forge.add_repo("acme/other");
    let spec = RunSpec::matrix(1, &["linux"]).concurrency("deploy");
    let runs = [REPO, REPO, REPO, "acme/other"].map(|repo| forge.push(repo, spec.clone(), at(0)));
    assert_eq!(runs.map(|run| on_offer(&forge, run)[0]), [true, false, false, true]);

    run_one_job(&mut forge, 1);
    assert_eq!(runs.map(|run| on_offer(&forge, run)[0]), [false, true, false, true]);
}

#[test]
fn gitea_ignores_max_parallel_and_concurrency() {
    let mut forge = forge(Kind::Gitea);
    let spec = RunSpec::matrix(2, &["linux"]).max_parallel(1).concurrency("deploy");
    let [_, second] = [0, 1].map(|second| forge.push(REPO, spec.clone(), at(second)));
    assert_eq!(on_offer(&forge, second), [true; 2]);
}

#[test]
fn the_jobs_of_a_run_that_failed_at_startup_stay_queued_and_go_to_nobody() {
    let mut forge = forge(Kind::GitHub);
    let (run, job) = push_one(&mut forge, 0);
    forge.fail_run_at_startup(run, at(1));
    forge.cancel(run, at(2));

    let runner = forge.add_runner(REPO, "a", &["linux"]);
    assert_eq!(forge.fetch(runner, at(3)), Ok(None));
    assert_eq!(forge.run(run).unwrap().status, RunStatus::Completed);
    assert_eq!(forge.job(job).unwrap().state, JobState::Queued);
}
