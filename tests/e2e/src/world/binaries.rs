//! The built programs. A stale one is refused, because Cargo does not rebuild other packages for a test.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, fs};

const BUILD: &str = "cargo build --workspace --all-targets";

pub fn muster() -> PathBuf {
    beside_the_test("muster")
}

pub fn stand_in_runner() -> PathBuf {
    beside_the_test("stand-in-runner")
}

/// Returns a function's program: cargo-lambda's build in `$MUSTER_FUNCTIONS_DIR`, or else Cargo's build.
pub fn function(name: &str) -> PathBuf {
    let Some(directory) = env::var_os("MUSTER_FUNCTIONS_DIR") else { return beside_the_test(name) };
    let command = format!("cargo lambda build --release -p {name} --lambda-dir \"$MUSTER_FUNCTIONS_DIR\"");
    // cargo-lambda moves the program, and leaves its list of sources under the name of the platform.
    let platforms = fs::read_dir(profile().parent().unwrap()).unwrap().flatten();
    let lists = platforms.map(|platform| platform.path().join(format!("release/{name}.d")));
    let newest = lists.chain([profile().join(format!("{name}.d"))]).max_by_key(|list| modified(list));
    fresh(&Path::new(&directory).join(name).join("bootstrap"), &newest.unwrap(), &command)
}

fn beside_the_test(name: &str) -> PathBuf {
    let program = profile().join(name);
    fresh(&program, &program.with_extension("d"), BUILD)
}

/// Returns the profile's directory, such as `target/debug`. Cargo keeps each test under `build` in there.
fn profile() -> PathBuf {
    let test = env::current_exe().unwrap();
    test.ancestors().find(|directory| directory.ends_with("build")).and_then(Path::parent).unwrap().into()
}

fn fresh(program: &Path, dep_info: &Path, command: &str) -> PathBuf {
    if let Err(why) = check(program, dep_info) {
        panic!("{why}: run `{command}`");
    }
    program.canonicalize().unwrap()
}

/// Fails if `program` is missing or older than a source in `dep_info`, the Make rule that Cargo writes.
fn check(program: &Path, dep_info: &Path) -> Result<(), String> {
    let built = modified(program).ok_or_else(|| format!("there is no {}", program.display()))?;
    let rule = fs::read_to_string(dep_info).unwrap_or_default();
    let (_, sources) = rule.split_once(": ").ok_or_else(|| {
        format!("{} does not list the sources of {}", dep_info.display(), program.display())
    })?;
    let sources = sources.replace("\\ ", "\0");
    let mut sources = sources.split_whitespace().map(|source| source.replace('\0', " "));
    match sources.find(|source| modified(Path::new(source)).is_none_or(|changed| changed > built)) {
        Some(source) => Err(format!("{source} has changed since {} was built", program.display())),
        None => Ok(()),
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_program_is_refused_unless_it_is_newer_than_every_source() {
        let directory = tempfile::tempdir().unwrap();
        let [program, dep_info, first, second] =
            ["program", "program.d", "main.rs", "with space.rs"].map(|name| directory.path().join(name));
        let write_at = |path: &Path, seconds| {
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            fs::File::create(path).unwrap().set_modified(time).unwrap();
        };
        let refusal = || check(&program, &dep_info).unwrap_err();
        assert!(refusal().starts_with("there is no"));
        write_at(&program, 20);
        assert!(refusal().contains("does not list"));

        let [target, main, spaced] =
            [&program, &first, &second].map(|path| path.display().to_string().replace(' ', "\\ "));
        fs::write(&dep_info, format!("{target}: {main} {spaced}\n")).unwrap();
        write_at(&first, 10);
        write_at(&second, 10);
        assert_eq!(check(&program, &dep_info), Ok(()));
        write_at(&second, 30);
        assert!(refusal().contains("with space.rs has changed"));
        fs::remove_file(&first).unwrap();
        assert!(refusal().contains("main.rs has changed"));
    }
}
