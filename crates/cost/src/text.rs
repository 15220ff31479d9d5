//! The former home of some of `util::text`.

pub use util::text::{bytes, params, seconds};
