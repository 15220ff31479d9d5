//! A set of ranks, held as ranges. Every rank reads an error's sets from the store, and they can
//! cover nearly the whole world.

use mesh::{MAX_RANKS, Rank};
use serde::{Deserialize, Serialize};

/// The first and the last rank of each range, ascending.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RankSet(Vec<(u32, u32)>);

impl RankSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn to_vec(&self) -> Vec<Rank> {
        let ranks = self.0.iter().flat_map(|&(first, last)| first..=last);
        // A few bytes in the store can stand for billions of ranks.
        ranks.take(MAX_RANKS as usize).map(Rank).collect()
    }
}

impl FromIterator<Rank> for RankSet {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Self {
        let mut ranks = Vec::from_iter(ranks.into_iter().map(u32::from));
        ranks.sort_unstable();
        ranks.dedup();
        let runs = ranks.chunk_by(|rank, next| rank + 1 == *next);
        Self(runs.map(|run| (run[0], run[run.len() - 1])).collect())
    }
}
