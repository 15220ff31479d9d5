//! The protocol's only way to the outside: a clock, random numbers and one store.
//!
//! The protocol is `async` code, so each of its steps is a state machine that stops at every
//! request. In a job, [`System`] answers each request on the spot. The simulation answers them in
//! any order, and at any time.

use std::{
    future::ready,
    io,
    pin::Pin,
    sync::{Arc, LazyLock},
    thread,
    time::{Duration, Instant},
};

use crate::Store;

/// The answer to a request, once it has come.
pub(crate) type Pending<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// The requests are those of [`Store`]. One that fails may still take effect.
pub(crate) trait Runtime: Send + Sync {
    /// The time since some start of this rank's own. Ranks never compare their clocks.
    fn now(&self) -> Duration;
    fn random(&self) -> io::Result<u64>;
    fn sleep(&self, duration: Duration) -> Pending<'_, ()>;
    fn set(&self, key: &str, value: &[u8]) -> Pending<'_, io::Result<()>>;
    fn set_if_absent(&self, key: &str, value: &[u8]) -> Pending<'_, io::Result<bool>>;
    fn get(&self, key: &str, wait: Duration) -> Pending<'_, io::Result<Option<Vec<u8>>>>;
    fn remove(&self, key: &str) -> Pending<'_, io::Result<()>>;
}

/// A real store, with the system's clock.
pub(crate) struct System(pub Arc<dyn Store>);

impl Runtime for System {
    fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }

    fn random(&self) -> io::Result<u64> {
        getrandom::u64().map_err(io::Error::other)
    }

    fn sleep(&self, duration: Duration) -> Pending<'_, ()> {
        Box::pin(async move { thread::sleep(duration) })
    }

    fn set(&self, key: &str, value: &[u8]) -> Pending<'_, io::Result<()>> {
        Box::pin(ready(self.0.set(key, value)))
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> Pending<'_, io::Result<bool>> {
        Box::pin(ready(self.0.set_if_absent(key, value)))
    }

    fn get(&self, key: &str, wait: Duration) -> Pending<'_, io::Result<Option<Vec<u8>>>> {
        Box::pin(ready(self.0.get(key, wait)))
    }

    fn remove(&self, key: &str) -> Pending<'_, io::Result<()>> {
        Box::pin(ready(self.0.remove(key)))
    }
}
