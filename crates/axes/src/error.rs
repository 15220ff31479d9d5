//! Why rules, a spec or a sharding was refused.

use mesh::{Diagnostic, Mesh, MeshError};
use util::text::{counted, quoted, shown, suggest};

use crate::{MAX_DIMS, Placement, Rule, Spec};

/// Why rules, a spec or a sharding was refused. It prints its cause and a fix, which
/// [`diagnostic`](Self::diagnostic) gives apart.
///
/// Dims count from 0, and rules from 1. `known` lists the names that would have been accepted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.diagnostic())]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant documents its fields")]
pub enum AxesError {
    /// The mesh has axes that are not manual, but there are no rules.
    #[non_exhaustive]
    NoRules,

    /// A rule names an axis that the mesh lacks.
    #[non_exhaustive]
    RuleAxisUnknown { rule: Rule, axis: String, known: Vec<String> },

    /// A rule names an axis twice.
    #[non_exhaustive]
    RuleAxisRepeated { rule: Rule, axis: String },

    /// Two dims have the same logical name. `rule` is the first one for that name.
    #[non_exhaustive]
    RepeatedLogical { logical: String, first: usize, second: usize, rule: Option<Rule> },

    /// In strict mode, no rule has a dim's name.
    #[non_exhaustive]
    UnknownLogical { logical: String, dim: usize, known: Vec<String> },

    /// In strict mode, a dim's rule needs an axis that the dim `taken_by` has.
    #[non_exhaustive]
    LostClaim { dim: usize, rule: Rule, axis: String, taken_by: usize },

