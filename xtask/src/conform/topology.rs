//! The paths and rings that NCCL's graph code gives for a topology.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, ensure};
use meshplan::topo::{self, Settings, Topology};
use serde::Deserialize;
use serde_json::Value;

use super::inputs;

/// How far our ring bandwidth may be from NCCL's, and in what share of the cases it must be.
const TOLERANCE: f64 = 0.15;
const TARGET: f64 = 0.9;

#[derive(Deserialize)]
struct Case {
    case: String,
    xml: String,
    nccl: String,
    nodes: u32,
    env: BTreeMap<String, String>,
    driver_p2p: bool,
    gpus: Vec<u32>,
    nets: Vec<u32>,
    ring: Ring,
}

#[derive(Deserialize)]
struct Ring {
    nchannels: u32,
    bw_intra: f64,
}

impl Case {
    fn load(&self, folder: &Path) -> Result<(Topology, Settings)> {
        let settings = Settings::default().nccl(self.nccl.parse()?).driver_p2p(self.driver_p2p);
        let settings = self
            .env
            .iter()
            .try_fold(settings, |settings, (name, value)| settings.set(name, value))?;
        Ok((Topology::load(folder.join(&self.xml))?, settings))
    }
}

pub fn check(folder: &Path, recorded: &Value) -> Result<()> {
    let case: Case = inputs(recorded)?;
    let (node, settings) = case.load(folder)?;
    let paths = node.paths(&settings)?;
    let node = node.under(&settings)?;
    let mut nets = case.nets.clone();
    nets.dedup();
    ensure!(node.gpus().iter().map(topo::Gpu::dev).eq(case.gpus), "the GPUs differ");
    ensure!(node.nics().iter().map(topo::Nic::dev).eq(nets.iter().copied()), "the NICs differ");

    let mut tables = vec![(["gg_type", "gg_bw", "p2p"], &paths.gpu_gpu)];
    // NCCL gives a net that a file repeats several columns, in no stable order.
    if nets == case.nets {
        tables.push((["gn_type", "gn_bw", "gdr_send"], &paths.gpu_nic));
        tables.push((["ng_type", "ng_bw", "gdr_recv"], &paths.nic_gpu));
    }
    for (fields, table) in tables {
        for (row, paths) in table.iter().enumerate() {
            compare(
                fields.map(|field| (field, recorded[field][row].as_str().unwrap_or_default())),
                paths,
            )
            .with_context(|| format!("rank {row}"))?;
        }
    }
    Ok(())
}

/// One row of path types, bandwidths and flags.
fn compare([kinds, speeds, flags]: [(&str, &str); 3], paths: &[topo::DevicePath]) -> Result<()> {
    let ours = paths.iter().map(|path| path.kind.to_string()).collect::<Vec<_>>().join(" ");
    ensure!(ours == kinds.1, "we give {} {ours}, not {}", kinds.0, kinds.1);
    let ours: String =
        paths.iter().map(|path| if path.direct == Some(true) { '1' } else { '0' }).collect();
    ensure!(ours == flags.1, "we give {} {ours}, not {}", flags.0, flags.1);
    let ours: Vec<f64> = paths.iter().filter_map(|path| path.gb_s).collect();
    let theirs: Vec<f64> = speeds.1.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
    let close =
        ours.len() == theirs.len() && ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() < 0.01);
    ensure!(close, "we give {} {ours:?}, not {}", speeds.0, speeds.1);
    Ok(())
}

/// How often our ring bandwidth is close to NCCL's, and whether that meets the target.
pub fn rings(folder: &Path, cases: &[Value]) -> Result<(String, bool)> {
    let mut misses = Vec::new();
    for case in cases {
        let case: Case = inputs(case)?;
        let rings = case
            .load(folder)
            .ok()
            .and_then(|(node, settings)| node.rings(&settings, case.nodes).ok()?);
        let ours = rings.map_or(0.0, |rings| rings.gb_s());
        let theirs = f64::from(case.ring.nchannels) * case.ring.bw_intra;
        if (ours - theirs).abs() > TOLERANCE * theirs {
            misses.push(format!("\n  {}: {ours} GB/s, not {theirs:.1}", case.case));
        }
    }
    let close = cases.len() - misses.len();
    let share = close as f64 / cases.len() as f64;
    let summary = format!(
        "ring bandwidth is within {:.0}% of NCCL's in {close} of {} cases, {:.1}% (target {:.0}%){}",
        100.0 * TOLERANCE,
        cases.len(),
        100.0 * share,
        100.0 * TARGET,
        misses.concat()
    );
    Ok((summary, share >= TARGET))
}
