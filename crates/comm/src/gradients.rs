//! The hybrid reduction of gradients.

use mesh::GradientGroups;

use crate::{
    Backend, Communicator, Destination, Element, OpenMesh, ReduceOp, Slice, Stream, Work,
    element::DType, error::Result, error::require,
};

/// Reduces gradients in two halves: a reduce-scatter inside the shard group, then an all-reduce
/// across the replicas. It is right for every strategy, and at shard size 1.
///
/// [`ReduceOp::Average`] divides by the ranks of both halves. For experts that is fewer than the
/// ranks that saw data, so sum those gradients and scale them yourself. It is refused for integers,
/// which each half would round.
///
/// ```
/// # use meshplan_comm::*;
/// # let plan = mesh::Request::default().resolve(&mesh::Cluster::from_hosts(["a", "a", "b", "b"])?)?;
/// let shards = Threads::run(&plan, &OpenOptions::new(), |mesh| {
///     let (stream, rank) = (mesh.stream()?, mesh.rank().0 as f32);
///     let (gradient, shard) = (mesh.allocate::<f32>(2)?, mesh.allocate::<f32>(1)?);
///     mesh.upload(&[rank, 10.0 * rank], &gradient, &stream)?;
///     mesh.dense_gradients()?.reduce(&gradient, &shard, ReduceOp::Average, &stream)?;
///     mesh.download(&shard, &stream)
/// })?;
/// assert_eq!(shards, [[1.5], [15.0], [1.5], [15.0]]);
/// # Ok::<(), CommError>(())
/// ```
pub struct GradientReducer<'m, B: Backend> {
    scatter: Communicator<'m, B>,
    replicas: Communicator<'m, B>,
}

impl<'m, B: Backend> GradientReducer<'m, B> {
    pub(crate) fn over(mesh: &'m OpenMesh<B>, groups: &GradientGroups) -> Result<Self> {
        Ok(Self {
            scatter: mesh.communicator_for(groups.scatter())?,
            replicas: mesh.communicator_for(groups.replicas())?,
        })
    }

    /// The same reduction with one half on `dedicated`, whichever half has its groups.
    ///
    /// # Errors
    /// Neither half has them.
    pub fn using(mut self, dedicated: Communicator<'m, B>) -> Result<Self> {
        let alike =
            |half: &Communicator<'m, B>| half.axis().group_name() == dedicated.axis().group_name();
        require(alike(&self.scatter) || alike(&self.replicas), || {
            let [given, scatter, replicas] = [dedicated, self.scatter, self.replicas]
                .map(|half| util::text::quoted(&half.route().name));
            (
                format!("{given} has the groups of neither half"),
                format!("dedicate a communicator to {scatter} or {replicas}"),
            )
        })?;
        *(if alike(&self.scatter) { &mut self.scatter } else { &mut self.replicas }) = dedicated;
        Ok(self)
    }

    /// The shard group, whose size and [own block](Communicator::own_block) say what a shard is.
    pub fn shard_group(&self) -> Communicator<'m, B> {
        self.scatter
    }

    /// The ranks that keep the same shard. Index 0 is the shard's owner.
    pub fn replica_group(&self) -> Communicator<'m, B> {
        self.replicas
    }

    /// Both halves: `shard` gets this rank's block of the reduction over all ranks.
    ///
    /// # Errors
    /// As [`Communicator::reduce_scatter`].
    pub fn reduce<'a, T: Element>(
        &self,
        gradient: impl Into<Slice<'a, B, T>>,
        shard: impl Into<Slice<'a, B, T>>,
        op: ReduceOp,
        stream: &Stream<B>,
    ) -> Result<Work<B>> {
        let shard = shard.into();
        self.within_shard_group(gradient, shard, op, stream)?;
        self.across_replicas(shard, op, stream)
    }

    /// The first half, for each micro-batch. It overwrites `shard`.
    ///
    /// # Errors
    /// As [`Communicator::reduce_scatter`].
    pub fn within_shard_group<'a, T: Element, D: Destination<'a, B>>(
        &self,
        gradient: impl Into<Slice<'a, B, T>>,
        shard: impl Into<Slice<'a, B, T>>,
        op: ReduceOp,
        on: D,
    ) -> Result<D::Output> {
        check_average(T::DTYPE, op)?;
        self.scatter.reduce_scatter(gradient, shard, op, on)
    }

    /// The second half, in place. It can wait until the last micro-batch.
    ///
    /// # Errors
    /// As [`Communicator::all_reduce`].
    pub fn across_replicas<'a, T: Element, D: Destination<'a, B>>(
        &self,
        shard: impl Into<Slice<'a, B, T>>,
        op: ReduceOp,
        on: D,
    ) -> Result<D::Output> {
        let shard = shard.into();
        check_average(T::DTYPE, op)?;
        self.replicas.all_reduce(shard, shard, op, on)
    }
}

fn check_average(dtype: DType, op: ReduceOp) -> Result<()> {
    require(!dtype.is_integer() || op != ReduceOp::Average, || {
        (format!("an average of {dtype} would be rounded in each half"), "sum, and divide once")
    })
}

impl<B: Backend> std::fmt::Debug for GradientReducer<'_, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("GradientReducer").field(&self.scatter).field(&self.replicas).finish()
    }
}
