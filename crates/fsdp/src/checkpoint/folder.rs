//! The names in a checkpoint's folder, and changing them so that a crash does no harm.

use std::{
    fs::{self, File, TryLockError},
    io::{self, BufWriter, ErrorKind, Write},
    path::Path,
};

use super::{cannot, damaged, manifest};
use crate::{TrainError, error::Result};

const LOCK: &str = ".lock";
const UNFINISHED: &str = ".unfinished-";
/// There from the start of a folder's first save until one has finished.
const FIRST_SAVE: &str = ".unfinished-first-save";

pub(super) fn shard_name(index: usize, count: usize) -> String {
    format!("shard-{index:05}-of-{count:05}.safetensors")
}

fn is_shard_name(name: &str) -> bool {
    let numbers = name.strip_prefix("shard-").and_then(|rest| rest.strip_suffix(".safetensors"));
    are_numbers(numbers.and_then(|numbers| numbers.split_once("-of-")))
}

/// Whether `name` is one that [`create`] gives.
pub(super) fn is_ours(name: &str) -> bool {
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

/// Without a manifest, training starts afresh and its first save sweeps `dir`. That is wrong for a
/// step's own folder, and for a checkpoint that has only lost its manifest.
pub(super) fn check_fresh(dir: &Path) -> Result<()> {
    if names_in(dir).any(|name| is_ours(&name)) && !dir.join(FIRST_SAVE).exists() {
        return Err(damaged(&dir.join(manifest::NAME), "is missing"));
    }
    if names_in(dir).any(|name| is_shard_name(&name)) {
        return Err(TrainError::Checkpoint(format!(
            "{dir:?} has shard files but no manifest; give the folder above it"
        )));
    }
    Ok(())
}

/// Finds out before training what the first save would find out after it.
pub(crate) fn check_writable(dir: &Path) -> Result<()> {
    lock(dir).map(drop)
}

/// Keeps other jobs from saving to `dir` until the file is dropped, or this process ends.
pub(super) fn lock(dir: &Path) -> Result<File> {
    let open = || File::options().append(true).create(true).open(dir.join(LOCK));
    let file = fs::create_dir_all(dir).and_then(|()| open()).map_err(cannot("write to", dir))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(TrainError::Checkpoint(format!(
            "another job is saving to {dir:?}; give each job a folder of its own"
        ))),
        // Some cluster file systems have no locks.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}

pub(super) fn begin_first_save(dir: &Path) -> Result<()> {
    // With the mark, what is here is left from a first save that failed. Without, it may be precious.
    if dir.join(FIRST_SAVE).exists() {
        sweep(dir, FIRST_SAVE);
    }
    File::create(dir.join(FIRST_SAVE))
        .and_then(|_| sync_names(dir))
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
pub(super) fn sweep(dir: &Path, kept: &str) {
    for name in names_in(dir).filter(|name| name != kept) {
        let path = dir.join(&name);
        if name.starts_with(UNFINISHED) {
            let _ = fs::remove_file(path);
        } else if is_ours(&name) && !path.is_symlink() {
            for shard in names_in(&path).filter(|name| is_shard_name(name)) {
                let _ = fs::remove_file(path.join(shard));
            }
            let _ = fs::remove_dir(path);
        }
    }
}

/// Writes beside `path` and renames, so that a reader finds the old file or the whole new one.
pub(super) fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let dir = parent(path);
    let create = |path: &Path| File::create_new(path);
    let file = tempfile::Builder::new().prefix(UNFINISHED).make_in(dir, create);
    let file = file.map_err(cannot("write", path))?;
    let mut out = BufWriter::new(file.as_file());
    write(&mut out)?;
    out.flush().and_then(|()| file.as_file().sync_all()).map_err(cannot("write", path))?;
    drop(out);
    file.persist(path).map_err(cannot("write", path))?;
    sync_names(dir).map_err(cannot("write", path))
}

pub(super) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes the entries of `dir` outlast a power cut, where the system can sync a folder at all.
pub(super) fn sync_names(dir: &Path) -> io::Result<()> {
    match File::open(dir).map(|dir| dir.sync_all()) {
        Ok(Err(error))
            if !matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) =>
        {
            Err(error)
        }
        _ => Ok(()),
    }
}
