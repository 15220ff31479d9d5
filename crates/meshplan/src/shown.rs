//! Which axes and views of a plan are worth a reader's attention. Text, pages, `doctor` and
//! `check` all choose theirs here.
// Each feature uses only some of these.
#![cfg_attr(not(all(feature = "comm", feature = "files")), allow(dead_code))]

use mesh::{Axis, Plan};

/// The views to show beside [`Plan::main_axes`]: those that were asked for, and those that group
/// the ranks as no axis or earlier view does.
pub fn shown_views(plan: &Plan) -> Vec<&Axis> {
    let axes: Vec<&Axis> = plan.main_axes().collect();
    let mut views: Vec<&Axis> = Vec::new();
    for view in plan.views().iter().filter(|view| !is_for_absent_experts(plan, view)) {
        let repeats = axes.iter().chain(&views).any(|seen| seen.group_name() == view.group_name());
        if is_asked_for(plan, view) || (view.size() > 1 && !repeats) {
            views.push(view);
        }
    }
    views
}

/// Of the shown axes and views, those that move data, each set of groups once.
pub(crate) fn communicating(plan: &Plan) -> impl Iterator<Item = &Axis> {
    let axes = plan.mesh().axes().iter().filter(|axis| axis.size() > 1);
    axes.chain(plan.views().iter().filter(|view| has_own_communicator(plan, view)))
}

/// Whether `name` is that of a view, and of no axis of the mesh.
pub(crate) fn is_view(plan: &Plan, name: &str) -> bool {
    plan.views().iter().any(|view| view.name() == name)
}

/// Every strategy's plan has the views for experts, but they mean something only with `ep` above 1.
pub(crate) fn is_for_absent_experts(plan: &Plan, view: &Axis) -> bool {
    is_for_experts(plan, view)
        && plan.axis("ep").is_ok_and(|ep| ep.size() == 1)
        && !has_own_communicator(plan, view)
}

fn is_for_experts(plan: &Plan, view: &Axis) -> bool {
    plan.strategy().is_some() && matches!(view.name(), "ep" | "edp" | "edp_shard")
}

fn is_asked_for(plan: &Plan, view: &Axis) -> bool {
    // Asking for `ep` splits the shard group into `ep` and `edp_shard`.
    let splits_the_shard_group = is_for_experts(plan, view) && view.name() != "edp";
    splits_the_shard_group
        || plan.added_views().any(|(name, _)| name == view.name())
        || has_own_communicator(plan, view)
}

/// Whether `view` needs a communicator that neither the world nor an axis would have opened.
pub(crate) fn has_own_communicator(plan: &Plan, view: &Axis) -> bool {
    // The first communicator is the world's.
    let mut others = plan.communicators().iter().skip(1);
    others.any(|planned| planned.label().is_none() && planned.axis().name() == view.name())
}
