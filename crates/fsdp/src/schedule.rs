//! What a strategy keeps, and so the order in which a step gathers.

use meshplan::TrainingState;

use crate::layout::{Bucket, Layout};

/// What a rank holds whole for one bucket throughout a step.
#[derive(Clone, Copy)]
pub(crate) struct Retained {
    /// Whether its weights are gathered once a step. If not, they are gathered for each pass, into a
    /// buffer that all such buckets share.
    pub weights: bool,
    /// Whether its gradient is summed over the micro-batches and reduced once. If not, it is
    /// reduce-scattered after each micro-batch.
    pub gradient: bool,
}

impl Retained {
    pub fn of(bucket: &Bucket, layout: &Layout, shard_size: usize) -> Self {
        let keeps = |state: TrainingState| {
            bucket.is_root || shard_size == 1 || !state.is_sharded_by(layout.strategy)
        };
        Self {
            weights: keeps(TrainingState::Parameters),
            gradient: keeps(TrainingState::Gradients),
        }
    }
}

/// One unit's forward or backward pass.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    pub micro_batch: usize,
    pub unit: usize,
    pub is_backward: bool,
    /// Whether the unit's bucket must be gathered first.
    pub gathers: bool,
    /// Whether the unit's bucket is to be reduced afterwards.
    pub reduces: bool,
}

/// The passes of a step, in order. They depend on nothing that differs between ranks, so all ranks
/// issue their collectives in one order.
pub(crate) fn passes(layout: &Layout, retained: &[Retained], micro_batches: usize) -> Vec<Pass> {
    let units = 0..layout.unit_entries.len();
    // A bucket's gradient is complete after the backward pass of its first unit.
    let mut first_unit = vec![0; retained.len()];
    for unit in units.clone().rev() {
        if let Some(bucket) = layout.bucket_of(unit) {
            first_unit[bucket] = unit;
        }
    }

    let mut is_gathered = vec![false; retained.len()];
    // The bucket whose weights are in the shared buffer.
    let mut transient = None;
    let mut passes = Vec::new();
    for micro_batch in 0..micro_batches {
        let forward = units.clone().map(|unit| (unit, false));
        for (unit, is_backward) in forward.chain(units.clone().rev().map(|unit| (unit, true))) {
            let gathers = layout.bucket_of(unit).is_some_and(|bucket| {
                if retained[bucket].weights {
                    !std::mem::replace(&mut is_gathered[bucket], true)
                } else {
                    // The last unit of one pass is the first of the next, and needs no second gather.
                    transient.replace(bucket) != Some(bucket)
                }
            });
            let reduces = layout.bucket_of(unit).is_some_and(|bucket| {
                let is_due = !retained[bucket].gradient || micro_batch + 1 == micro_batches;
                is_backward && first_unit[bucket] == unit && is_due
            });
            passes.push(Pass { micro_batch, unit, is_backward, gathers, reduces });
        }
    }
    passes
}
