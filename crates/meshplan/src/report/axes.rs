//! The report of `meshplan axes`.

use axes::{AxesError, AxisMap, Decision, Reshard, Rules, Sharding, Spec};
use mesh::{Finding, Mesh, Rank, Severity};
use schemars::JsonSchema;
use serde::Serialize;
use util::{key, message, text::quoted};

use super::{Report, ReportError, axes_fields::AxesFields, resolve, with_usual_devices};
use crate::Job;

/// The options of [`axes()`]. By default there is no mesh, no rule and no tensor.
#[derive(Clone, Debug)]
#[must_use]
pub struct AxesOptions {
    source: MeshSource,
    rules: Rules,
    default_rules: bool,
    manual: Vec<String>,
    strict: bool,
    names: Vec<Option<String>>,
    partial: Vec<String>,
    shape: Option<Vec<usize>>,
    exact: bool,
    rank: Option<Rank>,
    target: Option<Vec<Vec<String>>>,
    element_bytes: usize,
}

#[derive(Clone, Debug)]
enum MeshSource {
    None,
    Mesh(Mesh),
    Job(Box<Job>),
}

impl AxesOptions {
    /// With `rules`, in order of priority.
    pub fn new(rules: Rules) -> Self {
        Self {
            source: MeshSource::None,
            rules,
            default_rules: true,
            manual: Vec::new(),
            strict: false,
            names: Vec::new(),
            partial: Vec::new(),
            shape: None,
            exact: false,
            rank: None,
            target: None,
            element_bytes: 4,
        }
    }

    /// Maps onto a mesh that has no cluster, in place of a job's.
    pub fn mesh(self, mesh: Mesh) -> Self {
        Self { source: MeshSource::Mesh(mesh), ..self }
    }

    /// Maps onto the mesh that [`plan`](super::plan()) gives for `job`.
    pub fn job(self, job: Job) -> Self {
        Self { source: MeshSource::Job(Box::new(job)), ..self }
    }

    /// Whether the rules of the job or its strategy follow the given ones. By default they do.
    pub fn default_rules(self, default_rules: bool) -> Self {
        Self { default_rules, ..self }
    }

    /// The mesh axes that the code already handles by hand.
    pub fn manual(self, manual: Vec<String>) -> Self {
        Self { manual, ..self }
    }

    /// Whether to refuse a name that no rule settles.
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// The logical name of each dim of a tensor. Dims of the shape past these have no name.
    pub fn names(self, names: Vec<Option<String>>) -> Self {
        Self { names, ..self }
    }

    /// The mesh axes over which the tensor is a partial sum.
    pub fn partial(self, partial: Vec<String>) -> Self {
        Self { partial, ..self }
    }

    /// The tensor's shape, which gives each rank's shard.
    pub fn shape(self, shape: impl Into<Option<Vec<usize>>>) -> Self {
        Self { shape: shape.into(), ..self }
    }

    /// Whether to refuse sizes that do not divide evenly.
    pub fn exact(self, exact: bool) -> Self {
        Self { exact, ..self }
    }

    /// Lists only this rank's shard.
    pub fn rank(self, rank: impl Into<Option<Rank>>) -> Self {
        Self { rank: rank.into(), ..self }
    }

    /// Finds the steps to another spec, given as each dim's mesh axes. It needs a shape.
    pub fn reshard_to(self, target: impl Into<Option<Vec<Vec<String>>>>) -> Self {
        Self { target: target.into(), ..self }
    }

    /// The size of an element, for the bytes of those steps. The default is 4.
    pub fn element_bytes(self, element_bytes: usize) -> Self {
        Self { element_bytes, ..self }
    }

    fn sharding(&self, spec: &Spec, shape: &[usize]) -> Result<Sharding, AxesError> {
        if self.exact { Sharding::exact(spec, shape) } else { Sharding::new(spec, shape) }
    }

    fn reshard(&self, source: Option<&Sharding>) -> Result<Option<Reshard>, ReportError> {
        let Some(target) = &self.target else { return Ok(None) };
        let Some(source) = source else {
            let fix = message!("give {}", key("shape"));
            return Err(ReportError::invalid("the steps of a reshard depend on the shape", fix));
        };
        let steps = Spec::new(source.spec().mesh(), target)
            .and_then(|spec| self.sharding(&spec, source.shape()))
            .and_then(|target| Reshard::new(source, &target));
        // The same errors can be about the source, so say which spec is meant.
        let of_target = |error: AxesError| {
            let diagnostic = error.diagnostic();
            let cause = message!("{}: {}", key("to"), diagnostic.cause());
            ReportError::Invalid(diagnostic.with_cause(cause))
        };
        steps.map(Some).map_err(of_target)
    }
}

