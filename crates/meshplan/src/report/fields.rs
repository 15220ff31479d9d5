//! The JSON fields that several reports share. Doc comments on fields become schema descriptions.

use std::borrow::Cow;

use launch::Launcher;
use mesh::{Finding, Plan, Scope, Strategy};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The pattern of a fingerprint and of a group name.
pub(super) const HASH: &str = "^[0-9a-f]{16}$";

/// A finding.
#[derive(Serialize, JsonSchema)]
pub(super) struct FindingFields<'a> {
    /// A stable name to match on.
    #[schemars(pattern("^[a-z0-9]+(-[a-z0-9]+)*$"))]
    code: &'a str,
    /// How much it matters.
    #[schemars(extend("enum" = ["note", "warning", "error"]))]
    severity: String,
    /// What was found. The wording may change.
    message: &'a str,
    /// What to do about it.
    fix: &'a str,
    /// False if all is as intended, and `fix` is only a hint.
    needs_fix: bool,
    /// The ranks that it is about, ascending; empty if it is about none in particular.
    ranks: Vec<u32>,
    /// The hosts that it is about; empty if it is about none, or their names are unknown.
    hosts: &'a [String],
}

pub(super) fn serialize_findings<S: Serializer>(
    findings: &[Finding],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(findings.iter().map(|finding| FindingFields {
        code: finding.code(),
        severity: finding.severity().to_string(),
        message: finding.message(),
        fix: finding.fix(),
        needs_fix: finding.needs_fix(),
        ranks: finding.ranks().into_iter().map(|rank| rank.0).collect(),
        hosts: finding.hosts(),
    }))
}

/// A value that JSON holds as its name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Name<T>(pub T);

/// A set of names. Later releases may add to it, so its schema has `examples` and no `enum`.
pub(crate) trait NameSet: Copy + std::fmt::Display + 'static {
    const DESCRIPTION: &str;
    const KNOWN: &[Self];
}

impl<T: NameSet> Serialize for Name<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de, T: NameSet> Deserialize<'de> for Name<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        let known = T::KNOWN.iter().find(|known| known.to_string() == name);
        let unknown = || serde::de::Error::custom(format_args!("{name:?} is an unknown name"));
        known.copied().map(Self).ok_or_else(unknown)
    }
}

impl<T: NameSet> JsonSchema for Name<T> {
    fn schema_name() -> Cow<'static, str> {
        std::any::type_name::<T>().into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let examples: Vec<String> = T::KNOWN.iter().map(T::to_string).collect();
        json_schema!({"description": T::DESCRIPTION, "type": "string", "examples": examples})
    }
}

impl NameSet for Scope {
    const DESCRIPTION: &str = "How far the axis's groups reach; none at size 1.";
    const KNOWN: &[Self] = &[Self::None, Self::IntraNode, Self::IntraDomain, Self::InterNode];
}

impl NameSet for Strategy {
    const DESCRIPTION: &str = "How state is sharded.";
    const KNOWN: &[Self] =
        &[Self::Hybrid, Self::Full, Self::Zero2, Self::HybridZero2, Self::Zero1, Self::Replicate];
}

impl NameSet for Launcher {
    const DESCRIPTION: &str = "A launcher; single where there is none.";
    const KNOWN: &[Self] = &[
        Self::Torchrun,
        Self::DeepSpeed,
        Self::Jsrun,
        Self::OpenMpi,
        Self::Mvapich,
        Self::Pals,
        Self::Hydra,
        Self::Flux,
        Self::Slurm,
        Self::Kubeflow,
        Self::Env,
        Self::SageMaker,
        Self::Single,
    ];
}

/// A plan's strategy and degrees, under the keys of a job file's mesh table.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Degrees {
    /// How state is sharded; null for axes of your own.
    strategy: Option<Name<Strategy>>,
    /// Pipeline stages.
    pub pp: u32,
    /// The copies of the state.
    pub replicate: u32,
    /// The size of `dp_shard`.
    pub shard: u32,
    /// The context-parallel degree.
    pub cp: u32,
    /// The tensor-parallel degree.
    pub tp: u32,
    /// The expert-parallel degree.
    pub ep: u32,
}

impl Degrees {
    /// The degrees of `plan`. An axis that it lacks counts as 1.
    pub fn of(plan: &Plan) -> Self {
        let size = |name| plan.axis(name).map_or(1, |axis| axis.size());
        Self {
            strategy: plan.strategy().map(Name),
            pp: size("pp"),
            replicate: size("dp_replicate"),
            shard: size("dp_shard"),
            cp: size("cp"),
            tp: size("tp"),
            ep: size("ep"),
        }
    }
}
