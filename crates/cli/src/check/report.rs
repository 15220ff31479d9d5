//! The output of `meshplan check`.

use bytesize::ByteSize;
use meshplan::{AxisCheck, CheckReport, GroupCheck, Plan, text};
use serde::Serialize;
use serde_json::json;

use crate::{
    output::{BOLD, Report, columns},
    ranks::{Choice, Run},
};

/// Beyond this many, the text has only an axis's slowest groups.
const MOST_GROUPS_SHOWN: usize = 8;
const MOST_HOSTS_SHOWN: usize = 4;

pub struct Checked<'a> {
    /// `None` if the run failed before it had a plan.
    pub check: Option<CheckReport>,
    pub run: &'a Run,
}

impl Checked<'_> {
    fn axes(&self) -> &[AxisCheck] {
        self.check.as_ref().map_or(&[], CheckReport::axes)
    }

    fn is_view(&self, axis: &AxisCheck) -> bool {
        self.run.plan.iter().flat_map(Plan::views).any(|view| view.name() == axis.name())
    }

    fn hosts(&self, group: &GroupCheck) -> Vec<&str> {
        group
            .nodes()
            .iter()
            .filter_map(|&node| Some(self.run.hosts.get(node as usize)?.as_str()))
            .collect()
    }

    /// Each group's bus bandwidth: a column for each collective, and a row for each size.
    fn groups_text(&self, axis: &AxisCheck) -> Option<String> {
        let mut groups: Vec<_> = axis.groups().iter().collect();
        let first_size = groups.first()?.timings().first()?.collective();
        let each_size = 1 + groups[0].timings()[1..]
            .iter()
            .take_while(|timing| timing.collective() != first_size)
            .count();
        let mut title =
            format!("{BOLD}{}{BOLD:#}, bus bandwidth in GB/s", text::shown(axis.name()));
        if groups.len() > MOST_GROUPS_SHOWN {
            title += &format!(" (the slowest {MOST_GROUPS_SHOWN} of {} groups)", groups.len());
            groups.sort_by(|a, b| {
                a.busbw_gb_s().partial_cmp(&b.busbw_gb_s()).unwrap_or(std::cmp::Ordering::Equal)
            });
            groups.truncate(MOST_GROUPS_SHOWN);
        }
        let collectives = groups[0].timings()[..each_size].iter().map(|timing| timing.collective());
        let mut rows = vec![
            ["ranks", "hosts", "size"]
                .into_iter()
                .chain(collectives)
                .map(str::to_owned)
                .collect::<Vec<_>>(),
        ];
        for group in groups {
            let mut hosts: Vec<_> = self.hosts(group).into_iter().map(text::shown).collect();
            if hosts.len() > MOST_HOSTS_SHOWN {
                hosts.splice(MOST_HOSTS_SHOWN - 2..hosts.len() - 1, ["…".to_owned()]);
            }
            let mut names = [text::ranges(group.ranks().iter().copied()), hosts.join(", ")];
            for timings in group.timings().chunks(each_size) {
                let figures = timings.iter().map(|timing| figure(timing.busbw_gb_s()));
                rows.push(
                    std::mem::take(&mut names)
                        .into_iter()
                        .chain([ByteSize(timings[0].bytes()).to_string()])
                        .chain(figures)
                        .collect(),
                );
            }
        }
        Some(format!("\n{title}\n{}", columns(rows)))
    }
}

fn figure(gb_s: f64) -> String {
    format!(
        "{gb_s:.*}",
        if gb_s < 1.0 {
            3
        } else if gb_s < 100.0 {
            2
        } else {
            0
        }
    )
}

impl Report for Checked<'_> {
    fn text(&self) -> String {
        let Run { backend, launch, plan, nccl_version, .. } = self.run;
        let Some(plan) = plan else {
            return format!("the {} did not meet\n", text::counted(launch.world(), "rank"));
        };
        let over = match (backend, nccl_version) {
            (Choice::Threads, _) => {
                "on threads: the nodes are pretend, and the speeds are this machine's memory"
                    .to_owned()
            }
            (Choice::None, _) => "with no back end".to_owned(),
            (_, Some(version)) => format!("on NCCL {version}"),
            _ => "on MPI, in host memory".to_owned(),
        };
        let cluster = plan.cluster();
        let in_use = || text::shown_axes(plan).map(|axis| (axis.name(), axis.size()));
        let is_shown =
            |axis: &&AxisCheck| self.is_view(axis) || in_use().any(|(name, _)| name == axis.name());
        let title = format!(
            "{BOLD}{}{BOLD:#}: {} on {}\nchecked {over}\n\n",
            text::factors(in_use()),
            text::counted(cluster.world(), "rank"),
            text::counted(cluster.nodes(), "node")
        );
        let row = |axis: &AxisCheck| {
            let verdict = match (axis.groups(), axis.verified()) {
                ([], _) => "not checked",
                (_, true) => "verified",
                (_, false) => "WRONG",
            };
            vec![
                text::shown(axis.name()),
                axis.size().to_string(),
                axis.scope().to_string(),
                verdict.to_owned(),
                axis.busbw_gb_s().map_or("-".to_owned(), figure),
            ]
        };
        let header = ["axis", "size", "scope", "values", "slowest all_reduce, GB/s"]
            .map(str::to_owned)
            .to_vec();
        let groups: String = self.axes().iter().filter_map(|axis| self.groups_text(axis)).collect();
        title
            + &columns([header].into_iter().chain(self.axes().iter().filter(is_shown).map(row)))
            + &groups
    }

    fn json(&self) -> impl Serialize {
        let group = |group: &GroupCheck| {
            let timings = group.timings().iter().map(|timing| {
                json!({"collective": timing.collective(), "bytes": timing.bytes(), "seconds": timing.seconds(), "busbw_gb_s": timing.busbw_gb_s()})
            });
            json!({
                "ranks": group.ranks().iter().map(|rank| rank.0).collect::<Vec<_>>(),
                "hosts": self.hosts(group),
                "verified": group.verified(),
                "busbw_gb_s": group.busbw_gb_s(),
                "timings": timings.collect::<Vec<_>>(),
            })
        };
        let plan = self.run.plan.as_ref();
        let axis = |axis: &AxisCheck| {
            json!({
                "name": axis.name(),
                "size": axis.size(),
                "scope": axis.scope().to_string(),
                "is_view": self.is_view(axis),
                "verified": axis.verified(),
                "busbw_gb_s": axis.busbw_gb_s(),
                "groups": axis.groups().iter().map(group).collect::<Vec<_>>(),
            })
        };
        json!({
            "backend": self.run.backend.name(),
            "launcher": self.run.launch.launcher().name(),
            "nccl_version": self.run.nccl_version.map(|version| version.to_string()),
            "fingerprint": plan.map(|plan| plan.fingerprint().to_string()),
            "cluster": plan.map(|plan| json!({"world": plan.cluster().world(), "nodes": plan.cluster().nodes(), "hosts": self.run.hosts})),
            "axes": self.axes().iter().map(axis).collect::<Vec<_>>(),
        })
    }
}
