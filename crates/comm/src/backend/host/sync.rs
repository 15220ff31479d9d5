//! The primitives of the host back ends. Unit tests swap in shuttle's, to explore schedules.

use std::{sync::LockResult, time::Duration};
#[cfg(not(test))]
pub(crate) use std::{
    sync::{Condvar, Mutex, MutexGuard, RwLock},
    thread,
};

#[cfg(test)]
pub(crate) use shuttle::{
    sync::{Condvar, Mutex, MutexGuard, RwLock},
    thread,
};

use crate::error::Result;

/// How often a sleeper looks at deadlines and failures. Progress never depends on it.
const TICK: Duration = Duration::from_millis(20);

/// How often a waiter yields before it sleeps: some tens of microseconds, about the cost of being
/// woken. Under shuttle it would only lengthen the schedules.
const YIELDS: usize = if cfg!(test) { 0 } else { 64 };

/// No code that can panic runs under these locks, and their data is valid in any state.
pub(crate) fn held<T>(lock: LockResult<T>) -> T {
    lock.unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A value, and a way to sleep until it changes.
#[derive(Default)]
pub(crate) struct Monitor<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T> Monitor<T> {
    pub fn lock(&self) -> MutexGuard<'_, T> {
        held(self.value.lock())
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.lock());
        self.changed.notify_all();
        result
    }

    /// Sleeps until `attempt` gives a value or an error. It is called under the lock, after each
    /// update and each tick.
    pub fn until<R>(&self, mut attempt: impl FnMut(&mut T) -> Result<Option<R>>) -> Result<R> {
        for () in std::iter::repeat_n((), YIELDS) {
            if let Some(result) = attempt(&mut self.lock())? {
                return Ok(result);
            }
            thread::yield_now();
        }
        let mut value = self.lock();
        loop {
            if let Some(result) = attempt(&mut value)? {
                return Ok(result);
            }
            value = held(self.changed.wait_timeout(value, TICK)).0;
        }
    }
}
