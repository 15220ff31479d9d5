//! A compressed table of ids, such as the node of each rank. A block, cyclic or plane placement of
//! any size takes one entry. Every rank receives the table, so an uncompressed one would cost the
//! store the square of the world.

use std::{collections::HashMap, hash::Hash};

use serde::{Deserialize, Serialize};

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct IdTable(Vec<Pattern>);

/// `(first, count, block, rounds)`: `block` entries for each of `count` ids from `first`, and all
/// of that `rounds` times.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Pattern(u32, u32, u32, u32);

impl IdTable {
    pub fn of(mut ids: &[u32]) -> Self {
        let mut patterns = Vec::new();
        while let Some(&first) = ids.first() {
            let block = ids.iter().take_while(|&&id| id == first).count();
            let blocks = ids.chunks_exact(block).zip(first..);
            let count = blocks
                .take_while(|(chunk, expected)| chunk.iter().all(|id| id == expected))
                .count();
            let round = &ids[..block * count];
            let rounds = ids.chunks_exact(round.len()).take_while(|&chunk| chunk == round).count();
            patterns.push(Pattern(first, count as u32, block as u32, rounds as u32));
            ids = &ids[round.len() * rounds..];
        }
        Self(patterns)
    }

    pub fn ids(&self) -> impl Iterator<Item = u32> {
        let patterns = self.0.iter().filter(|Pattern(_, count, block, _)| *count > 0 && *block > 0);
        patterns.flat_map(|&Pattern(first, count, block, rounds)| {
            let round = (first..=u32::MAX)
                .take(count as usize)
                .flat_map(move |id| std::iter::repeat_n(id, block as usize));
            std::iter::repeat_n(round, rounds as usize).flatten()
        })
    }
}

/// Numbers the keys from 0, as they first appear.
pub(super) fn by_first_appearance<K: Hash + Eq>(keys: impl IntoIterator<Item = K>) -> Vec<u32> {
    let mut ids = HashMap::new();
    let number = |key| {
        let next = ids.len() as u32;
        *ids.entry(key).or_insert(next)
    };
    keys.into_iter().map(number).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn regular_placements_take_a_few_entries_at_any_size() {
        let placements: [fn(u32) -> u32; 3] =
            [|rank| rank / 8, |rank| rank % 1000, |rank| rank / 2 % 1000];
        for (world, most) in [(8000, 1), (8005, 3)] {
            for node_of in placements {
                let table = IdTable::of(&(0..world).map(node_of).collect::<Vec<_>>());
                assert!(table.0.len() <= most, "{table:?}");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]
        #[test]
        fn any_table_comes_back(ids in vec(0..4_u32, 0..40)) {
            prop_assert_eq!(IdTable::of(&ids).ids().collect::<Vec<_>>(), ids);
        }
    }
}
