//! One change of one axis's placement, and what it sends.

use super::StepKind;
use crate::{
    Placement::{self, Partial, Replicate, Shard},
    Sharding,
    spec::Layout,
};

/// A step of a reshard, on layouts alone.
#[derive(Clone, Copy)]
pub(super) struct Move {
    pub kind: StepKind,
    pub axis: u8,
    pub before: Layout,
    pub after: Layout,
}

/// What a move sends, in elements.
#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    /// The length of one member's block in the collective.
    pub block: usize,
    /// What the busiest rank sends.
    pub sent: u128,
}

impl Move {
    /// `None` if nothing changes, or if `axis` is not the innermost of its dim: an outer axis's
    /// shards are cut further, so they cannot be moved as wholes.
    pub fn new(before: Layout, axis: u8, to: Placement) -> Option<Self> {
        let kind = match (before.placement(axis), to) {
            (from, to) if from == to => return None,
            (Shard(dim), _) if before.axes_of(dim).next_back() != Some(axis) => return None,
            (Shard(_), Replicate) => StepKind::AllGather,
            (Shard(_), Shard(_)) => StepKind::AllToAll,
            (Shard(_), Partial) => StepKind::Pad,
            (Partial, Shard(_)) => StepKind::ReduceScatter,
            (Partial, _) => StepKind::AllReduce,
            (Replicate, Shard(_)) => StepKind::Slice,
            (Replicate, _) => StepKind::KeepFirst,
        };
        Some(Self { kind, axis, before, after: before.with(axis, to) })
    }

    pub fn cost(&self, tensor: &Sharding) -> Cost {
        let sizes = tensor.spec().mesh().shape();
        let largest = |layout: &Layout, dim| {
            layout.axes_of(dim).fold(tensor.shape()[dim], |size, axis| {
                size.div_ceil(sizes[usize::from(axis)] as usize)
            })
        };
        // What one member passes to another lies in the shards both before and after.
        let block: usize = (0..tensor.shape().len())
            .map(|dim| largest(&self.before, dim).min(largest(&self.after, dim)))
            .product();
        let members = u128::from(sizes[usize::from(self.axis)]);
        let sent = match self.kind {
            StepKind::Slice | StepKind::Pad | StepKind::KeepFirst => return Cost::default(),
            StepKind::AllReduce => (2 * block as u128 * (members - 1)).div_ceil(members),
            _ => block as u128 * (members - 1),
        };
        Cost { block, sent }
    }
}
