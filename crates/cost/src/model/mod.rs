//! The shape of a decoder-only transformer.

mod builder;
mod config;
mod presets;
mod tensors;

use std::sync::Arc;

pub use builder::ModelBuilder;
pub(crate) use tensors::Split;
pub use tensors::Tensor;
use tensors::{Blocks, Tensors};

use util::{key, message};

use crate::{CostError, error::check_count};

const MAX_PARAMS: f64 = 1e15;

/// A decoder-only transformer whose layers are all alike. Cheap to clone.
///
/// ```
/// # use meshplan_cost::*;
/// assert_eq!(Model::preset("llama3-8b")?.params(), 8_030_261_248);
/// let gpt2 = r#"{"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}"#;
/// assert_eq!(Model::from_config(gpt2)?.params(), 124_439_808);
/// # Ok::<(), CostError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub(crate) shape: Shape,
    tensors: Arc<Tensors>,
    pub(crate) shape_guessed: bool,
}

/// The sizes of a model.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Shape {
    pub layers: u32,
    pub hidden: u32,
    /// The width of the MLP, or of one expert.
    pub ffn: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub vocab: u32,
    pub gated_mlp: bool,
    pub tied_embeddings: bool,
    pub experts: Option<Experts>,
    pub window: Option<Window>,
    blocks: Blocks,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Experts {
    pub count: u32,
    pub top_k: u32,
    /// The width of an MLP that every token passes as well, or 0.
    pub shared_ffn: u32,
}

/// Sliding-window attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    pub tokens: u32,
    pub layers: u32,
}

impl Model {
    /// Starts a Llama-like model from its sizes.
    pub fn builder() -> ModelBuilder {
        ModelBuilder::default()
    }

    fn new(shape: Shape) -> Result<Self, CostError> {
        shape.check()?;
        let tensors = Tensors::of(&shape);
        let size = |tensors: &[Tensor]| tensors.iter().map(Tensor::size).sum::<f64>();
        let outer = size(&tensors.input) + size(&tensors.output);
        let params = f64::from(shape.layers) * size(&tensors.layer) + outer;
        if params > MAX_PARAMS {
            let cause = format!(
                "the model comes to {params:.1e} parameters, over the limit of {MAX_PARAMS:e}"
            );
            return Err(CostError::new("layers", cause, "check its sizes"));
        }
        Ok(Self { shape, tensors: Arc::new(tensors), shape_guessed: false })
    }

    /// Every parameter, with tied embeddings counted once.
    pub fn params(&self) -> u64 {
        let layer: u64 = self.layer_tensors().map(Tensor::params).sum();
        u64::from(self.layers()) * layer + self.outer_tensors().map(Tensor::params).sum::<u64>()
    }

    /// How many layers there are.
    pub fn layers(&self) -> u32 {
        self.shape.layers
    }

    /// Whether the output projection is the embedding table.
    pub fn tied_embeddings(&self) -> bool {
        self.shape.tied_embeddings
    }

    /// The parameters of one layer, named as Hugging Face names them.
    pub(crate) fn layer_tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.layer.iter()
    }

    /// The parameters outside the layers: embeddings, the last norm, and an untied output projection.
    pub(crate) fn outer_tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.end_tensors(true, true)
    }

    /// What a pipeline stage holds beside its layers, if it has the `input` or the `output` end of the
    /// model. Tied embeddings are held once by a stage with both ends, and else by each end.
    pub(crate) fn end_tensors(&self, input: bool, output: bool) -> impl Iterator<Item = &Tensor> {
        let Tensors { input: first, output: last, .. } = &*self.tensors;
        let shared = usize::from(input && self.tied_embeddings());
        let last = if output { &last[..last.len() - shared] } else { &[] };
        first.iter().filter(move |_| input).chain(last)
    }
}

impl Shape {
    fn check(&self) -> Result<(), CostError> {
        let Self { heads, kv_heads, .. } = *self;
        for (name, size) in [
            ("layers", self.layers),
            ("hidden", self.hidden),
            ("ffn", self.ffn),
            ("heads", heads),
            ("kv_heads", kv_heads),
            ("head_dim", self.head_dim),
            ("vocab", self.vocab),
        ] {
            check_count(name, size)?;
        }
        if !heads.is_multiple_of(kv_heads) {
            let cause = format!("{kv_heads} key-value heads do not divide {heads} heads");
            let fix = message!("set {} to a divisor of {heads}", key("kv_heads"));
            let error = CostError::new("kv_heads", cause, fix);
            return Err(error.with_size("kv_heads", kv_heads).with_size("heads", heads));
        }
        if let Some(Experts { count: experts, top_k, .. }) = self.experts
            && check_count("top_k", top_k)? > check_count("experts", experts)?
        {
            let cause = format!("a token cannot take {top_k} of {experts} experts");
            let error = CostError::new("top_k", cause, message!("lower {}", key("top_k")));
            return Err(error.with_size("top_k", top_k).with_size("experts", experts));
        }
        Ok(())
    }

    pub fn query_width(&self) -> f64 {
        f64::from(self.heads) * f64::from(self.head_dim)
    }

    /// The width of the keys that one of `tp` ranks holds. Beyond one head each, ranks hold copies.
    pub fn key_width(&self, tp: u32) -> f64 {
        f64::from(self.kv_heads.div_ceil(tp)) * f64::from(self.head_dim)
    }

    /// The MLP width that one token passes through.
    pub fn active_ffn(&self) -> f64 {
        match self.experts {
            Some(moe) => f64::from(self.ffn) * f64::from(moe.top_k) + f64::from(moe.shared_ffn),
            None => f64::from(self.ffn),
        }
    }

    /// The weights of one layer that a token is multiplied by, on one of `tp` ranks.
    pub fn active_weights(&self, tp: u32) -> f64 {
        let mlp = if self.gated_mlp { 3.0 } else { 2.0 } * self.active_ffn();
        let split = (2.0 * self.query_width() + mlp) / f64::from(tp);
        f64::from(self.hidden) * (split + 2.0 * self.key_width(tp))
    }

    /// How many keys the mean token of the mean layer attends to, under a causal mask.
    pub fn keys_seen(&self, seq_len: u32) -> f64 {
        let seq = f64::from(seq_len);
        let Some(window) = self.window else { return seq / 2.0 };
        let width = f64::from(window.tokens).min(seq);
        let share = f64::from(window.layers) / f64::from(self.layers);
        share * (width - width * width / (2.0 * seq)) + (1.0 - share) * seq / 2.0
    }
}

/// `hidden / heads`, for a model that does not state the width of a head.
fn even_head_dim(hidden: u32, heads: u32) -> Result<u32, CostError> {
    if check_count("hidden", hidden)?.is_multiple_of(check_count("heads", heads)?) {
        return Ok(hidden / heads);
    }
    let cause = format!("{heads} heads do not divide a hidden size of {hidden}");
    let error = CostError::new("heads", cause, message!("give {}", key("head_dim")));
    Err(error.with_size("heads", heads).with_size("hidden", hidden))
}
