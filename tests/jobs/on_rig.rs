//! Whole jobs on the real NCCL, which `cargo xtask test-nccl` runs on the CPU rig.

use meshplan_tests::processes::{Ended, run_all};
use serde_json::Value;

use crate::{JOB_CHECK, axis, lines, meshplan, report, rig};

/// Runs `program` on four ranks, with two on each node unless `variables` says otherwise.
fn four_ranks(variables: impl Fn(u32) -> String, program: &str) -> Vec<Ended> {
    let store = tempfile::tempdir().unwrap();
    run_all((0..4).map(|rank| {
        format!(
            "{} MESHPLAN_STORE=file:{} RANK={rank} WORLD_SIZE=4 LOCAL_RANK={} NCCL_HOSTID=node{} {} {program}",
            rig(),
            store.path().display(),
            rank % 2,
            rank / 2,
            variables(rank),
        )
    }))
}

#[test]
#[ignore = "needs the CPU rig"]
fn check_verifies_every_axis() {
    let check = format!("{} check --backend nccl --sizes 1KiB,64KiB --format json", meshplan());
    let report = report(&four_ranks(|_| String::new(), &check), 0);
    assert_eq!(report["backend"], "nccl");
    for (name, scope) in [("dp_shard", "intra_node"), ("dp_replicate", "inter_node")] {
        let axis = axis(&report, name);
        assert!(axis["verified"] == true && axis["scope"] == scope, "{axis}");
    }
}

#[test]
#[ignore = "needs the CPU rig"]
fn train_gives_the_losses_of_threads() {
    let train = format!("{} train --steps 4 --grad-accum 2 --format json", meshplan());
    let on_nccl = report(&four_ranks(|_| String::new(), &format!("{train} --backend nccl")), 0);
    let on_threads = report(&run_all([format!("{train} --hosts a,a,b,b --backend threads")]), 0);
    assert_eq!(on_nccl["backend"], "nccl");
    let losses =
        |report: &Value| serde_json::from_value::<Vec<f64>>(report["losses"].clone()).unwrap();
    assert_eq!(losses(&on_nccl).len(), 4);
    assert_eq!(losses(&on_nccl), losses(&on_threads));
}

#[test]
#[ignore = "needs the CPU rig"]
fn join_finds_devices_in_an_order_that_nvls_gets_wrong() {
    let join = |variables: &str, devices: &str| {
        let on_one_node = |rank| format!("NCCL_HOSTID=a LOCAL_RANK={rank} {variables}");
        let ended = four_ranks(on_one_node, &format!("{JOB_CHECK} findings {devices}"));
        assert!(ended.iter().all(|rank| rank.code == Some(0)), "{ended:#?}");
        assert!(ended.iter().all(|rank| rank.stdout == ended[0].stdout), "{ended:#?}");
        ended[0].stdout.clone()
    };
    let rotated = "CUDA_VISIBLE_DEVICES=1,2,3,0";
    let printed = join(rotated, "");
    let minor: u32 = printed.lines().next().unwrap().parse().unwrap();
    let finding = "nvls-rank-order: on the node of ranks 0-3, a node's ranks use GPUs 1,2,3,0";
    // Older releases never gather with NVLS.
    assert_eq!(printed.contains(finding), minor >= 22, "{printed}");
    if minor < 22 {
        return;
    }
    assert_eq!(join("", "1,2,3,0"), printed);

    // NCCL accepts the workaround that is advised, and the finding then goes.
    let algorithms = if minor >= 24 { "allgather:^NVLS;reducescatter:^NVLS" } else { "^NVLS" };
    assert!(printed.replace('"', "").contains(&format!("set NCCL_ALGO={algorithms}")), "{printed}");
    assert_eq!(join(&format!("{rotated} NCCL_ALGO={algorithms}"), ""), format!("{minor}\n"));
}

#[test]
#[ignore = "needs the CPU rig"]
fn domains_follow_nccls_variables() {
    let shards_of_rank_0 = |variables: &dyn Fn(u32) -> String| {
        let on_fabric = |rank| format!("STANDIN_CLIQUE=7 {}", variables(rank / 2));
        let ended = four_ranks(on_fabric, &format!("{JOB_CHECK} none 60"));
        lines(&ended)[0].strip_prefix("rank 0 ok: shards with ").unwrap().to_owned()
    };
    let (together, apart) = ("0, 1, 2, 3 in domain Some(0)", "0, 1 in domain None");
    assert_eq!(shards_of_rank_0(&|node| format!("STANDIN_RACK={node}")), together);
    let by_rack = "NCCL_MNNVL_CLIQUE_ID=-2";
    assert_eq!(shards_of_rank_0(&|node| format!("{by_rack} STANDIN_RACK={node}")), apart);
    assert_eq!(shards_of_rank_0(&|_| format!("{by_rack} STANDIN_RACK=5")), together);
    assert_eq!(shards_of_rank_0(&|node| format!("NCCL_MNNVL_UUID={}", node + 1)), apart);
}
