//! How the data-parallel ranks divide into `dp_replicate` × `dp_shard`.

use std::collections::BTreeMap;

use num_integer::gcd;

use crate::{Cluster, MeshError, Rank, Strategy, error, limits, request::Degrees};

/// The size of `dp_shard`, a divisor of `data`. `inner` is the product of the axes inside it.
pub(super) fn choose(
    strategy: Strategy,
    degrees: &Degrees,
    cluster: &Cluster,
    data: u32,
    inner: u32,
) -> Result<u32, MeshError> {
    let stated = [("shard", degrees.shard), ("replicate", degrees.replicate)];
    if !strategy.is_hybrid() {
        let shard = if strategy == Strategy::Replicate { 1 } else { data };
        for ((key, value), needed) in stated.into_iter().zip([shard, data / shard]) {
            if let Some(value) = value.filter(|&value| value != needed) {
                return Err(MeshError::FixedByStrategy { strategy, key, value, needed });
            }
        }
        return Ok(shard);
    }
    let world = cluster.world();
    if let (Some(shard), Some(replicate)) = (degrees.shard, degrees.replicate)
        && limits::product([shard, replicate]) != data.into()
    {
        let all = || degrees.stated().filter(|&(key, _)| key != "ep");
        return Err(MeshError::WrongProduct {
            key: "shard",
            factors: error::factors(all()),
            product: limits::product(all().map(|(_, size)| size)),
            whole: "the world".to_owned(),
            expected: world,
        });
    }
    for (key, value) in stated {
        if let Some(value) = value.filter(|&value| !data.is_multiple_of(value)) {
            return Err(MeshError::UnevenDegree { key, value, data, world });
        }
    }
    match (degrees.shard, degrees.replicate) {
        (Some(shard), _) => Ok(shard),
        (None, Some(replicate)) => Ok(data / replicate),
        (None, None) => default_size(strategy, cluster, data, inner),
    }
}

/// The largest shard size whose groups stay inside every NVLink domain, so that none needs the
/// network. They also stay inside every NVLink island, unless the inner axes already cross those.
fn default_size(
    strategy: Strategy,
    cluster: &Cluster,
    data: u32,
    inner: u32,
) -> Result<u32, MeshError> {
    let common = cluster.domain_gcd();
    let smallest_node = cluster.node_sizes().map(|(size, _)| size).min().unwrap_or(1);
    // Sharding over less than half a node would use far more memory than the user expects.
    if 2 * common < smallest_node {
        let model = cluster.world() / data;
        let trim = best_trim(cluster, smallest_node, model, inner);
        return Err(MeshError::NoCommonShard {
            node_sizes: cluster.node_sizes().collect(),
            common,
            surplus: trim.map(|trim| surplus_ranks(cluster, trim.block)).unwrap_or_default(),
            shard: trim.map_or(common, |trim| trim.shard),
            strategy: strategy.unreplicated(),
        });
    }
    let island = cluster.island_gcd().filter(|island| island.is_multiple_of(inner));
    let local = island.unwrap_or(common);
    Ok(if local.is_multiple_of(inner) { gcd(local / inner, data) } else { 1 })
}

/// Dropping ranks until every node runs a multiple of `block`.
#[derive(Clone, Copy)]
struct Trim {
    block: u32,
    dropped: u32,
    /// The shard size that results.
    shard: u32,
}

/// The trim that drops the fewest ranks for its shard size. `model` is the product of `pp`, `cp` and
/// `tp`, which must still divide the ranks that are left.
fn best_trim(cluster: &Cluster, smallest_node: u32, model: u32, inner: u32) -> Option<Trim> {
    let mut nodes_of_size = BTreeMap::new();
    for (size, nodes) in cluster.node_sizes() {
        *nodes_of_size.entry(size).or_insert(0) += nodes;
    }
    let trim_to = |block: u32| {
        let dropped: u32 = nodes_of_size.iter().map(|(size, nodes)| size % block * nodes).sum();
        let left = cluster.world() - dropped;
        let shard = gcd(block / inner, left / model);
        let helps = dropped > 0 && left.is_multiple_of(model) && shard > 1;
        helps.then_some(Trim { block, dropped, shard })
    };
    let cost = |trim: &Trim| f64::from(trim.dropped) / f64::from(trim.shard);
    (smallest_node.div_ceil(2)..smallest_node)
        .chain(nodes_of_size.keys().copied())
        .filter(|block| block.is_multiple_of(inner))
        .filter_map(trim_to)
        .min_by(|a, b| cost(a).total_cmp(&cost(b)))
}

/// The last ranks of each node, beyond a multiple of `block`. Ascending.
fn surplus_ranks(cluster: &Cluster, block: u32) -> Vec<Rank> {
    let mut surplus = Vec::new();
    for node in 0..cluster.nodes() {
        let ranks = cluster.ranks_on(node);
        let count = ranks.len() % block as usize;
        surplus.extend(ranks.rev().take(count));
    }
    surplus.sort_unstable();
    surplus
}
