//! One rank's open mesh.

use std::{
    fmt, process,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use mesh::{Axis, Finding, Plan, Rank};
use util::text;

use rendezvous::StoreGuard;

use crate::{
    Backend, Batch, CommError, Communicator, Destination, Element, GradientReducer, Proof, Slice,
    Stream, Work,
    backend::{Engine, Memory},
    call::{Call, Region, leading},
    context::Context,
    error::BuildError,
    error::{Result, closed},
    health::Background,
    regroup::Reopening,
    route::find_route,
};

/// One rank's communicators for a plan, with its buffers and streams. It is `Send + Sync`.
///
/// End with [`close`](Self::close). Dropping it closes this rank's communicators if that is quick,
/// and else aborts them, within about three seconds in all. In a forked child it does nothing.
pub struct OpenMesh<B: Backend> {
    pub(crate) shared: Arc<Shared<B>>,
    pub(crate) proof: Proof,
    pub(crate) findings: Vec<Finding>,
    process: u32,
    /// Whether dropping this value ends the mesh. It does not in an owned communicator.
    ends_on_drop: bool,
    /// `None` in an owned communicator, and until the mesh has opened.
    pub(crate) background: Option<Background>,
    /// Taken by `regroup`.
    pub(crate) reopening: parking_lot::Mutex<Option<Reopening<B>>>,
    /// Keeps a joined job's store up for as long as the mesh.
    pub(crate) store_guard: Option<Arc<StoreGuard>>,
}

/// The part that handles to work and owned communicators keep alive.
pub(crate) struct Shared<B: Backend> {
    pub id: u64,
    pub context: Arc<Context>,
    pub engine: B::Engine,
    /// The usual deadline of collectives, then one for each scope that extends it.
    deadlines: Mutex<Vec<Duration>>,
    /// Set as closing begins, since an owned communicator can still be called.
    is_closed: AtomicBool,
}

impl<B: Backend> OpenMesh<B> {
    pub(crate) fn new(engine: B::Engine, context: Arc<Context>, deadline: Duration) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            shared: Arc::new(Shared {
                id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
                context,
                engine,
                deadlines: Mutex::new(vec![deadline]),
                is_closed: AtomicBool::new(false),
            }),
            proof: Proof::default(),
            findings: Vec::new(),
            process: process::id(),
            ends_on_drop: true,
            background: None,
            reopening: None.into(),
            store_guard: None,
        }
    }

    /// Another handle on this mesh, whose drop ends nothing.
    pub(crate) fn share(&self) -> Self {
        Self {
            shared: Arc::clone(&self.shared),
            proof: self.proof.clone(),
            findings: self.findings.clone(),
            process: self.process,
            ends_on_drop: false,
            background: None,
            reopening: None.into(),
            store_guard: None,
        }
    }

    pub(crate) fn add_findings(&mut self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            tracing::warn!(code = finding.code(), fix = finding.fix(), "{}", finding.message());
            self.findings.push(finding);
        }
    }

    /// The plan that was opened.
    pub fn plan(&self) -> &Plan {
        &self.shared.context.plan
    }

    /// This rank.
    pub fn rank(&self) -> Rank {
        self.shared.context.rank
    }

    /// What was proven when the mesh opened.
    pub fn proof(&self) -> &Proof {
        &self.proof
    }

    /// What is wrong or risky about this job, though the mesh has opened. Each also goes to
    /// `tracing`. A joined job has the findings about its hosts, and on NCCL `nvls-rank-order`,
    /// which means that an all-gather can silently return its blocks in the wrong order.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// This rank's communicator for an axis, a view, a label or `world`. Axes of size 1 have one
    /// too, which only copies.
    ///
    /// # Errors
    /// An unknown name, a view that the plan lists no communicator for, or a rank outside the mesh.
    pub fn communicator(&self, name: &str) -> Result<Communicator<'_, B>> {
        Communicator::new(self, find_route(&self.shared.context.routes, name)?)
    }

    /// The communicator that has the groups of `axis`, which may come from any mesh.
    ///
    /// # Errors
    /// The plan has none with these groups, or this rank is outside the mesh.
    pub fn communicator_for(&self, axis: &Axis) -> Result<Communicator<'_, B>> {
        let routes = self.shared.context.routes.iter().enumerate();
        let alike = routes
            .filter(|(_, route)| !route.dedicated && route.axis.group_name() == axis.group_name());
        let (route, _) =
            alike.min_by_key(|(_, route)| route.name != axis.name()).ok_or_else(|| {
                let name = text::quoted(axis.name());
                CommError::invalid(format!("no axis or view of the plan has the groups of {name}"))
                    .with_fix("add them to the request")
            })?;
        Communicator::new(self, route)
    }

    /// Reduces the gradients of parameters other than experts.
    ///
    /// # Errors
    /// The plan has no strategy.
    pub fn dense_gradients(&self) -> Result<GradientReducer<'_, B>> {
        GradientReducer::over(self, self.plan().dense_gradients()?)
    }

    /// Reduces the gradients of experts.
    ///
    /// # Errors
    /// The plan has no strategy.
    pub fn expert_gradients(&self) -> Result<GradientReducer<'_, B>> {
        GradientReducer::over(self, self.plan().expert_gradients()?)
    }

    /// A new stream.
    ///
    /// # Errors
    /// The device refuses.
    pub fn stream(&self) -> Result<Stream<B>> {
        self.stream_with_priority(0)
    }

    /// A new stream with a CUDA priority: a lower number goes first, and 0 is the usual one. FSDP
    /// gathers and scatters at -1. The device clamps it to its range, and threads and MPI ignore it.
    ///
    /// # Errors
    /// The device refuses.
    pub fn stream_with_priority(&self, priority: i32) -> Result<Stream<B>> {
        Ok(Stream::new(self.shared.engine.queue(priority)?, &self.shared))
    }

    /// An empty batch of calls that will start together.
    pub fn batch(&self) -> Batch<'_, B> {
        Batch::new(self)
    }

    /// Waits for `stream`, then copies `values` into `to`.
    ///
    /// # Errors
    /// The lengths differ, or the mesh has failed.
    pub fn upload<'a, T: Element>(
        &self,
        values: &[T],
        to: impl Into<Slice<'a, B, T>>,
        stream: &Stream<B>,
    ) -> Result<()> {
        let to = self.ready_for_host(to.into(), values.len(), stream)?;
        self.shared.engine.write(bytemuck::cast_slice(values), to, &stream.queue)
    }

    /// Waits for `stream`, then copies `from` to the host. It never returns an aborted result.
    ///
    /// # Errors
    /// The range is outside its buffer, or the mesh has failed.
    pub fn download<'a, T: Element>(
        &self,
        from: impl Into<Slice<'a, B, T>>,
        stream: &Stream<B>,
    ) -> Result<Vec<T>> {
        let from = from.into();
        self.region(from)?;
        let mut values = vec![T::default(); from.len()];
        self.download_into(from, &mut values, stream).map(|()| values)
    }

    /// [`download`](Self::download) into memory of your own.
    ///
    /// # Errors
    /// The lengths differ, or the mesh has failed.
    pub fn download_into<'a, T: Element>(
        &self,
        from: impl Into<Slice<'a, B, T>>,
        values: &mut [T],
        stream: &Stream<B>,
    ) -> Result<()> {
        let from = self.ready_for_host(from.into(), values.len(), stream)?;
        self.shared.engine.read(from, bytemuck::cast_slice_mut(values), &stream.queue)?;
        self.health()
    }

    /// Queues a copy between two ranges of this rank, such as from a buffer of zeros.
    ///
    /// # Errors
    /// The ranges differ in length or partly overlap, or the mesh has failed.
    pub fn copy<'a, T: Element, D: Destination<'a, B>>(
        &self,
        from: impl Into<Slice<'a, B, T>>,
        to: impl Into<Slice<'a, B, T>>,
        on: D,
    ) -> Result<D::Output> {
        // The last shared route is the world's, which every rank is on.
        let world = self.shared.context.routes.iter().rposition(|route| !route.dedicated);
        Communicator::new(self, world.unwrap_or(0))?.copy(from.into(), to.into(), on)
    }

    /// Blocks until everything on `stream` has ended.
    ///
    /// # Errors
    /// The mesh has failed.
    pub fn synchronize(&self, stream: &Stream<B>) -> Result<()> {
        let synchronized = self.shared.engine.synchronize(stream.queue_in(&self.shared)?);
        self.health().and(synchronized)
    }

    /// Whether results can be trusted. An abort ends collectives early and leaves garbage, so call
    /// this after any wait of your own, before an optimizer step or a checkpoint.
    ///
    /// # Errors
    /// The mesh's first failure, or it has been closed.
    #[inline]
    pub fn health(&self) -> Result<()> {
        self.first_failure()?;
        if self.shared.is_closed.load(Ordering::Acquire) { Err(closed()) } else { Ok(()) }
    }

    #[inline]
    fn first_failure(&self) -> Result<()> {
        let Shared { engine, context, .. } = &*self.shared;
        // A failure on another rank may name no call, so it gets the one that it cut short here.
        context.health.check().map_err(|error| match engine.oldest_unfinished() {
            Some(tag) => context.name(tag, error),
            None => error,
        })
    }

    /// Runs `pause` with the deadline of collectives raised to at least `deadline`, for example
    /// while one rank writes a checkpoint. It covers collectives issued in the scope, and those
    /// still running. The ranks that wait are the ones that need it.
    pub fn with_deadline<R>(&self, deadline: Duration, pause: impl FnOnce() -> R) -> R {
        struct Restore<'a, B: Backend>(&'a OpenMesh<B>, Duration);
        impl<B: Backend> Drop for Restore<'_, B> {
            fn drop(&mut self) {
                self.0.change_deadlines(|all| {
                    all.iter().rposition(|&other| other == self.1).map(|at| all.remove(at))
                });
            }
        }
        self.change_deadlines(|all| all.push(deadline));
        let _restore = Restore(self, deadline);
        pause()
    }

    /// Fails the mesh on every rank, giving them `reason`. It returns within about two seconds.
    pub fn abort(&self, reason: &str) {
        if self.shared.is_closed.load(Ordering::Acquire) {
            return;
        }
        let _span = tracing::info_span!("abort", rank = self.rank().0).entered();
        self.shared.context.health.quit(&format!("aborted the mesh: {reason}"));
        self.shared.engine.abort();
    }

    /// Waits for all queued work, then closes the communicators in reverse order. Every rank must
    /// call it at about the same time, since NCCL may wait for the others.
    ///
    /// # Errors
    /// The mesh has failed, or closing missed its deadline. The mesh is aborted instead.
    pub fn close(self) -> Result<()> {
        let _span = tracing::info_span!("close", rank = self.rank().0).entered();
        self.shared.is_closed.store(true, Ordering::Release);
        let closed = self.first_failure().and_then(|()| self.shared.engine.close());
        closed.map_err(|error| self.first_failure().err().unwrap_or(error))?;
        self.shared.context.health.leave(self.shared.context.open_deadline);
        Ok(())
    }

    fn change_deadlines<R>(&self, change: impl FnOnce(&mut Vec<Duration>) -> R) {
        let mut all = self.shared.deadlines.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut all);
        self.shared.context.health.set_deadline(all.iter().copied().max().unwrap_or_default());
    }

    fn ready_for_host<'a, T: Element>(
        &self,
        slice: Slice<'a, B, T>,
        host_len: usize,
        stream: &Stream<B>,
    ) -> Result<Region<'a, Memory<B>>> {
        let region = self.region(slice)?;
        if slice.len() != host_len {
            return Err(CommError::invalid(format!(
                "the host has {host_len} elements and the range {}",
                slice.len()
            ))
            .with_fix("make them equal"));
        }
        self.synchronize(stream).map(|()| region)
    }

    #[inline]
    pub(crate) fn region<'a, T: Element>(
        &self,
        slice: Slice<'a, B, T>,
    ) -> Result<Region<'a, Memory<B>>> {
        let region = slice.region()?;
        self.shared.engine.check_reachable(region.memory).map(|()| region)
    }

    /// `calls` is not empty.
    #[inline]
    pub(crate) fn submit(
        &self,
        calls: &[Call<'_, Memory<B>>],
        stream: &Stream<B>,
    ) -> Result<Work<B>> {
        let (shared, tag) = (&self.shared, leading(calls));
        let _span = tracing::trace_span!(
            "collective",
            operation = tag.kind.name(),
            axis = shared.context.routes[tag.route].name,
            bytes = calls.iter().map(Call::bytes).sum::<usize>()
        )
        .entered();
        let number =
            self.health().and_then(|()| shared.engine.submit(calls, stream.queue_in(shared)?));
        Ok(Work {
            number: number.map_err(|error| shared.context.name(tag, error))?,
            mesh: Arc::clone(shared),
            tag,
        })
    }
}

impl<B: Backend> Drop for OpenMesh<B> {
    fn drop(&mut self) {
        let Shared { engine, context, .. } = &*self.shared;
        if self.process != process::id() {
            // The threads and the devices are the parent's, and its locks may be held for ever here.
            return std::mem::forget(Arc::clone(&self.shared));
        }
        if !self.ends_on_drop {
            return;
        }
        if self.health().is_ok() {
            match engine.oldest_unfinished() {
                _ if std::thread::panicking() => context.health.quit("panicked"),
                None => {
                    self.shared.is_closed.store(true, Ordering::Release);
                    engine.try_to_close();
                    context.health.depart();
                }
                Some(_) => {
                    context.health.quit("dropped its mesh while work was running; end with `close`")
                }
            }
        }
        engine.abort();
    }
}

impl<B: Backend> fmt::Debug for OpenMesh<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OpenMesh({}, rank {} of {})", B::NAME, self.rank(), self.plan().mesh())
    }
}
