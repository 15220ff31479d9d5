//! Lists, cut short where they are long.

use super::shown;

const MAX_RANGES: usize = 12;
const MAX_TERMS: usize = 6;

/// Ascending numbers or ranks as ranges, such as `0-3, 7`, cut short after a dozen ranges.
pub fn ranges(numbers: impl IntoIterator<Item = impl Into<u32>>) -> String {
    let mut ranges: Vec<(u32, u32)> = Vec::new();
    let mut left_out = 0;
    for number in numbers.into_iter().map(Into::into) {
        let is_full = ranges.len() == MAX_RANGES;
        match ranges.last_mut() {
            Some((_, last)) if number.checked_sub(1) == Some(*last) => *last = number,
            _ if is_full => left_out += 1,
            _ => ranges.push((number, number)),
        }
    }
    let range = |&(first, last): &(u32, u32)| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    };
    and_more(ranges.iter().map(range).collect(), left_out)
}

/// `NIC 3` or `NICs 0-2, 5`, from numbers in any order.
pub fn numbered(noun: &str, numbers: impl IntoIterator<Item = impl Into<u32>>) -> String {
    let mut numbers: Vec<u32> = numbers.into_iter().map(Into::into).collect();
    numbers.sort_unstable();
    numbers.dedup();
    let plural = if numbers.len() == 1 { "" } else { "s" };
    format!("{noun}{plural} {}", ranges(numbers))
}

/// `0,7,1`, as an environment variable lists them.
pub fn commas(numbers: &[u32]) -> String {
    numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

/// The first `max_items` items: `a, b, c and 5 more`.
pub fn some_of(items: impl IntoIterator<Item = String>, max_items: usize) -> String {
    let mut items = items.into_iter();
    let listed = items.by_ref().take(max_items).collect();
    and_more(listed, items.count())
}

fn and_more(listed: Vec<String>, left_out: usize) -> String {
    let listed = listed.join(", ");
    if left_out == 0 { listed } else { format!("{listed} and {left_out} more") }
}

/// Axes with their sizes: `pp 2 × tp 4`.
pub fn factors(axes: impl IntoIterator<Item = (impl AsRef<str>, u32)>) -> String {
    let factors: Vec<String> =
        axes.into_iter().map(|(name, size)| format!("{} {size}", shown(name.as_ref()))).collect();
    if factors.is_empty() { "no axes".to_owned() } else { factors.join(" × ") }
}

/// `8 + 4` or `8 (×30) + 4` from `(term, times)` pairs, cut short after six different terms.
pub fn sum(terms: impl IntoIterator<Item = (u32, u32)>) -> String {
    let mut merged: Vec<(u32, u32)> = Vec::new();
    for (term, times) in terms {
        let is_full = merged.len() == MAX_TERMS;
        match merged.last_mut() {
            Some((last, count)) if *last == term => *count += times,
            _ if is_full => return format!("{} + …", sum(merged)),
            _ => merged.push((term, times)),
        }
    }
    let repeated = |(term, times): (u32, u32)| match times {
        ..=3 => vec![term.to_string(); times as usize].join(" + "),
        _ => format!("{term} (×{times})"),
    };
    merged.into_iter().map(repeated).collect::<Vec<_>>().join(" + ")
}
