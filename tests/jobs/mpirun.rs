//! Under Open MPI's mpirun, with real data.

use meshplan_tests::processes::{Ended, Process, command};
use serde_json::json;

use crate::{JOB_CHECK, assert_failed, axis, codes, meshplan, report};

/// Four ranks, dealt in turn to two pretend hosts.
fn start(options: &str, program: &str) -> Process {
    let ranks = ["a", "b", "a", "b"].map(|host| format!("-n 1 env NCCL_HOSTID={host} {program}"));
    Process::start(command(&format!("mpirun --oversubscribe {options} {}", ranks.join(" : "))))
}

fn cyclic(program: &str) -> [Ended; 1] {
    [start("", program).wait()]
}

#[test]
#[ignore = "needs Open MPI"]
fn data_is_verified_on_each_axis_through_either_store() {
    for store in ["", "--store mpi"] {
        let report = report(
            &cyclic(&format!("{} check {store} --sizes 4KiB,64KiB --format json", meshplan())),
            0,
        );
        assert_eq!(report["backend"], "mpi");
        for (name, ranks, hosts) in
            [("dp_shard", [1, 3], json!(["b"])), ("dp_replicate", [2, 3], json!(["a", "b"]))]
        {
            let (axis, group) = (axis(&report, name), &axis(&report, name)["groups"][1]);
            assert!(axis["verified"] == true && axis["busbw_gb_s"].as_f64() > Some(0.0), "{axis}");
            assert_eq!((&group["ranks"], &group["hosts"]), (&json!(ranks), &hosts));
        }
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn too_little_bandwidth_fails_the_job() {
    let check = format!("{} check --sizes 4KiB --min-busbw 10000 --format json", meshplan());
    assert!(codes(&report(&cyclic(&check), 1)).contains(&"low-bandwidth"));
}

/// mpirun would kill the survivors itself, so it is told to let them be.
#[test]
#[ignore = "needs Open MPI"]
fn a_rank_killed_at_each_step_is_named_by_the_survivors() {
    let (timeout, folder) = (4.0, tempfile::tempdir().unwrap());
    for step in ["join", "agree", "split", "prove", "step", "close"] {
        let program = format!(
            "HEARTBEAT_LIMIT=2 MESHPLAN_STORE=file:{} {JOB_CHECK} mpi {timeout} 2:{step}",
            folder.path().display()
        );
        let words = if ["join", "agree", "close"].contains(&step) {
            "rank 2 of 4 did not arrive"
        } else {
            "dead: rank 2 (a)"
        };
        // With ranks lost in the middle of its start-up, mpirun itself may never end.
        let ended = start("--enable-recovery", &program)
            .wait_or_until(|printed| printed.matches(" s: ").count() == 3);
        assert_failed(&[ended], 3, timeout, words);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0, "after {step}");
    }
}
