//! Finds where a key stands in the text of a job file.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use toml::de::DeTable;

use super::{Syntax, keys::TABLES};

/// The byte offset of each top-level key, and of each key in the tables. A name that is used in
/// both places, or in two tables, does not occur in a valid job file.
pub(super) fn key_offsets(text: &str, syntax: Syntax) -> BTreeMap<String, usize> {
    match syntax {
        Syntax::Toml => toml_offsets(text),
        Syntax::Json => json_offsets(text),
    }
}

fn toml_offsets(text: &str) -> BTreeMap<String, usize> {
    let Ok(root) = DeTable::parse(text) else { return BTreeMap::new() };
    let root = root.get_ref();
    let tables = root.values().filter_map(|value| value.get_ref().as_table());
    let keys = root.keys().chain(tables.flat_map(DeTable::keys));
    keys.map(|key| (key.get_ref().to_string(), key.span().start)).collect()
}

/// serde_json gives no spans, but a raw value is a slice of the text, which shows where it starts.
fn json_offsets(text: &str) -> BTreeMap<String, usize> {
    let members = |object| -> BTreeMap<String, &RawValue> {
        serde_json::from_str(object).unwrap_or_default()
    };
    let mut values = members(text);
    for table in TABLES {
        if let Some(&table) = values.get(table) {
            values.extend(members(table.get()));
        }
    }
    let offset = |value: &RawValue| value.get().as_ptr().addr() - text.as_ptr().addr();
    values.into_iter().map(|(key, value)| (key, offset(value))).collect()
}
