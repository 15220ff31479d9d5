//! A placement given rank by rank.

use std::ops::Range;

use string_interner::{StringInterner, Symbol, backend::StringBackend, symbol::SymbolU32};

use crate::{MAX_RANKS, MeshError, Rank, limits, order::RankOrder};

/// Each rank's node, numbered without gaps.
#[derive(Clone, Debug)]
pub(super) struct Assignment {
    node_of_rank: Vec<u32>,
    /// The number of ranks on each node.
    sizes: Vec<u32>,
    /// All names in one buffer, so that a million hosts do not cost a million allocations.
    hosts: Option<StringInterner<StringBackend<SymbolU32>>>,
}

impl Assignment {
    pub fn from_hosts<N: AsRef<str>>(
        names: impl IntoIterator<Item = N>,
    ) -> Result<Self, MeshError> {
        let mut hosts = StringInterner::<StringBackend<SymbolU32>>::new();
        let mut node_of_rank = Vec::new();
        for name in names.into_iter().take(MAX_RANKS as usize + 1) {
            limits::name("hosts", name.as_ref())?;
            node_of_rank.push(hosts.get_or_intern(name).to_usize() as u32);
        }
        Ok(Self { hosts: Some(hosts), ..Self::numbered("hosts", node_of_rank)? })
    }

    pub fn from_ids(ids: impl IntoIterator<Item = u32>) -> Result<Self, MeshError> {
        Self::numbered("node_of_rank", without_gaps(ids))
    }

    fn numbered(key: &'static str, node_of_rank: Vec<u32>) -> Result<Self, MeshError> {
        if node_of_rank.len() > MAX_RANKS as usize {
            return Err(MeshError::TooManyEntries { key, limit: MAX_RANKS as usize });
        }
        limits::count(key, node_of_rank.len() as u64)?;
        let mut sizes = vec![0; node_of_rank.iter().max().map_or(0, |&last| last as usize + 1)];
        for &node in &node_of_rank {
            sizes[node as usize] += 1;
        }
        Ok(Self { node_of_rank, sizes, hosts: None })
    }

    /// The setting that it came from.
    pub fn key(&self) -> &'static str {
        if self.hosts.is_some() { "hosts" } else { "node_of_rank" }
    }

    pub fn world(&self) -> u32 {
        self.node_of_rank.len() as u32
    }

    pub fn sizes(&self) -> &[u32] {
        &self.sizes
    }

    /// Lines the ranks up domain by domain and node by node, with a counting sort.
    pub fn arrange(
        self,
        domain_of_node: Option<&[u32]>,
    ) -> Result<(NodeTable, RankOrder), MeshError> {
        let mut nodes: Vec<u32> = (0..self.sizes.len() as u32).collect();
        if let Some(domains) = domain_of_node {
            nodes.sort_by_key(|&node| domains[node as usize]);
        }
        // Each entry starts at its node's first slot, and advances as ranks are placed.
        let mut ends = vec![0; nodes.len()];
        let mut start = 0;
        for node in nodes {
            ends[node as usize] = start;
            start += self.sizes[node as usize];
        }
        let mut rank_in_slot = vec![0; self.node_of_rank.len()];
        for (rank, &node) in (0..).zip(&self.node_of_rank) {
            rank_in_slot[ends[node as usize] as usize] = rank;
            ends[node as usize] += 1;
        }
        Ok((NodeTable { assignment: self, ends }, RankOrder::listed(rank_in_slot)?))
    }
}

/// Renumbers ids from 0, keeping their order.
pub(super) fn without_gaps(ids: impl IntoIterator<Item = u32>) -> Vec<u32> {
    let mut ids: Vec<u32> = ids.into_iter().take(MAX_RANKS as usize + 1).collect();
    let mut distinct = ids.clone();
    distinct.sort_unstable();
    distinct.dedup();
    ids.iter_mut().for_each(|id| *id = distinct.partition_point(|other| other < id) as u32);
    ids
}

/// An [`Assignment`], and the slots that each node's ranks take in the cluster's order.
pub(super) struct NodeTable {
    assignment: Assignment,
    /// For each node, the slot after its last.
    ends: Vec<u32>,
}

impl NodeTable {
    pub fn nodes(&self) -> u32 {
        self.ends.len() as u32
    }

    pub fn node_of(&self, rank: Rank) -> u32 {
        self.assignment.node_of_rank[rank.0 as usize]
    }

    pub fn sizes(&self) -> impl Iterator<Item = u32> {
        self.assignment.sizes.iter().copied()
    }

    pub fn slots(&self, node: u32) -> Range<u32> {
        let end = self.ends[node as usize];
        end - self.assignment.sizes[node as usize]..end
    }

    pub fn host(&self, node: u32) -> Option<&str> {
        let symbol = SymbolU32::try_from_usize(node as usize)?;
        self.assignment.hosts.as_ref()?.resolve(symbol)
    }
}
