//! A diagnosis for a person.

use std::iter::once;

use meshplan::{
    text::counted,
    topo::{
        DevicePath, Diagnosis, Gpu, Nic, PartKind, Rings, Topology,
        words::{figure, numbered, plain},
    },
};

use super::{AxisRings, DoctorReport};
use crate::output::{BOLD, columns};

/// More files or tables than this are counted, not listed.
const MOST_LISTED: usize = 12;

pub fn render(report: &DoctorReport) -> String {
    let diagnosis = &report.diagnosis;
    let mut sections = vec![
        ("", columns(summary(report))),
        ("Rings of the whole job", rings(diagnosis)),
        ("Rings of each axis, with all its groups running", axes(&report.axes)),
        ("Measured", measured(report)),
        ("What would help", remedies(diagnosis)),
    ];
    if let Some((node, paths)) =
        diagnosis.topology().zip(diagnosis.paths()).filter(|_| report.shows_paths)
    {
        let gpus = || node.gpus().iter().map(|gpu| format!("GPU{}", gpu.dev()));
        let nics = node.nics().iter().map(|nic| format!("NIC{}", nic.dev()));
        sections.extend([
            ("PCI tree", tree(node)),
            ("From GPU to GPU (* without P2P)", matrix(gpus(), gpus(), &paths.gpu_gpu)),
            ("From GPU to NIC (* without GPUDirect RDMA)", matrix(gpus(), nics, &paths.gpu_nic)),
        ]);
    }
    sections.push((
        "Not known",
        diagnosis.unknowns().iter().map(|unknown| format!("{unknown}\n")).collect(),
    ));
    let section = |(title, body): (&str, String)| match title {
        "" => body,
        _ => format!(
            "\n{BOLD}{title}{BOLD:#}\n{}",
            body.lines().map(|line| format!("  {line}\n")).collect::<String>()
        ),
    };
    let text: String =
        sections.into_iter().filter(|(_, body)| !body.is_empty()).map(section).collect();
    if diagnosis.findings().is_empty() {
        text + "\nNo fault shows in this evidence.\n"
    } else {
        text
    }
}

