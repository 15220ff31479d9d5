//! A model from a Hugging Face `config.json`.

use mesh::MAX_RANKS;
use serde_json::Value;
use util::text::{quoted, suggest};

use super::{
    Experts, Model, Shape, Window, even_head_dim,
    tensors::{Blocks, Norms, QkNorm, Style},
};
use crate::CostError;

/// A `model_type`, and what transformers takes for fields that its `config.json` leaves out.
struct Family {
    name: &'static str,
    /// `None` if there are as many as heads.
    kv_heads: Option<u32>,
    /// `None` if it is the hidden size over the heads.
    head_dim: Option<u32>,
    tied_embeddings: bool,
}

const LLAMA: Family =
    Family { name: "llama", kv_heads: None, head_dim: None, tied_embeddings: false };
const GEMMA: Family =
    Family { name: "gemma", kv_heads: Some(16), head_dim: Some(256), tied_embeddings: true };

/// A family that is not like Llama also needs its arm in `Config::blocks`, `experts` or `window`.
const FAMILIES: [Family; 16] = [
    LLAMA,
    Family { name: "mistral", kv_heads: Some(8), ..LLAMA },
    Family { name: "mixtral", kv_heads: Some(8), ..LLAMA },
    Family { name: "qwen2", kv_heads: Some(32), ..LLAMA },
    Family { name: "qwen2_moe", kv_heads: Some(16), ..LLAMA },
    Family { name: "qwen3", kv_heads: Some(32), head_dim: Some(128), ..LLAMA },
    Family { name: "qwen3_moe", kv_heads: Some(4), ..LLAMA },
    GEMMA,
    Family { name: "gemma2", kv_heads: Some(4), ..GEMMA },
    Family { name: "gemma3_text", kv_heads: Some(4), ..GEMMA },
    Family { name: "phi3", ..LLAMA },
    Family { name: "olmo2", ..LLAMA },
    Family { name: "granite", ..LLAMA },
    Family { name: "starcoder2", kv_heads: Some(2), tied_embeddings: true, ..LLAMA },
    Family { name: "gpt2", tied_embeddings: true, ..LLAMA },
    Family { name: "gpt_neox", ..LLAMA },
];

/// A real `config.json` has a few kilobytes, and JSON in memory takes up to 100 times its size.
const MAX_BYTES: usize = 1 << 20;

impl Model {
    /// Reads the text of a Hugging Face `config.json`. The main sizes must be there; any other
    /// field that is absent takes the default of transformers.
    ///
    /// # Errors
    /// Bad JSON or over 1 MiB of it, a bad or missing size, quantised weights, or an unknown `model_type`.
    pub fn from_config(json: &str) -> Result<Self, CostError> {
        if json.len() > MAX_BYTES {
            return Err(bad_config("it is over the limit of 1 MiB", USE_ORIGINAL_CONFIG));
        }
        // JSON may start with a byte-order mark, which serde_json does not skip.
        let json = json.trim_start_matches('\u{feff}');
        // Python writes NaN and Infinity, which are not JSON. No field that we read may hold them.
        let json = json.replace("-Infinity", "null").replace("Infinity", "null");
        let json = json.replace("NaN", "null");
        let config = serde_json::from_str(&json).map_err(|error| {
            let line = json.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
            let cause =
                format!("this is not valid JSON: {error}, in {}", quoted(line.trim_ascii()));
            bad_config(cause, USE_ORIGINAL_CONFIG)
        })?;
        Self::from_json(&config).map_err(|error| error.also_about("config"))
    }

