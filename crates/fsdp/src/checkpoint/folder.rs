//! The names in a checkpoint's folder, and changing them so that a crash does no harm.

use std::{
    fs::{self, File, TryLockError},
    io::ErrorKind,
    path::Path,
};

use util::file::{self, TEMP_PREFIX};

use super::{cannot, damaged, failure, manifest};
use crate::error::Result;

const LOCK: &str = ".lock";
/// A marker file that is there from the start of a folder's first save until one has finished.
const FIRST_SAVE: &str = ".unfinished-first-save";

pub(super) fn shard_name(index: usize, count: usize) -> String {
    format!("shard-{index:05}-of-{count:05}.safetensors")
}

fn is_shard_name(name: &str) -> bool {
    let numbers = name.strip_prefix("shard-").and_then(|rest| rest.strip_suffix(".safetensors"));
    are_numbers(numbers.and_then(|numbers| numbers.split_once("-of-")))
}

/// Whether `name` is one that [`create`] gives.
pub(super) fn is_step_folder(name: &str) -> bool {
    are_numbers(name.strip_prefix("step-").and_then(|numbers| numbers.split_once("-save-")))
}

fn are_numbers(pair: Option<(&str, &str)>) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    pair.is_some_and(|(first, second)| is_number(first) && is_number(second))
}

fn names_in(dir: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// Checks a folder that has no manifest. Training would start afresh there, and its first save would
/// delete the old steps. That is wrong for a checkpoint that has only lost its manifest, and for the
/// folder of one step.
pub(super) fn check_fresh(dir: &Path) -> Result<()> {
    if names_in(dir).any(|name| is_step_folder(&name)) && !dir.join(FIRST_SAVE).exists() {
        return Err(damaged(&dir.join(manifest::NAME), "is missing"));
    }
    if names_in(dir).any(|name| is_shard_name(&name)) {
        let cause = format!("{dir:?} has shard files but no manifest");
        return Err(failure(cause, "give the folder above it"));
    }
    Ok(())
}

/// Fails before training, and not at the first save, if `dir` cannot be written.
pub(crate) fn check_writable(dir: &Path) -> Result<()> {
    lock(dir).map(drop)
}

/// Keeps other jobs from saving to `dir` until the file is dropped, or this process ends.
pub(super) fn lock(dir: &Path) -> Result<File> {
    let open = || File::options().append(true).create(true).open(dir.join(LOCK));
    let file = fs::create_dir_all(dir).and_then(|()| open()).map_err(cannot("write to", dir))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(failure(
            format!("another job is saving to {dir:?}"),
            "give each job a folder of its own",
        )),
        // Some cluster file systems have no locks.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}

pub(super) fn begin_first_save(dir: &Path) -> Result<()> {
    // With the marker, any steps here are left from a first save that failed. Without it, they may be
    // all that is left of a checkpoint, so they stay.
    if dir.join(FIRST_SAVE).exists() {
        remove_stale(dir, FIRST_SAVE);
    }
    File::create(dir.join(FIRST_SAVE))
        .and_then(|_| file::sync_folder(dir))
        .map_err(cannot("write to", dir))
}

/// Makes a folder that no earlier save has, even one of the same step, and returns its name.
pub(super) fn create(dir: &Path, steps: u64) -> Result<String> {
    let mut save = 0_u64;
    loop {
        let name = format!("step-{steps:08}-save-{save}");
        match fs::create_dir(dir.join(&name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => save += 1,
            created => return created.map(|()| name).map_err(cannot("write to", dir)),
        }
    }
}

/// Removes what earlier saves left, finished or not, and nothing else. What cannot be removed only
/// takes up room, and the next save tries again.
pub(super) fn remove_stale(dir: &Path, kept: &str) {
    for name in names_in(dir).filter(|name| name != kept) {
        let path = dir.join(&name);
        if name.starts_with(TEMP_PREFIX) {
            let _ = fs::remove_file(path);
        } else if is_step_folder(&name) && !path.is_symlink() {
            for shard in names_in(&path).filter(|name| is_shard_name(name)) {
                let _ = fs::remove_file(path.join(shard));
            }
            let _ = fs::remove_dir(path);
        }
    }
}
