//! One proven communicator for each axis of a plan, and collectives over them.
//!
//! A trainer is written once against [`Backend`]. [`Threads`] needs nothing installed; `Nccl`
//! (feature `nccl`) runs on GPUs, and `Mpi` (feature `mpi`) between processes without them.
//! [`OpenMesh::join`] takes a process that a launcher started to an open mesh.
//!
//! ```
//! # use {mesh::*, meshplan_comm::*};
//! fn sum_of_shard_group<B: Backend>(mesh: &OpenMesh<B>) -> Result<u32, CommError> {
//!     let (stream, value) = (mesh.stream()?, mesh.allocate::<u32>(1)?);
//!     mesh.upload(&[mesh.rank().0], &value, &stream)?;
//!     mesh.communicator("dp_shard")?.all_reduce(&value, &value, ReduceOp::Sum, &stream)?;
//!     Ok(mesh.download(&value, &stream)?[0])
//! }
//!
//! let plan = Request::default().resolve(&Cluster::from_hosts(["a", "b", "a", "b"])?)?;
//! assert_eq!(Threads::run(&plan, &OpenOptions::new(), sum_of_shard_group)?, [2, 4, 2, 4]);
//! # Ok::<(), CommError>(())
//! ```
// Types that only the sealed traits mention count as public, though nobody can name them.
#![allow(missing_debug_implementations)]
#![cfg_attr(not(feature = "nccl"), allow(dead_code))]

mod allocate;
mod backend;
mod batch;
mod buffer;
mod call;
mod communicator;
mod context;
mod element;
mod error;
mod gradients;
mod health;
mod join;
mod nvls;
mod open;
mod open_mesh;
mod options;
mod proof;
mod regroup;
mod route;
mod stream;
mod warm_up;

pub use backend::Backend;
pub use backend::host::access::HostBackend;
#[cfg(feature = "mpi")]
pub use backend::mpi::Mpi;
#[cfg(all(feature = "nccl", unix))]
pub use backend::nccl::Nccl;
pub use backend::threads::Threads;
pub use batch::{Batch, Destination};
pub use buffer::{Buffer, Slice};
pub use communicator::{Communicator, OwnedCommunicator};
pub use element::{Element, ReduceOp};
pub use error::{CommError, CommErrorKind};
pub use float8::{F8E4M3, F8E5M2};
pub use gradients::GradientReducer;
pub use half::{bf16, f16};
pub use join::{Joined, Rendezvous};
pub use open_mesh::OpenMesh;
pub use options::{CommunicatorOptions, OpenOptions};
pub use proof::Proof;
pub use regroup::{RegroupOptions, Regrouped};
#[doc(hidden)]
pub use rendezvous::Interrupt;
pub use rendezvous::{FolderStore, MemoryStore, Store};
pub use stream::{Stream, Work};
