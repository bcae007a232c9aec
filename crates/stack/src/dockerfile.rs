//! Reads a pool's `dockerfile`, and refuses one that could only fail its build.

use std::fs;
use std::path::Path;

use crate::Error;

/// Returns the file's text, with Unix line endings and no byte-order mark.
pub fn read(pool: &str, path: &Path) -> Result<String, Error> {
    let invalid = |problem: String| Error::Dockerfile { pool: pool.into(), path: path.into(), problem };
    let text = fs::read_to_string(path).map_err(|error| invalid(format!("cannot be read: {error}")))?;
    let text = String::from_iter(text.trim_start_matches('\u{feff}').lines().map(|line| format!("{line}\n")));
    check(&text).map_err(invalid)?;
    Ok(text)
}

/// Returns every word that could be the name of an image.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.lines().filter(|line| !is_comment(line));
    lines.flat_map(|line| line.split([' ', '\t', '=', ',', '"', '\'']))
}

fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with('#')
}

fn check(text: &str) -> Result<(), String> {
    let instructions = instructions(text);
    if !instructions.iter().any(|words| words[0].eq_ignore_ascii_case("FROM")) {
        return Err("has no FROM; give the path of a Dockerfile".into());
    }
    match instructions.iter().find(|words| reads_local_files(words)) {
        Some(words) => Err(format!(
            "has `{}`, but the image is built in AWS without the files beside it; write the file with RUN, \
             ADD it from a URL, or COPY it --from an image",
            words.join(" ").escape_debug()
        )),
        None => Ok(()),
    }
}

/// Returns the words of each instruction, without comments and here-documents.
fn instructions(text: &str) -> Vec<Vec<&str>> {
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !is_comment(line));
    let mut instructions = Vec::new();
    let mut words = Vec::new();
    while let Some(line) = lines.next() {
        words.extend(line.trim_end_matches('\\').split_whitespace());
        if line.ends_with('\\') {
            continue;
        }
        for end in words.iter().filter_map(|word| word.strip_prefix("<<")) {
            let end = end.trim_matches(['-', '"', '\'']);
            if lines.clone().any(|line| line == end) {
                lines.find(|line| *line == end);
            }
        }
        instructions.push(std::mem::take(&mut words));
    }
    instructions
}

fn reads_local_files(words: &[&str]) -> bool {
    let [instruction, arguments @ .., _destination] = words else { return false };
    let is_copy = ["COPY", "ADD"].iter().any(|name| instruction.eq_ignore_ascii_case(name));
    // A variable may hold a URL.
    let is_local = |word: &&str| {
        let word = word.trim_start_matches(['[', '"']);
        !word.is_empty()
            && !word.contains("://")
            && !["--", "<<", "$", "git@"].iter().any(|start| word.starts_with(start))
    };
    is_copy && !arguments.iter().any(|word| word.starts_with("--from")) && arguments.iter().any(is_local)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_instruction_that_needs_a_local_file_is_refused() {
        for (instruction, is_refused) in [
            ("COPY tools.sh /usr/local/bin/", true),
            ("copy --chmod=755 \\\n  # the tools\n  [\"a b\", \"/c\"]", true),
            ("ADD . /src", true),
            ("RUN <<EOF\necho\nEOF\nCOPY a b", true),
            ("RUN echo $((1 <<2))\nCOPY a b", true),
            ("COPY --from=golang:1 /usr/local/go /usr/local/go", false),
            ("ADD --checksum=sha256:00 https://example.com/a.tgz /opt/", false),
            ("COPY <<-'EOF' /etc/motd\nCOPY this text\nEOF", false),
            ("# COPY a b", false),
            ("RUN echo \\\n  COPY a b", false),
        ] {
            assert_eq!(check(&format!("FROM debian\n{instruction}\n")).is_err(), is_refused, "{instruction}");
        }
        assert!(check("# FROM debian\nRUN true\n").unwrap_err().contains("no FROM"));
    }
}
