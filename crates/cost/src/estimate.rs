//! A workload, and its estimate on a plan.

use mesh::{Finding, Plan};
use util::{message, setting};

use crate::{
    CostError, Gpu, Hardware, Memory, Model, Precision, Recompute, Step, Traffic, Training,
    calibration::{BANDS, Constants, FITTED, PreparedJob, Regime},
    findings,
    layout::ClusterSizes,
    network::Network,
    scenario::Scenario,
};

/// A model, how it is trained, and on what.
///
/// ```
/// # use {mesh::*, meshplan_cost::*};
/// let hardware = Hardware::new(Gpu::named("H100")?);
/// let workload = Workload::new(Model::preset("llama3-8b")?, Training::new(4096), hardware)?;
/// let cluster = Cluster::builder().nodes(2).devices_per_node(8).build()?;
/// let estimate = workload.estimate(&Request::new(Strategy::Full).resolve(&cluster)?)?;
/// assert!(estimate.fits && estimate.memory.total < 80 << 30);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub(crate) model: Model,
    pub(crate) training: Training,
    pub(crate) hardware: Hardware,
    /// With the overrides of `hardware` applied.
    pub(crate) gpu: Gpu,
}

/// What a [`Workload`] costs on one plan.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    /// The model's parameters.
    pub params: u64,
    /// The sequences that a data-parallel rank takes at once.
    pub micro_batch: u32,
    /// The micro-batches in a step.
    pub grad_accum: u32,
    /// The sequences in a step.
    pub global_batch: u64,
    /// What the backward pass computes again.
    pub recompute: Recompute,
    /// The memory of the fullest GPU.
    pub memory: Memory,
    /// Whether that is within the GPU's.
    pub fits: bool,
    /// The time of a step, as if it fitted.
    pub step: Step,
    /// The collectives of a step, by axis.
    pub traffic: Vec<Traffic>,
    /// The error of the step time.
    pub seconds_band: Band,
    /// The error of the memory.
    pub memory_band: Band,
    /// Whether it fails to fit and what would help, what was assumed, and what was never validated.
    pub findings: Vec<Finding>,
}

/// Eight in ten published runs measured between `low` and `high` times their estimate, when they
/// were left out of the fit.
///
/// The band of memory is the same for every strategy, and comes mostly from ZeRO-1 and DDP runs.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Band {
    /// The 10th percentile.
    pub low: f64,
    /// The median.
    pub median: f64,
    /// The 90th percentile.
    pub high: f64,
}

impl Workload {
    /// Checks the three against each other.
    ///
    /// # Errors
    /// A figure out of range, settings that contradict each other, or a precision that the GPU lacks.
    pub fn new(model: Model, training: Training, hardware: Hardware) -> Result<Self, CostError> {
        training.check(model.layers())?;
        let gpu = hardware.gpu()?;
        let precision = training.precision_or_default();
        let lacking = match precision {
            Precision::Bf16 => !gpu.bf16,
            Precision::Fp8 => gpu.fp8_tflops.is_none(),
            _ => false,
        };
        if lacking {
            let other = if gpu.bf16 { Precision::Bf16 } else { Precision::Fp16 };
            let cause = format!("the {} has no {precision}", gpu.name);
            let fix = message!("set {}", setting("precision", other));
            return Err(CostError::new("precision", cause, fix).also_about("gpu"));
        }
        Ok(Self { model, training, hardware, gpu })
    }

    /// The GPU, with the overrides of its memory, its speed and its link applied.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The memory, traffic and step time on `plan`. Not fitting is a finding, not an error.
    ///
    /// # Errors
    /// A plan with no strategy, or degrees that do not divide the heads, the experts, the sequence
    /// or the global batch.
    pub fn estimate(&self, plan: &Plan) -> Result<Estimate, CostError> {
        Ok(PreparedJob::new(self, plan)?.case().estimate(plan))
    }

    pub(crate) fn network(&self, cluster_sizes: &ClusterSizes, constants: &Constants) -> Network {
        Network::new(&self.gpu, &self.hardware, cluster_sizes, constants)
    }
}

impl Scenario<'_> {
    pub fn estimate(&self, plan: &Plan) -> Estimate {
        let network = self.workload.network(&self.layout().cluster_sizes, &FITTED);
        let memory = self.memory(&FITTED);
        let step = self.step(&network, &FITTED);
        Estimate {
            params: self.workload.model.params(),
            micro_batch: self.batch.micro,
            grad_accum: self.batch.accum,
            global_batch: self.global_batch(),
            recompute: self.recompute,
            memory,
            fits: memory.fits(),
            step,
            traffic: self.traffic(&network),
            seconds_band: Regime::of(self.layout()).band(),
            memory_band: BANDS.memory,
            findings: findings::of(self, plan, &memory),
        }
    }
}
