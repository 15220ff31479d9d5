//! What the engine shares with its watchdog, and the lock that guards NCCL.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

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
    call::Tag,
    context::Context,
    error::BuildError,
    error::{Result, closed},
};

pub(super) struct State {
    pub handles: Arc<Handles>,
    /// NCCL allows one calling thread for each device, so hold this lock during every call.
    pub in_flight: Mutex<InFlight>,
    /// The number and the call of the latest work, to blame when the lock cannot be had.
    pub latest_call: Mutex<Option<(u64, Tag)>>,
    /// The position of the communicator that `with_raw` has lent out.
    pub lent: Mutex<Option<usize>>,
    /// All work up to this number has ended. It can be read without the lock.
    pub known_ended: AtomicU64,
    /// An owned communicator can be called while its mesh closes, so this is read under the lock.
    pub is_closing: AtomicBool,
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
            known_ended: AtomicU64::new(0),
            is_closing: AtomicBool::new(false),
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
            if let Some(lock) = self.try_enter()? {
                return Ok(lock);
            }
        }
    }

    /// As [`enter`](Self::enter), but gives up after one tick.
    #[inline]
    pub fn try_enter(&self) -> Result<Option<MutexGuard<'_, InFlight>>> {
        let lock = self.in_flight.try_lock().or_else(|| self.in_flight.try_lock_for(TICK));
        self.context().health.check()?;
        self.handles.device.bind().map(|()| lock)
    }

    #[inline]
    pub fn check_not_closing(&self) -> Result<()> {
        if self.is_closing.load(Ordering::Acquire) { Err(closed()) } else { Ok(()) }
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
        })?;
        self.known_ended.store(in_flight.ended(), Ordering::Release);
        Ok(())
    }

    /// Closes all communicators. No work may be running, and no buffer registered.
    pub fn close(&self, step: &Step) -> Result<()> {
        // Closing holds the lock under a deadline of its own, so the watchdog must not time it.
        self.context().health.set_deadline(Duration::MAX);
        let _lock = self.enter()?;
        let _relaxed = self.handles.device.relax_capture_mode();
        self.handles.close(step)
    }
}
