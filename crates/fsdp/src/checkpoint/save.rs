//! Writing a checkpoint.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::Path,
};

use meshplan::{Backend, ReduceOp};

use super::{
    PARTS, cannot, folder,
    manifest::{self, Digest, Manifest, SavedParameter},
    tensors::{self, Hashing},
};
use crate::{Engine, TrainError, error::Result, together};

impl<B: Backend, Batch> Engine<'_, B, Batch> {
    /// Replaces the checkpoint in `dir`, a folder that all ranks share. Each shard is written once,
    /// by its owner, and a crash at any moment leaves the old checkpoint or the new one whole.
    ///
    /// `notes` are keys and values of your own, such as the place in your data. Rank 0's are kept.
    ///
    /// # Errors
    /// A file cannot be written; `dir` has a later or another model's checkpoint, or another job is saving
    /// there; a weight is not finite; or the mesh has failed.
    pub fn save(&self, dir: impl AsRef<Path>, notes: &[(&str, &str)]) -> Result<()> {
        let (mesh, dir, is_first) = (self.mesh, dir.as_ref(), self.mesh.rank().0 == 0);
        let begun = is_first.then(|| self.begin(dir)).transpose();
        let (_lock, name) = together::all_succeed(mesh, begun)?.unzip();
        let name = together::bytes_of(mesh, 0, name.unwrap_or_default().as_bytes())?;
        let name = String::from_utf8_lossy(&name);

        let group = mesh.dense_gradients()?.shard_group();
        let (index, count) = (group.index().0 as usize, group.size() as usize);
        let path = dir.join(&*name).join(folder::shard_name(index, count));
        let written = self.is_owner.then(|| self.write_shard(&path)).transpose();
        let mut digests = vec![[0; 2]; count];
        digests[index] = together::all_succeed(mesh, written)?.unwrap_or_default();
        let digests = together::reduce(mesh, digests.as_flattened(), ReduceOp::Sum)?;

        let committed = is_first.then(|| {
            let digests = digests.as_chunks().0.iter().copied().map(Digest::new);
            commit(dir, &self.manifest(&name, digests.collect(), notes))
        });
        together::all_succeed(mesh, committed.unwrap_or(Ok(())))
    }

    /// Returns the lock on `dir`, and the name of a new folder in it.
    fn begin(&self, dir: &Path) -> Result<(File, String)> {
        let lock = folder::lock(dir)?;
        let previous = Manifest::read(dir)?.map(|text| Manifest::parse(dir, &text)).transpose()?;
        if let Some(previous) = previous {
            previous.check_model(dir, &self.model.name, &self.layout)?;
            if previous.steps > self.steps {
                return Err(TrainError::Checkpoint(format!(
                    "{dir:?} has a checkpoint of step {}, which saving step {} would destroy; give each job a folder of its own",
                    previous.steps, self.steps
                )));
            }
            // A save that failed on a full disk must not keep the next one from fitting.
            folder::sweep(dir, &previous.folder);
        } else {
            folder::begin_first_save(dir)?;
        }
        Ok((lock, folder::create(dir, self.steps)?))
    }

    /// Returns the file's length and hash, once it is on the disk.
    fn write_shard(&self, path: &Path) -> Result<[u64; 2]> {
        let (rank, mut tensors, mut values) = (self.mesh.rank(), Vec::new(), Vec::new());
        for (at, entry) in self.layout.entries() {
            let (name, shard) = (entry.parameter.name(), entry.sharding.shard(rank)?);
            for (part, block) in PARTS.iter().zip(self.states[at].parts()) {
                let own = &block[entry.in_block(rank)?];
                if !own.iter().all(|value| value.is_finite()) {
                    return Err(TrainError::Checkpoint(format!(
                        "{name:?} is not finite after step {}, so it is not saved; lower the learning rate",
                        self.steps
                    )));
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
            std::io::ErrorKind::NotFound => not_shared(path, rank.0),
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

fn commit(dir: &Path, manifest: &Manifest) -> Result<()> {
    let (files, count) = (dir.join(&manifest.folder), manifest.shards.len());
    for path in (0..count).map(|index| files.join(folder::shard_name(index, count))) {
        fs::metadata(&path).map_err(|_| not_shared(&path, 0))?;
    }
    let synced = folder::sync_names(&files).and_then(|()| folder::sync_names(dir));
    synced.map_err(cannot("write", &files))?;

    let path = dir.join(manifest::NAME);
    let text = serde_json::to_string_pretty(manifest).map_err(cannot("write", &path))? + "\n";
    if text.len() as u64 > manifest::MOST_BYTES {
        return Err(cannot("write", &path)(
            "it would be over the limit of 64 MiB; shorten the notes",
        ));
    }
    folder::replace(&path, |out| out.write_all(text.as_bytes()).map_err(cannot("write", &path)))?;
    folder::sweep(dir, &manifest.folder);
    Ok(())
}

fn not_shared(path: &Path, rank: u32) -> TrainError {
    TrainError::Checkpoint(format!(
        "rank {rank} cannot reach {path:?}; give every rank the same folder, on a file system that all nodes share"
    ))
}
