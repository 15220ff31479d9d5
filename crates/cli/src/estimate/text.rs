//! The text of `meshplan estimate`: a headline, then memory, time and traffic.

use meshplan::{
    cost::{
        Estimate, Gpu, Model,
        text::{bytes, params, seconds},
    },
    text::{counted, factors},
};

use super::EstimateReport;
use crate::output::{BOLD, columns};

const BAR: f64 = 24.0;

pub(super) fn render(report: &EstimateReport) -> String {
    let estimate = &report.estimate;
    let mut sections = vec![headline(report), memory(report), step(estimate)];
    sections.extend((!estimate.traffic.is_empty()).then(|| traffic(estimate)));
    sections.push(error_bands(estimate));
    sections.join("\n")
}

fn headline(EstimateReport { plan, gpu, estimate }: &EstimateReport) -> String {
    let axes = plan.mesh().axes().iter().chain(plan.axis("ep").ok());
    let used = axes.filter(|axis| axis.size() > 1 || axis.name() == "dp_shard");
    let (experts, used): (Vec<_>, Vec<_>) =
        used.map(|axis| (axis.name(), axis.size())).partition(|axis| axis.0 == "ep");
    format!(
        "{BOLD}{} parameters on {} × {}{BOLD:#}, {}: {}{}\n\
         global batch {} = {} × micro-batch {} × {}; recompute {}\n",
        params(estimate.params),
        plan.cluster().world(),
        gpu.name,
        plan.strategy().unwrap_or_default(),
        factors(used),
        experts.first().map_or(String::new(), |(_, size)| format!(", with ep {size}")),
        estimate.global_batch,
        counted(plan.axis("dp").map_or(1, |axis| axis.size()), "data rank"),
        estimate.micro_batch,
        counted(estimate.grad_accum, "accumulation step"),
        estimate.recompute,
    )
}

/// The items that matter, each with a bar for its share.
fn shares<const N: usize>(items: [(&str, f64); N], show: impl Fn(f64) -> String) -> String {
    let total: f64 = items.iter().map(|item| item.1).sum();
    let row = |(name, amount): (&str, f64)| {
        let bar = "█".repeat((BAR * amount / total).round() as usize);
        vec![format!("  {name}"), format!("{:>10}", show(amount)), bar]
    };
    columns(items.into_iter().filter(|item| item.1 > 1e-3 * total).map(row))
}

fn memory(report: &EstimateReport) -> String {
    let (memory, fits) = (&report.estimate.memory, report.estimate.fits);
    let piped = report.plan.axis("pp").is_ok_and(|pp| pp.size() > 1);
    let items = [
        ("parameters", memory.parameters),
        ("gradients", memory.gradients),
        ("optimizer", memory.optimizer),
        ("gathered units", memory.gathered),
        ("activations", memory.activations),
        ("others in flight", memory.pipeline),
        ("logits", memory.logits),
        ("allocator slack", memory.slack),
        ("communicators", memory.communicators),
        ("CUDA context", memory.context),
    ];
    format!(
        "{BOLD}Memory: {} of {}, {}{BOLD:#}{}\n{}",
        bytes(memory.total),
        bytes(memory.capacity),
        if fits { "fits" } else { "does not fit" },
        if piped { format!(" (stage {}, the fullest)", memory.stage) } else { String::new() },
        shares(items.map(|(name, amount)| (name, amount as f64)), |amount| bytes(amount as u64)),
    )
}

fn step(estimate: &Estimate) -> String {
    let step = &estimate.step;
    let items = [
        ("compute", step.compute),
        ("kernel launches", step.launch),
        ("exposed traffic", step.communication),
        ("pipeline bubble", step.bubble),
    ];
    format!(
        "{BOLD}Step: {}{BOLD:#}{}, {:.0} tokens/s on each GPU, {:.0}% MFU\n{}",
        seconds(step.seconds),
        if estimate.fits { "" } else { " if it fitted" },
        step.tokens_per_s_per_gpu,
        100.0 * step.mfu,
        shares(items, seconds),
    )
}

fn traffic(estimate: &Estimate) -> String {
    let head = ["  axis", "collective", "ranks", "calls", "bytes", "time"].map(str::to_owned);
    let rows = estimate.traffic.iter().map(|row| {
        vec![
            format!("  {}", row.axis),
            row.collective.to_string(),
            row.group_size.to_string(),
            row.count.to_string(),
            bytes(row.bytes),
            seconds(row.seconds),
        ]
    });
    format!("{BOLD}Traffic of a step{BOLD:#}\n{}", columns([head.to_vec()].into_iter().chain(rows)))
}

pub fn error_bands(estimate: &Estimate) -> String {
    let (time, memory) = (estimate.seconds_band, estimate.memory_band);
    let step = |factor| seconds(estimate.step.seconds * factor);
    let peak = |factor| bytes((estimate.memory.total as f64 * factor) as u64);
    format!(
        "Accuracy: going by 8 in 10 published runs, expect {} to {} a step, and {} to {}.\n",
        step(time.low),
        step(time.high),
        peak(memory.low),
        peak(memory.high),
    )
}

pub(super) fn catalogue() -> String {
    let head =
        ["GPU", "GiB", "memory GB/s", "TFLOP/s", "fp8", "link GB/s", "NIC Gb/s a GPU", "source"];
    let row = |gpu: &Gpu| {
        vec![
            gpu.name.to_owned(),
            gpu.memory_gib.to_string(),
            gpu.memory_gb_s.to_string(),
            gpu.tflops.to_string(),
            gpu.fp8_tflops.map_or("-".to_owned(), |rate| rate.to_string()),
            format!("{} {}", gpu.link_gb_s, if gpu.nvlink { "NVLink" } else { "PCIe" }),
            gpu.network_gbps_per_gpu.to_string(),
            gpu.source.to_owned(),
        ]
    };
    let rows =
        [head.map(str::to_owned).to_vec()].into_iter().chain(Gpu::catalogue().iter().map(row));
    format!("{}\nPresets: {}\n", columns(rows), Model::presets().collect::<Vec<_>>().join(", "))
}
