//! The text of `meshplan plan`: a headline, the picture and the table of axes.

use meshplan::{
    Axis, Plan, Rank,
    text::{counted, shown, shown_axes},
};

use super::{Listing, PlanReport, picture};
use crate::output::{BOLD, columns};

pub(super) fn render(report: &PlanReport) -> String {
    let plan = &report.plan;
    let axes: Vec<_> = shown_axes(plan).collect();
    let views = shown_views(plan, &axes);
    let mut sections = vec![
        headline(plan, &axes),
        picture::render(plan, &axes, report.rank),
        table(plan, &axes, &views, report.rank),
    ];
    sections.extend(report.rank.map(|rank| duties(report, &axes, rank)));
    if report.listing == Listing::All {
        sections.extend(axes.iter().chain(&views).map(|axis| every_group(axis)));
    }
    sections.join("\n")
}

/// The views that the user asked for, or that group the ranks in a new way.
fn shown_views<'a>(plan: &'a Plan, axes: &[&'a Axis]) -> Vec<&'a Axis> {
    let has_experts = plan.axis("ep").is_ok_and(|ep| ep.size() > 1);
    let mut shown: Vec<&Axis> = Vec::new();
    for view in plan.views() {
        let new = view.size() > 1
            && axes.iter().chain(&shown).all(|seen| seen.group_name() != view.group_name());
        let wanted = match view.name() {
            name if plan.added_views().any(|(added, _)| added == name) => true,
            "ep" | "edp_shard" => has_experts,
            "edp" => has_experts && new,
            _ => new,
        };
        if wanted {
            shown.push(view);
        }
    }
    shown
}

fn headline(plan: &Plan, axes: &[&Axis]) -> String {
    let across = |part: fn(&Axis) -> String| {
        axes.iter().map(|axis| part(axis)).collect::<Vec<_>>().join(" × ")
    };
    let cluster = plan.cluster();
    format!(
        "{BOLD}{} mesh{BOLD:#} ({}){}: {} on {}\nfingerprint {}, {}\n",
        across(|axis| axis.size().to_string()),
        across(|axis| shown(axis.name())),
        plan.strategy().map_or(String::new(), |strategy| format!(", {strategy}")),
        counted(cluster.world(), "rank"),
        counted(cluster.nodes(), "node"),
        plan.fingerprint(),
        counted(plan.communicators().len() as u64, "communicator"),
    )
}

fn table(plan: &Plan, axes: &[&Axis], views: &[&Axis], rank: Option<Rank>) -> String {
    let rank = rank.or_else(|| plan.mesh().ranks().next()).unwrap_or(Rank(0));
    let header = ["axis", "size", "scope", "group name", &format!("group of rank {rank}")]
        .map(str::to_owned);
    let row = |axis: &Axis, kind: &str| {
        vec![
            shown(axis.name()) + kind,
            axis.size().to_string(),
            plan.cluster().scope(axis).to_string(),
            axis.group_name().to_string(),
            axis.group(rank).map_or("none".to_owned(), |group| group.to_string()),
        ]
    };
    let rows =
        axes.iter().map(|axis| row(axis, "")).chain(views.iter().map(|view| row(view, " (view)")));
    columns([header.to_vec()].into_iter().chain(rows))
}

/// What a trainer on `rank` needs to know beyond its groups.
fn duties(report: &PlanReport, axes: &[&Axis], rank: Rank) -> String {
    let plan = &report.plan;
    let Ok(coord) = plan.mesh().coord_of(rank) else {
        return format!("rank {rank} is outside the mesh\n");
    };
    let indices = plan.mesh().axes().iter().zip(coord.iter());
    let indices: Vec<_> =
        indices.map(|(axis, index)| format!("{} {index}", shown(axis.name()))).collect();
    let mut rows = vec![(format!("rank {rank}"), indices.join(", "))];
    if let Some(launch) = report.launch.as_ref().filter(|launch| launch.rank() == rank) {
        let device = launch.device().map_or(String::new(), |ordinal| format!(", device {ordinal}"));
        rows.push(("launcher".to_owned(), format!("{}{device}", launch.launcher())));
    }
    if let Ok((dp, index)) = plan.axis("dp").and_then(|dp| Ok((dp, dp.index(rank)?))) {
        rows.push(("data loader".to_owned(), format!("rank {index} of {}", dp.size())));
    }
    if let Some(pp) = plan.axis("pp").ok().filter(|pp| pp.size() > 1) {
        let name =
            |peer: Option<Rank>| peer.map_or("none".to_owned(), |peer| format!("rank {peer}"));
        let (previous, next) = (pp.previous(rank).ok().flatten(), pp.next(rank).ok().flatten());
        rows.push((
            "pipeline".to_owned(),
            format!("previous {}, next {}", name(previous), name(next)),
        ));
    }
    // The table hides a view that repeats an axis, so such a view goes by the axis's name.
    let name = |view: &Axis| {
        axes.iter()
            .find(|axis| axis.group_name() == view.group_name())
            .map_or(view.name(), |axis| axis.name())
            .to_owned()
    };
    let dense = plan.dense_gradients().ok();
    let expert = plan.expert_gradients().ok().filter(|&expert| Some(expert) != dense);
    for (kind, groups) in [("gradients", dense), ("expert gradients", expert)] {
        let Some(groups) = groups else { continue };
        let steps = [("reduce-scatter", groups.scatter()), ("all-reduce", groups.replicas())];
        let steps = steps.into_iter().filter(|(_, axis)| axis.size() > 1);
        let steps: Vec<_> = steps
            .map(|(step, axis)| format!("{step} over {} ({} ranks)", name(axis), axis.size()))
            .collect();
        rows.push((
            kind.to_owned(),
            if steps.is_empty() { "stay on this rank".to_owned() } else { steps.join(", then ") },
        ));
    }
    columns(rows.into_iter().map(|(name, value)| vec![name, value]))
}

fn every_group(axis: &Axis) -> String {
    let mut text = format!("{BOLD}{}{BOLD:#}\n", shown(axis.name()));
    for group in axis.groups() {
        text.push(' ');
        group.iter().for_each(|rank| text.extend([" ", &rank.to_string()]));
        text.push('\n');
    }
    text
}
