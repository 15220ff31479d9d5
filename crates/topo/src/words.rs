//! The former home of some of `util::text`.

pub use util::text::{figure, numbered};

/// See `util::text::excerpt`.
pub fn plain(text: &str) -> String {
    crate::source::excerpt(text)
}
