//! Why a cluster, mesh or plan was refused.
//!
//! Messages put settings in backticks, spelt as in a job file, and users' names in quotes.

use crate::{
    MAX_AXES, MAX_NAME_BYTES, MAX_RANKS, Rank, Strategy,
    text::{counted, divisors, quoted},
};

/// Why a cluster, mesh or plan was refused. The message gives the numbers and a fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum MeshError {
    #[error("`{key}` comes to {value}; use a number from 1 to {MAX_RANKS}")]
    #[non_exhaustive]
    CountOutOfRange { key: &'static str, value: u64 },

    #[error("a name in `{key}` has {bytes} bytes; use 1 to {MAX_NAME_BYTES}")]
    #[non_exhaustive]
    NameLength { key: &'static str, bytes: usize },

    #[error("`{key}` has more than {limit} entries; shorten it")]
    #[non_exhaustive]
    TooManyEntries { key: &'static str, limit: usize },

    #[error("`{first}` and `{second}` cannot be used together; keep one")]
    #[non_exhaustive]
    Exclusive { first: &'static str, second: &'static str },

    #[error(
        "the number of ranks is unknown; set `world` or `hosts`, or `nodes` with `devices_per_node`"
    )]
    #[non_exhaustive]
    WorldUnknown,

    #[error(
        "nothing says how the {world} ranks are spread over nodes; \
         set `nodes`, `ranks_per_node`, `devices_per_node` or `hosts`"
    )]
    #[non_exhaustive]
    PlacementUnknown { world: u32 },

    #[error(
        "`{key}` is {stated}, but {source_of_truth} gives {actual}; correct one or leave `{key}` out"
    )]
    #[non_exhaustive]
    Contradiction {
        key: &'static str,
        stated: u32,
        actual: u32,
        #[doc(hidden)]
        source_of_truth: String,
    },

    #[error("{} cannot be spread evenly with `{key} = {value}`{}; {choices}", counted(*.world, "rank"), if *.assumed { " (assumed)" } else { "" })]
    #[non_exhaustive]
    UnevenBlocks {
        world: u32,
        key: &'static str,
        value: u32,
        assumed: bool,
        #[doc(hidden)]
        choices: String,
    },

    #[error(
        "{node} would run {ranks} ranks on {}, and each rank needs its own; \
         use at least {nodes_needed} nodes, or correct `devices_per_node`",
        counted(*.devices, "device")
    )]
    #[non_exhaustive]
    TooFewDevices {
        #[doc(hidden)]
        node: String,
        ranks: u32,
        devices: u32,
        nodes_needed: u32,
    },

    #[error("`domain_of_node` lists {listed} ids for {}; give one for each node", counted(*.nodes, "node"))]
    #[non_exhaustive]
    DomainCount { listed: usize, nodes: u32 },

    #[error(
        "nodes of {sizes} ranks do not form a grid; give every node the same number of ranks, or use the hybrid strategy, which allows uneven nodes"
    )]
    #[non_exhaustive]
    UnevenNodes {
        #[doc(hidden)]
        sizes: String,
    },

    #[error(
        "nodes of {sizes} ranks share no useful shard size (only {common}); \
         {drop}set `strategy = \"{strategy}\"`, or choose `shard` yourself"
    )]
    #[non_exhaustive]
    NoCommonShard {
        #[doc(hidden)]
        sizes: String,
        common: u32,
        #[doc(hidden)]
        drop: String,
        strategy: Strategy,
    },

    #[error("unknown strategy {}; {hint}", quoted(.name))]
    #[non_exhaustive]
    UnknownStrategy {
        name: String,
        #[doc(hidden)]
        hint: String,
    },

    #[error("{factors} does not divide the world of {world}; make the product a divisor of {world}, such as {}", divisors(*.world, (*.product).min(u64::from(*.world)) as u32))]
    #[non_exhaustive]
    NotADivisor {
        key: &'static str,
        #[doc(hidden)]
        factors: String,
        product: u64,
        world: u32,
    },

    #[error("`{key} = {value}` does not divide the {} (world {world} ÷ pp × cp × tp); set `{key}` to a divisor of {data}, such as {}", counted(*.data, "data-parallel rank"), divisors(*.data, *.value))]
    #[non_exhaustive]
    UnevenDegree { key: &'static str, value: u32, data: u32, world: u32 },

    #[error("{factors} is {}, not {whole} of {expected}; change a size so that the product is {expected}", if *.product == u64::MAX { "over 2^64".to_owned() } else { .product.to_string() })]
    #[non_exhaustive]
    WrongProduct {
        key: &'static str,
        #[doc(hidden)]
        factors: String,
        product: u64,
        #[doc(hidden)]
        whole: String,
        expected: u32,
    },

    #[error("the {strategy} strategy needs `{key} = {needed}` here, not {value}; leave `{key}` out, or set `strategy = \"{}\"`", .strategy.as_hybrid())]
    #[non_exhaustive]
    FixedByStrategy { strategy: Strategy, key: &'static str, value: u32, needed: u32 },

    #[error("`ep = {ep}` does not divide dp_shard × cp × tp = {pool}, the ranks that experts are spread over; set `ep` to a divisor of {pool} ({}){other_fix}", divisors(*.pool, *.ep))]
    #[non_exhaustive]
    UnevenExperts {
        ep: u32,
        pool: u32,
        #[doc(hidden)]
        other_fix: String,
    },

    #[error(
        "the order puts `ep = {ep}` where a strategy cannot: experts are not split by tp or cp here, so an expert group is the fastest {ep} ranks of dp_shard × cp × tp; leave ep out of the order to accept that, or make ep an axis with `axes`"
    )]
    #[non_exhaustive]
    ExpertOrder { ep: u32 },

    #[error("the order leaves out {}, which has size {size}; add it", quoted(.name))]
    #[non_exhaustive]
    OrderOmits { name: String, size: u32 },

    #[error("a mesh has at most {MAX_AXES} axes, and this has {count}; merge some")]
    #[non_exhaustive]
    TooManyAxes { count: usize },

    #[error("axis {} has size {size}; use a number from 1 to {MAX_RANKS}", quoted(.name))]
    #[non_exhaustive]
    AxisSize { name: String, size: u64 },

    #[error("{factors} is more than the limit of {MAX_RANKS} ranks; use smaller sizes")]
    #[non_exhaustive]
    TooManyRanks {
        #[doc(hidden)]
        factors: String,
    },

    #[error("axes {} and {} both lack a size, and only one can be inferred; give one of them a size", quoted(.first), quoted(.second))]
    #[non_exhaustive]
    TwoInferred { first: String, second: String },

    #[error("{} is named twice; use each name once", quoted(.name))]
    #[non_exhaustive]
    RepeatedName { key: &'static str, name: String },

    #[error("{} already names other groups of this mesh; choose a new name", quoted(.name))]
    #[non_exhaustive]
    NameTaken { key: &'static str, name: String },

    #[error("there is no axis {}; {hint}", quoted(.name))]
    #[non_exhaustive]
    UnknownAxis {
        key: &'static str,
        name: String,
        #[doc(hidden)]
        hint: String,
    },

    #[error("{} comes before {} in the mesh; list them in that order, or permute the mesh first", quoted(.outer), quoted(.inner))]
    #[non_exhaustive]
    OutOfMeshOrder { outer: String, inner: String },

    #[error("{} for {}; give one name for each", counted(*.names as u64, "name"), counted(*.dims as u64, "array dim"))]
    #[non_exhaustive]
    NameCount { names: usize, dims: usize },

    #[error("rank {rank} is at positions {first} and {second} of `ranks`; list each rank once")]
    #[non_exhaustive]
    RepeatedRank { rank: Rank, first: u32, second: u32 },

    #[error("rank {rank} is past the limit; use ranks below {MAX_RANKS}")]
    #[non_exhaustive]
    RankTooHigh { rank: u64 },

    #[error("there is no rank {rank} in a world of {world}; use ranks from 0 to {}", .world - 1)]
    #[non_exhaustive]
    RankNotInWorld { rank: Rank, world: u32 },

    #[error("rank {rank} is not among the {} of this mesh; use one that is", counted(*.size, "rank"))]
    #[non_exhaustive]
    RankNotInMesh { rank: Rank, size: u32 },

    #[error(
        "coord {coord:?} is outside a mesh of shape {shape:?}; give one index below the size for each axis"
    )]
    #[non_exhaustive]
    CoordOutside { coord: Vec<u32>, shape: Vec<u32> },

    #[error(
        "a mesh of your own axes has no strategy, so its gradient groups are unknown; request a strategy, or look the axes up by name"
    )]
    #[non_exhaustive]
    NoStrategy,
}