    /// A mesh resource names an axis that the mesh lacks.
    #[non_exhaustive]
    ResourceAxisUnknown { resource: &'static str, axis: String, known: Vec<String> },

    /// The tensor and sequence resources are both larger than 1.
    #[non_exhaustive]
    TensorAndSequence { tensor: u32, sequence: u32 },

    /// A spec gives a `placement` to an axis that the mesh lacks.
    #[non_exhaustive]
    SpecAxisUnknown { placement: Placement, axis: String, known: Vec<String> },

    /// A spec gives an axis two placements.
    #[non_exhaustive]
    SpecAxisRepeated { axis: String, first: Placement, second: Placement },

    /// There is not one placement for each axis of the mesh.
    #[non_exhaustive]
    PlacementCount { placements: usize, mesh: Mesh },

    /// Two axes split a dim against mesh order, which placements cannot express.
    #[non_exhaustive]
    NotInMeshOrder { dim: usize, first: String, second: String },

    /// The spec has a dim that the shape lacks.
    #[non_exhaustive]
    SpecTooLong { spec: Spec, dim: usize, shape: Vec<usize> },

    /// There are more than [`MAX_DIMS`] dims.
    #[non_exhaustive]
    TooManyDims,

    /// The shape has 2^63 elements or more.
    #[non_exhaustive]
    TooManyElements { shape: Vec<usize> },

    /// A dim does not divide into equal shards over its `axes`.
    #[non_exhaustive]
    Uneven { dim: usize, size: usize, shards: usize, axes: Vec<String> },

    /// An array, which `what` describes, has another shape than the sharding needs.
    #[non_exhaustive]
    WrongShape { what: String, actual: Vec<usize>, expected: Vec<usize> },

    /// The number of shards is neither that of the ranks nor that of the owners.
    #[non_exhaustive]
    ShardCount { given: usize, ranks: u32, owners: usize },

    /// The shards are partial sums over an axis.
    #[non_exhaustive]
    StillPartial { axis: String },

    /// The source and the target of a reshard are on different meshes.
    #[non_exhaustive]
    OtherMesh { from: Mesh, to: Mesh },

    /// The mesh refused, as for a rank that it lacks.
    #[error(transparent)]
    Mesh(#[from] MeshError),
}

impl AxesError {
    /// The cause, the fix, the settings and the numbers, each apart.
    pub fn diagnostic(&self) -> Diagnostic {
        match self {
            Self::NoRules => {
                Diagnostic::new("the mesh has axes that are not manual, but no rules were given")
                    .with_fix("give rules or a mesh resource")
                    .about("rules")
            }
            Self::RuleAxisUnknown { rule, axis, known } => {
                let fix = if axis.contains(',') || axis == "_" {
                    "join axes with +, and name none to replicate".to_owned()
                } else {
                    suggestion(axis, known) + "; a view such as dp or ep is no mesh axis"
                };
                Diagnostic::new(format!("{}, which the mesh lacks", rule_shards_over(rule, axis)))
                    .with_fix(fix)
                    .about("rules")
            }
            Self::RuleAxisRepeated { rule, axis } => {
                Diagnostic::new(format!("{} twice", rule_shards_over(rule, axis)))
                    .with_fix("name each mesh axis once")
                    .about("rules")
            }
            Self::RepeatedLogical { logical, first, second, rule } => Diagnostic::new(format!(
                "dims {first} and {second} are both named {}, so {} cannot tell them apart",
                quoted(logical),
                rule.as_ref().map_or("a rule".to_owned(), Rule::to_string)
            ))
            .with_fix("rename one, or leave it unnamed"),
            Self::UnknownLogical { logical, dim, known } => Diagnostic::new(format!(
                "dim {dim} is named {}, which no rule has, and strict mode is on",
                quoted(logical)
            ))
            .with_fix(format!("add a rule for it, or change the name: {}", suggestion(logical, known)))
            .about("rules")
            .with_size("dim", *dim as u64),
            Self::LostClaim { dim, rule, axis, taken_by } => Diagnostic::new(format!(
                "dim {dim} lost its claim, and strict mode is on: {rule} needs {}, which dim \
                 {taken_by} has",
                quoted(axis)
            ))
            .with_fix("add a later rule for it, even one that replicates")
            .about("rules")
            .with_size("dim", *dim as u64),
            Self::ResourceAxisUnknown { resource, axis, known } => {
                let cause = format!("the {resource} resource is {}, which the mesh lacks", quoted(axis));
                Diagnostic::new(cause).with_fix(suggestion(axis, known))
            }
            Self::TensorAndSequence { tensor, sequence } => Diagnostic::new(format!(
                "the tensor resource ({tensor} ranks) and the sequence resource ({sequence} ranks) \
                 both split the heads"
            ))
            .with_fix("keep one")
            .with_size("tensor", *tensor)
            .with_size("sequence", *sequence),
            Self::SpecAxisUnknown { placement, axis, known } => Diagnostic::new(format!(
                "{} names the axis {}, which the mesh lacks",
                user_of(*placement),
                quoted(axis)
            ))
            .with_fix(suggestion(axis, known)),
            Self::SpecAxisRepeated { axis, first, second } => Diagnostic::new(format!(
                "the mesh axis {} is used by {} and again by {}",
                quoted(axis),
                user_of(*first),
                user_of(*second)
            ))
            .with_fix("use each axis once"),
            Self::PlacementCount { placements, mesh } => {
                let given = counted(*placements as u64, "placement");
                Diagnostic::new(format!("{given} for a mesh with {mesh}"))
                    .with_fix("give one for each axis")
                    .with_size("placements", *placements as u64)
                    .with_size("axes", mesh.axes().len() as u64)
            }
            Self::NotInMeshOrder { dim, first, second } => Diagnostic::new(format!(
                "dim {dim} is split by {} before {}, against mesh order, which placements cannot say",
                quoted(first),
                quoted(second)
            ))
            .with_fix("keep the spec, or permute the mesh")
            .with_size("dim", *dim as u64),
            Self::SpecTooLong { spec, dim, shape } => Diagnostic::new(format!(
                "the spec {spec} reaches dim {dim}, but the shape {shape:?} has {}",
                counted(shape.len() as u64, "dim")
            ))
            .with_fix("give one name for each dim at most")
            .with_size("dim", *dim as u64),
            Self::TooManyDims => Diagnostic::new(format!("a tensor has at most {MAX_DIMS} dims here"))
                .with_fix("merge some"),
            Self::TooManyElements { shape } => {
                Diagnostic::new(format!("the shape {shape:?} has 2^63 elements or more"))
                    .with_fix("use a smaller one")
            }
            Self::Uneven { dim, size, shards, axes } => {
                let axes = axes.iter().map(|axis| shown(axis)).collect::<Vec<_>>().join("+");
                let padded = size.next_multiple_of(*shards);
                Diagnostic::new(format!(
                    "dim {dim} has size {size}, which does not divide into {shards} shards over {axes}"
                ))
                .with_fix(format!("pad it to {padded}, or allow uneven shards"))
                .with_size("dim", *dim as u64)
                .with_size("size", *size as u64)
                .with_size("shards", *shards as u64)
            }
            Self::WrongShape { what, actual, expected } => Diagnostic::new(format!(
                "{what} has shape {actual:?}, but the sharding needs {expected:?}"
            )),
            Self::ShardCount { given, ranks, owners } => {
                Diagnostic::new(format!("{given} shards were given for a mesh of {ranks} ranks"))
                    .with_fix(format!(
                        "give one for each rank, or for each of the {owners} owners, in mesh order"
                    ))
                    .with_size("shards", *given as u64)
                    .with_size("ranks", *ranks)
            }
            Self::StillPartial { axis } => Diagnostic::new(format!(
                "the shards are partial sums over {}, not parts of the tensor",
                quoted(axis)
            ))
            .with_fix("reshard them first"),
            Self::OtherMesh { from, to } => {
                Diagnostic::new(format!("the source is on {from:?} and the target on {to:?}"))
                    .with_fix("a reshard stays on one mesh")
            }
            Self::Mesh(error) => error.diagnostic(),
        }
    }
}

impl From<AxesError> for Diagnostic {
    fn from(error: AxesError) -> Self {
        error.diagnostic()
    }
}

/// The `known` names of an error about a mesh axis.
pub(crate) fn axis_names(mesh: &Mesh) -> Vec<String> {
    mesh.axes().iter().map(|axis| axis.name().to_owned()).collect()
}

fn suggestion(typed: &str, known: &[String]) -> String {
    suggest(typed, known.iter().map(String::as_str))
}

fn rule_shards_over(rule: &Rule, axis: &str) -> String {
    format!("{rule} shards dims named {} over {}", quoted(rule.logical()), quoted(axis))
}

/// The part of a spec that uses an axis in this way.
fn user_of(placement: Placement) -> String {
    match placement {
        Placement::Shard(dim) => format!("dim {dim}"),
        _ => "the partial sum".to_owned(),
    }
}