    pub(super) fn from_json(json: &Value) -> Result<Self, CostError> {
        let Some(name) = json["model_type"].as_str() else {
            return Err(bad_config("it has no \"model_type\"", USE_ORIGINAL_CONFIG));
        };
        let Some(family) = FAMILIES.iter().find(|family| family.name == name) else {
            let known = suggest("", FAMILIES.map(|family| family.name));
            return Err(bad_config(
                format!("the architecture {} is not modelled", quoted(name)),
                format!("give its sizes instead if it is Llama-like, or {known}"),
            ));
        };
        let config = Config { json, family: name };
        config.check_supported()?;
        let hidden = config.required("hidden_size")?;
        let heads = config.required("num_attention_heads")?;
        let layers = config.required("num_hidden_layers")?;
        let blocks = config.blocks()?;
        // GPT-2 and GPT-NeoX ignore the fields of grouped-query attention.
        let has_gqa = !matches!(blocks.style, Style::Gpt2 | Style::GptNeox);
        let gqa_size =
            |key, default| if has_gqa { config.optional(key, default) } else { Ok(None) };
        Self::new(Shape {
            layers,
            hidden,
            ffn: match name {
                "gpt2" => config.optional("n_inner", None)?.unwrap_or(4 * hidden),
                "qwen2_moe" | "qwen3_moe" => config.required("moe_intermediate_size")?,
                _ => config.required("intermediate_size")?,
            },
            heads,
            kv_heads: gqa_size("num_key_value_heads", family.kv_heads)?.unwrap_or(heads),
            head_dim: match gqa_size("head_dim", family.head_dim)? {
                Some(head_dim) => head_dim,
                None => even_head_dim(hidden, heads)?,
            },
            vocab: config.required("vocab_size")?,
            gated_mlp: matches!(blocks.style, Style::Llama | Style::Phi3),
            tied_embeddings: config.flag("tie_word_embeddings", family.tied_embeddings)?,
            experts: config.experts()?,
            window: config.window(layers)?,
            blocks,
        })
    }
}

const USE_ORIGINAL_CONFIG: &str = "give the model's own config.json";

fn bad_config(cause: impl Into<String>, fix: impl Into<String>) -> CostError {
    CostError::new("config", cause, fix)
}

/// The fields of a `config.json`.
struct Config<'a> {
    json: &'a Value,
    family: &'a str,
}

