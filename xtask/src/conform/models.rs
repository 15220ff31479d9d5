//! Parameter counts and shapes, as transformers builds each `config.json`.

use anyhow::Result;
use meshplan::cost::{
    Model,
    calibration::{Tensor, layer_tensors, outer_tensors},
};
use serde_json::{Map, Value, json};

use super::judge;

pub(super) fn check(case: &Value) -> Result<()> {
    judge(case, answer(&case["config"]))
}

fn answer(config: &Value) -> Result<Value> {
    let model = Model::from_config(&config.to_string())?;
    let shapes = layer_tensors(&model).map(|tensor| (tensor.name().into(), json!(tensor.shape())));
    Ok(json!({
        "total": model.params(),
        "layers": model.layers(),
        "per_layer": layer_tensors(&model).map(Tensor::params).sum::<u64>(),
        "outside_layers": outer_tensors(&model).map(Tensor::params).sum::<u64>(),
        "tied_embeddings": model.tied_embeddings(),
        "layer_shapes": shapes.collect::<Map<_, _>>(),
    }))
}
