//! Where ranks meet before they have a communicator.

mod folder;
mod json;
mod memory;
pub mod tcp;

use std::{io, sync::Arc, time::Duration};

pub use folder::FolderStore;
pub use json::JsonStore;
pub use memory::MemoryStore;
use mesh::Rank;

/// A key-value store that every rank of one job can reach. Ranks trust what they read in it.
///
/// Keys are short and hold only letters, digits, `-` and `/`. Leftovers of an earlier job do no
/// harm, but two jobs must not use one store at the same time. No method may block for long, since
/// the deadlines rest on that: fail with [`TimedOut`](io::ErrorKind::TimedOut) after about a
/// second, and the call is repeated while there is time.
pub trait Store: Send + Sync + 'static {
    /// Sets `key`, and returns once others can read it. A reader sees the whole old value or the
    /// whole new one.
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

/// Under this key our own store lists the ranks whose connection has stayed closed, ascending.
pub(crate) const CLOSED_KEY: &str = "closed";

/// What a store lives and dies with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StoreHost {
    /// No node of the job: a folder, or the user's own store.
    Outside,
    /// torchrun's agent on one of the job's nodes.
    Torchrun,
    /// The process group of PyTorch in the job's own processes.
    PyTorch,
    /// This rank, which runs our own store.
    Rank(Rank),
}

impl StoreHost {
    /// The rank that is dead if the store is.
    pub fn rank(self) -> Option<Rank> {
        match self {
            Self::Rank(rank) => Some(rank),
            _ => None,
        }
    }

    /// The rank whose exit ends the store, and that must therefore wait for the others to read.
    pub fn last_to_leave(self) -> Option<Rank> {
        match self {
            Self::PyTorch => Some(Rank(0)),
            other => other.rank(),
        }
    }
}
