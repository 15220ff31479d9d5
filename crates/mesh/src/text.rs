//! Wording that meshplan's crates share in their messages, and in reading sizes.
//! Not part of the public interface.

pub use crate::saving::saving_fault;
use crate::{Axis, MAX_RANKS, Plan, Rank};

/// `1 node`, `2 nodes`.
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// Quotes a user's text with control characters escaped, cut short if it is long.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((cut, _)) => format!("{:?}…", &text[..cut]),
        None => format!("{text:?}"),
    }
}

/// Whether `c` is a control character, or turns the direction of the text after it.
pub fn garbles(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A user's name for something, bare if it is plain and quoted if not.
pub fn shown(name: &str) -> String {
    let plain = |c: char| c.is_alphanumeric() || "_-.:".contains(c);
    if !name.is_empty() && name.chars().all(plain) { name.to_owned() } else { quoted(name) }
}

/// Ascending ranks as ranges, such as `0-3, 7`, cut short after a dozen.
pub fn ranges(ranks: impl IntoIterator<Item = Rank>) -> String {
    let mut spans: Vec<(u32, u32)> = Vec::new();
    let mut more = 0;
    for Rank(rank) in ranks {
        let full = spans.len() == 12;
        match spans.last_mut() {
            Some((_, last)) if rank.checked_sub(1) == Some(*last) => *last = rank,
            _ if full => more += 1,
            _ => spans.push((rank, rank)),
        }
    }
    let span = |&(first, last): &(u32, u32)| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    };
    let listed = spans.iter().map(span).collect::<Vec<_>>().join(", ");
    if more == 0 { listed } else { format!("{listed} and {more} more") }
}

/// Offers the known name nearest to a mistyped one, and lists them all.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    let all = known.iter().map(|name| shown(name)).collect::<Vec<_>>().join(", ");
    let typed: String = typed.chars().take(80).collect::<String>().to_lowercase();
    let score = |name: &str| {
        let edits = strsim::normalized_damerau_levenshtein(&typed, &name.to_lowercase());
        let nested =
            name.len().min(typed.len()) > 3 && (name.contains(&typed) || typed.contains(name));
        if nested { edits.max(0.6) } else { edits }
    };
    let nearest = known.iter().rev().map(|name| (score(name), name));
    match nearest.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, name)) if score > 0.5 => {
            format!("did you mean {}? (known: {all})", quoted(name))
        }
        Some(_) => format!("use one of: {all}"),
        None => "there are none".to_owned(),
    }
}

/// The axes worth showing: of a strategy's, the two data axes and any other in use.
pub fn shown_axes(plan: &Plan) -> impl Iterator<Item = &Axis> {
    let is_spare = |axis: &Axis| axis.size() == 1 && matches!(axis.name(), "pp" | "cp" | "tp");
    plan.mesh().axes().iter().filter(move |axis| plan.strategy().is_none() || !is_spare(axis))
}

/// `pp 2 × tp 4`.
pub fn factors<'a>(axes: impl IntoIterator<Item = (&'a str, u32)>) -> String {
    let factor = |(name, size)| format!("{} {size}", shown(name));
    let factors: Vec<_> = axes.into_iter().map(factor).collect();
    if factors.is_empty() { "no axes".to_owned() } else { factors.join(" × ") }
}

/// `8 + 4` or `8 (×30) + 4` from `(term, times)` pairs, cut short after six different terms.
pub fn sum(terms: impl IntoIterator<Item = (u32, u32)>) -> String {
    let mut repeats: Vec<(u32, u32)> = Vec::new();
    for (term, times) in terms {
        let full = repeats.len() == 6;
        match repeats.last_mut() {
            Some(last) if last.0 == term => last.1 += times,
            _ if full => return format!("{} + …", sum(repeats)),
            _ => repeats.push((term, times)),
        }
    }
    let spell = |(term, times): (u32, u32)| match times {
        ..=3 => vec![term.to_string(); times as usize].join(" + "),
        _ => format!("{term} (×{times})"),
    };
    repeats.into_iter().map(spell).collect::<Vec<_>>().join(" + ")
}

/// The divisors of `number`, or the eight nearest to `near`.
pub(crate) fn divisors(number: u32, near: u32) -> String {
    let small = (1..=number.isqrt()).filter(|&divisor| number.is_multiple_of(divisor));
    let mut all: Vec<u32> = small.flat_map(|divisor| [divisor, number / divisor]).collect();
    all.dedup();
    all.sort_by_key(|divisor| divisor.abs_diff(near));
    all.truncate(8);
    all.sort_unstable();
    all.iter().map(u32::to_string).collect::<Vec<_>>().join(", ")
}

/// Reads the size that `what` names.
///
/// # Errors
/// A message for anything but a whole number within the limit on ranks.
pub fn count(what: &str, value: &str) -> Result<u32, String> {
    let count = value.trim().parse().ok().filter(|count| (1..=MAX_RANKS).contains(count));
    count.ok_or_else(|| {
        format!("{what} is {}; use a whole number from 1 to {MAX_RANKS}", quoted(value))
    })
}

/// Reads `dp=_,tp=4`, where `_` is a size to infer.
///
/// # Errors
/// A message for an entry with no size or a bad one.
pub fn axis_sizes(list: &str) -> Result<Vec<(String, Option<u32>)>, String> {
    let axis = |entry: &str| match entry
        .rsplit_once('=')
        .map(|(name, size)| (name.trim(), size.trim()))
    {
        None => Err(format!(
            "axis {} has no size; write NAME=SIZE, or NAME=_ to infer it",
            quoted(entry)
        )),
        Some((name, "_")) => Ok((name.to_owned(), None)),
        Some((name, size)) => match count(&format!("the size of axis {}", quoted(name)), size) {
            Ok(size) => Ok((name.to_owned(), Some(size))),
            Err(problem) => Err(problem + ", or _ to infer it"),
        },
    };
    list.split(',').map(axis).collect()
}
