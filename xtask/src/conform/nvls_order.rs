//! The order in which NCCL's NVLS takes a node's ranks.

use std::path::Path;

use anyhow::{Result, ensure};
use meshplan::{
    Severity,
    topo::{NcclVersion, Settings, Topology, nvls_rank_order},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{inputs, same};

#[derive(Deserialize)]
struct Case {
    xml: String,
    nccl: String,
    visible_devices: Vec<u32>,
    heads: Vec<u32>,
    in_rank_order: bool,
}

pub fn check(folder: &Path, case: &Value) -> Result<()> {
    let Case { xml, nccl, visible_devices, heads, in_rank_order } = inputs(case)?;
    let node = Topology::load(folder.join(xml))?;
    let nccl: NcclVersion = nccl.parse()?;
    same(&json!(node.nvls_order(nccl, &visible_devices)), &json!(heads))?;
    let finding = nvls_rank_order(&Settings::default().nccl(nccl), &visible_devices, Some(&node));
    let wrong = !in_rank_order && nccl >= NcclVersion::new(2, 22, 0);
    let severity = finding.map(|finding| finding.severity());
    ensure!(severity == wrong.then_some(Severity::Error), "our finding is {severity:?}");
    Ok(())
}
