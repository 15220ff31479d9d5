//! What only the NCCL back end has. As in [`features`](crate::features), every rank calls each
//! function, on two nodes with two ranks each.
#![allow(unsafe_code, reason = "the user's own CUDA and NCCL calls are played here")]

use std::{ffi::c_void, ptr, thread, time::Duration};

use meshplan::{
    Buffer, CommError,
    CommErrorKind::{Invalid, RankFailed, Unavailable},
    F8E4M3, Nccl, OpenMesh, Rank,
    ReduceOp::Sum,
    Store,
};

use crate::{
    features::{HeadStart, failed},
    raw::Raw,
};

type Outcome = Result<(), CommError>;

const PER_THREAD: *mut c_void = ptr::without_provenance_mut(2);

/// Stands for a kernel of the user's.
fn copy_on(raw: &Raw, stream: *mut c_void, from: &Buffer<Nccl, u32>, to: &Buffer<Nccl, u32>) {
    let (source, target) = (from.device_pointer().cast(), to.device_pointer().cast());
    // SAFETY: the buffers are equally long, and callers wait for the stream before they drop them.
    let code =
        unsafe { (raw.cuda.calls.cudaMemcpyAsync)(target, source, 4 * to.len(), 4, stream.cast()) };
    assert_eq!(code, 0);
}

pub fn the_per_thread_stream_orders_kernels_and_collectives(
    mesh: &OpenMesh<Nccl>,
    raw: &Raw,
    store: &dyn Store,
) -> Outcome {
    let world = mesh.communicator("world")?;
    world.warm_up(4096)?;
    // SAFETY: every thread has this stream.
    let per_thread = unsafe { mesh.borrow_stream(PER_THREAD, ()) };
    assert_eq!(per_thread.raw(), PER_THREAD);
    failed(mesh.allocate_on::<u8>(1, &per_thread), Invalid, "use a stream from");
    let other = mesh.stream()?;
    let [first, second, result] = [mesh.allocate(4)?, mesh.allocate(4)?, mesh.allocate(4)?];
    mesh.upload(&[1_u32; 4], &first, &other)?;

    let head_start = HeadStart::for_rank_0(store, "per-thread", mesh);
    world.all_reduce(&first, &first, Sum, &other)?.before(&per_thread)?;
    copy_on(raw, PER_THREAD, &first, &second);
    world.all_reduce(&second, &second, Sum, &per_thread)?;
    copy_on(raw, PER_THREAD, &second, &result);
    other.wait_for(&per_thread)?;
    head_start.end();
    // Another thread has another stream, and must still see the collective's result.
    let read = || mesh.download(&second, &per_thread);
    assert_eq!(thread::scope(|scope| scope.spawn(read).join().unwrap())?, [16; 4]);
    assert_eq!(mesh.download(&result, &other)?, [16; 4]);
    Ok(())
}

pub fn a_graph_is_captured_beside_a_running_collective(
    mesh: &OpenMesh<Nccl>,
    raw: &Raw,
    store: &dyn Store,
) -> Outcome {
    let world = mesh.communicator("world")?;
    let (network, compute) = (mesh.stream()?, mesh.stream()?);
    world.barrier(&network)?.wait()?;

    let head_start = HeadStart::for_rank_0(store, "capture", mesh);
    let work = world.barrier(&network)?;
    raw.capturing(compute.raw(), || {
        failed(world.barrier(&compute), Invalid, "capturing a CUDA graph");
        failed(work.before(&compute), Invalid, "capturing a CUDA graph");
        failed(compute.wait_for(&network), Invalid, "capturing a CUDA graph");
        failed(mesh.synchronize(&compute), Invalid, "capturing a CUDA graph");
        work.is_done().unwrap();
        // Long enough for the watchdog to query the barrier's event.
        thread::sleep(Duration::from_millis(100));
    });
    head_start.end();
    work.wait()
}

pub fn a_failed_allocation_leaves_no_error_behind(mesh: &OpenMesh<Nccl>, raw: &Raw) {
    failed(mesh.allocate::<u8>(1 << 60), Unavailable, "cannot allocate");
    // SAFETY: it has no preconditions.
    assert_eq!(unsafe { (raw.cuda.calls.cudaGetLastError)() }, 0);
}

/// `generation` is the major number of the GPU's compute capability.
pub fn fp8_is_reduced_or_refused(mesh: &OpenMesh<Nccl>, generation: i32) -> Outcome {
    let stream = mesh.stream()?;
    let value = mesh.allocate::<F8E4M3>(1)?;
    mesh.upload(&[F8E4M3::from_f32(1.5)], &value, &stream)?;
    let reduced = mesh.communicator("world")?.all_reduce(&value, &value, Sum, &stream);
    if mesh.nccl_version() >= (2, 24, 0) && generation >= 9 {
        reduced?;
        assert_eq!(mesh.download(&value, &stream)?[0].to_f32(), 6.0);
    } else {
        failed(reduced, Invalid, "reducing f8e4m3 needs NCCL 2.24");
    }
    mesh.health()
}

/// It ends the mesh. Rank 0 goes on using its handle well after rank 1 has aborted.
pub fn a_lent_handle_outlives_a_failure(mesh: &OpenMesh<Nccl>, raw: &Raw, store: &dyn Store) {
    // The abort must not reach a rank that is still in an earlier test.
    for rank in (0..4).map(Rank) {
        HeadStart::begin(store, &format!("before-loan-{rank}"), mesh.rank() == rank).end();
    }
    let head_start = HeadStart::for_rank_0(store, "lent", mesh);
    let wait_for_failure = || {
        while mesh.health().is_ok() {
            thread::sleep(Duration::from_millis(2));
        }
    };
    match mesh.rank() {
        Rank(0) => {
            let outcome = mesh.communicator("world").unwrap().with_raw(|handle| {
                head_start.end();
                wait_for_failure();
                thread::sleep(Duration::from_millis(1300));
                // SAFETY: the handle is valid until the closure returns.
                unsafe { raw.assert_live(handle.cast()) };
            });
            failed(outcome, RankFailed, "rank 1 aborted");
        }
        Rank(1) => mesh.abort("stop"),
        _ => wait_for_failure(),
    }
}
