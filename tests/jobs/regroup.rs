//! Nodes of a 3 × 2 job are killed, frozen and cut off, and the others go on.

use std::time::Duration;

use libc::{SIGCONT, SIGKILL, SIGSTOP};
use meshplan_tests::{processes::free_port, survivors::RunningJob};

use crate::{JOB_CHECK, namespaces::Hosts, rig};

const LIMIT: Duration = Duration::from_secs(4);
const EXCLUDED: &str = "the job goes on without";

/// The ranks of `node`, and the others.
fn split(node: u32) -> (Vec<u32>, Vec<u32>) {
    (0..6).partition(|rank| rank / 2 == node)
}

fn kill_and_freeze_each_node(start: impl Fn(u32) -> RunningJob) {
    for (node, signal) in (0..3).flat_map(|node| [(node, SIGKILL), (node, SIGSTOP)]) {
        let (job, (victims, survivors)) = (start(node), split(node));
        job.signal(&victims, signal);
        job.wait_until_these_go_on(&survivors);
        for &rank in &survivors {
            let dead = job.wait_for(rank, "has lost ");
            let expected = [
                format!("{victims:?}:"),
                format!("[{}]:", victims[0]),
                format!("[{}]:", victims[1]),
            ];
            assert!(expected.iter().any(|start| dead.starts_with(start)), "node {node}: {dead}");
        }
        if signal == SIGSTOP {
            job.signal(&victims, SIGCONT);
            victims.iter().for_each(|&rank| _ = job.wait_for(rank, EXCLUDED));
        }
        job.finish(&survivors);
    }
}

/// Each rank's variables and program, for one `mpirun`.
fn under_open_mpi(store: &str, variables: &str) -> Vec<String> {
    let rank = |rank| {
        format!("-n 1 env {variables} {store} NCCL_HOSTID=node{} {JOB_CHECK} mpi 600", rank / 2)
    };
    let ranks = Vec::from_iter((0..6).map(rank)).join(" : ");
    vec![format!("mpirun --oversubscribe --enable-recovery {ranks}")]
}

#[test]
#[ignore = "needs the CPU rig"]
fn on_nccl_with_the_store_on_rank_0() {
    kill_and_freeze_each_node(|_| RunningJob::on_rig(&rig(), JOB_CHECK, 3, 0, LIMIT));
}

#[test]
#[ignore = "needs the CPU rig"]
fn on_nccl_with_the_store_on_the_second_rank_of_the_lost_node() {
    kill_and_freeze_each_node(|node| RunningJob::on_rig(&rig(), JOB_CHECK, 3, 2 * node + 1, LIMIT));
}

#[test]
#[ignore = "needs Open MPI"]
fn on_mpi() {
    kill_and_freeze_each_node(|_| {
        let store = format!("MASTER_ADDR=127.0.0.1 MASTER_PORT={}", free_port());
        RunningJob::start(6, LIMIT, |variables| under_open_mpi(&store, variables))
    });
}

#[test]
#[ignore = "needs Open MPI"]
fn with_a_folder_one_replica_goes_on_alone() {
    let folder = tempfile::tempdir().unwrap();
    let store = format!("MESHPLAN_STORE=file:{}", folder.path().display());
    let job = RunningJob::start(6, LIMIT, |variables| under_open_mpi(&store, variables));
    job.signal(&[0, 1, 2], SIGKILL);
    job.wait_until_these_go_on(&[4, 5]);
    job.wait_for(3, EXCLUDED);
    job.finish(&[4, 5]);
}

#[test]
#[ignore = "needs the CPU rig"]
fn another_node_dies_during_the_regrouping() {
    // The second is the one that would coordinate, and then host the store.
    for pause in [0, 300, 900] {
        let job = RunningJob::on_rig(&rig(), JOB_CHECK, 5, 0, LIMIT);
        job.signal(&[0, 1], SIGKILL);
        job.wait_for(4, "has lost ");
        std::thread::sleep(Duration::from_millis(pause));
        job.signal(&[2, 3], SIGKILL);
        job.wait_until_these_go_on(&[4, 5, 6, 7, 8, 9]);
        job.finish(&[4, 5, 6, 7, 8, 9]);
    }
}

#[test]
#[ignore = "needs the CPU rig"]
fn one_of_two_nodes_cannot_tell_a_death_from_a_partition() {
    let job = RunningJob::on_rig(&rig(), JOB_CHECK, 2, 0, LIMIT);
    job.signal(&[2, 3], SIGKILL);
    for rank in [0, 1] {
        job.wait_for(rank, "the mesh has lost ranks 2-3, which make up half of its 2 nodes");
    }
}

#[test]
#[ignore = "needs the CPU rig and namespaces"]
fn with_the_cable_cut_only_the_larger_side_goes_on() {
    // The store is on the second host, which has the first node in one case and the others in the next.
    for hosts_of_nodes in [[1, 0, 0], [0, 1, 1]] {
        let hosts = Hosts::new();
        let line = |variables: &str, rank: usize| {
            let line = format!(
                "{} NCCL_SOCKET_IFNAME=cable {variables} RANK={rank} WORLD_SIZE=6 LOCAL_RANK={} \
                 NCCL_HOSTID=node{} MASTER_ADDR=10.7.0.2 MASTER_PORT=29500 {JOB_CHECK} nccl 600",
                rig(),
                rank % 2,
                rank / 2
            );
            hosts.on(hosts_of_nodes[rank / 2], &line)
        };
        let job =
            RunningJob::start(6, LIMIT, |variables| (0..6).map(|it| line(variables, it)).collect());
        hosts.cut_cable();
        job.wait_until_these_go_on(&[2, 3, 4, 5]);
        for rank in [0, 1] {
            job.wait_for(rank, "they may only be cut off");
        }
        job.finish(&[2, 3, 4, 5]);
    }
}
