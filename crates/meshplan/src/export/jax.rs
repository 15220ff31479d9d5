//! A module that builds JAX's `Mesh`.

use mesh::{Axis, Finding, Mesh, Plan, Severity};
use util::text;

use super::{Export, ExportError, Target, omitted, python, source::string, tables};

pub(super) fn export(plan: &Plan) -> Result<Export, ExportError> {
    let mesh = plan.mesh();
    let mut constants = python::mesh(plan)?;
    let views = tables::jax_views(plan).map_err(ExportError::of_mesh)?;
    let views = views.iter().map(|(name, axes)| {
        format!("{}: {}", string(name), python::tuple(axes.iter().map(|axis| string(axis))))
    });
    let mut expert_axes = "{}".to_owned();
    let mut expert_ranks = "[]".to_owned();
    if plan.strategy().is_some() {
        let experts = tables::expert_mesh(plan).map_err(ExportError::of_mesh)?;
        expert_axes = python::sizes(plan, experts.axes().iter().map(Axis::name));
        expert_ranks = python::regrouped_ranks(plan, &experts);
    }
    constants.extend([
        "# Each stands for one axis in a PartitionSpec or a collective.".to_owned(),
        format!("VIEWS: dict[str, tuple[str, ...]] = {{{}}}", python::lines(views)),
        format!("EXPERT_AXES: dict[str, int] = {expert_axes}"),
        format!("EXPERT_RANKS: list[int] = {expert_ranks}"),
    ]);
    Ok(Export {
        text: python::module(include_str!("templates/jax.py.in"), plan, &constants),
        findings: omitted(plan, Target::Jax, [])
            .into_iter()
            .chain(uncompilable_name(mesh))
            .collect(),
    })
}

fn uncompilable_name(mesh: &Mesh) -> Option<Finding> {
    let name = mesh.axes().iter().map(Axis::name).find(|name| name.contains(['\'', '\\']))?;
    Some(Finding::new(
        Severity::Warning,
        "jax-axis-name",
        format!(
            "JAX builds a mesh with the axis {}, but may fail to compile for it",
            text::quoted(name)
        ),
        "take apostrophes and backslashes out of the name",
    ))
}
