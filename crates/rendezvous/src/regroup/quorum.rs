//! What counts as a majority.

use mesh::{Cluster, Rank};

const NODE_WEIGHT: u64 = 1 << 32;

/// Whether `voters` are more than half of the nodes. Each node has one vote, which its ranks share
/// evenly, so a node that has lost a rank still counts in part. Two majorities always have a rank in
/// common. No rank may be listed twice.
pub(super) fn is_majority(cluster: &Cluster, voters: impl IntoIterator<Item = Rank>) -> bool {
    let weight_of = |rank| {
        let mut ranks = cluster.ranks_on(cluster.node_of(rank).ok()?);
        let count = ranks.len() as u64;
        let remainder = if ranks.next() == Some(rank) { NODE_WEIGHT % count } else { 0 };
        Some(NODE_WEIGHT / count + remainder)
    };
    let weight: u64 = voters.into_iter().filter_map(weight_of).sum();
    2 * weight > u64::from(cluster.nodes()) * NODE_WEIGHT
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_count_alike_whatever_their_sizes() {
        let cluster = Cluster::from_hosts(["a", "a", "a", "b", "b", "b", "b"]).unwrap();
        let is_majority = |ranks: &[u32]| is_majority(&cluster, ranks.iter().copied().map(Rank));
        assert!(!is_majority(&[0, 1, 2]) && !is_majority(&[3, 4, 5, 6]));
        assert!(is_majority(&[0, 1, 2, 6]) && is_majority(&[1, 3, 4, 5, 6]));
        assert!(!is_majority(&[0, 1, 3]));
    }
}
