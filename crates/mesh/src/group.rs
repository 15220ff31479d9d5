//! One group of an axis, and the iterator over its members.

use std::{fmt, iter::FusedIterator};

use crate::{
    GroupRank, Rank,
    layout::{self, StridedRun},
    order::RankOrder,
};

/// The ranks that differ only in their index on one axis, in mesh order.
///
/// A group stores no list: making one and iterating over it allocate nothing.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub(crate) order: &'a RankOrder,
    pub(crate) runs: &'a [StridedRun],
    pub(crate) first_slot: u32,
    pub(crate) size: u32,
}

impl<'a> Group<'a> {
    /// How many ranks the group has: at least 1.
    #[inline]
    pub fn size(&self) -> u32 {
        self.size
    }

    /// The member at index 0.
    #[inline]
    pub fn first(&self) -> Rank {
        self.order.rank(self.first_slot)
    }

    /// The member at `index`, or `None` past the end.
    #[inline]
    pub fn get(&self, index: GroupRank) -> Option<Rank> {
        (index.0 < self.size)
            .then(|| self.order.rank(self.first_slot + layout::offset(self.runs, index.0)))
    }

    /// The index of `rank`, or `None` if it is no member.
    pub fn index_of(&self, rank: Rank) -> Option<GroupRank> {
        let slot = self.order.slot(rank)?;
        let (index, offset) = layout::locate(self.runs, slot);
        (slot - offset == self.first_slot).then_some(GroupRank(index))
    }

    /// The members, in mesh order.
    #[inline]
    pub fn iter(&self) -> Members<'a> {
        let (inner, outer) = self.runs.split_last().unwrap_or((&StridedRun::POINT, &[]));
        Members {
            order: self.order,
            outer,
            inner: *inner,
            first_slot: self.first_slot,
            slot: self.first_slot,
            position: 0,
            run_end: inner.size,
            size: self.size,
        }
    }

    /// The members as a list.
    pub fn to_vec(&self) -> Vec<Rank> {
        self.iter().collect()
    }
}

impl<'a> IntoIterator for Group<'a> {
    type Item = Rank;
    type IntoIter = Members<'a>;

    #[inline]
    fn into_iter(self) -> Members<'a> {
        self.iter()
    }
}

impl PartialEq for Group<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.size == other.size && self.iter().eq(other.iter())
    }
}

impl Eq for Group<'_> {}

/// Lists a short group whole, and a long one as `0, 8, 16, … 120`.
impl fmt::Display for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = if self.size <= 8 { 8 } else { 3 };
        let head: Vec<_> = self.iter().take(shown).map(|rank| rank.to_string()).collect();
        f.write_str(&head.join(", "))?;
        match self.get(GroupRank(self.size - 1)) {
            Some(last) if self.size as usize > shown => write!(f, ", … {last}"),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group[{self}]")
    }
}

/// The ranks of a [`Group`], in mesh order.
#[derive(Clone, Debug)]
pub struct Members<'a> {
    order: &'a RankOrder,
    outer: &'a [StridedRun],
    inner: StridedRun,
    first_slot: u32,
    slot: u32,
    position: u32,
    /// The position at which the innermost run starts again.
    run_end: u32,
    size: u32,
}

impl Iterator for Members<'_> {
    type Item = Rank;

    #[inline]
    fn next(&mut self) -> Option<Rank> {
        if self.position == self.run_end {
            if self.position == self.size {
                return None;
            }
            self.slot =
                self.first_slot + layout::offset(self.outer, self.position / self.inner.size);
            self.run_end += self.inner.size;
        }
        let rank = self.order.rank(self.slot);
        self.slot += self.inner.stride;
        self.position += 1;
        Some(rank)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = (self.size - self.position) as usize;
        (left, Some(left))
    }
}

impl ExactSizeIterator for Members<'_> {}
impl FusedIterator for Members<'_> {}
