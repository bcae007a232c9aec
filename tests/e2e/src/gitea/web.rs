//! What Gitea 1.25 offers only in its web UI.

use std::collections::BTreeMap;

use reqwest::RequestBuilder;
use reqwest::header::{COOKIE, SET_COOKIE};

use super::{ADMIN, Gitea, PASSWORD, send};

impl Gitea {
    /// Presses "Cancel" on a run's page.
    pub async fn cancel(&self, repo: &str, run: u64) {
        self.press(repo, run, "cancel").await;
    }

    /// Presses "Re-run all jobs" on a finished run's page.
    pub async fn rerun(&self, repo: &str, run: u64) {
        self.press(repo, run, "rerun").await;
    }

    async fn press(&self, repo: &str, run: u64, button: &str) {
        // A page's address has the run's number within its repository, not the run's id.
        let number = self.get(&format!("repos/{repo}/actions/runs/{run}")).await["run_number"].take();
        let page = format!("{}/{repo}/actions/runs/{number}", self.url());
        let login = format!("{}/user/login", self.url());

        let mut browser = Browser::default();
        browser.visit(self.http.post(&login).form(&[("user_name", ADMIN), ("password", PASSWORD)])).await;
        browser.visit(self.http.get(&page)).await;
        let form = [("_csrf", browser.cookies["_csrf"].clone())];
        let status = browser.visit(self.http.post(format!("{page}/{button}")).form(&form)).await;
        assert!(status.is_success(), "{button} on {page} answered {status}");
    }
}

#[derive(Default)]
struct Browser {
    cookies: BTreeMap<String, String>,
}

impl Browser {
    async fn visit(&mut self, request: RequestBuilder) -> reqwest::StatusCode {
        let cookies: Vec<_> = self.cookies.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let response = send(request.header(COOKIE, cookies.join("; "))).await;
        for header in response.headers().get_all(SET_COOKIE) {
            let cookie = header.to_str().unwrap().split(';').next().unwrap();
            let (name, value) = cookie.split_once('=').unwrap();
            self.cookies.insert(name.to_owned(), value.to_owned());
        }
        response.status()
    }
}
