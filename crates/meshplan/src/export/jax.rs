//! A module that builds JAX's `Mesh`.

use mesh::{Axis, Finding, Mesh, Plan, Severity};
use util::text;

use super::{Export, ExportError, Target, omitted, python, source::string, standard};

pub(super) fn export(plan: &Plan) -> Result<Export, ExportError> {
    let mesh = plan.mesh();
    let mut constants = python::mesh(plan)?;
    let mut views = Vec::new();
    let mut expert_axes = "{}".to_owned();
    let mut expert_ranks = "[]".to_owned();
    if plan.strategy().is_some() {
        let experts = standard::expert_mesh(plan).map_err(ExportError::of_mesh)?;
        views.extend([
            view(mesh, "dp", &["dp_replicate", "dp_shard"]),
            view(mesh, "loss", &["dp_replicate", "dp_shard", "cp"]),
            view(mesh, "dp_shard_cp", &["dp_shard", "cp"]),
            view(&experts, "edp", &["dp_replicate", "edp_shard"]),
        ]);
        expert_axes = python::sizes(plan, experts.axes().iter().map(Axis::name));
        expert_ranks = python::regrouped_ranks(plan, &experts);
    }
    views.extend(plan.added_views().map(|(name, parts)| view(mesh, name, parts)));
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

/// JAX orders the ranks as the tuple lists the axes, so the tuple must be in mesh order, as a view is.
fn view(mesh: &Mesh, name: &str, parts: &[impl AsRef<str>]) -> String {
    let axes = mesh.axes().iter().map(Axis::name);
    let in_order = axes.filter(|axis| parts.iter().any(|part| part.as_ref() == *axis));
    format!("{}: {}", string(name), python::tuple(in_order.map(string)))
}
