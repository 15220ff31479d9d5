//! Streams, memory and handles of the NCCL back end, on the double as an old and a new release.
#![allow(unsafe_code, reason = "borrowing memory is unsafe")]

use std::{
    sync::{Barrier, mpsc},
    thread,
};

use meshplan::{
    CommErrorKind::{Invalid, Timeout},
    MemoryStore, Nccl, OpenMesh, OpenOptions, Rank,
    ReduceOp::Sum,
};
use meshplan_tests::{
    cuda_features,
    double::{self, Devices},
    features, plan,
    raw::Raw,
};

use crate::rig::{NEWEST, OLDEST, Outcome, SHORT, failed, hang, meet, opened, options};

/// Runs `work` on 2 × 2 ranks, which must all succeed.
fn on_four(
    devices: &Devices,
    options: &OpenOptions,
    work: impl Fn(OpenMesh<Nccl>, &Raw, &MemoryStore) -> Outcome + Sync,
) {
    let store = MemoryStore::new();
    let outcomes = opened(devices, &plan("hosts=a,a,b,b"), options, |mesh| {
        let raw = Raw::on_device(Some(&double::path()), devices.ordinal(mesh.rank()));
        work(mesh, &raw, &store)
    });
    assert_eq!(outcomes, [Ok(()), Ok(()), Ok(()), Ok(())]);
}

fn on_old_and_new(work: impl Fn(&OpenMesh<Nccl>, &Raw, &MemoryStore) -> Outcome + Sync) {
    for version in [OLDEST, NEWEST] {
        on_four(&Devices::reserve(4).with_version(version), &options(), |mesh, raw, store| {
            work(&mesh, raw, store)
        });
    }
}

#[test]
fn the_per_thread_stream_orders_kernels_and_collectives() {
    on_old_and_new(|mesh, raw, store| {
        cuda_features::the_per_thread_stream_orders_kernels_and_collectives(mesh, raw, store)
    });
}

#[test]
fn a_graph_is_captured_beside_a_running_collective() {
    on_old_and_new(|mesh, raw, store| {
        cuda_features::a_graph_is_captured_beside_a_running_collective(mesh, raw, store)
    });
}

#[test]
fn a_lent_handle_outlives_a_failure() {
    on_old_and_new(|mesh, raw, store| {
        cuda_features::a_lent_handle_outlives_a_failure(mesh, raw, store);
        Ok(())
    });
}

#[test]
fn refusals_leave_the_mesh_and_the_runtime_clean() {
    on_old_and_new(|mesh, raw, _| {
        cuda_features::a_failed_allocation_leaves_no_error_behind(mesh, raw);
        let pooled = mesh.allocate_on::<u8>(1, &mesh.stream()?)?;
        failed(mesh.communicator("world")?.register(&pooled), Invalid, "allocate_registrable");
        cuda_features::fp8_is_reduced_or_refused(mesh, 9)
    });
}

#[test]
fn overlap_lifts_the_chain_and_says_where_nccl_does_not_order() {
    for (version, fix) in [
        (22105, Some("use NCCL 2.31")),
        (23007, Some("NCCL_LAUNCH_ORDER_IMPLICIT=1")),
        (23102, None),
    ] {
        let devices = Devices::reserve(4).with_version(version);
        if fix.is_some() {
            (0..4).for_each(|rank| devices.inject(Rank(rank), "unordered"));
        }
        on_four(&devices, &options().overlap(true), |mesh, _, store| {
            match (mesh.findings(), fix) {
                ([], None) => {}
                ([found], Some(fix)) => {
                    assert!(found.code() == "unordered-overlap" && found.fix().contains(fix));
                }
                (findings, _) => panic!("{version} gave {findings:?}"),
            }
            features::a_gather_overtakes_an_all_reduce(&mesh, store)?;
            mesh.close()
        });
        assert!(devices.log(Rank(0)).contains(&"stream priority=-1".to_owned()));
    }
}

#[test]
fn buffers_are_registered_from_2_19_and_deregistered_before_they_are_freed() {
    for (version, registrations) in [(OLDEST, 0), (21903, 4), (NEWEST, 4)] {
        let devices = Devices::reserve(4).with_version(version);
        on_four(&devices, &options(), |mesh, _, _| {
            assert_eq!(features::registered_buffers_carry_collectives(&mesh)?, registrations > 0);
            mesh.close()
        });
        let log = devices.log(Rank(0));
        let lines = Vec::from_iter(log.iter().filter(|line| line.contains("register")));
        let round = ["register 1024", "register 1024", "deregister", "deregister"];
        assert_eq!(lines, round.repeat(registrations / 2), "{version}");
    }
}

#[test]
fn memory_that_only_the_mesh_holds_is_freed_when_more_is_needed() {
    let devices = Devices::reserve(4).with_version(NEWEST);
    (0..4).for_each(|rank| devices.inject(Rank(rank), "little-memory"));
    on_four(&devices, &options(), |mesh, _, _| {
        for _ in 0..3 {
            mesh.communicator("world")?.register(&mesh.allocate_registrable::<u8>(1 << 20)?)?;
        }
        mesh.close()
    });
}

