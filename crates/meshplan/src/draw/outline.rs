//! What the drawings of a plan have in common: its title, the axes worth showing, and its nodes.

use mesh::{
    Axis, Cluster, Plan,
    text::{counted, shown_axes},
};

use super::legible;

/// Idle devices beyond this many on a node are not drawn.
const MOST_SLOTS: u32 = 16;

/// The views of two or more ranks. Those for experts count only if there are experts.
pub(super) fn views(plan: &Plan) -> impl Iterator<Item = &Axis> {
    let is_dense = plan.axis("ep").is_ok_and(|ep| ep.size() == 1) && plan.strategy().is_some();
    let is_spare = move |view: &Axis| is_dense && matches!(view.name(), "edp" | "edp_shard");
    plan.views().iter().filter(move |view| view.size() > 1 && !is_spare(view))
}

/// The axes, then each view with groups of its own. `ep` is asked for by name, so it always counts.
pub(super) fn axes_and_views(plan: &Plan) -> Vec<&Axis> {
    let mut shown: Vec<&Axis> = shown_axes(plan).collect();
    for view in views(plan) {
        if view.name() == "ep" || shown.iter().all(|seen| seen.group_name() != view.group_name()) {
            shown.push(view);
        }
    }
    shown
}

/// `2 × 8 mesh`.
pub(super) fn title(plan: &Plan) -> String {
    let sizes: Vec<_> = shown_axes(plan).map(|axis| axis.size().to_string()).collect();
    format!("{} mesh", sizes.join(" × "))
}

/// `hybrid, 16 ranks on 2 nodes`.
pub(super) fn subtitle(plan: &Plan) -> String {
    let strategy = plan.strategy().map_or(String::new(), |strategy| format!("{strategy}, "));
    let (world, nodes) = (plan.cluster().world(), plan.cluster().nodes());
    format!("{strategy}{} on {}", counted(world, "rank"), counted(nodes, "node"))
}

/// `4 groups of 8`.
pub(super) fn groups(axis: &Axis) -> String {
    format!("{} of {}", counted(axis.groups().len() as u64, "group"), axis.size())
}

pub(super) fn node_name(cluster: &Cluster, node: u32) -> String {
    cluster.host(node).map_or_else(|| format!("node {node}"), legible)
}

/// How many devices to draw on every node, even if they run no rank.
pub(super) fn slots(cluster: &Cluster) -> u32 {
    let known = cluster.devices_per_node().filter(|_| !cluster.devices_assumed());
    known.filter(|&devices| devices <= MOST_SLOTS).unwrap_or(0)
}
