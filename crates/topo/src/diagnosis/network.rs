//! Faults between a node and the network.

use std::collections::{BTreeMap, BTreeSet};

use mesh::{
    Finding,
    Severity::{Note, Warning},
};
use util::text::{counted, figure, numbered, some_of};

use super::{Case, Findings, finding, remedies::Change, warning_if};
use crate::{
    Gpu, Nic, PathType, Rings, Source, Topology,
    fabric::Fabric,
    run::Sign,
    source::excerpt,
    topology::{Basis, Peer, is_virtual_name},
};

/// Rings under this share of what the NICs and GPUs could carry leave the NICs idle.
const BUSY: f64 = 0.6;

pub(super) fn findings(case: &Case) -> Findings {
    let mut findings = vec![virtual_nics(case), far_nics(case)];
    if case.uses_network() {
        findings.splice(..0, [idle_nics(case), no_gpudirect(case), sockets(case), no_nics(case)]);
    }
    findings
}

/// The best remedy as a fix.
fn best_remedy(case: &Case) -> Option<String> {
    let best = case.diagnosis.remedies.first()?;
    Some(format!("{}, for about {} GB/s", best.change, figure(best.gb_s)))
}

fn idle_nics(case: &Case) -> Option<Finding> {
    let rings = case.diagnosis.rings();
    let Some((node, rings)) = case.rated_node().zip(rings) else {
        return idle_by_count(case, rings);
    };
    // A job on part of a node is not faulted for the NICs at the other end of it.
    let cpus: BTreeSet<usize> = node.gpus.iter().map(|gpu| node.cpu_of(gpu.part)).collect();
    let near = |nic: &&Nic| cpus.contains(&node.cpu_of(nic.part)) || rings.nics.contains(&nic.dev);
    let nics: Vec<&Nic> = node.real_nics().filter(near).collect();
    let fabric = Fabric::new(node, case.settings().version());
    let own: Vec<&Nic> = node.gpus.iter().flat_map(|gpu| nearest(&fabric, gpu).1).collect();
    let within_reach = line_rate(&own).min(appetite(case, node));
    if nics.len() < 2 || rings.is_fallback() || rings.gb_s >= BUSY * within_reach {
        return None;
    }
    let idle: Vec<u32> =
        nics.iter().map(|nic| nic.dev).filter(|dev| !rings.nics.contains(dev)).collect();
    let idle = if idle.is_empty() {
        String::new()
    } else {
        format!(", and nothing on {}", numbered("NIC", idle))
    };
    let predicted = case.diagnosis.predicted();
    let limit = predicted.and_then(Rings::limit);
    let mut message = format!(
        "{} could carry {} GB/s, but the rings {} {} GB/s on {}{idle}",
        counted(nics.len() as u32, "NIC"),
        figure(line_rate(&nics)),
        if rings.observed.is_some() { "that NCCL built put" } else { "are predicted to put" },
        figure(rings.gb_s),
        numbered("NIC", rings.nics.iter().copied()),
    );
    if let Some(limit) = limit {
        message += &format!(". The limit is {limit}");
        if limit.kind() == crate::LinkKind::SwitchUplink && !has_gpudirect(case) {
            message += ": without GPUDirect RDMA, traffic climbs to the CPU and comes down again";
        }
    }
    if let Some(predicted) = predicted.filter(|predicted| rings.gb_s < 0.8 * predicted.gb_s) {
        message += &format!(
            ". Even so the links allow {} GB/s, which NCCL's search did not find",
            figure(predicted.gb_s)
        );
    }
    let fix = best_remedy(case)
        .unwrap_or_else(|| "put a NIC on the PCI switch of each GPU; no setting would help".into());
    let evidence =
        rings.observed.iter().chain(limit.map(|limit| limit.source())).chain([&nics[0].at]);
    Some(finding(Warning, "idle-nics", message, evidence, fix))
}

fn line_rate(nics: &[&Nic]) -> f64 {
    let wires: BTreeMap<_, _> = nics.iter().map(|nic| (nic.wire(), nic.gb_s_or_usual())).collect();
    wires.values().sum()
}

/// The distance from a GPU to its nearest real NICs, and those NICs.
fn nearest<'a>(fabric: &Fabric<'a>, gpu: &Gpu) -> (Option<PathType>, Vec<&'a Nic>) {
    let node = fabric.node;
    let distance = |nic: &Nic| match node.basis {
        Basis::Matrix => node.stated[gpu.part][nic.part],
        _ => fabric.tree(gpu.part, nic.part).kind,
    };
    let least = node.real_nics().map(distance).min();
    (least, node.real_nics().filter(|nic| Some(distance(nic)) == least).collect())
}

