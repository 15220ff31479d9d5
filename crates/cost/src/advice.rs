//! What is worth knowing about an estimate.

use mesh::{
    Finding, Plan,
    Severity::{Error, Note, Warning},
};

use crate::{
    Memory, Optimizer, Precision, Schedule,
    case::Case,
    search::remedy::smallest_change,
    text::{self, bytes},
};

/// The GPUs of the published runs, by the start of their names.
const VALIDATED_GPUS: [&str; 6] = ["A100", "H100", "H200", "B200", "GB200", "GB300"];
/// The least and the most of each size among the published runs whose throughput is scored.
const VALIDATED_PARAMS: (f64, f64) = (1e9, 1.1e12);
const VALIDATED_TOKENS: (u32, u32) = (512, 262_144);
const VALIDATED_RANKS: (u32, u32) = (4, 2048);

pub(crate) fn findings(case: &Case<'_>, plan: &Plan, memory: &Memory) -> Vec<Finding> {
    let found = [
        fit(case, plan, memory),
        doubtful_network(case),
        other_gpu(case),
        unvalidated(case),
        assumed_domain(case),
        assumed_network(case),
        assumed_shape(case),
    ];
    found.into_iter().flatten().collect()
}

fn fit(case: &Case<'_>, plan: &Plan, memory: &Memory) -> Option<Finding> {
    let (total, capacity) = (bytes(memory.total), bytes(memory.capacity));
    if !memory.fits() {
        let over = bytes(memory.total - memory.capacity);
        let message = format!("the fullest GPU needs {total}, {over} more than its {capacity}");
        return Some(Finding::new(Error, "does-not-fit", message, smallest_change(case, plan)));
    }
    (!memory.fits_surely()).then(|| {
        let message = match memory.fits_freely() {
            true => format!("{total} of {capacity} fits by less than the error of the estimate"),
            false => format!("it fits in {capacity} only if the allocator keeps freeing its cache, which can slow a step severalfold"),
        };
        let fix = "try one step first, and be ready to lower `micro_batch` or to recompute more";
        Finding::new(Warning, "tight-fit", message, fix)
    })
}

fn unvalidated(case: &Case<'_>) -> Option<Finding> {
    let (workload, training, layout) = (case.workload, case.training(), case.layout());
    let (gpu, params, world) = (&workload.gpu, workload.model.params(), layout.site.world);
    let outside = |value: u32, (least, most): (u32, u32)| !(least..=most).contains(&value);
    let named = |is_outside: bool, what: &str| is_outside.then(|| what.to_owned());
    let known_gpu = gpu.nvlink && VALIDATED_GPUS.iter().any(|name| gpu.name.starts_with(name));
    let known_size = (VALIDATED_PARAMS.0..=VALIDATED_PARAMS.1).contains(&(params as f64));
    let zero2 = layout.gathers() && layout.pp.reach.size == 1 && case.cut.regather.ranks.is_some();
    let reasons = [
        (!known_gpu).then(|| format!("the {}", gpu.name)),
        (!known_size).then(|| format!("{} parameters", text::params(params))),
        outside(world, VALIDATED_RANKS).then(|| mesh::text::counted(world, "GPU")),
        outside(training.seq_len, VALIDATED_TOKENS)
            .then(|| format!("sequences of {} tokens", training.seq_len)),
        named(case.shape().experts.is_some(), "experts"),
        named(
            case.shape().keys_seen(training.seq_len) < f64::from(training.seq_len) / 2.0,
            "a sliding window",
        ),
        named(training.trained_share() < 1.0, "frozen weights"),
        named(training.number_format() == Precision::Fp32, "fp32"),
        named(training.optimizer.is_some_and(|it| it != Optimizer::AdamW), "this optimizer"),
        named(training.schedule == Some(Schedule::GPipe) && layout.pp.reach.size > 1, "GPipe"),
        named(zero2, "weights kept gathered with no pipeline"),
        named(
            layout.site.island.is_some() || workload.hardware.wiring.lacks_nvlink,
            "a node that NVLink does not join",
        ),
    ];
    let reasons: Vec<String> = reasons.into_iter().flatten().collect();
    (!reasons.is_empty()).then(|| {
        let message = format!(
            "no run whose speed the estimate was checked against has {}, so its error may be larger than stated",
            reasons.join(", or ")
        );
        Finding::new(Note, "not-validated", message, "measure a few steps before you rely on it")
    })
}

