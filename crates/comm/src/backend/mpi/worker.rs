//! One rank's MPI communicators, and the thread that uses them.

use std::{
    sync::{Arc, atomic::Ordering},
    thread,
    time::{Duration, Instant},
};

use mpi::{
    request::{Request, Scope},
    topology::SimpleCommunicator,
    traits::{Communicator, Destination, Group, Source},
};

use super::{calls, runtime::MpiGuard};
use crate::{
    backend::host::{engine::Runner, task::Task},
    call::Kind,
    call::Tag,
    context::Context,
    error::Result,
};

pub(super) struct Worker {
    context: Arc<Context>,
    /// By position in the plan's list; `None` on a rank outside the mesh.
    communicators: Vec<Option<SimpleCommunicator>>,
    /// Last, since the communicators must be freed while it is held.
    guard: MpiGuard,
}

/// Holds the deadline of one batch.
pub(super) struct Waiter<'a> {
    worker: &'a Worker,
    start: Instant,
    deadline: Duration,
}

impl Worker {
    pub fn open(context: Arc<Context>) -> Result<Self> {
        let (plan, rank) = (&context.plan, context.rank);
        // MPI's world stays as it was launched, whichever ranks have been dropped since.
        let in_mpi = |rank| context.health.generation().process_rank(rank);
        let guard = MpiGuard::take(in_mpi(rank), plan.cluster().world())?;
        let world = guard.world();
        // Keeps apart meshes that open at once. Every MPI allows tags up to 32,767.
        let tag = i32::from_str_radix(&context.session[..3], 16).unwrap_or_default();
        let communicators = plan.communicators().iter().map(|planned| {
            let group = planned.axis().group(rank).ok()?;
            let members: Vec<_> = group.iter().map(|rank| in_mpi(rank).0.cast_signed()).collect();
            world.split_by_subgroup_with_tag(&world.group().include(&members), tag)
        });
        Ok(Self { communicators: communicators.collect(), context, guard })
    }

    fn communicator(&self, task: &Task) -> Option<&SimpleCommunicator> {
        self.communicators[self.context.routes[task.tag.route].communicator?].as_ref()
    }
}

impl Runner for Worker {
    fn check(task: &Task) -> Result<()> {
        crate::error::require(!calls::is_too_large(task), || {
            ("the call moves 2 GiB or more, which MPI cannot count", "split it")
        })
    }

    /// Sends and receives start first and are awaited last, so a batch can do both in a ring.
    fn run(&self, batch: &[Arc<Task>], deadline: Duration) -> Result<()> {
        let mut waiter = Waiter { worker: self, start: Instant::now(), deadline };
        let transfers = batch.iter().filter_map(|task| match task.tag.kind {
            Kind::Send(peer) | Kind::Receive(peer) => {
                Some((task, self.communicator(task)?.process_at_rank(peer.cast_signed())))
            }
            _ => None,
        });
        let staged = |task: &Task| {
            task.input.as_ref().map_or_else(|| calls::blank(task.bytes()), calls::staged)
        };
        let mut transfers: Vec<_> =
            transfers.map(|(task, peer)| (task, peer, staged(task))).collect();
        mpi::request::scope(|scope| {
            let mut requests = Vec::new();
            for (task, peer, bytes) in &mut transfers {
                requests.push((
                    task.tag,
                    match task.tag.kind {
                        Kind::Send(_) => peer.immediate_synchronous_send(scope, &bytes[..]),
                        _ => peer.immediate_receive_into(scope, &mut bytes[..]),
                    },
                ));
            }
            for task in batch {
                match (task.tag.kind, self.communicator(task)) {
                    (Kind::Send(_) | Kind::Receive(_), _) => {}
                    (Kind::Copy, _) | (_, None) => task.copy_locally(),
                    (_, Some(group)) => calls::collective(task, group, &mut waiter),
                }
            }
            requests.into_iter().for_each(|(tag, request)| waiter.finish(tag, request));
        });
        for (task, _, bytes) in &transfers {
            task.output.as_ref().inspect(|output| calls::deliver(bytes, output));
        }
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.guard.set_exit_deadline(self.context.health.deadline());
        if self.context.health.check().is_err() && !self.context.health.has_departed() {
            self.guard.note_failure();
            // Messages may still be on their way, and would reach whichever communicator took the id.
            std::mem::forget(std::mem::take(&mut self.communicators));
        }
    }
}

impl Waiter<'_> {
    /// MPI cannot cancel a collective, and may touch its buffers at any later time. So if the mesh
    /// fails, this never returns, and the thread keeps them for good.
    pub fn finish<'a, D: ?Sized, S: Scope<'a>>(
        &mut self,
        tag: Tag,
        mut request: Request<'a, D, S>,
    ) {
        let context = &self.worker.context;
        let polling = Instant::now();
        while context.health.check().is_ok() {
            request = match request.test() {
                Ok(_) => return,
                Err(pending) => pending,
            };
            self.deadline = self.deadline.max(context.health.deadline());
            if self.start.elapsed() >= self.deadline {
                context.time_out(tag, self.deadline);
            }
            // Data moves only while MPI is polled, so only a long wait sleeps.
            match polling.elapsed() {
                waited if waited < Duration::from_millis(100) => thread::yield_now(),
                waited => thread::sleep((waited / 2000).min(Duration::from_millis(1))),
            }
        }
        context.is_worker_abandoned.store(true, Ordering::Release);
        loop {
            thread::park();
        }
    }
}
