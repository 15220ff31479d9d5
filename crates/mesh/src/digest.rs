//! Group names and fingerprints.
//!
//! Saved plans hold these values, so the bytes hashed here never change: XXH64 with seed 0 over
//! little-endian integers, each list preceded by its length.

use std::{fmt, hash::Hasher};

use twox_hash::XxHash64;

use crate::{
    Axis, Mesh, PlannedCommunicator, Strategy,
    layout::{self, StridedRun},
};

/// Identifies an ordered partition of ranks, however it was described. It prints as 16 hex digits.
///
/// One group is a group name and a [colour](crate::Split::colour).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupName(u64);

/// Identifies a plan's strategy, axes, rank order and communicators, but not its host names.
/// It is the same on every machine and in every release, and prints as 16 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint(u64);

impl fmt::Display for GroupName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl GroupName {
    /// A partition that strides can express is hashed as its shortest strides, which costs the
    /// same at any size. A rank table is searched for such strides, so that both get one name.
    pub(crate) fn of(axis: &Axis) -> Self {
        if let Some(lowest) = axis.order().consecutive_from() {
            let across = layout::complement(axis.runs(), axis.order().len());
            return Self::strided(lowest, &across, axis.runs());
        }
        let mut firsts: Vec<u32> = axis.groups().map(|group| group.first().0).collect();
        firsts.sort_unstable();
        let mut ranks = Vec::with_capacity(axis.order().len() as usize);
        for group in firsts.iter().filter_map(|&first| axis.group(crate::Rank(first)).ok()) {
            ranks.extend(group.iter().map(|rank| rank.0));
        }
        let size = axis.size() as usize;
        let pattern = &ranks[..size];
        // Strides can express the partition only if every group is the first one, shifted.
        let follows_pattern = |group: &[u32]| {
            group
                .iter()
                .zip(pattern)
                .all(|(rank, in_pattern)| rank + pattern[0] == in_pattern + group[0])
        };
        if ranks.chunks(size).all(follows_pattern)
            && let (Some(across), Some(within)) = (layout::fit(&firsts), layout::fit(pattern))
        {
            return Self::strided(firsts[0], &across, &within);
        }
        let mut digest = Digest::new("listed groups");
        digest.number(axis.size());
        digest.number(axis.order().len());
        for rank in ranks {
            digest.number(rank);
        }
        Self(digest.0.finish())
    }

    fn strided(lowest: u32, across: &[StridedRun], within: &[StridedRun]) -> Self {
        let mut digest = Digest::new("strided groups");
        digest.number(lowest);
        for runs in [across, within] {
            digest.number(runs.len() as u32);
            for run in runs {
                digest.number(run.size);
                digest.number(run.stride);
            }
        }
        Self(digest.0.finish())
    }
}

impl Fingerprint {
    /// The groups of all axes together fix the rank order, so their names stand in for it.
    pub(crate) fn of(
        world: u32,
        strategy: Option<Strategy>,
        mesh: &Mesh,
        regrouped: &[&Axis],
        communicators: &[PlannedCommunicator],
    ) -> Self {
        let mut digest = Digest::new("plan");
        digest.number(world);
        digest.text(strategy.map_or("", Strategy::name));
        digest.number(mesh.first_rank().0);
        digest.number(mesh.axes().len() as u32);
        digest.number(regrouped.len() as u32);
        for axis in mesh.axes().iter().chain(regrouped.iter().copied()) {
            digest.groups(axis.name(), axis);
        }
        digest.number(communicators.len() as u32);
        for communicator in communicators {
            digest.groups(communicator.label().unwrap_or(""), communicator.axis());
        }
        Self(digest.0.finish())
    }
}

struct Digest(XxHash64);

impl Digest {
    fn new(kind: &str) -> Self {
        let mut digest = Self(XxHash64::with_seed(0));
        digest.text(kind);
        digest
    }

    fn number(&mut self, value: u32) {
        self.0.write(&value.to_le_bytes());
    }

    fn text(&mut self, text: &str) {
        self.number(text.len() as u32);
        self.0.write(text.as_bytes());
    }

    fn groups(&mut self, name: &str, axis: &Axis) {
        self.text(name);
        self.0.write(&axis.group_name().0.to_le_bytes());
    }
}
