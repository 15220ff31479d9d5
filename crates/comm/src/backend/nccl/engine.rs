//! One rank's queue of NCCL work.

use std::{
    ffi::c_void,
    sync::{Arc, atomic::Ordering, mpsc},
    thread::Thread,
    time::{Duration, Instant},
};

use mesh::Finding;
use nccl_sys::Version;
use parking_lot::MutexGuard;
use rendezvous::spawn;
use topo::NcclVersion;

use super::{
    device::Device,
    handles::Handles,
    in_flight::{Entry, InFlight, Launched},
    launch::{self, launch},
    memory::{DeviceMemory, Origin},
    poll::{ABORT_BOUND, Step, TICK, poll, supervised},
    queue::{CudaStream, DeviceQueue},
    state::State,
    watchdog,
};
use crate::{
    CommError, CommErrorKind,
    backend::{Engine, Owner},
    call::Tag,
    call::{Call, Kind, Region, leading},
    error::BuildError,
    error::Result,
    error::require,
};

/// How long the drop of a healthy mesh tries to close it, before it aborts.
const DROP_BOUND: Duration = Duration::from_secs(1);

pub struct NcclEngine {
    pub(super) state: Arc<State>,
    watchdog: Thread,
    /// For zeroing new memory.
    own_stream: CudaStream,
    /// What every borrowed per-thread stream of this mesh is.
    pub(super) per_thread: DeviceQueue,
}

impl NcclEngine {
    pub(super) fn start(handles: Arc<Handles>) -> Result<Self> {
        let own_stream = CudaStream::create(&handles.device, 0)?;
        let per_thread = DeviceQueue::per_thread(&handles.device)?;
        let state = Arc::new(State::new(handles, DeviceMemory::zeroed(&own_stream, 1, None)?)?);
        Ok(Self { watchdog: watchdog::start(Arc::clone(&state))?, state, own_stream, per_thread })
    }

    pub(super) fn device(&self) -> &Arc<Device> {
        &self.state.handles.device
    }

    /// Polls `ready` on the work in flight. The watchdog holds the deadline.
    pub(super) fn wait_until(
        &self,
        mut ready: impl FnMut(&InFlight) -> Result<bool>,
    ) -> Result<()> {
        poll(|| self.releasing(|release| self.look(self.state.enter(), &mut ready, release)))
    }

    /// Runs `locked`, which takes the lock and passes on the memory whose last holder was the mesh.
    /// Our own memory goes to the release thread. The owner of borrowed memory is dropped on this
    /// thread, once the lock is free, since it may free in the order of this thread's stream.
    #[inline]
    fn releasing<R>(&self, locked: impl FnOnce(&mut dyn FnMut(DeviceMemory)) -> R) -> R {
        let mut borrowed = Vec::new();
        locked(&mut |memory| match memory.origin {
            Origin::Borrowed(_) => borrowed.push(memory),
            _ => self.state.releaser.free(memory),
        })
    }

    /// Brings the work in flight up to date, and asks `ready` about it.
    fn look(
        &self,
        lock: Result<MutexGuard<'_, InFlight>>,
        ready: impl FnOnce(&InFlight) -> Result<bool>,
        mut release: impl FnMut(DeviceMemory),
    ) -> Result<bool> {
        let mut in_flight = lock.map_err(|error| self.fatal(error))?;
        let _relaxed = self.device().relax_capture_mode();
        self.state.inspect(&mut in_flight)?;
        in_flight.retire(&mut release);
        let is_ready = ready(&in_flight).map_err(|error| self.fatal(error))?;
        // Work may have ended since the first look: with an error, or else it must not be blamed
        // for a later one.
        if is_ready && in_flight.oldest_running().is_some() {
            self.state.inspect(&mut in_flight)?;
            in_flight.retire(release);
        }
        Ok(is_ready)
    }

    /// Fails the mesh, unless the error is of a kind that leaves it usable.
    pub(super) fn fatal(&self, error: CommError) -> CommError {
        match error.kind() {
            CommErrorKind::Invalid | CommErrorKind::Unavailable => error,
            _ => self.state.context().health.fail(error),
        }
    }

