//! Config errors that name the file, the line and the key.

use std::fmt;

use toml::de::DeTable;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub struct ConfigError {
    pub file: String,
    pub line: usize,
    /// The key is empty for a syntax error outside any key.
    pub key: String,
    pub message: String,
}

impl ConfigError {
    pub(super) fn in_toml(file: &str, text: &str, key: Option<String>, error: &toml::de::Error) -> Self {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        let source = text.lines().nth(line - 1).unwrap_or_default();
        let key_on_line =
            || source.split_once('=').map(|(key, _)| key.trim()).filter(|key| !key.contains(' '));
        let key = key.or_else(|| key_on_line().map(String::from)).unwrap_or_default();
        let mut message = error.message().to_owned();
        if source.contains(['“', '”', '‘', '’']) {
            message.push_str("; replace the curly quotes on this line with straight ones");
        } else if source.contains('\u{a0}') {
            message.push_str("; replace the no-break space on this line with a plain one");
        } else if source.contains('\r') {
            message = "its lines end in a carriage return alone; save it with LF or CRLF line ends".into();
        } else if source.starts_with("```") {
            message = "this is a Markdown fence; remove it and the one at the end".into();
        } else if key.ends_with(".secrets") && message.starts_with("invalid type") {
            // The message leaves the value out, in case it is the secret itself.
            message = "write it like { NPM_TOKEN = \"arn:aws:secretsmanager:...\" }".into();
        } else if message.starts_with("unknown field")
            && ["token", "secret", "private_key"].iter().any(|word| key.ends_with(word))
        {
            message = "secrets do not go in this file; store them with `muster connect`".into();
        }
        Self { file: file.into(), line, key, message }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}: ", self.file, self.line)?;
        if !self.key.is_empty() {
            write!(f, "{}: ", self.key.escape_debug())?;
        }
        f.write_str(&self.message)
    }
}

/// A setting that parses but cannot work, before its line is known.
#[derive(Debug)]
pub(super) struct Problem {
    path: Vec<String>,
    pub message: String,
}

impl Problem {
    pub fn at(key: &str, message: impl Into<String>) -> Self {
        Self { path: key.split_terminator('.').map(String::from).collect(), message: message.into() }
    }

    pub fn under(mut self, section: &str, name: &str) -> Self {
        self.path.splice(0..0, [section.to_owned(), name.to_owned()]);
        self
    }

    /// Returns an error that points at the key's line or, if the file leaves the key out, at its section.
    pub fn locate(self, file: &str, text: &str) -> ConfigError {
        let document = DeTable::parse(text).ok();
        let mut table = document.as_ref().map(toml::Spanned::get_ref);
        let mut offset = 0;
        for part in &self.path {
            let Some(entries) = table else { break };
            // The names of sections are in lower case once they are resolved.
            let exact = entries.iter().find(|(key, _)| key.get_ref() == part);
            let in_any_case = || entries.iter().find(|(key, _)| key.get_ref().eq_ignore_ascii_case(part));
            let Some((key, value)) = exact.or_else(in_any_case) else { break };
            offset = key.span().start;
            table = value.get_ref().as_table();
        }
        ConfigError {
            file: file.into(),
            line: line_at(text, offset),
            key: self.path.join("."),
            message: self.message,
        }
    }
}

/// Returns a problem at `key` unless `holds` is true.
pub(super) fn require(holds: bool, key: &str, message: impl Into<String>) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err(Problem::at(key, message)) }
}

fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
}
