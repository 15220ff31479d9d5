//! The steps from one sharding to another.

mod cost;
mod search;

use std::fmt;

use cost::{Cost, Move};
use mesh::Axis;
use util::text;

use crate::{AxesError, Sharding, arrays::check_shape};

/// The steps that turn one sharding of a tensor into another on the same mesh, chosen to send the
/// fewest bytes. An axis that both replicate, or both hold partial sums over, is never used.
///
/// ```
/// # use {mesh::*, meshplan_axes::*};
/// let mesh = Mesh::new([("x", 4)])?;
/// let on = |placement| Sharding::new(&Spec::from_placements(&mesh, &[placement])?, &[8, 8]);
/// let reshard = Reshard::new(&on(Placement::Shard(0))?, &on(Placement::Shard(1))?)?;
/// assert_eq!(reshard.steps()[0].kind(), StepKind::AllToAll);
/// assert_eq!(reshard.bytes_sent(size_of::<f32>()), 48);
/// # Ok::<(), AxesError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reshard {
    source: Sharding,
    target: Sharding,
    steps: Vec<ReshardStep>,
    is_cheapest: bool,
}

/// What a [`ReshardStep`] does. It prints in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StepKind {
    /// From shards to replicas.
    AllGather,
    /// From shards of one dim to shards of another.
    AllToAll,
    /// From partial sums to replicas.
    AllReduce,
    /// From partial sums to shards.
    ReduceScatter,
    /// From replicas to shards: each rank keeps its part. Nothing is sent.
    Slice,
    /// From shards to partial sums: each rank surrounds its part with zeros. Nothing is sent.
    Pad,
    /// From replicas to partial sums: all ranks but the first take zeros. Nothing is sent.
    KeepFirst,
}

/// One step of a [`Reshard`], over one mesh axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReshardStep {
    kind: StepKind,
    axis: Axis,
    before: Sharding,
    after: Sharding,
    block: usize,
    sent: u128,
}

impl Reshard {
    /// Plans the way from `source` to `target`.
    ///
    /// # Errors
    /// Their meshes or shapes differ.
    pub fn new(source: &Sharding, target: &Sharding) -> Result<Self, AxesError> {
        let mesh = source.spec().mesh();
        if mesh != target.spec().mesh() {
            return Err(AxesError::OtherMesh {
                from: mesh.clone(),
                to: target.spec().mesh().clone(),
            });
        }
        check_shape(|| "the target".to_owned(), target.shape(), source.shape())?;
        let start = source.spec().effective_layout();
        let goal = target.spec().effective_layout();
        let cheapest = search::cheapest(source, start, goal);
        let is_cheapest = cheapest.is_some();
        let step = |step: Move| {
            let Cost { block, sent } = step.cost(source);
            let axis = source.spec().axis(step.axis).clone();
            ReshardStep {
                kind: step.kind,
                axis,
                before: source.laid_out(step.before),
                after: source.laid_out(step.after),
                block,
                sent,
            }
        };
        let steps = cheapest
            .unwrap_or_else(|| search::greedy(source, start, goal))
            .into_iter()
            .map(step)
            .collect();
        Ok(Self { source: source.clone(), target: target.clone(), steps, is_cheapest })
    }

    /// Where it starts.
    pub fn source(&self) -> &Sharding {
        &self.source
    }

    /// Where it ends.
    pub fn target(&self) -> &Sharding {
        &self.target
    }

    /// The steps, in order. Axes of size 1 need none.
    pub fn steps(&self) -> &[ReshardStep] {
        &self.steps
    }

    /// The sum of [`ReshardStep::bytes_sent`].
    pub fn bytes_sent(&self, element_bytes: usize) -> u64 {
        self.steps
            .iter()
            .fold(0, |total: u64, step| total.saturating_add(step.bytes_sent(element_bytes)))
    }

    /// Whether the search finished. With about six or more axes in motion it gives up, and takes a
    /// way that is right but may send more, and may pass through much larger shards.
    pub fn is_cheapest(&self) -> bool {
        self.is_cheapest
    }
}

impl ReshardStep {
    /// What it does.
    pub fn kind(&self) -> StepKind {
        self.kind
    }

    /// The mesh axis whose groups do it.
    pub fn axis(&self) -> &Axis {
        &self.axis
    }

    /// The sharding that it finds, without axes of size 1.
    pub fn before(&self) -> &Sharding {
        &self.before
    }

    /// The sharding that it leaves, without axes of size 1.
    pub fn after(&self) -> &Sharding {
        &self.after
    }

    /// The elements of one member's block in the collective, to which smaller blocks are padded.
    /// For an all-reduce it is the largest shard, and for a local step 0.
    pub fn block_len(&self) -> usize {
        self.block
    }

    /// The bytes that the busiest rank sends, padding included, as on a ring: a block to each other
    /// member, or for an all-reduce twice the others' share of the shard. It saturates.
    pub fn bytes_sent(&self, element_bytes: usize) -> u64 {
        self.sent.saturating_mul(element_bytes as u128).try_into().unwrap_or(u64::MAX)
    }
}

impl fmt::Display for StepKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::AllGather => "all_gather",
            Self::AllToAll => "all_to_all",
            Self::AllReduce => "all_reduce",
            Self::ReduceScatter => "reduce_scatter",
            Self::Slice => "slice",
            Self::Pad => "pad",
            Self::KeepFirst => "keep_first",
        })
    }
}

impl fmt::Display for ReshardStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {} gives {}", self.kind, text::shown(self.axis.name()), self.after.spec())
    }
}
