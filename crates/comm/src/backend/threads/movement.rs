//! One member's share of a collective. Shares write different bytes, so all members work at once.

use std::{ops::Range, sync::Arc};

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::{
    ReduceOp,
    backend::host::{
        memory::{STEP, Span, steps},
        task::Task,
    },
    call::Kind,
    element::{Arithmetic, DType},
};

/// `tasks` has every member's call, and they fit together.
pub(super) fn run_share(own: usize, tasks: &[Arc<Task>]) {
    let task = &tasks[own];
    let inputs: Vec<&Span> = tasks.iter().filter_map(|task| task.input.as_ref()).collect();
    let block = |index: usize, len: usize| index * len..(index + 1) * len;
    match (task.tag.kind, &task.output) {
        (Kind::AllReduce(op) | Kind::Reduce(op, _), _) => {
            // Each element is computed once, by one member, so that all get the same bits.
            let elements = inputs[own].len / task.dtype.size();
            let edge = |member: usize| {
                (elements.div_ceil(tasks.len()) * member).min(elements) * task.dtype.size()
            };
            let share = edge(own)..edge(own + 1);
            // Each starts at its own output, so that members seldom want the same lock.
            let outputs: Vec<_> = tasks[own..]
                .iter()
                .chain(&tasks[..own])
                .filter_map(|task| Some(task.output.as_ref()?.part(share.clone())))
                .collect();
            reduce(task.dtype, op, &inputs, share, &outputs);
        }
        (Kind::ReduceScatter(op), Some(output)) => {
            reduce(task.dtype, op, &inputs, block(own, output.len), std::slice::from_ref(output));
        }
        (Kind::AllGather, Some(output)) => {
            for (member, input) in inputs.iter().enumerate() {
                output.part(block(member, input.len)).copy_from(input);
            }
        }
        (Kind::Broadcast(root), Some(output)) => output.copy_from(inputs[root as usize]),
        (Kind::AllToAll, Some(output)) => {
            for (member, input) in inputs.iter().enumerate() {
                output
                    .part(task.received[member].clone())
                    .copy_from(&input.part(tasks[member].sent[own].clone()));
            }
        }
        _ => {}
    }
}

/// Reduces `share` of every input, in member order, into each of `outputs`.
fn reduce(dtype: DType, op: ReduceOp, inputs: &[&Span], share: Range<usize>, outputs: &[Span]) {
    let typed = match dtype {
        DType::I8 => reduce_as::<i8>,
        DType::U8 => reduce_as::<u8>,
        DType::I32 => reduce_as::<i32>,
        DType::U32 => reduce_as::<u32>,
        DType::I64 => reduce_as::<i64>,
        DType::U64 => reduce_as::<u64>,
        DType::F16 => reduce_as::<f16>,
        DType::F32 => reduce_as::<f32>,
        DType::F64 => reduce_as::<f64>,
        DType::Bf16 => reduce_as::<bf16>,
        DType::F8E4M3 => reduce_as::<F8E4M3>,
        DType::F8E5M2 => reduce_as::<F8E5M2>,
    };
    typed(op, inputs, share, outputs);
}

fn reduce_as<T: Arithmetic>(op: ReduceOp, inputs: &[&Span], share: Range<usize>, outputs: &[Span]) {
    let mut totals: Vec<T::Wide> = Vec::with_capacity(share.len().min(STEP) / size_of::<T>());
    for step in steps(share.clone()) {
        match op {
            ReduceOp::Sum | ReduceOp::Average => fold::<T>(&mut totals, inputs, &step, T::wide_sum),
            ReduceOp::Product => fold::<T>(&mut totals, inputs, &step, T::wide_product),
            ReduceOp::Min => fold::<T>(&mut totals, inputs, &step, T::least),
            ReduceOp::Max => fold::<T>(&mut totals, inputs, &step, T::greatest),
        }
        if op == ReduceOp::Average {
            totals.iter_mut().for_each(|total| *total = T::divide(*total, inputs.len() as u32));
        }
        for output in outputs {
            output.write(step.start - share.start..step.end - share.start, |bytes| {
                bytemuck::cast_slice_mut(bytes)
                    .iter_mut()
                    .zip(&totals)
                    .for_each(|(out, &total): (&mut T, _)| *out = T::narrow(total));
            });
        }
    }
}

/// Fills `totals` from `step` of two or more inputs. The first two take one pass.
fn fold<T: Arithmetic>(
    totals: &mut Vec<T::Wide>,
    inputs: &[&Span],
    step: &Range<usize>,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide,
) {
    fn widened<T: Arithmetic>(bytes: &[u8]) -> impl Iterator<Item = T::Wide> {
        bytemuck::cast_slice(bytes).iter().map(|&value: &T| value.widen())
    }
    totals.clear();
    inputs[0].read_with(inputs[1], step.clone(), |first, second| {
        totals.extend(widened::<T>(first).zip(widened::<T>(second)).map(|(a, b)| combine(a, b)));
    });
    for input in &inputs[2..] {
        input.read(step.clone(), |bytes| {
            totals
                .iter_mut()
                .zip(widened::<T>(bytes))
                .for_each(|(total, value)| *total = combine(*total, value));
        });
    }
}
