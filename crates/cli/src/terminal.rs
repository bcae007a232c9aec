//! Text on its way to a terminal.

use std::fmt::Display;
use std::io::{IsTerminal, Write};

use comfy_table::{ContentArrangement, Table, presets};
pub use muster_core::text::count;

/// Whether a terminal would act on the character, or reorder the line for it.
fn acts(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Other people's text, made safe to show.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if acts(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// 80 when the output is not a terminal.
pub fn width() -> u16 {
    console::Term::stdout().size_checked().map_or(80, |(_, columns)| columns.clamp(40, 120))
}

/// `text` made plain and wrapped, hanging under `lead`. A long word such as a URL is never broken.
pub fn paragraph(lead: &str, text: &str) -> String {
    let hang = " ".repeat(console::measure_text_width(lead));
    let options = textwrap::Options::new(width().into())
        .initial_indent(lead)
        .subsequent_indent(&hang)
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(&plain(text), options)
}

/// Columns that fit the terminal, with every cell made plain.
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

/// The first few of `names`, and how many more there are.
pub fn some_of(names: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 3;
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// One line of JSON, in which nothing is left raw that a terminal would act on.
pub fn json(value: &impl serde::Serialize) -> anyhow::Result<String> {
    let escaped = |c: char| if acts(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() };
    Ok(serde_json::to_string(value)?.chars().map(escaped).collect())
}

/// Like `println!`, but a reader that has gone, such as `head`, is an error and no panic.
pub fn print(text: &str) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// For progress. The work goes on even if nobody reads it any more.
pub fn tell(text: &str) {
    print(text).ok();
}

/// The same, as a paragraph.
pub fn say(text: &str) {
    tell(&paragraph("", text));
}

/// Whether there is somebody to ask, and a terminal to ask on.
pub fn can_ask() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}