    #[inline]
    fn enqueue(
        &self,
        in_flight: &mut InFlight,
        calls: &[Call<'_, DeviceMemory>],
        queue: &DeviceQueue,
        release: impl FnMut(DeviceMemory),
    ) -> Result<u64> {
        let state = &*self.state;
        let stream = &*queue.stream;
        let tag = leading(calls);
        let work = in_flight.next_number();
        *state.latest_call.lock() = Some((work, tag));
        let event = in_flight.begin(self.device(), release)?;
        queue.follow_user()?;
        for call in calls {
            let distinct_output = call.output.filter(|output| {
                call.input.is_none_or(|input| !Arc::ptr_eq(input.memory, output.memory))
            });
            for region in call.input.into_iter().chain(distinct_output) {
                if !region.memory.is_freed_after(stream) {
                    in_flight.hold(region.memory);
                }
                region.memory.prepare_for(stream)?;
            }
        }
        let launches_kernels = calls.iter().any(|call| call.tag.kind != Kind::Copy);
        // Kernels of two communicators can deadlock unless every rank runs them in one order.
        if state.handles.mode.chains_streams()
            && launches_kernels
            && let Some(latest) =
                in_flight.latest_launch.replace(Launched { work, stream_id: stream.id })
            && latest.stream_id != stream.id
            && let Some(latest) = in_flight.running(latest.work)
        {
            stream.follow(&latest.event)?;
        }
        state.context().health.check()?;
        // SAFETY: we hold the lock on a healthy mesh, `in_flight` holds the memory, and the
        // watchdog keeps the state, with its scratch, until all work has ended.
        unsafe { launch(&state.handles, calls, &state.scratch, stream) }?;
        stream.record(&event)?;
        in_flight.commit(Entry { event, tag, deadline: state.context().health.deadline() });
        queue.precede_user()?;
        Ok(work)
    }

    /// Runs `allocate`. If memory is short, frees what only this mesh still holds, and tries again.
    fn allocating(&self, allocate: impl Fn() -> Result<DeviceMemory>) -> Result<DeviceMemory> {
        let outcome = match allocate() {
            Err(error) if error.kind() == CommErrorKind::Unavailable => {
                let _ = self.release_dropped_buffers();
                self.state.releaser.flush();
                allocate()
            }
            outcome => outcome,
        };
        outcome.map_err(|error| self.fatal(error))
    }

    /// Lets go of buffers that only ended work, or a registration, still holds.
    fn release_dropped_buffers(&self) -> Result<()> {
        self.wait_until(|_| Ok(true))?;
        self.deregister(|memory| Arc::strong_count(memory) == 1)
    }

    /// Deregisters each buffer that `is_chosen`, which no queued work may use.
    pub(super) fn deregister(&self, is_chosen: impl Fn(&Arc<DeviceMemory>) -> bool) -> Result<()> {
        let deregistered = self.releasing(|release| {
            self.state.enter()?.registrations.deregister(&self.state.handles, is_chosen, release)
        });
        deregistered.map_err(|error| self.fatal(error))
    }

    /// Refuses new work, waits for what is running, and deregisters all buffers.
    fn prepare_to_close(&self) -> Result<()> {
        self.state.is_closing.store(true, Ordering::Release);
        self.wait_until(|in_flight| Ok(in_flight.oldest_running().is_none()))?;
        self.deregister(|_| true)
    }

    /// # Safety
    /// Both ranges are valid for `bytes` until this returns, and one of them is in `memory`.
    unsafe fn copy_with_host(
        &self,
        (to, from): (*mut c_void, *const c_void),
        bytes: usize,
        memory: &DeviceMemory,
        stream: &CudaStream,
    ) -> Result<()> {
        let prepared = self.device().bind().and_then(|()| memory.prepare_for(stream));
        // SAFETY: this function's own contract.
        let copied = prepared.and_then(|()| unsafe { stream.copy_now(to, from, bytes) });
        copied.map_err(|error| self.fatal(error))
    }
}

fn has_ended(in_flight: &InFlight, work: u64) -> Result<bool> {
    in_flight.running(work).map_or(Ok(true), |entry| entry.event.has_passed())
}

impl Engine for NcclEngine {
    type Memory = DeviceMemory;
    type Queue = DeviceQueue;

