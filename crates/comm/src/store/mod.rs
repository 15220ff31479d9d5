//! Where ranks meet before they have a communicator.

mod folder;
mod memory;
pub(crate) mod tcp;

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

pub use folder::FolderStore;
pub use memory::MemoryStore;
use mesh::Rank;
use serde::{Serialize, de::DeserializeOwned};

use crate::{CommError, CommErrorKind, error::Result};

/// A key-value store that every rank of one job can reach. Ranks trust what they read in it.
///
/// Keys are short and hold only letters, digits, `-` and `/`. Leftovers of an earlier job do no
/// harm, but two jobs must not use one store at the same time. No method may block for long, since
/// the deadlines rest on that: fail with [`TimedOut`](io::ErrorKind::TimedOut) after about a
/// second, and the call is repeated while there is time.
pub trait Store: Send + Sync + 'static {
    /// Sets `key`. A reader sees the whole old value or the whole new one.
    ///
    /// # Errors
    /// The store cannot be written.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// Sets `key` unless it has a value, in one atomic step. Returns whether it now holds `value`.
    ///
    /// # Errors
    /// The store cannot be written.
    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<bool>;

    /// The value of `key`, waiting up to `wait` for it to appear.
    ///
    /// # Errors
    /// The store cannot be read.
    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>>;

    /// Removes `key`, if it is there.
    ///
    /// # Errors
    /// The store cannot be written.
    fn remove(&self, key: &str) -> io::Result<()>;
}

/// For a store that is chosen at run time, or shared.
macro_rules! forward_store {
    ($($pointer:ident)*) => {$(
        impl<S: Store + ?Sized> Store for $pointer<S> {
            fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
                S::set(self, key, value)
            }

            fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<bool> {
                S::set_if_absent(self, key, value)
            }

            fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
                S::get(self, key, wait)
            }

            fn remove(&self, key: &str) -> io::Result<()> {
                S::remove(self, key)
            }
        }
    )*};
}

forward_store!(Box Arc);

/// By how much larger worlds stretch their pauses, which bounds the load on the store.
pub(crate) fn tempo(world: u32) -> u32 {
    world.div_ceil(1024).clamp(1, 16)
}

/// A store that holds JSON, under a prefix.
#[derive(Clone)]
pub(crate) struct Board {
    store: Arc<dyn Store>,
    prefix: String,
    /// The rank that the store lives and dies with.
    host: Option<Rank>,
    /// From when, and for how long, calls that time out are repeated.
    patience: Option<(Instant, Duration)>,
}

impl Board {
    pub fn new(store: Arc<dyn Store>, host: Option<Rank>) -> Self {
        Self { store, prefix: "meshplan".to_owned(), host, patience: None }
    }

    pub fn within(&self, name: &str) -> Self {
        Self { prefix: self.key(name), ..self.clone() }
    }

    /// Rides out a stalled store for `patience` from now.
    pub fn patient(&self, patience: Duration) -> Self {
        Self { patience: Some((Instant::now(), patience)), ..self.clone() }
    }

    pub fn post(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.attempt(|| self.store.set(&self.key(name), &serde_json::to_vec(value)?))
    }

    /// Posts unless another has, and says whether `value` is the one that stands.
    pub fn claim(&self, name: &str, value: &impl Serialize) -> Result<bool> {
        self.attempt(|| self.store.set_if_absent(&self.key(name), &serde_json::to_vec(value)?))
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str, wait: Duration) -> Result<Option<T>> {
        self.attempt(|| {
            let json = self.store.get(&self.key(name), wait)?;
            json.map(|json| serde_json::from_slice(&json)).transpose().map_err(|error| {
                io::Error::other(format!(
                    "{} is not what this meshplan writes: {error}",
                    self.key(name)
                ))
            })
        })
    }

    /// A key left behind is only untidy, so a failure is not reported.
    pub fn discard(&self, name: &str) {
        let _ = self.store.remove(&self.key(name));
    }

    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix)
    }

    fn attempt<T>(&self, call: impl Fn() -> io::Result<T>) -> Result<T> {
        let has_time = || self.patience.is_some_and(|(since, patience)| since.elapsed() < patience);
        loop {
            match call() {
                Ok(value) => return Ok(value),
                Err(error) if error.kind() == io::ErrorKind::TimedOut && has_time() => {}
                Err(error) => {
                    let message = format!(
                        "the store failed: {error}; check that every rank reaches it and runs one meshplan version"
                    );
                    return Err(CommError::new(CommErrorKind::Store, message).blaming(self.host));
                }
            }
        }
    }
}
