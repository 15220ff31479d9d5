//! Runs reshard steps on ndarrays, over any back end.

use axes::{AxesError, Reshard, ReshardStep, Shard, StepKind};
use comm::{Backend, CommError, Element, OpenMesh, ReduceOp, Stream};
use mesh::GroupRank;
use ndarray::{
    ArrayD, ArrayRef, ArrayViewD, ArrayViewMutD, AxisDescription, Dimension, IxDyn, Slice,
};

/// Why [`reshard`] failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReshardError {
    /// The shard does not fit the source, or the rank is outside its mesh. Nothing was sent.
    #[error(transparent)]
    Axes(#[from] AxesError),
    /// A collective failed, or an axis has no communicator.
    #[error(transparent)]
    Comm(#[from] CommError),
}

/// Turns this rank's shard of the source into its shard of the target. Every rank of the
/// shardings' mesh must call it, with the same `steps`.
///
/// The arrays are on the host, so each collective is staged through the back end's buffers.
///
/// # Errors
/// See [`ReshardError`].
///
/// # Examples
/// ```
/// use meshplan::*;
///
/// let plan = Request::from_axes([("x", None)]).resolve(&Cluster::from_hosts(["a", "a"])?)?;
/// let whole = ndarray::array![[1, 2, 3], [4, 5, 6]];
/// let by = |dim| Sharding::new(&Spec::from_placements(plan.mesh(), &[Placement::Shard(dim)])?, &[2, 3]);
/// let steps = Reshard::new(&by(0)?, &by(1)?)?;
///
/// let columns = Threads::run(&plan, &OpenOptions::new(), |mesh| {
///     let row = steps.source().view(&whole, mesh.rank())?;
///     reshard(mesh, &steps, &row, &mesh.stream()?)
/// })?;
/// assert_eq!(columns[1], ndarray::array![[3], [6]].into_dyn());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn reshard<B: Backend, T: Element, D: Dimension>(
    mesh: &OpenMesh<B>,
    steps: &Reshard,
    shard: &ArrayRef<T, D>,
    stream: &Stream<B>,
) -> Result<ArrayD<T>, ReshardError> {
    steps.source().check_local(shard.shape(), mesh.rank())?;
    let mut held = shard.to_owned().into_dyn();
    for step in steps.steps() {
        held = run_step(mesh, step, &held, stream)?;
    }
    Ok(held)
}

fn run_step<B: Backend, T: Element>(
    mesh: &OpenMesh<B>,
    step: &ReshardStep,
    held: &ArrayD<T>,
    stream: &Stream<B>,
) -> Result<ArrayD<T>, ReshardError> {
    let rank = mesh.rank();
    let before = step.before().shard(rank)?;
    let after = step.after().shard(rank)?;
    let mut result = ArrayD::default(IxDyn(after.shape()));
    if matches!(step.kind(), StepKind::Slice | StepKind::Pad | StepKind::KeepFirst) {
        if step.kind() != StepKind::KeepFirst
            || step.axis().index(rank).map_err(AxesError::from)? == GroupRank(0)
        {
            overlap_mut(&mut result, &after, &before).assign(&overlap(held, &before, &after));
        }
        return Ok(result);
    }

    // A block is what two shards have in common, flattened and padded to one length for all.
    let block = step.block_len();
    let group = mesh.communicator_for(step.axis())?;
    let members = step.axis().group(rank).map_err(AxesError::from)?;
    let of_members = |sharding: &axes::Sharding| {
        members.iter().map(|member| sharding.shard(member)).collect::<Result<Vec<_>, _>>()
    };
    let (receivers, senders) = match step.kind() {
        StepKind::AllGather => (vec![after], of_members(step.before())?),
        StepKind::ReduceScatter => (of_members(step.after())?, vec![before]),
        StepKind::AllToAll => (of_members(step.after())?, of_members(step.before())?),
        _ => (vec![after], vec![before]),
    };
    let mut outgoing = Vec::with_capacity(block * receivers.len());
    for (nth, receiver) in receivers.iter().enumerate() {
        outgoing.extend(overlap(held, &before, receiver));
        outgoing.resize((nth + 1) * block, T::default());
    }
    let input = mesh.allocate(outgoing.len())?;
    let output = mesh.allocate(block * senders.len())?;
    mesh.upload(&outgoing, &input, stream)?;
    match step.kind() {
        StepKind::AllGather => group.all_gather(&input, &output, stream),
        StepKind::ReduceScatter => group.reduce_scatter(&input, &output, ReduceOp::Sum, stream),
        StepKind::AllToAll => group.all_to_all(&input, &output, stream),
        _ => group.all_reduce(&input, &output, ReduceOp::Sum, stream),
    }?;
    let incoming = mesh.download(&output, stream)?;
    for (nth, sender) in senders.iter().enumerate() {
        let mut part = overlap_mut(&mut result, &after, sender);
        for (element, &value) in part.iter_mut().zip(&incoming[nth * block..]) {
            *element = value;
        }
    }
    Ok(result)
}

/// On one dim, the part of `own` that `other` covers too, counted from the start of `own`.
fn shared(own: &Shard, other: &Shard, dim: AxisDescription) -> Slice {
    let dim = dim.axis.index();
    let within = |position: usize| position.saturating_sub(own.offset()[dim]).min(own.shape()[dim]);
    Slice::from(within(other.offset()[dim])..within(other.offset()[dim] + other.shape()[dim]))
}

fn overlap<'a, T>(array: &'a ArrayD<T>, own: &Shard, other: &Shard) -> ArrayViewD<'a, T> {
    array.slice_each_axis(|dim| shared(own, other, dim))
}

fn overlap_mut<'a, T>(
    array: &'a mut ArrayD<T>,
    own: &Shard,
    other: &Shard,
) -> ArrayViewMutD<'a, T> {
    array.slice_each_axis_mut(|dim| shared(own, other, dim))
}
