//! What a check measured, and what is wrong with it.

use std::collections::BTreeSet;

use super::trial::{Collective, Trial};
use crate::{Axis, Finding, Plan, Rank, Scope, Severity, text};

/// Groups that one finding lists.
const MOST_LISTED: usize = 4;

/// The result of a [`Check`](crate::Check).
#[derive(Clone, Debug, PartialEq)]
pub struct CheckReport {
    pub(super) axes: Vec<AxisCheck>,
    pub(super) min_busbw: f64,
    pub(super) slow_below: f64,
}

/// One axis of a [`CheckReport`].
#[derive(Clone, Debug, PartialEq)]
pub struct AxisCheck {
    name: String,
    size: u32,
    scope: Scope,
    groups: Vec<GroupCheck>,
}

/// One group of an [`AxisCheck`].
#[derive(Clone, Debug, PartialEq)]
pub struct GroupCheck {
    ranks: Vec<Rank>,
    nodes: Vec<u32>,
    /// The first trial that gave wrong values.
    wrong: Option<(Collective, u64)>,
    timings: Vec<Timing>,
}

/// One collective of one group at one size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    collective: Collective,
    bytes: u64,
    members: u32,
    seconds: f64,
}

impl CheckReport {
    /// The mesh's axes, then the views that were checked.
    pub fn axes(&self) -> &[AxisCheck] {
        &self.axes
    }

    /// Wrong values and slow groups. `hosts` has the name of each node, or is empty.
    pub fn findings(&self, hosts: &[String]) -> Vec<Finding> {
        let mut findings = Vec::new();
        for axis in &self.axes {
            let mut report =
                |severity,
                 code,
                 problem: &str,
                 fix,
                 fault: &dyn Fn(&GroupCheck) -> Option<String>| {
                    let faults = axis.groups.iter().filter_map(|group| {
                        Some(format!("{} {}", group.describe(hosts), fault(group)?))
                    });
                    let faults: Vec<_> = faults.collect();
                    let more = if faults.len() > MOST_LISTED { "; …" } else { "" };
                    let message = format!(
                        "on {}, {} of {} {problem}: {}{more}",
                        text::shown(&axis.name),
                        faults.len(),
                        text::counted(axis.groups.len() as u64, "group"),
                        faults[..faults.len().min(MOST_LISTED)].join("; ")
                    );
                    findings.extend(
                        (!faults.is_empty()).then(|| Finding::new(severity, code, message, fix)),
                    );
                };
            report(
                Severity::Error,
                "wrong-data",
                "got wrong values",
                "do not train on these hosts; under NCCL try NCCL_ALGO=\"allgather:^NVLS;reducescatter:^NVLS\" (^NVLS before 2.24), and test their GPUs and links",
                &|group| {
                    group.wrong.map(|(collective, bytes)| {
                        format!("in {} of {bytes} bytes", collective.name())
                    })
                },
            );
            report(
                Severity::Error,
                "low-bandwidth",
                &format!("stayed under {} GB/s", self.min_busbw),
                "run again with NCCL_DEBUG=INFO and give the log to `meshplan doctor`; small sizes never reach the links' speed",
                &|group| {
                    group
                        .busbw_gb_s()
                        .filter(|&busbw| busbw < self.min_busbw)
                        .map(|busbw| format!("at {busbw:.3}"))
                },
            );
            let usual = axis.usual_busbw();
            report(
                Severity::Warning,
                "slow-group",
                "ran much slower than the others",
                "the slowest group sets the pace of a step, so replace its hosts or examine them with `meshplan doctor`",
                &|group| {
                    let (busbw, usual) = (
                        group.busbw_gb_s()?,
                        usual.iter().find(|(nodes, _)| *nodes == group.nodes.len())?.1,
                    );
                    (busbw < self.slow_below * usual)
                        .then(|| format!("at {busbw:.3} GB/s against {usual:.3}"))
                },
            );
        }
        findings
    }
}

