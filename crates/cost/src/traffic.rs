//! The collectives of a step.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{
    Collective::{self, AllGather, AllReduce, AllToAll, ReduceScatter},
    GradSync, Precision, Recompute,
    layout::Group,
    memory::whole_bytes,
    network::Network,
    partition::{Stage, Unit},
    scenario::Scenario,
};

/// The calls of one collective over one axis, in one step, on a rank of the first pipeline stage.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Traffic {
    /// The axis or view of the plan.
    pub axis: &'static str,
    /// What is called.
    #[cfg_attr(feature = "schemars", schemars(with = "String"))]
    #[cfg_attr(feature = "schemars", schemars(extend("examples" = [
        "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send"
    ])))]
    pub collective: Collective,
    /// The ranks in the group.
    pub group_size: u32,
    /// How many calls there are.
    pub count: u64,
    /// The whole buffer, summed over the calls: a gather's output, or a scatter's input.
    pub bytes: u64,
    /// How long the calls take, whether or not compute hides them.
    pub seconds: f64,
}

/// When a collective runs, which decides what can hide it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Overlaps the forward pass of each micro-batch.
    Forward,
    /// Overlaps the backward pass of each micro-batch.
    Backward,
    /// Overlaps the step's first forward pass.
    FirstForward,
    /// Overlaps the step's last backward pass.
    LastBackward,
    /// Overlaps the attention of each micro-batch.
    Attention,
    /// Overlaps the matrix products of each micro-batch.
    Products,
    /// In each micro-batch, while compute waits.
    Blocking,
    /// After the optimizer.
    AfterStep,
}

impl Phase {
    pub const COUNT: usize = Self::AfterStep as usize + 1;

    pub fn is_once(self) -> bool {
        matches!(self, Self::FirstForward | Self::LastBackward | Self::AfterStep)
    }
}

/// Equal calls of one collective, which a unit makes each time that `phase` comes. `bytes` is the
/// size of one call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CollectiveCalls {
    pub phase: Phase,
    pub collective: Collective,
    pub group: Group,
    pub count: f64,
    pub bytes: f64,
}

impl CollectiveCalls {
    /// Whether the whole group enters it between two kernels of a layer.
    pub fn is_inline(&self) -> bool {
        matches!(self.phase, Phase::Blocking | Phase::Products)
            && self.collective != Collective::Send
    }

    pub fn seconds(&self, network: &Network) -> f64 {
        let waits = if self.is_inline() { network.straggler_wait(self.group) } else { 0.0 };
        self.count * (network.seconds(self.collective, self.group, self.bytes) + waits)
    }
}

#[derive(Default)]
struct Totals {
    calls: f64,
    bytes: f64,
    seconds: f64,
}

/// Passes collectives on to a callback, except those that move no data.
struct Sink<F>(F);

impl<F: FnMut(CollectiveCalls)> Sink<F> {
    fn add(&mut self, phase: Phase, collective: Collective, group: Group, count: f64, bytes: f64) {
        if group.size > 1 && count > 0.0 {
            (self.0)(CollectiveCalls { phase, collective, group, count, bytes });
        }
    }
}

