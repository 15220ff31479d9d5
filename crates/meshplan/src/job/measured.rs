//! Bandwidths that were measured: by `meshplan check`, or by nccl-tests.

use cost::{Collective, Measurement};
use mesh::{Cluster, text::quoted};
use serde::Deserialize;
use topo::Evidence;

use super::source::printable;

/// What `meshplan check --format json` prints.
#[derive(Deserialize)]
struct Report {
    format: u32,
    backend: String,
    axes: Vec<CheckedAxis>,
}

#[derive(Deserialize)]
struct CheckedAxis {
    name: String,
    size: u32,
    scope: String,
    #[serde(default)]
    is_view: bool,
    busbw_gb_s: Option<f64>,
}

/// The kind is told by content. The machines are taken to be like those of `cluster`.
pub(super) fn read(text: &str, cluster: &Cluster) -> Result<Vec<Measurement>, String> {
    let text = text.trim_start_matches('\u{feff}');
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let is_json = text.trim_start().starts_with('{');
    if is_json { from_check(&text, cluster) } else { from_tables(&text, cluster) }
}

/// A table that peaks below this size measures latency, not bandwidth.
const LEAST_BYTES: u64 = 1 << 20;

fn from_tables(text: &str, cluster: &Cluster) -> Result<Vec<Measurement>, String> {
    let mut evidence = Evidence::default();
    // The caller names the file, so only the line is left to say.
    let read = evidence.read("line", text.as_bytes());
    read.map_err(|error| error.to_string().replacen("line:", "line ", 1))?;
    let mut found = Vec::new();
    for table in evidence.benchmarks() {
        let collective = match table.collective.as_deref() {
            Some("all_reduce") => Collective::AllReduce,
            // A table that names nothing and reduces nothing is an all-gather, or rated like one.
            Some("all_gather" | "reduce_scatter") | None => Collective::AllGather,
            _ => continue,
        };
        if table.bytes < LEAST_BYTES {
            return Err(
                "its sizes are too small to show a bandwidth; run the test with -e 1G".to_owned()
            );
        }
        let Some((ranks, nodes)) = table.ranks().zip(table.nodes()) else {
            return Err(
                "it does not say which ranks ran; give output that has the lines under \"# Using devices\", or state `network_gbps` instead"
                    .to_owned(),
            );
        };
        let fullest = cluster.ranks_on(0).len() as u32;
        if nodes > 1 && ranks / nodes < fullest {
            return Err(format!(
                "it ran {ranks} ranks on {nodes} nodes, and so may have left NICs idle; run it with {fullest} on each node, as the job does"
            ));
        }
        let domains = if nodes == 1 {
            1
        } else {
            nodes.saturating_mul(fullest).div_ceil(domain_ranks(cluster))
        };
        found.push(Measurement::new(collective, ranks, domains, table.busbw_gb_s));
    }
    if found.is_empty() {
        return Err(
            "it has no all_reduce, all_gather or reduce_scatter table of nccl-tests".to_owned()
        );
    }
    Ok(found)
}

/// The ranks of the first NVLink domain.
fn domain_ranks(cluster: &Cluster) -> u32 {
    let together = |node: &u32| {
        *node == 0 || cluster.domain_of(*node).is_some_and(|it| Some(it) == cluster.domain_of(0))
    };
    (0..cluster.nodes()).filter(together).map(|node| cluster.ranks_on(node).len() as u32).sum()
}

fn from_check(text: &str, cluster: &Cluster) -> Result<Vec<Measurement>, String> {
    let report: Report = serde_json::from_str(text).map_err(|error| {
        let error = printable(&error.to_string(), 200);
        format!("this is no report of `meshplan check --format json`: {error}")
    })?;
    if report.format != 1 {
        return Err(format!(
            "its format is {}, and this meshplan reads 1; upgrade meshplan",
            report.format
        ));
    }
    if report.backend != "nccl" {
        return Err(format!(
            "it was made with the {} back end, whose figures say nothing about GPUs; run `meshplan check --backend nccl`",
            quoted(&report.backend)
        ));
    }
    let domain = domain_ranks(cluster);
    // The mesh's axes are listed outermost first, which gives their strides. Views have none.
    let (mut stride, mut found) = (1u32, Vec::new());
    for axis in report.axes.iter().rev().filter(|axis| axis.size > 1) {
        let local = match (&*axis.name, &*axis.scope) {
            (_, "intra_node" | "intra_domain") => Some(axis.size),
            ("world", _) => Some(domain.min(axis.size / 2)),
            _ if axis.is_view => None,
            _ => Some(domain.div_ceil(stride).min(axis.size / 2)),
        };
        if !axis.is_view {
            stride = stride.saturating_mul(axis.size);
        }
        if let Some((local, busbw)) = local.zip(axis.busbw_gb_s) {
            let test = Measurement::new(
                Collective::AllReduce,
                axis.size,
                axis.size.div_ceil(local),
                busbw,
            );
            found.push(test.groups((domain / local).max(1)));
        }
    }
    if found.is_empty() {
        return Err("no axis in it moved data; run the check on 2 ranks or more".to_owned());
    }
    Ok(found)
}
