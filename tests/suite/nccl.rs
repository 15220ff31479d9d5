//! The NCCL back end under faults that the double injects.
#![allow(unsafe_code, reason = "some tests call CUDA or fork")]

use meshplan::{
    CommErrorKind::*, CommunicatorOptions, MemoryStore, Nccl, OpenMesh, Rank, ReduceOp::Sum,
    Request,
};
use meshplan_tests::{
    double::{self, Devices},
    plan,
    raw::Raw,
};

use crate::rig::{NEWEST, OLDEST, Outcome, SHORT, each_rank, failed, hang, meet, opened, options};

fn open_with_fault(
    hosts: &str,
    faulty: u32,
    fault: &str,
    options: meshplan::OpenOptions,
) -> Vec<Outcome> {
    let plan = plan(hosts);
    let devices = Devices::reserve(plan.cluster().world());
    devices.inject(Rank(faulty), fault);
    opened(&devices, &plan, &options, OpenMesh::close)
}

/// Two ranks open, rank 0's device gets `fault`, and then both run `work`. That happens once with
/// non-blocking communicators, and once with blocking ones.
fn fault_in_use(
    fault: &str,
    work: impl Fn(&OpenMesh<Nccl>, &Devices) -> Outcome + Sync,
) -> Vec<Outcome> {
    let on_version = |version| {
        let devices = Devices::reserve(2).with_version(version);
        opened(&devices, &plan("hosts=a,a"), &options().collective_deadline(2 * SHORT), |mesh| {
            if mesh.rank() == Rank(0) {
                devices.inject(Rank(0), fault);
            }
            work(&mesh, &devices)
        })
    };
    [OLDEST, NEWEST].map(on_version).concat()
}

#[test]
fn each_release_gets_the_config_that_it_understands() {
    let named = ["destroy 2 name=dp_shard", "destroy 2 name=dp_replicate", "destroy 4 name=world"];
    for (version, overlap, splits, destroyed) in [
        (22105, true, &["", ""][..], &["destroy 2", "destroy 2", "destroy 4"][..]),
        (22203, true, &[" blocking"; 3], &["destroy 4", "destroy 2", "destroy 2", "destroy 4"]),
        (22707, true, &[" blocking"; 3], &[named[2], named[0], named[1], named[2]]),
        (23102, false, &[" blocking"; 3], &[named[2], named[0], named[1], named[2]]),
        (23102, true, &[" blocking ordered"; 3], &[named[2], named[0], named[1], named[2]]),
    ] {
        let devices = Devices::reserve(4).with_version(version);
        let outcomes =
            opened(&devices, &plan("hosts=a,a,b,b"), &options().overlap(overlap), OpenMesh::close);
        assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
        let log = devices.log(Rank(0));
        let lines = log.iter().map(String::as_str);
        let settings = lines.clone().filter_map(|line| line.strip_prefix("split colour=0 key=0"));
        assert_eq!(Vec::from_iter(settings), splits, "{version}");
        assert_eq!(Vec::from_iter(lines.filter(|line| line.starts_with("destroy"))), destroyed);
    }
}

#[test]
fn a_blocking_close_that_never_ends_meets_its_deadline() {
    let devices = Devices::reserve(2).with_version(NEWEST);
    let outcomes =
        opened(&devices, &plan("hosts=a,a"), &options().open_deadline(4 * SHORT), |mesh| {
            devices.inject(mesh.rank(), "stuck-finalize");
            mesh.close()
        });
    outcomes.into_iter().for_each(|outcome| _ = failed(outcome, Timeout, "close on world"));
}

#[test]
fn one_split_for_each_distinct_axis_and_closing_in_reverse() {
    let request = Request::default().ep(3).dedicated("scatter", "dp_shard");
    let options = options().communicator(
        "scatter",
        CommunicatorOptions::new().min_ctas(2).max_ctas(4).cga_cluster_size(0).net_name("IB"),
    );
    let devices = Devices::reserve(6);
    let outcomes = opened(
        &devices,
        &request.resolve(plan("hosts=a,b,a,b,a,b").cluster()).unwrap(),
        &options,
        OpenMesh::close,
    );
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
    let opening = [
        "init 3/6",
        "split colour=2 key=1",
        "split colour=1 key=1",
        "split colour=1 key=1 cga=0 min=2 max=4 net=IB",
    ];
    let closing = [3, 3, 2, 6]
        .into_iter()
        .flat_map(|size| [format!("finalize {size}"), format!("destroy {size}")]);
    assert_eq!(
        devices.log(Rank(3)),
        opening.map(str::to_owned).into_iter().chain(closing).collect::<Vec<_>>()
    );
}

#[test]
fn one_rank_makes_no_communicator() {
    let devices = Devices::reserve(1);
    assert_eq!(
        opened(&devices, &plan("hosts=a"), &options(), |mesh| meet(&mesh, "world")
            .and(mesh.close())),
        [Ok(())]
    );
    assert_eq!(devices.log(Rank(0)), [""; 0]);
}

