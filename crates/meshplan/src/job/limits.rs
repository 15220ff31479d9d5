//! Counts what a file holds before it is parsed, since a parser needs many times its size.

use mesh::{Diagnostic, MAX_NAME_BYTES, MAX_RANKS};

use super::Syntax;

/// The most keys, tables and lists. TOML's parser takes a kilobyte for a table.
const MAX_KEYS: usize = 50_000;
/// The most strings; and in TOML, whose parser holds every token, the most lines and list entries.
/// It leaves room for a list of 2^20 ranks.
const MAX_ITEMS: usize = 1_100_000;
/// The most text in strings, apart from the hosts. A name is copied a few times before it is checked.
const MAX_STRING_BYTES: usize = 4 << 20;

/// A limit that is passed, and the byte of the text where that happens.
pub(super) struct Excess {
    pub diagnostic: Diagnostic,
    pub offset: usize,
}

/// What the text has had so far.
#[derive(Default)]
struct Counts {
    /// Keys, tables and lists.
    keys: usize,
    strings: usize,
    string_bytes: usize,
    /// Commas and line ends.
    separators: usize,
    commas_in_list: u32,
}

pub(super) fn check(text: &str, syntax: Syntax) -> Result<(), Excess> {
    let bytes = text.as_bytes();
    let is_toml = syntax == Syntax::Toml;
    let mut counts = Counts::default();
    let mut in_hosts = false;
    let mut offset = 0;
    while let Some(&byte) = bytes.get(offset) {
        let mut len = 1;
        match byte {
            b',' => {
                counts.separators += 1;
                counts.commas_in_list += 1;
            }
            b'\n' => counts.separators += 1,
            b'[' => {
                counts.keys += 1;
                counts.commas_in_list = 0;
            }
            b']' => counts.commas_in_list = 0,
            b'{' => counts.keys += 1,
            b'=' | b':' => {
                counts.keys += 1;
                let key = text[..offset].trim_end().trim_end_matches(['"', '\'']);
                in_hosts = key.ends_with("hosts");
            }
            b'.' if is_toml => counts.keys += 1,
            b'#' if is_toml => len = text[offset..].find('\n').unwrap_or(text.len() - offset),
            b'"' | b'\'' => {
                len = string_len(&bytes[offset..]);
                counts.strings += 1;
                counts.string_bytes += if in_hosts { 0 } else { len };
            }
            _ => {
                offset += 1;
                continue;
            }
        }
        if let Some(diagnostic) = counts.excess(is_toml) {
            return Err(Excess { diagnostic, offset });
        }
        offset += len;
    }
    Ok(())
}

impl Counts {
    fn excess(&self, is_toml: bool) -> Option<Diagnostic> {
        let diagnostic = if self.keys > MAX_KEYS {
            Diagnostic::new(format!(
                "it has more than the limit of {MAX_KEYS} keys, tables and lists"
            ))
            .with_fix("remove some")
        } else if self.strings > MAX_ITEMS {
            Diagnostic::new(format!("it has more than the limit of {MAX_ITEMS} strings"))
                .with_fix("give the hosts as one host list such as \"n[1-64]*8\"")
        } else if self.string_bytes > MAX_STRING_BYTES {
            let limit = MAX_STRING_BYTES >> 20;
            Diagnostic::new(format!("its strings are over the limit of {limit} MiB"))
                .with_fix(format!("a name may have {MAX_NAME_BYTES} bytes"))
        } else if is_toml && self.separators >= MAX_ITEMS {
            let cause =
                format!("it has more than TOML's limit of {MAX_ITEMS} lines and list entries");
            Diagnostic::new(cause).with_fix(format!("use JSON, whose lists may have {MAX_RANKS}"))
        } else if self.commas_in_list >= MAX_RANKS {
            Diagnostic::new(format!("a list has more than the limit of {MAX_RANKS} entries"))
                .with_fix("list each rank once")
        } else {
            return None;
        };
        Some(diagnostic)
    }
}

/// The length of the string that `bytes` starts with, quotes included.
fn string_len(bytes: &[u8]) -> usize {
    let quote = bytes[0];
    let quotes = if bytes.starts_with(&[quote; 3]) { 3 } else { 1 };
    let mut at = quotes;
    while let Some(&byte) = bytes.get(at) {
        if byte == quote && bytes[at..].starts_with(&bytes[..quotes]) {
            // TOML lets a multi-line string end in one or two quotes of its own.
            let own = bytes[at + quotes..].iter().take(quotes - 1).take_while(|&&b| b == quote);
            return at + quotes + own.count();
        }
        if byte == b'\n' && quotes == 1 {
            break;
        }
        let is_escape = byte == b'\\' && quote == b'"' && bytes.get(at + 1) != Some(&b'\n');
        at += if is_escape { 2 } else { 1 };
    }
    at
}
