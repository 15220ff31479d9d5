//! The smallest change that makes a job fit.

use mesh::{Cluster, Message, Plan, Request};
use util::{
    key, message, setting,
    text::{self, counted},
};

use super::{
    Search,
    space::{Point, Space},
};
use crate::{
    Recompute, Training, Workload,
    batch::Batch,
    layout::{ClusterSizes, Layout},
    scenario::Scenario,
};

/// How often the cluster is doubled in search of one that is large enough.
const DOUBLINGS: u32 = 10;

/// The fix for a job that does not fit: the fewest settings to change, at the same global batch. Ties
/// go to a layout with memory to spare, and then to the fastest. If no layout fits, the fix is the
/// fewest doublings of the nodes.
pub(crate) fn smallest_change(scenario: &Scenario<'_>, plan: &Plan) -> Message {
    remedy(scenario, plan, false)
}

/// The same fix with every setting listed, for a `scenario` that a search chose and the user never wrote.
pub(super) fn any_layout(scenario: &Scenario<'_>, plan: &Plan) -> Message {
    remedy(scenario, plan, true)
}

fn remedy(scenario: &Scenario<'_>, plan: &Plan, lists_all: bool) -> Message {
    let training =
        Training { micro_batch: None, grad_accum: None, recompute: None, ..*scenario.training() };
    let workload = &Workload { training, ..scenario.workload.clone() };
    let free = Search::new().starting_from(|strategy| with_extras_of(plan, Request::new(strategy)));
    // A free search passes over degrees that divide the model unevenly, which these may.
    let [pp, cp, tp, ep] = scenario.layout().degrees();
    let searches = [free.clone().pp(pp).cp(cp).tp(tp).ep(ep), free];
    let nearest = |workload: &Workload, cluster: &Cluster, global_batch: u64| {
        let rank = |point: &Point| {
            (distance(scenario, point), !point.memory.fits_with_margin(), point.step.seconds)
        };
        let mut nearest: Option<Point> = None;
        for search in &searches {
            let _ = Space { workload, cluster, search, global_batch }.walk(|points| {
                for point in points.iter().filter(|point| point.memory.fits_with_cache()) {
                    if nearest.as_ref().is_none_or(|best| rank(point) < rank(best)) {
                        nearest = Some(point.clone());
                    }
                }
            });
        }
        nearest
    };
    let cluster = plan.cluster();
    if let Some(point) = nearest(workload, cluster, scenario.global_batch()) {
        return settings_to_change(scenario, &point, lists_all);
    }
    // Trying only the leanest settings rules out a cluster far sooner.
    let leanest = training.micro_batch(1).recompute(Recompute::Full);
    let leanest = &Workload { training: leanest, ..workload.clone() };
    for times in (1..=DOUBLINGS).map(|doublings| 1 << doublings) {
        let Some(larger) = scaled_up(cluster, &scenario.layout().cluster_sizes, times) else {
            break;
        };
        let batches =
            [scenario.global_batch(), scenario.global_batch().saturating_mul(times.into())];
        let batch = batches.into_iter().find(|&batch| nearest(leanest, &larger, batch).is_some());
        if let Some(point) = batch.and_then(|batch| nearest(workload, &larger, batch)) {
            let noun = if cluster.ranks_per_node().is_some() { "node" } else { "full node" };
            let nodes = counted(larger.nodes(), noun);
            let advice = settings_to_change(scenario, &point, lists_all);
            return message!("no layout fits this cluster; on {nodes}, {}", advice);
        }
    }
    message!(
        "no layout fits, even on far more nodes; use a shorter {}, a smaller model or a larger GPU",
        key("seq_len")
    )
}

/// `request` with the order and the added communicators of `plan`.
fn with_extras_of(plan: &Plan, request: Request) -> Request {
    let mut request = request.order(plan.mesh().axes().iter().map(|axis| axis.name()));
    for (name, axes) in plan.added_views() {
        request = request.view(name, axes);
    }
    for shared in plan.communicators().iter().filter(|planned| planned.label().is_none()) {
        request = request.communicator(shared.axis().name());
    }
    for (label, axis) in plan.dedicated() {
        request = request.dedicated(label, axis);
    }
    request
}

/// `times` as many nodes, each as full as the fullest, in domains as large as the largest.
fn scaled_up(cluster: &Cluster, cluster_sizes: &ClusterSizes, times: u32) -> Option<Cluster> {
    let builder = Cluster::builder().nodes(cluster.nodes().checked_mul(times)?);
    let mut builder = builder.ranks_per_node(cluster_sizes.node);
    if let Some(islands) = cluster.island_of_device() {
        builder = builder.island_of_device(islands.iter().copied());
    }
    let domain = cluster
        .nodes_per_domain()
        .or(cluster.domain_of(0).map(|_| cluster_sizes.domain.div_ceil(cluster_sizes.node)));
    if let Some(nodes) = domain {
        builder = builder.nodes_per_domain(nodes);
    }
    builder.build().ok()
}

/// How much `point` changes of `scenario`. A new kind of model parallelism is more work to adopt than a new
/// setting, so it counts more.
fn distance(scenario: &Scenario<'_>, point: &Point) -> usize {
    let old = scenario.layout();
    let new = &point.partition.layout;
    let degrees = old.degrees().into_iter().zip(new.degrees()).filter(|(old, new)| old != new);
    let settings = [
        old.strategy != new.strategy || (new.strategy.is_hybrid() && old.shard != new.shard),
        scenario.batch.micro != point.batch.micro,
        scenario.recompute != point.recompute,
    ];
    let added = |(old, _)| if old == 1 { 5 } else { 2 };
    degrees.map(added).sum::<usize>() + 2 * settings.into_iter().filter(|&changed| changed).count()
}

fn settings_to_change(scenario: &Scenario<'_>, point: &Point, lists_all: bool) -> Message {
    let old = scenario.layout();
    let new = &point.partition.layout;
    let training = scenario.training();
    let mut settings = Vec::new();
    if lists_all || old.strategy != new.strategy {
        settings.push(setting("strategy", new.strategy));
    }
    // Hybrid's default shard size depends on all of these.
    let mesh = |layout: &Layout| {
        (layout.strategy, layout.shard, layout.degrees(), layout.cluster_sizes.world)
    };
    if new.strategy.is_hybrid() && (lists_all || mesh(old) != mesh(new)) {
        settings.push(setting("shard", new.shard));
    }
    let degrees = old.degrees().into_iter().zip(new.degrees());
    for (name, (old, new)) in ["pp", "cp", "tp", "ep"].into_iter().zip(degrees) {
        if old != new || (lists_all && new > 1) {
            settings.push(setting(name, new));
        }
    }
    let Batch { micro, accum } = point.batch;
    let sequences = point.batch.sequences(new.dp());
    if training.global_batch.is_some() && sequences != scenario.global_batch() {
        settings.push(setting("global_batch", sequences));
    }
    if lists_all || scenario.batch.micro != micro {
        settings.push(setting("micro_batch", micro));
    }
    let infers_accum = training.global_batch.is_some() && training.grad_accum.is_none();
    if !infers_accum && (lists_all || scenario.batch.accum != accum) {
        settings.push(setting("grad_accum", accum));
    }
    if lists_all || scenario.recompute != point.recompute {
        settings.push(setting("recompute", point.recompute));
    }
    let memory = text::bytes(point.memory.total);
    let time = text::seconds(point.step.seconds);
    if settings.is_empty() {
        return message!("it needs {memory} and takes {time} a step");
    }
    message!("set {}, which needs {memory} and takes {time} a step", Message::join(settings, ", "))
}
