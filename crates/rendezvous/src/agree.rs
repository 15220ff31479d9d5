//! What ranks must have in common before any of them splits a communicator.

use std::{collections::HashSet, time::Duration};

use mesh::Plan;
use serde::{Deserialize, Serialize};
use util::{Message, key, text};

use crate::{
    BuildError, CheckIn, CommError, CommErrorKind, Participant, Phase, Result,
    exchange::{describe_ranks, disagreement, group_by_value},
    name_ranks, on_hosts,
    tcp::StandbyAddress,
};

/// How long a rank that cannot go on waits to tell the others why.
pub(crate) const WITHDRAW_DEADLINE: Duration = Duration::from_secs(2);

/// Something that must be the same on every rank.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Field {
    /// A key of the job file.
    Setting(String),
    /// Another part of the plan or of the options.
    Property(String),
    /// An environment variable.
    Variable(String),
    /// The version of the library with this name.
    Version(String),
    /// Which ranks form each axis's groups.
    Placement,
    /// What moves the data.
    Backend,
    /// The process, where ranks are threads.
    Process,
}

impl Field {
    /// A [`Field::Property`].
    pub fn property(name: &str) -> Self {
        Self::Property(name.to_owned())
    }

    fn label(&self) -> Message {
        match self {
            Self::Setting(name) => key(name.clone()).into(),
            Self::Backend => key("backend").into(),
            Self::Property(name) | Self::Variable(name) => format!("`{name}`").into(),
            Self::Version(library) => format!("`{library} version`").into(),
            Self::Placement => "`placement`".into(),
            Self::Process => "`process`".into(),
        }
    }

    fn fix(&self) -> &'static str {
        match self {
            Self::Setting(_) | Self::Property(_) => "give every rank the same plan and options",
            Self::Variable(_) => "export the same value on every rank",
            Self::Version(_) => {
                "install one version on every host, and check which copy each rank loads"
            }
            Self::Placement => {
                "these are the axes' group names, so give every rank the same hosts in the same order"
            }
            Self::Backend => {
                "give every rank the same back end, and check that each has its GPU and libraries"
            }
            Self::Process => "the threads back end keeps to one process",
        }
    }
}

/// Fields with their values. The first that differs is reported, so the most telling come first.
pub type Fields = Vec<(Field, String)>;

/// What one rank sends to the agreement.
#[derive(Default, Serialize, Deserialize)]
pub struct Proposal {
    /// What must be the same on every rank.
    pub fields: Fields,
    /// The device's identity, which no other rank may have.
    pub device: Option<String>,
    /// Where this rank's standby store is, if it keeps one.
    pub standby: Option<StandbyAddress>,
    /// Why this rank cannot go on.
    pub problem: Option<CommError>,
}

/// Degrees come before the sizes derived from them, and the fingerprint catches all the rest.
pub fn plan_fields(plan: &Plan) -> Fields {
    let setting = |name: &str| Field::Setting(name.to_owned());
    let strategy = plan.strategy().map_or("none", |strategy| strategy.name());
    let mut fields = vec![(setting("strategy"), strategy.to_owned())];
    if plan.strategy().is_some() {
        let degrees =
            [("pp", "pp"), ("cp", "cp"), ("tp", "tp"), ("ep", "ep"), ("shard", "dp_shard")];
        for (name, axis) in degrees {
            fields.push((setting(name), plan.axis(axis).map_or(0, |axis| axis.size()).to_string()));
        }
    }
    let list = |items: Vec<String>| format!("[{}]", items.join(", "));
    let communicators = plan.communicators().iter().map(|planned| text::shown(planned.name()));
    let groups = plan.mesh().axes().iter().filter(|axis| axis.size() > 1);
    let groups = groups.map(|axis| format!("{} {}", text::shown(axis.name()), axis.group_name()));
    fields.extend([
        (Field::property("axes"), plan.mesh().to_string()),
        (Field::Placement, list(groups.collect())),
        (Field::property("communicators"), list(communicators.collect())),
        (Field::property("fingerprint"), plan.fingerprint().to_string()),
    ]);
    fields
}

/// The leader's check of all proposals: no rank has a problem, all fields are equal, and no two
/// ranks share a device.
pub fn validate(check_ins: &[CheckIn<Proposal>]) -> Result<()> {
    for check_in in check_ins {
        if let Some(problem) = check_in.body.problem.clone() {
            let place = format!("on {}", describe_ranks(&[check_in]));
            return Err(problem.with_note(&place).with_senders(&[check_in]));
        }
    }
    let mut seen = HashSet::new();
    let fields = check_ins.iter().flat_map(|check_in| &check_in.body.fields);
    for (field, _) in fields.filter(|(field, _)| seen.insert(field)) {
        let subsets = group_by_value(check_ins, |check_in| {
            let found = check_in.body.fields.iter().find(|(other, _)| other == field);
            Some(found.map_or("unset", |(_, value)| value).to_owned())
        });
        if subsets.len() > 1 {
            return Err(disagreement(field.label(), &subsets, field.fix()));
        }
    }
    match group_by_value(check_ins, |check_in| check_in.body.device.clone()).first() {
        Some((device, sharers)) if sharers.len() > 1 => {
            let cause = format!("{} use one device ({device})", describe_ranks(sharers));
            Err(CommError::new(CommErrorKind::Disagreement, cause)
                .with_fix("give each rank its own")
                .with_senders(sharers))
        }
        _ => Ok(()),
    }
}

impl Participant {
    /// An exchange whose only answer is that the proposals are [valid](validate).
    pub async fn compare(
        &self,
        phase: Phase,
        proposal: Proposal,
        deadline: Duration,
    ) -> Result<()> {
        self.exchange(phase, deadline).run(proposal, validate, async |_, _| Ok(())).await
    }

    /// Takes part in the agreement only to say why this rank cannot go on.
    pub async fn withdraw(&self, problem: &CommError, deadline: Duration) {
        let host = self.host.as_deref();
        let place = format!("on {}{}", name_ranks(&[self.rank]), on_hosts(host));
        let placed = problem.clone().with_note(&place).with_ranks([self.rank]).with_hosts(host);
        if !self.exchange(Phase::Agree, deadline).fail(placed).await {
            let proposal = Proposal { problem: Some(problem.clone()), ..Proposal::default() };
            let _ = self.compare(Phase::Agree, proposal, deadline.min(WITHDRAW_DEADLINE)).await;
        }
    }
}