#[test]
fn the_proof_catches_the_nvls_order_at_the_large_size() {
    for (fault, operation) in [("gather-order", "all_gather"), ("scatter-order", "reduce_scatter")]
    {
        for outcome in open_with_fault("hosts=a*8", 0, fault, options()) {
            let words = "at 4096 bytes: expected the blocks of ranks 0,1,2,3,4,5,6,7, but saw 0,7,1,2,3,4,5,6";
            let error = failed(outcome, ProofFailed, words);
            assert!(
                error.to_string().contains("NCCL issue 1906")
                    && error.to_string().contains("NCCL_ALGO=^NVLS")
            );
            assert_eq!(error.operation(), Some(operation));
        }
    }
    assert!(
        open_with_fault("hosts=a*8", 0, "gather-order", options().proof_bytes(1024))
            .iter()
            .all(Result::is_ok)
    );
    let newest = Devices::reserve(3).with_version(NEWEST);
    newest.inject(Rank(0), "gather-order");
    let outcome = opened(&newest, &plan("hosts=a*3"), &options(), OpenMesh::close).remove(0);
    failed(outcome, ProofFailed, r#"NCCL_ALGO="allgather:^NVLS;reducescatter:^NVLS""#);
    let across_nodes = failed(
        open_with_fault("hosts=a,b,c", 0, "gather-order", options()).remove(0),
        ProofFailed,
        "saw 0,2,1",
    );
    assert!(!across_nodes.to_string().contains("1906"));
}

#[test]
fn a_split_in_another_order_is_caught_without_moving_data() {
    for outcome in open_with_fault("hosts=a,a,b,b", 0, "split-order", options().proof_bytes(0)) {
        failed(outcome, ProofFailed, "but the plan has it as");
    }
}

#[test]
fn a_split_or_a_close_that_never_ends_meets_its_deadline() {
    for outcome in
        open_with_fault("hosts=a,a,b,b", 3, "absent-from-split", options().open_deadline(4 * SHORT))
    {
        failed(outcome, Timeout, "split on dp_replicate: NCCL did not finish within 1.6s");
    }
    let outcomes =
        open_with_fault("hosts=a,a", 0, "stuck-finalize", options().open_deadline(4 * SHORT));
    failed(outcomes[0].clone(), Timeout, "close on world");
}

#[test]
fn an_asynchronous_error_reaches_every_rank() {
    for outcome in fault_in_use("async-error", |mesh, _| meet(mesh, "dp_shard")) {
        failed(outcome, Backend, "barrier on dp_shard: ncclCommGetAsyncError gave NCCL error 6");
    }
}

#[test]
fn a_call_that_never_returns_is_freed() {
    for outcome in fault_in_use("stuck-call", |mesh, _| {
        if mesh.rank() == Rank(0) { meet(mesh, "world") } else { hang(mesh) }
    }) {
        failed(outcome, Timeout, "barrier on world: it did not end within 800ms");
    }
}

#[test]
fn the_watchdog_frees_a_caller_in_a_cuda_wait_of_its_own() {
    let outcomes = fault_in_use("dead-kernels", |mesh, devices| {
        let (stream, data) = (mesh.stream()?, mesh.allocate::<f32>(4)?);
        mesh.communicator("world")?.all_reduce(&data, &data, Sum, &stream)?;
        let raw = Raw::on_device(Some(&double::path()), devices.ordinal(mesh.rank()));
        // SAFETY: the stream is live.
        assert_eq!(unsafe { (raw.cuda.calls.cudaStreamSynchronize)(stream.raw().cast()) }, 0);
        mesh.health()
    });
    outcomes.into_iter().for_each(|outcome| _ = failed(outcome, Timeout, "all_reduce on world"));
}

#[test]
fn a_stalled_abort_does_not_hold_the_caller() {
    let outcomes = fault_in_use("slow-abort", |mesh, devices| {
        if mesh.rank() == Rank(0) {
            mesh.abort("stop");
            assert!(devices.held(Rank(0)).contains(&"communicator".to_owned()));
        }
        hang(mesh)
    });
    outcomes.into_iter().for_each(|outcome| _ = failed(outcome, RankFailed, "rank 0 aborted"));
}

#[test]
fn devices_that_clash_or_do_not_exist_are_caught_before_nccl_starts() {
    let (devices, plan) = (Devices::reserve(3), plan("hosts=a*3"));
    let open_on = |backend: &(dyn Fn(Rank) -> Nccl + Sync)| {
        let store = MemoryStore::new();
        each_rank(3, |rank| {
            OpenMesh::open(backend(rank), &plan, rank, store.clone(), &options()).map(drop)
        })
    };
    for outcome in open_on(&|rank| devices.backend(Rank(rank.0 % 2))) {
        failed(outcome, Disagreement, "ranks 0, 2 use one device (UUID");
    }
    let beyond = || Nccl::on_device(1 << 20).library(double::path()).cuda_runtime(double::path());
    for outcome in open_on(&|rank| if rank == Rank(2) { beyond() } else { devices.backend(rank) }) {
        failed(outcome, Unavailable, "there is no device 1048576");
    }
    assert_eq!(devices.log(Rank(0)), [""; 0]);
}

#[test]
fn a_collective_allocates_nothing_once_warm() {
    let counts = crate::rig::run::<Devices, _>(&plan("hosts=a,a"), |mesh| {
        let (world, stream, a, b) = (
            mesh.communicator("world")?,
            mesh.stream()?,
            mesh.allocate::<f32>(4)?,
            mesh.allocate(4)?,
        );
        let step = || {
            world.all_reduce(&a, &b, Sum, &stream).unwrap();
            world.all_to_all_uneven(&a, &[2, 2], &b, &[2, 2], &stream).unwrap().wait().unwrap();
        };
        step();
        Ok(allocation_counter::measure(|| (0..100).for_each(|_| step())).count_total)
    });
    assert_eq!(counts, [0, 0]);
}

#[test]
fn dropping_in_a_forked_child_touches_nothing() {
    // A process of its own, because a fork beside other tests' threads would inherit their locks.
    let output =
        std::process::Command::new(env!("CARGO_BIN_EXE_nccl-check")).arg("fork").output().unwrap();
    assert!(output.status.success(), "{output:?}");
}
