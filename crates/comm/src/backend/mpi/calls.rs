//! From checked collectives to MPI's. Data is staged in memory of the call's own, so that a call
//! that never ends keeps none of the user's buffers locked.

use std::{convert::identity, ops::Range};

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use mpi::{
    collective::SystemOperation,
    datatype::{Partition, PartitionMut},
    request::scope,
    topology::SimpleCommunicator,
    traits::{Communicator, CommunicatorCollectives, Equivalence, Root},
};

use super::worker::Waiter;
use crate::{
    ReduceOp,
    backend::host::{memory::Span, task::Task},
    call::Kind,
    element::{Arithmetic, DType},
};

pub(super) fn is_too_large(task: &Task) -> bool {
    task.tag.kind != Kind::Copy
        && task.input.iter().chain(&task.output).any(|span| i32::try_from(span.len).is_err())
}

/// An empty `Vec` would point at address 1, which is Open MPI's `MPI_IN_PLACE`.
pub(super) fn blank(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.max(1)];
    bytes.truncate(len);
    bytes
}

pub(super) fn staged(span: &Span) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(span.len.max(1));
    span.read(0..span.len, |source| bytes.extend_from_slice(source));
    bytes
}

pub(super) fn deliver(bytes: &[u8], span: &Span) {
    span.write(0..span.len, |target| target.copy_from_slice(bytes));
}

pub(super) fn collective(task: &Task, group: &SimpleCommunicator, waiter: &mut Waiter<'_>) {
    let (Kind::AllReduce(op) | Kind::Reduce(op, _) | Kind::ReduceScatter(op)) = task.tag.kind
    else {
        return exchange(task, group, waiter);
    };
    let call = Reduction { task, group, op, waiter };
    // MPI has no floats under 32 bits, and some implementations saturate 8-bit sums.
    match task.dtype {
        DType::I8 => call.run::<i8, i32>(i32::from, |wide| wide as i8),
        DType::U8 => call.run::<u8, u32>(u32::from, |wide| wide as u8),
        DType::I32 => call.run::<i32, i32>(identity, identity),
        DType::U32 => call.run::<u32, u32>(identity, identity),
        DType::I64 => call.run::<i64, i64>(identity, identity),
        DType::U64 => call.run::<u64, u64>(identity, identity),
        DType::F16 => call.run::<f16, f32>(f32::from, identity),
        DType::Bf16 => call.run::<bf16, f32>(f32::from, identity),
        DType::F8E4M3 => call.run::<F8E4M3, f32>(f32::from, identity),
        DType::F8E5M2 => call.run::<F8E5M2, f32>(f32::from, identity),
        DType::F32 => call.run::<f32, f32>(identity, identity),
        DType::F64 => call.run::<f64, f64>(identity, identity),
    }
}

/// The collectives that only move bytes.
fn exchange(task: &Task, group: &SimpleCommunicator, waiter: &mut Waiter<'_>) {
    let (tag, Some(input), Some(output)) = (task.tag, &task.input, &task.output) else {
        return waiter.finish(task.tag, group.immediate_barrier());
    };
    let (sent, mut received) = (staged(input), blank(output.len));
    match tag.kind {
        Kind::Broadcast(root) => {
            let root = group.process_at_rank(root.cast_signed());
            received = sent;
            scope(|scope| {
                waiter.finish(tag, root.immediate_broadcast_into(scope, &mut received[..]))
            });
        }
        Kind::AllToAll => {
            let each = |shares: &[Range<usize>], number: fn(&Range<usize>) -> usize| {
                shares.iter().map(|share| number(share) as i32).collect::<Vec<_>>()
            };
            let (lens, starts) =
                (|shares| each(shares, Range::len), |shares| each(shares, |share| share.start));
            let from = Partition::new(&sent[..], lens(&task.sent), starts(&task.sent));
            let mut to =
                PartitionMut::new(&mut received[..], lens(&task.received), starts(&task.received));
            scope(|scope| {
                waiter.finish(tag, group.immediate_all_to_all_varcount_into(scope, &from, &mut to))
            });
        }
        _ => scope(|scope| {
            waiter.finish(tag, group.immediate_all_gather_into(scope, &sent[..], &mut received[..]))
        }),
    }
    deliver(&received, output);
}

struct Reduction<'a, 'w> {
    task: &'a Task,
    group: &'a SimpleCommunicator,
    op: ReduceOp,
    waiter: &'a mut Waiter<'w>,
}

impl Reduction<'_, '_> {
    /// MPI reduces the elements `T` as `Wire`.
    fn run<T: Arithmetic, Wire: Equivalence + Copy + Default>(
        self,
        to_wire: impl Fn(T) -> Wire,
        from_wire: impl Fn(Wire) -> T::Wide,
    ) {
        let Self { task, group, op, waiter } = self;
        let Some(input) = &task.input else { return };
        let sent: Vec<Wire> = input.read(0..input.len, |bytes| {
            bytemuck::cast_slice(bytes).iter().copied().map(to_wire).collect()
        });
        let mut totals =
            vec![Wire::default(); task.output.as_ref().map_or(0, |span| span.len / size_of::<T>())];
        let operation = match op {
            ReduceOp::Sum | ReduceOp::Average => SystemOperation::sum(),
            ReduceOp::Product => SystemOperation::product(),
            ReduceOp::Min => SystemOperation::min(),
            ReduceOp::Max => SystemOperation::max(),
        };
        let (tag, from, to) = (task.tag, &sent[..], &mut totals[..]);
        scope(|scope| match tag.kind {
            Kind::Reduce(_, root) => {
                let root = group.process_at_rank(root.cast_signed());
                waiter.finish(
                    tag,
                    match task.output {
                        Some(_) => root.immediate_reduce_into_root(scope, from, to, operation),
                        None => root.immediate_reduce_into(scope, from, operation),
                    },
                );
            }
            Kind::ReduceScatter(_) => waiter
                .finish(tag, group.immediate_reduce_scatter_block_into(scope, from, to, operation)),
            _ => waiter.finish(tag, group.immediate_all_reduce_into(scope, from, to, operation)),
        });
        let Some(output) = &task.output else { return };
        let members = group.size().unsigned_abs();
        output.write(0..output.len, |bytes| {
            for (value, total) in bytemuck::cast_slice_mut::<u8, T>(bytes).iter_mut().zip(totals) {
                let total = from_wire(total);
                *value = T::narrow(if op == ReduceOp::Average {
                    T::divide(total, members)
                } else {
                    total
                });
            }
        });
    }
}
