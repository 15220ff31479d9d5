//! What each thread prints over several lines while it opens a communicator: a tree, then rings.
//! Ranks interleave these, so they are collected by thread.

use std::collections::HashMap;

use super::{
    record::Writer,
    tree::{Tree, split_id},
};
use crate::{
    Source,
    run::{LoggedRun, RecordedRings},
    topology::MAX_NICS,
};

const MAX_OPEN_TREES: usize = 16;
const MAX_OPEN_RINGS: usize = 1024;
/// Ranks print the same few trees again and again.
const MAX_TREES: usize = 4096;

/// The thread that wrote a line.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Thread {
    pid: u32,
    tid: u32,
    /// Containers on different hosts have the same process ids. 0 if the host is unknown.
    host_hash: u64,
}

fn thread(writer: Writer) -> Thread {
    let mut host_hash = 0_u64;
    for byte in writer.host.unwrap_or_default().bytes() {
        host_hash = host_hash.wrapping_mul(31).wrapping_add(byte.into());
    }
    Thread { pid: writer.pid, tid: writer.tid, host_hash }
}

/// The output of NCCL's graph searches that are still being read.
#[derive(Default)]
pub(super) struct Searches {
    trees: Vec<(Thread, Tree)>,
    trees_begun: usize,
    /// A thread's rings, and whether the channel lines that now follow are theirs.
    rings: HashMap<Thread, (RecordedRings, bool)>,
}

/// Whether two records are of one thread, where one may have lost its host.
fn same(a: Thread, b: Thread) -> bool {
    let hosts_match = a.host_hash == b.host_hash || a.host_hash == 0 || b.host_hash == 0;
    a.pid == b.pid && a.tid == b.tid && hosts_match
}

impl Searches {
    pub fn begin_tree(&mut self, writer: Writer, at: Source) {
        self.trees.retain(|(owner, _)| !same(*owner, thread(writer)));
        if self.trees.len() < MAX_OPEN_TREES && self.trees_begun < MAX_TREES {
            self.trees.push((thread(writer), Tree::new(at)));
            self.trees_begun += 1;
        }
    }

    pub fn wants_trees(&self) -> bool {
        !self.trees.is_empty()
    }

    pub fn tree_line(&mut self, writer: Writer, text: &str, at: Source, run: &mut LoggedRun) {
        let Some(place) = self.trees.iter().position(|(owner, _)| same(*owner, thread(writer)))
        else {
            return;
        };
        if text.starts_with("====") {
            let size = |tree: &crate::Topology| (tree.gpus.len(), tree.nics.len());
            let tree = self.trees.swap_remove(place).1.finish(run.settings.version());
            if tree.as_ref().map(size) > run.tree.as_ref().map(size) {
                run.tree = tree;
            }
        } else if self.trees[place].1.line(text, at).is_none() {
            self.trees.swap_remove(place);
        }
    }

    /// `4, crossNic 1, nChannels 1, bw 20.0/20.0, type NVL/PHB, …`. Pattern 4 is the ring, and
    /// old releases write `speed` for `bw`.
    pub fn pattern(&mut self, writer: Writer, text: &str, at: Source, run: &mut LoggedRun) {
        if !text.starts_with("4,") {
            self.rings.entry(thread(writer)).and_modify(|(_, are_rings)| *are_rings = false);
            return;
        }
        let field = |name| text.split(", ").find_map(|field| field.strip_prefix(name));
        let parse = || {
            let channels = field("nChannels ")?
                .parse()
                .ok()
                .filter(|channels| (1..=1024).contains(channels))?;
            let (within, between) = field("bw ").or(field("speed "))?.split_once('/')?;
            let speed = |text: &str| text.parse().ok().filter(|speed| (0.0..1e6).contains(speed));
            field("type ")?;
            Some(RecordedRings::new(channels, speed(within)?, speed(between)?, at))
        };
        if self.rings.len() == MAX_OPEN_RINGS {
            self.finish(run);
        }
        let earlier = match parse() {
            Some(rings) => self.rings.insert(thread(writer), (rings, true)),
            None => self.rings.remove(&thread(writer)),
        };
        if let Some((rings, _)) = earlier {
            run.add_rings(rings);
        }
    }

    /// ` 0 : NET/1 GPU/0 GPU/7 NET/3`.
    pub fn channel(&mut self, writer: Writer, text: &str, run: &LoggedRun) {
        let Some((rings, are_rings)) = self.rings.get_mut(&thread(writer)) else { return };
        let mut gpus = 0;
        for word in text.split_ascii_whitespace() {
            gpus += usize::from(word.starts_with("GPU/"));
            let Some(id) = word.strip_prefix("NET/") else { continue };
            let is_hex = run.settings.nccl.is_some_and(|nccl| nccl.since(21));
            let dev = id
                .parse::<u32>()
                .ok()
                .filter(|_| !is_hex)
                .or_else(|| split_id(id)?.1.try_into().ok());
            if rings.nics_named.len() < MAX_NICS {
                rings.nics_named.extend(dev);
                rings.nics.extend(dev.filter(|_| *are_rings));
            }
        }
        if *are_rings {
            rings.gpus = rings.gpus.max(gpus);
        }
    }

    pub fn finish(&mut self, run: &mut LoggedRun) {
        let mut all: Vec<_> = self.rings.drain().map(|(_, (rings, _))| rings).collect();
        all.sort_by_key(|rings| rings.at.line());
        for rings in all {
            run.add_rings(rings);
        }
    }
}
