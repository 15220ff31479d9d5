//! How the ranks of a job find each other, agree, and notice that one has died, all through a
//! key-value store. It knows no collective and no back end.
//!
//! It is no public interface: programs should use the `meshplan` crate, which re-exports the stores
//! and [`CommError`].
//!
//! | Part | Job |
//! |---|---|
//! | [`Store`], [`tcp`] | The stores, and [`JsonStore`] on top of any of them |
//! | [`Participant::exchange`] | The one protocol: every rank checks in, and rank 0 answers all |
//! | [`join()`] | Finds the store, and the node and NVLink domain of every rank |
//! | [`agree`] | Compares plans and options |
//! | [`Heartbeat`] | Tells which ranks are alive, and how far each has got |
#![forbid(unsafe_code)]
#![allow(missing_debug_implementations, reason = "users see only the stores and the error")]
#![allow(clippy::missing_errors_doc, reason = "nearly every call fails only if the store does")]

pub mod agree;
mod error;
mod exchange;
mod heartbeat;
mod join;
mod ready;
mod store;
mod thread;

pub use error::{BuildError, CommError, CommErrorKind, Phase, Result, name_ranks, on_hosts};
pub use exchange::{CheckIn, Exchange, Participant};
pub use heartbeat::{Heartbeat, RankState, RankStatus};
pub use join::{Machine, Membership, MpiBootstrap, StoreGuard, StoreLocation, join};
pub use ready::wait_until_all_ready;
pub use store::{FolderStore, JsonStore, MemoryStore, Store, tcp};
pub use thread::{no_thread, spawn};
