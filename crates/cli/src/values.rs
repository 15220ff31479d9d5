//! Parsers for the values of flags. Each error says what to type instead.

use std::{num::NonZeroUsize, time::Duration};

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

/// Refuses an entry such as the `096` of `4,096`, which is one number typed into a list.
pub fn no_thousands_comma(text: &str) -> Result<(), &'static str> {
    let is_digit_group = |entry: &str| {
        entry.len() == 3
            && entry.starts_with('0')
            && entry.bytes().all(|byte| byte.is_ascii_digit())
    };
    if list(text).any(is_digit_group) {
        return Err("commas separate the entries here, so write a number such as 4,096 as 4096");
    }
    Ok(())
}

pub fn top(text: &str) -> Result<NonZeroUsize, &'static str> {
    let count = parse::decimal_count(text).ok().and_then(|count| usize::try_from(count).ok());
    count.and_then(NonZeroUsize::new).ok_or("use a whole number from 1")
}

pub fn element_bytes(text: &str) -> Result<u8, &'static str> {
    let bytes = parse::exact_count(text).ok().and_then(|bytes| u8::try_from(bytes).ok());
    bytes
        .filter(|&bytes| bytes > 0)
        .ok_or("use a number of bytes from 1 to 255, such as 2 for bf16")
}

/// The name and the value of `NAME=VALUE`, where `form` is how the flag's help writes that.
pub fn assignment(text: &str, form: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or_else(|| format!("write {form}"))?;
    Ok((name.trim().to_owned(), value.to_owned()))
}
