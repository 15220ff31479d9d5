//! Rules bound to a mesh.

use std::collections::BTreeMap;

use mesh::Mesh;

use crate::{
    AxesError, Decision, MAX_DIMS, MeshResource, Rule, Rules, Spec, Verdict,
    error::axis_names,
    spec::{Layout, position_of},
};

/// The map from logical axes to the axes of one mesh.
///
/// It is **empty**, and needs no rules, when there is no mesh, the mesh has no axes, or every axis
/// is manual. Every dim is then replicated, so the same model code runs on one GPU.
///
/// ```
/// # use {mesh::*, meshplan_axes::*};
/// let alone = AxisMap::builder().build()?;
/// assert_eq!(alone.spec(["batch", "embed"])?.to_string(), "[_, _]");
///
/// let mesh = Mesh::new([("data", 2), ("model", 4)])?;
/// let rules = Rules::new().rule("batch", ["data"]).rule("embed", ["model"]);
/// let map = AxisMap::builder().mesh(&mesh).rules(&rules).manual(["data"]).build()?;
/// assert_eq!(map.spec([Some("batch"), None, Some("embed")])?.to_string(), "[data, _, model]");
/// assert_eq!(map.constraint(["batch", "embed"])?.unwrap().to_string(), "[_, model]");
/// # Ok::<(), AxesError>(())
/// ```
#[derive(Clone, Debug)]
pub struct AxisMap {
    mesh: Mesh,
    /// Whether any axis is left to map.
    active: bool,
    strict: bool,
    /// One bit for each mesh axis.
    manual: u16,
    rules: Rules,
    /// Each logical name with its claims, sorted for [`AxisMap::claims_of`].
    names: Vec<(String, Vec<Claim>)>,
}

/// A rule, with its axes as positions in the mesh.
#[derive(Clone, Debug)]
struct Claim {
    rule: usize,
    axes: Vec<u8>,
}

/// Collects what an [`AxisMap`] is made from. All of it is optional.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AxisMapBuilder {
    mesh: Option<Mesh>,
    manual: Vec<String>,
    rules: Option<Rules>,
    resource: Option<MeshResource>,
    strict: bool,
}

impl AxisMapBuilder {
    /// The mesh, or `None`.
    pub fn mesh<'a>(self, mesh: impl Into<Option<&'a Mesh>>) -> Self {
        Self { mesh: mesh.into().cloned(), ..self }
    }

    /// The axes that the calling code already handles by hand, as inside JAX's `shard_map`. They
    /// are a set: order, repeats and names that the mesh lacks do not matter.
    pub fn manual<N: Into<String>>(self, axes: impl IntoIterator<Item = N>) -> Self {
        Self { manual: axes.into_iter().map(Into::into).collect(), ..self }
    }

    /// The rules.
    pub fn rules(self, rules: &Rules) -> Self {
        Self { rules: Some(rules.clone()), ..self }
    }

    /// Adds TransformerEngine's rules for `resource`, after any others.
    pub fn resource(self, resource: MeshResource) -> Self {
        Self { resource: Some(resource), ..self }
    }

    /// Whether it is an error for a named dim to be settled by no rule, because none has its name
    /// or all lost their axes to other dims. It does not apply where no mesh axis is left to map.
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// Checks the rules against the mesh, unless the map is empty.
    ///
    /// # Errors
    /// Neither rules nor a resource were given, a rule repeats an axis, a rule or a resource in use
    /// names one that the mesh lacks, or the tensor and sequence resources are both larger than 1.
    pub fn build(self) -> Result<AxisMap, AxesError> {
        let mesh = self.mesh.map_or_else(|| Mesh::new([("", 1); 0]), Ok)?;
        let mut manual = 0_u16;
        for axis in self.manual.iter().filter_map(|name| position_of(&mesh, name)) {
            manual |= 1 << axis;
        }
        let active = (manual.count_ones() as usize) < mesh.axes().len();
        let rules = match (self.rules, self.resource) {
            _ if !active => Rules::new(),
            (None, None) => return Err(AxesError::NoRules),
            (Some(rules), None) => rules,
            (rules, Some(resource)) => rules.unwrap_or_default().then(&resource.rules(&mesh)?),
        };
        let mut claims: BTreeMap<(usize, &str), Vec<Claim>> = BTreeMap::new();
        for (position, rule) in rules.iter().enumerate() {
            let claim = Claim { rule: position, axes: axis_positions(rule, &mesh)? };
            claims.entry(sort_key(rule.logical())).or_default().push(claim);
        }
        let names =
            claims.into_iter().map(|((_, name), claims)| (name.to_owned(), claims)).collect();
        Ok(AxisMap { mesh, active, strict: self.strict && active, manual, rules, names })
    }
}

