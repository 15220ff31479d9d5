//! The collectives, and the checks on their arguments. NCCL knows no lengths, and one bad argument
//! ruins a communicator for good, so nothing unchecked may reach a back end.

use std::{fmt, marker::PhantomData, ops::Deref, sync::Arc};

use mesh::{Axis, GroupRank};
use util::text;

use crate::{
    Backend, CommError, Destination, Element, OpenMesh, ReduceOp, Slice,
    backend::{Addressed, Memory},
    call::{Call, Kind, Region, Tag},
    error::BuildError,
    error::{Result, require},
    route::Route,
};

/// This rank's group on one axis, and the collectives over it. It is a cheap, copyable handle.
///
/// A call only queues work, unless NCCL has yet to [connect](Self::warm_up). Its last argument says
/// where: given a `&Stream` it returns a [`Work`](crate::Work), and given a `&mut Batch` it returns
/// nothing. Inputs and outputs are a `&Buffer` or a [`Slice`]. They may overlap only as each call
/// describes under "in place".
///
/// Every member must make the same calls, with the same types and lengths. All ranks must issue
/// their collectives in one order, across all communicators.
///
/// # Errors
/// Every collective fails with [`Invalid`](crate::CommErrorKind::Invalid), queueing nothing, for a
/// range outside its buffer, lengths that do not fit the group, an overlap that is not in place, or
/// a root or peer outside the group. On a failed mesh it gives that failure.
pub struct Communicator<'m, B: Backend, M = &'m OpenMesh<B>> {
    mesh: M,
    route: usize,
    index: GroupRank,
    size: u32,
    borrow: PhantomData<&'m OpenMesh<B>>,
}

/// A [`Communicator`] that borrows nothing, from [`Communicator::owned`]. It can be cloned, and
/// kept in a struct or a `'static` closure.
///
/// It does not keep the mesh open: once that is closed or dropped, its calls give an error.
///
/// ```
/// # use meshplan_comm::*;
/// # let plan = mesh::Request::default().resolve(&mesh::Cluster::from_hosts(["a", "a"])?)?;
/// let sums = Threads::run(&plan, &OpenOptions::new(), |mesh| {
///     let group = mesh.communicator("dp_shard")?.owned();
///     let sum = move || {
///         let (stream, value) = (group.mesh().stream()?, group.mesh().allocate::<u32>(1)?);
///         group.mesh().upload(&[7], &value, &stream)?;
///         group.all_reduce(&value, &value, ReduceOp::Sum, &stream)?;
///         group.mesh().download(&value, &stream)
///     };
///     std::thread::spawn(sum).join().unwrap()
/// })?;
/// assert_eq!(sums, [[14], [14]]);
/// # Ok::<(), CommError>(())
/// ```
pub type OwnedCommunicator<B> = Communicator<'static, B, Arc<OpenMesh<B>>>;

/// Where the smaller of a call's ranges may lie inside the larger.
enum InPlace {
    Same,
    OwnBlock,
    Never,
}

type Regions<'a, B> = [Region<'a, Memory<B>>; 2];

impl<'m, B: Backend> Communicator<'m, B> {
    pub(crate) fn new(mesh: &'m OpenMesh<B>, route: usize) -> Result<Self> {
        let found = &mesh.shared.context.routes[route];
        found.check_listed()?;
        let index = found.index.ok_or_else(|| {
            let rank = mesh.rank();
            let name = text::quoted(&found.name);
            CommError::invalid(format!(
                "rank {rank} is outside the mesh, so it has no group on {name}"
            ))
            .with_fix("it can use \"world\"")
        })?;
        Ok(Self { mesh, route, index, size: found.axis.size(), borrow: PhantomData })
    }

    /// The axis whose groups it has.
    pub fn axis(&self) -> &'m Axis {
        &self.mesh.shared.context.routes[self.route].axis
    }

    /// The same communicator, with no borrow of the mesh.
    pub fn owned(&self) -> OwnedCommunicator<B> {
        let Self { route, index, size, .. } = *self;
        Communicator { mesh: Arc::new(self.mesh.share()), route, index, size, borrow: PhantomData }
    }
}

