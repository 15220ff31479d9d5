//! The tables `[model]` and `[training]`.

use std::{
    path::{Path, PathBuf},
    str::FromStr,
};

use cost::{CostError, Model, ModelBuilder, ReshardAfterForward, Training};
use mesh::text::{count, quoted};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Problem,
    schema::{exclusive, with_counts},
    table::tables,
    values::{Count, Scalar},
};
use crate::io;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub(super) struct ModelTable {
    preset: Option<String>,
    pub config: Option<PathBuf>,
    params: Option<Scalar>,
    layers: Option<Count>,
    hidden: Option<Count>,
    ffn: Option<Count>,
    heads: Option<Count>,
    kv_heads: Option<Count>,
    head_dim: Option<Count>,
    vocab: Option<Count>,
    gated_mlp: Option<bool>,
    tied_embeddings: Option<bool>,
    experts: Option<Count>,
    top_k: Option<Count>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub(super) struct TrainingTable {
    seq_len: Option<Count>,
    pub micro_batch: Option<Count>,
    pub grad_accum: Option<Count>,
    pub global_batch: Option<Count>,
    precision: Option<String>,
    reduce_precision: Option<String>,
    pub recompute: Option<Scalar>,
    compile: Option<bool>,
    fused_loss: Option<bool>,
    optimizer: Option<String>,
    trainable: Option<f64>,
    schedule: Option<String>,
    virtual_stages: Option<Count>,
    reshard_after_forward: Option<Scalar>,
    grad_sync: Option<String>,
    overlap_tp: Option<bool>,
}

tables! {
    ModelTable: "a table",
    TrainingTable: "a table",
}

/// Calls `set` if the value is given.
pub(super) fn with<T, V>(start: T, value: Option<V>, set: fn(T, V) -> T) -> T {
    value.into_iter().fold(start, set)
}

/// The text of a file that the key `key` names.
pub(super) fn read_named(key: &'static str, path: &Path) -> Result<String, Problem> {
    io::read_file(path).map_err(|error| in_file(key, path, format!("cannot read it: {error}")))
}

pub(super) fn in_file(key: &'static str, path: &Path, what: impl std::fmt::Display) -> Problem {
    let name = super::source::printable(&path.to_string_lossy(), 400);
    Problem::at(key, format!("`{key}` names {name}: {what}"))
}

impl ModelTable {
    pub fn model(&self, folder: &Path) -> Result<Model, Problem> {
        let counts = [
            ("layers", self.layers, ModelBuilder::layers as fn(_, _) -> _),
            ("hidden", self.hidden, ModelBuilder::hidden),
            ("ffn", self.ffn, ModelBuilder::ffn),
            ("heads", self.heads, ModelBuilder::heads),
            ("kv_heads", self.kv_heads, ModelBuilder::kv_heads),
            ("head_dim", self.head_dim, ModelBuilder::head_dim),
            ("vocab", self.vocab, ModelBuilder::vocab),
            ("experts", self.experts, ModelBuilder::experts),
            ("top_k", self.top_k, ModelBuilder::top_k),
        ];
        let flags = [("gated_mlp", self.gated_mlp), ("tied_embeddings", self.tied_embeddings)];
        let sizes = counts.iter().filter_map(|&(key, size, _)| size.and(Some(key)));
        let field = sizes.chain(flags.iter().filter_map(|&(key, flag)| flag.and(Some(key)))).next();
        let ways = [
            self.preset.as_ref().and(Some("preset")),
            self.config.as_ref().and(Some("config")),
            self.params.as_ref().and(Some("params")),
            field,
        ];
        match ways.into_iter().flatten().collect::<Vec<_>>()[..] {
            [] => {
                let message = "the job has no model; set `preset`, `config` or `params`, or give its sizes under [model]";
                return Err(Problem::at("model", message));
            }
            [first, second, ..] => return Err(exclusive(first, second)),
            [_] => {}
        }
        if let Some(name) = &self.preset {
            return Ok(Model::preset(name)?);
        }
        if let Some(params) = &self.params {
            return Ok(Model::from_params(parameter_count(&params.to_string())?)?);
        }
        if let Some(path) = &self.config {
            let path = folder.join(path);
            let path = if path.is_dir() { path.join("config.json") } else { path };
            let model = Model::from_config(&read_named("config", &path)?);
            return model.map_err(|error| in_file("config", &path, error));
        }
        let builder = with_counts(Model::builder(), counts.map(|(_, size, set)| (size, set)));
        let builder = with(builder, self.gated_mlp, ModelBuilder::gated_mlp);
        Ok(with(builder, self.tied_embeddings, ModelBuilder::tied_embeddings).build()?)
    }
}

/// A number, or one such as `7B`.
fn parameter_count(text: &str) -> Result<f64, Problem> {
    let upper = text.trim().to_uppercase();
    let units = [("M", 1e6), ("B", 1e9), ("T", 1e12), ("", 1.0)];
    let scaled = |(unit, scale): (&str, f64)| {
        Some(upper.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale)
    };
    units.into_iter().find_map(scaled).ok_or_else(|| {
        Problem::at("params", format!("`params` is {}; write it as 7e9 or \"7B\"", quoted(text)))
    })
}

fn parsed<T: FromStr<Err = CostError>>(
    key: &'static str,
    name: &Option<impl ToString>,
) -> Result<Option<T>, Problem> {
    let value = name.as_ref().map(|name| name.to_string().parse()).transpose();
    // One type can serve two keys, and its refusal names the usual one.
    value.map_err(|error: CostError| {
        Problem::at(key, error.to_string().replacen(error.keys()[0], key, 1))
    })
}

impl TrainingTable {
    pub fn training(&self) -> Result<Training, Problem> {
        let Some(Count(seq_len)) = self.seq_len else {
            let message = "the job has no sequence length; set `seq_len`, in tokens";
            return Err(Problem::at("training", message));
        };
        let mut it = with_counts(
            Training::new(seq_len),
            [
                (self.micro_batch, Training::micro_batch),
                (self.grad_accum, Training::grad_accum),
                (self.global_batch, Training::global_batch),
                (self.virtual_stages, Training::virtual_stages),
            ],
        );
        it = with(it, self.compile, Training::compile);
        it = with(it, self.fused_loss, Training::fused_loss);
        it = with(it, self.overlap_tp, Training::overlap_tp);
        it = with(it, self.trainable, Training::trainable);
        it = with(it, parsed("precision", &self.precision)?, Training::precision);
        it = with(
            it,
            parsed("reduce_precision", &self.reduce_precision)?,
            Training::reduce_precision,
        );
        it = with(it, parsed("recompute", &self.recompute)?, Training::recompute);
        it = with(it, parsed("optimizer", &self.optimizer)?, Training::optimizer);
        it = with(it, parsed("schedule", &self.schedule)?, Training::schedule);
        it = with(it, parsed("grad_sync", &self.grad_sync)?, Training::grad_sync);
        let reshard = self.reshard_after_forward.as_ref().map(reshard).transpose()?;
        Ok(with(it, reshard, Training::reshard_after_forward))
    }
}

fn reshard(value: &Scalar) -> Result<ReshardAfterForward, Problem> {
    let key = "reshard_after_forward";
    match value {
        Scalar::Flag(true) => Ok(ReshardAfterForward::Always),
        Scalar::Flag(false) => Ok(ReshardAfterForward::Never),
        ranks => count(&format!("`{key}`"), &ranks.to_string())
            .map(ReshardAfterForward::To)
            .map_err(|problem| Problem::at(key, problem + ", true or false")),
    }
}