/// Most names differ in length, which is quicker to compare than their bytes.
fn sort_key(name: &str) -> (usize, &str) {
    (name.len(), name)
}

fn axis_positions(rule: &Rule, mesh: &Mesh) -> Result<Vec<u8>, AxesError> {
    let mut positions = Vec::new();
    for axis in rule.axes() {
        let position = position_of(mesh, axis).ok_or_else(|| AxesError::RuleAxisUnknown {
            rule: rule.clone(),
            axis: axis.clone(),
            known: axis_names(mesh),
        })?;
        if positions.contains(&position) {
            return Err(AxesError::RuleAxisRepeated { rule: rule.clone(), axis: axis.clone() });
        }
        positions.push(position);
    }
    Ok(positions)
}

/// The logical names of one tensor.
struct Names<'a> {
    of_dim: [Option<&'a str>; MAX_DIMS],
    dims: usize,
}

impl AxisMap {
    /// The map of `rules` on `mesh`, with no manual axes.
    ///
    /// # Errors
    /// As [`AxisMapBuilder::build`].
    pub fn new(mesh: &Mesh, rules: &Rules) -> Result<Self, AxesError> {
        Self::builder().mesh(mesh).rules(rules).build()
    }

    /// Starts a map with no mesh.
    pub fn builder() -> AxisMapBuilder {
        AxisMapBuilder::default()
    }

    /// Whether no mesh axis is left to map: there is no mesh, it has no axes, or all are manual.
    pub fn is_empty(&self) -> bool {
        !self.active
    }