/// Which part of a tensor each rank holds.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct AxesSummary {
    #[serde(skip)]
    mapping: Mapping,
    #[serde(flatten)]
    fields: AxesFields,
}

/// What the rules make of one tensor.
#[derive(Clone, Debug)]
pub(super) struct Mapping {
    pub map: AxisMap,
    pub spec: Spec,
    pub constraint: Option<Spec>,
    pub decisions: Vec<Decision>,
    pub sharding: Option<Sharding>,
    pub reshard: Option<Reshard>,
}

impl AxesSummary {
    /// The rules on the mesh.
    pub fn map(&self) -> &AxisMap {
        &self.mapping.map
    }

    /// The mesh axes of each dim, manual axes included.
    pub fn spec(&self) -> &Spec {
        &self.mapping.spec
    }

    /// The spec without the manual axes, if any axis is left.
    pub fn constraint(&self) -> Option<&Spec> {
        self.mapping.constraint.as_ref()
    }

    /// How each dim got its axes.
    pub fn decisions(&self) -> &[Decision] {
        &self.mapping.decisions
    }

    /// The shards, if a shape was given.
    pub fn sharding(&self) -> Option<&Sharding> {
        self.mapping.sharding.as_ref()
    }

    /// The steps to the target spec, if one was given.
    pub fn reshard(&self) -> Option<&Reshard> {
        self.mapping.reshard.as_ref()
    }
}

/// Maps logical axes to mesh axes, down to each rank's slice of a tensor.
///
/// # Errors
/// The job cannot be planned, or a rule, a name, the shape, the rank or the target does not fit the
/// mesh.
pub fn axes(options: &AxesOptions) -> Result<Report<AxesSummary>, ReportError> {
    let mut rules = options.rules.clone();
    let mut findings = Vec::new();
    let mesh = match &options.source {
        MeshSource::None => None,
        MeshSource::Mesh(mesh) => Some(mesh.clone()),
        MeshSource::Job(job) => {
            let job = with_usual_devices(job);
            let (plan, of_plan) = resolve(&job, None)?;
            // A plan's notes are about running the job, and do not bear on the mapping.
            findings.extend(of_plan.into_iter().filter(|it| it.severity() > Severity::Note));
            if options.default_rules {
                rules = rules.then(&job.rules(&plan)?);
            }
            Some(plan.mesh().clone())
        }
    };
    let map = AxisMap::builder()
        .mesh(mesh.as_ref())
        .manual(&options.manual)
        .rules(&rules)
        .strict(options.strict)
        .build()?;

    let mut names: Vec<Option<&str>> = options.names.iter().map(Option::as_deref).collect();
    let shape = options.shape.as_deref();
    names.resize(names.len().max(shape.map_or(0, <[usize]>::len)), None);
    let spec = map.spec(names.iter().copied())?.with_partial(&options.partial)?;
    let sharding = shape.map(|shape| options.sharding(&spec, shape)).transpose()?;
    let mapping = Mapping {
        decisions: map.explain(names.iter().copied())?,
        constraint: map.constraint(names.iter().copied())?,
        reshard: options.reshard(sharding.as_ref())?,
        sharding,
        spec,
        map,
    };
    if let Some(rank) = options.rank {
        mapping.spec.mesh().coord_of(rank)?;
    }

    // With an empty map, replicating every dim is the intent.
    if !mapping.map.is_empty() {
        findings.extend(mapping.decisions.iter().enumerate().filter_map(replicated_by_default));
    }
    if mapping.reshard.as_ref().is_some_and(|reshard| !reshard.is_cheapest()) {
        findings.push(Finding::new(
            Severity::Note,
            "reshard-not-searched",
            "too many axes move to search for the cheapest steps, so these may send more than \
             needed, through larger shards",
            "reshard a few axes at a time",
        ));
    }
    let fields = AxesFields::new(&mapping, options.rank, options.element_bytes)?;
    Ok(Report::new(AxesSummary { mapping, fields }, findings))
}

/// A finding if the dim has a name, and yet no rule settled it.
fn replicated_by_default((dim, decision): (usize, &Decision)) -> Option<Finding> {
    let name = decision.logical().filter(|_| decision.winner().is_none())?;
    let message = format!("dim {dim} ({}) is replicated: {decision}", quoted(name));
    let (code, fix) = match decision.verdicts() {
        [] => ("unknown-logical-axis", "add a rule for it, even one that replicates"),
        _ => ("lost-claim", "add a rule with other axes, or one that replicates"),
    };
    Some(Finding::new(Severity::Note, code, message, fix))
}
