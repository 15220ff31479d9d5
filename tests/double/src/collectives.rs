//! NCCL's collective calls: their checks, and grouping.

use std::cell::RefCell;

use nccl_model::{Call, Kind};

use crate::{
    communicators::Pending,
    control::Fault,
    kernels::Op,
    teardown::{self, block_until_aborted},
    world::{CURRENT, IN_PROGRESS, OK, PER_THREAD, World, call, require, world},
};

/// NCCL's number for the first 8-bit float.
const FP8: i32 = 10;

#[derive(Default)]
struct Group {
    depth: u32,
    /// Each with its stream.
    ops: Vec<(usize, Op)>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

pub fn in_group() -> bool {
    GROUP.with_borrow(|group| group.depth > 0)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> i32 {
    GROUP.with_borrow_mut(|group| group.depth += 1);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> i32 {
    if GROUP.with_borrow(|group| group.depth == 1) {
        teardown::free_aborted();
    }
    call("ncclGroupEnd", |world| {
        require(in_group(), "no group is open")?;
        GROUP.with_borrow_mut(|group| group.depth -= 1);
        flush(world)
    })
}

/// Outside any group, starts what this thread has called. From a non-blocking communicator it
/// reaches the stream only when polled.
fn flush(world: &mut World) -> Result<i32, String> {
    if in_group() {
        return Ok(OK);
    }
    let ops = GROUP.with_borrow_mut(|group| std::mem::take(&mut group.ops));
    let Some((handle, first)) = ops.first().map(|(stream, op)| (*stream, op.comm)) else {
        return Ok(OK);
    };
    require(
        ops.iter().all(|(other, _)| *other == handle),
        "a group over several streams is not modelled",
    )?;
    let ops: Vec<Op> = ops.into_iter().map(|(_, op)| op).collect();
    let config_of = |op: &Op| world.comms.get(&op.comm).map(|comm| comm.config).unwrap_or_default();
    let config = config_of(&ops[0]);
    require(
        ops.iter().all(|op| config_of(op).blocking == config.blocking),
        "a group mixes blocking and non-blocking communicators",
    )?;

    let device = CURRENT.get();
    let latest = world.device(device).latest_launch;
    let ordered = world.stream(handle)?.follows >= latest || !world.outstanding.contains(&latest);
    require(
        ordered || config.implicit_order || world.has_fault(device, Fault::Unordered),
        "the launch is not ordered after the device's previous one",
    )?;
    let stream = world.resolve(handle);
    if config.blocking {
        world.launch(device, stream, ops);
        return Ok(OK);
    }
    require(handle != PER_THREAD, "NCCL's thread has another per-thread stream than the caller")?;
    world.stream(stream)?.launching = true;
    world.start(first, Pending::Launch { stream, ops });
    Ok(IN_PROGRESS)
}

nccl_model::export_collectives!(issue);

fn issue<F>(made: Call, _pass_on: impl FnOnce(F) -> i32) -> i32 {
    if world().has_fault(CURRENT.get(), Fault::StuckCall) {
        return block_until_aborted(made.comm);
    }
    call(made.name, |world| {
        let Call { kind, dtype, comm, .. } = made;
        let (clique, rank, size) =
            world.ready(comm).map(|comm| (comm.clique, comm.rank, comm.size))?;
        let known = made.bytes().zip(made.ranges(rank, size));
        let (bytes, [send, receive]) =
            known.filter(|_| dtype < FP8 || world.version() >= 22400).ok_or("no such type")?;
        let (op, member) = match kind {
            Kind::AllReduce(op) | Kind::ReduceScatter(op) => (op, 0),
            Kind::Reduce(op, member) => (op, member),
            Kind::Broadcast(member) | Kind::Send(member) | Kind::Receive(member) => (0, member),
            Kind::AllGather => (0, 0),
        };
        require(
            (0..5).contains(&op) && (0..size as i32).contains(&member),
            "no such operation, root or peer",
        )?;
        world.check_range(send.start, send.len())?;
        world.check_range(receive.start, receive.len())?;
        let in_place = match kind {
            Kind::AllGather => send.start == receive.start + rank * bytes,
            Kind::ReduceScatter(_) => receive.start == send.start + rank * bytes,
            _ => send == receive,
        };
        let apart = send.is_empty()
            || receive.is_empty()
            || send.end <= receive.start
            || receive.end <= send.start;
        require(apart || in_place, "the buffers overlap, but not as in place")?;
        let op =
            Op { id: world.new_id(), comm, clique, rank, size, kind, dtype, bytes, send, receive };
        GROUP.with_borrow_mut(|group| group.ops.push((made.stream, op)));
        // Up to 2.23, a call outside a group hides that its launch is still in progress.
        flush(world).map(|_| OK)
    })
}