impl<B: Backend> OwnedCommunicator<B> {
    /// The same communicator, for a function that takes the borrowing kind.
    pub fn borrowed(&self) -> Communicator<'_, B> {
        let Self { route, index, size, .. } = *self;
        Communicator { mesh: &*self.mesh, route, index, size, borrow: PhantomData }
    }
}

#[allow(clippy::missing_errors_doc, reason = "the type's docs give them once")]
impl<B: Backend, M: Deref<Target = OpenMesh<B>>> Communicator<'_, B, M> {
    /// The mesh that it belongs to, for buffers, streams and batches.
    pub fn mesh(&self) -> &OpenMesh<B> {
        &self.mesh
    }

    /// This rank's index in the group.
    pub fn index(&self) -> GroupRank {
        self.index
    }

    /// How many ranks the group has.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// This rank's block of `whole`, cut into one for each member: the range to pass for an
    /// all-gather or reduce-scatter in place.
    pub fn own_block<'a, T: Element>(
        &self,
        whole: impl Into<Slice<'a, B, T>>,
    ) -> Result<Slice<'a, B, T>> {
        let whole = whole.into();
        whole.region()?;
        self.check_divisible(whole.len())?;
        Ok(whole.block(self.index.0 as usize, whole.len() / self.size as usize))
    }

    /// Gives every member the reduction of all inputs. In place: the same range twice.
    pub fn all_reduce<'a, T: Element, D: Destination<'a, B>>(
        &self,
        input: impl Into<Slice<'a, B, T>>,
        output: impl Into<Slice<'a, B, T>>,
        op: ReduceOp,
        on: D,
    ) -> Result<D::Output> {
        let regions = self.pair(input.into(), output.into(), [1, 1], InPlace::Same);
        self.issue::<T, D>(Kind::AllReduce(op), regions.map(both), None, on)
    }

    /// Fills `output` with every member's input, in group order. In place: `input` is the
    /// [own block](Self::own_block) of `output`.
    pub fn all_gather<'a, T: Element, D: Destination<'a, B>>(
        &self,
        input: impl Into<Slice<'a, B, T>>,
        output: impl Into<Slice<'a, B, T>>,
        on: D,
    ) -> Result<D::Output> {
        let regions = self.pair(input.into(), output.into(), [1, self.size], InPlace::OwnBlock);
        self.issue::<T, D>(Kind::AllGather, regions.map(both), None, on)
    }

    /// Reduces the inputs, and gives each member its block of the result. In place: `output` is
    /// the [own block](Self::own_block) of `input`.
    pub fn reduce_scatter<'a, T: Element, D: Destination<'a, B>>(
        &self,
        input: impl Into<Slice<'a, B, T>>,
        output: impl Into<Slice<'a, B, T>>,
        op: ReduceOp,
        on: D,
    ) -> Result<D::Output> {
        let regions = self.pair(input.into(), output.into(), [self.size, 1], InPlace::OwnBlock);
        self.issue::<T, D>(Kind::ReduceScatter(op), regions.map(both), None, on)
    }

    /// Overwrites every member's `data` with that of `root`.
    pub fn broadcast<'a, T: Element, D: Destination<'a, B>>(
        &self,
        data: impl Into<Slice<'a, B, T>>,
        root: GroupRank,
        on: D,
    ) -> Result<D::Output> {
        let data = self.addressed(data.into(), root);
        self.issue::<T, D>(Kind::Broadcast(root.0), data.map(|data| [Some(data); 2]), None, on)
    }

    /// Gives `root` the reduction of all inputs. Other members' `output` is ignored. In place: the
    /// same range twice.
    pub fn reduce<'a, T: Element, D: Destination<'a, B>>(
        &self,
        input: impl Into<Slice<'a, B, T>>,
        output: impl Into<Slice<'a, B, T>>,
        op: ReduceOp,
        root: GroupRank,
        on: D,
    ) -> Result<D::Output> {
        let regions = if root == self.index {
            self.pair(input.into(), output.into(), [1, 1], InPlace::Same).map(both)
        } else {
            self.addressed(input.into(), root).map(|input| [Some(input), None])
        };
        self.issue::<T, D>(Kind::Reduce(op, root.0), regions, None, on)
    }

    /// Sends block `i` of `input` to member `i`, and receives block `i` of `output` from it.
    /// It does not work in place.
    pub fn all_to_all<'a, T: Element, D: Destination<'a, B>>(
        &self,
        input: impl Into<Slice<'a, B, T>>,
        output: impl Into<Slice<'a, B, T>>,
        on: D,
    ) -> Result<D::Output> {
        let input = input.into();
        let regions = self.pair(input, output.into(), [1, 1], InPlace::Never);
        let regions =
            regions.and_then(|regions| self.check_divisible(input.len()).map(|()| both(regions)));
        self.issue::<T, D>(Kind::AllToAll, regions, None, on)
    }

    /// An [all-to-all](Self::all_to_all) with `send_counts[i]` elements for member `i` and
    /// `receive_counts[i]` from it, one after another. The counts must add up to the ranges.
    pub fn all_to_all_uneven<'a, T: Element, D: Destination<'a, B>>(
        &self,
        input: impl Into<Slice<'a, B, T>>,
        send_counts: &'a [usize],
        output: impl Into<Slice<'a, B, T>>,
        receive_counts: &'a [usize],
        on: D,
    ) -> Result<D::Output> {
        let (input, output) = (input.into(), output.into());
        let regions = self.regions(input, output, InPlace::Never).and_then(|regions| {
            self.check_counts("send_counts", send_counts, input.len())?;
            self.check_counts("receive_counts", receive_counts, output.len())?;
            let [sent, received] =
                [send_counts, receive_counts].map(|counts| counts[self.index.0 as usize]);
            require(sent == received, || {
                (
                    format!("this rank sends itself {sent} elements but expects {received}"),
                    "make them equal",
                )
            })?;
            Ok(both(regions))
        });
        self.issue::<T, D>(Kind::AllToAll, regions, Some([send_counts, receive_counts]), on)
    }

    /// Sends to `peer`. It may not end until the peer receives, so where ranks both send and
    /// receive, as in a ring, put the calls in one [`Batch`](crate::Batch). A small message may end
    /// earlier, and is sure to arrive only if the mesh is then [closed](OpenMesh::close).
    pub fn send<'a, T: Element, D: Destination<'a, B>>(
        &self,
        input: impl Into<Slice<'a, B, T>>,
        peer: GroupRank,
        on: D,
    ) -> Result<D::Output> {
        let input = self.addressed(input.into(), peer);
        self.issue::<T, D>(Kind::Send(peer.0), input.map(|input| [Some(input), None]), None, on)
    }

    /// Receives what `peer` [sends](Self::send). Messages between two members keep their order.
    pub fn receive<'a, T: Element, D: Destination<'a, B>>(
        &self,
        output: impl Into<Slice<'a, B, T>>,
        peer: GroupRank,
        on: D,
    ) -> Result<D::Output> {
        let output = self.addressed(output.into(), peer);
        self.issue::<T, D>(
            Kind::Receive(peer.0),
            output.map(|output| [None, Some(output)]),
            None,
            on,
        )
    }

    /// Ends once every member has reached it. To hold the host too, wait for it.
    pub fn barrier<'a, D: Destination<'a, B>>(&self, on: D) -> Result<D::Output> {
        self.issue::<u8, D>(Kind::Barrier, Ok([None, None]), None, on)
    }

    pub(crate) fn copy<'a, T: Element, D: Destination<'a, B>>(
        &self,
        from: Slice<'a, B, T>,
        to: Slice<'a, B, T>,
        on: D,
    ) -> Result<D::Output> {
        self.issue::<T, D>(
            Kind::Copy,
            self.pair(from, to, [1, 1], InPlace::Same).map(both),
            None,
            on,
        )
    }

    pub(crate) fn route(&self) -> &Route {
        &self.mesh.shared.context.routes[self.route]
    }

    #[inline]
    fn issue<'a, T: Element, D: Destination<'a, B>>(
        &self,
        kind: Kind,
        regions: Result<[Option<Region<'a, Memory<B>>>; 2]>,
        counts: Option<[&'a [usize]; 2]>,
        on: D,
    ) -> Result<D::Output> {
        let mut tag = Tag { route: self.route, kind };
        let is_coarse = T::DTYPE.is_fp8() && kind.op() == Some(ReduceOp::Average);
        let checked = require(!is_coarse, || {
            (
                format!("NCCL would round the divisor of an average to {}", T::DTYPE),
                "sum, and scale it yourself",
            )
        });
        let [input, output] =
            checked.and(regions).map_err(|error| self.mesh.shared.context.name(tag, error))?;
        if self.size == 1 && !matches!(kind, Kind::Send(_) | Kind::Receive(_)) {
            tag.kind = Kind::Copy;
        }
        on.accept(&self.mesh, Call { tag, dtype: T::DTYPE, input, output, counts })
    }

    /// Checks ranges that hold `blocks` blocks each, all of one length.
    #[inline]
    fn pair<'a, T: Element>(
        &self,
        input: Slice<'a, B, T>,
        output: Slice<'a, B, T>,
        blocks: [u32; 2],
        in_place: InPlace,
    ) -> Result<Regions<'a, B>> {
        let [inputs, outputs] = [input.len(), output.len()];
        require(
            inputs as u128 * u128::from(blocks[1]) == outputs as u128 * u128::from(blocks[0]),
            || {
                let rule = match blocks {
                    [1, 1] => "they must be equal".to_owned(),
                    [1, size] => {
                        format!("in a group of {size} the output must be {size} times the input")
                    }
                    [size, _] => {
                        format!("in a group of {size} the input must be {size} times the output")
                    }
                };
                (format!("the input has {inputs} elements and the output {outputs}"), rule)
            },
        )?;
        self.regions(input, output, in_place)
    }

    #[inline]
    fn regions<'a, T: Element>(
        &self,
        input: Slice<'a, B, T>,
        output: Slice<'a, B, T>,
        in_place: InPlace,
    ) -> Result<Regions<'a, B>> {
        let regions = [self.mesh.region(input)?, self.mesh.region(output)?];
        let [input, output] =
            regions.map(|region| (region.len, region.memory.address() + region.start));
        let ((small_len, small), (large_len, large)) = (input.min(output), input.max(output));
        let apart = small_len == 0 || small + small_len <= large || large + large_len <= small;
        let (allowed, fix) = match in_place {
            InPlace::Same => (small == large, "pass the same range twice, or separate ones"),
            InPlace::OwnBlock => (
                small == large + self.index.0 as usize * small_len,
                "in place, the smaller must be `own_block` of the larger",
            ),
            InPlace::Never => (false, "use separate ranges"),
        };
        require(apart || allowed, || ("the input and the output overlap", fix)).map(|()| regions)
    }

    fn addressed<'a, T: Element>(
        &self,
        data: Slice<'a, B, T>,
        member: GroupRank,
    ) -> Result<Region<'a, Memory<B>>> {
        require(member.0 < self.size, || {
            (
                format!("a group of {} has no member {member}", self.size),
                "pass an index in the group, not a world rank",
            )
        })?;
        self.mesh.region(data)
    }

    fn check_divisible(&self, len: usize) -> Result<()> {
        let size = self.size as usize;
        require(len.is_multiple_of(size), || {
            (
                format!("{len} elements do not divide into {size} blocks"),
                format!("pad them to {}", len.next_multiple_of(size)),
            )
        })
    }

    fn check_counts(&self, name: &str, counts: &[usize], len: usize) -> Result<()> {
        require(counts.len() == self.size as usize, || {
            (
                format!("{name} has length {}", counts.len()),
                format!("give one for each of the {} members", self.size),
            )
        })?;
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        require(total == len as u128, || {
            (
                format!("{name} adds up to {total}, but its range has {len} elements"),
                "make them equal",
            )
        })
    }
}

fn both<T>(regions: [T; 2]) -> [Option<T>; 2] {
    regions.map(Some)
}

impl<B: Backend, M: Clone> Clone for Communicator<'_, B, M> {
    fn clone(&self) -> Self {
        Self { mesh: self.mesh.clone(), ..*self }
    }
}

impl<B: Backend, M: Copy> Copy for Communicator<'_, B, M> {}

impl<B: Backend, M: Deref<Target = OpenMesh<B>>> fmt::Debug for Communicator<'_, B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator({}, {} of {})", self.route().name, self.index, self.size)
    }
}
