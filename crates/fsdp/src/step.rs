//! What a step reports.

/// The result of one optimizer step. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// Counted from 1, across resumed runs.
    pub number: u64,
    /// The mean over the examples of all ranks and micro-batches, before the update.
    pub loss: f64,
    /// The norm of that mean's gradient over the whole model, before clipping.
    pub gradient_norm: f64,
    /// The collectives that each rank made.
    pub traffic: Traffic,
}

/// One rank's collectives in one step. A group of one rank makes none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Weights, within the shard group.
    pub all_gather: Volume,
    /// Gradients, within the shard group.
    pub reduce_scatter: Volume,
    /// Shards of gradients, across the replicas.
    pub all_reduce: Volume,
    /// The all-reduce of the loss, the number of examples and the norm, over the world.
    pub scalars: Volume,
}

/// Collectives of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Volume {
    /// How many.
    pub count: u64,
    /// The sum of their larger buffers, padding included. It is not the bytes on the wire.
    pub bytes: u64,
}

impl Volume {
    pub(crate) fn add<T>(&mut self, elements: usize) {
        self.count += 1;
        self.bytes += (elements * size_of::<T>()) as u64;
    }
}
