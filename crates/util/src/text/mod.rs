//! Formats counts, lists, amounts and foreign text for messages.

mod amounts;
mod foreign;
mod lists;
mod suggest;

pub use amounts::{bytes, counted, figure, params, seconds};
pub use foreign::{excerpt, is_unprintable, printable, quoted, shown};
pub use lists::{commas, factors, numbered, ranges, some_of, sum};
pub use suggest::{nearest, suggest};
