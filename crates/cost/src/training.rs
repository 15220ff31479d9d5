//! How the model is trained.

use std::{fmt, str::FromStr};

use util::{
    key, message,
    parse::{DTYPE_MODULES, Named},
    setting,
    text::{quoted, suggest},
};

use crate::{CostError, error::check_count};

/// The batch, the precision and the other choices that set the cost of a step. They are checked by
/// [`Workload::new`](crate::Workload::new). A search keeps whatever is set here.
///
/// ```
/// # use meshplan_cost::*;
/// let training = Training::new(8192).global_batch(512).recompute("selective".parse()?);
/// # Ok::<(), CostError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Training {
    pub(crate) seq_len: u32,
    pub(crate) micro_batch: Option<u32>,
    pub(crate) grad_accum: Option<u32>,
    pub(crate) global_batch: Option<u32>,
    pub(crate) precision: Option<Precision>,
    pub(crate) reduce_precision: Option<Precision>,
    pub(crate) recompute: Option<Recompute>,
    pub(crate) compile: Option<bool>,
    pub(crate) fused_loss: Option<bool>,
    pub(crate) optimizer: Option<Optimizer>,
    pub(crate) trainable: Option<f64>,
    pub(crate) schedule: Option<Schedule>,
    pub(crate) virtual_stages: Option<u32>,
    pub(crate) reshard_after_forward: Option<ReshardAfterForward>,
    pub(crate) grad_sync: Option<GradSync>,
    pub(crate) overlap_tp: Option<bool>,
}

impl Training {
    /// Sequences of `seq_len` tokens, with every default.
    pub fn new(seq_len: u32) -> Self {
        Self {
            seq_len,
            micro_batch: None,
            grad_accum: None,
            global_batch: None,
            precision: None,
            reduce_precision: None,
            recompute: None,
            compile: None,
            fused_loss: None,
            optimizer: None,
            trainable: None,
            schedule: None,
            virtual_stages: None,
            reshard_after_forward: None,
            grad_sync: None,
            overlap_tp: None,
        }
    }

    setters! {
        /// The sequences that a data-parallel rank takes at once; 1 by default.
        micro_batch: u32,
        /// The micro-batches in a step; 1 by default.
        grad_accum: u32,
        /// The sequences in a step, over all ranks.
        global_batch: u32,
        /// What matrices are multiplied in; bf16 by default. Weights that train keep an fp32 copy.
        precision: Precision,
        /// What gradients are summed across ranks in; by default, what they are computed in where
        /// weights are sharded, and fp32 where they are not.
        reduce_precision: Precision,
        /// What the backward pass computes again; nothing by default.
        recompute: Recompute,
        /// Whether kernels are fused, as by `torch.compile` or Transformer Engine; false by default.
        compile: bool,
        /// Whether the loss works on the logits in place, with no fp32 copy; false by default.
        fused_loss: bool,
        /// AdamW by default.
        optimizer: Optimizer,
        /// The share of the weights that train, such as 0.01 for LoRA; 1 by default.
        trainable: f64,
        /// 1F1B by default, or interleaved if there are virtual stages.
        schedule: Schedule,
        /// The model chunks on each pipeline rank; 2 by default when interleaved.
        virtual_stages: u32,
        /// By default every unit but the root is resharded, and none under a pipeline or ZeRO-2.
        reshard_after_forward: ReshardAfterForward,
        /// [`GradSync::AllReduceLast`] by default, or [`GradSync::Last`] under a pipeline.
        grad_sync: GradSync,
        /// Whether tensor-parallel collectives run beside the matrix products; false by default.
        overlap_tp: bool,
    }

    pub(crate) fn precision_or_default(&self) -> Precision {
        self.precision.unwrap_or(Precision::Bf16)
    }

    pub(crate) fn trained_share(&self) -> f64 {
        self.trainable.unwrap_or(1.0)
    }

    pub(crate) fn optimizer_bytes(&self) -> f64 {
        self.optimizer.unwrap_or(Optimizer::AdamW).bytes()
    }

    pub(crate) fn is_compiled(&self) -> bool {
        self.compile == Some(true)
    }

