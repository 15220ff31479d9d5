//! Where a collective goes: on a stream, or into a batch.

use std::fmt;

use crate::{
    Backend, CommError, OpenMesh, Stream, Work,
    backend::{Addressed, Memory},
    call::Tag,
    call::{Call, Kind, Region},
    context::Context,
    error::BuildError,
    error::Result,
    error::require,
};

/// The last argument of a collective: a `&Stream`, or a `&mut Batch`. It is sealed.
pub trait Destination<'a, B: Backend>: Sealed {
    /// A [`Work`] for a stream, and nothing for a batch.
    type Output;

    #[doc(hidden)]
    fn accept(self, mesh: &OpenMesh<B>, call: Call<'a, Memory<B>>) -> Result<Self::Output>;
}

pub trait Sealed {}
impl<B: Backend> Sealed for &Stream<B> {}
impl<B: Backend> Sealed for &mut Batch<'_, B> {}

impl<'a, B: Backend> Destination<'a, B> for &Stream<B> {
    type Output = Work<B>;

    #[inline]
    fn accept(self, mesh: &OpenMesh<B>, call: Call<'a, Memory<B>>) -> Result<Work<B>> {
        if is_with_self(&mesh.shared.context, call.tag) {
            return Err(unpaired(&mesh.shared.context, call.tag));
        }
        mesh.submit(&[call], self)
    }
}

impl<'a, B: Backend> Destination<'a, B> for &mut Batch<'a, B> {
    type Output = ();

    fn accept(self, mesh: &OpenMesh<B>, call: Call<'a, Memory<B>>) -> Result<()> {
        require(mesh.shared.id == self.mesh.shared.id, || {
            ("the batch belongs to another mesh", "get one from this mesh")
        })?;
        self.calls.push(call);
        Ok(())
    }
}

/// Calls that start together, as between `ncclGroupStart` and `ncclGroupEnd`. Nothing is queued
/// until [`submit`](Self::submit), and dropping a batch discards its calls.
/// They run in no fixed order, so none may touch another's output.
///
/// ```
/// # use meshplan_comm::*;
/// # use mesh::{Cluster, GroupRank, Request};
/// # let plan = Request::default().resolve(&Cluster::from_hosts(["a"; 3])?)?;
/// let from_the_left = Threads::run(&plan, &OpenOptions::new(), |mesh| {
///     let (ring, stream) = (mesh.communicator("world")?, mesh.stream()?);
///     let (mine, theirs) = (mesh.allocate::<u32>(1)?, mesh.allocate::<u32>(1)?);
///     mesh.upload(&[ring.index().0], &mine, &stream)?;
///
///     let step = |by| GroupRank((ring.index().0 + by) % ring.size());
///     let mut batch = mesh.batch();
///     ring.send(&mine, step(1), &mut batch)?;
///     ring.receive(&theirs, step(ring.size() - 1), &mut batch)?;
///     batch.submit(&stream)?;
///     mesh.download(&theirs, &stream)
/// })?;
/// assert_eq!(from_the_left, [[2], [0], [1]]);
/// # Ok::<(), CommError>(())
/// ```
#[must_use = "a batch does nothing until it is submitted"]
pub struct Batch<'a, B: Backend> {
    mesh: &'a OpenMesh<B>,
    calls: Vec<Call<'a, Memory<B>>>,
}

impl<'a, B: Backend> Batch<'a, B> {
    pub(crate) fn new(mesh: &'a OpenMesh<B>) -> Self {
        Self { mesh, calls: Vec::new() }
    }

    /// Queues the calls on `stream`, as one piece of work.
    ///
    /// # Errors
    /// One call's output overlaps another's range, a send to this rank itself has no matching
    /// receive, or the mesh has failed.
    pub fn submit(mut self, stream: &Stream<B>) -> Result<Work<B>> {
        self.check_independent()?;
        self.pair_up_with_self()?;
        if self.calls.is_empty() {
            let tag = Tag { route: 0, kind: Kind::Copy };
            self.calls.push(Call {
                tag,
                dtype: crate::element::DType::U8,
                input: None,
                output: None,
                counts: None,
            });
        }
        self.mesh.submit(&self.calls, stream)
    }

    fn check_independent(&self) -> Result<()> {
        let mut spans = Vec::new();
        for (at, call) in self.calls.iter().enumerate() {
            let span = |region: Region<'_, Memory<B>>, written| {
                (region.memory.address() + region.start, region.len, written, at)
            };
            spans.extend(
                call.input
                    .map(|input| span(input, false))
                    .into_iter()
                    .chain(call.output.map(|output| span(output, true))),
            );
        }
        spans.retain(|&(_, len, ..)| len > 0);
        spans.sort_unstable();
        for (nth, &(start, len, written, at)) in spans.iter().enumerate() {
            let mut overlapping = spans[nth + 1..].iter().take_while(|later| later.0 < start + len);
            if let Some(&(.., other)) =
                overlapping.find(|later| later.3 != at && (written || later.2))
            {
                let (first, second) = (at.min(other) + 1, at.max(other) + 1);
                return Err(CommError::invalid(format!(
                    "calls {first} and {second} of the batch overlap where one writes"
                ))
                .with_fix("a batch has no order, so submit them one after the other"));
            }
        }
        Ok(())
    }

    /// Turns each send to this rank itself, with its receive, into a copy, which also works on an
    /// axis of size 1.
    fn pair_up_with_self(&mut self) -> Result<()> {
        let context = &*self.mesh.shared.context;
        while let Some(at) = self.calls.iter().position(|call| is_with_self(context, call.tag)) {
            let first = self.calls.remove(at);
            // Axes of size 1 have no communicator, and are told apart by their routes.
            let communicator = |tag: Tag| context.routes[tag.route].communicator.ok_or(tag.route);
            let partner = self.calls.iter_mut().find(|call| {
                is_with_self(context, call.tag)
                    && call.tag.kind != first.tag.kind
                    && communicator(call.tag) == communicator(first.tag)
            });
            let shape = |call: &Call<'_, Memory<B>>| {
                (call.dtype, call.input.or(call.output).map(|region| region.len))
            };
            let partner = partner
                .filter(|partner| shape(partner) == shape(&first))
                .ok_or_else(|| unpaired(context, first.tag))?;
            (partner.input, partner.output) =
                (partner.input.or(first.input), partner.output.or(first.output));
            partner.tag.kind = Kind::Copy;
        }
        Ok(())
    }
}

#[inline]
fn is_with_self(context: &Context, tag: Tag) -> bool {
    matches!(tag.kind, Kind::Send(peer) | Kind::Receive(peer) if context.routes[tag.route].index.is_some_and(|own| own.0 == peer))
}

fn unpaired(context: &Context, tag: Tag) -> CommError {
    let cause = "the peer is this rank itself";
    let fix = "put a send and a receive of the same type and length in one batch";
    context.name(tag, CommError::invalid(cause).with_fix(fix))
}

impl<B: Backend> fmt::Debug for Batch<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.calls.iter().map(|call| call.tag.kind)).finish()
    }
}
