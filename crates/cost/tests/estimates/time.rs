//! Traffic and step time.

use mesh::{Cluster, Request};
use meshplan_cost::{
    Collective::{self, AllGather, AllReduce, AllToAll, ReduceScatter, Send},
    Estimate, GradSync, Hardware, Measurement, Model, Recompute, ReshardAfterForward, Training,
    Workload,
};

use crate::{estimate, h100, llama, request, workload};

const PARAMS: u64 = 8_030_261_248;

#[track_caller]
fn sent(estimate: &Estimate, axis: &str, collective: Collective) -> (u64, u64) {
    let mut rows = estimate.traffic.iter();
    let row = rows.find(|row| (row.axis, row.collective) == (axis, collective)).unwrap();
    (row.count, row.bytes)
}

#[test]
fn hybrid_gathers_twice_scatters_once_and_reduces_a_shard() {
    let training =
        Training::new(512).grad_accum(3).reshard_after_forward(ReshardAfterForward::Always);
    let step = llama(training, 2, request("hybrid"));
    assert_eq!(sent(&step, "dp_shard", AllGather), (3 * 66, 3 * 4 * PARAMS));
    assert_eq!(sent(&step, "dp_shard", ReduceScatter), (3 * 33, 3 * 2 * PARAMS));
    assert_eq!(sent(&step, "dp_replicate", AllReduce), (33, 2 * PARAMS / 8));
    let eager = llama(training.grad_sync(GradSync::Every), 2, request("hybrid"));
    assert_eq!(sent(&eager, "dp_replicate", AllReduce).0, 3 * 33);
    assert_eq!(
        llama(training, 1, request("hybrid")).traffic.len(),
        2,
        "one replica reduces nothing"
    );
}

#[test]
fn each_model_axis_has_its_traffic() {
    let (training, residual) = (Training::new(4096).grad_accum(4), 4096 * 4096 * 2);
    let step = llama(training, 1, request("replicate").tp(8));
    assert_eq!(sent(&step, "tp", ReduceScatter), (4 * 130, 4 * 130 * residual));
    let step = llama(training.recompute(Recompute::Full), 1, request("replicate").tp(8));
    assert_eq!(sent(&step, "tp", AllGather).0, 4 * (6 * 32 + 2));
    let step = llama(training, 1, request("replicate").pp(4).tp(2));
    assert_eq!(sent(&step, "pp", Send), (4, 4 * residual / 2));
    let step = llama(training, 1, request("full").cp(4));
    assert_eq!(sent(&step, "cp", ReduceScatter), (4 * 32, 4 * 32 * 4096 * 2 * 1024 * 2));
    assert_eq!(sent(&step, "dp_shard_cp", ReduceScatter).1, 4 * 2 * PARAMS);
    let step = estimate(&workload("mixtral-8x7b", training), 4, request("full").ep(8));
    assert_eq!(sent(&step, "ep", AllToAll), (4 * 4 * 32, 4 * 4 * 32 * 2 * residual));
    assert_eq!(sent(&step, "edp_shard", ReduceScatter).0, 4 * 32);
}

fn seconds_over(axis: &str, hardware: Hardware, cluster: &Cluster, request: Request) -> f64 {
    let workload =
        Workload::new(Model::preset("llama3-70b").unwrap(), Training::new(512), hardware);
    let estimate = workload.unwrap().estimate(&request.resolve(cluster).unwrap()).unwrap();
    let rows = estimate.traffic.iter().filter(|row| row.axis == axis);
    rows.map(|row| row.seconds).sum()
}

#[test]
fn the_groups_of_a_node_share_its_nics() {
    let time =
        |request| seconds_over("dp_shard", h100().network_gbps(100.0), &crate::nodes(8), request);
    // Eight groups each send an eighth, through an eighth of the NICs.
    let ratio = time(request("full").tp(8)) / time(request("full"));
    assert!((0.85..0.92).contains(&ratio), "{ratio}");
}