/// cudarc frees a slice on the per-thread stream, which on another thread would not wait for the
/// kernels that still use it.
#[test]
fn an_owner_is_dropped_on_the_callers_thread() {
    struct Owner(mpsc::Sender<thread::ThreadId>);
    impl Drop for Owner {
        fn drop(&mut self) {
            self.0.send(thread::current().id()).unwrap();
        }
    }
    on_old_and_new(|mesh, _, _| {
        let (sender, dropped_on) = mpsc::channel();
        let (stream, tensor) = (mesh.stream()?, mesh.allocate::<u8>(2)?);
        // SAFETY: `tensor` outlives the owner.
        let borrowed = unsafe { mesh.borrow_buffer(tensor.device_pointer(), 2, Owner(sender)) }?;
        let work = mesh.copy(borrowed.slice(..1), borrowed.slice(1..), &stream)?;
        drop(borrowed);
        while !work.is_done()? {}
        work.wait()?;
        assert_eq!(dropped_on.try_recv(), Ok(thread::current().id()));
        meet(mesh, "world")
    });
}

fn allocations(devices: &Devices, rank: Rank) -> usize {
    devices.held(rank).iter().filter(|held| *held == "memory").count()
}

#[test]
fn pooled_memory_is_freed_in_stream_order_with_no_later_call() {
    let devices = Devices::reserve(4).with_version(NEWEST);
    on_four(&devices, &options(), |mesh, raw, _| {
        let stream = mesh.stream()?;
        let before = allocations(&devices, mesh.rank());
        for _ in 0..3 {
            let weights = mesh.allocate_on::<f32>(4, &stream)?;
            mesh.communicator("world")?.all_reduce(&weights, &weights, Sum, &stream)?;
        }
        // SAFETY: the stream is live.
        assert_eq!(unsafe { (raw.cuda.calls.cudaStreamSynchronize)(stream.raw().cast()) }, 0);
        assert!(allocations(&devices, mesh.rank()) <= before);
        mesh.close()
    });
}

#[test]
fn an_abort_frees_dropped_buffers_though_an_owned_communicator_lives_on() {
    let devices = Devices::reserve(4).with_version(NEWEST);
    let registered = Barrier::new(4);
    on_four(&devices, &options().proof_bytes(0), |mesh, _, _| {
        let before = allocations(&devices, mesh.rank());
        let world = mesh.communicator("world")?.owned();
        world.register(&mesh.allocate_registrable::<u8>(8)?)?;
        registered.wait();
        mesh.abort("stop");
        let is_freed = || {
            thread::sleep(SHORT / 8);
            allocations(&devices, mesh.rank()) == before
        };
        assert!((0..200).any(|_| is_freed()));
        Ok(())
    });
}

#[test]
fn is_done_answers_while_another_thread_is_inside_nccl() {
    on_old_and_new(|mesh, _, _| {
        let world = mesh.communicator("world")?;
        let work = world.barrier(&mesh.stream()?)?;
        work.wait()?;
        let ask = || thread::scope(|scope| scope.spawn(|| work.is_done()).join().unwrap());
        assert!(world.with_raw(|_| ask())??);
        Ok(())
    });
}

#[test]
fn a_closure_that_keeps_the_handle_too_long_is_named() {
    let devices = Devices::reserve(2).with_version(NEWEST);
    let outcomes =
        opened(&devices, &plan("hosts=a,a"), &options().collective_deadline(SHORT), |mesh| {
            match mesh.rank() {
                Rank(1) => mesh.communicator("world")?.with_raw(|_| hang(&mesh))?,
                _ => hang(&mesh),
            }
        });
    for outcome in outcomes {
        assert_eq!(failed(outcome, Timeout, "`with_raw` did not return").ranks(), [Rank(1)]);
    }
}

#[test]
fn a_healthy_drop_closes_instead_of_aborting() {
    for version in [OLDEST, NEWEST] {
        let devices = Devices::reserve(4).with_version(version);
        on_four(&devices, &options(), |mesh, _, _| meet(&mesh, "world"));
        let log = devices.log(Rank(0));
        assert!(log.last().unwrap().starts_with("destroy 4"), "{log:?}");

        // Where closing does not end, the abort still follows, and no other rank hears of it.
        let devices = Devices::reserve(4).with_version(version);
        on_four(&devices, &options(), |mesh, _, _| {
            if mesh.rank() == Rank(0) {
                devices.inject(Rank(0), "stuck-finalize");
                return Ok(());
            }
            while !devices.held(Rank(0)).is_empty() {
                thread::sleep(SHORT / 8);
            }
            mesh.close()
        });
        assert!(devices.log(Rank(0)).contains(&"abort 4".to_owned()));
    }
}
