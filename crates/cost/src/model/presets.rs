//! Well-known models, as the sizes in their `config.json`.

use serde_json::json;
use util::{
    parse::normalized,
    text::{quoted, suggest},
};

use super::Model;
use crate::CostError;

/// Name, `model_type`, then layers, hidden, ffn, heads, key-value heads, head width and vocabulary,
/// then whether the embeddings are tied.
const PRESETS: [(&str, &str, [u32; 7], bool); 21] = [
    ("gpt2", "gpt2", [12, 768, 3072, 12, 12, 64, 50257], true),
    ("gpt2-medium", "gpt2", [24, 1024, 4096, 16, 16, 64, 50257], true),
    ("gpt2-xl", "gpt2", [48, 1600, 6400, 25, 25, 64, 50257], true),
    ("llama2-7b", "llama", [32, 4096, 11008, 32, 32, 128, 32000], false),
    ("llama2-13b", "llama", [40, 5120, 13824, 40, 40, 128, 32000], false),
    ("llama2-70b", "llama", [80, 8192, 28672, 64, 8, 128, 32000], false),
    ("llama3-1b", "llama", [16, 2048, 8192, 32, 8, 64, 128256], true),
    ("llama3-3b", "llama", [28, 3072, 8192, 24, 8, 128, 128256], true),
    ("llama3-8b", "llama", [32, 4096, 14336, 32, 8, 128, 128256], false),
    ("llama3-70b", "llama", [80, 8192, 28672, 64, 8, 128, 128256], false),
    ("llama3-405b", "llama", [126, 16384, 53248, 128, 8, 128, 128256], false),
    ("mistral-7b", "mistral", [32, 4096, 14336, 32, 8, 128, 32000], false),
    ("mistral-nemo-12b", "mistral", [40, 5120, 14336, 32, 8, 128, 131072], false),
    ("mixtral-8x7b", "mixtral", [32, 4096, 14336, 32, 8, 128, 32000], false),
    ("mixtral-8x22b", "mixtral", [56, 6144, 16384, 48, 8, 128, 32000], false),
    ("qwen2.5-0.5b", "qwen2", [24, 896, 4864, 14, 2, 64, 151936], true),
    ("qwen2.5-7b", "qwen2", [28, 3584, 18944, 28, 4, 128, 152064], false),
    ("qwen2.5-72b", "qwen2", [80, 8192, 29568, 64, 8, 128, 152064], false),
    ("gemma2-2b", "gemma2", [26, 2304, 9216, 8, 4, 256, 256000], true),
    ("gemma2-9b", "gemma2", [42, 3584, 14336, 16, 8, 256, 256000], true),
    ("gemma2-27b", "gemma2", [46, 4608, 36864, 32, 16, 128, 256000], true),
];

impl Model {
    /// The names that [`preset`](Self::preset) takes.
    pub fn presets() -> impl Iterator<Item = &'static str> {
        PRESETS.iter().map(|preset| preset.0)
    }

    /// A well-known model such as `llama3-8b`. Letter case and punctuation do not matter, and
    /// Llama 3.1, 3.2 and 3.3 go by `llama3` too.
    ///
    /// # Errors
    /// An unknown name, with the nearest known one.
    pub fn preset(name: &str) -> Result<Self, CostError> {
        let series = name.replace("3.1", "3").replace("3.2", "3").replace("3.3", "3");
        let wanted = normalized(&series);
        let found = PRESETS.iter().find(|(name, ..)| normalized(name) == wanted);
        let Some(&(_, family, sizes, tied)) = found else {
            let cause = format!("unknown preset {}", quoted(name));
            return Err(CostError::new("preset", cause, suggest(name, Self::presets())));
        };
        let [layers, hidden, ffn, heads, kv_heads, head_dim, vocab] = sizes;
        let mut config = json!({
            "model_type": family, "num_hidden_layers": layers, "hidden_size": hidden,
            "intermediate_size": ffn, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
            "head_dim": head_dim, "vocab_size": vocab, "tie_word_embeddings": tied,
        });
        if family == "mistral" {
            // Only the first Mistral release has the window that the family defaults to.
            config["sliding_window"] = json!(null);
        }
        Self::from_json(&config)
    }
}
