//! The findings of a plan. They depend on its layout alone, never on how it was asked for.

use super::{
    Plan,
    standard::{DP_REPLICATE, DP_SHARD, TP},
};
use crate::{
    Axis, Cluster, Finding, Scope,
    Severity::{Note, Warning},
    Strategy,
    request::Shape,
    text::{self, counted},
};

pub(super) fn findings(plan: &Plan) -> Vec<Finding> {
    let cluster = plan.cluster();
    let mut findings = Vec::from_iter(
        [
            assumed_placement(cluster),
            assumed_devices(cluster),
            uneven_nodes(cluster),
            uneven_domains(cluster),
            tp_crosses_nodes(plan),
            shard_crosses_nodes(plan),
            tp_crosses_islands(plan),
            shard_crosses_islands(plan),
            shard_size_one(plan),
            hybrid_is_full(plan),
            idle_devices(cluster),
            idle_ranks(plan),
        ]
        .into_iter()
        .flatten(),
    );
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity()));
    findings
}

fn assumed_placement(cluster: &Cluster) -> Option<Finding> {
    cluster.placement_assumed().then(|| {
        let message = format!(
            "one process cannot see where the other ranks are, so this plan assumes that they fill \
             {} in order, {} on each",
            counted(cluster.nodes(), "node"),
            cluster.world() / cluster.nodes(),
        );
        Finding::new(Warning, "assumed-placement", message, "list each rank's host in `hosts`")
    })
}

fn assumed_devices(cluster: &Cluster) -> Option<Finding> {
    let devices = cluster.devices_per_node().filter(|_| cluster.devices_assumed())?;
    Some(Finding::new(
        if cluster.nodes() > 1 { Warning } else { Note },
        "assumed-devices",
        format!(
            "nothing gives the ranks per node, so this plan assumes {devices} devices per node"
        ),
        "set `devices_per_node`, `ranks_per_node` or `hosts`",
    ))
}

fn uneven_nodes(cluster: &Cluster) -> Option<Finding> {
    cluster.ranks_per_node().is_none().then(|| {
        let message = format!(
            "the nodes run {} ranks, so groups that stay on a node must divide all of those",
            cluster.node_sizes_text()
        );
        Finding::new(Warning, "uneven-nodes", message, "run the same number of ranks on every node")
    })
}

fn uneven_domains(cluster: &Cluster) -> Option<Finding> {
    cluster.domain_of(0)?;
    let (first, _) = cluster.domain_sizes().next()?;
    cluster.domain_sizes().any(|(size, _)| size != first).then(|| {
        let message = format!(
            "the NVLink domains run {} ranks, so groups that stay in a domain must divide all of those",
            text::sum(cluster.domain_sizes())
        );
        Finding::new(Warning, "uneven-domains", message, "use the same number of nodes in every domain")
    })
}

fn tp_crosses_nodes(plan: &Plan) -> Option<Finding> {
    let tp = plan.mesh().axis(TP).ok()?;
    (plan.cluster().scope(tp) == Scope::InterNode).then(|| {
        let tile = plan.cluster().tile();
        let fix = if tile.is_multiple_of(tp.size()) {
            "make tp the innermost axis; in a mesh of fixed ranks, also list them node by node"
                .to_owned()
        } else {
            format!("set `tp` to a divisor of {tile}, and use `pp` or `shard` to span nodes")
        };
        let message = format!(
            "tp groups of {} ranks cross nodes, so every layer waits for the network",
            tp.size()
        );
        Finding::new(Warning, "tp-crosses-nodes", message, fix)
    })
}

/// The ranks that share one copy of the state.
fn shard_axis(plan: &Plan) -> Option<&Axis> {
    plan.dense_gradients()
        .map(|groups| groups.scatter())
        .or_else(|_| plan.mesh().axis(DP_SHARD))
        .ok()
}

fn shard_crosses_nodes(plan: &Plan) -> Option<Finding> {
    let shard = shard_axis(plan).filter(|axis| plan.cluster().scope(axis) == Scope::InterNode)?;
    let message = format!(
        "shard groups of {} ranks cross nodes, so their gathers and scatters use the network",
        shard.size()
    );
    let (severity, fix) = match plan.strategy() {
        // Crossing nodes is the point of these strategies, so it is no mistake.
        Some(strategy) if !strategy.is_hybrid() => {
            let mut hybrid = plan.0.request.clone();
            hybrid.shape = Shape::Standard(strategy.as_hybrid());
            (hybrid.degrees.shard, hybrid.degrees.replicate) = (None, None);
            let stays_local =
                |axis: &Axis| axis.size() > 1 && plan.cluster().scope(axis) < Scope::InterNode;
            if hybrid
                .resolve(plan.cluster())
                .is_ok_and(|hybrid| shard_axis(&hybrid).is_some_and(stays_local))
            {
                (
                    Note,
                    format!(
                        "none needed if that is meant; if the state fits in one node, set `strategy = \"{}\"` and state no `shard` or `replicate`",
                        strategy.as_hybrid()
                    ),
                )
            } else {
                (
                    Note,
                    "none needed; hybrid sharding would not keep them on a node either".to_owned(),
                )
            }
        }
        _ => {
            let tile = plan.cluster().tile();
            (
                Warning,
                format!(
                    "unless the state needs that many devices, lower `shard` until dp_shard × cp × tp divides {tile}, and keep those axes innermost"
                ),
            )
        }
    };
    Some(Finding::new(severity, "shard-crosses-nodes", message, fix))
}

