//! What `meshplan doctor --paths` adds: the PCI tree, and the type of every path.

use meshplan::topo::{DevicePath, PartKind, Paths, Topology};
use util::text::figure;

use super::text::capped;
use crate::table::columns;

pub fn pci_tree(node: &Topology) -> String {
    let parts = node.parts();
    let path_from_root = |part: usize| {
        let mut path: Vec<usize> =
            std::iter::successors(Some(part), |&below| parts[below].parent()).collect();
        path.reverse();
        path
    };
    // A part's children need not follow it in the list, but in this order they do.
    let mut paths: Vec<Vec<usize>> = (0..parts.len()).map(path_from_root).collect();
    paths.sort();
    columns(paths.iter().map(|path| tree_row(node, path[path.len() - 1], path.len() - 1)))
}

fn tree_row(node: &Topology, index: usize, depth: usize) -> [String; 3] {
    let part = &node.parts()[index];
    let kind = match part.kind() {
        PartKind::Cpu => "CPU",
        PartKind::Switch => "switch",
        PartKind::Gpu => "GPU",
        PartKind::Card => "card",
        _ => "device",
    };
    let gpus = node.gpus().iter().filter(|gpu| gpu.part() == index);
    let gpus = gpus.map(|gpu| format!("GPU{}", gpu.dev()));
    let nics = node.nics().iter().filter(|nic| nic.part() == index);
    let nics = nics.map(|nic| format!("NIC{} {}", nic.dev(), nic.name()));
    [
        format!("{}{kind} {}", "  ".repeat(depth), part.id()),
        part.uplink_gb_s().map_or(String::new(), |gb_s| format!("{} GB/s", figure(gb_s))),
        capped(gpus.chain(nics)).join(", "),
    ]
}

pub fn to_gpus(node: &Topology, paths: &Paths) -> String {
    matrix(node, node.gpus().iter().map(|gpu| format!("GPU{}", gpu.dev())), &paths.gpu_gpu)
}

pub fn to_nics(node: &Topology, paths: &Paths) -> String {
    matrix(node, node.nics().iter().map(|nic| format!("NIC{}", nic.dev())), &paths.gpu_nic)
}

/// A row for each GPU, and a column for each of `targets`.
fn matrix(
    node: &Topology,
    targets: impl Iterator<Item = String>,
    paths: &[Vec<DevicePath>],
) -> String {
    if paths.first().is_none_or(Vec::is_empty) {
        return String::new();
    }
    let cell = |path: &DevicePath| {
        format!("{}{}", path.kind, if path.direct == Some(false) { "*" } else { "" })
    };
    let mut rows: Vec<Vec<String>> = vec![[String::new()].into_iter().chain(targets).collect()];
    for (gpu, paths) in node.gpus().iter().zip(paths) {
        let mut row = vec![format!("GPU{}", gpu.dev())];
        row.extend(paths.iter().map(cell));
        rows.push(row);
    }
    columns(rows)
}