impl AxisCheck {
    pub(super) fn measured(plan: &Plan, axis: &Axis, trials: &[Trial]) -> Self {
        let group = |ranks: Vec<Rank>| {
            let outcomes = |trial: &'_ Trial| {
                ranks.iter().map(|rank| trial.outcomes[rank.0 as usize]).collect::<Vec<_>>()
            };
            let wrong =
                trials.iter().find(|trial| outcomes(trial).iter().any(|&(right, _)| !right));
            let timing = |trial: &Trial| Timing {
                collective: trial.collective,
                bytes: trial.bytes,
                members: axis.size(),
                seconds: outcomes(trial).iter().map(|&(_, seconds)| seconds).fold(0.0, f64::max),
            };
            let nodes: BTreeSet<_> =
                ranks.iter().filter_map(|&rank| plan.cluster().node_of(rank).ok()).collect();
            GroupCheck {
                nodes: nodes.into_iter().collect(),
                wrong: wrong.map(|trial| (trial.collective, trial.bytes)),
                timings: trials.iter().filter(|_| axis.size() > 1).map(timing).collect(),
                ranks,
            }
        };
        let groups =
            axis.groups().filter(|_| !trials.is_empty()).map(|members| group(members.to_vec()));
        Self {
            name: axis.name().to_owned(),
            size: axis.size(),
            scope: plan.cluster().scope(axis),
            groups: groups.collect(),
        }
    }

    /// The name of the axis or view.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The ranks in each group.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// How far its groups reach.
    pub fn scope(&self) -> Scope {
        self.scope
    }

    /// Its groups; none if no data moved.
    pub fn groups(&self) -> &[GroupCheck] {
        &self.groups
    }

    /// Whether data moved, and every group got the right values.
    pub fn verified(&self) -> bool {
        !self.groups.is_empty() && self.groups.iter().all(GroupCheck::verified)
    }

    /// The [bus bandwidth](GroupCheck::busbw_gb_s) of the slowest group.
    pub fn busbw_gb_s(&self) -> Option<f64> {
        self.groups.iter().filter_map(GroupCheck::busbw_gb_s).min_by(f64::total_cmp)
    }

    /// The upper median among groups on equally many nodes, which are the ones that compare.
    fn usual_busbw(&self) -> Vec<(usize, f64)> {
        let mut all: Vec<_> = self
            .groups
            .iter()
            .filter_map(|group| Some((group.nodes.len(), group.busbw_gb_s()?)))
            .collect();
        all.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        all.chunk_by(|a, b| a.0 == b.0).map(|siblings| siblings[siblings.len() / 2]).collect()
    }
}

impl GroupCheck {
    /// Its members, in mesh order.
    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    /// The nodes that they are on, ascending.
    pub fn nodes(&self) -> &[u32] {
        &self.nodes
    }

    /// Whether every member got the right values.
    pub fn verified(&self) -> bool {
        self.wrong.is_none()
    }

    /// By size, then by collective; none in a group of one.
    pub fn timings(&self) -> &[Timing] {
        &self.timings
    }

    /// The bus bandwidth of its all-reduce at the largest size.
    pub fn busbw_gb_s(&self) -> Option<f64> {
        self.timings
            .iter()
            .rfind(|timing| timing.collective == Collective::AllReduce)
            .map(Timing::busbw_gb_s)
    }

    fn describe(&self, hosts: &[String]) -> String {
        let names: Vec<_> = self
            .nodes
            .iter()
            .filter_map(|&node| hosts.get(node as usize))
            .map(|host| text::shown(host))
            .collect();
        let place = match names.len() {
            0 => String::new(),
            1..=8 => format!(" ({})", names.join(", ")),
            count => format!(" ({} and {} more)", names[..8].join(", "), count - 8),
        };
        format!("ranks {}{place}", text::ranges(BTreeSet::from_iter(self.ranks.iter().copied())))
    }
}

impl Timing {
    /// `all_gather`, `reduce_scatter`, `all_reduce` or `all_to_all`.
    pub fn collective(&self) -> &'static str {
        self.collective.name()
    }

    /// The bytes of the whole buffer.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The time of one call, on the slowest member.
    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    /// Bus bandwidth in 10^9 bytes a second, as nccl-tests defines it: bytes ÷ seconds, times
    /// (n − 1) ÷ n for n members, and twice that for an all-reduce.
    pub fn busbw_gb_s(&self) -> f64 {
        self.bytes as f64 / self.seconds / 1e9 * self.collective.bus_factor(self.members)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Cluster, Request};

    #[test]
    fn a_slow_group_is_named_with_its_hosts() {
        let hosts = ["a", "b", "c"].map(str::to_owned);
        let cluster = Cluster::from_hosts(["a", "a", "b", "b", "c", "c"]).unwrap();
        let plan = Request::default().resolve(&cluster).unwrap();
        let outcomes = [0.01, 0.01, 0.01, 0.05, 0.0125, 0.01].map(|seconds| (true, seconds));
        let trial =
            |collective| Trial { collective, bytes: 1_000_000_000, outcomes: outcomes.into() };
        let trials = [Collective::AllGather, Collective::AllReduce].map(trial);
        let axis = AxisCheck::measured(&plan, plan.axis("dp_shard").unwrap(), &trials);
        let first = axis.groups[0].timings.iter().map(|timing| timing.busbw_gb_s().round());
        assert!(first.eq([50.0, 100.0]) && axis.busbw_gb_s() == Some(20.0), "{axis:?}");

        let findings =
            CheckReport { axes: vec![axis], min_busbw: 90.0, slow_below: 0.5 }.findings(&hosts);
        assert_eq!(
            findings.iter().map(Finding::message).collect::<Vec<_>>(),
            [
                "on dp_shard, 2 of 3 groups stayed under 90 GB/s: ranks 2-3 (b) at 20.000; ranks 4-5 (c) at 80.000",
                "on dp_shard, 1 of 3 groups ran much slower than the others: ranks 2-3 (b) at 20.000 GB/s against 80.000",
            ]
        );
    }
}