fn doubtful_network(case: &Case<'_>) -> Option<Finding> {
    let (hardware, site) = (&case.workload.hardware, case.layout().site);
    let is_measured = hardware.measured.iter().any(|test| test.domains > 1);
    let rings = hardware.wiring.network.filter(|_| site.world > site.domain && !is_measured)? * 8.0;
    let message = match hardware.network_gbps {
        Some(stated) if stated > 1.5 * rings => {
            format!(
                "the stated {stated} Gb/s for each node was used, but the topology's rings carry only {rings:.0}"
            )
        }
        None if hardware.wiring.is_staged => format!(
            "the topology's {rings:.0} Gb/s was used, but it has no GPUDirect RDMA, and such nodes can measure a quarter of that"
        ),
        _ => return None,
    };
    let fix = "give a measurement in `measured`; `meshplan doctor` explains the topology";
    Some(Finding::new(Warning, "doubtful-network", message, fix))
}

fn other_gpu(case: &Case<'_>) -> Option<Finding> {
    let (name, sm) = (case.workload.gpu.name, case.workload.hardware.wiring.sm?);
    let generations = [
        ("V100", 70..=70),
        ("A100", 80..=80),
        ("L40", 89..=89),
        ("RTX", 89..=89),
        ("H", 90..=90),
        ("GH", 90..=90),
        ("B", 100..=109),
        ("GB", 100..=109),
    ];
    let (_, expected) = generations.into_iter().find(|(start, _)| name.starts_with(start))?;
    (!expected.contains(&sm)).then(|| {
        let message = format!(
            "the topology is of GPUs with sm{sm}, which the {name} is not, yet its links were used"
        );
        Finding::new(
            Warning,
            "other-gpu",
            message,
            "make `gpu` and `topology` describe one machine",
        )
    })
}

fn assumed_domain(case: &Case<'_>) -> Option<Finding> {
    let (name, site) = (case.workload.gpu.name, case.layout().site);
    (name.starts_with("GB") && site.domain == site.node && site.world > site.node).then(|| {
        let message = format!("NVLink was taken to end at each node, though the {name} usually comes in racks that it joins");
        Finding::new(Note, "assumed-domain", message, "for an NVL72 rack, set `devices_per_node = 4` and `nodes_per_domain = 18`")
    })
}

fn assumed_network(case: &Case<'_>) -> Option<Finding> {
    let (hardware, site) = (&case.workload.hardware, case.layout().site);
    let known = hardware.network_gbps.or(hardware.wiring.network).is_some()
        || hardware.measured.iter().any(|test| test.domains > 1);
    (site.world > site.domain && !known).then(|| {
        let gbps = case.workload.gpu.network_gbps_per_gpu * f64::from(site.node);
        let message =
            format!("nothing gives the network's rate, so {gbps} Gb/s for each node was assumed");
        Finding::new(
            Note,
            "assumed-network",
            message,
            "set `network_gbps`, `topology` or `measured`",
        )
    })
}

fn assumed_shape(case: &Case<'_>) -> Option<Finding> {
    let shape = case.shape();
    case.workload.model.shape_guessed.then(|| {
        let message = format!(
            "a parameter count gives no shape, so {} layers, a hidden size of {} and a vocabulary of {} were assumed",
            shape.layers, shape.hidden, shape.vocab
        );
        Finding::new(Note, "assumed-shape", message, "give the model's `config` or its sizes")
    })
}
