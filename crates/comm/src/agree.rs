//! What ranks must have in common before any of them splits a communicator.

use std::collections::HashSet;

use mesh::{Plan, Rank, text};
use serde::{Deserialize, Serialize};

use crate::{
    CommError, CommErrorKind,
    error::Result,
    meeting::{Card, camps, differs, placed},
};

/// Named values, in the order in which a difference is best explained.
pub(crate) type Fields = Vec<(String, String)>;

/// What one rank brings to the meeting.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub fields: Fields,
    /// The device's identity, which no other rank may have.
    pub device: Option<String>,
    /// Why this rank cannot go on.
    pub problem: Option<CommError>,
}

/// Degrees come before the sizes derived from them, and the fingerprint catches all the rest.
pub(crate) fn plan_fields(plan: &Plan) -> Fields {
    let strategy = plan.strategy().map_or("none", |strategy| strategy.name());
    let mut fields = vec![("strategy".to_owned(), strategy.to_owned())];
    if plan.strategy().is_some() {
        let degrees =
            [("pp", "pp"), ("cp", "cp"), ("tp", "tp"), ("ep", "ep"), ("shard", "dp_shard")];
        let size = |axis| plan.axis(axis).map_or(0, |axis| axis.size()).to_string();
        fields.extend(degrees.map(|(key, axis)| (key.to_owned(), size(axis))));
    }
    let list = |items: Vec<String>| format!("[{}]", items.join(", "));
    let communicators = plan.communicators().iter().map(|planned| text::shown(planned.name()));
    let groups = plan.mesh().axes().iter().filter(|axis| axis.size() > 1);
    let groups = groups.map(|axis| format!("{} {}", text::shown(axis.name()), axis.group_name()));
    let rest = [
        ("axes", plan.mesh().to_string()),
        ("placement", list(groups.collect())),
        ("communicators", list(communicators.collect())),
        ("fingerprint", plan.fingerprint().to_string()),
    ];
    fields.extend(rest.map(|(key, value)| (key.to_owned(), value)));
    fields
}

pub(crate) fn object(cards: &[Card<Hello>]) -> Result<()> {
    if let Some((card, problem)) =
        cards.iter().find_map(|card| Some((card, card.body.problem.clone()?)))
    {
        return Err(problem.noting(&format!("on {}", placed(&[card]))).blaming([Rank(card.rank)]));
    }
    let mut seen = HashSet::new();
    let fields = cards.iter().flat_map(|card| &card.body.fields);
    for (field, _) in fields.filter(|(field, _)| seen.insert(field)) {
        let camps = camps(cards, |card| {
            let found = card.body.fields.iter().find(|(other, _)| other == field);
            Some(found.map_or("unset", |(_, value)| value).to_owned())
        });
        if camps.len() > 1 {
            return Err(differs(field, &camps, fix_for(field)));
        }
    }
    match camps(cards, |card| card.body.device.clone()).first() {
        Some((device, sharers)) if sharers.len() > 1 => {
            let message =
                format!("{} use one device ({device}); give each rank its own", placed(sharers));
            let ranks = sharers.iter().map(|card| Rank(card.rank));
            Err(CommError::new(CommErrorKind::Disagreement, message).blaming(ranks))
        }
        _ => Ok(()),
    }
}

fn fix_for(field: &str) -> &'static str {
    match field {
        "placement" => {
            "these are the axes' group names; give every rank the same hosts in the same order"
        }
        "process" => "the threads back end keeps to one process",
        "backend" => {
            "give every rank the same back end, and check that each has its GPU and libraries"
        }
        "NCCL version" => "install one NCCL everywhere, or name it in MESHPLAN_NCCL_LIBRARY",
        _ if field.starts_with("NCCL_") => "export the same value on every rank",
        _ => "give every rank the same plan and options",
    }
}
