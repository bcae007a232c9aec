//! Escapes, formats and prints text for a terminal.

use std::fmt::Display;
use std::io::{IsTerminal, Write};

use comfy_table::{ContentArrangement, Table, presets};
pub use muster_core::text::count;

/// Whether a terminal would act on the character, or reorder the line for it.
fn acts(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes the characters that a terminal would act on, so that untrusted text is safe to show.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if acts(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Returns the width to wrap text to, which is 80 when the output is not a terminal.
pub fn width() -> u16 {
    console::Term::stdout().size_checked().map_or(80, |(_, columns)| columns.clamp(40, 120))
}

/// Escapes and wraps `text`, with `lead` before its first line and a hanging indent after that. A long word such as a
/// URL is never broken.
pub fn paragraph(lead: &str, text: &str) -> String {
    let hang = " ".repeat(console::measure_text_width(lead));
    let options = textwrap::Options::new(width().into())
        .initial_indent(lead)
        .subsequent_indent(&hang)
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(&plain(text), options)
}

/// Formats a table that fits the terminal, with every cell escaped.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_content_arrangement(ContentArrangement::Dynamic)
        .set_width(width())
        .set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.iter().map(|cell| plain(cell)).collect::<Vec<_>>()));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// Joins the first few of `names`, and says how many more there are.
pub fn some_of(names: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 3;
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// Returns one line of JSON, in which every character that a terminal would act on is escaped.
pub fn json(value: &impl serde::Serialize) -> anyhow::Result<String> {
    let escaped = |c: char| if acts(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() };
    Ok(serde_json::to_string(value)?.chars().map(escaped).collect())
}

/// Prints a line as `println!` does, but returns an error instead of panicking if the reader, such as `head`, has
/// gone.
pub fn print(text: &str) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// Prints a line of progress and ignores any error, so that the work goes on even if nobody reads it any more.
pub fn tell(text: &str) {
    print(text).ok();
}

/// Prints progress as `tell` does, wrapped as a paragraph.
pub fn say(text: &str) {
    tell(&paragraph("", text));
}

/// Whether there is somebody to ask, and a terminal to ask on.
pub fn can_ask() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}
