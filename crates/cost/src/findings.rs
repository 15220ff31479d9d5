//! The findings of an estimate.

use std::ops::RangeInclusive;

use mesh::{
    Diagnostic, Finding, Plan,
    Severity::{Error, Note, Warning},
};
use util::{
    key, message, setting,
    text::{self, bytes},
};

use crate::{
    Hardware, Memory, Optimizer, Precision, Schedule, Workload, model::Shape, scenario::Scenario,
    search::remedy::smallest_change,
};

/// The GPUs of the published runs, by the start of their names.
const VALIDATED_GPUS: [&str; 6] = ["A100", "H100", "H200", "B200", "GB200", "GB300"];
/// The range of each size among the published runs whose throughput is scored.
const VALIDATED_PARAMS: RangeInclusive<f64> = 1e9..=1.1e12;
const VALIDATED_TOKENS: RangeInclusive<u32> = 512..=262_144;
const VALIDATED_RANKS: RangeInclusive<u32> = 4..=2048;

pub(crate) fn of(scenario: &Scenario<'_>, plan: &Plan, memory: &Memory) -> Vec<Finding> {
    let checks = [
        does_not_fit(scenario, plan, memory),
        tight_fit(memory),
        doubtful_network(scenario),
        other_gpu(scenario),
        not_validated(scenario),
        assumed_domain(scenario),
        assumed_network(scenario),
        assumed_shape(scenario),
    ];
    checks.into_iter().flatten().collect()
}

fn does_not_fit(scenario: &Scenario<'_>, plan: &Plan, memory: &Memory) -> Option<Finding> {
    if memory.fits() {
        return None;
    }
    let cause = format!(
        "the fullest GPU needs {}, {} more than its {}",
        bytes(memory.total),
        bytes(memory.total - memory.capacity),
        bytes(memory.capacity)
    );
    let diagnostic = Diagnostic::new(cause)
        .with_fix(smallest_change(scenario, plan))
        .with_size("bytes", memory.total)
        .with_size("gpu_memory", memory.capacity);
    Some(Finding::from_diagnostic(Error, "does-not-fit", diagnostic))
}

fn tight_fit(memory: &Memory) -> Option<Finding> {
    if !memory.fits() || memory.fits_with_margin() {
        return None;
    }
    let capacity = bytes(memory.capacity);
    let message = if memory.fits_with_cache() {
        format!("{} of {capacity} fits by less than the error of the estimate", bytes(memory.total))
    } else {
        format!(
            "it fits in {capacity} only if the allocator keeps freeing its cache, which can slow a \
             step severalfold"
        )
    };
    let fix = message!(
        "try one step first, and be ready to lower {} or to recompute more",
        key("micro_batch")
    );
    Some(Finding::new(Warning, "tight-fit", message, fix))
}

fn not_validated(scenario: &Scenario<'_>) -> Option<Finding> {
    let Workload { model, training, hardware, gpu } = scenario.workload;
    let layout = scenario.layout();
    let seq_len = training.seq_len;
    let mut unseen = Vec::new();
    if !gpu.nvlink || !VALIDATED_GPUS.iter().any(|name| gpu.name.starts_with(name)) {
        unseen.push(format!("the {}", gpu.name));
    }
    if !VALIDATED_PARAMS.contains(&(model.params() as f64)) {
        unseen.push(format!("{} parameters", text::params(model.params())));
    }
    if !VALIDATED_RANKS.contains(&layout.cluster_sizes.world) {
        unseen.push(text::counted(layout.cluster_sizes.world, "GPU"));
    }
    if !VALIDATED_TOKENS.contains(&seq_len) {
        unseen.push(format!("sequences of {seq_len} tokens"));
    }
    let has_pipeline = layout.pp.size > 1;
    let keeps_weights = layout.shards_weights() && scenario.partition.regather.ranks.is_some();
    let lacks_nvlink = layout.cluster_sizes.island.is_some() || hardware.topology.lacks_nvlink;
    let features = [
        (model.shape.experts.is_some(), "experts"),
        (model.shape.keys_seen(seq_len) < f64::from(seq_len) / 2.0, "a sliding window"),
        (training.trained_share() < 1.0, "frozen weights"),
        (training.precision_or_default() == Precision::Fp32, "fp32"),
        (training.optimizer.is_some_and(|kind| kind != Optimizer::AdamW), "this optimizer"),
        (has_pipeline && training.schedule == Some(Schedule::GPipe), "GPipe"),
        (keeps_weights && !has_pipeline, "weights kept gathered with no pipeline"),
        (lacks_nvlink, "a node that NVLink does not join"),
    ];
    unseen
        .extend(features.iter().filter(|(is_used, _)| *is_used).map(|(_, name)| name.to_string()));
    if unseen.is_empty() {
        return None;
    }
    let message = format!(
        "the error may be larger than stated, because no validation run has {}",
        unseen.join(", or ")
    );
    Some(Finding::new(Note, "not-validated", message, "measure a few steps before you rely on it"))
}