impl MeshError {
    /// The job-file keys that the error is about, likeliest first, so that a reader of files can
    /// point at a line.
    #[doc(hidden)]
    pub fn keys(&self) -> Vec<&'static str> {
        match self {
            Self::CountOutOfRange { key, .. }
            | Self::NameLength { key, .. }
            | Self::TooManyEntries { key, .. }
            | Self::Exclusive { second: key, .. }
            | Self::Contradiction { key, .. }
            | Self::NotADivisor { key, .. }
            | Self::UnevenDegree { key, .. }
            | Self::WrongProduct { key, .. }
            | Self::FixedByStrategy { key, .. }
            | Self::RepeatedName { key, .. }
            | Self::NameTaken { key, .. }
            | Self::UnknownAxis { key, .. } => vec![key, "megatron_order", "world", "nodes"],
            Self::UnevenBlocks { key, .. } => vec![key, "world"],
            Self::WorldUnknown | Self::PlacementUnknown { .. } => vec!["world"],
            Self::TooFewDevices { .. } => vec!["devices_per_node"],
            Self::UnevenNodes { .. } | Self::NoCommonShard { .. } => vec!["hosts", "node_of_rank"],
            Self::UnknownStrategy { .. } | Self::NoStrategy => vec!["strategy"],
            Self::DomainCount { .. } => vec!["domain_of_node"],
            Self::UnevenExperts { .. } => vec!["ep"],
            Self::ExpertOrder { .. } | Self::OrderOmits { .. } => vec!["order", "megatron_order"],
            Self::RepeatedRank { .. } | Self::RankTooHigh { .. } | Self::RankNotInWorld { .. } => {
                vec!["ranks"]
            }
            _ => vec!["axes"],
        }
    }
}
