//! The constants of the formulas, and what `cargo xtask` needs to fit them and to compare models with
//! other tools. Not part of the public interface.

mod fitted;

pub use fitted::{BANDS, FITTED};
use mesh::{Cluster, Plan};

pub use crate::model::Tensor;

use crate::{
    Band, Collective, CostError, Hardware, Memory, Model, Recompute, Step, Workload,
    batch::Batch,
    layout::{ClusterSizes, Layout, StridedRun},
    network::Network,
    partition::Partition,
    scenario::Scenario,
};

/// Every number that is fitted to measurements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Constants {
    /// The share of NVLink's rate that a collective reaches.
    pub link_efficiency: f64,
    /// The share of the NICs' rate that a collective reaches.
    pub network_efficiency: f64,
    /// The time to start a collective.
    pub collective_us: f64,
    /// The latency of a hop within a domain.
    pub link_hop_us: f64,
    /// The latency of a hop over the network.
    pub network_hop_us: f64,
    /// How much longer such a hop takes between ranks that are busy training.
    pub skew_us: f64,
    /// The further wait for each rank of a group that spans the network, when compute stops for it.
    pub straggler_us: f64,
    /// The 16-bit FLOPs of a matrix product for each byte that it waits for from memory.
    pub flops_per_byte: f64,
    /// The speed of attention, as a share of that of matrix products.
    pub attention_efficiency: f64,
    /// The share of fp8's ideal speed that is left after scaling and casting.
    pub fp8_efficiency: f64,
    /// How often pointwise kernels move each intermediate through memory in a forward pass.
    pub pointwise_passes: f64,
    /// The share of that which fusing leaves.
    pub fused_share: f64,
    /// How often FSDP moves a gathered or scattered buffer through memory.
    pub shard_passes: f64,
    /// The host's time to launch one operator.
    pub launch_us: f64,
    /// Two overlapping times combine as their p-norm, and this is p: 1 adds them, and infinity hides
    /// the shorter.
    pub overlap: f64,
    /// The bytes that the loss holds for each logit.
    pub loss_bytes: f64,
    /// What the allocator caches, as a share of the memory that is allocated and freed in each step.
    pub slack: f64,
}

/// Measured over estimated, on runs that were left out of the fit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bands {
    /// Step time under FSDP and its hybrid, with no pipeline.
    pub sharded_seconds: Band,
    /// Step time under ZeRO-1 and replication, with no pipeline.
    pub unsharded_seconds: Band,
    /// Step time with a pipeline, or with `tp` over the network.
    pub spread_seconds: Band,
    /// The allocator's peak.
    pub memory: Band,
}

/// The kinds of job whose step times have their own band, in the order of [`Bands`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is documented with its band")]
pub enum Regime {
    Sharded,
    Unsharded,
    Spread,
}

impl Regime {
    pub(crate) fn of(layout: &Layout) -> Self {
        if layout.pp.size > 1 || layout.tp.crosses_domains() {
            Self::Spread
        } else if layout.shards_weights() {
            Self::Sharded
        } else {
            Self::Unsharded
        }
    }

    pub(crate) fn band(self) -> Band {
        match self {
            Self::Sharded => BANDS.sharded_seconds,
            Self::Unsharded => BANDS.unsharded_seconds,
            Self::Spread => BANDS.spread_seconds,
        }
    }
}

/// A band of factors.
pub const fn band(low: f64, median: f64, high: f64) -> Band {
    Band { low, median, high }
}

/// A workload on a plan, ready to be estimated under many sets of constants.
#[derive(Clone, Debug)]
pub struct PreparedJob {
    workload: Workload,
    partition: Partition,
    batch: Batch,
}

impl PreparedJob {
    /// Runs the checks of [`Workload::estimate`].
    ///
    /// # Errors
    /// As there.
    pub fn new(workload: &Workload, plan: &Plan) -> Result<Self, CostError> {
        let layout = Layout::of(plan, ClusterSizes::new(plan.cluster()))?;
        let partition = Partition::new(workload, layout)?;
        let batch = Batch::of(&workload.training, layout.dp())?;
        Ok(Self { workload: workload.clone(), partition, batch })
    }

    pub(crate) fn case(&self) -> Scenario<'_> {
        let Self { workload, partition, batch } = self;
        let recompute = workload.training.recompute.unwrap_or(Recompute::None);
        Scenario { workload, partition, batch: *batch, recompute }
    }

    /// The memory of the fullest GPU.
    pub fn memory(&self, constants: &Constants) -> Memory {
        self.case().memory(constants)
    }

    /// The time of a step.
    pub fn step(&self, constants: &Constants) -> Step {
        self.case().step(
            &self.workload.network(&self.partition.layout.cluster_sizes, constants),
            constants,
        )
    }

    /// Whether a search would offer it.
    pub fn is_offered(&self, constants: &Constants) -> bool {
        self.memory(constants).fits_with_cache()
    }

    /// Which band its step time has.
    pub fn regime(&self) -> Regime {
        Regime::of(&self.partition.layout)
    }
}

/// The time of a collective over all of an idle `cluster`, as nccl-tests would measure it.
///
/// # Errors
/// A figure of `hardware` is out of range.
pub fn idle_collective(
    hardware: &Hardware,
    cluster: &Cluster,
    constants: &Constants,
    collective: Collective,
    bytes: f64,
) -> Result<f64, CostError> {
    let cluster_sizes = ClusterSizes::new(cluster);
    let idle = Constants { skew_us: 0.0, ..*constants };
    let network = Network::new(&hardware.gpu()?, hardware, &cluster_sizes, &idle);
    Ok(network.seconds(
        collective,
        cluster_sizes.group("world", &[StridedRun { size: cluster_sizes.world, stride: 1 }]),
        bytes,
    ))
}

/// The parameters of one layer of `model`, named as Hugging Face names them.
pub fn layer_tensors(model: &Model) -> impl Iterator<Item = &Tensor> {
    model.layer_tensors()
}

/// The parameters outside the layers: embeddings, the last norm, and an untied output projection.
pub fn outer_tensors(model: &Model) -> impl Iterator<Item = &Tensor> {
    model.outer_tensors()
}
