//! Whether the ranks of a node have their GPUs in an order in which an NVLS all-gather goes wrong.

use mesh::{Cluster, Finding};
use rendezvous::Generation;
use topo::{Evidence, NcclVersion, Settings, Topology, nvls_rank_order};
use util::{message, text};

/// The finding for the first such node. `orders` has nodes, each with the GPU of each of its ranks.
pub(crate) fn rank_order(
    orders: &[(u32, Vec<u32>)],
    cluster: &Cluster,
    nccl: Option<NcclVersion>,
    topology: Option<&Topology>,
) -> Option<Finding> {
    if orders.is_empty() {
        return None;
    }
    let mut settings = Settings::of_this_process();
    if let Some(version) = nccl {
        settings = settings.nccl(version);
    }
    let this_machine = if topology.is_none() { Evidence::this_machine().topology() } else { None };
    let topology = topology.or(this_machine.as_ref());
    orders.iter().find_map(|(node, devices)| {
        let found = nvls_rank_order(&settings, devices, topology)?;
        let ranks = || cluster.ranks_on(*node);
        let cause = message!(
            "on the node of ranks {}, {}",
            text::ranges(ranks()),
            found.diagnostic().cause()
        );
        let diagnostic = found.diagnostic().clone().with_cause(cause).with_ranks(ranks());
        Some(Finding::from_diagnostic(found.severity(), found.code(), diagnostic))
    })
}

/// A regrouping numbers a node's ranks in mesh order. Where that is not the order in which they
/// joined, GPUs that ascended then no longer do.
pub(crate) fn after_regrouping(generation: &Generation, nccl: NcclVersion) -> Option<Finding> {
    let cluster = generation.plan().cluster();
    let reordered = (0..cluster.nodes()).find_map(|node| {
        let joined_as =
            Vec::from_iter(cluster.ranks_on(node).map(|it| generation.process_rank(it)));
        let position = |rank| joined_as.iter().filter(|&other| other < rank).count() as u32;
        (!joined_as.is_sorted()).then(|| (node, joined_as.iter().map(position).collect()))
    });
    rank_order(reordered.as_slice(), cluster, Some(nccl), None)
}
