//! The time of a step.

use serde::Serialize;

use crate::{
    Collective, GradSync, Precision, Recompute,
    calibration::Constants,
    network::Network,
    partition::{Stage, Unit},
    scenario::Scenario,
    traffic::{CollectiveCalls, Phase},
};

/// The operators that the host launches for one layer's two passes.
const EAGER_LAYER_OPERATORS: f64 = 100.0;
const COMPILED_LAYER_OPERATORS: f64 = 40.0;
/// A collective's own bookkeeping, counted in operators.
const COLLECTIVE_OPERATORS: f64 = 10.0;
/// Fused attention computes its scores again, so its backward pass is 5 products to the forward's 2.
const ATTENTION_BACKWARD: f64 = 2.5;
/// Adding a fresh 16-bit gradient to an fp32 one reads both and writes one.
const ACCUMULATE_BYTES: f64 = 10.0;

/// The time of one optimizer step. `compute`, `launch`, `communication` and `bubble` sum to `seconds`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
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
struct ComputeTime {
    total: f64,
    forward: f64,
    attention: f64,
    /// The host's time to launch it.
    host: f64,
}

/// The seconds of a unit's collectives, by phase.
#[derive(Clone, Copy, Default)]
struct CommTime([f64; Phase::COUNT]);

impl CommTime {
    fn add(&mut self, calls: &CollectiveCalls, network: &Network) {
        self.0[calls.phase as usize] += calls.seconds(network);
    }

    fn of(&self, phase: Phase) -> f64 {
        self.0[phase as usize]
    }
}

/// The time of one layer for one micro-batch, communication included.
#[derive(Clone, Copy)]
struct LayerTime {
    /// In the middle of a step.
    steady: f64,
    /// With all that happens only once in a step.
    once: f64,
}

/// Computes the parts of a step's time.
struct Timer<'a> {
    scenario: &'a Scenario<'a>,
    constants: &'a Constants,
}

