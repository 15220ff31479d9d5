//! Known layouts and what they must give.

use meshplan_mesh::{
    Cluster, ClusterBuilder, Mesh, Plan, Rank, Request, Scope, Severity, Strategy,
};

use crate::{groups, hybrid, on_eights, plan, uneven};

fn replicate_by_shard(plan: &Plan) -> [u32; 2] {
    ["dp_replicate", "dp_shard"].map(|name| plan.axis(name).unwrap().size())
}

fn codes(plan: &Plan) -> Vec<&'static str> {
    plan.findings().iter().map(|finding| finding.code()).collect()
}

fn opened(plan: &Plan) -> Vec<&str> {
    plan.communicators().iter().map(|planned| planned.name()).collect()
}

fn refusal(cluster: ClusterBuilder) -> String {
    cluster.build().and_then(|cluster| hybrid().resolve(&cluster)).unwrap_err().to_string()
}

#[test]
fn one_rank_needs_no_communicator() {
    let plan = plan(on_eights(1), hybrid().dedicated("scatter", "dp_shard"));
    assert_eq!(replicate_by_shard(&plan), [1, 1]);
    assert!(plan.communicators().is_empty());
}

#[test]
fn two_ranks_on_eight_devices_are_full_sharding() {
    let plan = plan(on_eights(2), hybrid());
    assert_eq!(replicate_by_shard(&plan), [1, 2]);
    assert_eq!(codes(&plan), ["hybrid-is-full", "idle-devices"]);
    assert_eq!(plan.findings()[0].severity(), Severity::Note);
}

#[test]
fn four_ranks_on_two_nodes_are_two_by_two() {
    let plan = plan(on_eights(4).nodes(2), hybrid());
    assert_eq!(groups(plan.axis("dp_shard").unwrap()), [[0, 1], [2, 3]]);
    assert_eq!(groups(plan.axis("dp_replicate").unwrap()), [[0, 2], [1, 3]]);
}

#[test]
fn sixteen_ranks_fill_two_nodes() {
    let plan = plan(on_eights(16), hybrid());
    assert_eq!(replicate_by_shard(&plan), [2, 8]);
    assert!(plan.findings().is_empty());
}

#[test]
fn sixteen_ranks_do_not_fit_one_node() {
    assert!(refusal(on_eights(16).nodes(1)).contains("16 ranks on 8 devices"));
}

#[test]
fn twelve_ranks_are_ambiguous() {
    let message = refusal(on_eights(12));
    assert!(message.contains("8 + 4") && message.contains("6 + 6"), "{message}");
}

#[test]
fn uneven_hosts_shard_by_their_common_divisor() {
    let plan = plan(uneven(&[8, 4]).devices_per_node(8), hybrid());
    assert_eq!(replicate_by_shard(&plan), [3, 4]);
    assert_eq!(codes(&plan), ["uneven-nodes", "idle-devices"]);
    assert_eq!(plan.findings()[0].severity(), Severity::Warning);
}

#[test]
fn cyclic_hosts_keep_shard_groups_on_a_node() {
    let plan = plan(Cluster::builder().hosts(["a", "b", "a", "b"]).devices_per_node(8), hybrid());
    assert_eq!(groups(plan.axis("dp_shard").unwrap()), [[0, 2], [1, 3]]);
    assert_eq!(groups(plan.axis("dp").unwrap()), [[0, 2, 1, 3]]);
}

#[test]
fn hosts_with_no_useful_divisor_offer_ranks_to_drop() {
    let message = refusal(uneven(&[8, 7]));
    assert!(message.contains("drop rank 7 to shard over 7"), "{message}");
    assert!(message.contains("`strategy = \"full\"`"), "{message}");
    assert!(refusal(uneven(&[8, 8, 8, 8, 7])).contains("drop ranks 7, 15, 23, 31 to shard over 7"));
    assert!(refusal(uneven(&[8, 8, 8, 3])).contains("drop ranks 24-26 to shard over 8"));
    let with_stages =
        hybrid().pp(3).resolve(&uneven(&[8, 7]).build().unwrap()).unwrap_err().to_string();
    assert!(with_stages.contains("drop ranks 12-14 to shard over 4"), "{with_stages}");
    assert_eq!(replicate_by_shard(&plan(uneven(&[8, 7]), hybrid().shard(5))), [3, 5]);
    assert_eq!(replicate_by_shard(&plan(uneven(&[8, 7]), Request::new(Strategy::Full))), [1, 15]);
}

