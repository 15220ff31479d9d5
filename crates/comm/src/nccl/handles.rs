//! The life of one rank's `ncclComm_t`s: init, split, close and abort.

use std::{
    ffi::{CString, c_int},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicPtr, Ordering},
    },
    thread,
};

use nccl_sys::{
    Config,
    bindings::{ncclComm, ncclComm_t, ncclUniqueId},
};

use super::{
    device::Device,
    library::{Library, Progress},
    patience::{Step, poll, supervised},
};
use crate::{CommError, CommErrorKind, context::Context, error::Result};

/// `NCCL_SPLIT_NOCOLOR`.
const NO_COLOUR: c_int = -1;

/// Another library's communicator, to split the world from.
#[derive(Debug)]
pub(super) struct ForeignParent(pub ncclComm_t);

// SAFETY: any thread may use a communicator, and `split_from` promises us sole use of it.
unsafe impl Send for ForeignParent {}

pub(super) struct Handles {
    pub library: Arc<Library>,
    pub device: Arc<Device>,
    pub context: Arc<Context>,
    /// In plan order. Null where this rank is no member, and once a handle has been given up.
    /// NCCL writes a split's child here from a thread of its own, so they are on the heap.
    slots: Vec<AtomicPtr<ncclComm>>,
}

impl Handles {
    pub fn open(
        library: Arc<Library>,
        device: Arc<Device>,
        context: Arc<Context>,
        id: Vec<u8>,
        parent: Option<ForeignParent>,
    ) -> Result<Arc<Self>> {
        let slots = context.plan.communicators().iter().map(|_| AtomicPtr::default()).collect();
        let handles = Arc::new(Self { library, device, context, slots });
        let opener = Arc::clone(&handles);
        supervised(&handles.context, move |step| {
            (0..opener.slots.len())
                .try_for_each(|at| opener.open_one(at, step, &id, parent.as_ref()))
        })?;
        Ok(handles)
    }

    fn open_one(
        &self,
        at: usize,
        step: &Step,
        id: &[u8],
        foreign: Option<&ForeignParent>,
    ) -> Result<()> {
        step.begin(if at == 0 && foreign.is_none() { "init" } else { "split" }, self.name(at));
        let options = &self.context.configs[at];
        let net_name = options.net_name.as_deref().and_then(|name| CString::new(name).ok());
        let mut config = Config::NON_BLOCKING;
        [config.min_ctas, config.max_ctas, config.cga_cluster_size] =
            [options.min_ctas, options.max_ctas, options.cga_cluster_size]
                .map(|value| value.map_or(Config::UNSET, u32::cast_signed));
        config.net_name = net_name.as_ref().map_or(ptr::null(), |name| name.as_ptr());

        let foreign = foreign.filter(|_| at == 0).map(|parent| parent.0);
        let opened = self.device.bind().and_then(|()| match (at, foreign) {
            (0, None) => self.init(id, &mut config),
            (_, Some(parent)) => {
                self.check_identity(at, parent).and_then(|()| self.split(at, parent, &mut config))
            }
            (_, None) => self.split(at, self.get(0)?, &mut config),
        });
        let Err(error) = opened
            .and_then(|()| self.peek(at).map_or(Ok(()), |handle| self.check_identity(at, handle)))
        else {
            return Ok(());
        };
        let error = step.fail(&self.context, error);
        if foreign.is_some() && error.kind() != CommErrorKind::ProofFailed {
            // The split is not ours to abort, and until it ends it needs this thread and the slot.
            loop {
                thread::park();
            }
        }
        // The parent's abort may still write the child, so that slot is emptied afterwards.
        self.abort(&self.slots[..at]);
        self.abort(&self.slots[at..=at]);
        Err(error)
    }

    /// `ticket` has the id of each root.
    fn init(&self, ticket: &[u8], config: &mut Config) -> Result<()> {
        let ids = bytemuck::cast_slice(ticket).as_chunks().0.iter();
        let mut ids: Vec<_> = ids.map(|&internal| ncclUniqueId { internal }).collect();
        let (world, rank) =
            (self.context.plan.cluster().world().cast_signed(), self.context.rank.0.cast_signed());
        let (slot, config) = (self.slots[0].as_ptr(), config.as_mut_ptr());
        // SAFETY: NCCL copies the ids. The slot and the config outlive the operation, which is
        // polled or aborted before `open_one` returns.
        let (call, code) = unsafe {
            match (ids.len(), self.library.scalable_init()) {
                (1, _) => (
                    "ncclCommInitRankConfig",
                    self.library.ncclCommInitRankConfig(slot, world, ids[0], rank, config),
                ),
                (roots @ 2.., Some(library)) => (
                    "ncclCommInitRankScalable",
                    library.ncclCommInitRankScalable(
                        slot,
                        world,
                        rank,
                        roots as c_int,
                        ids.as_mut_ptr(),
                        config,
                    ),
                ),
                _ => {
                    return Err(CommError::new(
                        CommErrorKind::Store,
                        "rank 0 sent no usable NCCL id",
                    ));
                }
            }
        };
        self.library.check(call, code)?;
        self.settle(call, self.get(0)?)
    }

