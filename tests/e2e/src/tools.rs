//! Where the checkout and the tools from `tests/tools/install` are.

use std::path::{Path, PathBuf};

/// Returns the root of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is in tests/e2e")
}

/// Returns the path of an installed program, such as `gitea`, `node`, `busybox`, `sam` or `cargo-lambda`.
pub fn path(program: &str) -> PathBuf {
    installed(program, &["bin", "venv/bin", "runner/lib/actions-runner/bin"])
}

/// Returns the path of an npm package or of something in it, such as `@octokit/openapi/generated`.
pub fn node_module(name: &str) -> PathBuf {
    installed(name, &["node_modules"])
}

fn installed(name: &str, directories: &[&str]) -> PathBuf {
    directories
        .iter()
        .map(|directory| root().join(".tools").join(directory).join(name))
        .find(|path| path.exists())
        .unwrap_or_else(|| panic!("{name} is not installed: run tests/tools/install"))
}
