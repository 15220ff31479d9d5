//! Resuming a checkpoint, on the mesh that wrote it or on any other.

use meshplan::{Backend, OpenMesh, ndarray::ArrayViewMutD};

use super::{Checkpoint, PARTS, tensors::ShardFile};
use crate::{Engine, Model, Options, TrainError, consensus, error::Result, layout::FITS};

impl<'m, B: Backend, Batch> Engine<'m, B, Batch> {
    /// Like [`new`](Self::new), with the weights, the optimizer's state and the step count of
    /// `checkpoint`, whatever mesh and strategy wrote it.
    ///
    /// # Errors
    /// As [`new`](Self::new); a checkpoint of another model; or a shard file that is missing, cut
    /// or altered, which the message names.
    pub fn resume(
        mesh: &'m OpenMesh<B>,
        model: Model<Batch>,
        options: &Options,
        checkpoint: &Checkpoint,
    ) -> Result<Self, TrainError> {
        Ok(Self::resume_detailed(mesh, model, options, checkpoint)?)
    }

    pub(crate) fn resume_detailed(
        mesh: &'m OpenMesh<B>,
        model: Model<Batch>,
        options: &Options,
        checkpoint: &Checkpoint,
    ) -> Result<Self> {
        let mut engine = Self::zeroed(mesh, model, options)?;
        consensus::check_same(mesh, "their checkpoints", &format!("{:?}", checkpoint.manifest))?;
        consensus::all_succeed(mesh, engine.load(checkpoint))?;
        Ok(engine)
    }

    /// Reads this rank's shards from every file that overlaps them.
    fn load(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let Checkpoint { dir, manifest } = checkpoint;
        manifest.check_model(dir, &self.model.name, &self.layout)?;
        let rank = self.mesh.rank();
        let by_name = manifest.by_name();
        let world = self.mesh.plan().cluster().world() as usize;
        for index in 0..manifest.shards.len() {
            let mut wanted = Vec::new();
            for (at, entry) in self.layout.entries() {
                let own = entry.sharding.shard(rank)?;
                let saved = by_name[entry.parameter.name()];
                if manifest.shard(saved, index)?.overlap(&own).is_some() {
                    wanted.push((at, entry.in_block(rank)?, own, saved));
                }
            }
            // A file that has only empty shards is still checked, by one rank.
            if wanted.is_empty() && index % world != rank.0 as usize {
                continue;
            }
            let file = ShardFile::verify(checkpoint, index)?;
            for (at, range, own, saved) in wanted {
                for (part, block) in PARTS.into_iter().zip(self.states[at].parts_mut()) {
                    let values = ArrayViewMutD::from_shape(own.shape(), &mut block[range.clone()]);
                    file.copy(part, saved, &own, &mut values.expect(FITS))?;
                }
            }
        }
        self.steps = manifest.steps;
        Ok(())
    }
}
