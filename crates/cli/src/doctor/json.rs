//! A diagnosis as JSON.

use std::collections::BTreeMap;

use meshplan::topo::{DevicePath, Gpu, Nic, Paths, Rings, Topology};
use serde_json::{Value, json};

use super::{AxisRings, DoctorReport};

pub fn report(DoctorReport { evidence, diagnosis, axes, .. }: &DoctorReport) -> Value {
    let node = diagnosis.topology();
    let matrix = |table: fn(&Paths) -> &Vec<Vec<DevicePath>>,
                  cell: fn(&DevicePath) -> Value|
     -> Vec<Vec<Value>> {
        let rows = diagnosis.paths().into_iter().flat_map(table);
        rows.map(|row| row.iter().map(cell).collect()).collect()
    };
    let kind = |path: &DevicePath| json!(path.kind.to_string());
    let gb_s = |path: &DevicePath| json!(path.gb_s.map(|gb_s| (gb_s * 1000.0).round() / 1000.0));
    let direct = |path: &DevicePath| json!(path.direct);
    let files = evidence.files().map(|(name, kinds)| {
        json!({"name": name, "kinds": kinds.iter().map(ToString::to_string).collect::<Vec<_>>()})
    });
    let axes = axes.iter().map(|AxisRings { axis, scope, rings: own }| {
        json!({"name": axis.name(), "size": axis.size(), "scope": scope.to_string(), "rings": own.as_ref().map(rings)})
    });
    let remedies = diagnosis
        .remedies()
        .iter()
        .map(|remedy| json!({"change": remedy.change, "gb_s": remedy.gb_s}));
    let measured = evidence.benchmarks().iter().map(|table| {
        json!({"collective": table.collective, "busbw_gb_s": table.busbw_gb_s, "bytes": table.bytes, "source": table.source.to_string()})
    });
    json!({
        "files": files.collect::<Vec<_>>(),
        "nccl_version": diagnosis.nccl().map(|version| version.to_string()),
        "nodes": diagnosis.nodes(),
        "variables": diagnosis.variables().collect::<BTreeMap<_, _>>(),
        "devices_per_node": node.map(Topology::devices_per_node).filter(|&devices| devices > 0),
        "gpus": node.into_iter().flat_map(Topology::gpus).map(Gpu::dev).collect::<Vec<_>>(),
        "nics": node.into_iter().flat_map(Topology::nics).map(Nic::dev).collect::<Vec<_>>(),
        "nic_names": node.into_iter().flat_map(Topology::nics).map(Nic::name).collect::<Vec<_>>(),
        "islands": node.map(Topology::islands).unwrap_or_default(),
        "gpu_gpu": matrix(|paths| &paths.gpu_gpu, kind),
        "gpu_gpu_gb_s": matrix(|paths| &paths.gpu_gpu, gb_s),
        "p2p": matrix(|paths| &paths.gpu_gpu, direct),
        "gpu_nic": matrix(|paths| &paths.gpu_nic, kind),
        "gpu_nic_gb_s": matrix(|paths| &paths.gpu_nic, gb_s),
        "nic_gpu": matrix(|paths| &paths.nic_gpu, kind),
        "gpudirect_send": matrix(|paths| &paths.gpu_nic, direct),
        "gpudirect_receive": matrix(|paths| &paths.nic_gpu, direct),
        "rings": diagnosis.rings().map(rings),
        "predicted_rings": diagnosis.predicted().map(rings),
        "axes": axes.collect::<Vec<_>>(),
        "remedies": remedies.collect::<Vec<_>>(),
        "benchmarks": measured.collect::<Vec<_>>(),
        "unknowns": diagnosis.unknowns(),
    })
}

fn rings(rings: &Rings) -> Value {
    let limit = rings.limit().map(|limit| {
        json!({"link": limit.to_string(), "gb_s": limit.gb_s(), "source": limit.source().to_string()})
    });
    json!({
        "channels": rings.channels(),
        "gb_s": rings.gb_s(),
        "nics_used": rings.nics(),
        "basis": if rings.observed().is_some() { "observed" } else { "predicted" },
        "source": rings.observed().map(ToString::to_string),
        "limit": limit,
    })
}