    /// The model chunks on each rank of a pipeline.
    pub(crate) fn chunks(&self) -> u32 {
        let is_interleaved = self.schedule == Some(Schedule::Interleaved);
        self.virtual_stages.unwrap_or(if is_interleaved { 2 } else { 1 })
    }

    pub(crate) fn check(&self, layers: u32) -> Result<(), CostError> {
        let counts = [
            ("seq_len", Some(self.seq_len)),
            ("micro_batch", self.micro_batch),
            ("grad_accum", self.grad_accum),
            ("global_batch", self.global_batch),
            ("virtual_stages", self.virtual_stages),
        ];
        for (name, value) in counts {
            if let Some(value) = value {
                check_count(name, value)?;
            }
        }
        if let Some(share) = self.trainable.filter(|&share| !(share > 0.0 && share <= 1.0)) {
            let cause = message!("{} is {share:?}", key("trainable"));
            let fix = "use a share above 0 and up to 1, such as 0.01";
            return Err(CostError::new("trainable", cause, fix));
        }
        if self.reduce_precision == Some(Precision::Fp8) {
            let cause = "summing gradients in fp8 is not modelled";
            return Err(CostError::new("reduce_precision", cause, "use bf16, fp16 or fp32"));
        }
        if let Some(Recompute::Layers(count)) = self.recompute
            && count > layers
        {
            let cause = format!("cannot recompute {count} of {layers} layers");
            let fix = message!("lower {}", key("recompute"));
            return Err(CostError::new("recompute", cause, fix).with_size("layers", layers));
        }
        if let Some(schedule @ (Schedule::OneFOneB | Schedule::GPipe)) = self.schedule
            && self.chunks() > 1
        {
            let cause = format!("{schedule} has 1 stage on each rank, not {}", self.chunks());
            let fix = message!("set {}", setting("schedule", Schedule::Interleaved));
            return Err(CostError::new("virtual_stages", cause, fix));
        }
        Ok(())
    }
}

/// The error for a `name` that `setting` does not take. `others` follows the list of known names.
fn unknown_name<T: Named>(setting: &'static str, name: &str, others: &str) -> CostError {
    let cause = message!("{} is {}, which is not modelled", key(setting), quoted(name));
    CostError::new(setting, cause, suggest(name, T::main_names()) + others)
}

/// Parses and prints the enum that the setting `$key` takes, by its table of names.
macro_rules! by_name {
    ($kind:ident, $key:literal) => {
        impl FromStr for $kind {
            type Err = CostError;

            fn from_str(name: &str) -> Result<Self, CostError> {
                Self::from_name(name).ok_or_else(|| unknown_name::<Self>($key, name, ""))
            }
        }

        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.main_name())
            }
        }
    };
}

/// A number format. It also parses from the names of Python's types, such as `torch.bfloat16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// 32 bits, multiplied as TF32 where the GPU has it.
    Fp32,
    /// bfloat16.
    Bf16,
    /// float16.
    Fp16,
    /// bf16, with the matrix products of the layers in 8 bits.
    Fp8,
}

impl Named for Precision {
    const NAMES: &[(Self, &[&str])] = &[
        (Self::Fp32, &["fp32", "float32", "f32", "float", "tf32"]),
        (Self::Bf16, &["bf16", "bfloat16", "bf16-mixed"]),
        (Self::Fp16, &["fp16", "float16", "f16", "half", "16-mixed"]),
        (Self::Fp8, &["fp8", "float8", "float8_e4m3fn", "float8_e5m2"]),
    ];
    const PREFIXES: &[&str] = DTYPE_MODULES;
}
by_name!(Precision, "precision");

impl Precision {
    /// The width of an activation or a gathered weight.
    pub(crate) fn bytes(self) -> f64 {
        if self == Self::Fp32 { 4.0 } else { 2.0 }
    }
}

/// An optimizer, told apart by the state that it keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Optimizer {
    /// Two fp32 moments: Adam, AdamW or LAMB.
    AdamW,
    /// Two 8-bit moments.
    AdamW8Bit,
    /// One fp32 moment: SGD with momentum, or Lion.
    Momentum,
    /// Factored moments, which come to almost nothing.
    Adafactor,
    /// No state.
    Sgd,
}

