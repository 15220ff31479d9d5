//! Up to NCCL 2.25, a non-blocking operation is a job in the storage of the thread that started it.
//! Polling ends the operation, but only that thread's next call on the communicator finishes the job.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{
    communicators::Pending,
    world::{World, require, world},
};

/// Names a thread, and notices when it ends.
struct Starter(usize);

thread_local! {
    static STARTER: Starter = {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        Starter(NEXT.fetch_add(1, Ordering::Relaxed))
    };
}

pub fn this_thread() -> usize {
    STARTER.with(|starter| starter.0)
}

impl Drop for Starter {
    fn drop(&mut self) {
        let mut world = world();
        let orphan = world.comms.values().find(|comm| comm.job_of == Some(self.0));
        if let Some(device) = orphan.map(|comm| comm.device) {
            let breach = "a thread ended before a job that it started was finished";
            world.device(device).breaches.push(breach.to_owned());
        }
    }
}

impl World {
    pub fn start(&mut self, id: usize, pending: Pending) {
        let comm = self.comms.entry(id).or_default();
        comm.pending = Some(pending);
        comm.job_of = Some(this_thread());
    }

    /// Checks a call on communicator `id`, which has nothing pending.
    pub fn finish_job(&mut self, id: usize) -> Result<(), String> {
        let thread = this_thread();
        let starter = self.comms.get_mut(&id).and_then(|comm| comm.job_of.take());
        require(
            starter.is_none_or(|starter| starter == thread),
            "another thread's job on the communicator is not finished",
        )?;
        require(
            self.comms.values().all(|other| other.job_of != Some(thread)),
            "this thread's job on another communicator is not finished",
        )
    }
}
