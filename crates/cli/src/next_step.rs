//! Commands that the user is told to run.

use std::path::Path;

use crate::config_file;

/// Returns a command such as `muster connect`, with `--config` unless the file is the default one.
pub fn command(words: &str, config: &Path) -> String {
    if config == Path::new(config_file::DEFAULT) {
        format!("muster {words}")
    } else {
        format!("muster {words} --config {}", quoted(config))
    }
}

/// Returns ` --NAME VALUE` if the user gave that flag, and otherwise an empty string.
pub fn flag(name: &str, value: &Option<String>) -> String {
    value.as_ref().map(|value| format!(" --{name} {}", quoted(value.as_ref()))).unwrap_or_default()
}

/// Quotes a path as one word of a shell command.
pub fn quoted(path: &Path) -> String {
    let text = crate::terminal::plain(&path.to_string_lossy());
    // Only a NUL cannot be quoted, and `plain` has replaced it.
    shlex::try_quote(&text).unwrap_or_default().into_owned()
}
