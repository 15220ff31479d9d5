//! The former home of `util::text`.

pub use util::text::{is_unprintable as garbles, *};

use crate::{Axis, MAX_RANKS, Plan};

/// See [`Plan::main_axes`].
pub fn shown_axes(plan: &Plan) -> impl Iterator<Item = &Axis> {
    plan.main_axes()
}

/// See `util::parse::axis_sizes`.
///
/// # Errors
/// As there.
pub fn axis_sizes(list: &str) -> Result<Vec<(String, Option<u32>)>, String> {
    util::parse::axis_sizes(list, MAX_RANKS).map_err(|fix| fix.to_string())
}