impl Scenario<'_> {
    pub fn step(&self, network: &Network, constants: &Constants) -> Step {
        let timer = Timer { scenario: self, constants };
        let micro_batches = f64::from(self.batch.accum);
        let mut comm = CommTime::default();
        let mut inline_calls = 0.0;
        self.layer_collectives(|calls| {
            comm.add(&calls, network);
            inline_calls += if calls.is_inline() { calls.count } else { 0.0 };
        });
        let work = timer.layer(inline_calls);
        let layer_time = timer.layer_time(&work, &comm);
        let stall = timer.overlapped(work.total, work.host) - work.total;

        let mut step = Step::default();
        // The time of one micro-batch through all stages, and through the slowest one.
        let mut fill = 0.0;
        let mut slowest = 0.0f64;
        for stage in &self.partition.stages {
            let layers = f64::from(stage.layers);
            let root = timer.root(stage);
            // Nothing runs before the root's gather or after its reduction, so none of it is hidden.
            let mut each = root;
            let mut once = timer.optimizer(stage);
            let compute = micro_batches * (layers * work.total + root) + once;
            self.root_collectives(stage, |calls| {
                if calls.phase.is_once() {
                    once += calls.seconds(network);
                } else {
                    each += calls.seconds(network);
                }
            });
            let steady = layers * layer_time.steady + each;
            let seconds = (micro_batches - 1.0) * steady + layers * layer_time.once + each + once;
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
        step.tokens_per_s_per_gpu =
            tokens / step.seconds / f64::from(self.layout().cluster_sizes.world);
        let peak = self.workload.gpu.tflops * 1e12;
        step.mfu = step.tokens_per_s_per_gpu * self.model_flops() / peak;
        step
    }

    /// The FLOPs that one token needs.
    fn model_flops(&self) -> f64 {
        let shape = self.shape();
        let layers = f64::from(shape.layers);
        let head = self.head_weights();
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
    /// The time of two things that overlap: the longer one's, and more as they near each other.
    fn overlapped(&self, one: f64, other: f64) -> f64 {
        let long = one.max(other);
        let short = one.min(other);
        let power = self.constants.overlap;
        if short == 0.0 {
            long
        } else {
            long * (1.0 + (short / long).powf(power)).powf(1.0 / power)
        }
    }

    /// The seconds that the GPU takes to move `bytes` through its memory.
    fn memory_time(&self, bytes: f64) -> f64 {
        bytes / (self.scenario.workload.gpu.memory_gb_s * 1e9)
    }

    /// The seconds of one FLOP in a large product: the tensor cores' time, and that of feeding them.
    fn flop(&self, precision: Precision) -> f64 {
        let gpu = &self.scenario.workload.gpu;
        let (tflops, width, efficiency) = match precision {
            Precision::Fp32 => (gpu.fp32_tflops, 2.0, 1.0),
            Precision::Bf16 | Precision::Fp16 => (gpu.tflops, 1.0, 1.0),
            Precision::Fp8 => {
                (gpu.fp8_tflops.unwrap_or(gpu.tflops), 0.5, self.constants.fp8_efficiency)
            }
        };
        (1e-12 / tflops + self.memory_time(width / self.constants.flops_per_byte)) / efficiency
    }

    /// As [`flop`](Self::flop), for attention and the output projection, which stay out of fp8.
    fn wide_flop(&self) -> f64 {
        match self.scenario.training().precision_or_default() {
            Precision::Fp8 => self.flop(Precision::Bf16),
            precision => self.flop(precision),
        }
    }

    /// Norms, activations, residuals and the loss, for a forward pass that makes `bytes`.
    fn pointwise(&self, bytes: f64) -> f64 {
        let fused =
            if self.scenario.training().is_compiled() { self.constants.fused_share } else { 1.0 };
        self.memory_time(bytes * self.constants.pointwise_passes * fused)
    }

    /// The time that a micro-batch spends on copying and reading a unit's weights and gradients,
    /// however few tokens it has.
    fn weight_handling(&self, unit: &Unit, is_root: bool) -> ComputeTime {
        let scenario = self.scenario;
        let trained = scenario.training().trained_share();
        let mut forward = 0.0;
        let mut backward = 0.0;
        scenario.state_collectives(unit, is_root, |calls| match (calls.phase, calls.collective) {
            (_, Collective::AllReduce) => {}
            (Phase::Forward, _) => forward += calls.bytes,
            (Phase::Backward, _) => backward += calls.bytes,
            _ => {}
        });
        forward *= self.constants.shard_passes;
        backward *= self.constants.shard_passes;
        let keeps_whole =
            scenario.partition.grad_sync == GradSync::Last || !scenario.layout().shards_weights();
        let accumulated = if keeps_whole { unit.whole() } else { unit.shard() };
        let read = unit.whole() * scenario.element_bytes();
        let all =
            forward + backward + (2.0 + trained) * read + trained * accumulated * ACCUMULATE_BYTES;
        ComputeTime {
            total: self.memory_time(all),
            forward: self.memory_time(forward + read),
            ..ComputeTime::default()
        }
    }

    fn layer(&self, collectives: f64) -> ComputeTime {
        let scenario = self.scenario;
        let training = scenario.training();
        let weights = scenario.shape().active_weights(scenario.layout().tp.size);
        let products =
            2.0 * weights * scenario.tokens() * self.flop(training.precision_or_default());
        let scores = scenario.score_flops() * scenario.tokens() / scenario.tp();
        let scores = scores * self.wide_flop() / self.constants.attention_efficiency;
        let pointwise = self.pointwise(scenario.intermediates(false));
        let handled = self.weight_handling(&scenario.partition.layer, false);

        let (products_again, rest_again) = match scenario.recompute {
            Recompute::Selective => (0.5, 1.0),
            _ => (scenario.recomputed(), scenario.recomputed()),
        };
        let attention = scores * (1.0 + ATTENTION_BACKWARD + scenario.attention_recomputed());
        let total = products * (2.0 + training.trained_share() + products_again)
            + pointwise * (3.0 + rest_again)
            + attention
            + handled.total;
        let operators =
            if training.is_compiled() { COMPILED_LAYER_OPERATORS } else { EAGER_LAYER_OPERATORS };
        let operators = operators * (1.0 + rest_again / 3.0);
        let host =
            (operators + collectives * COLLECTIVE_OPERATORS) * self.constants.launch_us * 1e-6;
        ComputeTime {
            total,
            forward: products + scores + pointwise + handled.forward,
            attention,
            host,
        }
    }

    /// The embedding, the output projection and the loss, for one micro-batch.
    fn root(&self, stage: &Stage) -> f64 {
        let scenario = self.scenario;
        let handled = self.weight_handling(&stage.root, true).total;
        if !stage.has_loss {
            return handled;
        }
        let tokens = scenario.tokens() / scenario.tp();
        let passes = 2.0 + scenario.training().trained_share();
        let products = 2.0 * passes * scenario.head_weights() * tokens * self.wide_flop();
        let logits = tokens * f64::from(scenario.shape().vocab) * scenario.element_bytes();
        handled + products + 3.0 * self.pointwise(logits)
    }

    /// The optimizer reads and writes the weights, gradients and moments that this rank updates.
    fn optimizer(&self, stage: &Stage) -> f64 {
        let training = self.scenario.training();
        let updated = self.scenario.stage_params(stage, Unit::shard) * training.trained_share();
        self.memory_time(2.0 * updated * (8.0 + training.optimizer_bytes()))
    }

    fn layer_time(&self, work: &ComputeTime, comm: &CommTime) -> LayerTime {
        let attention = self.overlapped(work.attention, comm.of(Phase::Attention));
        let rest = self.overlapped(work.total - work.attention, comm.of(Phase::Products));
        let busy = self.overlapped(attention + rest + comm.of(Phase::Blocking), work.host);
        let forward = busy * work.forward / work.total;
        let passes = |first: f64, last: f64| {
            self.overlapped(forward, comm.of(Phase::Forward) + first)
                + self.overlapped(busy - forward, comm.of(Phase::Backward) + last)
        };
        let edges = passes(comm.of(Phase::FirstForward), comm.of(Phase::LastBackward));
        LayerTime { steady: passes(0.0, 0.0), once: edges + comm.of(Phase::AfterStep) }
    }
}
