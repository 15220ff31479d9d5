//! From shard files to one ordinary safetensors file.

use std::{fs, io::Read, path::Path};

use meshplan::{Mesh, Rank, Sharding, Spec, ndarray::ArrayViewMutD};

use super::{
    Checkpoint, PARTS, cannot, folder, manifest,
    tensors::{self, ShardFile},
};
use crate::{
    error::{Result, zeros},
    layout::FITS,
};

impl Checkpoint {
    /// Writes the whole weights, in `f32` and under their own names, to one safetensors file. It
    /// needs no mesh, and holds one parameter in memory at a time.
    ///
    /// # Errors
    /// A shard file is missing, cut or altered; or `file` is part of the checkpoint, is another
    /// kind of file, or cannot be written. An older `file` then stays as it was.
    pub fn merge(&self, file: impl AsRef<Path>) -> Result<()> {
        let (path, parameters) = (file.as_ref(), &self.manifest.parameters);
        self.check_destination(path)?;
        let shards = (0..self.manifest.shards.len()).map(|index| ShardFile::verify(self, index));
        let shards: Vec<_> = shards.collect::<Result<_>>()?;
        let unsharded = Spec::replicated(&Mesh::new([("shard", 1)])?);
        folder::replace(path, |out| {
            let shapes = parameters.iter().map(|saved| (saved.name.clone(), saved.shape.clone()));
            // Hugging Face's loaders look for this key.
            tensors::write_header(out, ("format", "pt"), shapes).map_err(cannot("write", path))?;
            for parameter in parameters {
                let whole = Sharding::new(&unsharded, &parameter.shape)?.shard(Rank(0))?;
                let mut values = zeros(whole.len())?;
                let mut view = ArrayViewMutD::from_shape(whole.shape(), &mut values).expect(FITS);
                for shard in &shards {
                    shard.copy((PARTS[0], parameter), &whole, &mut view)?;
                }
                tensors::write_values(out, &values).map_err(cannot("write", path))?;
            }
            Ok(())
        })
    }

    fn check_destination(&self, path: &Path) -> Result<()> {
        let real = |path: &Path| fs::canonicalize(path).ok();
        let is = |path, name: &str| {
            real(path).is_some_and(|path| Some(path) == real(&self.dir.join(name)))
        };
        if is(path, manifest::NAME) || is(folder::parent(path), &self.manifest.folder) {
            return Err(cannot("write", path)("it belongs to the checkpoint; choose another name"));
        }
        // The rename would replace a device or a pipe.
        if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
            return Err(cannot("write", path)("it is not an ordinary file; give a file's name"));
        }
        // A safetensors file has its header's length, and then a JSON object.
        let mut start = Vec::new();
        if path.exists() {
            let read = fs::File::open(path).and_then(|file| file.take(9).read_to_end(&mut start));
            read.map_err(cannot("read", path))?;
        }
        if !matches!(start[..], [] | [_, _, _, _, 0, 0, 0, 0, b'{']) {
            return Err(cannot("write", path)(
                "it exists and is no safetensors file; choose another name",
            ));
        }
        Ok(())
    }
}
