//! Text in aligned columns, with no rules and no trailing space.

use comfy_table::{Table, presets};

/// The rows, or nothing at all if there are none.
pub fn columns<Row: Into<Vec<String>>>(rows: impl IntoIterator<Item = Row>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows.into_iter().map(Into::<Vec<String>>::into));
    if table.is_empty() {
        return String::new();
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.lines().map(|line| format!("{}\n", line.trim_end())).collect()
}

/// The rows under a header.
pub fn table<Row: Into<Vec<String>>>(
    header: &[&str],
    rows: impl IntoIterator<Item = Row>,
) -> String {
    let header: Vec<String> = header.iter().map(|&title| title.to_owned()).collect();
    columns([header].into_iter().chain(rows.into_iter().map(Into::into)))
}

/// A column of labels and a column of values.
pub fn labelled<'a>(rows: impl IntoIterator<Item = (&'a str, String)>) -> String {
    columns(rows.into_iter().map(|(label, value)| [label.to_owned(), value]))
}

/// Each line of `text`, two spaces further in.
pub fn indented(text: &str) -> String {
    text.lines().map(|line| format!("  {line}\n")).collect()
}

/// The sections that have any text, with a blank line between them.
pub fn paragraphs(sections: impl IntoIterator<Item = String>) -> String {
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}