#[test]
fn the_default_shard_size_is_what_the_other_axes_leave() {
    let shape = |world, request| replicate_by_shard(&plan(on_eights(world), request));
    assert_eq!(shape(32, hybrid().tp(2).cp(2)), [4, 2]);
    assert_eq!(shape(24, hybrid().pp(2)), [3, 4]);
    assert_eq!(shape(32, hybrid().tp(16)), [2, 1]);
    assert_eq!(shape(32, hybrid().replicate(2)), [2, 16]);
    assert_eq!(shape(32, hybrid().pp(2).order(["dp", "pp"])), [4, 4]);
}

#[test]
fn each_strategy_has_its_shape() {
    for (name, shape) in [
        ("HSDP", [2, 8]),
        ("_HYBRID_SHARD_ZERO2", [2, 8]),
        ("fsdp", [1, 16]),
        ("SHARD_GRAD_OP", [1, 16]),
        ("ZeRO-1", [1, 16]),
        ("ddp", [16, 1]),
    ] {
        let strategy: Strategy = name.parse().unwrap();
        assert_eq!(strategy.name().parse(), Ok(strategy));
        assert_eq!(
            replicate_by_shard(&plan(on_eights(16), Request::new(strategy))),
            shape,
            "{name}"
        );
    }
}

#[test]
fn shard_groups_fill_an_nvlink_domain() {
    let racks = Cluster::builder().nodes(36).devices_per_node(4).nodes_per_domain(18);
    let racks = plan(racks, hybrid());
    assert_eq!(replicate_by_shard(&racks), [2, 72]);
    assert_eq!(racks.cluster().scope(racks.axis("dp_shard").unwrap()), Scope::IntraDomain);
    assert!(racks.findings().is_empty());

    let mixed =
        plan(Cluster::builder().nodes(4).ranks_per_node(1).domain_of_node([7, 9, 7, 9]), hybrid());
    assert_eq!(groups(mixed.axis("dp_shard").unwrap()), [[0, 2], [1, 3]]);
    assert_eq!(codes(&plan(on_eights(24).nodes_per_domain(2), hybrid())), ["uneven-domains"]);
}

#[test]
fn doubtful_layouts_get_findings() {
    let found = |cluster, request| codes(&plan(cluster, request));
    assert_eq!(found(on_eights(32), hybrid().shard(16)), ["shard-crosses-nodes"]);
    assert_eq!(found(on_eights(16), hybrid().shard(1)), ["shard-size-one"]);
    assert_eq!(found(on_eights(16), hybrid().shard(1).cp(8)), [""; 0]);
    assert_eq!(
        found(on_eights(32), Request::new(Strategy::Replicate).tp(16)),
        ["tp-crosses-nodes"]
    );
    let fallback = || Cluster::builder().world(16).assume_devices_per_node(8);
    assert_eq!(found(fallback(), hybrid()), ["assumed-devices"]);
    assert_eq!(found(fallback().nodes(4), hybrid()), [""; 0]);
    assert_eq!(found(on_eights(16).assume_placement(), hybrid()), ["assumed-placement"]);
}

#[test]
fn hybrid_is_offered_only_where_it_helps() {
    let fix = |cluster, tp| {
        plan(cluster, Request::new(Strategy::Full).tp(tp))
            .findings()
            .pop()
            .unwrap()
            .fix()
            .to_owned()
    };
    assert!(fix(on_eights(16), 2).contains("strategy = \"hybrid\""));
    assert!(fix(on_eights(16), 8).starts_with("hybrid sharding would not"));
    assert!(fix(uneven(&[8, 7]), 1).starts_with("hybrid sharding would not"));
}

