//! The lists that `meshplan axes` takes, as `FLAG=VALUE` lines. The command itself runs them.
#![no_main]

use meshplan::MAX_RANKS;
use meshplan_fuzz::assignments;
use util::parse::axis_sizes;

/// The flags whose values are ours to parse.
const SINGLE: [&str; 4] = ["mesh", "names", "shape", "to"];
const REPEATED: [&str; 3] = ["rule", "manual", "partial"];
/// Shards are listed rank by rank, so larger meshes are skipped to keep executions quick.
const MANY_RANKS: u32 = 256;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let first = |name| assignments(&text).find(|&(flag, _)| flag == name);
    let sizes =
        first("mesh").and_then(|(_, list)| axis_sizes(list, MAX_RANKS).ok()).unwrap_or_default();
    let world = sizes.iter().filter_map(|(_, size)| *size).try_fold(1, u32::checked_mul);
    if world.is_some_and(|world| world > MANY_RANKS)
        || first("shape").is_none() && first("to").is_some()
    {
        return;
    }
    let repeated = assignments(&text).filter(|(flag, _)| REPEATED.contains(flag));
    let flags = SINGLE.into_iter().filter_map(first).chain(repeated);
    let mut line = vec!["meshplan".to_owned(), "axes".to_owned()];
    line.extend(flags.map(|(flag, value)| format!("--{flag}={value}")));
    line.extend(first("json").map(|_| "--format=json".to_owned()));
    line.extend(first("strict").map(|_| "--strict".to_owned()));
    assert!(matches!(cli::run(line), 0 | 2));
});
