//! From a model's logical axes to each rank's slice of a tensor. This crate does no I/O and keeps
//! no global state.
//!
//! [`Rules`] and a mesh give an [`AxisMap`], which resolves a tensor's names to a [`Spec`]. A spec
//! and a shape give a [`Sharding`], and two shardings a [`Reshard`].
//!
//! ```
//! # use {mesh::*, meshplan_axes::*};
//! let mesh = Mesh::new([("data", 2), ("model", 4)])?;
//! let rules = Rules::new().rule("batch", ["data"]).rule("embed", ["model"]);
//! let spec = AxisMap::new(&mesh, &rules)?.spec(["batch", "embed"])?;
//! let shard = Sharding::new(&spec, &[8, 10])?.shard(Rank(7))?;
//! assert_eq!((shard.shape(), shard.offset()), (&[4, 1][..], &[4, 9][..]));
//! # Ok::<(), meshplan_axes::AxesError>(())
//! ```
#![forbid(unsafe_code)]

mod arrays;
mod decision;
mod error;
mod map;
mod presets;
mod reshard;
mod rules;
mod sharding;
mod spec;

pub use decision::{Decision, Verdict};
pub use error::AxesError;
pub use map::{AxisMap, AxisMapBuilder};
pub use presets::{MeshResource, TrainingState};
pub use reshard::{Reshard, ReshardStep, StepKind};
pub use rules::{Rule, Rules};
pub use sharding::{Shard, Sharding};
pub use spec::{MAX_DIMS, Placement, Spec};