#[test]
fn gradients_reduce_over_every_replica_even_at_shard_size_one() {
    let sizes = |groups: &meshplan_mesh::GradientGroups| {
        [groups.scatter(), groups.replicas(), groups.all()].map(|axis| axis.size())
    };
    let unsharded = plan(on_eights(16), hybrid().shard(1));
    assert_eq!(sizes(unsharded.dense_gradients().unwrap()), [1, 16, 16]);

    let ddp = plan(on_eights(16), Request::new(Strategy::Replicate).cp(2).tp(2));
    assert_eq!(sizes(ddp.dense_gradients().unwrap()), [1, 8, 8]);
    assert_eq!(ddp.expert_gradients(), ddp.dense_gradients());

    let experts = plan(on_eights(16), hybrid().tp(2).ep(8));
    assert_eq!(sizes(experts.dense_gradients().unwrap()), [4, 2, 8]);
    assert_eq!(sizes(experts.expert_gradients().unwrap()), [1, 2, 2]);
    assert_eq!(groups(experts.expert_gradients().unwrap().all())[3], [3, 11]);
}

#[test]
fn equal_groups_share_a_communicator() {
    assert_eq!(opened(&plan(on_eights(8), hybrid())), ["world"]);
    assert_eq!(opened(&plan(on_eights(16), hybrid().ep(8))), ["world", "dp_replicate", "dp_shard"]);

    let request = hybrid().tp(2).dedicated("scatter", "dp_shard");
    let unlisted = plan(on_eights(16), request.clone());
    assert_eq!(opened(&unlisted), ["world", "dp_replicate", "dp_shard", "tp", "scatter"]);
    assert_eq!(unlisted.communicator_of(unlisted.axis("dp_shard_cp").unwrap()), Some(2));
    assert_eq!(unlisted.communicator_of(unlisted.axis("loss").unwrap()), None);
    let listed = plan(on_eights(16), request.communicator("loss"));
    assert_eq!(listed.communicator_of(listed.axis("dp").unwrap()), Some(4));
    assert_ne!(listed.fingerprint(), unlisted.fingerprint());
}

#[test]
fn the_fingerprint_follows_the_layout_and_not_the_words() {
    let of = |cluster, request| plan(cluster, request).fingerprint();
    let hosts = |names: [&str; 4]| Cluster::builder().hosts(names);
    let usual = of(on_eights(4).nodes(2), hybrid());
    assert_eq!(usual, of(hosts(["y", "y", "x", "x"]), hybrid().replicate(2)));
    assert_eq!(usual, of(on_eights(4).nodes(2), hybrid().megatron_order("tp-cp-ep-dp-pp")));
    assert_eq!(usual, of(on_eights(4).nodes(2), hybrid().order(["dp"])));
    assert_ne!(usual, of(hosts(["x", "y", "x", "y"]), hybrid()));
    assert_ne!(usual, of(on_eights(4).nodes(2), Request::new(Strategy::HybridZero2)));
    assert_ne!(usual, of(on_eights(4).nodes(2), hybrid().ep(2)));
}

#[test]
fn megatron_orders_move_the_standard_axes() {
    let plan =
        plan(on_eights(8), Request::new(Strategy::Zero1).tp(2).pp(2).megatron_order("tp-pp-dp"));
    assert_eq!(groups(plan.axis("pp").unwrap()), [[0, 2], [1, 3], [4, 6], [5, 7]]);
    assert_eq!(groups(plan.axis("dp").unwrap()), [[0, 4], [1, 5], [2, 6], [3, 7]]);
}

#[test]
fn a_submesh_axis_keeps_its_group_name_until_it_is_planned_alone() {
    let mesh = Mesh::new([("pp", 2), ("tp", 4)]).unwrap();
    let stage = mesh.submesh(["tp"], Rank(6)).unwrap();
    assert_eq!(stage.axis("tp"), mesh.axis("tp"));
    assert!(!stage.contains(Rank(3)));

    let alone = plan(on_eights(8), Request::from_mesh(stage));
    assert_eq!(groups(alone.axis("tp").unwrap()), [[4, 5, 6, 7]]);
    assert_eq!(alone.axis("tp").unwrap().split(Rank(3)), None);
    assert_eq!(codes(&alone), ["idle-ranks"]);
}

#[test]
fn meshes_and_plans_cross_threads() {
    let plan = plan(on_eights(16), hybrid());
    let fingerprint = std::thread::scope(|scope| scope.spawn(|| plan.fingerprint()).join());
    assert_eq!(fingerprint.unwrap(), plan.fingerprint());
}
