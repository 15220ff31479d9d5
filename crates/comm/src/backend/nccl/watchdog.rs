//! Holds the deadlines of queued work, and aborts the mesh when it fails. The abort ends NCCL's
//! kernels and blocked calls, which also frees a caller that is stuck in a CUDA wait of its own.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use nccl_sys::Version;
use parking_lot::{Condvar, Mutex};
use rendezvous::spawn;

use super::{
    poll::{TICK, poll},
    state::State,
};
use crate::{CommError, CommErrorKind, error::BuildError, error::Result};
use util::{key, message};

/// How long a thread that polls NCCL gets to notice a failure, before the abort goes ahead.
const GRACE: Duration = Duration::from_millis(500);

/// What a [`Clock`] times in place of a piece of work, while `with_raw` runs. No work has this number.
const LOAN: u64 = 0;

/// Whether the communicators should go, and whether they have.
#[derive(Default)]
pub(super) struct Ended {
    requested: AtomicBool,
    done: Mutex<bool>,
    /// Later still: the last aborted kernel has ended.
    is_drained: Mutex<bool>,
    drained: Condvar,
    changed: Condvar,
}

impl Ended {
    pub fn request(&self) {
        self.requested.store(true, Ordering::Release);
    }

    /// Returns whether they have ended.
    pub fn wait_for_kernels(&self, bound: Duration) -> bool {
        let mut is_drained = self.is_drained.lock();
        self.drained.wait_while_for(&mut is_drained, |is_drained| !*is_drained, bound);
        *is_drained
    }

    pub fn wait(&self, bound: Option<Duration>) {
        let mut done = self.done.lock();
        let running = |done: &mut bool| !*done;
        match bound {
            Some(bound) => _ = self.changed.wait_while_for(&mut done, running, bound),
            None => self.changed.wait_while(&mut done, running),
        }
    }
}

pub(super) fn start(state: Arc<State>) -> Result<Thread> {
    let watch = move || {
        let _ = state.handles.device.bind();
        let _relaxed = state.handles.device.relax_capture_mode();
        let mut running = Clock::default();
        let mut locked = Clock::default();
        while !state.ended.requested.load(Ordering::Acquire)
            && look(&state, &mut running, &mut locked).is_ok()
        {
            thread::park_timeout(TICK);
        }
        end(&state);
    };
    Ok(spawn("meshplan-watchdog", watch)?.thread().clone())
}

/// Times one piece of work from when it is first seen waiting, which spares a collective the clock.
#[derive(Default)]
struct Clock(Option<(u64, Instant, Duration)>);

impl Clock {
    /// The deadline of `work`, if it has passed. While work waits, its deadline only grows.
    fn overdue(&mut self, work: u64, deadline: Duration) -> Option<Duration> {
        self.0.take_if(|(timed, ..)| *timed != work);
        let (_, since, longest) = self.0.get_or_insert_with(|| (work, Instant::now(), deadline));
        *longest = deadline.max(*longest);
        (since.elapsed() >= *longest).then_some(*longest)
    }
}

/// `running` times the oldest queued work, and `locked` a caller that does not let go of the lock.
fn look(state: &State, running: &mut Clock, locked: &mut Clock) -> Result<()> {
    let context = state.context();
    let in_flight = state.in_flight.try_lock_for(TICK);
    context.health.check()?;
    let now = context.health.deadline();
    let overdue = match in_flight {
        Some(mut in_flight) => {
            *locked = Clock::default();
            state.inspect(&mut in_flight)?;
            let running_now = in_flight.oldest_running().map(|(_, entry)| entry.tag);
            context.health.position().lock().copy_from(&in_flight.position, running_now);
            in_flight.oldest_running().and_then(|(work, entry)| {
                Some((entry.tag, running.overdue(work, entry.deadline.max(now))?))
            })
        }
        None if state.lent.lock().is_some() => {
            let Some(deadline) = locked.overdue(LOAN, now) else { return Ok(()) };
            let cause = format!("the closure of `with_raw` did not return within {deadline:?}");
            let fix = message!(
                "make its calls in several closures, or raise {}",
                key("collective_deadline")
            );
            let error = CommError::new(CommErrorKind::Timeout, cause).with_fix(fix);
            return Err(context.health.fail(error.with_ranks([context.rank])));
        }
        None => {
            let latest_call = *state.latest_call.lock();
            context.health.position().lock().running = latest_call.map(|(_, tag)| tag);
            latest_call.and_then(|(work, tag)| Some((tag, locked.overdue(work, now)?)))
        }
    };
    overdue.map_or(Ok(()), |(tag, deadline)| Err(context.time_out(tag, deadline)))
}

fn end(state: &State) {
    tracing::info_span!("abort communicators", rank = state.context().rank.0)
        .in_scope(|| abort(state));
    *state.ended.done.lock() = true;
    state.ended.changed.notify_all();
    // This thread's share of the state keeps buffers alive until their kernels have really left.
    let _ = poll(|| {
        Ok(state
            .in_flight
            .lock()
            .all_running()
            .all(|entry| entry.event.has_passed().unwrap_or(true)))
    });
    *state.ended.is_drained.lock() = true;
    state.ended.drained.notify_all();
    // Owned communicators and handles to work may keep the state for much longer.
    let memory = state.in_flight.lock().take_own_memory();
    memory.into_iter().filter_map(Arc::into_inner).for_each(|memory| state.releaser.free(memory));
}

/// Whoever takes the lock from now on sees the failure, and leaves NCCL alone. So a communicator
/// can be freed as soon as the present holder has let go.
fn abort(state: &State) {
    let handles = &state.handles;
    let wait_for_holder = || drop(state.in_flight.lock());
    if !handles.mode.blocking {
        drop(state.in_flight.try_lock_for(GRACE));
    }
    if handles.library.version() >= Version::GROUPED_ABORT {
        return handles.abort_in_group(wait_for_holder);
    }
    // Here an abort frees at once. A stuck call of our own has no other way out, but a lent handle
    // must stay valid.
    let lent = *state.lent.lock();
    handles.for_each_at_once(None, |at| {
        if lent == Some(at) {
            wait_for_holder();
        }
        handles.abort_one(at);
    });
}