fn summary(DoctorReport { evidence, diagnosis, .. }: &DoctorReport) -> Vec<Vec<String>> {
    let files = evidence.files().map(|(name, kinds)| {
        format!("{name} ({})", kinds.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
    });
    let mut rows: Vec<Vec<String>> = Vec::new();
    for (at, file) in capped(files).into_iter().enumerate() {
        rows.push(vec![if at == 0 { "read" } else { "" }.into(), file]);
    }
    rows.extend(diagnosis.topology().map(|node| vec!["node".into(), hardware(node)]));
    let nodes = (diagnosis.nodes() > 1 || diagnosis.topology().is_some())
        .then(|| counted(diagnosis.nodes(), "node"));
    let nccl = diagnosis.nccl().map(|version| format!("NCCL {version}"));
    let variables = diagnosis.variables().map(|(name, value)| plain(&format!("{name}={value}")));
    let job: Vec<String> = nodes.into_iter().chain(nccl).chain(capped(variables)).collect();
    rows.extend((!job.is_empty()).then(|| vec!["job".into(), job.join(", ")]));
    rows
}

fn capped(mut items: impl Iterator<Item = String>) -> Vec<String> {
    let mut listed: Vec<String> = items.by_ref().take(MOST_LISTED).collect();
    listed.extend(
        Some(items.count()).filter(|&more| more > 0).map(|more| format!("and {more} more")),
    );
    listed
}

fn hardware(node: &Topology) -> String {
    let count = |kind| node.parts().iter().filter(|part| part.kind() == kind).count() as u32;
    let cpus = counted(count(PartKind::Cpu), "CPU");
    let Some(first) = node.gpus().first() else {
        let switches = count(PartKind::Switch);
        return format!(
            "{cpus}, {switches} PCI {}, GPUs not described",
            if switches == 1 { "switch" } else { "switches" }
        );
    };
    let nvlink = match node.islands().len() {
        _ if node.gpus().len() == 1 => String::new(),
        1 => " on NVLink".to_owned(),
        islands if islands == node.gpus().len() => " on PCIe".to_owned(),
        islands => format!(" in {islands} NVLink islands"),
    };
    let sm = first.sm().map(|sm| format!(" (sm{sm})")).unwrap_or_default();
    let rate = node.nics().iter().map(Nic::gb_s).sum::<Option<f64>>().filter(|&gb_s| gb_s > 0.0);
    let rate = rate.map(|gb_s| format!(" ({} GB/s in all)", figure(gb_s))).unwrap_or_default();
    format!(
        "{}{sm}{nvlink}, {}{rate}",
        counted(node.devices_per_node(), "GPU"),
        counted(node.nics().len() as u32, "NIC")
    )
}

fn carriers(rings: &Rings) -> String {
    if rings.nics().is_empty() {
        "no NIC".to_owned()
    } else {
        numbered("NIC", rings.nics().iter().copied())
    }
}

fn rings(diagnosis: &Diagnosis) -> String {
    let row = |rings: &Rings| {
        let each = figure(rings.gb_s() / f64::from(rings.channels()));
        let (basis, source) = rings
            .observed()
            .map_or(("predicted", String::new()), |at| ("observed", format!(" [{at}]")));
        let channels = counted(rings.channels(), "channel");
        vec![
            basis.to_owned(),
            format!(
                "{} GB/s: {channels} × {each}, over {}{source}",
                figure(rings.gb_s()),
                carriers(rings)
            ),
        ]
    };
    let limit = diagnosis.predicted().and_then(Rings::limit);
    let limit =
        limit.map(|limit| vec!["limit".to_owned(), format!("{limit} [{}]", limit.source())]);
    table(
        diagnosis
            .observed()
            .into_iter()
            .chain(diagnosis.predicted())
            .map(row)
            .chain(limit)
            .collect(),
    )
}

/// Nothing at all for no rows.
fn table(rows: Vec<Vec<String>>) -> String {
    if rows.is_empty() { String::new() } else { columns(rows) }
}

fn axes(axes: &[AxisRings]) -> String {
    let row = |AxisRings { axis, scope, rings }: &AxisRings| {
        let rings = rings.as_ref()?;
        let limit =
            rings.limit().map(ToString::to_string).or(rings.observed().map(|at| format!("[{at}]")));
        Some(vec![
            meshplan::text::shown(axis.name()),
            axis.size().to_string(),
            scope.to_string(),
            figure(rings.gb_s()),
            if rings.observed().is_some() { "observed" } else { "predicted" }.into(),
            carriers(rings),
            limit.unwrap_or_default(),
        ])
    };
    let mut rows: Vec<_> = axes.iter().filter_map(row).collect();
    // A lone axis is the whole job again.
    if axes.len() < 2 || rows.is_empty() {
        return String::new();
    }
    rows.insert(
        0,
        ["axis", "size", "scope", "GB/s", "basis", "over", "limit"].map(String::from).into(),
    );
    columns(rows)
}

fn measured(report: &DoctorReport) -> String {
    let tables = report.evidence.benchmarks().iter().map(|table| {
        let name = table.collective.as_deref().unwrap_or("unnamed collective");
        format!(
            "{name}: bus bandwidth peaks at {} GB/s, with {} bytes [{}]",
            figure(table.busbw_gb_s),
            table.bytes,
            table.source
        )
    });
    capped(tables).into_iter().map(|line| line + "\n").collect()
}

fn remedies(diagnosis: &Diagnosis) -> String {
    table(
        diagnosis
            .remedies()
            .iter()
            .map(|remedy| vec![format!("{} GB/s", figure(remedy.gb_s)), remedy.change.clone()])
            .collect(),
    )
}

fn tree(node: &Topology) -> String {
    let parts = node.parts();
    let row = |(at, part): (usize, &meshplan::topo::Part)| {
        let depth = std::iter::successors(part.parent(), |&above| parts[above].parent()).count();
        let gpus = node
            .gpus()
            .iter()
            .filter(|gpu| gpu.part() == at)
            .map(Gpu::dev)
            .map(|dev| format!("GPU{dev}"));
        let nics = node
            .nics()
            .iter()
            .filter(|nic| nic.part() == at)
            .map(|nic| format!("NIC{} {}", nic.dev(), nic.name()));
        let kind = match part.kind() {
            PartKind::Cpu => "CPU",
            PartKind::Switch => "switch",
            PartKind::Gpu => "GPU",
            PartKind::Card => "card",
            _ => "device",
        };
        vec![
            format!("{}{kind} {}", "  ".repeat(depth), part.id()),
            part.uplink_gb_s().map(|gb_s| format!("{} GB/s", figure(gb_s))).unwrap_or_default(),
            capped(gpus.chain(nics)).join(", "),
        ]
    };
    // A parent's children need not follow it at once, so sort by the way down to each part.
    let mut rows: Vec<_> = parts.iter().enumerate().collect();
    rows.sort_by_cached_key(|&(at, _)| {
        let mut way: Vec<usize> =
            std::iter::successors(Some(at), |&part| parts[part].parent()).collect();
        way.reverse();
        way
    });
    columns(rows.into_iter().map(row))
}

fn matrix(
    rows: impl Iterator<Item = String>,
    heads: impl Iterator<Item = String>,
    paths: &[Vec<DevicePath>],
) -> String {
    if paths.first().is_none_or(Vec::is_empty) {
        return String::new();
    }
    let cell = |path: &DevicePath| {
        format!("{}{}", path.kind, if path.direct == Some(false) { "*" } else { "" })
    };
    let rows =
        rows.zip(paths).map(|(name, paths)| once(name).chain(paths.iter().map(cell)).collect());
    columns(once(once(String::new()).chain(heads).collect()).chain(rows))
}
