//! Text for the user, in which settings stay data.

use std::{cell::RefCell, fmt, ops::Range};

use crate::Setting;

/// Text for the user, which knows the [`Setting`]s that it names and where they stand.
///
/// It prints settings as job-file keys. A front end that calls them something else, such as flags,
/// uses [`spelt`](Self::spelt). The text is never searched for settings, so a user's text that looks
/// like one stays as it is.
#[derive(Clone, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Message {
    text: String,
    /// Each setting with its bytes of `text`, in order.
    settings: Vec<(Range<usize>, Setting)>,
}

impl Message {
    /// The whole text.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The settings that it names, in order.
    pub fn settings(&self) -> impl Iterator<Item = &Setting> {
        self.settings.iter().map(|(_, setting)| setting)
    }

    /// The same message with each setting written as `spelling` gives it. Where that gives `None`,
    /// the setting is written as before.
    #[must_use]
    pub fn spelt(&self, spelling: impl Fn(&Setting) -> Option<String>) -> Self {
        // A message may come from another rank, so its ranges are not trusted.
        let slice = |range: Range<usize>| self.text.get(range).unwrap_or_default();
        let mut spelt = Self::default();
        let mut copied = 0;
        for (range, setting) in &self.settings {
            spelt.text.push_str(slice(copied..range.start));
            let text = spelling(setting).unwrap_or_else(|| slice(range.clone()).to_owned());
            spelt.push_setting(setting.clone(), &text);
            copied = copied.max(range.end);
        }
        spelt.text.push_str(slice(copied..self.text.len()));
        spelt
    }

    /// The `parts` in order, with `separator` between them.
    pub fn join(parts: impl IntoIterator<Item = impl Into<Self>>, separator: &str) -> Self {
        let mut joined = Self::default();
        for (position, part) in parts.into_iter().enumerate() {
            if position > 0 {
                joined.text.push_str(separator);
            }
            joined.append(&part.into());
        }
        joined
    }

    fn push_setting(&mut self, setting: Setting, text: &str) {
        let start = self.text.len();
        self.text.push_str(text);
        self.settings.push((start..self.text.len(), setting));
    }

    fn append(&mut self, other: &Self) {
        let offset = self.text.len();
        self.text.push_str(&other.text);
        for (range, setting) in &other.settings {
            let moved = range.start.saturating_add(offset)..range.end.saturating_add(offset);
            self.settings.push((moved, setting.clone()));
        }
    }
}

impl<T: Into<String>> From<T> for Message {
    fn from(text: T) -> Self {
        Self { text: text.into(), settings: Vec::new() }
    }
}

impl From<Setting> for Message {
    fn from(setting: Setting) -> Self {
        let text = setting.to_string();
        Self { settings: vec![(0..text.len(), setting)], text }
    }
}

impl From<&Message> for Message {
    fn from(message: &Message) -> Self {
        message.clone()
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text, f)
    }
}

/// Builds a [`Message`] as `format!` builds a string.
///
/// An argument after the format string is a [`Setting`], a message or a string, and keeps its
/// settings. A value captured as `{name}` becomes plain text.
///
/// ```
/// use meshplan_util::{key, message, setting};
///
/// let world = 8;
/// let fix = message!("set {} to a divisor of {world}, or {}", key("tp"), setting("pp", 2));
/// assert_eq!(fix.as_str(), "set `tp` to a divisor of 8, or `pp = 2`");
///
/// let as_flags = fix.spelt(|setting| Some(setting.as_flag(&format!("--{}", setting.key()))));
/// assert_eq!(as_flags.as_str(), "set `--tp` to a divisor of 8, or `--pp 2`");
/// ```
#[macro_export]
macro_rules! message {
    ($format:literal $(, $part:expr)* $(,)?) => {{
        let writer = $crate::MessageWriter::default();
        writer.write(format_args!($format $(, writer.part($part))*));
        writer.finish()
    }};
}

/// What [`message!`] formats into. Formatting writes its pieces in order, so an argument that adds
/// itself to the message when its turn comes lands at the right place.
#[derive(Debug, Default)]
pub struct MessageWriter(RefCell<Message>);

impl MessageWriter {
    /// An argument that, when it is formatted, appends `part` with its settings.
    pub fn part(&self, part: impl Into<Message>) -> impl fmt::Display {
        let part = part.into();
        fmt::from_fn(move |_| {
            self.0.borrow_mut().append(&part);
            Ok(())
        })
    }

    /// Appends formatted text.
    pub fn write(&self, text: fmt::Arguments<'_>) {
        // This writer never fails.
        let _ = fmt::write(&mut &*self, text);
    }

    /// The message so far.
    pub fn finish(self) -> Message {
        self.0.into_inner()
    }
}

impl fmt::Write for &MessageWriter {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.borrow_mut().text.push_str(text);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{key, setting};

    fn as_flag(setting: &Setting) -> Option<String> {
        (setting.key() != "hosts").then(|| setting.as_flag(&format!("--{}", setting.key())))
    }

    #[test]
    fn nested_messages_keep_their_settings() {
        let inner = message!("{} or {}", setting("strategy", "full"), key("hosts"));
        let outer = message!("× {}; set {}", key("tp"), inner);
        assert_eq!(outer.as_str(), "× `tp`; set `strategy = \"full\"` or `hosts`");
        let spelt = outer.spelt(as_flag);
        assert_eq!(spelt.as_str(), "× `--tp`; set `--strategy full` or `hosts`");
        assert!(spelt.settings().map(Setting::key).eq(["tp", "strategy", "hosts"]));
    }

    #[test]
    fn text_that_looks_like_a_setting_is_not_one() {
        let typed = "`tp = 4`";
        let message = message!("{typed} and {} are no {}", typed, key("tp"));
        assert_eq!(message.spelt(as_flag).as_str(), "`tp = 4` and `tp = 4` are no `--tp`");
        assert_eq!(message.settings().count(), 1);
    }

    #[test]
    fn ranges_outside_the_text_do_not_panic() {
        let damaged = Message { text: "×".into(), settings: vec![(1..usize::MAX, key("tp"))] };
        assert_eq!(message!("{}", damaged).spelt(as_flag).as_str(), "`--tp`");
    }
}
