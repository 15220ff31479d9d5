//! Jobs that are large enough for races to show, again and again, beside a busy loop on every core.
//! `RUNS` says how often.

use std::{
    env, fs, thread,
    time::{Duration, Instant},
};

use meshplan_tests::{
    processes::{Ended, Process, command, free_port, run_all},
    relay::connect,
};

use crate::meshplan;

/// No healthy run comes near it.
const TIMEOUT: Duration = Duration::from_secs(60);

fn again_and_again(run: impl Fn()) {
    let cores = thread::available_parallelism().unwrap().get();
    let _busy_loops =
        Vec::from_iter((0..cores).map(|_| Process::start(command("sha1sum /dev/zero"))));
    for _ in 0..env::var("RUNS").map_or(50, |runs| runs.parse().unwrap()) {
        let start = Instant::now();
        run();
        assert!(start.elapsed() < TIMEOUT, "a rank waited out its timeout");
    }
}

fn check() -> String {
    format!("{} check --backend none --timeout {}", meshplan(), TIMEOUT.as_secs())
}

/// Starts the last rank first, so that it hosts the store.
fn ranks(world: u32, program: impl Fn(u32) -> String) -> Vec<Ended> {
    let port = free_port();
    let line = |rank| {
        let place = format!("MASTER_ADDR=127.0.0.1 MASTER_PORT={port}");
        format!("RANK={rank} WORLD_SIZE={world} {place} {}", program(rank))
    };
    let host = Process::start(command(&line(world - 1)));
    drop(connect(&format!("127.0.0.1:{port}")));
    let mut ended = run_all((0..world - 1).map(line));
    ended.push(host.wait());
    ended
}

#[track_caller]
fn assert_all_end_with(ended: &[Ended], code: i32) {
    let other = ended.iter().find(|rank| rank.code != Some(code));
    assert!(other.is_none(), "{other:#?}");
}

#[test]
#[ignore = "takes minutes"]
fn a_healthy_job_of_128_ranks_agrees() {
    again_and_again(|| assert_all_end_with(&ranks(128, |_| check()), 0));
}

#[test]
#[ignore = "takes minutes, and needs PyTorch"]
fn a_healthy_job_of_128_ranks_agrees_on_pytorchs_store() {
    again_and_again(|| {
        let meeting = format!("--master-addr 127.0.0.1 --master-port {}", free_port());
        let agent = format!("torchrun --nproc-per-node 128 {meeting} --no-python {}", check());
        assert_all_end_with(&run_all([agent]), 0);
    });
}

#[test]
#[ignore = "takes minutes"]
fn all_hear_the_outcome_when_the_last_rank_hosts_the_store() {
    again_and_again(|| {
        assert_all_end_with(&ranks(64, |_| check()), 0);
        let ended = ranks(64, |rank| check() + if rank == 17 { " --tp 2" } else { "" });
        assert_all_end_with(&ended, 1);
        let printed = |rank: &Ended| format!("{}{}", rank.stdout, rank.stderr);
        let misled = ended.iter().map(printed).find(|text| !text.contains("2 on rank 17"));
        assert_eq!(misled, None);
    });
}

#[test]
#[ignore = "takes minutes"]
fn two_checks_in_a_row_meet_at_one_store_each() {
    let script = tempfile::NamedTempFile::new().unwrap();
    fs::write(&script, format!("{0} && {0}", check())).unwrap();
    let program = format!("MESHPLAN_JOB_ID=twice sh {}", script.path().display());
    again_and_again(|| assert_all_end_with(&ranks(16, |_| program.clone()), 0));
}
