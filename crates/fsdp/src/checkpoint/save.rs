//! Writing a checkpoint.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::Path,
};

use meshplan::{Backend, Diagnostic, Rank, ReduceOp};
use util::file;

use super::{
    PARTS, cannot, failure, folder,
    manifest::{self, Digest, Manifest, SavedParameter},
    tensors::{self, Hashing},
};
use crate::{
    DetailedError, Engine, TrainError, consensus,
    error::{Kind, Result},
};

impl<B: Backend, Batch> Engine<'_, B, Batch> {
    /// Replaces the checkpoint in `dir`, a folder that all ranks share. Each shard is written once,
    /// by its owner, and a crash at any moment leaves the old checkpoint or the new one whole.
    ///
    /// `notes` are keys and values of your own, such as the place in your data. Rank 0's are kept.
    ///
    /// # Errors
    /// A file cannot be written; `dir` has a later or another model's checkpoint, or another job is saving
    /// there; a weight is not finite; or the mesh has failed.
    pub fn save(&self, dir: impl AsRef<Path>, notes: &[(&str, &str)]) -> Result<(), TrainError> {
        Ok(self.save_detailed(dir.as_ref(), notes)?)
    }

    pub(crate) fn save_detailed(&self, dir: &Path, notes: &[(&str, &str)]) -> Result<()> {
        let mesh = self.mesh;
        let is_first = mesh.rank().0 == 0;

        // Rank 0 locks `dir`, makes a new folder in it, and tells all ranks its name.
        let begun = is_first.then(|| self.begin(dir)).transpose();
        let (_lock, name) = consensus::all_succeed(mesh, begun)?.unzip();
        let name = consensus::broadcast(mesh, 0, name.unwrap_or_default().as_bytes())?;
        let name = String::from_utf8_lossy(&name);

        // Each owner writes its shard file, and the sum gives every rank all the digests.
        let group = mesh.dense_gradients()?.shard_group();
        let index = group.index().0 as usize;
        let count = group.size() as usize;
        let path = dir.join(&*name).join(folder::shard_name(index, count));
        let written = self.is_owner.then(|| self.write_shard(&path)).transpose();
        let mut digests = vec![[0; 2]; count];
        digests[index] = consensus::all_succeed(mesh, written)?.unwrap_or_default();
        let digests = consensus::all_reduce(mesh, digests.as_flattened(), ReduceOp::Sum)?;

        // Rank 0 replaces the manifest.
        let committed = is_first.then(|| {
            let digests = digests.as_chunks().0.iter().copied().map(Digest::new);
            commit(dir, &self.manifest(&name, digests.collect(), notes))
        });
        consensus::all_succeed(mesh, committed.unwrap_or(Ok(())))
    }

    /// Returns the lock on `dir`, and the name of a new folder in it.
    fn begin(&self, dir: &Path) -> Result<(File, String)> {
        let lock = folder::lock(dir)?;
        let previous = Manifest::read(dir)?.map(|text| Manifest::parse(dir, &text)).transpose()?;
        if let Some(previous) = previous {
            previous.check_model(dir, &self.model.name, &self.layout)?;
            if previous.steps > self.steps {
                let cause = format!(
                    "{dir:?} has a checkpoint of step {}, which saving step {} would destroy",
                    previous.steps, self.steps
                );
                return Err(failure(cause, "give each job a folder of its own"));
            }
            // A save that failed on a full disk must not keep the next one from fitting.
            folder::remove_stale(dir, &previous.folder);
        } else {
            folder::begin_first_save(dir)?;
        }
        Ok((lock, folder::create(dir, self.steps)?))
    }

    /// Returns the file's length and hash, once it is on the disk.
    fn write_shard(&self, path: &Path) -> Result<[u64; 2]> {
        let rank = self.mesh.rank();
        let mut tensors = Vec::new();
        let mut values = Vec::new();
        for (at, entry) in self.layout.entries() {
            let name = entry.parameter.name();
            let shard = entry.sharding.shard(rank)?;
            for (part, block) in PARTS.iter().zip(self.states[at].parts()) {
                let own = &block[entry.in_block(rank)?];
                if !own.iter().all(|value| value.is_finite()) {
                    let steps = self.steps;
                    let cause =
                        format!("{name:?} is not finite after step {steps}, so it is not saved");
                    return Err(failure(cause, "lower the learning rate"));
                }
                tensors.push((format!("{part}/{name}"), shard.shape().to_vec()));
                values.push(own);
            }
        }
        let write = || {
            let mut out = Hashing::new(BufWriter::new(File::create_new(path)?));
            let steps = self.steps.to_string();
            tensors::write_header(&mut out, (tensors::STEPS, &steps), tensors.into_iter())?;
            values.into_iter().try_for_each(|values| tensors::write_values(&mut out, values))?;
            out.flush()?;
            out.inner.get_ref().sync_all().map(|()| out.digest())
        };
        write().map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => not_shared(path, rank),
            _ => cannot("write", path)(error),
        })
    }

    fn manifest(&self, folder: &str, shards: Vec<Digest>, notes: &[(&str, &str)]) -> Manifest {
        let parameters = self.layout.entries().map(|(_, entry)| SavedParameter {
            name: entry.parameter.name().to_owned(),
            shape: entry.parameter.shape().to_vec(),
            dim: entry.dim,
        });
        Manifest {
            format: manifest::FORMAT,
            model: self.model.name.clone(),
            steps: self.steps,
            notes: notes.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect(),
            folder: folder.to_owned(),
            shards,
            parameters: parameters.collect(),
        }
    }
}

/// Makes the new shard files the checkpoint, and then removes the old ones.
fn commit(dir: &Path, manifest: &Manifest) -> Result<()> {
    let files = dir.join(&manifest.folder);
    let count = manifest.shards.len();
    for path in (0..count).map(|index| files.join(folder::shard_name(index, count))) {
        fs::metadata(&path).map_err(|_| not_shared(&path, Rank(0)))?;
    }
    let synced = file::sync_folder(&files).and_then(|()| file::sync_folder(dir));
    synced.map_err(cannot("write", &files))?;

    let path = dir.join(manifest::NAME);
    let text = serde_json::to_string_pretty(manifest).map_err(cannot("write", &path))? + "\n";
    if text.len() as u64 > manifest::MAX_BYTES {
        let cause = format!("cannot write {path:?}: it would be over the limit of 64 MiB");
        return Err(failure(cause, "shorten the notes"));
    }
    file::replace(&path, |out| out.write_all(text.as_bytes()), |error| error)
        .map_err(cannot("write", &path))?;
    folder::remove_stale(dir, &manifest.folder);
    Ok(())
}

fn not_shared(path: &Path, rank: Rank) -> DetailedError {
    let diagnostic = Diagnostic::new(format!("rank {rank} cannot reach {path:?}"))
        .with_fix("give every rank the same folder, on a file system that all nodes share")
        .with_ranks([rank]);
    Kind::Checkpoint.with(diagnostic)
}
