//! Keys set from text, as flags set them.

use mesh::text::{axis_sizes, count, quoted};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    schema::{AxisEntry, JobFile},
    source::{printable, unknown_key},
    values::{Count, Hosts, ShardSize},
};

const CLUSTER_KEYS: [&str; 6] =
    ["world", "nodes", "ranks_per_node", "devices_per_node", "hosts", "nodes_per_domain"];
const MESH_KEYS: [&str; 11] = [
    "strategy",
    "pp",
    "replicate",
    "shard",
    "cp",
    "tp",
    "ep",
    "order",
    "megatron_order",
    "axes",
    "communicators",
];

const HARDWARE_KEYS: [&str; 8] = [
    "gpu",
    "gpu_memory",
    "gpu_memory_gb_s",
    "gpu_tflops",
    "link_gb_s",
    "network_gbps",
    "topology",
    "measured",
];
const MODEL_KEYS: [&str; 14] = [
    "preset",
    "config",
    "params",
    "layers",
    "hidden",
    "ffn",
    "heads",
    "kv_heads",
    "head_dim",
    "vocab",
    "gated_mlp",
    "tied_embeddings",
    "experts",
    "top_k",
];
const TRAINING_KEYS: [&str; 16] = [
    "seq_len",
    "micro_batch",
    "grad_accum",
    "global_batch",
    "precision",
    "reduce_precision",
    "recompute",
    "compile",
    "fused_loss",
    "optimizer",
    "trainable",
    "schedule",
    "virtual_stages",
    "reshard_after_forward",
    "grad_sync",
    "overlap_tp",
];
const TABLES: [(&str, &[&str]); 5] = [
    ("cluster", &CLUSTER_KEYS),
    ("mesh", &MESH_KEYS),
    ("cluster", &HARDWARE_KEYS),
    ("model", &MODEL_KEYS),
    ("training", &TRAINING_KEYS),
];

pub(super) fn table_of(key: &str) -> Option<&'static str> {
    TABLES.iter().find(|(_, keys)| keys.contains(&key)).map(|&(table, _)| table)
}

/// Whether the groups can depend on `key`.
pub(super) fn sets_the_layout(key: &str) -> bool {
    key == "topology" || CLUSTER_KEYS.contains(&key) || MESH_KEYS.contains(&key)
}

/// Sets a key through its table's own reader, so that it is checked as in a file.
fn patch<T: Serialize + DeserializeOwned>(
    table: &mut T,
    key: &str,
    text: &str,
) -> Result<(), String> {
    let with = |value: Value| {
        let mut fields = serde_json::to_value(&*table)?;
        fields[key] = value;
        serde_json::from_value(fields)
    };
    let number = text.trim().parse::<f64>().ok().filter(|number| number.is_finite());
    let typed = number.map(Value::from).or(text.parse::<bool>().ok().map(Value::from));
    let patched = match typed {
        Some(value) => with(value).or_else(|error| with(text.into()).map_err(|_| error)),
        None => with(text.into()),
    };
    *table = patched.map_err(|error| format!("`{key}`: {}", printable(&error.to_string(), 200)))?;
    Ok(())
}

pub(super) fn set(file: &mut JobFile, key: &str, value: &str) -> Result<(), String> {
    let JobFile { cluster, mesh, model, training, .. } = file;
    // Unlike a path in a file, this one starts from the working folder.
    let path = || {
        std::path::absolute(value).map_err(|error| format!("`{key}` is {}: {error}", quoted(value)))
    };
    let size = || count(&format!("`{key}`"), value).map(|count| Some(Count(count)));
    let names = || value.split(',').map(|name| name.trim().to_owned());
    match key {
        "world" => cluster.world = size()?,
        "nodes" => cluster.nodes = size()?,
        "ranks_per_node" => cluster.ranks_per_node = size()?,
        "devices_per_node" => cluster.devices_per_node = size()?,
        "nodes_per_domain" => (cluster.nodes_per_domain, cluster.domain_of_node) = (size()?, None),
        "hosts" => {
            cluster.hosts = Some(Hosts::folded(value).map_err(|error| error.to_string())?);
            cluster.node_of_rank = None;
        }
        "strategy" => mesh.strategy = Some(value.to_owned()),
        "pp" => mesh.pp = size()?,
        "replicate" => mesh.replicate = size()?,
        "shard" => mesh.shard = Some(ShardSize::parse(value)?),
        "cp" => mesh.cp = size()?,
        "tp" => mesh.tp = size()?,
        "ep" => mesh.ep = size()?,
        "order" => (mesh.order, mesh.megatron_order) = (Some(names().collect()), None),
        "megatron_order" => (mesh.order, mesh.megatron_order) = (None, Some(value.to_owned())),
        "axes" => {
            mesh.axes = Some(
                axis_sizes(value)?
                    .into_iter()
                    .map(|(name, size)| AxisEntry { name, size: size.map(Count) })
                    .collect(),
            )
        }
        "communicators" => mesh.communicators = Some(names().collect()),
        "topology" => cluster.topology = Some(path()?),
        "measured" => cluster.measured.get_or_insert_default().0.push(path()?),
        "config" => model.insert(Default::default()).config = Some(path()?),
        "preset" | "params" => patch(model.insert(Default::default()), key, value)?,
        _ if HARDWARE_KEYS.contains(&key) => patch(cluster, key, value)?,
        _ if MODEL_KEYS.contains(&key) => patch(model.get_or_insert_default(), key, value)?,
        _ if TRAINING_KEYS.contains(&key) => patch(training.get_or_insert_default(), key, value)?,
        "node_of_rank" | "domain_of_node" | "island_of_device" | "ranks" | "views"
        | "dedicated" | "rules" => {
            return Err(format!("`{key}` can be set only in a job file"));
        }
        _ => {
            return Err(unknown_key(
                key,
                TABLES.iter().flat_map(|table| table.1).copied().collect(),
            ));
        }
    }
    Ok(())
}
