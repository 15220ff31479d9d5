//! What each rank sends to the leader, and how differences between ranks are told.

use std::collections::{BTreeMap, BTreeSet};

use mesh::Rank;
use serde::{Deserialize, Serialize};
use util::{Message, message};

use crate::{BuildError, CommError, CommErrorKind, Result, name_ranks, on_hosts};

/// Different values that one message lists.
const MAX_LISTED: usize = 4;

/// One rank's message to the leader of an exchange.
#[derive(Serialize, Deserialize)]
pub struct CheckIn<Body> {
    pub(crate) nonce: String,
    pub(crate) rank: u32,
    pub(crate) world: u32,
    pub(crate) host: Option<String>,
    /// The first and the last of the ranks that its launcher says are on its host.
    pub(crate) ranks_of_host: Option<(u32, u32)>,
    /// What this exchange is about.
    pub body: Body,
}

/// A value, and the check-ins that have it.
pub(crate) type Subset<'a, Body> = (String, Vec<&'a CheckIn<Body>>);

/// Groups check-ins by their `value`, the largest subset first. Those without one are left out.
pub(crate) fn group_by_value<'a, Body: 'a>(
    check_ins: impl IntoIterator<Item = &'a CheckIn<Body>>,
    value: impl Fn(&CheckIn<Body>) -> Option<String>,
) -> Vec<Subset<'a, Body>> {
    let mut by_value: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for check_in in check_ins {
        if let Some(value) = value(check_in) {
            by_value.entry(value).or_default().push(check_in);
        }
    }
    let mut subsets = Vec::from_iter(by_value);
    subsets.sort_by_key(|(_, members)| (std::cmp::Reverse(members.len()), members[0].rank));
    subsets
}

/// `ranks 0-1 (gpu1)`.
pub(crate) fn describe_ranks<Body>(check_ins: &[&CheckIn<Body>]) -> String {
    let ranks: BTreeSet<_> = check_ins.iter().map(|check_in| Rank(check_in.rank)).collect();
    let hosts = check_ins.iter().filter_map(|check_in| check_in.host.as_deref());
    name_ranks(&Vec::from_iter(ranks)) + &on_hosts(hosts)
}

impl CommError {
    /// Sets the ranks and hosts at fault to those of `check_ins`.
    pub(crate) fn with_senders<Body>(self, check_ins: &[&CheckIn<Body>]) -> Self {
        self.with_ranks(check_ins.iter().map(|check_in| Rank(check_in.rank)))
            .with_hosts(check_ins.iter().filter_map(|check_in| check_in.host.as_deref()))
    }
}

/// Says which ranks have which value of `field`, and blames all but the largest subset.
pub(crate) fn disagreement<Body>(
    field: Message,
    subsets: &[Subset<'_, Body>],
    fix: &str,
) -> CommError {
    let listed = subsets.iter().take(MAX_LISTED);
    let listed = listed.map(|(value, members)| format!("{value} on {}", describe_ranks(members)));
    let values = Vec::from_iter(listed).join("; ");
    let more = if subsets.len() > MAX_LISTED { "; …" } else { "" };
    let minority = Vec::from_iter(subsets.iter().skip(1).flat_map(|(_, members)| members).copied());
    CommError::new(
        CommErrorKind::Disagreement,
        message!("ranks disagree on {}: {values}{more}", field),
    )
    .with_fix(fix)
    .with_senders(&minority)
}

/// The host of each of the `missing` ranks, if all have a neighbour that came.
pub(super) fn hosts_by_neighbours<Body>(
    check_ins: &[CheckIn<Body>],
    missing: &[Rank],
) -> Vec<String> {
    let by_first_rank: BTreeMap<_, _> = check_ins
        .iter()
        .filter_map(|check_in| Some((check_in.ranks_of_host?, check_in.host.as_ref()?)))
        .map(|((first, last), host)| (first, (last, host)))
        .collect();
    let host = |rank: &Rank| {
        let (_, &(last, host)) = by_first_rank.range(..=rank.0).next_back()?;
        (rank.0 <= last).then(|| host.clone())
    };
    missing.iter().map(host).collect::<Option<_>>().unwrap_or_default()
}

/// Checks that all state one world size, and no two the same rank. `check_ins` are in rank order.
pub(super) fn check_ranks<Body>(check_ins: &[CheckIn<Body>], missing: &[Rank]) -> Result<()> {
    let worlds = group_by_value(check_ins, |check_in| Some(check_in.world.to_string()));
    if worlds.len() > 1 {
        let fix = "start every rank with the same world size, and give each job a store of its own";
        return Err(disagreement("`world`".into(), &worlds, fix));
    }

    let by_rank = check_ins.chunk_by(|a, b| a.rank == b.rank);
    let repeated: Vec<_> = by_rank.filter(|claims| claims.len() > 1).collect();
    let Some(most_claims) = repeated.iter().map(|claims| claims.len()).max() else { return Ok(()) };
    let claims: Vec<_> = repeated.iter().copied().flatten().collect();
    let verb = if repeated.len() == 1 { "is" } else { "are" };
    let times = match most_claims {
        2 => "twice".to_owned(),
        _ => format!("by up to {most_claims} processes"),
    };
    let mut cause = format!("{} {verb} claimed {times}", describe_ranks(&claims));
    if !missing.is_empty() {
        cause += &format!(", and {} did not arrive", name_ranks(missing));
    }
    Err(CommError::new(CommErrorKind::Disagreement, cause)
        .with_fix("give each process a rank of its own, and each job a store of its own")
        .with_senders(&claims))
}