    fn allocate(&self, bytes: usize) -> Result<DeviceMemory> {
        self.allocating(|| DeviceMemory::zeroed(&self.own_stream, bytes, None))
    }

    fn allocate_on(&self, bytes: usize, queue: &DeviceQueue) -> Result<DeviceMemory> {
        // The memory may be freed on another thread, where that handle is another stream.
        require(!queue.is_per_thread(), || {
            (
                "memory cannot be tied to the per-thread stream",
                "use a stream from `OpenMesh::stream`, or `allocate`",
            )
        })?;
        self.allocating(|| {
            self.device().bind()?;
            queue.check_not_capturing()?;
            DeviceMemory::pooled(&queue.stream, bytes)
        })
    }

    fn allocate_registrable(&self, bytes: usize) -> Result<DeviceMemory> {
        let library = Some(&self.state.handles.library);
        self.allocating(|| DeviceMemory::zeroed(&self.own_stream, bytes, library))
    }

    fn register(&self, communicator: usize, whole: Region<'_, DeviceMemory>) -> Result<bool> {
        require(!matches!(whole.memory.origin, Origin::Pool { .. }), || {
            ("memory from `allocate_on` cannot be registered", "use `allocate_registrable`")
        })?;
        self.release_dropped_buffers()?;
        let handles = &self.state.handles;
        let registered = self.state.enter().and_then(|mut in_flight| {
            self.state.check_not_closing()?;
            in_flight.registrations.register(handles, communicator, whole.memory, whole.len)
        });
        registered.map_err(|error| self.fatal(error))
    }

    unsafe fn borrow(&self, pointer: *mut u8, _: usize, owner: Owner) -> DeviceMemory {
        let device = Arc::clone(self.device());
        DeviceMemory { device, pointer: pointer.cast(), origin: Origin::Borrowed(owner) }
    }

    #[inline]
    fn check_reachable(&self, memory: &DeviceMemory) -> Result<()> {
        let (theirs, ours) = (memory.device.ordinal, self.device().ordinal);
        require(theirs == ours, || {
            (
                format!("the buffer is on device {theirs}, but this rank uses device {ours}"),
                "allocate it from this mesh",
            )
        })
    }

    fn queue(&self, priority: i32) -> Result<DeviceQueue> {
        CudaStream::create(self.device(), priority).map(DeviceQueue::new)
    }

