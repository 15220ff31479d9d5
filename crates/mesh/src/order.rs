//! Which rank sits in which slot.

use crate::{MAX_RANKS, MeshError, Rank};

const ABSENT: u32 = u32::MAX;

/// A bijection between the slots `0..len` and some ranks.
#[derive(Debug)]
pub(crate) struct RankOrder {
    len: u32,
    lowest: u32,
    /// `None` when slot `i` holds rank `lowest + i`.
    table: Option<Table>,
}

#[derive(Debug)]
struct Table {
    rank_in_slot: Vec<u32>,
    /// Indexed by `rank - lowest`.
    slot_of_rank: Vec<u32>,
}

impl RankOrder {
    pub fn consecutive(lowest: u32, len: u32) -> Self {
        Self { len, lowest, table: None }
    }

    pub fn listed(rank_in_slot: Vec<u32>) -> Result<Self, MeshError> {
        let lowest = rank_in_slot.iter().copied().min().unwrap_or(0);
        let highest = rank_in_slot.iter().copied().max().unwrap_or(0);
        if highest >= MAX_RANKS {
            return Err(MeshError::RankTooHigh { rank: highest.into() });
        }
        let len = rank_in_slot.len() as u32;
        if rank_in_slot.iter().copied().eq(lowest..lowest + len) {
            return Ok(Self::consecutive(lowest, len));
        }
        let mut slot_of_rank = vec![ABSENT; (highest - lowest + 1) as usize];
        for (slot, &rank) in (0..).zip(&rank_in_slot) {
            let earlier = std::mem::replace(&mut slot_of_rank[(rank - lowest) as usize], slot);
            if earlier != ABSENT {
                let rank = Rank(rank);
                return Err(MeshError::RepeatedRank { rank, first: earlier, second: slot });
            }
        }
        Ok(Self { len, lowest, table: Some(Table { rank_in_slot, slot_of_rank }) })
    }

    /// The same slots, each holding a rank `by` higher.
    pub fn shifted(&self, by: u32) -> Result<Self, MeshError> {
        let highest = u64::from(self.highest().0) + u64::from(by);
        if highest >= MAX_RANKS.into() {
            return Err(MeshError::RankTooHigh { rank: highest });
        }
        match &self.table {
            None => Ok(Self::consecutive(self.lowest + by, self.len)),
            Some(table) => Self::listed(table.rank_in_slot.iter().map(|rank| rank + by).collect()),
        }
    }

    pub fn len(&self) -> u32 {
        self.len
    }

    /// The rank in slot 0, if the others follow it one by one.
    pub fn consecutive_from(&self) -> Option<u32> {
        self.table.is_none().then_some(self.lowest)
    }

    pub fn highest(&self) -> Rank {
        let extent = self.table.as_ref().map_or(self.len, |table| table.slot_of_rank.len() as u32);
        Rank(self.lowest + extent - 1)
    }

    #[inline]
    pub fn rank(&self, slot: u32) -> Rank {
        Rank(match &self.table {
            None => self.lowest + slot,
            Some(table) => table.rank_in_slot[slot as usize],
        })
    }

    #[inline]
    pub fn slot(&self, rank: Rank) -> Option<u32> {
        let above_lowest = rank.0.checked_sub(self.lowest)?;
        let slot = match &self.table {
            None => above_lowest,
            Some(table) => *table.slot_of_rank.get(above_lowest as usize)?,
        };
        (slot < self.len).then_some(slot)
    }
}