/// The most that the GPUs could send, whatever the network.
fn appetite(case: &Case, node: &Topology) -> f64 {
    let nccl = case.settings().version();
    let to_host = |gpu: &Gpu| gpu.c2c_gb_s.unwrap_or(node.parts[gpu.part].uplink.gb_s());
    let to_peers = |gpu: &Gpu| match gpu.nvlinks() - gpu.nvlinks_to(Peer::Absent) {
        count if count == 0 || node.gpus.len() == 1 || node.nvlinks_loop_back() => to_host(gpu),
        count => f64::from(count) * crate::topology::nvlink_gb_s(gpu.sm_or_usual(), nccl),
    };
    node.gpus.iter().map(to_peers).fold(node.gpus.iter().map(to_host).sum(), f64::min)
}

/// With no link speeds, only the count of NICs in use can be judged.
fn idle_by_count(case: &Case, rings: Option<&Rings>) -> Option<Finding> {
    let run = case.run();
    let names = run.nic_names.iter().flat_map(|names| &names.value);
    let mut known: BTreeSet<u32> =
        names.filter(|(_, name)| !is_virtual_name(name)).map(|(&dev, _)| dev).collect();
    let (used, gpus, at) = match &case.diagnosis.observed {
        Some(recorded) => {
            known.extend(&recorded.nics_named);
            known.extend(case.node().iter().flat_map(|node| &node.nics).map(Nic::dev));
            (&recorded.nics, recorded.gpus, &recorded.at)
        }
        None => {
            let (host, devices) =
                run.device_orders().find(|(host, _)| host.local_ranks.is_some())?;
            (&run.nics_connected, devices.len(), host.direct.as_ref().or(host.staged.as_ref())?)
        }
    };
    let total =
        rings.map(|rings| format!(", at {} GB/s in all", figure(rings.gb_s))).unwrap_or_default();
    (!used.is_empty() && 2 * used.len() < known.len().min(gpus)).then(|| {
        let message = format!("NCCL knows of {} NICs or more, but uses only {}{total}", known.len(), numbered("NIC", used.iter().copied()));
        let fix = "the usual cause is missing GPUDirect RDMA; add the file that NCCL_TOPO_DUMP_FILE=topo.xml writes to see the limit";
        finding(Warning, "idle-nics", message, [at].into_iter().chain(run.nic_names.iter().map(|names| &names.at)), fix)
    })
}

/// Whether the model lets any GPU reach any NIC directly.
fn has_gpudirect(case: &Case) -> bool {
    let paths = case.diagnosis.paths().into_iter().flat_map(|paths| paths.nic_gpu.iter().flatten());
    paths.into_iter().any(|path| path.direct == Some(true))
}

fn no_gpudirect(case: &Case) -> Option<Finding> {
    let run = case.run();
    let staged: Vec<_> =
        run.hosts.iter().filter(|host| host.staged.is_some() && host.direct.is_none()).collect();
    let direct = run.hosts.iter().filter(|host| host.direct.is_some()).count();
    let refused = run
        .nic_gpudirect
        .values()
        .next()
        .filter(|_| run.nic_gpudirect.values().all(|seen| !seen.value));
    let node = case.rated_node().filter(|node| !node.nics.is_empty());
    let modelled = node.is_some() && !has_gpudirect(case);
    if staged.is_empty() && (direct > 0 || refused.is_none() && !modelled) {
        return None;
    }
    let logged = staged
        .iter()
        .filter_map(|host| host.staged.as_ref())
        .take(1)
        .chain(refused.map(|seen| &seen.at));
    let Cause { severity, reason, at, fix } =
        cause(case, node, refused.is_some(), !staged.is_empty())?;
    let place = match direct {
        0 => String::new(),
        _ => format!(
            " on {} (unlike {})",
            some_of(staged.iter().map(|host| excerpt(&host.name)), 4),
            counted(direct as u32, "other host")
        ),
    };
    let gain = case
        .diagnosis
        .with(Change::Gpudirect)
        .map(|gb_s| format!(". With it the rings would reach {} GB/s", figure(gb_s)));
    let message = format!(
        "GPUDirect RDMA is off{place}, so network traffic is copied through host memory{reason}{}",
        gain.unwrap_or_default()
    );
    Some(finding(severity, "no-gpudirect", message, at.into_iter().chain(logged), fix))
}

struct Cause<'a> {
    severity: mesh::Severity,
    reason: String,
    at: Vec<&'a Source>,
    fix: String,
}

