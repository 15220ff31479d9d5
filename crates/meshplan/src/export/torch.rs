//! A module that builds PyTorch's `DeviceMesh`.

use mesh::{Axis, Finding, Mesh, MeshError, Plan, Severity, Strategy};
use util::text;

use super::{Export, ExportError, python, source::string, standard};

pub(super) fn export(plan: &Plan) -> Result<Export, ExportError> {
    let mut constants = python::mesh(plan)?;
    let strategy = plan.strategy().map_or("None".to_owned(), |strategy| string(strategy.name()));
    let dedicated =
        plan.dedicated().map(|(label, axis)| format!("{}: {}", string(label), string(axis)));
    constants.extend([
        format!("STRATEGY: str | None = {strategy}"),
        "# The same ranks regrouped, so that each view is an axis of some mesh.".into(),
        format!(
            "LAYOUTS: list[tuple[dict[str, int], list[int]]] = [{}]",
            python::lines(layouts(plan).map_err(ExportError::of_mesh)?)
        ),
        format!("DEDICATED: dict[str, str] = {{{}}}", python::lines(dedicated)),
    ]);
    Ok(Export {
        text: python::module(include_str!("templates/torch.py.in"), plan, &constants),
        findings: sorted_groups(plan).into_iter().chain(fsdp1_shard_size_one(plan)).collect(),
    })
}

/// Meshes in which each view is an axis, beside the axes that it is used with. The exported module
/// takes a view from the first layout that has it. FSDP's layouts come first, because PyTorch needs
/// all meshes that shard one tensor to list the ranks alike.
fn layouts(plan: &Plan) -> Result<Vec<String>, MeshError> {
    let mesh = plan.mesh();
    let layout = |mesh: &Mesh, names: &[&str]| {
        let ordered = mesh.permute(names.iter().filter(|name| mesh.axis(name).is_ok()))?;
        let sizes = python::sizes(plan, names.iter().copied());
        Ok::<_, MeshError>(format!("({sizes}, {})", python::regrouped_ranks(plan, &ordered)))
    };
    let mut layouts = Vec::new();
    if let Some(strategy) = plan.strategy() {
        let sharded = mesh.flatten("dp_shard_cp", ["dp_shard", "cp"])?;
        let dp = mesh.flatten("dp", ["dp_replicate", "dp_shard"])?;
        let loss = mesh.flatten("loss", ["dp_replicate", "dp_shard", "cp"])?;
        let experts = standard::expert_mesh(plan)?;
        let edp = experts.flatten("edp", ["dp_replicate", "edp_shard"])?;
        if strategy == Strategy::Replicate {
            // FSDP2 replicates only over the first of two axes, and `dp_shard` has size 1 here.
            layouts.push(layout(&loss, &["pp", "loss", "dp_shard", "tp"])?);
            layouts.push(layout(&edp, &["pp", "edp", "dp_shard", "ep"])?);
        }
        layouts.extend([
            layout(&sharded, &["pp", "dp_replicate", "dp_shard_cp", "tp"])?,
            layout(&experts, &["pp", "dp_replicate", "edp_shard", "ep"])?,
            layout(&dp, &["pp", "dp", "cp", "tp"])?,
            layout(&loss, &["pp", "loss", "tp"])?,
            layout(&edp, &["pp", "edp", "ep"])?,
        ]);
    }
    for (view, parts) in plan.added_views() {
        let merged = mesh.flatten(view, parts)?;
        layouts.push(layout(&merged, &merged.axes().iter().map(Axis::name).collect::<Vec<_>>())?);
    }
    Ok(layouts)
}

fn sorted_groups(plan: &Plan) -> Option<Finding> {
    let named = plan.mesh().axes().iter().chain(plan.views());
    let unsorted: Vec<String> = named
        .filter(|axis| axis.size() > 1 && !axis.groups().all(|group| group.iter().is_sorted()))
        .map(|axis| text::shown(axis.name()))
        .collect();
    (!unsorted.is_empty()).then(|| {
        Finding::new(
            Severity::Warning,
            "sorted-groups",
            format!(
                "the groups of {} do not list their ranks in ascending order, and PyTorch \
                 sorts a group's ranks unless told not to",
                unsorted.join(", ")
            ),
            "take every group from the exported module, which passes `sort_ranks=False`; \
             `DeviceMesh(…)` and `_flatten` would put the shards in another order",
        )
    })
}

fn fsdp1_shard_size_one(plan: &Plan) -> Option<Finding> {
    let replicas = standard::size(plan, "dp_replicate");
    let is_affected = plan.strategy()?.is_hybrid() && standard::size(plan, "dp_shard") == 1;
    (is_affected && replicas > 1).then(|| {
        Finding::new(
            Severity::Warning,
            "fsdp1-shard-size-one",
            format!(
                "at shard size 1, FSDP1's hybrid strategies fall back to NO_SHARD within each \
                 rank, and stop averaging gradients over the {replicas} replicas"
            ),
            "use `fully_shard`, or give FSDP1 the exported `fsdp1_options()`",
        )
    })
}
