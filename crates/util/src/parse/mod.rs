//! Reads values as people type them, in flags and in files.
//!
//! | Kind | Function | Examples | `k` is |
//! |---|---|---|---|
//! | Ranks, tokens, batches, widths | [`size`] | `4096`, `4_096`, `4,096`, `128k` | 1024 |
//! | Steps, parameters | [`decimal_count`], [`decimal_number`] | `10k`, `1e5`, `7B` | 1000 |
//! | Counts where `k` could be either | [`exact_count`] | `32_000` | Refused |
//! | Bytes | [`bytes`] | `80GB`, `80G`, `80 GiB` | 1000, and `Ki` 1024 |
//! | Bandwidth | [`gigabits_per_second`], [`gigabytes_per_second`] | `400`, `400G`, `50 GB/s` | |
//! | Time | [`duration`] | `30`, `30s`, `500ms`, `5min` | |
//!
//! Each takes a `&str` and fails with an [`Invalid`], so it can serve as a flag's value parser.

mod named;
mod numbers;
mod units;
mod words;

use std::fmt;

pub use named::{DTYPE_MODULES, Named};
pub use numbers::{decimal_count, decimal_number, exact_count, number, size, size_up_to};
pub use units::{bytes, duration, gigabits_per_second, gigabytes_per_second};
pub use words::{axis_sizes, boolean, dtype, list, normalized};

/// A value was not understood. It prints as the fix, such as `use true or false`; the caller knows
/// the setting and the value, and states the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid(String);

impl Invalid {
    fn new(fix: impl Into<String>) -> Self {
        Self(fix.into())
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Invalid {}
