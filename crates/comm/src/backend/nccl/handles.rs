//! One rank's `ncclComm_t`s: polling, closing and aborting them.

use std::{
    ffi::CString,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicPtr, Ordering},
    },
    thread,
};

use nccl_sys::bindings::{ncclComm, ncclComm_t};

use super::{
    device::Device,
    exit::Teardown,
    library::{Library, Progress},
    mode::Mode,
    poll::{Step, poll},
};
use crate::{CommError, CommErrorKind, context::Context, error::BuildError, error::Result};

pub(super) struct Handles {
    pub library: Arc<Library>,
    pub device: Arc<Device>,
    pub context: Arc<Context>,
    pub mode: Mode,
    /// In plan order, and then one for [the parent](Self::parent_slot). Null where this rank is no
    /// member, and once a handle has been given up. NCCL writes a split's child here from a thread
    /// of its own, so they are on the heap.
    pub slots: Vec<AtomicPtr<ncclComm>>,
    /// In plan order. NCCL keeps the pointers, and does not copy the names.
    pub names: Vec<CString>,
}

impl Handles {
    pub fn new(
        library: Arc<Library>,
        device: Arc<Device>,
        context: Arc<Context>,
        mode: Mode,
    ) -> Self {
        let planned = context.plan.communicators();
        let slots = (0..=planned.len()).map(|_| AtomicPtr::default()).collect();
        let names = planned.iter().map(|it| CString::new(it.name()).unwrap_or_default()).collect();
        Self { library, device, context, mode, slots, names }
    }

    /// Where the communicator is that all others are split from. Only a non-blocking one can be
    /// created and split under a deadline, so a blocking world needs a parent while it opens.
    pub fn parent_slot(&self) -> usize {
        if self.mode.blocking { self.names.len() } else { 0 }
    }

    /// The position in the plan of the communicator in slot `at`. The parent has the world's ranks.
    pub fn planned(&self, at: usize) -> usize {
        if at == self.names.len() { 0 } else { at }
    }

    pub fn name(&self, at: usize) -> &str {
        self.context.plan.communicators()[self.planned(at)].name()
    }

    #[inline]
    pub fn peek(&self, at: usize) -> Option<ncclComm_t> {
        Some(self.slots[at].load(Ordering::Acquire)).filter(|handle| !handle.is_null())
    }

    #[inline]
    pub fn get(&self, at: usize) -> Result<ncclComm_t> {
        self.peek(at).ok_or_else(|| {
            CommError::new(
                CommErrorKind::Backend,
                "NCCL gave no communicator, or it has been aborted",
            )
        })
    }

    fn take(&self, at: usize) -> Option<ncclComm_t> {
        let handle = self.slots[at].swap(ptr::null_mut(), Ordering::AcqRel);
        Some(handle).filter(|handle| !handle.is_null())
    }

    /// Polls until `call`, which this thread made, has ended on `handle`, or the mesh has failed.
    pub fn settle(&self, call: &str, handle: ncclComm_t) -> Result<()> {
        poll(|| {
            self.context.health.check()?;
            Ok(self.state(call, handle)? == Progress::Done)
        })?;
        // From 2.19 to 2.25 the job stays in this thread's storage until the next call on this very
        // communicator. A call on another one would crash, and so would any once the thread ends.
        let mut size = 0;
        // SAFETY: the communicator is live, as in `state`, and this writes one integer.
        let code = unsafe { self.library.ncclCommCount(handle, &raw mut size) };
        self.library.check(call, code).map(drop)
    }

    /// The first asynchronous error of any communicator, with that communicator's position.
    pub fn first_error(&self) -> Option<(usize, CommError)> {
        (0..self.slots.len())
            .find_map(|at| Some((at, self.state("ncclCommGetAsyncError", self.peek(at)?).err()?)))
    }