#[test]
fn latency_grows_with_the_group_so_hybrid_wins_at_scale() {
    let gain = |count| {
        let seconds = |strategy| llama(Training::new(4096), count, request(strategy)).step.seconds;
        seconds("full") / seconds("hybrid")
    };
    assert_eq!(gain(1), 1.0);
    assert!((gain(4) - 1.0).abs() < 0.05 && gain(64) > 1.1, "{} {}", gain(4), gain(64));
}

#[test]
fn domains_and_islands_set_the_link() {
    let time = |cluster: mesh::ClusterBuilder, shard| {
        let cluster = cluster.nodes(4).ranks_per_node(4).build().unwrap();
        seconds_over("dp_shard", h100(), &cluster, request("hybrid").shard(shard))
    };
    let (plain, paired) = (Cluster::builder, || Cluster::builder().island_of_device([0, 0, 1, 1]));
    assert!(time(plain().nodes_per_domain(4), 16) < 0.6 * time(plain(), 16));
    assert_eq!(time(paired(), 2), time(plain(), 2));
    assert!(time(paired(), 4) > 10.0 * time(plain(), 4));
}

#[test]
fn a_measurement_is_what_the_model_then_gives() {
    // The 70B model's buffers are large enough for latency not to matter.
    let bytes = 2.0 * Model::preset("llama3-70b").unwrap().params() as f64;
    let busbw = |axis, test, request, moved: f64| {
        moved / seconds_over(axis, h100().measured(test), &crate::nodes(4), request) / 1e9
    };
    let near = |got: f64, wanted: f64| assert!((got / wanted - 1.0).abs() < 0.03, "{got}");
    let within = Measurement::new(AllGather, 8, 1, 50.0);
    near(busbw("dp_shard", within, request("hybrid"), 3.0 * bytes * 7.0 / 8.0), 50.0);
    let across = Measurement::new(AllGather, 32, 4, 10.0);
    near(busbw("dp_shard", across, request("full"), 3.0 * bytes * 31.0 / 32.0), 10.0);
    let rails = Measurement::new(AllReduce, 4, 4, 2.0).groups(8);
    near(busbw("dp_replicate", rails, request("hybrid"), bytes / 8.0 * 1.5), 2.0);
}

#[test]
fn the_bubble_shrinks_with_micro_batches_and_virtual_stages() {
    let bubble = |training: Training| {
        let step =
            estimate(&workload("llama2-70b", training), 8, request("zero1").pp(8).tp(8)).step;
        step.bubble / (step.seconds - step.bubble)
    };
    let plain = Training::new(4096);
    for (training, textbook) in [
        (plain.grad_accum(8), 7.0 / 8.0),
        (plain.grad_accum(64), 7.0 / 64.0),
        (plain.grad_accum(8).virtual_stages(2), 7.0 / 16.0),
    ] {
        assert!((bubble(training) / textbook - 1.0).abs() < 0.1, "{}", bubble(training));
    }
}

#[test]
fn recompute_costs_a_forward_pass_and_freezing_saves_one() {
    let compute = |training| llama(training, 1, request("full")).step.compute;
    let plain = Training::new(2048).micro_batch(8);
    let full = compute(plain.recompute(Recompute::Full)) / compute(plain);
    let frozen = compute(plain.trainable(0.001)) / compute(plain);
    assert!((1.25..1.34).contains(&full) && (0.66..0.8).contains(&frozen), "{full} {frozen}");
}

#[test]
fn experts_are_priced_where_the_order_puts_them() {
    let mixtral = crate::workload("mixtral-8x7b", Training::new(4096));
    let all_to_all = |request| {
        let traffic = crate::estimate(&mixtral, 2, request).traffic;
        traffic.iter().find(|row| row.axis == "ep").unwrap().seconds
    };
    // Either way an expert group is two neighbours.
    let usual = request("full").tp(2).ep(2);
    assert_eq!(all_to_all(usual.clone().order(["tp", "dp"])), all_to_all(usual));
}
