//! Why rules, a spec or a sharding was refused.

use mesh::{
    MeshError,
    text::{counted, quoted},
};

use crate::{MAX_DIMS, Rule};

/// Why rules, a spec or a sharding was refused. Dims count from 0, and rules from 1.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum AxesError {
    #[error(
        "the mesh has axes that are not manual, but no rules were given; give rules or a mesh resource"
    )]
    #[non_exhaustive]
    NoRules,

    #[error("{rule} shards dims named {} over {}, which the mesh lacks; {hint}", quoted(.rule.logical()), quoted(.axis))]
    #[non_exhaustive]
    RuleAxisUnknown {
        rule: Rule,
        axis: String,
        #[doc(hidden)]
        hint: String,
    },

    #[error("{rule} shards dims named {} over {} twice; name each mesh axis once", quoted(.rule.logical()), quoted(.axis))]
    #[non_exhaustive]
    RuleAxisRepeated { rule: Rule, axis: String },

    #[error("dims {first} and {second} are both named {}, so {rule} cannot tell them apart; rename one, or leave it unnamed", quoted(.logical))]
    #[non_exhaustive]
    RepeatedLogical {
        logical: String,
        first: usize,
        second: usize,
        #[doc(hidden)]
        rule: String,
    },

    #[error("dim {dim} is named {}, which no rule has, and strict mode is on; add a rule for it, or change the name: {hint}", quoted(.logical))]
    #[non_exhaustive]
    UnknownLogical {
        logical: String,
        dim: usize,
        #[doc(hidden)]
        hint: String,
    },

    #[error("dim {dim} lost its claim, and strict mode is on: {rule} needs {}, which dim {taken_by} has; add a later rule for it, even one that replicates", quoted(.axis))]
    #[non_exhaustive]
    LostClaim { dim: usize, rule: Rule, axis: String, taken_by: usize },

    #[error("the {resource} resource is {}, which the mesh lacks; {hint}", quoted(.axis))]
    #[non_exhaustive]
    ResourceAxisUnknown {
        resource: &'static str,
        axis: String,
        #[doc(hidden)]
        hint: String,
    },

    #[error(
        "the tensor resource ({tensor} ranks) and the sequence resource ({sequence} ranks) both split the heads; keep one"
    )]
    #[non_exhaustive]
    TensorAndSequence { tensor: u32, sequence: u32 },

    #[error("{user} names the axis {}, which the mesh lacks; {hint}", quoted(.axis))]
    #[non_exhaustive]
    SpecAxisUnknown {
        #[doc(hidden)]
        user: String,
        axis: String,
        #[doc(hidden)]
        hint: String,
    },

    #[error("the mesh axis {} is used by {first} and again by {second}; use each axis once", quoted(.axis))]
    #[non_exhaustive]
    SpecAxisRepeated {
        axis: String,
        #[doc(hidden)]
        first: String,
        #[doc(hidden)]
        second: String,
    },

    #[error("{} for a mesh with {axes}; give one for each axis", counted(*.placements as u64, "placement"))]
    #[non_exhaustive]
    PlacementCount {
        placements: usize,
        #[doc(hidden)]
        axes: String,
    },

    #[error("dim {dim} is split by {} before {}, against mesh order, which placements cannot say; keep the spec, or permute the mesh", quoted(.first), quoted(.second))]
    #[non_exhaustive]
    NotInMeshOrder { dim: usize, first: String, second: String },

    #[error("the spec {spec} reaches dim {dim}, but the shape {shape:?} has {}; give one name for each dim at most", counted(.shape.len() as u64, "dim"))]
    #[non_exhaustive]
    SpecTooLong {
        #[doc(hidden)]
        spec: String,
        dim: usize,
        shape: Vec<usize>,
    },

    #[error("a tensor has at most {MAX_DIMS} dims here; merge some")]
    #[non_exhaustive]
    TooManyDims,

    #[error("the shape {shape:?} has 2^63 elements or more; use a smaller one")]
    #[non_exhaustive]
    TooManyElements { shape: Vec<usize> },

    #[error("dim {dim} has size {size}, which does not divide into {shards} shards over {axes}; pad it to {}, or allow uneven shards", .size.next_multiple_of(*.shards))]
    #[non_exhaustive]
    Uneven {
        dim: usize,
        size: usize,
        shards: usize,
        #[doc(hidden)]
        axes: String,
    },

    #[error("{what} has shape {actual:?}, but the sharding needs {expected:?}")]
    #[non_exhaustive]
    WrongShape {
        #[doc(hidden)]
        what: String,
        actual: Vec<usize>,
        expected: Vec<usize>,
    },

    #[error(
        "{given} shards were given for a mesh of {ranks} ranks; give one for each rank, or for each of the {owners} owners, in mesh order"
    )]
    #[non_exhaustive]
    ShardCount { given: usize, ranks: u32, owners: usize },

    #[error("the shards are partial sums over {}, not parts of the tensor; reshard them first", quoted(.axis))]
    #[non_exhaustive]
    StillPartial { axis: String },

    #[error("the source is on {from} and the target on {to}; a reshard stays on one mesh")]
    #[non_exhaustive]
    OtherMesh {
        #[doc(hidden)]
        from: String,
        #[doc(hidden)]
        to: String,
    },

    #[error(transparent)]
    Mesh(#[from] MeshError),
}
