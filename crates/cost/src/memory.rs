//! The memory of one GPU at its peak.

use serde::Serialize;

use crate::{
    GradSync, Recompute,
    calibration::{BANDS, Constants},
    gpu::GIB,
    partition::{Stage, Unit},
    scenario::Scenario,
};

/// The CUDA context, with the kernels and workspaces of its libraries.
const CONTEXT_BYTES: f64 = 0.6e9;
/// NCCL's buffers for one communicator, which measure 0.5 to 0.7 GB.
const COMMUNICATOR_BYTES: f64 = 0.6e9;
/// Weights that train, and gradients that accumulate, are kept in fp32.
const MASTER_BYTES: f64 = 4.0;

/// The memory of the fullest GPU, in bytes. The items from `parameters` to `context` sum to `total`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Memory {
    /// Everything.
    pub total: u64,
    /// Stored weights.
    pub parameters: u64,
    /// Stored gradients.
    pub gradients: u64,
    /// The optimizer's moments, and its fp32 weights where those are not the stored ones.
    pub optimizer: u64,
    /// Whole weights and gradients of the units in use, or kept between passes.
    pub gathered: u64,
    /// What one micro-batch keeps for its backward pass, and the layer being worked on.
    pub activations: u64,
    /// What the other micro-batches in flight in a pipeline keep.
    pub pipeline: u64,
    /// The logits, and the loss's copies of them.
    pub logits: u64,
    /// What the allocator caches beyond what is in use, as far as there is room for it.
    pub slack: u64,
    /// NCCL's buffers.
    pub communicators: u64,
    /// The CUDA context.
    pub context: u64,
    /// What the GPU has.
    pub capacity: u64,
    /// The pipeline stage that the fullest GPU runs, from 0.
    pub stage: u32,
    /// The total on a GPU with room for all that the allocator would cache.
    #[serde(skip)]
    pub(crate) total_with_cache: u64,
}

impl Memory {
    /// What PyTorch would report as its reserved peak: all but NCCL's buffers and the context.
    pub fn reserved(&self) -> u64 {
        self.total.saturating_sub(self.communicators).saturating_sub(self.context)
    }

    pub(crate) fn fits(&self) -> bool {
        self.total <= self.capacity
    }

    /// Whether it fits without making the allocator free its cache, which stalls the GPU.
    pub(crate) fn fits_with_cache(&self) -> bool {
        self.total_with_cache <= self.capacity
    }

    /// Whether it still fits at the top of the error band.
    pub(crate) fn fits_with_margin(&self) -> bool {
        self.total_with_cache as f64 * BANDS.memory.high <= self.capacity as f64
    }
}

