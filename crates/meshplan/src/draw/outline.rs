//! What the drawings of a plan have in common: its title, its captions and its nodes.

use mesh::{Axis, Cluster, Plan};
use util::text::{counted, printable};

/// On a node with more devices than this, the idle ones are not drawn.
const MAX_DEVICES_DRAWN: u32 = 16;

/// `2 × 8 mesh`.
pub(super) fn title(plan: &Plan) -> String {
    let sizes: Vec<_> = plan.main_axes().map(|axis| axis.size().to_string()).collect();
    format!("{} mesh", sizes.join(" × "))
}

/// `hybrid, 16 ranks on 2 nodes`.
pub(super) fn subtitle(plan: &Plan) -> String {
    let strategy = plan.strategy().map_or(String::new(), |strategy| format!("{strategy}, "));
    let world = plan.cluster().world();
    let nodes = plan.cluster().nodes();
    format!("{strategy}{} on {}", counted(world, "rank"), counted(nodes, "node"))
}

/// `4 groups of 8`.
pub(super) fn groups(axis: &Axis) -> String {
    format!("{} of {}", counted(axis.groups().len() as u64, "group"), axis.size())
}

pub(super) fn node_name(cluster: &Cluster, node: u32) -> String {
    cluster.host(node).map_or_else(|| format!("node {node}"), printable)
}

/// How many devices to draw on every node, even if they run no rank.
pub(super) fn devices_drawn(cluster: &Cluster) -> u32 {
    let known = cluster.devices_per_node().filter(|_| !cluster.devices_assumed());
    known.filter(|&devices| devices <= MAX_DEVICES_DRAWN).unwrap_or(0)
}
