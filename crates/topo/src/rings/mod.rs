//! The ring bandwidth that a node can deliver.

mod axes;
mod channel_speeds;
mod limit;
mod pack;

use channel_speeds::FALLBACK_GB_S;
pub use limit::Limit;
use pack::{HopGraph, MaxPathTypes, Packing};

use crate::{Gpu, PathType, Settings, Source, TopoError, Topology, fabric::Fabric, paths::Routes};

/// On paths through the CPUs, more and slower rings must give this much more bandwidth to win. There
/// NCCL stops searching short of the best packing, and small gains are the ones that it misses.
const MIN_GAIN_THROUGH_CPUS: f64 = 1.1;

/// The rings of a communicator, as they pass through one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Rings {
    pub(crate) channels: u32,
    pub(crate) gb_s: f64,
    pub(crate) nics: Vec<u32>,
    pub(crate) limit: Option<Limit>,
    pub(crate) observed: Option<Source>,
}

impl Rings {
    /// How many channels run side by side.
    pub fn channels(&self) -> u32 {
        self.channels
    }

    /// Their total in GB/s: the bus bandwidth that a large ring collective can reach.
    pub fn gb_s(&self) -> f64 {
        self.gb_s
    }

    /// The `dev` of each NIC that carries them, ascending.
    pub fn nics(&self) -> &[u32] {
        &self.nics
    }

    /// The link that limits their bandwidth. Observed rings name none.
    pub fn limit(&self) -> Option<&Limit> {
        self.limit.as_ref()
    }

    /// Where NCCL recorded these rings, or `None` if they are predicted.
    pub fn observed(&self) -> Option<&Source> {
        self.observed.as_ref()
    }

    /// Whether no ring fits, so that NCCL makes one up.
    pub(crate) fn is_fallback(&self) -> bool {
        (self.gb_s - FALLBACK_GB_S).abs() < 1e-3
    }
}

impl Topology {
    /// The rings of a communicator that has all visible GPUs on each of `nodes` such nodes.
    ///
    /// `None` where they cannot be told: the file gives no link speeds, a lone GPU needs no ring,
    /// or several nodes have no NIC.
    ///
    /// # Errors
    /// [`TopoError::BadSetting`] for no nodes at all, or as [`under`](Self::under).
    pub fn rings(&self, settings: &Settings, nodes: u32) -> Result<Option<Rings>, TopoError> {
        check_nodes(nodes)?;
        Ok(self.under(settings)?.predict(settings, nodes, |model, gpus| model.rings(gpus)))
    }

    /// Only the total of [`rings`](Self::rings), which takes less time.
    pub(crate) fn ring_gb_s(&self, settings: &Settings, nodes: u32) -> Option<f64> {
        self.under(settings)
            .ok()?
            .predict(settings, nodes, |model, gpus| model.pack(gpus).map(|packed| packed.gb_s()))
    }

    /// Calls `ask` with the model of this node, which is already [`under`](Self::under) the settings.
    fn predict<T>(
        &self,
        settings: &Settings,
        nodes: u32,
        ask: impl FnOnce(&RingModel, &[&Gpu]) -> Option<T>,
    ) -> Option<T> {
        let model = self.has_speeds().then(|| RingModel::new(self, settings, nodes > 1))?;
        ask(&model, &self.gpus.iter().collect::<Vec<_>>())
    }
}

pub(crate) fn check_nodes(nodes: u32) -> Result<(), TopoError> {
    if nodes == 0 {
        Err(TopoError::setting("the number of nodes", "0", "1 or more"))
    } else {
        Ok(())
    }
}

/// A node's links, on which communicators can be tried.
struct RingModel<'a> {
    fabric: Fabric<'a>,
    settings: &'a Settings,
    spans_nodes: bool,
    /// The GB/s of each edge.
    capacity: Vec<f64>,
}

/// The rings of one communicator. Where its GPUs fall into groups that only the network joins, a
/// ring passes through each in turn, so the slowest decides.
struct PackedRings {
    slowest: Packing,
    sm: u32,
    /// The NICs and the load of all groups.
    nics: Vec<usize>,
    load: Vec<f64>,
}

impl PackedRings {
    fn gb_s(&self) -> f64 {
        if self.slowest.rings == 0 { FALLBACK_GB_S } else { self.slowest.gb_s() }
    }
}