impl Scenario<'_> {
    /// The bytes of one element of a gradient that is being reduced.
    pub fn reduce_element_bytes(&self) -> f64 {
        let usual = if self.layout().shards_weights() {
            self.element_bytes()
        } else {
            Precision::Fp32.bytes()
        };
        self.training().reduce_precision.map_or(usual, Precision::bytes)
    }

    /// Calls `each` with every collective of one layer.
    pub fn layer_collectives(&self, mut each: impl FnMut(CollectiveCalls)) {
        self.state_collectives(&self.partition.layer, false, &mut each);
        let mut sink = Sink(each);
        let layout = self.layout();

        // Attention and the MLP each gather the sequence and scatter it again, in both passes.
        let recomputed = self.recomputed();
        let phase = if self.training().overlap_tp == Some(true) {
            Phase::Products
        } else {
            Phase::Blocking
        };
        let blocks = if layout.ep.size > 1 { 1.0 } else { 2.0 };
        for collective in [AllGather, ReduceScatter] {
            sink.add(phase, collective, layout.tp, blocks * (2.0 + recomputed), self.residual());
        }
        if self.regathers_inputs() {
            let selective = self.recompute == Recompute::Selective;
            let phase = if selective { phase } else { Phase::Products };
            sink.add(phase, AllGather, layout.tp, blocks * (1.0 - recomputed), self.residual());
        }

        let keys = self.keys_and_values() * f64::from(layout.cp.size);
        sink.add(Phase::Attention, AllGather, layout.cp, 2.0 + self.attention_recomputed(), keys);
        sink.add(Phase::Attention, ReduceScatter, layout.cp, 1.0, keys);

        let top_k = self.shape().experts.map_or(0, |experts| experts.top_k);
        let routed = self.residual() / self.tp() * f64::from(top_k);
        sink.add(Phase::Blocking, AllToAll, layout.ep, 2.0 * (2.0 + recomputed), routed);
    }

    /// Calls `each` with every collective of a stage outside its layers.
    pub fn root_collectives(&self, stage: &Stage, mut each: impl FnMut(CollectiveCalls)) {
        self.state_collectives(&stage.root, true, &mut each);
        let mut sink = Sink(each);
        let layout = self.layout();
        let ends = f64::from(u8::from(stage.index == 0) + u8::from(stage.has_loss));
        for collective in [AllGather, ReduceScatter] {
            sink.add(Phase::Blocking, collective, layout.tp, ends, self.residual());
        }
        let sends = 2.0 * self.chunks() - ends;
        sink.add(Phase::Blocking, Collective::Send, layout.pp, sends, self.residual() / self.tp());
    }

    /// Calls `each` with the all-gathers of a unit's weights and the reductions of its gradients.
    pub fn state_collectives(&self, unit: &Unit, is_root: bool, each: impl FnMut(CollectiveCalls)) {
        let mut sink = Sink(each);
        let layout = self.layout();
        let trained = self.training().trained_share();
        let (scatter, reduce) = match self.partition.grad_sync {
            GradSync::Every => (Phase::Backward, Phase::Backward),
            GradSync::AllReduceLast => (Phase::Backward, Phase::LastBackward),
            GradSync::Last => (Phase::LastBackward, Phase::LastBackward),
        };
        for (part, groups) in unit.parts(layout) {
            let shards = groups.shards;
            let padded = part.shard * f64::from(shards.size);
            let weights = padded * self.element_bytes();
            if layout.shards_weights() {
                let ranks = self.partition.regather.ranks(shards.size, is_root);
                // A pipeline keeps what it gathered for all its micro-batches.
                let kept = ranks == 1 && layout.pp.size > 1;
                let phase = if kept { Phase::FirstForward } else { Phase::Forward };
                sink.add(phase, AllGather, shards, 1.0, weights);
                let nearby = shards.innermost(ranks);
                sink.add(Phase::Backward, AllGather, nearby, 1.0, weights);
            } else {
                sink.add(Phase::AfterStep, AllGather, shards, 1.0, weights * trained);
            }
            let gradient = trained * self.reduce_element_bytes();
            sink.add(scatter, ReduceScatter, shards, 1.0, padded * gradient);
            sink.add(reduce, AllReduce, groups.replicas, 1.0, part.shard * gradient);
        }
    }

    /// The share of the layers whose attention runs again in the backward pass.
    pub fn attention_recomputed(&self) -> f64 {
        if self.recompute == Recompute::Attention { 1.0 } else { self.recomputed() }
    }

    pub fn traffic(&self, network: &Network) -> Vec<Traffic> {
        let stage = &self.partition.stages[0];
        let mut totals: BTreeMap<_, Totals> = BTreeMap::new();
        let mut add = |calls: CollectiveCalls, units: f64| {
            let times = units * if calls.phase.is_once() { 1.0 } else { self.batch.accum.into() };
            let total =
                totals.entry((calls.group.axis, calls.collective, calls.group.size)).or_default();
            total.calls += times * calls.count;
            total.bytes += times * (calls.count * calls.bytes);
            total.seconds += times * calls.seconds(network);
        };
        self.layer_collectives(|calls| add(calls, stage.layers.into()));
        self.root_collectives(stage, |calls| add(calls, 1.0));
        let row = |((axis, collective, group_size), total): (_, Totals)| Traffic {
            axis,
            collective,
            group_size,
            count: total.calls.round() as u64,
            bytes: whole_bytes(total.bytes),
            seconds: total.seconds,
        };
        totals.into_iter().map(row).collect()
    }
}
