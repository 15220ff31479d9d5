//! Enums that are parsed and printed through a table of names.

use super::normalized;

/// What may come before the name of a number type, as in `torch.bfloat16`.
pub const DTYPE_MODULES: &[&str] = &["torch", "jnp", "jaxnumpy", "np", "numpy"];

/// An enum with a table of names. Letter case and separators do not matter in a name.
pub trait Named: Copy + PartialEq + 'static {
    /// Each value with its name and then its aliases.
    const NAMES: &'static [(Self, &'static [&'static str])];
    /// The words that may come before any name, [`normalized`].
    const PREFIXES: &'static [&'static str] = &[];

    /// The value that `name` stands for.
    fn from_name(name: &str) -> Option<Self> {
        let name = normalized(name);
        let bare = without_prefix(&name, Self::PREFIXES);
        let is_listed = |names: &[&str]| names.iter().any(|known| normalized(known) == bare);
        Self::NAMES.iter().find(|(_, names)| is_listed(names)).map(|&(value, _)| value)
    }

    /// The name of this value, or `""` if the table lacks it.
    fn main_name(self) -> &'static str {
        Self::NAMES.iter().find(|(value, _)| *value == self).map_or("", |(_, names)| names[0])
    }

    /// The name of every value, without aliases.
    fn main_names() -> impl Iterator<Item = &'static str> {
        Self::NAMES.iter().map(|(_, names)| names[0])
    }
}

pub(super) fn without_prefix<'a>(name: &'a str, prefixes: &[&str]) -> &'a str {
    prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
}
