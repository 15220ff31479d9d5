//! A store in a shared folder.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read},
    path::{Path, PathBuf},
    process,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::RwLock;

use super::Store;

const MAX_BYTES: u64 = 16 << 20;
/// How the file of every key starts. Whatever else is in the folder is the user's.
const KEY_PREFIX: &str = ".meshplan-key_";
const LOCK: &str = "meshplan.lock";

/// A store in a folder that all ranks share, with one file for each key and up to 16 MiB in each.
///
/// The last process to let go of the folder removes the store's files, those of killed ranks
/// included. On a file system without locks, a failed job leaves a few behind.
#[derive(Clone, Debug)]
pub struct FolderStore {
    folder: PathBuf,
    folder_lock: Arc<FolderLock>,
}

/// A shared lock on the folder, which a killed process gives up too.
#[derive(Debug)]
struct FolderLock {
    folder: PathBuf,
    /// `None` once released. Writers hold it, so that no file appears after the sweep.
    lock: RwLock<Option<File>>,
    process: u32,
}

impl FolderLock {
    fn take(folder: &Path) -> io::Result<Self> {
        let path = folder.join(LOCK);
        let open = || File::options().read(true).append(true).create(true).open(&path);
        let mut lock = open()?;
        let start = Instant::now();
        // An earlier job may be sweeping, and then removes the very file that was opened.
        while start.elapsed() < Duration::from_secs(1) {
            match lock.try_lock_shared() {
                Ok(()) if path.exists() => break,
                Err(fs::TryLockError::Error(_)) => break,
                _ => thread::sleep(Duration::from_millis(2)),
            }
            lock = open()?;
        }
        Ok(Self { folder: folder.to_owned(), lock: Some(lock).into(), process: process::id() })
    }

    fn release(&self) {
        if self.process != process::id() {
            return;
        }
        let Some(lock) = self.lock.write().take() else { return };
        if lock.unlock().is_err() || lock.try_lock().is_err() {
            return;
        }
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let ours = files.filter(|file| file.file_name().to_string_lossy().starts_with(KEY_PREFIX));
        ours.map(|file| file.path())
            .chain([self.folder.join(LOCK)])
            .for_each(|path| _ = fs::remove_file(path));
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        self.release();
    }
}

impl FolderStore {
    /// A store in `folder`, which is created if need be.
    ///
    /// # Errors
    /// The folder cannot be created or written.
    pub fn new(folder: impl Into<PathBuf>) -> io::Result<Self> {
        let folder = std::path::absolute(folder.into())?;
        let folder_lock = fs::create_dir_all(&folder)
            .and_then(|()| FolderLock::take(&folder))
            .map_err(|error| {
                io::Error::new(
                    error.kind(),
                    format!("cannot write to {}: {error}", folder.display()),
                )
            })?;
        Ok(Self { folder, folder_lock: Arc::new(folder_lock) })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Lets go of the folder now, whichever threads still hold a clone.
    pub(crate) fn release(&self) {
        self.folder_lock.release();
    }

    /// Writes `value` to a temporary file, which `place` then renames or links to the key's file.
    fn publish(
        &self,
        key: &str,
        value: &[u8],
        place: impl FnOnce(&Path, &Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let path = self.path(key)?;
        let folder_lock = self.folder_lock.lock.read();
        folder_lock.as_ref().ok_or_else(|| io::Error::other("this rank has left the folder"))?;
        let draft =
            path.with_extension(format!("{:x}", getrandom::u64().map_err(io::Error::other)?));
        let placed = fs::write(&draft, value).and_then(|()| place(&draft, &path));
        let _ = fs::remove_file(&draft);
        placed
    }

    fn path(&self, key: &str) -> io::Result<PathBuf> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '/';
        if key.is_empty() || !key.chars().all(allowed) {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                format!("key {key:?} may hold only letters, digits, - and /"),
            ));
        }
        Ok(self.folder.join(KEY_PREFIX.to_owned() + &key.replace('/', "_")))
    }
}

impl Store for FolderStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.publish(key, value, |draft, path| fs::rename(draft, path))
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<bool> {
        match self.publish(key, value, |draft, path| fs::hard_link(draft, path)) {
            // NFS says so too when it repeats a link whose reply was lost.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Ok(self.get(key, Duration::ZERO)?.is_some_and(|held| held == value))
            }
            linked => linked.map(|()| true),
        }
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        let path = self.path(key)?;
        let start = Instant::now();
        loop {
            // Opening the folder makes an NFS client drop a cached "not found".
            fs::read_dir(&self.folder)?;
            match File::open(&path) {
                Ok(file) => {
                    let mut value = Vec::new();
                    file.take(MAX_BYTES + 1).read_to_end(&mut value)?;
                    let whole = value.len() as u64 <= MAX_BYTES;
                    return whole
                        .then_some(Some(value))
                        .ok_or_else(|| io::Error::other("the value is over 16 MiB"));
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle
                    ) => {}
                Err(error) => return Err(error),
            }
            let waited = start.elapsed();
            if waited >= wait {
                return Ok(None);
            }
            thread::sleep(
                (waited / 2).clamp(Duration::from_micros(200), Duration::from_millis(20)),
            );
        }
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        fs::remove_file(self.path(key)?)
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }
}
