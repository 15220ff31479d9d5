//! What a plan means for cost: its degrees, and how far each kind of group reaches.

use std::collections::BTreeMap;

use mesh::{Cluster, Plan, Strategy};
use num_integer::gcd;

use crate::CostError;

/// The blocks of neighbouring ranks that the links of a cluster join.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Site {
    pub world: u32,
    /// The most ranks on any node.
    pub node: u32,
    /// The most ranks in any NVLink domain.
    pub domain: u32,
    /// The most ranks that a group can have and still tile every domain.
    tile: u32,
    /// The same for NVLink islands, where they split a node.
    pub island: Option<u32>,
}

impl Site {
    pub fn new(cluster: &Cluster) -> Self {
        let ranks = |node| cluster.ranks_on(node).len() as u32;
        let node = cluster.ranks_per_node().or_else(|| (0..cluster.nodes()).map(ranks).max());
        let node = node.unwrap_or(1);
        let domains: Vec<u32> = cluster.domain_sizes().map(|(ranks, _)| ranks).collect();
        let island = cluster.island_of_device().map(|islands| {
            totals(islands.iter().take(node as usize).map(|&id| (id, 1))).into_iter().fold(0, gcd)
        });
        Self {
            world: cluster.world(),
            node,
            domain: domains.iter().copied().max().unwrap_or(1),
            tile: domains.into_iter().fold(0, gcd),
            island: island.filter(|&tile| tile < node),
        }
    }

    /// `runs` are the size and stride of each part of a group, innermost first.
    pub fn reach(&self, runs: &[(u32, u32)]) -> Reach {
        let runs = || runs.iter().copied().filter(|&(size, _)| size > 1);
        let size: u32 = runs().map(|(size, _)| size).product();
        let span = runs().map(|(size, stride)| size * stride).max().unwrap_or(1);
        let local = if self.tile.is_multiple_of(span) {
            size
        } else {
            let inside = |(size, stride): (u32, u32)| size.min(self.domain.div_ceil(stride));
            // Groups that would fit but do not tile the domains are cut somewhere, and all wait.
            runs().map(inside).product::<u32>().min(size.div_ceil(2))
        };
        // Islands are crossed inside a node, by the part of a group that is there.
        let here = runs().filter(|&(_, stride)| stride < self.node);
        let span = here.map(|(size, stride)| (size * stride).min(self.node)).max().unwrap_or(1);
        let crosses_islands = self.island.is_some_and(|island| !island.is_multiple_of(span));
        Reach { size, local, crosses_islands }
    }
}

/// The sum of the amounts of each id.
fn totals(amounts: impl Iterator<Item = (u32, u32)>) -> Vec<u32> {
    let mut sums = BTreeMap::new();
    amounts.for_each(|(id, amount)| *sums.entry(id).or_insert(0) += amount);
    sums.into_values().collect()
}

/// Where the members of a group are.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reach {
    pub size: u32,
    /// The members in each NVLink domain.
    pub local: u32,
    pub crosses_islands: bool,
}

impl Reach {
    pub fn domains(self) -> u32 {
        self.size.div_ceil(self.local)
    }

    /// The group of `size` neighbours within this one.
    pub fn innermost(self, size: u32) -> Self {
        Self { size, local: self.local.min(size), ..self }
    }
}

/// A group, and the axis or view that the plan knows it by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Group {
    pub axis: &'static str,
    pub reach: Reach,
}

/// The groups over which one kind of parameter is sharded and replicated.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DataGroups {
    pub shards: Group,
    pub replicas: Group,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub strategy: Strategy,
    pub site: Site,
    pub replicate: u32,
    pub shard: u32,
    pub pp: Group,
    pub cp: Group,
    pub tp: Group,
    pub ep: Group,
    pub dense: DataGroups,
    pub experts: DataGroups,
    pub communicators: usize,
}

impl Layout {
    pub fn of(plan: &Plan, site: Site) -> Result<Self, CostError> {
        let strategy = plan.strategy().ok_or_else(|| {
            let message = "axes of your own do not say what is sent over them; to estimate, use `strategy` with its degrees";
            CostError::at("axes", message)
        })?;
        // A plan fills its mesh domain by domain, so strides are distances between neighbours.
        let mut axes = Vec::with_capacity(5);
        plan.mesh().axes().iter().rev().fold(1, |stride, axis| {
            axes.push((axis.name(), (axis.size(), stride)));
            stride * axis.size()
        });
        let run =
            |name: &str| axes.iter().find(|axis| axis.0 == name).map_or((1, 1), |axis| axis.1);
        let [pp, replicate, shard, cp, tp] =
            ["pp", "dp_replicate", "dp_shard", "cp", "tp"].map(run);

        let mut left = plan.axis("ep")?.size();
        let mut pool = [tp, cp, shard];
        pool.sort_by_key(|&(_, stride)| stride);
        let carved = pool.map(|(size, stride)| {
            let taken = gcd(size, left);
            left /= taken;
            ((taken, stride), (size / taken, stride * taken))
        });
        let (ep, [inner, middle, outer]) = (carved.map(|c| c.0), carved.map(|c| c.1));

        let group = |axis, runs: &[(u32, u32)]| Group { axis, reach: site.reach(runs) };
        let data = |sharded: &'static str, all: &'static str, runs: [(u32, u32); 4]| match strategy
        {
            Strategy::Replicate => {
                DataGroups { shards: group(sharded, &[]), replicas: group(all, &runs) }
            }
            _ => DataGroups {
                shards: group(sharded, &runs[..3]),
                replicas: group("dp_replicate", &runs[3..]),
            },
        };
        let (sharded, all) =
            if cp.0 > 1 { ("dp_shard_cp", "loss") } else { ("dp_shard", "dp_replicate") };
        let dense = data(sharded, all, [(1, 1), cp, shard, replicate]);
        let ep = group("ep", &ep);
        let experts = match ep.reach.size {
            1 => dense,
            _ => data("edp_shard", "edp", [inner, middle, outer, replicate]),
        };
        Ok(Self {
            strategy,
            site,
            replicate: replicate.0,
            shard: shard.0,
            pp: group("pp", &[pp]),
            cp: group("cp", &[cp]),
            tp: group("tp", &[tp]),
            ep,
            dense,
            experts,
            communicators: plan.communicators().len(),
        })
    }

    pub fn dp(&self) -> u32 {
        self.replicate * self.shard
    }

    /// `pp`, `cp`, `tp` and `ep`.
    pub fn degrees(&self) -> [u32; 4] {
        [self.pp, self.cp, self.tp, self.ep].map(|group| group.reach.size)
    }

    /// Whether weights are stored in shards and gathered for use, as FSDP does.
    pub fn gathers(&self) -> bool {
        !matches!(self.strategy, Strategy::Zero1 | Strategy::Replicate)
    }
}
