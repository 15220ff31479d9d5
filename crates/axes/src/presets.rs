//! Ready-made rules: our strategies', and TransformerEngine's.

use mesh::{Mesh, Strategy};

use crate::{AxesError, Rules, error::axis_names};

/// The kinds of tensor that a strategy may shard differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TrainingState {
    /// The weights.
    Parameters,
    /// Their gradients, once reduced.
    Gradients,
    /// The optimizer's moments and master weights.
    Optimizer,
}

impl TrainingState {
    /// Whether a rank keeps only its shard of this state under `strategy`.
    pub fn is_sharded_by(self, strategy: Strategy) -> bool {
        match strategy {
            Strategy::Hybrid | Strategy::Full => true,
            Strategy::Zero2 | Strategy::HybridZero2 => self != Self::Parameters,
            Strategy::Zero1 => self == Self::Optimizer,
            _ => false,
        }
    }
}

impl Rules {
    /// The rules for activations and parameters on a strategy's mesh.
    ///
    /// | Logical axis | Mesh axes |
    /// |---|---|
    /// | `batch` | `dp_replicate`, `dp_shard` |
    /// | `seq` | `cp` |
    /// | `heads`, `kv_heads`, `mlp`, `vocab` | `tp` |
    /// | `embed` | `dp_shard`, `cp` if the strategy shards the tensor and they are free; else none |
    /// | `head_dim` | None |
    pub fn for_strategy(strategy: Strategy) -> Self {
        Self::for_state(strategy, TrainingState::Parameters)
    }

    /// The [same rules](Self::for_strategy) for gradients or optimizer state, which the ZeRO
    /// strategies shard while they keep the parameters whole.
    pub fn for_state(strategy: Strategy, state: TrainingState) -> Self {
        let mut rules = Self::new().rule("batch", ["dp_replicate", "dp_shard"]).rule("seq", ["cp"]);
        for name in ["heads", "kv_heads", "mlp", "vocab"] {
            rules = rules.rule(name, ["tp"]);
        }
        if state.is_sharded_by(strategy) {
            rules = rules.rule("embed", ["dp_shard", "cp"]);
        }
        rules.replicate("embed").replicate("head_dim")
    }
}

/// Which mesh axis serves which kind of parallelism, as in TransformerEngine's `MeshResource`.
/// Give it to [`AxisMapBuilder::resource`](crate::AxisMapBuilder::resource) for the rules of the
/// `nvte_…` logical axes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct MeshResource {
    data: Option<String>,
    fsdp: Option<String>,
    tensor: Option<String>,
    sequence: Option<String>,
    context: Option<String>,
}

impl MeshResource {
    /// No axis serves anything.
    pub fn new() -> Self {
        Self::default()
    }

    /// `dp_resource`. The batch uses it unless the fsdp axis is larger than 1.
    pub fn data(self, axis: impl Into<String>) -> Self {
        Self { data: Some(axis.into()), ..self }
    }

    /// `fsdp_resource`.
    pub fn fsdp(self, axis: impl Into<String>) -> Self {
        Self { fsdp: Some(axis.into()), ..self }
    }

    /// `tp_resource`.
    pub fn tensor(self, axis: impl Into<String>) -> Self {
        Self { tensor: Some(axis.into()), ..self }
    }

    /// `tpsp_resource`: tensor parallelism that also splits the sequence.
    pub fn sequence(self, axis: impl Into<String>) -> Self {
        Self { sequence: Some(axis.into()), ..self }
    }

    /// `cp_resource`.
    pub fn context(self, axis: impl Into<String>) -> Self {
        Self { context: Some(axis.into()), ..self }
    }

    pub(crate) fn rules(&self, mesh: &Mesh) -> Result<Rules, AxesError> {
        let size = |resource, axis: &Option<String>| match axis {
            None => Ok(1),
            Some(axis) => mesh.axis(axis).map(|found| found.size()).map_err(|_| {
                let known = axis_names(mesh);
                AxesError::ResourceAxisUnknown { resource, axis: axis.clone(), known }
            }),
        };
        let tensor = size("tensor", &self.tensor)?;
        let sequence = size("sequence", &self.sequence)?;
        if tensor > 1 && sequence > 1 {
            return Err(AxesError::TensorAndSequence { tensor, sequence });
        }
        let batch = if size("fsdp", &self.fsdp)? > 1 { &self.fsdp } else { &self.data };
        let model = if sequence > 1 { &self.sequence } else { &self.tensor };
        let table = [
            ("batch", batch),
            ("seqlen", &None),
            ("seqlen_tp", &self.sequence),
            ("seqlen_cp", &self.context),
            ("head", model),
            ("hidden", &None),
            ("hidden_tp", model),
            ("joined", &None),
            ("w_no_shard", &None),
            ("w_fsdp", &self.fsdp),
            ("w_tp", model),
            ("w_joined", &None),
        ];
        let mut rules = Rules::new();
        for (name, axis) in table {
            rules = rules.rule(format!("nvte_{name}"), axis);
        }
        Ok(rules)
    }
}
