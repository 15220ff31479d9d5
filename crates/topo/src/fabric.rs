//! A node's links and their capacities, and the physical routes over them.

use std::collections::BTreeMap;

use crate::{
    Gpu, NcclVersion, Part, PartKind, PathType, Topology,
    topology::{CpuVendor, Peer, UNLIMITED, nvlink_gb_s},
};

/// The kinds of link in a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum LinkKind {
    /// A NIC's wire.
    Wire,
    /// The PCI link of a network card.
    CardPci,
    /// The PCI link of a GPU.
    GpuPci,
    /// From a PCI switch towards its CPU.
    SwitchUplink,
    /// Between two CPUs.
    Socket,
    /// A GPU's NVLinks to one peer, or to the NVSwitches.
    Nvlink,
    /// C2C or NVLink between a GPU and its CPU.
    GpuToCpu,
}

/// A link. Each of its two directions is an [`Edge`] with the whole capacity.
#[derive(Clone, Debug)]
pub(crate) struct Link {
    pub kind: LinkKind,
    pub gb_s: f64,
    /// The part at its lower end.
    pub part: usize,
    /// The part at its other end, or for a wire the position of its NIC.
    pub other: Option<usize>,
}

/// One direction of a link, as an index into tables of loads and capacities.
pub(crate) type Edge = usize;

/// The direction of the link at this position that leads away from its lower end.
pub(crate) fn upward(link: usize) -> Edge {
    2 * link
}

/// The other direction of the same link.
pub(crate) fn reverse(edge: Edge) -> Edge {
    edge ^ 1
}

fn link_of(edge: Edge) -> usize {
    edge / 2
}

/// The way from one part to another.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub kind: PathType,
    pub gb_s: f64,
    pub edges: Vec<Edge>,
}

impl Route {
    pub fn local() -> Self {
        Self { kind: PathType::Loc, gb_s: UNLIMITED, edges: Vec::new() }
    }

    pub fn then(mut self, next: &Self) -> Self {
        self.edges.extend(&next.edges);
        Self { kind: self.kind.max(next.kind), gb_s: self.gb_s.min(next.gb_s), edges: self.edges }
    }

    pub fn reversed(&self) -> Self {
        Self { edges: self.edges.iter().rev().map(|&edge| reverse(edge)).collect(), ..*self }
    }

    pub fn of_kind(self, kind: PathType) -> Self {
        Self { kind, ..self }
    }
}

/// A topology's links, as a version of NCCL rates them.
pub(crate) struct Fabric<'a> {
    pub node: &'a Topology,
    pub nccl: NcclVersion,
    pub links: Vec<Link>,
    /// Each part, or the one that it is merged into.
    merged: Vec<usize>,
    /// The link of each part to its parent.
    uplinks: Vec<Option<usize>>,
    /// The link of each NIC to the network.
    wires: Vec<usize>,
    /// The links that are not the tree's, by their kind and two ends.
    by_ends: BTreeMap<(LinkKind, usize, Option<usize>), Edge>,
}

impl<'a> Fabric<'a> {
    pub fn new(node: &'a Topology, nccl: NcclVersion) -> Self {
        let merged = merged_parts(node, nccl);
        let uplinks = vec![None; node.parts.len()];
        let mut fabric = Self {
            node,
            nccl,
            links: Vec::new(),
            merged,
            uplinks,
            wires: Vec::new(),
            by_ends: BTreeMap::new(),
        };
        fabric.add_pci();
        fabric.add_wires();
        for gpu in &node.gpus {
            fabric.add_nvlinks(gpu);
        }
        fabric
    }

    fn add(&mut self, kind: LinkKind, gb_s: f64, part: usize, other: Option<usize>) -> usize {
        if matches!(kind, LinkKind::Socket | LinkKind::Nvlink | LinkKind::GpuToCpu) {
            let edge = upward(self.links.len());
            self.by_ends.insert((kind, part, other), edge);
            if let Some(other) = other {
                self.by_ends.insert((kind, other, Some(part)), reverse(edge));
            }
        }
        self.links.push(Link { kind, gb_s, part, other });
        self.links.len() - 1
    }

