//! Under the real torchrun.

use meshplan_tests::{
    processes::{Ended, free_port, run_all},
    survivors::RunningJob,
};

use crate::{JOB_CHECK, axis, codes, lines, meshplan, report, rig};

/// One agent for each entry of `nodes`, which holds its variables, with two ranks each.
fn agents(nodes: &[&str], rendezvous: &str, program: &str) -> Vec<Ended> {
    let port = free_port();
    run_all(nodes.iter().enumerate().map(|(node, vars)| {
        let meeting = match rendezvous {
            "static" => format!("--node-rank {node} --master-addr 127.0.0.1 --master-port {port}"),
            _ => format!(
                "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1"
            ),
        };
        format!(
            "{vars} torchrun --nnodes {} --nproc-per-node 2 {meeting} --no-python {program}",
            nodes.len()
        )
    }))
}

const TWO_NODES: [&str; 2] = ["NCCL_HOSTID=a", "NCCL_HOSTID=b"];

#[test]
#[ignore = "needs torchrun"]
fn one_agent_with_either_of_its_stores_or_none() {
    let check = format!("{} check --backend none --format json", meshplan());
    for (vars, rendezvous) in [
        ("", "static"),
        ("USE_LIBUV=0", "static"),
        ("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "c10d"),
    ] {
        let report = report(&agents(&[vars], rendezvous, &check), 0);
        assert_eq!(
            (&report["launcher"], &axis(&report, "dp_shard")["size"]),
            (&"torchrun".into(), &2.into())
        );
    }
}

#[test]
#[ignore = "needs torchrun"]
fn with_no_back_end_it_says_that_no_data_moved() {
    let check = format!("{} check --strategy full --format json", meshplan());
    let report = report(&agents(&["MESHPLAN_NCCL_LIBRARY=/nowhere"], "static", &check), 1);
    assert_eq!(
        (codes(&report), &axis(&report, "dp_shard")["verified"]),
        (vec!["no-data-moved"], &false.into())
    );
}

#[test]
#[ignore = "needs torchrun"]
fn two_agents_are_as_many_nodes_as_the_ranks_report() {
    let check = format!("{} check --backend none --strategy full --format json", meshplan());
    let apart = report(&agents(&TWO_NODES, "static", &check), 0);
    assert_eq!(apart["cluster"], serde_json::json!({"world": 4, "nodes": 2, "hosts": ["a", "b"]}));
    let together = report(&agents(&["", ""], "c10d", &check), 0);
    assert_eq!(
        (&together["cluster"]["nodes"], codes(&together)),
        (&1.into(), vec!["node-count-differs"])
    );
}

/// The first attempt's rank 3 dies before it joins, so the others are killed in mid-meeting and
/// leave their keys in the store.
#[test]
#[ignore = "needs torchrun"]
fn an_elastic_restart_ignores_the_keys_left_behind() {
    let folder = tempfile::tempdir().unwrap();
    let (script, mark) = (folder.path().join("rank.sh"), folder.path().join("failed"));
    let text = format!(
        "if [ $RANK = 3 ] && mkdir {} 2>/dev/null; then sleep 2; exit 1; fi\nexec {JOB_CHECK} none 60\n",
        mark.display()
    );
    std::fs::write(&script, text).unwrap();
    let ended = agents(&TWO_NODES, "c10d", &format!("--max-restarts 3 sh {}", script.display()));
    assert!(mark.exists() && ended.iter().all(|agent| agent.code == Some(0)), "{ended:#?}");
    assert_eq!(lines(&ended), shard_pairs());
}

fn shard_pairs() -> [String; 4] {
    [(0, "0, 1"), (1, "0, 1"), (2, "2, 3"), (3, "2, 3")]
        .map(|(rank, group)| format!("rank {rank} ok: shards with {group} in domain None"))
}

fn on_rig(nodes: [&str; 2], rest: &str) -> Vec<Ended> {
    agents(&nodes, "static", &format!("env {} {JOB_CHECK} rig {rest}", rig()))
}

#[test]
#[ignore = "needs torchrun and the CPU rig"]
fn the_real_nccl_opens_two_by_two_from_two_roots() {
    let logs = tempfile::tempdir().unwrap();
    let logged =
        format!("NCCL_HOSTID=a NCCL_DEBUG=INFO NCCL_DEBUG_FILE={}/%p", logs.path().display());
    let ended = on_rig([&logged, "NCCL_HOSTID=b"], "120");
    assert_eq!(lines(&ended), shard_pairs(), "{ended:#?}");
    let log =
        std::fs::read_to_string(logs.path().read_dir().unwrap().next().unwrap().unwrap().path())
            .unwrap();
    assert!(log.contains("ncclCommInitRankScalable"), "{log}");
}

#[test]
#[ignore = "needs torchrun and the CPU rig"]
fn different_nccl_settings_are_caught_before_nccl_starts() {
    let ended = on_rig(["NCCL_HOSTID=a NCCL_ALGO=Ring", "NCCL_HOSTID=b"], "120");
    let words = "`NCCL_ALGO`: Ring on ranks 0-1 (a); unset on ranks 2-3 (b)";
    // torchrun kills an agent's other rank as soon as one has failed.
    assert!(
        ended.iter().all(|agent| agent.code == Some(1) && agent.stdout.contains(words)),
        "{ended:#?}"
    );
}

#[test]
#[ignore = "needs torchrun and the CPU rig"]
fn nodes_of_one_nvlink_fabric_shard_together() {
    let rig = rig();
    let program = format!("env {rig} STANDIN_CLIQUE=7 {JOB_CHECK} none 60");
    let ended = agents(&TWO_NODES, "static", &program);
    assert_eq!(
        lines(&ended),
        [0, 1, 2, 3]
            .map(|rank| format!("rank {rank} ok: shards with 0, 1, 2, 3 in domain Some(0)"))
    );
}

/// Each rank is Python with a process group on `MASTER_PORT`, and joins a job before or
/// after it has made that.
#[test]
#[ignore = "needs torchrun"]
fn the_port_is_shared_with_pytorch_whichever_comes_first() {
    let script = tempfile::NamedTempFile::new().unwrap();
    let text = "import subprocess, sys, torch.distributed as dist
order, *program = sys.argv[1:]
if order == 'pytorch-first':
    dist.init_process_group('gloo')
    subprocess.run(program, check=True)
else:
    meshplan = subprocess.Popen(program, stdout=subprocess.PIPE, text=True)
    assert 'joined' in meshplan.stdout.readline()
    dist.init_process_group('gloo')
    meshplan.kill()
dist.barrier()
";
    std::fs::write(&script, text).unwrap();
    for (order, steps) in [("pytorch-first", 3), ("meshplan-first", 1_000_000_000)] {
        let place = format!("WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={}", free_port());
        let program = format!("{} {order} {JOB_CHECK} none 60", script.path().display());
        let variables = format!("{place} STEPS={steps} SAY_JOINED=1 GLOO_SOCKET_IFNAME=lo");
        let ended = run_all(
            (0..3)
                .map(|rank| format!("RANK={rank} {variables} {} {program}", python_of_torchrun())),
        );
        assert!(ended.iter().all(|rank| rank.code == Some(0)), "{order}: {ended:#?}");
        assert!(
            ended.iter().all(|rank| !rank.stderr.contains("client failed")),
            "{order}: {ended:#?}"
        );
    }
}

fn python_of_torchrun() -> String {
    let path = std::env::var_os("PATH").unwrap();
    let folder = std::env::split_paths(&path).find(|folder| folder.join("torchrun").exists());
    folder.unwrap().join("python3").display().to_string()
}

#[test]
#[ignore = "needs torchrun"]
fn virtual_local_ranks_give_the_usual_plan() {
    let visible = |node| format!("NCCL_HOSTID={node} CUDA_VISIBLE_DEVICES=0,1");
    let plan = format!("--virtual-local-rank {} plan --from-env --format json", meshplan());
    let ended = agents(&[&visible("a"), &visible("b")], "static", &plan);
    assert!(ended.iter().all(|agent| agent.code == Some(0)), "{ended:#?}");
}

/// torchrun stops its own ranks when one dies, but leaves the other agents' alone.
#[test]
#[ignore = "needs torchrun and the CPU rig"]
fn the_other_agents_ranks_go_on_when_the_node_of_torchruns_store_dies() {
    let port = free_port();
    let agent = |variables: &str, node| {
        format!(
            "NCCL_HOSTID=node{node} torchrun --nnodes 3 --nproc-per-node 2 --node-rank {node} \
             --master-addr 127.0.0.1 --master-port {port} --max-restarts 0 --no-python \
             env {} {variables} {JOB_CHECK} nccl 600",
            rig()
        )
    };
    let limit = std::time::Duration::from_secs(4);
    let job =
        RunningJob::start(6, limit, |variables| (0..3).map(|it| agent(variables, it)).collect());
    job.signal(&[0, 1], libc::SIGKILL);
    job.wait_until_these_go_on(&[2, 3, 4, 5]);
    job.finish(&[2, 3, 4, 5]);
}
