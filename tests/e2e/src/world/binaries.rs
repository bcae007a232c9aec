//! Where the built programs are. Cargo builds none of another package's for a test.

use std::env;
use std::path::{Path, PathBuf};

pub fn muster() -> PathBuf {
    beside_the_test("muster", "muster")
}

pub fn stand_in_runner() -> PathBuf {
    beside_the_test("stand-in-runner", "muster-e2e")
}

/// `muster-webhook` or `muster-reconciler`: cargo-lambda's build in `$MUSTER_FUNCTIONS_DIR`, or else Cargo's.
pub fn function(name: &str) -> PathBuf {
    match env::var_os("MUSTER_FUNCTIONS_DIR") {
        Some(directory) => built(
            &Path::new(&directory).join(name).join("bootstrap"),
            &format!("cargo lambda build --release -p {name} --lambda-dir \"$MUSTER_FUNCTIONS_DIR\""),
        ),
        None => beside_the_test(name, name),
    }
}

fn beside_the_test(name: &str, package: &str) -> PathBuf {
    let test = env::current_exe().unwrap();
    let profile = test.ancestors().skip(1).find(|directory| !directory.ends_with("deps")).unwrap();
    built(&profile.join(name), &format!("cargo build -p {package}"))
}

fn built(path: &Path, command: &str) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| panic!("there is no {}: run `{command}`", path.display()))
}
