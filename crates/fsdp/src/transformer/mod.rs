//! A small byte-level transformer, and the loop that `meshplan train` runs.
//!
//! It is a Llama: RMS norms, rotary positions, grouped-query attention and a gated MLP, with the
//! parameter names and shapes of Hugging Face's `LlamaForCausalLM`.
//!
//! ```
//! use meshplan::{Cluster, OpenOptions, Request, Threads};
//! use meshplan_fsdp::transformer::{Text, Training, Transformer};
//!
//! let plan = meshplan_fsdp::with_overlap(Request::default())
//!     .resolve(&Cluster::from_hosts(["a", "a", "b", "b"])?)?;
//! let model = Transformer::new().layers(1).hidden(8).ffn(8).heads(2).kv_heads(1);
//! let training = Training::new(model, Text::generated()).global_batch(4).seq_len(8).steps(3);
//! let runs = Threads::run(&plan, &OpenOptions::new(), |mesh| training.run(mesh, |_| {}))?;
//! assert_eq!(runs[0].steps.len(), 3);
//! # Ok::<(), meshplan_fsdp::TrainError>(())
//! ```

mod attention;
mod data;
mod ops;
mod training;
mod units;

use std::fmt;

pub use data::{Sequences, Text};
pub use training::{Run, Training};

use util::{key, message};

use crate::{
    Model, TrainError,
    error::{Result, bad_setting, invalid},
};

/// One token for each byte.
const VOCAB: usize = 256;
const MAX_LAYERS: u32 = 1024;
/// With gradients and AdamW's moments, 4 GiB.
const MAX_PARAMETERS: u128 = 1 << 28;

/// The sizes of the transformer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Transformer {
    layers: u32,
    hidden: u32,
    ffn: u32,
    heads: u32,
    kv_heads: u32,
    tied_embeddings: bool,
}

impl Transformer {
    /// 2 layers of width 64, an MLP of 176, and 4 heads that share 2 for keys and values.
    pub fn new() -> Self {
        Self { layers: 2, hidden: 64, ffn: 176, heads: 4, kv_heads: 2, tied_embeddings: false }
    }

    /// The number of layers, up to 1,024.
    pub fn layers(self, layers: u32) -> Self {
        Self { layers, ..self }
    }

    /// The width: an even number for each head.
    pub fn hidden(self, hidden: u32) -> Self {
        Self { hidden, ..self }
    }

    /// The width inside the MLP.
    pub fn ffn(self, ffn: u32) -> Self {
        Self { ffn, ..self }
    }

    /// The number of attention heads.
    pub fn heads(self, heads: u32) -> Self {
        Self { heads, ..self }
    }

    /// The number of heads for keys and values: a divisor of the heads.
    pub fn kv_heads(self, kv_heads: u32) -> Self {
        Self { kv_heads, ..self }
    }

    /// Whether the output layer uses the embedding's weights.
    pub fn tied_embeddings(self, tied_embeddings: bool) -> Self {
        Self { tied_embeddings, ..self }
    }

    /// Its units: each layer is one, and the embedding and the output layer are the root. `seed`
    /// sets the initial weights.
    ///
    /// # Errors
    /// A size of 0, heads that do not divide, or more than 2^28 parameters.
    pub fn model(&self, seed: u64) -> Result<Model<Sequences>, TrainError> {
        self.check()?;
        let mut model = Model::new(self.to_string()).unit(units::Embedding { sizes: *self, seed });
        for index in 0..self.layers {
            model = model.unit(units::Layer::new(*self, seed, index));
        }
        Ok(model.unit(units::Output::new(*self, seed)))
    }

    fn check(&self) -> Result<()> {
        let Self { layers, hidden, ffn, heads, kv_heads, .. } = *self;
        let names = ["layers", "hidden", "ffn", "heads", "kv_heads"];
        for (name, size) in names.into_iter().zip([layers, hidden, ffn, heads, kv_heads]) {
            if size == 0 {
                return Err(bad_setting(name, size, "use 1 or more"));
            }
        }
        if layers > MAX_LAYERS {
            return Err(bad_setting("layers", layers, format!("use at most {MAX_LAYERS}")));
        }
        // Rotary positions turn pairs of features.
        let pair_for_each_head = 2 * u64::from(heads);
        if !u64::from(hidden).is_multiple_of(pair_for_each_head) {
            let cause = message!(
                "{} is {hidden}, which does not split into {heads} {} of even width",
                key("hidden"),
                key("heads")
            );
            return Err(invalid(cause, format!("use a multiple of {pair_for_each_head}")));
        }
        if !heads.is_multiple_of(kv_heads) {
            let fix = message!("use a divisor of {}, which is {heads}", key("heads"));
            return Err(bad_setting("kv_heads", kv_heads, fix));
        }
        let count = self.parameter_count();
        if count > MAX_PARAMETERS {
            let cause =
                format!("the model has {count} parameters, and the limit is {MAX_PARAMETERS}");
            let fix = message!("lower {}, {} or {}", key("layers"), key("hidden"), key("ffn"));
            return Err(invalid(cause, fix));
        }
        Ok(())
    }

    fn head_dim(&self) -> usize {
        (self.hidden / self.heads) as usize
    }

    fn parameter_count(&self) -> u128 {
        let [layers, hidden, ffn] = [self.layers, self.hidden, self.ffn].map(u128::from);
        let keys = u128::from(self.kv_heads) * self.head_dim() as u128;
        let tables = if self.tied_embeddings { 1 } else { 2 };
        hidden * (layers * (2 * hidden + 2 * keys + 3 * ffn + 2) + tables * VOCAB as u128 + 1)
    }

    /// A bound on what the passes over one sequence hold at once.
    fn activation_bytes(&self, seq_len: u32) -> u128 {
        let [layers, hidden, ffn, heads, tokens] =
            [self.layers, self.hidden, self.ffn, self.heads, seq_len].map(u128::from);
        let layer = 8 * hidden + 3 * ffn + heads * tokens + 2;
        // The layer at work holds about as much again.
        4 * tokens * ((layers + 1) * layer + VOCAB as u128 + 3 * hidden)
    }
}

impl Default for Transformer {
    fn default() -> Self {
        Self::new()
    }
}

/// The model's name in checkpoints, so this wording is fixed.
impl fmt::Display for Transformer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { layers, hidden, ffn, heads, kv_heads, tied_embeddings } = self;
        let tied = if *tied_embeddings { " tied_embeddings" } else { "" };
        write!(
            f,
            "transformer layers={layers} hidden={hidden} ffn={ffn} heads={heads} kv_heads={kv_heads}{tied}"
        )
    }
}
