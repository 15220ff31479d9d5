//! The smallest change that makes a job fit.

use mesh::{Cluster, ClusterBuilder, Plan, Request, text::counted};

use super::{
    Search,
    space::{Point, Space},
};
use crate::{
    Recompute, Training, Workload,
    case::{Batch, Case},
    layout::{Layout, Site},
    text,
};

/// How often the cluster is doubled in search of one that is large enough.
const DOUBLINGS: u32 = 10;

/// The fewest settings to change, at the same global batch. Of those, one with memory to spare,
/// and then the fastest. If none will do, the least doubling of the nodes.
pub(crate) fn smallest_change(case: &Case<'_>, plan: &Plan) -> String {
    remedy(case, plan, false)
}

/// The same with every setting spelt out, for a `case` that the user never wrote.
pub(super) fn any_layout(case: &Case<'_>, plan: &Plan) -> String {
    remedy(case, plan, true)
}

fn remedy(case: &Case<'_>, plan: &Plan, in_full: bool) -> String {
    let training =
        Training { micro_batch: None, grad_accum: None, recompute: None, ..*case.training() };
    let workload = &Workload { training, ..case.workload.clone() };
    let free = Search::new().starting_from(|strategy| like(plan, Request::new(strategy)));
    // A free search passes over degrees that divide the model unevenly, which these may.
    let [pp, cp, tp, ep] = case.layout().degrees();
    let searches = [free.clone().pp(pp).cp(cp).tp(tp).ep(ep), free];
    let nearest = |workload: &Workload, cluster: &Cluster, global_batch: u64| {
        let rank = |point: &Point| {
            (distance(case, point), !point.memory.fits_surely(), point.step.seconds)
        };
        let mut nearest: Option<Point> = None;
        for search in &searches {
            let _ = Space { workload, cluster, search, global_batch }.walk(|points| {
                for point in points.iter().filter(|point| point.memory.fits_freely()) {
                    if nearest.as_ref().is_none_or(|best| rank(point) < rank(best)) {
                        nearest = Some(point.clone());
                    }
                }
            });
        }
        nearest
    };
    let cluster = plan.cluster();
    if let Some(point) = nearest(workload, cluster, case.global_batch()) {
        return advise(case, &point, in_full);
    }
    // Trying only the leanest settings rules out a cluster far sooner.
    let leanest = training.micro_batch(1).recompute(Recompute::Full);
    let leanest = &Workload { training: leanest, ..workload.clone() };
    for times in (1..=DOUBLINGS).map(|doublings| 1 << doublings) {
        let Some(larger) = grown(cluster, &case.layout().site, times) else { break };
        let batches = [case.global_batch(), case.global_batch().saturating_mul(times.into())];
        let batch = batches.into_iter().find(|&batch| nearest(leanest, &larger, batch).is_some());
        if let Some(point) = batch.and_then(|batch| nearest(workload, &larger, batch)) {
            let noun = if cluster.ranks_per_node().is_some() { "node" } else { "full node" };
            let (nodes, advice) = (counted(larger.nodes(), noun), advise(case, &point, in_full));
            return format!("no layout fits this cluster; on {nodes}, {advice}");
        }
    }
    "no layout fits, even on far more nodes; use a shorter `seq_len`, a smaller model or a larger GPU"
        .to_owned()
}

/// `request` with the order and the added communicators of `plan`.
fn like(plan: &Plan, request: Request) -> Request {
    let request = request.order(plan.mesh().axes().iter().map(|axis| axis.name()));
    let request =
        plan.added_views().fold(request, |request, (name, axes)| request.view(name, axes));
    let shared = plan.communicators().iter().filter(|planned| planned.label().is_none());
    let listed = shared.map(|planned| planned.axis().name());
    let request = listed.fold(request, Request::communicator);
    plan.dedicated().fold(request, |request, (label, axis)| request.dedicated(label, axis))
}

/// `times` as many nodes, each as full as the fullest, in domains as large as the largest.
fn grown(cluster: &Cluster, site: &Site, times: u32) -> Option<Cluster> {
    let builder = Cluster::builder().nodes(cluster.nodes().checked_mul(times)?);
    let mut builder = builder.ranks_per_node(site.node);
    if let Some(islands) = cluster.island_of_device() {
        builder = builder.island_of_device(islands.iter().copied());
    }
    let domain = cluster
        .nodes_per_domain()
        .or(cluster.domain_of(0).map(|_| site.domain.div_ceil(site.node)));
    domain.into_iter().fold(builder, ClusterBuilder::nodes_per_domain).build().ok()
}

/// A new kind of model parallelism is more work to adopt than a new setting, so it counts more.
fn distance(case: &Case<'_>, point: &Point) -> usize {
    let (old, new) = (case.layout(), &point.cut.layout);
    let degrees = old.degrees().into_iter().zip(new.degrees()).filter(|(old, new)| old != new);
    let settings = [
        old.strategy != new.strategy || (new.strategy.is_hybrid() && old.shard != new.shard),
        case.batch.micro != point.batch.micro,
        case.recompute != point.recompute,
    ];
    let added = |(old, _)| if old == 1 { 5 } else { 2 };
    degrees.map(added).sum::<usize>() + 2 * settings.into_iter().filter(|&changed| changed).count()
}

fn advise(case: &Case<'_>, point: &Point, in_full: bool) -> String {
    let (old, new, training) = (case.layout(), &point.cut.layout, case.training());
    let mut settings = Vec::new();
    let mut set = |key: &str, is_needed: bool, value: String| {
        settings.extend(is_needed.then(|| format!("`{key} = {value}`")));
    };
    set("strategy", in_full || old.strategy != new.strategy, format!("\"{}\"", new.strategy));
    let sizes = |it: &Layout| (it.strategy, it.shard, it.degrees(), it.site.world);
    set(
        "shard",
        new.strategy.is_hybrid() && (in_full || sizes(old) != sizes(new)),
        new.shard.to_string(),
    );
    let degrees = old.degrees().into_iter().zip(new.degrees());
    for (key, (old, new)) in ["pp", "cp", "tp", "ep"].into_iter().zip(degrees) {
        set(key, old != new || (in_full && new > 1), new.to_string());
    }
    let Batch { micro, accum } = point.batch;
    let (sequences, is_stated) = (point.batch.sequences(new.dp()), training.global_batch.is_some());
    set("global_batch", is_stated && sequences != case.global_batch(), sequences.to_string());
    set("micro_batch", in_full || case.batch.micro != micro, micro.to_string());
    let accumulates = !is_stated || training.grad_accum.is_some();
    set("grad_accum", accumulates && (in_full || case.batch.accum != accum), accum.to_string());
    set(
        "recompute",
        in_full || case.recompute != point.recompute,
        format!("\"{}\"", point.recompute),
    );
    let (memory, time) = (text::bytes(point.memory.total), text::seconds(point.step.seconds));
    match settings.is_empty() {
        true => format!("it needs {memory} and takes {time} a step"),
        false => {
            format!("set {}, which needs {memory} and takes {time} a step", settings.join(", "))
        }
    }
}