impl Scenario<'_> {
    pub fn memory(&self, constants: &Constants) -> Memory {
        let stages = self.partition.stages.iter().map(|stage| self.stage_memory(stage, constants));
        stages
            .rev()
            .max_by_key(|memory| (memory.total, memory.total_with_cache))
            .unwrap_or_default()
    }

    fn stage_memory(&self, stage: &Stage, constants: &Constants) -> Memory {
        let [parameters, gradients, optimizer] = self.state(stage).map(whole_bytes);
        let kept = f64::from(stage.layers) * self.kept_by_layer();
        let in_flight = self.in_flight(stage);
        let logits = self.tokens() * f64::from(self.shape().vocab) / self.tp();
        let logits = if stage.has_loss { logits * self.bytes_per_logit(constants) } else { 0.0 };
        // The logits are freed before any layer is computed again, so only the larger counts.
        let working = self.working_set();
        let transient = [
            self.gathered(stage),
            kept + (working - logits).max(0.0),
            kept * (in_flight - 1.0),
            logits,
        ];
        // The allocator caches the blocks of whichever of those two is smaller, and fragments of all
        // transient memory. It frees its cache rather than fail.
        let cached =
            whole_bytes(working.min(logits) + transient.iter().sum::<f64>() * constants.slack);
        let [gathered, activations, pipeline, logits] = transient.map(whole_bytes);
        let communicators = whole_bytes(self.layout().communicators as f64 * COMMUNICATOR_BYTES);
        let context = whole_bytes(CONTEXT_BYTES);
        let state = [parameters, gradients, optimizer, communicators, context];
        let needed =
            transient.map(whole_bytes).into_iter().chain(state).fold(0, u64::saturating_add);
        let capacity = whole_bytes(self.workload.gpu.memory_gib * GIB);
        let slack = cached.min(capacity.saturating_sub(needed));
        Memory {
            total: needed + slack,
            parameters,
            gradients,
            optimizer,
            gathered,
            activations,
            pipeline,
            logits,
            slack,
            communicators,
            context,
            capacity,
            total_with_cache: needed.saturating_add(cached),
            stage: stage.index,
        }
    }

    fn bytes_per_logit(&self, constants: &Constants) -> f64 {
        match self.training().fused_loss {
            // The logits and their gradient.
            Some(true) => 2.0 * self.element_bytes(),
            _ => constants.loss_bytes,
        }
    }

    /// The parameters of a stage, where `measure` gives those of a unit: whole, or one shard.
    pub fn stage_params(&self, stage: &Stage, measure: impl Fn(&Unit) -> f64) -> f64 {
        f64::from(stage.layers) * measure(&self.partition.layer) + measure(&stage.root)
    }

    /// The bytes of the parameters, the gradients and the optimizer's state.
    pub fn state(&self, stage: &Stage) -> [f64; 3] {
        let width = self.element_bytes();
        let trained = self.training().trained_share();
        let moments = self.training().optimizer_bytes();
        let shard = self.stage_params(stage, Unit::shard);
        if self.layout().shards_weights() {
            let stored = trained * MASTER_BYTES + (1.0 - trained) * width;
            return [stored, trained * MASTER_BYTES, trained * moments].map(|bytes| bytes * shard);
        }
        let whole = self.stage_params(stage, Unit::whole);
        let master = if width < MASTER_BYTES { MASTER_BYTES } else { 0.0 };
        [whole * width, whole * trained * MASTER_BYTES, shard * trained * (master + moments)]
    }

    /// The bytes of whole weights and gradients that exist beside the stored ones.
    fn gathered(&self, stage: &Stage) -> f64 {
        let layout = self.layout();
        let width = self.element_bytes();
        let trained = self.training().trained_share();
        let layer = self.partition.layer.whole();
        let root = stage.root.whole();
        let all = self.stage_params(stage, Unit::whole);
        // The backward pass makes whole gradients before they are summed into the stored ones.
        // FSDP frees each unit's at once.
        let fresh_gradient = trained * width * layer.max(root);
        if !layout.shards_weights() {
            return if width < MASTER_BYTES { trained * width * all } else { fresh_gradient };
        }
        let shards = layout.dense.shards.size;
        let weights = match self.partition.regather.ranks(shards, false) {
            // Unsharded fp32 weights are used where they are.
            _ if shards == 1 && width == MASTER_BYTES => 0.0,
            // Only weights that train need a narrower copy.
            _ if shards == 1 => trained * all,
            1 => all,
            // The unit in use and the one being fetched.
            ranks => {
                let partly = if ranks < shards { all / f64::from(ranks) } else { 0.0 };
                all.min(root + 2.0 * layer + partly)
            }
        };
        let accumulated = match self.partition.grad_sync {
            GradSync::Last if self.batch.accum > 1 => {
                (all - self.stage_params(stage, Unit::shard)).max(0.0)
            }
            _ => 0.0,
        };
        let scatter_input =
            if shards > 1 { self.reduce_element_bytes() * layer.max(root) } else { 0.0 };
        weights * width + fresh_gradient + trained * (scatter_input + accumulated * MASTER_BYTES)
    }

    /// The bytes of every intermediate of one layer's forward pass that its backward pass reads.
    /// Attention is taken to be fused, so no score matrix is among them.
    pub fn intermediates(&self, fused: bool) -> f64 {
        let shape = self.shape();
        let mlp_tensors = match (shape.gated_mlp, fused) {
            (true, false) => 4.0,
            (true, true) => 3.0,
            (false, _) => 2.0,
        };
        // Experts take a copy of each token, and give one back.
        let routed = shape.experts.map_or(0.0, |experts| 2.0 * f64::from(experts.top_k));
        let split = (4.0 + routed) * f64::from(shape.hidden)
            + 2.0 * shape.query_width()
            + mlp_tensors * shape.active_ffn();
        let keys = 2.0 * shape.key_width(self.layout().tp.size);
        self.tokens() * self.element_bytes() * (split / self.tp() + keys)
    }

    /// The two inputs that tensor parallelism gathers, beyond this rank's own part of them.
    fn gathered_inputs(&self) -> f64 {
        2.0 * self.residual() * (1.0 - 1.0 / self.tp())
    }

    /// What the mean layer keeps from its forward pass until its backward pass.
    fn kept_by_layer(&self) -> f64 {
        let shape = self.shape();
        let input = self.residual() / self.tp();
        if self.recompute == Recompute::Selective {
            // Queries, values, the attention output, and the first and last products of the MLP.
            let split = (2.0 * shape.query_width() + shape.active_ffn()) / self.tp();
            let values = shape.key_width(self.layout().tp.size);
            return 2.0 * input + self.tokens() * self.element_bytes() * (split + values);
        }
        let inputs = if self.regathers_inputs() { 0.0 } else { self.gathered_inputs() };
        let all = self.intermediates(self.training().is_compiled()) + inputs;
        self.recomputed() * input + (1.0 - self.recomputed()) * all
    }

    /// The bytes of the layer that is being recomputed, with its activation gradients. Without
    /// recomputation those gradients reuse memory that the backward pass has already freed.
    fn working_set(&self) -> f64 {
        let layer = self.intermediates(self.training().is_compiled()) + self.gathered_inputs();
        let dropped = self.recompute == Recompute::Selective || self.recomputed() > 0.0;
        let others = f64::from(self.layout().cp.size - 1);
        layer * if dropped { 2.0 } else { 0.0 } + self.keys_and_values() * others.min(2.0)
    }

    /// The keys and values of one layer for this rank's part of a micro-batch.
    pub fn keys_and_values(&self) -> f64 {
        2.0 * self.tokens() * self.shape().key_width(self.layout().tp.size) * self.element_bytes()
    }
}

pub(crate) fn whole_bytes(bytes: f64) -> u64 {
    bytes.round() as u64
}
