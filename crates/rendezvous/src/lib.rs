//! How the ranks of a job find each other, agree, notice that one has died, and go on without it,
//! all through key-value stores. It knows no collective and no back end.
//!
//! It is no public interface: programs should use the `meshplan` crate, which re-exports the stores
//! and [`CommError`].
//!
//! | Part | Job |
//! |---|---|
//! | [`Store`], [`tcp`] | The stores, and [`JsonStore`] on top of any of them |
//! | [`Participant::exchange`] | Every rank checks in, and all get one outcome |
//! | [`join()`] | Finds the store, and the node and NVLink domain of every rank |
//! | [`agree`] | Compares plans and options |
//! | [`Monitor`] | Tells which ranks are alive, and gives all ranks the mesh's first failure |
//! | [`Voter`] | After a failure, agrees on the next [`Generation`] of the mesh |
//!
//! The protocol is `async` code that knows neither sockets nor the system's clock. [`block_on`]
//! runs it in a job, and the tests run it in a simulation.
#![forbid(unsafe_code)]
#![allow(missing_debug_implementations, reason = "users see only the stores and the error")]
#![allow(clippy::missing_errors_doc, reason = "nearly every call fails only if the store does")]

pub mod agree;
mod error;
mod exchange;
mod interrupt;
mod join;
mod monitor;
mod participant;
mod rank_set;
mod receipts;
mod regroup;
mod runtime;
#[cfg(test)]
mod simulation;
mod store;
mod thread;
mod timing;

pub use error::{BuildError, CommError, CommErrorKind, Phase, Result, name_ranks, on_hosts};
pub use exchange::{CheckIn, Exchange};
pub use interrupt::Interrupt;
pub use join::{Machine, Membership, MpiBootstrap, StoreGuard, StoreLocation, join};
pub use monitor::{Death, Monitor, Progress, RankState, RankStatus};
pub use participant::Participant;
pub use pollster::block_on;
pub use regroup::{Generation, Voter, candidates};
pub use store::{FolderStore, JsonStore, MemoryStore, Store, tcp};
pub use thread::{no_thread, spawn};
pub use timing::{DEFAULT_HEARTBEAT_LIMIT, check_heartbeat_limit};

/// Ranks work together only if this is the same. Raise the protocol's number whenever a key or a
/// value in the store changes.
const RELEASE: &str = concat!(env!("CARGO_PKG_VERSION"), " with protocol 2");