    fn split(&self, at: usize, parent: ncclComm_t, config: &mut Config) -> Result<()> {
        let split = self.context.plan.communicators()[at].axis().split(self.context.rank);
        let (colour, key) = split
            .map_or((NO_COLOUR, 0), |split| (split.colour.cast_signed(), split.key.cast_signed()));
        // SAFETY: the parent is live with nothing pending. The slot and the config outlive the
        // operation, and the slot is not read until that has ended.
        let code = unsafe {
            self.library.ncclCommSplit(
                parent,
                colour,
                key,
                self.slots[at].as_ptr(),
                config.as_mut_ptr(),
            )
        };
        self.library.check("ncclCommSplit", code)?;
        // A pending split returns success too. Only the parent's state tells.
        self.settle("ncclCommSplit", parent)?;
        if split.is_some() { self.settle("ncclCommSplit", self.get(at)?) } else { Ok(()) }
    }

    fn check_identity(&self, at: usize, handle: ncclComm_t) -> Result<()> {
        let (mut index, mut size) = (-1, -1);
        // SAFETY: the communicator is live and ready, and this writes one integer.
        let code = unsafe { self.library.ncclCommUserRank(handle, &raw mut index) };
        self.library.check("ncclCommUserRank", code)?;
        // SAFETY: as above.
        let code = unsafe { self.library.ncclCommCount(handle, &raw mut size) };
        self.library.check("ncclCommCount", code)?;
        let (axis, rank) = (self.context.plan.communicators()[at].axis(), self.context.rank);
        let planned = [axis.index(rank)?.0, axis.size()];
        if [index, size] != planned.map(u32::cast_signed) {
            let message = format!(
                "NCCL has rank {rank} as {index} of {size}, but the plan has it as {} of {}",
                planned[0], planned[1]
            );
            return Err(CommError::new(CommErrorKind::ProofFailed, message).blaming([rank]));
        }
        Ok(())
    }

    /// Children first, in one order on all ranks: from 2.31 closing waits for the node's others.
    pub fn close(&self, step: &Step) -> Result<()> {
        self.device.bind()?;
        for at in (0..self.slots.len()).rev() {
            self.context.health.check()?;
            let Some(handle) = self.peek(at) else { continue };
            step.begin("close", self.name(at));
            // SAFETY: the communicator is live and idle, and is finalized only here.
            let code = unsafe { self.library.ncclCommFinalize(handle) };
            self.library.check("ncclCommFinalize", code)?;
            self.settle("ncclCommFinalize", handle)?;
            if let Some(handle) = take(&self.slots[at]) {
                // SAFETY: it is finalized, and out of its slot, so nothing else can reach it.
                let code = unsafe { self.library.ncclCommDestroy(handle) };
                self.library.check("ncclCommDestroy", code)?;
            }
        }
        Ok(())
    }

    pub fn abort_all(&self) {
        self.abort(&self.slots);
    }

    /// All at once, since each takes half a second and one may wait for another's kernels.
    fn abort(&self, slots: &[AtomicPtr<ncclComm>]) {
        let abort_one = |slot: &AtomicPtr<ncclComm>| {
            if let Some(handle) = take(slot) {
                let _ = self.device.bind();
                // SAFETY: it is out of its slot, so it is aborted once. No call on it is running,
                // unless one is stuck inside NCCL, which the abort ends with an error.
                unsafe { self.library.ncclCommAbort(handle) };
            }
        };
        thread::scope(|scope| {
            for slot in slots.iter().rev().filter(|slot| !slot.load(Ordering::Acquire).is_null()) {
                if thread::Builder::new().spawn_scoped(scope, || abort_one(slot)).is_err() {
                    abort_one(slot);
                }
            }
        });
    }

    /// Polls until `call` has ended on `handle`, or the mesh has failed.
    pub fn settle(&self, call: &str, handle: ncclComm_t) -> Result<()> {
        poll(|| {
            Ok(self.context.health.check().and_then(|()| self.state(call, handle))?
                == Progress::Done)
        })
    }

    /// The first asynchronous error of any communicator, with that communicator's position.
    pub fn first_error(&self) -> Option<(usize, CommError)> {
        (0..self.slots.len())
            .find_map(|at| Some((at, self.state("ncclCommGetAsyncError", self.peek(at)?).err()?)))
    }

    fn state(&self, call: &str, handle: ncclComm_t) -> Result<Progress> {
        let mut state = 0;
        // SAFETY: callers hold the right to call NCCL and have seen the mesh healthy, so the
        // communicator is live. This writes one integer.
        self.library.check("ncclCommGetAsyncError", unsafe {
            self.library.ncclCommGetAsyncError(handle, &raw mut state)
        })?;
        self.library.check(call, state)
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

    pub fn name(&self, at: usize) -> &str {
        self.context.plan.communicators()[at].name()
    }
}

fn take(slot: &AtomicPtr<ncclComm>) -> Option<ncclComm_t> {
    Some(slot.swap(ptr::null_mut(), Ordering::AcqRel)).filter(|handle| !handle.is_null())
}

/// Covers an opening that succeeded after its caller had given up.
impl Drop for Handles {
    fn drop(&mut self) {
        self.abort_all();
    }
}