impl Config<'_> {
    /// The field `key`, or the one that this family has in its place.
    fn get(&self, key: &str) -> Option<&Value> {
        let other = match (self.family, key) {
            ("gpt2", "hidden_size") => "n_embd",
            ("gpt2", "num_hidden_layers") => "n_layer",
            ("gpt2", "num_attention_heads") => "n_head",
            ("gpt2", "max_position_embeddings") => "n_positions",
            (_, "num_experts") => "num_local_experts",
            _ => key,
        };
        self.json.get(key).or_else(|| self.json.get(other))
    }

    /// A size that is `default` if the field is absent, and `None` if it is null.
    fn optional(&self, key: &str, default: Option<u32>) -> Result<Option<u32>, CostError> {
        let is_valid = |size: &f64| size.fract() == 0.0 && (1.0..=MAX_RANKS.into()).contains(size);
        match self.get(key) {
            None => Ok(default),
            Some(Value::Null) => Ok(None),
            Some(value) => match value.as_f64().filter(is_valid) {
                Some(size) => Ok(Some(size as u32)),
                None => {
                    Err(bad_field(key, value, &format!("a whole number from 1 to {MAX_RANKS}")))
                }
            },
        }
    }

    fn required(&self, key: &str) -> Result<u32, CostError> {
        self.optional(key, None)?.ok_or_else(|| match self.get(key) {
            None => bad_config(format!("it has no \"{key}\""), "add it"),
            Some(_) => bad_config(format!("\"{key}\" is null or not finite"), "use a whole number"),
        })
    }

    /// A size that is `default` if the field is absent.
    fn size(&self, key: &str, default: u32) -> Result<u32, CostError> {
        if self.get(key).is_some() { self.required(key) } else { Ok(default) }
    }

    fn flag(&self, key: &str, default: bool) -> Result<bool, CostError> {
        match self.get(key) {
            None => Ok(default),
            Some(Value::Null) => Ok(false),
            Some(value) => value.as_bool().ok_or_else(|| bad_field(key, value, "true or false")),
        }
    }

    fn check_supported(&self) -> Result<(), CostError> {
        let dense_layers = self.json["mlp_only_layers"].as_array().is_some_and(|l| !l.is_empty());
        let unsupported = [
            ("quantization_config", !self.json["quantization_config"].is_null()),
            ("add_cross_attention", self.flag("add_cross_attention", false)?),
            ("mlp_only_layers", dense_layers),
            ("decoder_sparse_step", self.size("decoder_sparse_step", 1)? > 1),
        ];
        match unsupported.into_iter().find(|&(_, is_set)| is_set) {
            None => Ok(()),
            Some((key, _)) => Err(bad_config(
                format!("\"{key}\" is not modelled"),
                "remove it to estimate the model without it",
            )),
        }
    }

    fn blocks(&self) -> Result<Blocks, CostError> {
        let biased = |attention, mlp_bias| Blocks {
            qkv_bias: attention,
            out_bias: attention,
            mlp_bias,
            ..Blocks::default()
        };
        let attention_bias_only = biased(self.flag("attention_bias", false)?, false);
        Ok(match self.family {
            "llama" | "granite" => {
                Blocks { mlp_bias: self.flag("mlp_bias", false)?, ..attention_bias_only }
            }
            "qwen2" => Blocks { qkv_bias: true, ..Blocks::default() },
            "qwen2_moe" => Blocks { qkv_bias: self.flag("qkv_bias", true)?, ..Blocks::default() },
            "qwen3" | "qwen3_moe" => Blocks { qk_norm: QkNorm::EachHead, ..attention_bias_only },
            "gemma" => attention_bias_only,
            "gemma2" => Blocks { norms: Norms::Both, ..attention_bias_only },
            "gemma3_text" => {
                Blocks { norms: Norms::Both, qk_norm: QkNorm::EachHead, ..attention_bias_only }
            }
            "olmo2" => {
                Blocks { norms: Norms::After, qk_norm: QkNorm::AllHeads, ..attention_bias_only }
            }
            "phi3" => Blocks { style: Style::Phi3, ..Blocks::default() },
            "starcoder2" => {
                let bias = self.flag("use_bias", true)?;
                Blocks { style: Style::Starcoder2, ..biased(bias, bias) }
            }
            "gpt2" => {
                let positions = self.size("max_position_embeddings", 1024)?;
                Blocks { style: Style::Gpt2, positions, ..biased(true, true) }
            }
            "gpt_neox" => {
                Blocks { style: Style::GptNeox, ..biased(self.flag("attention_bias", true)?, true) }
            }
            _ => Blocks::default(),
        })
    }

    fn experts(&self) -> Result<Option<Experts>, CostError> {
        let (count, top_k, shared_ffn) = match self.family {
            "mixtral" => (8, 2, 0),
            "qwen2_moe" => (60, 4, self.size("shared_expert_intermediate_size", 5632)?),
            "qwen3_moe" => (128, 8, 0),
            _ => return Ok(None),
        };
        let count = self.size("num_experts", count)?;
        Ok(Some(Experts { count, top_k: self.size("num_experts_per_tok", top_k)?, shared_ffn }))
    }

    /// The sliding window of a model with `total` layers.
    fn window(&self, total: u32) -> Result<Option<Window>, CostError> {
        let (default, layers) = match self.family {
            "mistral" => (Some(4096), total),
            "mixtral" | "phi3" | "starcoder2" => (None, total),
            "gemma2" => (Some(4096), total.div_ceil(2)),
            "gemma3_text" => (Some(4096), total - total / self.size("sliding_window_pattern", 6)?),
            "qwen2" | "qwen3" if self.flag("use_sliding_window", false)? => {
                let full = self.json["max_window_layers"].as_u64().unwrap_or(28);
                (Some(4096), u64::from(total).saturating_sub(full) as u32)
            }
            _ => return Ok(None),
        };
        let layers = self.json["layer_types"].as_array().map_or(layers, |kinds| {
            kinds.iter().take(total as usize).filter(|&kind| kind == "sliding_attention").count()
                as u32
        });
        Ok(self.optional("sliding_window", default)?.map(|tokens| Window { tokens, layers }))
    }
}

fn bad_field(key: &str, value: &Value, expected: &str) -> CostError {
    let shown = match value {
        Value::Number(number) => number.to_string(),
        Value::String(text) => quoted(text),
        other => quoted(&other.to_string()),
    };
    bad_config(format!("\"{key}\" is {shown}"), format!("use {expected}"))
}
