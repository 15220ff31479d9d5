//! Bandwidths that were measured: by `meshplan check`, or by nccl-tests.

use cost::{Collective, Measurement};
use mesh::{Cluster, Diagnostic, Scope};
use topo::{Evidence, TopoError};
use util::{key, message, text::excerpt};

use crate::{
    driver::BackendChoice,
    report::{FORMAT, check_fields::CheckFields},
};

/// The kind is told by content. The machines are taken to be like those of `cluster`.
pub(super) fn read(text: &str, cluster: &Cluster) -> Result<Vec<Measurement>, Diagnostic> {
    let is_json = text.trim_start().starts_with('{');
    if is_json { from_check(text, cluster) } else { from_tables(text, cluster) }
}

/// A table that peaks below this size measures latency, not bandwidth.
const MIN_BYTES: u64 = 1 << 20;

fn from_tables(text: &str, cluster: &Cluster) -> Result<Vec<Measurement>, Diagnostic> {
    let mut evidence = Evidence::default();
    evidence.read("the file", text.as_bytes()).map_err(|error| match &error {
        // The caller names the file, so only the line is left to say.
        TopoError::Malformed { at, problem, .. } => {
            error.diagnostic().with_cause(format!("line {}: {problem}", at.line().unwrap_or(1)))
        }
        _ => error.diagnostic(),
    })?;
    let mut found = Vec::new();
    for table in evidence.benchmarks() {
        let collective = match table.collective.as_deref() {
            Some("all_reduce") => Collective::AllReduce,
            // A table that names nothing and reduces nothing is an all-gather, or rated like one.
            Some("all_gather" | "reduce_scatter") | None => Collective::AllGather,
            _ => continue,
        };
        if table.bytes < MIN_BYTES {
            return Err(Diagnostic::new("its sizes are too small to show a bandwidth")
                .with_fix("run the test with -e 1G"));
        }
        let Some((ranks, nodes)) = table.ranks().zip(table.nodes()) else {
            return Err(Diagnostic::new("it does not say which ranks ran").with_fix(message!(
                "give output that has the lines under \"# Using devices\", or state {} instead",
                key("network_gbps")
            )));
        };
        let fullest = cluster.ranks_on(0).len() as u32;
        if nodes > 1 && ranks / nodes < fullest {
            let cause =
                format!("it ran {ranks} ranks on {nodes} nodes, and so may have left NICs idle");
            return Err(Diagnostic::new(cause)
                .with_fix(format!("run it with {fullest} on each node, as the job does"))
                .with_size("ranks", ranks)
                .with_size("nodes", nodes));
        }
        let domains = if nodes == 1 {
            1
        } else {
            nodes.saturating_mul(fullest).div_ceil(domain_ranks(cluster))
        };
        found.push(Measurement::new(collective, ranks, domains, table.busbw_gb_s));
    }
    if found.is_empty() {
        return Err(Diagnostic::new(
            "it has no all_reduce, all_gather or reduce_scatter table of nccl-tests",
        ));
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

fn from_check(text: &str, cluster: &Cluster) -> Result<Vec<Measurement>, Diagnostic> {
    let report: CheckFields = serde_json::from_str(text).map_err(|error| {
        let error = excerpt(&error.to_string(), 200);
        Diagnostic::new(format!("this is no JSON report of `meshplan check`: {error}"))
    })?;
    if report.format != FORMAT {
        let cause = format!("its format is {}, and this meshplan reads {FORMAT}", report.format);
        return Err(Diagnostic::new(cause).with_fix("upgrade meshplan"));
    }
    let backend = report.backend.0;
    if backend != BackendChoice::Nccl {
        let cause = format!(
            "it was made with the {backend} back end, whose figures say nothing about GPUs"
        );
        return Err(Diagnostic::new(cause).with_fix("run `meshplan check` on the nccl back end"));
    }
    let domain = domain_ranks(cluster);
    // The mesh's axes are listed outermost first, which gives their strides. Views have none.
    let mut stride = 1_u32;
    let mut found = Vec::new();
    for axis in report.axes.iter().rev().filter(|axis| axis.size > 1) {
        // The members of a group that share an NVLink domain.
        let local = match (&*axis.name, axis.scope.0) {
            (_, Scope::IntraNode | Scope::IntraDomain) => Some(axis.size),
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
        return Err(Diagnostic::new("no axis in it moved data")
            .with_fix("run the check on 2 ranks or more"));
    }
    Ok(found)
}