impl Named for Optimizer {
    const NAMES: &[(Self, &[&str])] = &[
        (Self::AdamW, &["adamw", "adam", "lamb"]),
        (Self::AdamW8Bit, &["adamw-8bit", "adam-8bit"]),
        (Self::Momentum, &["momentum", "sgd-momentum", "lion"]),
        (Self::Adafactor, &["adafactor"]),
        (Self::Sgd, &["sgd"]),
    ];
}
by_name!(Optimizer, "optimizer");

impl Optimizer {
    /// The bytes of state for each weight.
    pub(crate) fn bytes(self) -> f64 {
        match self {
            Self::AdamW => 8.0,
            Self::Momentum => 4.0,
            Self::AdamW8Bit => 2.0,
            Self::Adafactor | Self::Sgd => 0.0,
        }
    }
}

/// The order in which a pipeline runs its micro-batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// One forward, one backward.
    OneFOneB,
    /// 1F1B over several chunks of the model on each rank.
    Interleaved,
    /// Every forward, then every backward.
    GPipe,
}

impl Named for Schedule {
    const NAMES: &[(Self, &[&str])] = &[
        (Self::OneFOneB, &["1f1b"]),
        (Self::Interleaved, &["interleaved", "interleaved-1f1b"]),
        (Self::GPipe, &["gpipe", "afab"]),
    ];
}
by_name!(Schedule, "schedule");

/// Which micro-batches sum their gradients across ranks. Where gradients are not sharded, they
/// are summed on the last unless this is [`Every`](Self::Every).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GradSync {
    /// All of them.
    Every,
    /// Every micro-batch reduce-scatters, and only the last all-reduces.
    AllReduceLast,
    /// Only the last, so whole gradients are kept until then.
    Last,
}

impl Named for GradSync {
    const NAMES: &[(Self, &[&str])] = &[
        (Self::Every, &["every"]),
        (Self::AllReduceLast, &["all-reduce-last"]),
        (Self::Last, &["last"]),
    ];
}
by_name!(GradSync, "grad_sync");

/// What becomes of gathered weights between the forward and the backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReshardAfterForward {
    /// They are freed, the root unit's too.
    Always,
    /// They are kept.
    Never,
    /// They are sharded over this many neighbours, which gather them again.
    To(u32),
}

/// What the backward pass computes again instead of keeping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recompute {
    /// Nothing.
    None,
    /// The attention kernel, as in Megatron's selective mode.
    Attention,
    /// All but attention and every second matrix product, as in torchtitan's selective mode.
    Selective,
    /// Every second layer, whole.
    Alternate,
    /// This many layers, whole. It is written `layers:N`.
    Layers(u32),
    /// Every layer.
    Full,
}

impl Named for Recompute {
    const NAMES: &[(Self, &[&str])] = &[
        (Self::None, &["none", "false"]),
        (Self::Attention, &["attention", "attention_only"]),
        (Self::Selective, &["selective", "selective_op"]),
        (Self::Alternate, &["alternate", "selective_layer"]),
        (Self::Full, &["full", "true"]),
    ];
}

impl Recompute {
    /// The share of the layers that run their whole forward pass again.
    pub(crate) fn recomputed_share(self, layers: u32) -> f64 {
        let again = match self {
            Self::None | Self::Attention | Self::Selective => 0,
            Self::Alternate => layers / 2,
            Self::Layers(count) => count,
            Self::Full => layers,
        };
        f64::from(again) / f64::from(layers)
    }
}

impl FromStr for Recompute {
    type Err = CostError;

    fn from_str(name: &str) -> Result<Self, CostError> {
        let lower = name.to_lowercase();
        if let Some(Ok(layers)) = lower.strip_prefix("layers:").map(|n| n.trim().parse()) {
            return Ok(Self::Layers(layers));
        }
        Self::from_name(name)
            .ok_or_else(|| unknown_name::<Self>("recompute", name, ", or layers:N"))
    }
}

impl fmt::Display for Recompute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Layers(layers) => f.pad(&format!("layers:{layers}")),
            _ => f.pad(self.main_name()),
        }
    }
}
