//! Text from users, files and other programs, made safe to print.

/// Whether `c` is a control character, cannot be seen for what it is, reverses the direction of the
/// text after it, or is forbidden in XML.
pub fn is_unprintable(c: char) -> bool {
    let is_invisible = matches!(c, '\u{a0}' | '\u{ad}' | '\u{200b}' | '\u{2060}' | '\u{feff}');
    let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    c.is_control() || is_invisible || reorders || matches!(c, '\u{fffe}' | '\u{ffff}')
}

/// `text` with each [unprintable](is_unprintable) character escaped, so that it stays on one line
/// and cannot control a terminal. Applying it twice changes nothing more.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// The first `max_chars` characters of `text`, trimmed and [`printable`], with `…` if it was cut.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    let (start, ellipsis) = cut(text.trim_ascii(), max_chars);
    printable(start) + ellipsis
}

/// `text` as a string literal, cut after 80 characters. Invisible characters are escaped too.
pub fn quoted(text: &str) -> String {
    let (start, ellipsis) = cut(text, 80);
    format!("{start:?}{ellipsis}")
}

/// A user's name for something: bare if it is one plain word, and [`quoted`] if not.
pub fn shown(name: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "_-.:".contains(c);
    if !name.is_empty() && name.chars().all(is_plain) { name.to_owned() } else { quoted(name) }
}

fn cut(text: &str, max_chars: usize) -> (&str, &'static str) {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => (&text[..end], "…"),
        None => (text, ""),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_unprintable_gets_through() {
        let text = "a\u{1b}[2J\n\u{202e}\u{ffff}é";
        assert_eq!(printable(text), r"a\u{1b}[2J\n\u{202e}\u{ffff}é");
        assert_eq!(printable(&printable(text)), printable(text));
        assert_eq!(excerpt(text, 2), r"a\u{1b}…");
        assert!(!shown(text).contains(is_unprintable));
    }
}
