//! Finalize, destroy and abort.

use std::{cell::RefCell, thread, time::Duration};

use crate::{
    collectives::in_group,
    communicators::{Comm, Pending},
    control::Fault,
    jobs::this_thread,
    world::{CURRENT, IN_PROGRESS, INTERNAL, OK, World, call, put, require, world},
};

/// From this version, an abort inside a group frees the communicator only as the group ends.
const GROUPED_ABORT: i32 = 22200;

thread_local! {
    /// The communicators that this thread's open group has aborted.
    static ABORTED: RefCell<Vec<usize>> = RefCell::default();
}

/// Stays inside NCCL until `id` is aborted, and then takes a moment to leave.
pub fn block_until_aborted(id: usize) -> i32 {
    world().comms.entry(id).and_modify(|comm| comm.blocked_calls += 1);
    while world().comms.get(&id).is_some_and(|comm| !comm.aborted) {
        thread::sleep(Duration::from_millis(1));
    }
    thread::sleep(Duration::from_millis(20));
    world().comms.entry(id).and_modify(|comm| comm.blocked_calls -= 1);
    INTERNAL
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(id: usize) -> i32 {
    let code = call("ncclCommFinalize", |world| {
        require(world.ops_of(id).is_empty(), "work is still queued")?;
        let comm = world.ready(id)?;
        comm.finalized = true;
        let (size, is_blocking) = (comm.size, comm.config.blocking);
        world.log(format!("finalize {size}"));
        if is_blocking {
            return Ok(OK);
        }
        world.start(id, Pending::Finalize);
        Ok(IN_PROGRESS)
    });
    if code == OK && world().has_fault(CURRENT.get(), Fault::StuckFinalize) {
        return block_until_aborted(id);
    }
    code
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(id: usize) -> i32 {
    call("ncclCommDestroy", |world| {
        let comm = world.remove_comm(id)?;
        require(comm.finalized && comm.pending.is_none(), "it was not finalized first")?;
        world.log(format!("destroy {}{}", comm.size, comm.config.name()));
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(id: usize) -> i32 {
    let is_deferred = in_group() && world().version() >= GROUPED_ABORT;
    let code = call("ncclCommAbort", |world| world.begin_abort(id));
    ABORTED.with_borrow_mut(|aborted| aborted.extend((code == OK).then_some(id)));
    if !is_deferred {
        free_aborted();
    }
    code
}

pub fn free_aborted() {
    for id in ABORTED.take() {
        if world().has_fault(CURRENT.get(), Fault::SlowAbort) {
            thread::sleep(Duration::from_secs(4));
        }
        call("ncclCommAbort", |world| {
            let comm = world.remove_comm(id)?;
            // Before that version, a stuck call has no other way out.
            require(
                comm.blocked_calls == 0 || world.version() < GROUPED_ABORT,
                "the communicator is freed under a running call",
            )?;
            Ok(OK)
        });
    }
}

impl World {
    fn remove_comm(&mut self, id: usize) -> Result<Comm, String> {
        for allocation in self.allocations.values_mut() {
            allocation.registered_with.remove(&id);
        }
        Ok(self.comms.remove(&id).ok_or("no such communicator")?)
    }

    /// Ends the communicator's pending operation and its kernels.
    fn begin_abort(&mut self, id: usize) -> Result<i32, String> {
        let version = self.version();
        let comm = self.comms.get_mut(&id).filter(|comm| !comm.aborted);
        let comm = comm.ok_or("no such communicator")?;
        comm.aborted = true;
        let pending = comm.pending.take();
        let starter = comm.job_of.take();
        let (device, size) = (comm.device, comm.size);
        self.log(format!("abort {size}"));
        if version < 21900 && pending.is_some() && starter != Some(this_thread()) {
            let breach = "ncclCommAbort: in 2.18, only a job's own thread can abort it";
            self.device(device).breaches.push(breach.to_owned());
        }
        match pending {
            // Even an aborted split can hand out a child, which must then be aborted too.
            Some(Pending::Split { out, child, .. }) => {
                let child = child.unwrap_or_else(|| {
                    let child = self.new_id();
                    self.comms.insert(child, Comm { device, ..Comm::default() });
                    child
                });
                put(std::ptr::with_exposed_provenance_mut(out), child);
            }
            Some(Pending::Launch { stream, ops }) => self.launch(device, stream, ops),
            _ => {}
        }
        for op in self.ops_of(id) {
            self.outstanding.remove(&op);
        }
        Ok(OK)
    }
}