fn uses_network(scenario: &Scenario<'_>) -> bool {
    let cluster_sizes = scenario.layout().cluster_sizes;
    cluster_sizes.world > cluster_sizes.domain
}

fn network_is_measured(hardware: &Hardware) -> bool {
    hardware.measured.iter().any(|test| test.domains > 1)
}

fn doubtful_network(scenario: &Scenario<'_>) -> Option<Finding> {
    let hardware = &scenario.workload.hardware;
    if !uses_network(scenario) || network_is_measured(hardware) {
        return None;
    }
    let ring_gbps = hardware.topology.network? * 8.0;
    let message = match hardware.network_gbps {
        Some(stated) if stated > 1.5 * ring_gbps => format!(
            "the stated {stated} Gb/s for each node was used, but the topology's rings carry only \
             {ring_gbps:.0}"
        ),
        None if hardware.topology.lacks_gpudirect => format!(
            "the topology's {ring_gbps:.0} Gb/s was used, but it has no GPUDirect RDMA, and such \
             nodes can measure a quarter of that"
        ),
        _ => return None,
    };
    let fix = message!(
        "give a measurement in {}; `meshplan doctor` explains the topology",
        key("measured")
    );
    Some(Finding::new(Warning, "doubtful-network", message, fix))
}

fn other_gpu(scenario: &Scenario<'_>) -> Option<Finding> {
    let name = scenario.workload.gpu.name;
    let sm = scenario.workload.hardware.topology.sm?;
    let compute_capabilities = [
        ("V100", 70..=70),
        ("A100", 80..=80),
        ("L40", 89..=89),
        ("RTX", 89..=89),
        ("H", 90..=90),
        ("GH", 90..=90),
        ("B", 100..=109),
        ("GB", 100..=109),
    ];
    let (_, expected) = compute_capabilities.iter().find(|(prefix, _)| name.starts_with(prefix))?;
    if expected.contains(&sm) {
        return None;
    }
    let message = format!(
        "the topology is of GPUs with sm{sm}, which the {name} is not, yet its links were used"
    );
    let fix = message!("make {} and {} describe one machine", key("gpu"), key("topology"));
    Some(Finding::new(Warning, "other-gpu", message, fix))
}

fn assumed_domain(scenario: &Scenario<'_>) -> Option<Finding> {
    let name = scenario.workload.gpu.name;
    let cluster_sizes = scenario.layout().cluster_sizes;
    if !name.starts_with("GB")
        || cluster_sizes.domain != cluster_sizes.node
        || !uses_network(scenario)
    {
        return None;
    }
    let message = format!(
        "NVLink was taken to end at each node, though the {name} usually comes in NVLink racks"
    );
    let fix = message!(
        "for an NVL72 rack, set {} and {}",
        setting("devices_per_node", 4),
        setting("nodes_per_domain", 18)
    );
    Some(Finding::new(Note, "assumed-domain", message, fix))
}

fn assumed_network(scenario: &Scenario<'_>) -> Option<Finding> {
    let hardware = &scenario.workload.hardware;
    let is_known = hardware.network_gbps.is_some()
        || hardware.topology.network.is_some()
        || network_is_measured(hardware);
    if is_known || !uses_network(scenario) {
        return None;
    }
    let gbps = scenario.workload.gpu.network_gbps_per_gpu
        * f64::from(scenario.layout().cluster_sizes.node);
    let message =
        format!("nothing gives the network's rate, so {gbps} Gb/s for each node was assumed");
    let fix = message!("set {}, {} or {}", key("network_gbps"), key("topology"), key("measured"));
    Some(Finding::new(Note, "assumed-network", message, fix))
}

fn assumed_shape(scenario: &Scenario<'_>) -> Option<Finding> {
    if !scenario.workload.model.shape_guessed {
        return None;
    }
    let Shape { layers, hidden, vocab, .. } = scenario.shape();
    let message = format!(
        "a parameter count gives no shape, so {layers} layers, a hidden size of {hidden} and a \
         vocabulary of {vocab} were assumed"
    );
    let fix = message!("give the model's {} or its sizes", key("config"));
    Some(Finding::new(Note, "assumed-shape", message, fix))
}