/// `None` where distance alone is the cause and no log shows it, which `far-nics` covers.
fn cause<'a>(
    case: &'a Case,
    node: Option<&'a Topology>,
    refused: bool,
    logged: bool,
) -> Option<Cause<'a>> {
    const ENABLE: &str = "load nvidia-peermem or use a driver with DMA-BUF, and use an RDMA transport or \
                          a network plugin that supports it (GPUDirect-TCPX or TCPXO on Google's A3); \
                          neither NCCL_NET_GDR_LEVEL nor an edited XML turns it on";
    let warn = |reason: &str, at, fix: &str| Cause {
        severity: Warning,
        reason: reason.into(),
        at,
        fix: fix.into(),
    };
    let blame = |name| {
        let (setting, at) = case.setting(name)?;
        Some(warn(&format!(": {setting} rules it out"), vec![at], &format!("unset {name}")))
    };
    if let Some(cause) = case.settings().forces_sockets().and_then(blame) {
        return Some(cause);
    }
    if let Some(gpu) = node
        .and_then(|node| node.gpus.first().filter(|_| node.gpus.iter().all(|gpu| !gpu.gpudirect)))
    {
        let fix = "none on GeForce cards; on others, check the driver";
        return Some(Cause {
            severity: Note,
            ..warn(": the GPUs do not support it", vec![&gpu.at], fix)
        });
    }
    if refused || node.is_some_and(|node| node.nics.iter().all(|nic| !nic.gpudirect)) {
        let nics = node.into_iter().flat_map(Topology::real_nics).map(|nic| &nic.at);
        return Some(warn(": no NIC offers it to NCCL", nics.collect(), ENABLE));
    }
    if case.run().sign(Sign::ViaSockets).is_some() {
        return Some(warn(": sockets cannot do it", Vec::new(), ENABLE));
    }
    let level = case.settings().level("NCCL_NET_GDR_LEVEL").filter(|&level| level < PathType::P2c);
    if let Some(cause) = level.and_then(|_| blame("NCCL_NET_GDR_LEVEL")) {
        return Some(cause);
    }
    match case.run().sign(Sign::TooFarForGpudirect) {
        Some(at) => Some(warn(": the NICs are too far from the GPUs", vec![at], FAR_FIX)),
        None => logged.then(|| warn("", Vec::new(), ENABLE)),
    }
}

fn sockets(case: &Case) -> Option<Finding> {
    let run = case.run();
    let forced = case.settings().forces_sockets().and_then(|name| case.setting(name));
    let named = run
        .variants
        .get(crate::run::NETWORK)
        .into_iter()
        .flatten()
        .find(|network| network.value.ends_with("Socket"));
    let logged = named.map(|network| &network.at).or(run.sign(Sign::ViaSockets));
    let in_file = case
        .rated_node()
        .filter(|node| node.nics.iter().all(Nic::is_socket))
        .and_then(|node| node.nics.first());
    // A log that names another network knows better than the form of a file.
    let guessed = in_file.map(|nic| &nic.at).or(forced.as_ref().map(|(_, at)| *at));
    let at = logged.or(guessed.filter(|_| !run.variants.contains_key(crate::run::NETWORK)))?;
    let no_device = run.sign(Sign::NoIbDevice);
    let (reason, fix) = match (&forced, no_device) {
        (Some((setting, _)), _) => (format!(", because of {setting}"), "unset that variable"),
        (None, reason) => (
            reason.map(|_| ", because NCCL found no RDMA device".to_owned()).unwrap_or_default(),
            "if the hosts have InfiniBand, RoCE or EFA, expose /dev/infiniband to the container and install \
             rdma-core or the vendor's NCCL plugin; `ibv_devinfo` must list an active port",
        ),
    };
    let message = format!(
        "traffic between nodes goes over TCP sockets{reason}; the CPUs copy it, usually far more slowly than the rings that NCCL plans"
    );
    Some(finding(Warning, "socket-transport", message, [at].into_iter().chain(no_device), fix))
}

fn no_nics(case: &Case) -> Option<Finding> {
    let node = case.node().filter(|node| node.nics.is_empty() && node.basis > Basis::Template)?;
    if case.diagnosis.hardware.as_ref()?.nics.is_empty() {
        let message = "the topology lists no NIC, so nothing can be said about the network";
        return Some(finding(
            Note,
            "no-nics",
            message,
            [&node.at],
            "use a dump from a job on several nodes",
        ));
    }
    let filters: Vec<_> = ["NCCL_IB_HCA", "NCCL_SOCKET_IFNAME"]
        .iter()
        .filter_map(|name| case.setting(name))
        .collect();
    let named = filters.iter().map(|(setting, _)| setting.clone());
    let message = format!("{} leaves none of the NICs in the topology", some_of(named, 2));
    let known =
        some_of(case.diagnosis.hardware.as_ref()?.real_nics().map(|nic| nic.name.clone()), 8);
    Some(finding(
        Warning,
        "no-nics",
        message,
        filters.iter().map(|(_, at)| *at),
        format!(
            "unset it, or name some of {known}; if the job did run, the files are of different machines"
        ),
    ))
}