/// How to keep the groups of `axis` inside the islands, if they leave those but not their node.
fn island_fix(cluster: &Cluster, axis: &Axis, product: &str) -> Option<String> {
    (cluster.scope(axis) == Scope::IntraNode && cluster.crosses_islands(axis)).then(
        || match cluster.island_tile() {
            Some(tile) => format!("make {product} a divisor of {tile}, and innermost"),
            None => "the islands differ in size; run on islands of one size".to_owned(),
        },
    )
}

fn tp_crosses_islands(plan: &Plan) -> Option<Finding> {
    let tp = plan.mesh().axis(TP).ok()?;
    let fix = island_fix(plan.cluster(), tp, "`tp`")?;
    let message = format!(
        "tp groups of {} ranks cross NVLink islands, so every layer waits for PCIe",
        tp.size()
    );
    Some(Finding::new(Warning, "tp-crosses-islands", message, fix))
}

fn shard_crosses_islands(plan: &Plan) -> Option<Finding> {
    let shard = shard_axis(plan)?;
    let fix = island_fix(plan.cluster(), shard, "the product of `shard`, `cp` and `tp`")?;
    let message = format!(
        "shard groups of {} ranks cross NVLink islands, so their gathers and scatters use PCIe",
        shard.size()
    );
    let intended = plan.strategy().is_some_and(|strategy| !strategy.is_hybrid());
    let fix = format!("unless the state needs that many devices, {fix}");
    Some(Finding::new(if intended { Note } else { Warning }, "shard-crosses-islands", message, fix))
}

fn shard_size_one(plan: &Plan) -> Option<Finding> {
    let strategy = plan.strategy().filter(|&strategy| strategy != Strategy::Replicate)?;
    shard_axis(plan).filter(|axis| axis.size() == 1)?;
    let replicas = plan.mesh().axis(DP_REPLICATE).ok()?.size();
    let (severity, fix) = if replicas > 1 {
        let fix = format!(
            "set `shard` to a divisor of {replicas} above 1 or `strategy = \"{}\"`; if this is intended, \
             set `strategy = \"replicate\"`",
            strategy.unreplicated()
        );
        (Warning, fix)
    } else {
        (Note, "add data-parallel ranks, or set `strategy = \"replicate\"`".to_owned())
    };
    let message =
        "shard size 1 shards nothing: each rank keeps all the state of its part of the model";
    Some(Finding::new(severity, "shard-size-one", message, fix))
}

fn hybrid_is_full(plan: &Plan) -> Option<Finding> {
    let strategy = plan.strategy().filter(|strategy| strategy.is_hybrid())?;
    plan.mesh().axis(DP_REPLICATE).ok().filter(|axis| axis.size() == 1)?;
    let shard = plan.mesh().axis(DP_SHARD).ok().filter(|axis| axis.size() > 1)?.size();
    let place = if plan.cluster().nodes() == 1 { "on one node" } else { "with one replica" };
    let same = strategy.unreplicated();
    Some(Finding::new(
        Note,
        "hybrid-is-full",
        format!("{strategy} {place} is the same as {same} sharding over {shard} ranks"),
        format!(
            "none needed; `strategy = \"{same}\"` gives the same groups, and a smaller `shard` gives replicas"
        ),
    ))
}

fn idle_devices(cluster: &Cluster) -> Option<Finding> {
    let devices = cluster.devices_per_node().filter(|_| !cluster.devices_assumed())?;
    let total = u64::from(devices) * u64::from(cluster.nodes());
    let idle = total - u64::from(cluster.world());
    (idle > 0).then(|| {
        let message = format!("no rank runs on {idle} of the {total} devices");
        let fix = format!("start {devices} ranks on each node, or ask for fewer devices");
        Finding::new(Note, "idle-devices", message, fix)
    })
}

fn idle_ranks(plan: &Plan) -> Option<Finding> {
    let (world, used) = (plan.cluster().world(), plan.mesh().size());
    (used < world).then(|| {
        let message =
            format!("the mesh holds {used} of the {world} ranks; the others are in no group");
        Finding::new(Note, "idle-ranks", message, "add them to `ranks`, or start fewer")
    })
}
