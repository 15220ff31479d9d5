//! What the fuzz targets share. `docs/contributing.md` describes them.

use std::{env, fmt::Display, fs, path::PathBuf, process, sync::LazyLock};

use meshplan::{cost::Estimate, topo::Diagnosis};

/// A folder of this process's own, within the one that `cargo xtask fuzz` removes afterwards.
pub static SCRATCH: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = env::temp_dir().join(format!("meshplan-fuzz-{}", process::id()));
    fs::create_dir_all(&folder).unwrap();
    folder
});

/// Checks that a message says something, and nothing that a terminal would act on.
#[track_caller]
pub fn printable(message: impl Display) {
    let message = message.to_string();
    let acts = |c: char| c.is_control() && c != '\n';
    assert!(!message.trim().is_empty() && !message.contains(acts), "the message is {message:?}");
}

/// The value, or `None` after checking the refusal.
#[track_caller]
pub fn accepted<T>(outcome: Result<T, impl Display>) -> Option<T> {
    match outcome {
        Ok(value) => Some(value),
        Err(refusal) => {
            printable(refusal);
            None
        }
    }
}

/// Checks what holds for any estimate.
pub fn sane(estimate: &Estimate) {
    let seconds = estimate.step.seconds;
    assert!(seconds.is_finite() && seconds > 0.0, "a step takes {seconds} s");
    assert!(estimate.memory.total > 0, "it takes no memory");
    estimate.findings.iter().for_each(printable);
}

/// Checks what holds for any diagnosis.
pub fn sound(diagnosis: &Diagnosis) {
    diagnosis.findings().iter().for_each(printable);
    diagnosis.unknowns().iter().for_each(printable);
    for rings in diagnosis.observed().into_iter().chain(diagnosis.predicted()) {
        assert!(rings.gb_s().is_finite() && rings.gb_s() >= 0.0, "{rings:?}");
    }
}

/// The `NAME=VALUE` lines of `text`.
pub fn assignments(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split('\n').filter_map(|line| line.split_once('='))
}

/// `bytes` before the first line `---`, and after it.
pub fn halves(bytes: &[u8]) -> (&[u8], &[u8]) {
    const RULE: &[u8] = b"\n---\n";
    match bytes.windows(RULE.len()).position(|window| window == RULE) {
        Some(at) => (&bytes[..=at], &bytes[at + RULE.len()..]),
        None => (bytes, &[]),
    }
}
