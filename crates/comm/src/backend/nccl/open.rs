//! Creates one rank's `ncclComm_t`s: one by init, and the others by splitting it.

use std::{
    ffi::{CString, c_int},
    ptr,
    sync::Arc,
    thread,
};

use nccl_sys::{
    Config,
    bindings::{ncclComm_t, ncclUniqueId},
};

use super::{
    handles::Handles,
    poll::{Step, supervised},
};
use crate::{CommError, CommErrorKind, error::BuildError, error::Result};

/// `NCCL_SPLIT_NOCOLOR`.
const NO_COLOUR: c_int = -1;

/// Another library's communicator, to split the world from.
#[derive(Debug)]
pub(super) struct ForeignParent(pub ncclComm_t);

// SAFETY: any thread may use a communicator, and `split_from` promises us sole use of it.
unsafe impl Send for ForeignParent {}

/// Where a communicator comes from.
#[derive(Clone, Copy)]
enum Source<'a> {
    /// With the id of each root.
    Init(&'a [u8]),
    Foreign(&'a ForeignParent),
    OurParent,
}

impl Handles {
    pub fn open(self, ids: Vec<u8>, foreign: Option<ForeignParent>) -> Result<Arc<Self>> {
        let handles = Arc::new(self);
        let opener = Arc::clone(&handles);
        supervised(&handles.context, move |step| {
            opener.open_all(foreign.as_ref().map_or(Source::Init(&ids), Source::Foreign), step)
        })?;
        Ok(handles)
    }

    fn open_all(&self, source: Source<'_>, step: &Step) -> Result<()> {
        let count = self.names.len();
        if count == 0 {
            return Ok(());
        }
        let parent = self.parent_slot();
        self.open_one(parent, source, step)?;
        for at in (0..count).filter(|&at| at != parent) {
            self.open_one(at, Source::OurParent, step)?;
        }
        if self.mode.blocking {
            // Its children share nothing with it, and so outlive it.
            self.close_one(parent, step).map_err(|error| self.give_up(parent, error, step))?;
        }
        Ok(())
    }

    fn open_one(&self, at: usize, source: Source<'_>, step: &Step) -> Result<()> {
        step.begin(if matches!(source, Source::Init(_)) { "init" } else { "split" }, self.name(at));
        let options = &self.context.configs[self.planned(at)];
        let net_name = options.net_name.as_deref().and_then(|name| CString::new(name).ok());
        let is_blocking = self.mode.blocking && matches!(source, Source::OurParent);
        let mut config = Config::new(self.library.version(), is_blocking);
        let or_unset = |value: Option<u32>| value.map_or(Config::UNSET, u32::cast_signed);
        config.min_ctas = or_unset(options.min_ctas);
        config.max_ctas = or_unset(options.max_ctas);
        config.cga_cluster_size = or_unset(options.cga_cluster_size);
        config.net_name = net_name.as_ref().map_or(ptr::null(), |name| name.as_ptr());
        config.comm_name = self.names[self.planned(at)].as_ptr();
        if self.mode.ordered_by_nccl {
            config.launch_order_implicit = 1;
        }

        let Err(error) = self.create(at, source, &mut config) else { return Ok(()) };
        if matches!(source, Source::Foreign(_)) && error.kind() != CommErrorKind::ProofFailed {
            step.fail(&self.context, error);
            // The split is not ours to abort, and until it ends it needs this thread and the slot.
            loop {
                thread::park();
            }
        }
        Err(self.give_up(at, error, step))
    }

    /// Fails the mesh and aborts everything, after an error in opening slot `at`.
    fn give_up(&self, at: usize, error: CommError, step: &Step) -> CommError {
        let error = step.fail(&self.context, error);
        // A pending job is the parent's, and ends only if this thread aborts it. That abort may
        // still write the child, so the child goes last.
        let parent = self.parent_slot();
        self.for_each_at_once(Some(parent), |other| {
            if other != at || other == parent {
                self.abort_one(other);
            }
        });
        self.abort_one(at);
        error
    }

    fn create(&self, at: usize, source: Source<'_>, config: &mut Config) -> Result<()> {
        self.device.bind()?;
        match source {
            Source::Init(ids) => self.init(at, ids, config)?,
            Source::Foreign(parent) => {
                self.check_identity(at, parent.0)?;
                self.split(at, parent.0, config)?;
            }
            Source::OurParent => self.split(at, self.get(self.parent_slot())?, config)?,
        }
        self.peek(at).map_or(Ok(()), |handle| self.check_identity(at, handle))
    }

    fn init(&self, at: usize, ids: &[u8], config: &mut Config) -> Result<()> {
        let ids = bytemuck::cast_slice(ids).as_chunks().0.iter();
        let mut ids: Vec<_> = ids.map(|&internal| ncclUniqueId { internal }).collect();
        let world = self.context.plan.cluster().world().cast_signed();
        let rank = self.context.rank.0.cast_signed();
        let slot = self.slots[at].as_ptr();
        let config = config.as_mut_ptr();
        let (call, code) = match (ids.len(), self.library.scalable_init()) {
            (1, _) => {
                // SAFETY: NCCL copies the id. The slot and the config outlive the operation, which
                // is polled or aborted before `open_one` returns.
                let code = unsafe {
                    self.library.ncclCommInitRankConfig(slot, world, ids[0], rank, config)
                };
                ("ncclCommInitRankConfig", code)
            }
            (roots @ 2.., Some(calls)) => {
                let (roots, ids) = (roots as c_int, ids.as_mut_ptr());
                // SAFETY: as above.
                let code = unsafe {
                    calls.ncclCommInitRankScalable(slot, world, rank, roots, ids, config)
                };
                ("ncclCommInitRankScalable", code)
            }
            _ => return Err(CommError::new(CommErrorKind::Store, "rank 0 sent no usable NCCL id")),
        };
        self.library.check(call, code)?;
        self.settle(call, self.get(at)?)
    }

    fn split(&self, at: usize, parent: ncclComm_t, config: &mut Config) -> Result<()> {
        let axis = self.context.plan.communicators()[self.planned(at)].axis();
        let split = axis.split(self.context.rank);
        let (colour, key) = split
            .map_or((NO_COLOUR, 0), |split| (split.colour.cast_signed(), split.key.cast_signed()));
        let slot = self.slots[at].as_ptr();
        // SAFETY: the parent is live with nothing pending. The slot and the config outlive the
        // operation, and the slot is not read until that has ended.
        let code =
            unsafe { self.library.ncclCommSplit(parent, colour, key, slot, config.as_mut_ptr()) };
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
        let axis = self.context.plan.communicators()[self.planned(at)].axis();
        let rank = self.context.rank;
        let planned = [axis.index(rank)?.0, axis.size()];
        if [index, size] != planned.map(u32::cast_signed) {
            let message = format!(
                "NCCL has rank {rank} as {index} of {size}, but the plan has it as {} of {}",
                planned[0], planned[1]
            );
            return Err(CommError::new(CommErrorKind::ProofFailed, message).with_ranks([rank]));
        }
        Ok(())
    }
}
