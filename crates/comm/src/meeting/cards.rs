//! What each rank brings to a meeting, and how differences between ranks are told.

use std::collections::{BTreeMap, BTreeSet};

use mesh::Rank;
use serde::{Deserialize, Serialize};

use crate::{
    CommError, CommErrorKind,
    error::{Result, named},
};

#[derive(Serialize, Deserialize)]
pub(crate) struct Card<H> {
    pub nonce: String,
    pub rank: u32,
    pub world: u32,
    pub host: Option<String>,
    pub body: H,
}

/// The cards that have one value.
pub(crate) type Camp<'a, H> = (String, Vec<&'a Card<H>>);

/// Cards by their `value`, the largest camp first.
pub(crate) fn camps<'a, H: 'a>(
    cards: impl IntoIterator<Item = &'a Card<H>>,
    value: impl Fn(&Card<H>) -> Option<String>,
) -> Vec<Camp<'a, H>> {
    let mut camps: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for (value, card) in cards.into_iter().filter_map(|card| Some((value(card)?, card))) {
        camps.entry(value).or_default().push(card);
    }
    let mut camps: Vec<_> = camps.into_iter().collect();
    camps.sort_by_key(|(_, cards)| (std::cmp::Reverse(cards.len()), cards[0].rank));
    camps
}

/// `ranks 0-1 (gpu1)`.
pub(crate) fn placed<H>(cards: &[&Card<H>]) -> String {
    let ranks: BTreeSet<_> = cards.iter().map(|card| Rank(card.rank)).collect();
    let hosts = cards.iter().filter_map(|card| card.host.as_deref());
    named(&Vec::from_iter(ranks)) + &crate::error::on_hosts(hosts)
}

pub(crate) fn differs<H>(field: &str, camps: &[Camp<'_, H>], fix: &str) -> CommError {
    let views: Vec<_> = camps
        .iter()
        .take(4)
        .map(|(value, cards)| format!("{value} on {}", placed(cards)))
        .collect();
    let more = if camps.len() > 4 { "; …" } else { "" };
    let message = format!("ranks disagree on `{field}`: {}{more}; {fix}", views.join("; "));
    let minority = camps.iter().skip(1).flat_map(|(_, cards)| cards);
    CommError::new(CommErrorKind::Disagreement, message)
        .disputing(field)
        .blaming(minority.map(|card| Rank(card.rank)))
}

/// All state one world size, and no two the same rank. `cards` are in rank order.
pub(super) fn check_claims<H>(cards: &[Card<H>], missing: &[Rank]) -> Result<()> {
    let worlds = camps(cards, |card| Some(card.world.to_string()));
    if worlds.len() > 1 {
        let fix = "start every rank with the same world size, and give each job a store of its own";
        return Err(differs("world", &worlds, fix));
    }
    let repeated: Vec<_> =
        cards.chunk_by(|a, b| a.rank == b.rank).filter(|claims| claims.len() > 1).collect();
    let Some(most) = repeated.iter().map(|claims| claims.len()).max() else { return Ok(()) };
    let claims: Vec<_> = repeated.iter().copied().flatten().collect();
    let message = format!(
        "{} {} claimed {}{}; give each process a rank of its own, and each job a store of its own",
        placed(&claims),
        if repeated.len() == 1 { "is" } else { "are" },
        if most == 2 { "twice".to_owned() } else { format!("by up to {most} processes") },
        if missing.is_empty() {
            String::new()
        } else {
            format!(", and {} did not arrive", named(missing))
        },
    );
    Err(CommError::new(CommErrorKind::Disagreement, message)
        .blaming(claims.iter().map(|card| Rank(card.rank))))
}