    #[inline]
    fn submit(&self, calls: &[Call<'_, DeviceMemory>], queue: &DeviceQueue) -> Result<u64> {
        let state = &*self.state;
        let fail = |error| state.context().fail(leading(calls), error);
        launch::check(&state.handles, calls)?;
        self.releasing(|release| {
            let mut in_flight = state.enter().map_err(fail)?;
            state.check_not_closing()?;
            queue.check_not_capturing()?;
            let error = match self.enqueue(&mut in_flight, calls, queue, release) {
                Ok(work) => return Ok(work),
                Err(error) => fail(error),
            };
            // The communicators of a batch share one job, so the first abort ends it.
            if let Some((_, at)) = launch::for_nccl(&state.handles, calls).next() {
                state.handles.abort_pending(at);
            }
            drop(in_flight);
            self.abort();
            Err(error)
        })
    }

    fn is_done(&self, work: u64) -> Result<bool> {
        // Another thread's call may hold the lock for as long as NCCL waits to connect.
        let Some(lock) = self.state.try_enter().transpose() else {
            return Ok(work <= self.state.known_ended.load(Ordering::Acquire));
        };
        self.releasing(|release| self.look(lock, |in_flight| has_ended(in_flight, work), release))
    }

    fn wait(&self, work: u64) -> Result<()> {
        self.wait_until(|in_flight| has_ended(in_flight, work))
    }

    fn order(&self, work: u64, queue: &DeviceQueue) -> Result<()> {
        let ordered = self.state.enter().and_then(|in_flight| {
            queue.check_not_capturing()?;
            let Some(entry) = in_flight.running(work) else { return Ok(()) };
            queue.stream.follow(&entry.event)?;
            queue.precede_user()
        });
        ordered.map_err(|error| self.fatal(error))
    }

    fn synchronize(&self, queue: &DeviceQueue) -> Result<()> {
        let followed = self.device().bind().and_then(|()| {
            queue.check_not_capturing()?;
            queue.follow_user()
        });
        followed.map_err(|error| self.fatal(error))?;
        // The watchdog times our work. What is left to time here is the user's own kernels.
        let context = self.state.context();
        let mut alone_since = None;
        self.wait_until(|in_flight| {
            if queue.stream.is_idle()? {
                return Ok(true);
            }
            if in_flight.oldest_running().is_some() {
                alone_since = None;
                return Ok(false);
            }
            let deadline = context.health.deadline();
            if alone_since.get_or_insert_with(Instant::now).elapsed() <= deadline {
                return Ok(false);
            }
            let cause =
                format!("a stream was still busy after {deadline:?} with no collective on it");
            let fix = "look for a kernel that hangs";
            Err(CommError::new(CommErrorKind::Timeout, cause)
                .with_fix(fix)
                .with_ranks([context.rank]))
        })
    }

    fn oldest_unfinished(&self) -> Option<Tag> {
        let Some(mut in_flight) = self.state.in_flight.try_lock_for(TICK) else {
            return self.state.latest_call.lock().map(|(_, tag)| tag);
        };
        if self.state.context().health.check().is_ok() && self.device().bind().is_ok() {
            let _relaxed = self.device().relax_capture_mode();
            let _ = in_flight.advance();
        }
        in_flight.oldest_running().map(|(_, entry)| entry.tag)
    }

    fn write(&self, bytes: &[u8], to: Region<'_, DeviceMemory>, queue: &DeviceQueue) -> Result<()> {
        let ends = (to.pointer(), bytes.as_ptr().cast());
        // SAFETY: both are borrowed for the call, and the shorter length is used.
        unsafe { self.copy_with_host(ends, to.len.min(bytes.len()), to.memory, &queue.stream) }
    }

    fn read(
        &self,
        from: Region<'_, DeviceMemory>,
        bytes: &mut [u8],
        queue: &DeviceQueue,
    ) -> Result<()> {
        let ends = (bytes.as_mut_ptr().cast(), from.pointer().cast_const());
        // SAFETY: both are borrowed for the call, and the shorter length is used.
        unsafe { self.copy_with_host(ends, from.len.min(bytes.len()), from.memory, &queue.stream) }
    }

    fn nccl_version(&self) -> Option<NcclVersion> {
        let Version(major, minor, patch) = self.state.handles.library.version();
        Some((major, minor, patch).into())
    }

    fn findings(&self) -> Vec<Finding> {
        let handles = &self.state.handles;
        Vec::from_iter(handles.mode.finding(handles.library.version()))
    }

    fn close(&self) -> Result<()> {
        self.prepare_to_close()?;
        let state = Arc::clone(&self.state);
        supervised(self.state.context(), move |step| {
            state.close(step).map_err(|error| {
                let error = step.fail(state.context(), error);
                // If the watchdog took the communicator, a job may live on this thread until then.
                state.ended.wait(None);
                error
            })
        })
    }

    fn try_to_close(&self) {
        if self.prepare_to_close().is_err() {
            return;
        }
        let state = Arc::clone(&self.state);
        let (closing, ended) = mpsc::channel::<()>();
        let _ = spawn("meshplan-nccl", move || {
            let closed = state.close(&Step::default());
            drop(closing);
            if closed.is_err() {
                state.ended.wait(None);
            }
        });
        let _ = ended.recv_timeout(DROP_BOUND);
    }

    fn abort(&self) {
        self.state.ended.request();
        self.watchdog.unpark();
        self.state.ended.wait(Some(ABORT_BOUND));
    }

    fn wait_until_stopped(&self, bound: Duration) -> bool {
        self.state.ended.wait_for_kernels(bound)
    }
}
