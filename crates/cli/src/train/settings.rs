//! The flags that say what to train.

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::Result;
use fsdp::{
    Options, Precision,
    transformer::{Text, Training, Transformer},
};

#[derive(clap::Args)]
pub struct Settings {
    /// The step to stop at
    #[arg(long, value_name = "N", default_value_t = 100, help_heading = "Training")]
    pub steps: u64,
    /// What the initial weights and the choice of sequences follow from
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Training")]
    seed: u64,
    /// A text file to learn, or - for standard input [default: a built-in text]
    #[arg(long, value_name = "FILE", help_heading = "Training")]
    pub data: Option<PathBuf>,
    /// The sequences in a step, over all ranks
    #[arg(long, value_name = "N", default_value_t = 24, help_heading = "Training")]
    pub global_batch: u32,
    /// The bytes in a sequence
    #[arg(long, value_name = "N", default_value_t = 32, help_heading = "Training")]
    pub seq_len: u32,
    /// The micro-batches that each rank cuts its sequences into
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = "Training")]
    grad_accum: u32,
    /// AdamW's learning rate
    #[arg(
        long,
        visible_alias = "lr",
        value_name = "RATE",
        default_value_t = 3e-3,
        help_heading = "Training"
    )]
    learning_rate: f64,
    /// AdamW's weight decay
    #[arg(long, value_name = "X", default_value_t = 0.01, help_heading = "Training")]
    weight_decay: f64,
    /// The greatest norm of the gradient; 0 for no clipping
    #[arg(long, value_name = "NORM", default_value_t = 1.0, help_heading = "Training")]
    clip: f64,
    /// The type that weights are gathered in; master weights stay fp32
    #[arg(long, value_enum, default_value_t, ignore_case = true, help_heading = "Training")]
    precision: Gathers,

    /// Transformer layers
    #[arg(long, value_name = "N", default_value_t = 2, help_heading = "Model")]
    layers: u32,
    /// The width: an even number for each head
    #[arg(long, value_name = "N", default_value_t = 64, help_heading = "Model")]
    hidden: u32,
    /// The width inside the MLP
    #[arg(long, value_name = "N", default_value_t = 176, help_heading = "Model")]
    ffn: u32,
    /// Attention heads
    #[arg(long, value_name = "N", default_value_t = 4, help_heading = "Model")]
    heads: u32,
    /// Heads for keys and values
    #[arg(long, value_name = "N", default_value_t = 2, help_heading = "Model")]
    kv_heads: u32,
    /// Let the output layer use the embedding's weights
    #[arg(long, help_heading = "Model")]
    tied_embeddings: bool,

    /// Resume the checkpoint in DIR if there is one, and save there after the last step
    #[arg(long, value_name = "DIR", help_heading = "Checkpoints")]
    pub checkpoint: Option<PathBuf>,
    /// Also save after every Nth step; 0 for never
    #[arg(
        long,
        value_name = "N",
        default_value_t = 100,
        requires = "checkpoint",
        help_heading = "Checkpoints"
    )]
    save_every: u64,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Gathers {
    #[default]
    #[value(alias = "f32")]
    Fp32,
    Bf16,
}

impl Settings {
    pub fn model(&self) -> Transformer {
        Transformer::new()
            .layers(self.layers)
            .hidden(self.hidden)
            .ffn(self.ffn)
            .heads(self.heads)
            .kv_heads(self.kv_heads)
            .tied_embeddings(self.tied_embeddings)
    }

    pub fn training(&self) -> Result<Training> {
        let text = match self.data.as_deref() {
            None => Text::generated(),
            Some(path) if path == Path::new("-") => {
                Text::read("standard input", io::stdin().lock())?
            }
            Some(path) => Text::load(path)?,
        };
        let precision = match self.precision {
            Gathers::Fp32 => Precision::Fp32,
            Gathers::Bf16 => Precision::Bf16,
        };
        let options = Options::new()
            .weight_decay(self.weight_decay)
            .clip((self.clip != 0.0).then_some(self.clip))
            .precision(precision);
        let training = Training::new(self.model(), text)
            .steps(self.steps)
            .seed(self.seed)
            .global_batch(self.global_batch)
            .seq_len(self.seq_len)
            .grad_accum(self.grad_accum)
            .learning_rate(self.learning_rate)
            .options(options);
        Ok(self
            .checkpoint
            .iter()
            .fold(training, |training, dir| training.checkpoint(dir, self.save_every)))
    }
}

/// The library puts settings in backticks, and here each has a flag of that name.
pub fn reword(message: &str) -> String {
    let flags = <Settings as clap::Args>::augment_args(clap::Command::new("train"));
    flags.get_arguments().fold(message.to_owned(), |message, flag| {
        let (key, long) = (flag.get_id(), flag.get_long().unwrap_or_default());
        let message = message.replace(&format!("`{key}`"), &format!("`--{long}`"));
        message.replace(&format!("`{key} = "), &format!("`--{long} "))
    })
}
