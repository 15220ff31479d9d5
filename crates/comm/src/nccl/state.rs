//! What the engine shares with its watchdog, and the lock that guards NCCL.

use std::{sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};

use super::{
    handles::Handles,
    in_flight::InFlight,
    memory::DeviceMemory,
    poll::{Step, TICK},
    release::Releaser,
    watchdog::Ended,
};
use crate::{
    context::{Context, Tag},
    error::Result,
};

pub(super) struct State {
    pub handles: Arc<Handles>,
    /// NCCL allows one calling thread for each device, so hold this lock during every call.
    pub in_flight: Mutex<InFlight>,
    /// The number and the call of the latest work, to blame when the lock cannot be had.
    pub latest_call: Mutex<Option<(u64, Tag)>>,
    /// The position of the communicator that `with_raw` has lent out.
    pub lent: Mutex<Option<usize>>,
    pub ended: Ended,
    pub releaser: Releaser,
    /// What barriers reduce.
    pub scratch: DeviceMemory,
}

impl State {
    pub fn new(handles: Arc<Handles>, scratch: DeviceMemory) -> Result<Self> {
        Ok(Self {
            releaser: Releaser::start(Arc::clone(&handles.device))?,
            handles,
            in_flight: Mutex::new(InFlight::new()),
            latest_call: Mutex::new(None),
            lent: Mutex::new(None),
            ended: Ended::default(),
            scratch,
        })
    }

    #[inline]
    pub fn context(&self) -> &Context {
        &self.handles.context
    }

    /// Takes the lock on a healthy mesh, and binds the device. The watchdog frees no communicator
    /// while the lock is held, except under a stuck call before NCCL 2.22.
    #[inline]
    pub fn enter(&self) -> Result<MutexGuard<'_, InFlight>> {
        loop {
            let lock = self.in_flight.try_lock().or_else(|| self.in_flight.try_lock_for(TICK));
            self.context().health.check()?;
            if let Some(lock) = lock {
                return self.handles.device.bind().map(|()| lock);
            }
        }
    }

    /// Looks for asynchronous errors and ended work, and fails the mesh on an error.
    pub fn inspect(&self, in_flight: &mut InFlight) -> Result<()> {
        let context = self.context();
        if let Some((at, error)) = self.handles.first_error() {
            let mut running = in_flight.all_running().map(|entry| entry.tag);
            let on_it = running.find(|tag| context.routes[tag.route].communicator == Some(at));
            return Err(match on_it {
                Some(tag) => context.fail(tag, error),
                None => context.health.fail(error.during("idle", self.handles.name(at))),
            });
        }
        in_flight.advance().map_err(|error| match in_flight.oldest_running() {
            Some((_, entry)) => context.fail(entry.tag, error),
            None => context.health.fail(error),
        })
    }

    /// Deregisters all buffers, then closes all communicators. No work may be running.
    pub fn close(&self, step: &Step) -> Result<()> {
        // Closing holds the lock under a deadline of its own, so the watchdog must not time it.
        self.context().health.set_deadline(Duration::MAX);
        let mut in_flight = self.enter()?;
        let _relaxed = self.handles.device.relax_capture_mode();
        let release = |memory| self.releaser.free(memory);
        in_flight.registrations.deregister(&self.handles, |_| true, release)?;
        self.handles.close(step)
    }
}
