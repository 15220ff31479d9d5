//! Parsers for the values of flags. Each error says what to type instead.

use std::time::Duration;

use meshplan::Rank;
use util::parse;

pub fn rank(text: &str) -> Result<Rank, &'static str> {
    let rank = parse::exact_count(text).ok().and_then(|rank| u32::try_from(rank).ok());
    rank.map(Rank).ok_or("use a whole number from 0 to one less than the world size")
}

/// A width or a batch, where `4k` is 4096. The library checks its range.
pub fn size(text: &str) -> Result<u32, String> {
    let size = parse::size(text).map_err(|fix| fix.to_string())?;
    u32::try_from(size).map_err(|_| format!("use a whole number up to {}", u32::MAX))
}

pub fn timeout(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(10_000_000);
    let timeout = parse::duration(text).ok().filter(|timeout| allowed.contains(timeout));
    timeout.ok_or("use a number of seconds from 0.001 to 10000000, or a time such as 30s or 5min")
}

/// The entries of a comma-separated list, which may be empty or end in a comma.
pub fn list(text: &str) -> impl Iterator<Item = &str> {
    parse::list(text).filter(move |_| !text.trim().is_empty())
}

/// The name and the value of `NAME=VALUE`, where `form` is how the flag's help writes that.
pub fn assignment(text: &str, form: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or_else(|| format!("write {form}"))?;
    Ok((name.trim().to_owned(), value.to_owned()))
}
