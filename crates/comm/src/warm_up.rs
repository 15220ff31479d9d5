//! Makes NCCL connect before the first step.

use std::{iter, ops::Deref};

use crate::{Backend, Communicator, OpenMesh, ReduceOp, error::Result};

impl<B: Backend, M: Deref<Target = OpenMesh<B>>> Communicator<'_, B, M> {
    /// Runs an all-reduce, an all-gather and a reduce-scatter at sizes that double up to `bytes`,
    /// and waits for them. Every member must call it, with the same size.
    ///
    /// From 2.22, NCCL connects for an algorithm when it first picks it. That call waits for the
    /// other members and allocates memory, so after a warm-up neither is likely to happen within a
    /// step. Sends connect each pair of members apart; one all-to-all connects them all.
    ///
    /// # Errors
    /// There is not that much memory, or the mesh has failed.
    pub fn warm_up(&self, bytes: usize) -> Result<()> {
        let members = self.size() as usize;
        let largest_block = (bytes / size_of::<f32>() / members).max(1);
        let stream = self.mesh().stream()?;
        let buffer = self.mesh().allocate::<f32>(largest_block * members)?;
        let halved = |&block: &usize| (block > 1).then_some(block / 2);
        for block in iter::successors(Some(largest_block), halved) {
            let whole = buffer.slice(..block * members);
            let own = self.own_block(whole)?;
            self.all_reduce(whole, whole, ReduceOp::Sum, &stream)?;
            self.all_gather(own, whole, &stream)?;
            self.reduce_scatter(whole, own, ReduceOp::Sum, &stream)?;
        }
        self.mesh().synchronize(&stream)
    }
}