    /// Adds the links that lead to a GPU or NIC, and those between their CPUs.
    fn add_pci(&mut self) {
        let node = self.node;
        let ends = node.gpus.iter().map(Gpu::part).chain(node.nics.iter().map(|nic| nic.part));
        let mut cpus = Vec::new();
        for at in ends.flat_map(|end| node.ancestry(end)) {
            let at = self.merged[at];
            let part = &node.parts[at];
            let kind = match part.kind {
                PartKind::Gpu => LinkKind::GpuPci,
                PartKind::Card => LinkKind::CardPci,
                _ => LinkKind::SwitchUplink,
            };
            match part.parent {
                Some(parent) if self.uplinks[at].is_none() => {
                    let parent = Some(self.merged[parent]);
                    self.uplinks[at] = Some(self.add(kind, part.uplink.gb_s(), at, parent));
                }
                None if !cpus.contains(&at) => {
                    for &other in &cpus {
                        self.add(
                            LinkKind::Socket,
                            part.cpu.socket_gb_s(self.nccl),
                            other,
                            Some(at),
                        );
                    }
                    cpus.push(at);
                }
                _ => {}
            }
        }
    }

    fn add_wires(&mut self) {
        for (at, nic) in self.node.nics.iter().enumerate() {
            let wire = match self.node.nics[..at].iter().position(|twin| twin.wire() == nic.wire())
            {
                Some(twin) => self.wires[twin],
                None => self.add(LinkKind::Wire, nic.gb_s_or_usual(), nic.part, Some(at)),
            };
            self.wires.push(wire);
        }
    }

    fn add_nvlinks(&mut self, gpu: &Gpu) {
        let each = nvlink_gb_s(gpu.sm_or_usual(), self.nccl);
        let rate = |count: u32| (count > 0).then(|| each * f64::from(count));
        if let Some(gb_s) = rate(gpu.nvlinks_to(Peer::Switch)) {
            self.add(LinkKind::Nvlink, gb_s, gpu.part, None);
        }
        if let Some(gb_s) = gpu.c2c_gb_s.or(rate(gpu.nvlinks_to(Peer::Cpu))) {
            self.add(LinkKind::GpuToCpu, gb_s, gpu.part, Some(self.node.cpu_of(gpu.part)));
        }
        for peer in self.node.gpus.iter().filter(|peer| peer.part > gpu.part) {
            let counts =
                [gpu.nvlinks_to(Peer::Gpu(peer.part)), peer.nvlinks_to(Peer::Gpu(gpu.part))];
            if let Some(gb_s) = rate(counts[0].max(counts[1])) {
                self.add(LinkKind::Nvlink, gb_s, gpu.part, Some(peer.part));
            }
        }
    }

    /// The edge of a link of this kind from one end to the other.
    fn edge(&self, kind: LinkKind, from: usize, to: Option<usize>) -> Option<Edge> {
        self.by_ends.get(&(kind, from, to)).copied()
    }

    fn route(&self, kind: PathType, edges: Vec<Edge>) -> Route {
        let gb_s =
            edges.iter().map(|&edge| self.links[link_of(edge)].gb_s).fold(UNLIMITED, f64::min);
        Route { kind, gb_s, edges }
    }

    /// The route over the NVLinks that join two GPUs with no switch between.
    pub fn direct(&self, from: usize, to: usize) -> Option<Route> {
        Some(self.route(PathType::Nvl, vec![self.edge(LinkKind::Nvlink, from, Some(to))?]))
    }

    /// The route over NVLink, direct or switched.
    pub fn nvlink(&self, from: usize, to: usize) -> Option<Route> {
        let switched = || {
            let [up, down] = [from, to].map(|gpu| self.edge(LinkKind::Nvlink, gpu, None));
            Some(self.route(PathType::Nvl, vec![up?, reverse(down?)]))
        };
        self.direct(from, to).or_else(switched)
    }

