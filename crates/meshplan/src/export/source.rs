//! Writing source text in which users' names stay text.

use mesh::Plan;
use util::text::counted;

const WIDTH: usize = 88;

/// Puts each value in place of its `@SLOT@`. The values are never searched for slots themselves.
pub(super) fn fill(template: &str, slots: &[(&str, &str)]) -> String {
    let mut filled = String::new();
    let mut rest = template;
    let next = |rest: &str| {
        slots.iter().filter_map(|&(slot, value)| Some((rest.find(slot)?, slot, value))).min()
    };
    while let Some((at, slot, value)) = next(rest) {
        filled.extend([&rest[..at], value]);
        rest = &rest[at + slot.len()..];
    }
    filled + rest
}

/// One line that says which plan a file holds, with none of the user's names in it.
pub(super) fn origin(plan: &Plan) -> String {
    let cluster = plan.cluster();
    let fingerprint = plan.fingerprint();
    let ranks = counted(cluster.world(), "rank");
    let nodes = counted(cluster.nodes(), "node");
    format!("Written by meshplan: plan {fingerprint}, {ranks} on {nodes}.")
}

/// A string literal in ASCII, which Python and YAML read alike.
pub(super) fn string(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        ' '..='~' => c.to_string(),
        ..='\u{ffff}' => format!("\\u{:04x}", u32::from(c)),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// One word for bash, in ASCII and on one line, so that sbatch finds no directive in it either.
pub(super) fn shell_word(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if text.bytes().all(is_plain) {
        return format!("'{text}'");
    }
    let escape = |byte: u8| match byte {
        // bash would cut the word there, and what is left could be another host's name.
        0 => "\\\\0".to_owned(),
        _ if is_plain(byte) => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    format!("$'{}'", text.bytes().map(escape).collect::<String>())
}

/// `items` on indented lines of their own, to stand between brackets.
pub(super) fn wrapped(items: impl IntoIterator<Item = String>) -> String {
    let mut lines = String::new();
    let mut column = WIDTH;
    for item in items {
        if column + 1 + item.len() > WIDTH {
            lines.push_str("\n   ");
            column = 3;
        }
        lines.extend([" ", &item]);
        column += 1 + item.len();
    }
    lines + "\n"
}
