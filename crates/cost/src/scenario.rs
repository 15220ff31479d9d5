//! One workload on one layout, with nothing left open. The formulas for memory, traffic and step
//! time are methods of it, in modules of their own.

use crate::{
    Recompute, Schedule, Training, Workload,
    batch::Batch,
    layout::Layout,
    model::Shape,
    partition::{Partition, Stage},
};

/// Everything that an estimate depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scenario<'a> {
    pub workload: &'a Workload,
    pub partition: &'a Partition,
    pub batch: Batch,
    pub recompute: Recompute,
}

impl Scenario<'_> {
    pub fn shape(&self) -> &Shape {
        &self.workload.model.shape
    }

    pub fn training(&self) -> &Training {
        &self.workload.training
    }

    pub fn layout(&self) -> &Layout {
        &self.partition.layout
    }

    pub fn tp(&self) -> f64 {
        self.layout().tp.size.into()
    }

    /// The bytes of one element of an activation or a gathered weight.
    pub fn element_bytes(&self) -> f64 {
        self.training().precision_or_default().bytes()
    }

    /// The tokens of one micro-batch on one tensor-parallel group.
    pub fn tokens(&self) -> f64 {
        f64::from(self.batch.micro) * f64::from(self.training().seq_len / self.layout().cp.size)
    }

    pub fn global_batch(&self) -> u64 {
        self.batch.sequences(self.layout().dp())
    }

    /// The bytes of the residual stream for one micro-batch.
    pub fn residual(&self) -> f64 {
        self.tokens() * f64::from(self.shape().hidden) * self.element_bytes()
    }

    /// The share of the layers that are computed again whole.
    pub fn recomputed(&self) -> f64 {
        self.recompute.recomputed_share(self.shape().layers)
    }

    /// Whether the inputs that tensor parallelism gathered are dropped, and gathered again later.
    pub fn regathers_inputs(&self) -> bool {
        self.training().is_compiled()
            || matches!(self.recompute, Recompute::Attention | Recompute::Selective)
    }

    /// The model chunks on each pipeline rank.
    pub fn chunks(&self) -> f64 {
        if self.layout().pp.size > 1 { self.training().chunks().into() } else { 1.0 }
    }

    /// The micro-batches whose activations `stage` holds at once.
    pub fn in_flight(&self, stage: &Stage) -> f64 {
        let pp = f64::from(self.layout().pp.size);
        let index = f64::from(stage.index);
        let all = f64::from(self.batch.accum);
        match self.chunks() {
            _ if pp > 1.0 && self.training().schedule == Some(Schedule::GPipe) => all,
            1.0 => all.min(pp - index),
            chunks => all.min(pp + (pp - 1.0 - 2.0 * index) / chunks),
        }
    }
}
