//! The JSON fields of `meshplan axes`.

use std::collections::BTreeMap;

use axes::{AxesError, AxisMap, Decision, Placement, ReshardStep, Sharding, Spec, StepKind};
use mesh::Rank;
use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::{
    axes::Mapping,
    fields::{Name, NameSet},
};

/// Above this many ranks, only a chosen rank's shard is listed.
const MAX_SHARDS_LISTED: u32 = 4096;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub(super) struct AxesFields {
    /// The mesh axes of each logical axis's first rule.
    #[serde(serialize_with = "serialize_in_rule_order")]
    #[schemars(with = "BTreeMap<String, Vec<String>>")]
    map: AxisMap,
    /// The mesh axes of each dim, manual axes included.
    spec: Vec<Vec<String>>,
    /// The spec without the manual axes; null if no axis is left.
    constraint: Option<Vec<Vec<String>>>,
    /// For each mesh axis: S and the dim that it shards, R for replicated or P for partial. Null if
    /// a dim's axes are out of mesh order.
    #[schemars(inner(pattern("^(S[0-9]+|R|P)$")))]
    placements: Option<Vec<String>>,
    /// How each dim got its axes.
    decisions: Vec<DecisionFields>,
    /// Each rank's part. Null without --shape, and above 4,096 ranks without --rank.
    shards: Option<Vec<ShardFields>>,
    /// The steps to the spec of --to; null without that flag.
    steps: Option<Vec<StepFields>>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
struct DecisionFields {
    /// The dim's logical name, or null.
    name: Option<String>,
    /// The number of the rule that won, from 1, or null.
    rule: Option<usize>,
    /// The reason, in words.
    why: String,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
struct ShardFields {
    /// The rank that holds it.
    rank: u32,
    /// Its size in each dim.
    shape: Vec<usize>,
    /// Where it starts in each dim.
    offset: Vec<usize>,
    /// The first in mesh order of the ranks that hold this part.
    owner: u32,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
struct StepFields {
    kind: Name<StepKind>,
    /// The mesh axis that it works on.
    axis: String,
    /// The most that a rank sends.
    bytes: u64,
    /// The spec afterwards.
    spec: Vec<Vec<String>>,
}

impl NameSet for StepKind {
    const DESCRIPTION: &str = "What the step does.";
    const KNOWN: &[Self] = &[
        Self::AllGather,
        Self::AllToAll,
        Self::AllReduce,
        Self::ReduceScatter,
        Self::Slice,
        Self::Pad,
        Self::KeepFirst,
    ];
}

impl AxesFields {
    pub fn new(
        mapping: &Mapping,
        rank: Option<Rank>,
        element_bytes: usize,
    ) -> Result<Self, AxesError> {
        let step = |step: &ReshardStep| StepFields {
            kind: Name(step.kind()),
            axis: step.axis().name().to_owned(),
            bytes: step.bytes_sent(element_bytes),
            spec: axes_by_dim(step.after().spec()),
        };
        let decision = |decision: &Decision| DecisionFields {
            name: decision.logical().map(str::to_owned),
            rule: decision.winner().map(|rule| rule.number()),
            why: decision.to_string(),
        };
        let placements = mapping.spec.placements().ok();
        Ok(Self {
            map: mapping.map.clone(),
            spec: axes_by_dim(&mapping.spec),
            constraint: mapping.constraint.as_ref().map(axes_by_dim),
            placements: placements.map(|all| all.iter().map(placement_code).collect()),
            decisions: mapping.decisions.iter().map(decision).collect(),
            shards: match &mapping.sharding {
                Some(sharding) => shards(sharding, rank)?,
                None => None,
            },
            steps: mapping.reshard.as_ref().map(|it| it.steps().iter().map(step).collect()),
        })
    }
}

fn shards(sharding: &Sharding, rank: Option<Rank>) -> Result<Option<Vec<ShardFields>>, AxesError> {
    let mesh = sharding.spec().mesh();
    let ranks = match rank {
        Some(rank) => vec![rank],
        None if mesh.size() <= MAX_SHARDS_LISTED => mesh.ranks().collect(),
        None => return Ok(None),
    };
    let mut shards = Vec::with_capacity(ranks.len());
    for rank in ranks {
        let shard = sharding.shard(rank)?;
        shards.push(ShardFields {
            rank: rank.0,
            shape: shard.shape().to_vec(),
            offset: shard.offset().to_vec(),
            owner: sharding.owner(rank)?.0,
        });
    }
    Ok(Some(shards))
}

fn axes_by_dim(spec: &Spec) -> Vec<Vec<String>> {
    let names = |dim| spec.axes_of(dim).map(|axis| axis.name().to_owned()).collect();
    (0..spec.dims()).map(names).collect()
}

fn placement_code(placement: &Placement) -> String {
    match placement {
        Placement::Shard(dim) => format!("S{dim}"),
        Placement::Partial => "P".to_owned(),
        _ => "R".to_owned(),
    }
}

fn serialize_in_rule_order<S: Serializer>(map: &AxisMap, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(map.entries())
}
