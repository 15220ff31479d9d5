//! Slurm's notation for lists of hosts.

use std::{fmt::Write, str::FromStr};

use mesh::{MAX_NAME_BYTES, MAX_RANKS};
use util::text::quoted;

use crate::LaunchError;

/// Host names in Slurm's notation, kept folded until they are read.
///
/// Entries are separated by commas or white space, and the list may end in a comma. Brackets hold
/// numbers and ranges, keep their zero padding and multiply.
/// `*N` repeats each host of an entry N times.
///
/// ```
/// # use meshplan_launch::HostList;
/// let hosts: HostList = "r[1-2]n[08-09],gpu7*2".parse()?;
/// assert!(hosts.iter().eq(["r1n08", "r1n09", "r2n08", "r2n09", "gpu7", "gpu7"]));
/// # Ok::<(), meshplan_launch::LaunchError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostList {
    entries: Vec<Entry>,
    count: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Entry {
    /// Each bracket with the text before it.
    brackets: Vec<(String, Bracket)>,
    tail: String,
    /// How many different names the brackets give.
    names: u64,
    repeats: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Bracket {
    ranges: Vec<NumberRange>,
    count: u64,
    /// The length of its longest number.
    digits: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct NumberRange {
    /// How many numbers of the bracket come before this range.
    position: u64,
    first: u64,
    /// The digits that its numbers are padded to.
    width: usize,
}

impl HostList {
    /// How many names it stands for: from 1 to [`MAX_RANKS`].
    pub fn count(&self) -> u32 {
        self.count
    }

    /// The names, in order.
    pub fn iter(&self) -> impl Iterator<Item = String> {
        self.entries.iter().flat_map(|entry| {
            (0..entry.names)
                .flat_map(|nth| std::iter::repeat_n(entry.name(nth), entry.repeats as usize))
        })
    }
}

impl FromStr for HostList {
    type Err = LaunchError;

    fn from_str(list: &str) -> Result<Self, LaunchError> {
        parse(list.trim()).map_err(|problem| LaunchError::BadHostList {
            list: list.chars().take(200).collect(),
            problem,
        })
    }
}

fn parse(list: &str) -> Result<HostList, String> {
    // A parsed entry takes many times the memory of its text, so the first pass only checks the list.
    if list.len() > MAX_RANKS as usize && count_items(list) > MAX_RANKS as usize {
        return Err(too_many());
    }
    for_each_entry(list, drop)?;
    let mut entries = Vec::new();
    let count = for_each_entry(list, |entry| entries.push(entry))?;
    Ok(HostList { entries, count })
}

/// How many entries and ranges there are: a quick lower bound on the number of names.
fn count_items(list: &str) -> usize {
    let is_separator = |byte: &u8| *byte == b',' || byte.is_ascii_whitespace();
    list.as_bytes()
        .split(is_separator)
        .filter(|word| !matches!(word, [] | [b']', ..] | [.., b'[']))
        .count()
}

fn too_many() -> String {
    format!("it has more than the limit of {MAX_RANKS} names")
}

fn too_long() -> String {
    format!("a name has more than {MAX_NAME_BYTES} bytes")
}

/// Passes each entry to `take`, and returns the number of names.
fn for_each_entry(list: &str, mut take: impl FnMut(Entry)) -> Result<u32, String> {
    let mut entries = 0;
    let mut count = 0_u64;
    let mut rest = list;
    loop {
        entries += 1;
        let mut bracketed = false;
        let end = rest.find(|c: char| {
            bracketed = c == '[' || (bracketed && c != ']');
            !bracketed && (c == ',' || c.is_whitespace())
        });
        let (text, after) = rest.split_at(end.unwrap_or(rest.len()));
        if text.is_empty() {
            return Err(format!("entry {entries} is empty"));
        }
        let entry = Entry::parse(text)?;
        count = count.saturating_add(entry.names.saturating_mul(entry.repeats));
        if count > MAX_RANKS.into() {
            return Err(too_many());
        }
        take(entry);
        let after = after.trim_start();
        rest = after.strip_prefix(',').unwrap_or(after).trim_start();
        if rest.is_empty() {
            return Ok(count as u32);
        }
    }
}

fn number(text: &str) -> Result<u64, String> {
    let digits = Some(text).filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()));
    digits
        .and_then(|digits| digits.parse::<u32>().ok())
        .map(u64::from)
        .ok_or_else(|| format!("{} is not a number below 2^32", quoted(text)))
}

impl Entry {
    fn parse(text: &str) -> Result<Self, String> {
        let (mut rest, repeats) = match text.split_once('*') {
            Some((name, repeats)) => (name, number(repeats)?),
            None => (text, 1),
        };
        if rest.is_empty() || repeats == 0 {
            return Err(format!("{} names no host", quoted(text)));
        }
        // Read as names, these would quietly give another number of ranks.
        let slots = rest.split_once(':').is_some_and(|(_, count)| count.parse::<u32>().is_ok());
        if slots || rest.contains(['=', '/']) {
            return Err(format!("{} looks like a slot count or a file, not a host", quoted(text)));
        }
        let unbalanced = || format!("the brackets of {} do not pair up", quoted(text));
        let mut brackets = Vec::new();
        let mut names = 1_u64;
        let mut longest = 0;
        while let Some((before, after)) = rest.split_once('[') {
            let (inside, after) =
                after.split_once(']').filter(|_| !before.contains(']')).ok_or_else(unbalanced)?;
            let bracket = Bracket::parse(inside)?;
            names = names.saturating_mul(bracket.count);
            longest += before.len() + bracket.digits;
            if longest > MAX_NAME_BYTES {
                return Err(too_long());
            }
            brackets.push((before.to_owned(), bracket));
            rest = after;
        }
        if rest.contains(']') {
            return Err(unbalanced());
        }
        if longest + rest.len() > MAX_NAME_BYTES {
            return Err(too_long());
        }
        Ok(Self { brackets, tail: rest.to_owned(), names, repeats })
    }

    fn name(&self, nth: u64) -> String {
        let mut name = String::new();
        // The brackets are the digits of `nth`, with the last moving fastest.
        let mut step = self.names;
        for (before, bracket) in &self.brackets {
            step /= bracket.count;
            let position = nth / step % bracket.count;
            let range = &bracket.ranges
                [bracket.ranges.partition_point(|range| range.position <= position) - 1];
            let value = range.first + (position - range.position);
            // Writing to a string cannot fail.
            let _ = write!(name, "{before}{value:0width$}", width = range.width);
        }
        name + &self.tail
    }
}

impl Bracket {
    fn parse(inside: &str) -> Result<Self, String> {
        let mut ranges = Vec::new();
        let mut count = 0_u64;
        let mut digits = 0;
        for range in inside.split(',').map(str::trim) {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            let first = number(low)?;
            let last = number(high)?;
            if last < first {
                return Err(format!("the range {} runs backwards", quoted(range)));
            }
            digits = digits.max(low.len()).max(high.trim_start_matches('0').len());
            ranges.push(NumberRange { position: count, first, width: low.len() });
            count = count.saturating_add(last - first + 1);
            if count > MAX_RANKS.into() {
                return Err(too_many());
            }
        }
        Ok(Self { ranges, count, digits })
    }
}
