//! The time of a step.

use serde::Serialize;

use crate::{
    Collective, GradSync, Precision, Recompute,
    calibration::Constants,
    case::{Case, Stage, Unit},
    network::Network,
    traffic::{Flow, Phase},
};

/// The operators that the host launches for one layer's two passes, eager and fused.
const LAYER_OPERATORS: [f64; 2] = [100.0, 40.0];
/// A collective's own bookkeeping, counted in operators.
const COLLECTIVE_OPERATORS: f64 = 10.0;
/// Fused attention computes its scores again, so its backward pass is 5 products to the forward's 2.
const ATTENTION_BACKWARD: f64 = 2.5;
/// Adding a fresh 16-bit gradient to an fp32 one reads both and writes one.
const ACCUMULATE_BYTES: f64 = 10.0;

/// The time of one optimizer step. `compute`, `launch`, `communication` and `bubble` sum to `seconds`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Step {
    /// The whole step.
    pub seconds: f64,
    /// The seconds that the slowest stage's GPU computes, recompute and the optimizer included.
    pub compute: f64,
    /// The seconds that it waits for the host to launch kernels.
    pub launch: f64,
    /// The seconds that it waits for collectives.
    pub communication: f64,
    /// The seconds that it waits for the pipeline to fill and drain.
    pub bubble: f64,
    /// The step's tokens, over its time and the number of GPUs.
    pub tokens_per_s_per_gpu: f64,
    /// The model's FLOPs, as a share of the 16-bit peak. As is usual, they leave out recompute and
    /// count attention with no causal mask, though within any sliding window.
    pub mfu: f64,
}

/// The GPU time of one unit for one micro-batch.
#[derive(Clone, Copy, Default)]
struct Work {
    total: f64,
    forward: f64,
    attention: f64,
    /// The host's time to launch it.
    host: f64,
}

/// The seconds of a unit's collectives, by phase.
#[derive(Clone, Copy, Default)]
struct Waits([f64; Phase::COUNT]);

impl Waits {
    fn add(&mut self, flow: &Flow, network: &Network) {
        self.0[flow.phase as usize] += flow.seconds(network);
    }

    fn of(&self, phase: Phase) -> f64 {
        self.0[phase as usize]
    }
}

/// The time of a micro-batch in the middle of a step, and with all that happens once.
#[derive(Clone, Copy)]
struct Pace {
    steady: f64,
    once: f64,
}

struct Timer<'a> {
    case: &'a Case<'a>,
    constants: &'a Constants,
}

impl Case<'_> {
    pub fn step(&self, network: &Network, constants: &Constants) -> Step {
        let timer = Timer { case: self, constants };
        let micro_batches = f64::from(self.batch.accum);
        let (mut waits, mut calls) = (Waits::default(), 0.0);
        self.layer_flows(|flow| {
            waits.add(&flow, network);
            calls += if flow.is_inline() { flow.calls } else { 0.0 };
        });
        let work = timer.layer(calls);
        let pace = timer.pace(&work, &waits);
        let stall = timer.beside(work.total, work.host) - work.total;

        let (mut step, mut fill, mut slowest) = (Step::default(), 0.0, 0.0f64);
        for stage in &self.cut.stages {
            let (layers, root) = (f64::from(stage.layers), timer.root(stage));
            // Nothing runs before the root's gather or after its reduction, so none of it is hidden.
            let (mut each, mut once) = (root, timer.optimizer(stage));
            let compute = micro_batches * (layers * work.total + root) + once;
            self.root_flows(stage, |flow| {
                *if flow.phase.is_once() { &mut once } else { &mut each } += flow.seconds(network);
            });
            let steady = layers * pace.steady + each;
            let seconds = (micro_batches - 1.0) * steady + layers * pace.once + each + once;
            fill += f64::from(stage.count) * steady;
            slowest = slowest.max(steady);
            if seconds > step.seconds {
                let launch = micro_batches * layers * stall;
                let communication = (seconds - compute - launch).max(0.0);
                step = Step { seconds, compute, launch, communication, ..step };
            }
        }
        step.bubble = (fill - slowest) / self.chunks();
        step.seconds += step.bubble;
        let tokens = self.global_batch() as f64 * f64::from(self.training().seq_len);
        step.tokens_per_s_per_gpu = tokens / step.seconds / f64::from(self.layout().site.world);
        let peak = self.workload.gpu.tflops * 1e12;
        step.mfu = step.tokens_per_s_per_gpu * self.model_flops() / peak;
        step
    }

    /// The FLOPs that one token needs.
    fn model_flops(&self) -> f64 {
        let shape = self.shape();
        let (layers, head) = (f64::from(shape.layers), self.head_weights());
        let passes = 2.0 + self.training().trained_share();
        2.0 * passes * (layers * shape.active_weights(1) + head) + 6.0 * layers * self.score_flops()
    }

    fn head_weights(&self) -> f64 {
        f64::from(self.shape().vocab) * f64::from(self.shape().hidden)
    }

    /// The FLOPs of one token's attention in one layer's forward pass.
    fn score_flops(&self) -> f64 {
        4.0 * self.shape().keys_seen(self.training().seq_len) * self.shape().query_width()
    }
}

