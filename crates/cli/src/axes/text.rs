//! The text of `meshplan axes`: the map, then a tensor's spec, its shards and the reshard steps.

use meshplan::{AxisMap, Mesh, Rank, Reshard, Sharding, report::AxesSummary};
use util::text::{counted, shown};

use super::Args;
use crate::{
    output::BOLD,
    table::{paragraphs, table},
};

const MAX_SHARDS_SHOWN: u32 = 16;

pub fn render(summary: &AxesSummary, args: &Args) -> String {
    let mut sections = vec![map(summary.spec().mesh(), summary.map())];
    if !summary.decisions().is_empty() {
        sections.push(spec(summary, !args.manual.is_empty()));
    }
    if let Some(sharding) = summary.sharding() {
        sections.push(shards(sharding, args.rank));
    }
    if let Some(reshard) = summary.reshard() {
        sections.push(steps(reshard, args.element_bytes.into()));
    }
    paragraphs(sections)
}

/// `a+b`.
fn joined<'a>(axes: impl IntoIterator<Item = &'a str>) -> String {
    let axes: Vec<String> = axes.into_iter().map(shown).collect();
    if axes.is_empty() { "replicated".to_owned() } else { axes.join("+") }
}

fn map(mesh: &Mesh, map: &AxisMap) -> String {
    let headline =
        if mesh.axes().is_empty() { "no mesh axes".to_owned() } else { format!("mesh {mesh}") };
    if map.entries().next().is_none() {
        let why = if map.is_empty() { "the map is empty" } else { "there are no rules" };
        return format!("{BOLD}{headline}{BOLD:#}\n{why}, so every dim is replicated\n");
    }
    let rows = map
        .entries()
        .map(|(logical, axes)| [shown(logical), joined(axes.iter().map(String::as_str))]);
    format!("{BOLD}{headline}{BOLD:#}\n{}", table(&["logical axis", "first choice"], rows))
}

fn spec(summary: &AxesSummary, has_manual_axes: bool) -> String {
    let spec = summary.spec();
    let constraint = match summary.constraint() {
        _ if !has_manual_axes => String::new(),
        Some(constraint) => format!(", constraint {constraint}"),
        None => ", no constraint".to_owned(),
    };
    let rows = summary.decisions().iter().enumerate().map(|(dim, decision)| {
        [
            dim.to_string(),
            decision.logical().map_or("_".to_owned(), shown),
            joined(spec.axes_of(dim).map(|axis| axis.name())),
            decision.to_string(),
        ]
    });
    let rows = table(&["dim", "name", "mesh axes", "why"], rows);
    format!("{BOLD}spec {spec}{BOLD:#}{constraint}\n{rows}")
}

/// The shard of the `chosen` rank, or those of the first ranks.
fn shards(sharding: &Sharding, chosen: Option<Rank>) -> String {
    let mesh = sharding.spec().mesh();
    let ranks = match chosen {
        Some(rank) => vec![rank],
        None => mesh.ranks().take(MAX_SHARDS_SHOWN as usize).collect(),
    };
    let row = |rank: Rank| {
        let shard = sharding.shard(rank).ok()?;
        Some([
            rank.to_string(),
            format!("{:?}", shard.shape()),
            format!("{:?}", shard.offset()),
            sharding.owner(rank).ok()?.to_string(),
        ])
    };
    let mut text = table(&["rank", "shape", "offset", "owner"], ranks.into_iter().filter_map(row));
    if chosen.is_none() && mesh.size() > MAX_SHARDS_SHOWN {
        let more = counted(mesh.size() - MAX_SHARDS_SHOWN, "more rank");
        text += &format!("… {more}; choose one with --rank\n");
    }
    text
}

fn steps(reshard: &Reshard, element_bytes: usize) -> String {
    let headline = format!(
        "{BOLD}reshard to {}{BOLD:#}: a rank sends at most {} bytes\n",
        reshard.target().spec(),
        reshard.bytes_sent(element_bytes)
    );
    if reshard.steps().is_empty() {
        return headline;
    }
    let rows = reshard.steps().iter().map(|step| {
        [
            step.kind().to_string(),
            shown(step.axis().name()),
            step.bytes_sent(element_bytes).to_string(),
            step.after().spec().to_string(),
        ]
    });
    headline + &table(&["step", "axis", "bytes", "gives"], rows)
}