    fn state(&self, call: &str, handle: ncclComm_t) -> Result<Progress> {
        let mut state = 0;
        // SAFETY: callers hold the engine's lock and have seen the mesh healthy, so the
        // communicator is live. This writes one integer.
        let code = unsafe { self.library.ncclCommGetAsyncError(handle, &raw mut state) };
        self.library.check("ncclCommGetAsyncError", code)?;
        self.library.check(call, state)
    }

    /// Children first, in one order on all ranks: from 2.31 closing waits for the node's others.
    pub fn close(&self, step: &Step) -> Result<()> {
        (0..self.slots.len()).rev().try_for_each(|at| self.close_one(at, step))
    }

    pub fn close_one(&self, at: usize, step: &Step) -> Result<()> {
        self.context.health.check()?;
        let Some(handle) = self.peek(at) else { return Ok(()) };
        step.begin("close", self.name(at));
        let _teardown = Teardown::begin();
        // SAFETY: the communicator is live and idle, and is finalized only here.
        let code = unsafe { self.library.ncclCommFinalize(handle) };
        let finalized = self.library.check("ncclCommFinalize", code);
        if let Err(error) = finalized.and_then(|_| self.settle("ncclCommFinalize", handle)) {
            self.abort_pending(at);
            return Err(error);
        }
        if let Some(handle) = self.take(at) {
            // SAFETY: it is finalized, and out of its slot, so nothing else can reach it.
            let code = unsafe { self.library.ncclCommDestroy(handle) };
            self.library.check("ncclCommDestroy", code)?;
        }
        Ok(())
    }

    /// Aborts communicator `at` if this thread's call on it may have left a job pending. Up to 2.25
    /// the job lives in this thread's storage, and in 2.18 only an abort from here ends it.
    pub fn abort_pending(&self, at: usize) {
        if !self.mode.blocking {
            self.abort_one(at);
        }
    }

    pub fn abort_one(&self, at: usize) {
        if let Some(handle) = self.take(at) {
            let _teardown = Teardown::begin();
            let _ = self.device.bind();
            let _relaxed = self.device.relax_capture_mode();
            // SAFETY: it is out of its slot, so it is aborted once. No call on it is running,
            // unless one is stuck inside NCCL, which the abort ends with an error.
            unsafe { self.library.ncclCommAbort(handle) };
        }
    }

    /// Runs `abort` for every live slot at once, since an abort takes half a second and may wait
    /// for another communicator's kernels. Slot `here` gets this thread.
    pub fn for_each_at_once(&self, here: Option<usize>, abort: impl Fn(usize) + Sync) {
        let abort = &abort;
        let live = (0..self.slots.len()).rev().filter(|&at| self.peek(at).is_some());
        thread::scope(|scope| {
            for at in live.filter(|&at| Some(at) != here) {
                if thread::Builder::new().spawn_scoped(scope, move || abort(at)).is_err() {
                    abort(at);
                }
            }
            here.map(abort);
        });
    }

    /// From 2.22: ends all kernels and blocked calls, runs `between`, and only then frees the
    /// communicators.
    pub fn abort_in_group(&self, between: impl FnOnce()) {
        let live: Vec<_> = (0..self.slots.len()).rev().filter_map(|at| self.take(at)).collect();
        if live.is_empty() {
            return;
        }
        let _teardown = Teardown::begin();
        // SAFETY: it has no preconditions, and is ended below.
        unsafe { self.library.ncclGroupStart() };
        for handle in live {
            // SAFETY: it is out of its slot, so it is aborted once. Inside a group this only sets
            // the flag that kernels and running calls look at.
            unsafe { self.library.ncclCommAbort(handle) };
        }
        between();
        // SAFETY: this thread started the group.
        unsafe { self.library.ncclGroupEnd() };
    }
}

/// Covers an opening that succeeded after its caller had given up.
impl Drop for Handles {
    fn drop(&mut self) {
        self.for_each_at_once(None, |at| self.abort_one(at));
    }
}