impl<'a> RingModel<'a> {
    fn new(node: &'a Topology, settings: &'a Settings, spans_nodes: bool) -> Self {
        let fabric = Fabric::new(node, settings.version());
        let capacity = fabric.links.iter().flat_map(|link| [link.gb_s; 2]).collect();
        Self { fabric, settings, spans_nodes, capacity }
    }

    fn rings(&self, gpus: &[&Gpu]) -> Option<Rings> {
        let packed = self.pack(gpus)?;
        Some(self.report(&packed, packed.gb_s(), self.limit(gpus, &packed)))
    }

    fn report(&self, packed: &PackedRings, gb_s: f64, limit: Option<Limit>) -> Rings {
        let mut nics: Vec<u32> =
            packed.nics.iter().map(|&nic| self.fabric.node.nics[nic].dev).collect();
        nics.sort_unstable();
        nics.dedup();
        let Packing { rings, speed, .. } = packed.slowest;
        let channels = channel_speeds::channels(rings, speed, packed.sm, self.fabric.nccl).max(1);
        Rings { channels, gb_s: (gb_s * 1000.0).round() / 1000.0, nics, limit, observed: None }
    }

    fn pack(&self, gpus: &[&Gpu]) -> Option<PackedRings> {
        self.pack_within(gpus, &self.capacity, &vec![0.0; self.capacity.len()])
    }

    /// `busy` is what other communicators put on each edge.
    fn pack_within(&self, gpus: &[&Gpu], capacity: &[f64], busy: &[f64]) -> Option<PackedRings> {
        let sm = gpus.iter().map(|gpu| gpu.sm_or_usual()).min()?;
        let lacks_nics = self.spans_nodes && self.fabric.node.nics.is_empty();
        let is_alone = !self.spans_nodes && gpus.len() == 1;
        if lacks_nics || is_alone {
            return None;
        }
        let whole = Routes::new(&self.fabric, gpus.to_vec(), self.settings);
        let groups = whole.groups();
        let network = self.spans_nodes || groups.len() > 1;
        let routes_of = |group: &Vec<usize>| {
            Routes::new(&self.fabric, group.iter().map(|&gpu| gpus[gpu]).collect(), self.settings)
        };
        let groups =
            if groups.len() == 1 { vec![whole] } else { groups.iter().map(routes_of).collect() };

        let mut busy = busy.to_vec();
        let mut nics = Vec::new();
        let mut packings = Vec::new();
        let mut load = vec![0.0; capacity.len()];
        for routes in &groups {
            let graph = HopGraph::new(routes, network, capacity, &busy);
            let most = channel_speeds::max_channels(self.fabric.nccl);
            let packing = best_packing(&graph, &channel_speeds::speeds(sm, network), most);
            add_load(&mut busy, &packing.load);
            add_load(&mut load, &packing.load);
            nics.extend(&packing.nics);
            packings.push(packing);
        }
        let slowest = packings.into_iter().min_by(|a, b| a.gb_s().total_cmp(&b.gb_s()))?;
        Some(PackedRings { slowest, sm, nics, load })
    }
}

fn add_load(total: &mut [f64], more: &[f64]) {
    total.iter_mut().zip(more).for_each(|(total, more)| *total += more);
}

/// The packing that NCCL's search would choose, of up to `most` rings. The fastest single ring sets the
/// path types that rings may use. Slower speeds, down to about half the best so far, are then tried for
/// a larger total.
fn best_packing(graph: &HopGraph, speeds: &[f64], most: usize) -> Packing {
    let one_fits = |speed, max_types| graph.pack(speed, max_types, 1).rings == 1;
    let speeds = &speeds[speeds.partition_point(|&speed| !one_fits(speed, MaxPathTypes::ANY))..];
    let Some(&fastest) = speeds.first() else { return Packing::default() };
    let max_types =
        graph.max_type_choices().into_iter().find(|&max_types| one_fits(fastest, max_types));
    let max_types = max_types.unwrap_or(MaxPathTypes::ANY);
    let mut best = graph.pack(fastest, max_types, most);
    for &speed in &speeds[1..] {
        if speed <= 0.49 * best.speed {
            break;
        }
        let needed = best.gb_s()
            * if max_types.to_nics >= PathType::Phb { MIN_GAIN_THROUGH_CPUS } else { 1.01 };
        if speed * most.min(graph.max_rings(speed, max_types)) as f64 >= needed {
            let packing = graph.pack(speed, max_types, most);
            if packing.gb_s() >= needed {
                best = packing;
            }
        }
    }
    best
}
