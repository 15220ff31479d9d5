//! Replacing a file whole or not at all, and not by mistake.

use std::{
    fs::{self, File},
    io::{self, BufWriter, ErrorKind, Read, Write},
    path::Path,
};

/// How the name of a file starts until [`replace`] renames it. A crash can leave one behind.
pub const TEMP_PREFIX: &str = ".unfinished-";

/// Has `write` fill a temporary file, and renames that to `path`. A reader finds the old file or the
/// whole new one, even after a power cut. The new file keeps the old one's permissions.
///
/// # Errors
/// The error of `write`, or an I/O error passed through `io_error`.
pub fn replace<E>(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<(), E>,
    io_error: impl Fn(io::Error) -> E,
) -> Result<(), E> {
    let folder = parent_folder(path);
    // `tempfile` would create it for its owner alone; this follows the umask.
    let create = |path: &Path| File::create_new(path);
    let temp = tempfile::Builder::new().prefix(TEMP_PREFIX).make_in(folder, create);
    let temp = temp.map_err(&io_error)?;
    if let Ok(existing) = fs::metadata(path) {
        temp.as_file().set_permissions(existing.permissions()).map_err(&io_error)?;
    }
    let mut out = BufWriter::new(temp.as_file());
    write(&mut out)?;
    let file = out.into_inner().map_err(|failed| io_error(failed.into_error()))?;
    file.sync_all().map_err(&io_error)?;
    temp.persist(path).map_err(|failed| io_error(failed.error))?;
    sync_folder(folder).map_err(io_error)
}

/// [`replace`] for an output that the user named. It follows a symbolic link, and writes straight
/// into a pipe or device, which a rename would destroy.
///
/// # Errors
/// The system's. An old file then stays whole.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
        return fs::write(path, bytes);
    }
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    replace(&target, |out| out.write_all(bytes), |error| error)
}

/// Whether writing to `path` destroys no other kind of file: nothing is there, it is empty or no
/// ordinary file, or `is_same_kind` accepts its first 1024 bytes.
///
/// In `--html topo.xml job.log`, the name of the output was left out.
pub fn may_replace(path: &Path, is_same_kind: impl FnOnce(&[u8]) -> bool) -> bool {
    if !fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0) {
        return true;
    }
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(1024).read_to_end(&mut start));
    read.is_ok() && is_same_kind(&start)
}

/// Whether two paths lead to one existing file or folder.
pub fn is_same(first: &Path, second: &Path) -> bool {
    matches!((fs::canonicalize(first), fs::canonicalize(second)), (Ok(a), Ok(b)) if a == b)
}

/// The folder that holds `path`, which is `.` for a bare name.
pub fn parent_folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes the entries of `folder` outlast a power cut, where the system can sync a folder at all.
///
/// # Errors
/// The sync is supported, and failed.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    let Ok(folder) = File::open(folder) else { return Ok(()) };
    match folder.sync_all() {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
            Ok(())
        }
        synced => synced,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("plan");
        write_atomically(&path, b"old").unwrap();
        let fail_halfway = |out: &mut dyn Write| {
            out.write_all(b"ne")?;
            Err(io::Error::other("disk full"))
        };
        assert!(replace(&path, fail_halfway, |error| error).is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[cfg(unix)]
    #[test]
    fn links_and_permissions_are_kept() {
        use std::os::unix::fs::{PermissionsExt, symlink};

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("job.sh");
        let link = folder.path().join("link");
        fs::write(&path, "old").unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o750)).unwrap();
        symlink(&path, &link).unwrap();
        write_atomically(&link, b"new").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o750);
        assert!(is_same(&path, &link));
    }

    #[test]
    fn only_a_file_of_the_same_kind_may_be_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        let is_svg = |start: &[u8]| start.starts_with(b"<svg");
        assert!(may_replace(&path, is_svg));
        for (content, allowed) in [("", true), ("<svg>", true), ("<system>", false)] {
            fs::write(&path, content).unwrap();
            assert_eq!(may_replace(&path, is_svg), allowed, "{content}");
        }
    }
}
