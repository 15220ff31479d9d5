//! What benchmarks measured, set against what should be.

use mesh::{
    Finding,
    Severity::{Error, Note, Warning},
};
use util::text::figure;

use super::{Case, Findings, finding};
use crate::{Benchmark, Gpu};

/// Smaller collectives measure latency, not bandwidth.
const LARGE_BYTES: u64 = 64 << 20;
/// A healthy run reaches more than this share of its rings.
const HEALTHY: f64 = 0.6;
/// What one NIC of 100 Gb/s delivers, in GB/s.
const ONE_NIC: f64 = 10.0;
/// What GPUs deliver through host memory over PCIe 3.0, and over the NVLinks of any SXM board.
const ANY_PCIE: f64 = 4.0;
const ANY_NVLINK: f64 = 60.0;

pub(super) fn findings(case: &Case) -> Findings {
    vec![wrong_results(case), slow_benchmark(case), slow_network(case)]
}

fn wrong_results(case: &Case) -> Option<Finding> {
    let wrong = case.run().wrong_results.as_ref()?;
    let fix = "distrust this run and any training on these nodes; repeat it on halves of them, then with \
               NCCL_PROTO=^LL128, NCCL_NVLS_ENABLE=0 and NCCL_NET_GDR_LEVEL=LOC in turn";
    Some(finding(
        Error,
        "wrong-results",
        format!("a collective gave wrong results: {}", wrong.value),
        [&wrong.at],
        fix,
    ))
}

pub(super) fn too_small(case: &Case) -> Option<String> {
    let largest = case.evidence.benchmarks.iter().map(|table| table.largest_bytes).max()?;
    (largest < LARGE_BYTES).then(|| {
        format!("the bandwidth that the benchmark could reach, as it stops at {largest} bytes; run it to 1 GiB")
    })
}

/// What a table should reach.
struct Yardstick {
    /// Below this it is slow.
    least: f64,
    what: String,
    /// Whether being below is surely a fault.
    sure: bool,
}

fn yardstick(case: &Case, table: &Benchmark) -> Option<Yardstick> {
    let devices = &table.devices;
    if devices.ranks == 1 {
        return None;
    }
    let nodes = match devices.hosts {
        0 => case.diagnosis.nodes().max(devices.ranks.div_ceil(8)),
        hosts => hosts,
    };
    // All-to-all and send/receive do not run on rings, and a table without its name may be either.
    let on_rings = ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"];
    let on_rings = table.collective.as_deref().is_some_and(|name| on_rings.contains(&name));
    if let Some(gb_s) =
        ring_gb_s(case, nodes, devices.ranks.checked_div(devices.hosts)).filter(|_| on_rings)
    {
        return Some(Yardstick {
            least: HEALTHY * gb_s,
            what: format!("the rings carry {}", figure(gb_s)),
            sure: true,
        });
    }
    let has_nvlink = ["SXM", "HBM3", "GH200", "GB200", "B200", "B300", "H200"]
        .iter()
        .any(|name| devices.model.contains(name));
    let (least, what, sure) = match nodes {
        2.. => (ONE_NIC, "one NIC of 100 Gb/s gives", has_nvlink || devices.model.is_empty()),
        _ if has_nvlink && devices.ranks > 2 && !devices.model.contains("NVL") => {
            (ANY_NVLINK, "NVLink gives these GPUs", true)
        }
        _ => (ANY_PCIE, "even PCIe 3.0 gives", false),
    };
    Some(Yardstick { least, what: format!("{what} over {}", figure(least)), sure })
}

/// The rings of a benchmark with `ranks` on each node, which may be another job than the one diagnosed.
fn ring_gb_s(case: &Case, nodes: u32, ranks: Option<u32>) -> Option<f64> {
    let recorded =
        case.diagnosis.observed.as_ref().map(|rings| rings.gpus).filter(|&gpus| gpus > 0);
    let gpus = case.rated_node().map(|node| node.gpus.len()).or(recorded);
    let ranks = ranks.map(|ranks| ranks as usize);
    if (nodes > 1) == (case.diagnosis.nodes() > 1)
        && ranks.zip(gpus).is_none_or(|(ranks, gpus)| ranks == gpus)
    {
        return case.diagnosis.rings().map(|rings| rings.gb_s);
    }
    let node = case.rated_node()?;
    let devices: Vec<u32> = node.gpus.get(..ranks.or(gpus)?)?.iter().map(Gpu::dev).collect();
    node.with_devices(&devices)
        .ok()?
        .ring_gb_s(&case.settings().without(crate::settings::VISIBLE_DEVICES), nodes)
}

fn slow_benchmark(case: &Case) -> Option<Finding> {
    let tables = case.evidence.benchmarks.iter().filter(|table| table.largest_bytes >= LARGE_BYTES);
    let judged = tables.filter_map(|table| Some((table, yardstick(case, table)?)));
    let share = |(table, yardstick): &(&Benchmark, Yardstick)| table.busbw_gb_s / yardstick.least;
    let (table, yardstick) =
        judged.filter(|judged| share(judged) < 1.0).min_by(|a, b| share(a).total_cmp(&share(b)))?;
    let message = format!(
        "{} peaks at {} GB/s of bus bandwidth, where {}",
        table.collective.as_deref().unwrap_or("the benchmark"),
        figure(table.busbw_gb_s),
        yardstick.what
    );
    let fix = "check the transport: run with NCCL_DEBUG=INFO and look for NET/Socket, a missing GDRDMA or SHM; \
               if it is right, test pairs of nodes to find a slow one";
    Some(finding(
        if yardstick.sure { Warning } else { Note },
        "slow-benchmark",
        message,
        [&table.source],
        fix,
    ))
}

/// Without a topology, the speed of a channel still betrays the NIC.
fn slow_network(case: &Case) -> Option<Finding> {
    let rings = case
        .diagnosis
        .rings()
        .filter(|rings| case.rated_node().is_none() && !rings.nics.is_empty())?;
    let each = rings.gb_s / f64::from(rings.channels);
    (each <= 1.25 && !rings.is_fallback()).then(|| {
        let message = format!(
            "the rings carry {} GB/s in all, {} each: the NICs are of 10 Gb/s or less, or report no speed and NCCL takes them for that",
            figure(rings.gb_s),
            figure(each)
        );
        let fix = "check `ethtool` or `ibstat`, and name the fast interfaces in NCCL_SOCKET_IFNAME or NCCL_IB_HCA";
        finding(Warning, "slow-network", message, rings.observed(), fix)
    })
}
