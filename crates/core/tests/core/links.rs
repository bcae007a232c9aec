use muster_core::link::Link;

use crate::github_with;

fn parse(url: &str) -> Result<(String, String, Option<u64>, Option<u64>), String> {
    let config = github_with(
        "[forges.gitea]\nkind = \"gitea\"\nurl = \"https://example.com:3000/git\"\nrepos = \
         [\"*\"]\n[pools.a]\nforge = \"gitea\"\nlabels = [\"a\"]",
    );
    Link::parse(&config, url).map(|link| (link.forge, link.repo.into(), link.run, link.job))
}

#[test]
fn addresses_are_read_as_browsers_show_them() {
    for (url, forge, run, job) in [
        (
            "https://github.com/Acme/Widgets/actions/runs/12/job/34?pr=5#step:2:1",
            "github",
            Some(12),
            Some(34),
        ),
        (" github.com/acme/widgets/actions/runs/12/\n", "github", Some(12), None),
        ("https://github.com/acme/widgets/actions/runs/12/attempts/2", "github", Some(12), None),
        ("https://github.com/acme/widgets/runs/34?check_suite_focus=true", "github", None, Some(34)),
        ("https://www.github.com/acme/widgets/pull/5/checks?check_run_id=34", "github", None, Some(34)),
        ("<https://example.com:3000/git/acme/widgets/actions/runs/12/jobs/0>", "gitea", Some(12), Some(0)),
    ] {
        assert_eq!(parse(url), Ok((forge.into(), "acme/widgets".into(), run, job)), "{url}");
    }
}

#[test]
fn another_host_or_page_is_refused_with_advice() {
    for url in [
        "https://github.com.example.org/acme/widgets/actions/runs/1",
        "https://github.com@example.org/a/b/actions/runs/1",
        "https://example.com:3000/gitx/a/b/actions/runs/1",
    ] {
        assert!(parse(url).unwrap_err().contains("is not on a forge of this stack"), "{url}");
    }
    for url in [
        "https://github.com/acme/widgets/pull/5",
        "https://github.com/acme",
        "https://github.com/a%2F../b/actions/runs/1",
        "",
    ] {
        assert!(parse(url).unwrap_err().contains("copy it from the browser"), "{url}");
    }
}