fn virtual_nics(case: &Case) -> Option<Finding> {
    let logged = case.run().nic_names.as_ref();
    let all: Vec<(u32, &str, bool, &Source)> =
        match case.node().filter(|node| !node.nics.is_empty()) {
            Some(node) => node
                .nics
                .iter()
                .map(|nic| (nic.dev, nic.name.as_str(), node.is_virtual(nic), &nic.at))
                .collect(),
            None => logged?
                .value
                .iter()
                .map(|(&dev, name)| Some((dev, name.as_str(), is_virtual_name(name), &logged?.at)))
                .collect::<Option<_>>()?,
        };
    let (fake, real): (Vec<_>, Vec<_>) = all.into_iter().partition(|nic| nic.2);
    let repeated = case.node().and_then(|node| node.repeated_nics.first());
    if fake.is_empty() && repeated.is_none() {
        return None;
    }
    let rings = case.diagnosis.rings();
    let carries = |dev| match &rings {
        Some(rings) => rings.nics.contains(dev),
        None => case.run().nics_connected.is_empty() || case.run().nics_connected.contains(dev),
    };
    let used = case.uses_network() && fake.iter().any(|(dev, ..)| carries(dev));
    let name = |&(dev, name, ..): &(u32, &str, bool, &Source)| {
        if name.is_empty() { format!("NIC {dev}") } else { name.to_owned() }
    };
    let mut signs = Vec::new();
    if !fake.is_empty() {
        signs.push(format!(
            "NCCL takes {} for NICs ({})",
            counted(fake.len() as u32, "virtual interface"),
            some_of(fake.iter().map(name), 3)
        ));
    }
    signs.extend(repeated.map(|seen| {
        format!("NIC {} is listed more than once, and NCCL has no path to the copies", seen.value)
    }));
    signs.push(if used {
        "rings that use them may hang or crawl, whatever bandwidth NCCL plans".into()
    } else {
        "this job's rings do not use them".into()
    });
    let names: Vec<&str> = real.iter().map(|nic| nic.1).filter(|name| !name.is_empty()).collect();
    let fix = match names[..] {
        [] => "name the real interfaces in NCCL_SOCKET_IFNAME".to_owned(),
        _ => format!(
            "set NCCL_SOCKET_IFNAME to the real interfaces that join the nodes, among {}",
            some_of(names.iter().map(|&name| name.to_owned()), 8)
        ),
    };
    let evidence = fake.iter().map(|nic| nic.3).take(3).chain(repeated.map(|seen| &seen.at));
    Some(finding(warning_if(used), "virtual-nics", signs.join("; "), evidence, fix))
}

const FAR_FIX: &str = "put a NIC on the PCI switch of each GPU; failing that, measure with \
                       NCCL_NET_GDR_LEVEL=PHB, which helps on some CPUs";

fn far_nics(case: &Case) -> Option<Finding> {
    // A matrix shows little else about the network, so it is judged for any number of nodes.
    let node = case.node().filter(|node| case.uses_network() || node.basis == Basis::Matrix)?;
    let fabric = Fabric::new(node, case.settings().version());
    let nearest = |gpu: &Gpu| nearest(&fabric, gpu).0.filter(|_| gpu.gpudirect);
    // Grace has no PCI switches, and its NICs belong on the CPU.
    let is_far = |gpu: &&Gpu| {
        nearest(gpu) >= Some(if gpu.c2c_gb_s.is_some() { PathType::Sys } else { PathType::Phb })
    };
    let far: Vec<&Gpu> = node.gpus.iter().filter(is_far).collect();
    let worst = far.iter().filter_map(|gpu| nearest(gpu)).max()?;
    let message = format!(
        "no NIC shares a PCI switch with {}; the nearest is {}, too far for GPUDirect RDMA by default",
        numbered("GPU", far.iter().map(|gpu| gpu.dev)),
        if worst == PathType::Sys {
            "on another CPU (SYS) for some"
        } else {
            "across the CPU (PHB)"
        },
    );
    Some(finding(Note, "far-nics", message, far.iter().map(|gpu| &gpu.at), FAR_FIX))
}
