//! Checkpoints: a folder of shard files, and a manifest that names it.
//!
//! A save fills a new folder, and then replaces the manifest by a rename. Until that moment the old
//! manifest names the old folder, which is whole; from then on the new one is.

mod folder;
mod load;
mod manifest;
mod merge;
mod save;
mod tensors;

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

pub(crate) use folder::check_writable;
use manifest::Manifest;
use meshplan::{Backend, Diagnostic, OpenMesh};
use util::text::printable;

use crate::{
    DetailedError, TrainError, consensus,
    error::{Kind, Result},
};

/// The prefixes of a parameter's tensors in a shard file, in the order of `State::parts`.
const PARTS: [&str; 3] = ["weights", "mean", "mean_square"];

/// A checkpoint that [`Engine::save`](crate::Engine::save) wrote. Only its manifest has been read.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    dir: PathBuf,
    manifest: Manifest,
}

impl Checkpoint {
    /// The checkpoint in `dir`, for one process alone.
    ///
    /// # Errors
    /// There is none, or its manifest is damaged or of a newer format.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, TrainError> {
        let dir = dir.as_ref();
        let text = Manifest::read(dir)?.ok_or_else(|| {
            let fix = "give the folder that a checkpoint was saved to";
            failure(format!("{dir:?} has no {}", manifest::NAME), fix)
        })?;
        Ok(Self::parse(dir, &text)?)
    }

    /// The checkpoint in `dir`, or `None` if no save has finished there. Every rank must call it, and
    /// all get what rank 0 sees.
    ///
    /// # Errors
    /// The manifest is unreadable, damaged or of a newer format; or the mesh has failed.
    pub fn find<B: Backend>(
        mesh: &OpenMesh<B>,
        dir: impl AsRef<Path>,
    ) -> Result<Option<Self>, TrainError> {
        Ok(Self::find_detailed(mesh, dir.as_ref())?)
    }

    pub(crate) fn find_detailed<B: Backend>(
        mesh: &OpenMesh<B>,
        dir: &Path,
    ) -> Result<Option<Self>> {
        let seen = if mesh.rank().0 == 0 { Manifest::read(dir) } else { Ok(None) };
        let seen = consensus::all_succeed(mesh, seen)?;
        let text = consensus::broadcast(mesh, 0, &seen.unwrap_or_default())?;
        (!text.is_empty()).then(|| Self::parse(dir, &text)).transpose()
    }

    /// How many steps its weights have had.
    pub fn steps(&self) -> u64 {
        self.manifest.steps
    }

    /// What was saved with it under `key`.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.manifest.notes.get(key).map(String::as_str)
    }

    fn parse(dir: &Path, text: &[u8]) -> Result<Self> {
        Ok(Self { dir: dir.to_owned(), manifest: Manifest::parse(dir, text)? })
    }
}

fn failure(cause: String, fix: &str) -> DetailedError {
    Kind::Checkpoint.with(Diagnostic::new(cause).with_fix(fix))
}

/// Turns an I/O error into `cannot VERB PATH: error`.
fn cannot<E: Display>(verb: &str, path: &Path) -> impl Fn(E) -> DetailedError {
    move |error| Kind::Checkpoint.with(Diagnostic::new(format!("cannot {verb} {path:?}: {error}")))
}

fn damaged(path: &Path, how: impl Display) -> DetailedError {
    // A parser's message can quote the file.
    let how = printable(&how.to_string());
    failure(format!("{path:?} {how}"), "restore it from a copy, or start afresh in another folder")
}