    /// Each logical axis with the mesh axes of its first rule, in the order of the rules. That is
    /// what a dim gets where no other competes.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &[String])> {
        let is_first = |rule: &&Rule| self.claims_of(rule.logical())[0].rule + 1 == rule.number();
        self.rules.iter().filter(is_first).map(|rule| (rule.logical(), rule.axes()))
    }

    /// The mesh axes of a tensor whose dims have these logical `names`, each a `&str` or an
    /// `Option<&str>`. It allocates nothing.
    ///
    /// # Errors
    /// A name that repeats, more than [`MAX_DIMS`] of them, or what strict mode forbids.
    pub fn spec<'a>(
        &self,
        names: impl IntoIterator<Item = impl Into<Option<&'a str>>>,
    ) -> Result<Spec, AxesError> {
        let names = self.collect_names(names)?;
        let (layout, settled) = self.apply_rules(&names, |_, _| {});
        if self.strict
            && let Some(dim) =
                (0..names.dims).find(|&dim| names.of_dim[dim].is_some() && !settled[dim])
        {
            return Err(self.strict_mode_error(dim, &self.decide(&names)[dim]));
        }
        Ok(Spec::from_layout(&self.mesh, layout, names.dims))
    }

    /// The [spec](Self::spec) without the manual axes, or `None` if that leaves nothing to constrain.
    ///
    /// # Errors
    /// As [`spec`](Self::spec).
    pub fn constraint<'a>(
        &self,
        names: impl IntoIterator<Item = impl Into<Option<&'a str>>>,
    ) -> Result<Option<Spec>, AxesError> {
        let spec = self.spec(names)?;
        let layout = spec.layout().without(self.manual);
        Ok((!layout.splits().is_empty())
            .then(|| Spec::from_layout(&self.mesh, layout, spec.dims())))
    }

    /// For each dim, which rule won and why the others did not. Strict mode does not apply.
    ///
    /// # Errors
    /// A name that repeats, or more than [`MAX_DIMS`] of them.
    pub fn explain<'a>(
        &self,
        names: impl IntoIterator<Item = impl Into<Option<&'a str>>>,
    ) -> Result<Vec<Decision>, AxesError> {
        Ok(self.decide(&self.collect_names(names)?))
    }

    fn collect_names<'a>(
        &self,
        given: impl IntoIterator<Item = impl Into<Option<&'a str>>>,
    ) -> Result<Names<'a>, AxesError> {
        let mut names = Names { of_dim: [None; MAX_DIMS], dims: 0 };
        for name in given {
            let name = name.into();
            let dim = names.dims;
            *names.of_dim.get_mut(dim).ok_or(AxesError::TooManyDims)? = name;
            names.dims += 1;
            if let Some(logical) = name
                && let Some(first) = names.of_dim[..dim].iter().position(|&earlier| earlier == name)
            {
                let claim = self.claims_of(logical).first();
                return Err(AxesError::RepeatedLogical {
                    logical: logical.to_owned(),
                    first,
                    second: dim,
                    rule: claim.map(|claim| self.rules.at(claim.rule).clone()),
                });
            }
        }
        Ok(names)
    }

    fn claims_of(&self, logical: &str) -> &[Claim] {
        let found = self.names.binary_search_by_key(&sort_key(logical), |(name, _)| sort_key(name));
        found.map_or(&[], |at| &self.names[at].1)
    }

    /// Tries the dims' claims in the order of their rules, and returns the layout and which dims a
    /// rule settled. `tried` is called for each claim with its dim and, if the claim fails, the axis
    /// that is taken and the dim that has it.
    fn apply_rules(
        &self,
        names: &Names<'_>,
        mut tried: impl FnMut(usize, Option<(u8, usize)>),
    ) -> (Layout, [bool; MAX_DIMS]) {
        let mut untried_claims: [&[Claim]; MAX_DIMS] = [&[]; MAX_DIMS];
        for (claims, name) in untried_claims.iter_mut().zip(&names.of_dim[..names.dims]) {
            *claims = name.map_or(&[], |name| self.claims_of(name));
        }
        let mut layout = Layout::default();
        let mut settled = [false; MAX_DIMS];
        while let Some((dim, claim)) = (0..names.dims)
            .filter_map(|dim| Some((dim, untried_claims[dim].first()?)))
            .min_by_key(|(_, claim)| claim.rule)
        {
            let taken = claim.axes.iter().find_map(|&axis| Some((axis, layout.dim_of(axis)?)));
            tried(dim, taken);
            if taken.is_some() {
                untried_claims[dim] = &untried_claims[dim][1..];
                continue;
            }
            for &axis in &claim.axes {
                layout.push(dim, axis);
            }
            settled[dim] = true;
            untried_claims[dim] = &[];
        }
        (layout, settled)
    }

    fn decide(&self, names: &Names<'_>) -> Vec<Decision> {
        let untried = |name: &Option<&str>| Decision {
            logical: name.map(str::to_owned),
            verdicts: name
                .iter()
                .flat_map(|name| self.claims_of(name))
                .map(|claim| (self.rules.at(claim.rule).clone(), Verdict::NotNeeded))
                .collect(),
            map_is_empty: !self.active,
        };
        let mut decisions: Vec<Decision> = names.of_dim[..names.dims].iter().map(untried).collect();
        let mut tries = [0; MAX_DIMS];
        self.apply_rules(names, |dim, taken| {
            let taken = taken.map(|(axis, dim)| Verdict::Taken {
                axis: self.mesh.axes()[usize::from(axis)].name().to_owned(),
                dim,
            });
            decisions[dim].verdicts[tries[dim]].1 = taken.unwrap_or(Verdict::Won);
            tries[dim] += 1;
        });
        decisions
    }

    fn strict_mode_error(&self, dim: usize, decision: &Decision) -> AxesError {
        if let Some((rule, Verdict::Taken { axis, dim: taken_by })) =
            decision.verdicts.first().cloned()
        {
            return AxesError::LostClaim { dim, rule, axis, taken_by };
        }
        let logical = decision.logical.clone().unwrap_or_default();
        let known = self.entries().map(|(name, _)| name.to_owned()).collect();
        AxesError::UnknownLogical { logical, dim, known }
    }
}