impl Timer<'_> {
    /// The time of two things that run side by side: the longer, and more as they near each other.
    fn beside(&self, one: f64, other: f64) -> f64 {
        let (long, short, power) = (one.max(other), one.min(other), self.constants.overlap);
        if short == 0.0 {
            long
        } else {
            long * (1.0 + (short / long).powf(power)).powf(1.0 / power)
        }
    }

    fn streaming(&self, bytes: f64) -> f64 {
        bytes / (self.case.workload.gpu.memory_gb_s * 1e9)
    }

    /// The seconds of one FLOP in a large product: the tensor cores' time, and that of feeding them.
    fn flop(&self, precision: Precision) -> f64 {
        let gpu = &self.case.workload.gpu;
        let (tflops, width, efficiency) = match precision {
            Precision::Fp32 => (gpu.fp32_tflops, 2.0, 1.0),
            Precision::Bf16 | Precision::Fp16 => (gpu.tflops, 1.0, 1.0),
            Precision::Fp8 => {
                (gpu.fp8_tflops.unwrap_or(gpu.tflops), 0.5, self.constants.fp8_efficiency)
            }
        };
        (1e-12 / tflops + self.streaming(width / self.constants.flops_per_byte)) / efficiency
    }

    /// As [`flop`](Self::flop), for attention and the output projection, which stay out of fp8.
    fn wide_flop(&self) -> f64 {
        match self.case.training().number_format() {
            Precision::Fp8 => self.flop(Precision::Bf16),
            precision => self.flop(precision),
        }
    }

    /// Norms, activations, residuals and the loss, for a forward pass that makes `bytes`.
    fn pointwise(&self, bytes: f64) -> f64 {
        let fused =
            if self.case.training().is_compiled() { self.constants.fused_share } else { 1.0 };
        self.streaming(bytes * self.constants.pointwise_passes * fused)
    }

    /// What a micro-batch costs for each parameter, however few its tokens: the forward share, and all.
    fn weight_handling(&self, unit: &Unit, is_root: bool) -> (f64, f64) {
        let (case, trained) = (self.case, self.case.training().trained_share());
        let mut copies = [0.0; 2];
        let mut count = |flow: Flow| match (flow.phase, flow.collective) {
            (_, Collective::AllReduce) => {}
            (Phase::Forward, _) => copies[0] += flow.bytes,
            (Phase::Backward, _) => copies[1] += flow.bytes,
            _ => {}
        };
        case.state_flows(unit, is_root, &mut count);
        let [forward, backward] = copies.map(|bytes| bytes * self.constants.shard_passes);
        let whole = case.cut.grad_sync == GradSync::Last || !case.layout().gathers();
        let accumulated = if whole { unit.whole() } else { unit.shard() };
        let read = unit.whole() * case.width();
        let all =
            forward + backward + (2.0 + trained) * read + trained * accumulated * ACCUMULATE_BYTES;
        (self.streaming(forward + read), self.streaming(all))
    }

    fn layer(&self, collectives: f64) -> Work {
        let (case, training) = (self.case, self.case.training());
        let weights = case.shape().active_weights(case.layout().tp.reach.size);
        let products = 2.0 * weights * case.tokens() * self.flop(training.number_format());
        let scores = case.score_flops() * case.tokens() / case.tp();
        let scores = scores * self.wide_flop() / self.constants.attention_efficiency;
        let pointwise = self.pointwise(case.intermediates(false));
        let (handled_forward, handled) = self.weight_handling(&case.cut.layer, false);

        let (products_again, rest_again) = match case.recompute {
            Recompute::Selective => (0.5, 1.0),
            _ => (case.redone(), case.redone()),
        };
        let attention = scores * (1.0 + ATTENTION_BACKWARD + case.attention_redone());
        let total = products * (2.0 + training.trained_share() + products_again)
            + pointwise * (3.0 + rest_again)
            + attention
            + handled;
        let operators =
            LAYER_OPERATORS[usize::from(training.is_compiled())] * (1.0 + rest_again / 3.0);
        let host =
            (operators + collectives * COLLECTIVE_OPERATORS) * self.constants.launch_us * 1e-6;
        Work { total, forward: products + scores + pointwise + handled_forward, attention, host }
    }

    /// The embedding, the output projection and the loss, for one micro-batch.
    fn root(&self, stage: &Stage) -> f64 {
        let case = self.case;
        let handled = self.weight_handling(&stage.root, true).1;
        if !stage.has_loss {
            return handled;
        }
        let tokens = case.tokens() / case.tp();
        let passes = 2.0 + case.training().trained_share();
        let products = 2.0 * passes * case.head_weights() * tokens * self.wide_flop();
        let logits = tokens * f64::from(case.shape().vocab) * case.width();
        handled + products + 3.0 * self.pointwise(logits)
    }

    /// It reads and writes the weights, gradients and moments that this rank updates.
    fn optimizer(&self, stage: &Stage) -> f64 {
        let training = self.case.training();
        let updated = self.case.stage_params(stage, Unit::shard) * training.trained_share();
        self.streaming(2.0 * updated * (8.0 + training.optimizer_bytes()))
    }

    fn pace(&self, work: &Work, waits: &Waits) -> Pace {
        let attention = self.beside(work.attention, waits.of(Phase::Attention));
        let rest = self.beside(work.total - work.attention, waits.of(Phase::Products));
        let busy = self.beside(attention + rest + waits.of(Phase::Blocking), work.host);
        let forward = busy * work.forward / work.total;
        let passes = |first: f64, last: f64| {
            self.beside(forward, waits.of(Phase::Forward) + first)
                + self.beside(busy - forward, waits.of(Phase::Backward) + last)
        };
        let edges = passes(waits.of(Phase::FirstForward), waits.of(Phase::LastBackward));
        Pace { steady: passes(0.0, 0.0), once: edges + waits.of(Phase::AfterStep) }
    }
}
