//! A setting that a message names.

use std::{borrow::Cow, fmt};

use crate::text::{printable, quoted};

/// A setting that a message names: a key such as `tp`, and perhaps a value for it.
///
/// It prints as in a job file, in backticks: `` `tp` ``, `` `tp = 4` `` or `` `strategy = "full"` ``.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Setting {
    key: Cow<'static, str>,
    value: Option<String>,
}

/// The setting `name`, without a value.
pub fn key(name: impl Into<Cow<'static, str>>) -> Setting {
    Setting { key: name.into(), value: None }
}

/// The setting `name` with a value.
pub fn setting(name: impl Into<Cow<'static, str>>, value: impl fmt::Display) -> Setting {
    Setting { key: name.into(), value: Some(value.to_string()) }
}

impl Setting {
    /// The name of the job-file key or builder method, in snake case.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The value, without quotes.
    pub fn value(&self) -> Option<&str> {
        self.value.as_deref()
    }

    /// The setting as it is typed with `flag`: for `--tp`, `` `--tp` `` or `` `--tp 4` ``.
    pub fn as_flag(&self, flag: &str) -> String {
        match self.value() {
            Some(value) => format!("`{flag} {}`", printable(value)),
            None => format!("`{flag}`"),
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = printable(&self.key);
        match self.value() {
            None => write!(f, "`{key}`"),
            Some(value) if is_bare_in_toml(value) => write!(f, "`{key} = {value}`"),
            Some(value) => write!(f, "`{key} = {}`", quoted(value)),
        }
    }
}

fn is_bare_in_toml(value: &str) -> bool {
    value.parse::<bool>().is_ok() || value.parse::<f64>().is_ok()
}
