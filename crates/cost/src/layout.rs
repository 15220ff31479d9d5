//! What a plan means for cost: its degrees, and which links each kind of group uses.

use std::collections::BTreeMap;

use mesh::{Cluster, Plan, Strategy};
use num_integer::gcd;
use util::{key, message};

use crate::CostError;

/// How many neighbouring ranks share each level of a cluster's links.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClusterSizes {
    pub world: u32,
    /// The most ranks on any node.
    pub node: u32,
    /// The most ranks in any NVLink domain.
    pub domain: u32,
    /// The greatest common divisor of the domains' rank counts.
    domain_gcd: u32,
    /// The same for NVLink islands, where they split a node.
    pub island: Option<u32>,
}

/// `size` ranks that are `stride` apart, in the order in which a plan fills its mesh.
#[derive(Clone, Copy)]
pub(crate) struct StridedRun {
    pub size: u32,
    pub stride: u32,
}

impl StridedRun {
    /// The length of the block of neighbouring ranks that it lies in.
    fn span(self) -> u32 {
        self.size * self.stride
    }
}

impl ClusterSizes {
    pub fn new(cluster: &Cluster) -> Self {
        let node = cluster.ranks_per_node().unwrap_or_else(|| {
            (0..cluster.nodes()).map(|node| cluster.ranks_on(node).len() as u32).max().unwrap_or(1)
        });
        let domains: Vec<u32> = cluster.domain_sizes().map(|(ranks, _)| ranks).collect();
        let island = cluster.island_of_device().map(|islands| {
            let mut island_sizes = BTreeMap::new();
            for id in islands.iter().take(node as usize) {
                *island_sizes.entry(id).or_insert(0) += 1;
            }
            island_sizes.into_values().fold(0, gcd)
        });
        Self {
            world: cluster.world(),
            node,
            domain: domains.iter().copied().max().unwrap_or(1),
            domain_gcd: domains.into_iter().fold(0, gcd),
            island: island.filter(|&island| island < node),
        }
    }

    /// The group of `axis`, whose members are the product of `runs`.
    pub fn group(&self, axis: &'static str, runs: &[StridedRun]) -> Group {
        let runs = || runs.iter().copied().filter(|run| run.size > 1);
        let size: u32 = runs().map(|run| run.size).product();
        let span = runs().map(StridedRun::span).max().unwrap_or(1);
        let local = if self.domain_gcd.is_multiple_of(span) {
            size
        } else {
            let in_domain = runs().map(|run| run.size.min(self.domain.div_ceil(run.stride)));
            // If the groups do not divide the domains evenly, some group straddles two, and the
            // step waits for that one.
            in_domain.product::<u32>().min(size.div_ceil(2))
        };
        // Only the members on one node can cross its islands.
        let on_node = runs().filter(|run| run.stride < self.node);
        let span_on_node = on_node.map(|run| run.span().min(self.node)).max().unwrap_or(1);
        let crosses_islands =
            self.island.is_some_and(|island| !island.is_multiple_of(span_on_node));
        Group { axis, size, local, crosses_islands }
    }
}

/// The groups of an axis or view, as far as their cost goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Group {
    pub axis: &'static str,
    pub size: u32,
    /// The members in each NVLink domain.
    pub local: u32,
    pub crosses_islands: bool,
}

impl Group {
    /// How many NVLink domains it spans.
    pub fn domains(self) -> u32 {
        self.size.div_ceil(self.local)
    }

    /// Whether it needs the network.
    pub fn crosses_domains(self) -> bool {
        self.local < self.size
    }

    /// The group of `size` neighbours within this one.
    pub fn innermost(self, size: u32) -> Self {
        Self { size, local: self.local.min(size), ..self }
    }
}

/// The groups over which one kind of parameter is sharded and replicated.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DataGroups {
    pub shards: Group,
    pub replicas: Group,
}

/// A plan, reduced to what the formulas need.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub strategy: Strategy,
    pub cluster_sizes: ClusterSizes,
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
    pub fn of(plan: &Plan, cluster_sizes: ClusterSizes) -> Result<Self, CostError> {
        let strategy = plan.strategy().ok_or_else(|| {
            let fix = message!("to estimate, use {} with its degrees", key("strategy"));
            CostError::new("axes", "axes of your own do not say what is sent over them", fix)
        })?;
        let [pp, replicate, shard, cp, tp] =
            ["pp", "dp_replicate", "dp_shard", "cp", "tp"].map(|axis| run_of(plan, axis));

        // The groups for parameters that are sharded over `sharded`, and replicated otherwise.
        let data_groups = |shard_axis, all_axis, sharded: [StridedRun; 3]| match strategy {
            Strategy::Replicate => {
                let [inner, middle, outer] = sharded;
                DataGroups {
                    shards: cluster_sizes.group(shard_axis, &[]),
                    replicas: cluster_sizes.group(all_axis, &[inner, middle, outer, replicate]),
                }
            }
            _ => DataGroups {
                shards: cluster_sizes.group(shard_axis, &sharded),
                replicas: cluster_sizes.group("dp_replicate", &[replicate]),
            },
        };
        let dense_runs = [StridedRun { size: 1, stride: 1 }, cp, shard];
        let dense = match cp.size {
            1 => data_groups("dp_shard", "dp_replicate", dense_runs),
            _ => data_groups("dp_shard_cp", "loss", dense_runs),
        };
        let ep_size = plan.axis("ep")?.size();
        let (ep, edp_shard) = split_off_experts([tp, cp, shard], ep_size);
        Ok(Self {
            strategy,
            cluster_sizes,
            replicate: replicate.size,
            shard: shard.size,
            pp: cluster_sizes.group("pp", &[pp]),
            cp: cluster_sizes.group("cp", &[cp]),
            tp: cluster_sizes.group("tp", &[tp]),
            ep: cluster_sizes.group("ep", &ep),
            dense,
            experts: if ep_size == 1 { dense } else { data_groups("edp_shard", "edp", edp_shard) },
            communicators: plan.communicators().len(),
        })
    }

    /// The number of data-parallel ranks.
    pub fn dp(&self) -> u32 {
        self.replicate * self.shard
    }

    /// `pp`, `cp`, `tp` and `ep`.
    pub fn degrees(&self) -> [u32; 4] {
        [self.pp, self.cp, self.tp, self.ep].map(|group| group.size)
    }

    /// Whether weights are stored in shards and gathered for use, as FSDP does.
    pub fn shards_weights(&self) -> bool {
        !matches!(self.strategy, Strategy::Zero1 | Strategy::Replicate)
    }
}

/// A plan fills its mesh domain by domain, so an axis's stride is the distance between its members.
fn run_of(plan: &Plan, name: &str) -> StridedRun {
    let mut stride = 1;
    for axis in plan.mesh().axes().iter().rev() {
        if axis.name() == name {
            return StridedRun { size: axis.size(), stride };
        }
        stride *= axis.size();
    }
    StridedRun { size: 1, stride: 1 }
}

/// Splits `pool` into its innermost `ep` ranks, and the rest.
fn split_off_experts(mut pool: [StridedRun; 3], ep: u32) -> ([StridedRun; 3], [StridedRun; 3]) {
    pool.sort_by_key(|run| run.stride);
    let mut experts = pool;
    let mut left = ep;
    for (taken, rest) in experts.iter_mut().zip(&mut pool) {
        taken.size = gcd(rest.size, left);
        left /= taken.size;
        *rest = StridedRun { size: rest.size / taken.size, stride: taken.span() };
    }
    (experts, pool)
}