    /// The route from a part out of the node by a NIC.
    pub fn exit(&self, from: usize, nic: usize) -> Route {
        let wire = self.route(PathType::Loc, vec![upward(self.wires[nic])]);
        self.tree(from, self.node.nics[nic].part).then(&wire)
    }

    /// The route through the PCI tree and the CPUs.
    pub fn tree(&self, from: usize, to: usize) -> Route {
        let [mut up, mut down] = [from, to].map(|end| self.path_to_cpu(end));
        let shared = up.iter().rev().zip(down.iter().rev()).take_while(|(a, b)| a == b).count();
        // With more in common than the CPU, the two meet at a PCI switch.
        if shared > 1 {
            up.truncate(up.len() - shared);
            down.truncate(down.len() - shared);
            let kind = if up.len() + down.len() > 2 { PathType::Pxb } else { PathType::Pix };
            return self.uplink_route(&up, kind).then(&self.uplink_route(&down, kind).reversed());
        }
        let cpus = [&up, &down].map(|chain| chain[chain.len() - 1]);
        let across = match self.edge(LinkKind::Socket, cpus[0], Some(cpus[1])) {
            Some(edge) => self.route(PathType::Sys, vec![edge]),
            None => Route::local(),
        };
        self.up_to_cpu(&up).then(&across).then(&self.up_to_cpu(&down).reversed())
    }

    fn path_to_cpu(&self, part: usize) -> Vec<usize> {
        let parent = |&part: &usize| self.node.parts[part].parent.map(|up| self.merged[up]);
        std::iter::successors(Some(self.merged[part]), parent).collect()
    }

    fn uplink_route(&self, parts: &[usize], kind: PathType) -> Route {
        self.route(kind, parts.iter().filter_map(|&part| self.uplinks[part].map(upward)).collect())
    }

    fn up_to_cpu(&self, chain: &[usize]) -> Route {
        let &[first, .., cpu] = chain else { return Route::local() };
        match self.edge(LinkKind::GpuToCpu, first, Some(cpu)) {
            Some(edge) if self.nccl.since(26) && self.cpu_vendor(cpu) != CpuVendor::Power => {
                self.route(PathType::C2c, vec![edge])
            }
            Some(edge) => self.route(PathType::Nvl, vec![edge]),
            None => self.uplink_route(chain, PathType::Phb),
        }
    }

    pub fn cpu_vendor(&self, part: usize) -> CpuVendor {
        self.node.parts[self.node.cpu_of(part)].cpu.vendor
    }

    pub fn is_pci(&self, edge: Edge) -> bool {
        use LinkKind::{CardPci, GpuPci, SwitchUplink};
        matches!(self.links[link_of(edge)].kind, SwitchUplink | CardPci | GpuPci)
    }
}

/// For each part, the one that NCCL merges it into, which is usually itself.
fn merged_parts(node: &Topology, nccl: NcclVersion) -> Vec<usize> {
    let mut merged: Vec<usize> = (0..node.parts.len()).collect();
    let mut cards = std::collections::HashMap::new();
    for (at, part) in node.parts.iter().enumerate() {
        let Some(parent) = part.parent else { continue };
        if part.kind == PartKind::Switch && merged[parent] == parent {
            if is_one_chip(&node.parts[parent], part) {
                merged[at] = parent;
            }
        } else if part.kind == PartKind::Card
            && !nccl.since(24)
            && let Some((device, _function)) = part.id.rsplit_once('.')
        {
            merged[at] = *cards.entry((parent, device)).or_insert(at);
        }
    }
    merged
}

/// Broadcom's switches show one chip as two levels.
fn is_one_chip(parent: &Part, child: &Part) -> bool {
    let class = |part: &Part| match part.ids {
        [0x1000, device, 0x1000, subsystem] => (device, subsystem >> 12),
        _ => (0, 0),
    };
    matches!(
        (class(parent), class(child)),
        ((0xc010, 0xa), (0xc010, 0xa)) | ((0xc030, 0), (0xc030, 1))
    )
}
