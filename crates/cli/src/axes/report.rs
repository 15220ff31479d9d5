//! The text and JSON of `meshplan axes`.

use meshplan::{
    AxisMap, Decision, Placement, Rank, Reshard, Shard, Sharding, Spec,
    text::{counted, shown},
};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::output::{BOLD, Report, columns};

const MOST_SHARDS_AS_TEXT: usize = 16;
const MOST_SHARDS_AS_JSON: usize = 4096;

pub(super) struct AxesReport {
    pub map: AxisMap,
    pub spec: Spec,
    pub constraint: Option<Spec>,
    pub has_manual_axes: bool,
    pub decisions: Vec<Decision>,
    pub sharding: Option<Sharding>,
    pub rank: Option<Rank>,
    pub reshard: Option<Reshard>,
    pub element_bytes: usize,
}

#[derive(Serialize)]
struct AxesJson<'a> {
    #[serde(serialize_with = "in_rule_order")]
    map: &'a AxisMap,
    #[serde(flatten)]
    rest: Value,
}

fn in_rule_order<S: Serializer>(map: &&AxisMap, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(map.entries())
}

fn axes_by_dim(spec: &Spec) -> Vec<Vec<&str>> {
    (0..spec.dims()).map(|dim| spec.axes_of(dim).map(|axis| axis.name()).collect()).collect()
}

fn joined<'a>(axes: impl IntoIterator<Item = &'a str>) -> String {
    let axes: Vec<_> = axes.into_iter().map(shown).collect();
    if axes.is_empty() { "replicated".to_owned() } else { axes.join("+") }
}

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    columns([header.map(str::to_owned)].into_iter().chain(rows).map(Vec::from))
}

impl AxesReport {
    /// The chosen rank's shard, or the first `most`, each with its rank and its owner.
    fn shards(&self, most: usize) -> Vec<(Rank, Shard, Rank)> {
        let Some(sharding) = &self.sharding else { return Vec::new() };
        let ranks = self
            .rank
            .map_or_else(|| self.spec.mesh().ranks().take(most).collect(), |rank| vec![rank]);
        ranks
            .into_iter()
            .filter_map(|rank| Some((rank, sharding.shard(rank).ok()?, sharding.owner(rank).ok()?)))
            .collect()
    }

    fn shards_left_out(&self, most: usize) -> u32 {
        if self.rank.is_some() { 0 } else { self.spec.mesh().size().saturating_sub(most as u32) }
    }

    fn map_text(&self) -> String {
        let mesh = self.spec.mesh();
        let headline =
            if mesh.axes().is_empty() { "no mesh axes".to_owned() } else { format!("mesh {mesh}") };
        if self.map.entries().next().is_none() {
            let why = if self.map.is_empty() { "the map is empty" } else { "there are no rules" };
            return format!("{BOLD}{headline}{BOLD:#}\n{why}, so every dim is replicated\n");
        }
        let rows = self
            .map
            .entries()
            .map(|(logical, axes)| [shown(logical), joined(axes.iter().map(String::as_str))]);
        format!("{BOLD}{headline}{BOLD:#}\n{}", table(["logical axis", "first choice"], rows))
    }

    fn spec_text(&self) -> String {
        let constraint = match &self.constraint {
            _ if !self.has_manual_axes => String::new(),
            Some(constraint) => format!(", constraint {constraint}"),
            None => ", no constraint".to_owned(),
        };
        let rows = self.decisions.iter().zip(axes_by_dim(&self.spec)).enumerate().map(
            |(dim, (decision, axes))| {
                [
                    dim.to_string(),
                    decision.logical().map_or("_".to_owned(), shown),
                    joined(axes),
                    decision.to_string(),
                ]
            },
        );
        format!(
            "{BOLD}spec {}{BOLD:#}{constraint}\n{}",
            self.spec,
            table(["dim", "name", "mesh axes", "why"], rows)
        )
    }

    fn shards_text(&self) -> String {
        let rows = self.shards(MOST_SHARDS_AS_TEXT).into_iter();
        let rows = rows.map(|(rank, shard, owner)| {
            [
                rank.to_string(),
                format!("{:?}", shard.shape()),
                format!("{:?}", shard.offset()),
                owner.to_string(),
            ]
        });
        let rest = match self.shards_left_out(MOST_SHARDS_AS_TEXT) {
            0 => String::new(),
            more => format!("… {}; choose one with --rank\n", counted(more, "more rank")),
        };
        table(["rank", "shape", "offset", "owner"], rows) + &rest
    }

    fn reshard_text(&self, reshard: &Reshard) -> String {
        let headline = format!(
            "{BOLD}reshard to {}{BOLD:#}: a rank sends at most {} bytes\n",
            reshard.target().spec(),
            reshard.bytes_sent(self.element_bytes)
        );
        let rows = reshard.steps().iter().map(|step| {
            [
                step.kind().to_string(),
                shown(step.axis().name()),
                step.bytes_sent(self.element_bytes).to_string(),
                step.after().spec().to_string(),
            ]
        });
        if reshard.steps().is_empty() {
            headline
        } else {
            headline + &table(["step", "axis", "bytes", "gives"], rows)
        }
    }
}

impl Report for AxesReport {
    fn text(&self) -> String {
        let mut sections = vec![self.map_text()];
        sections.extend((!self.decisions.is_empty()).then(|| self.spec_text()));
        sections.extend(self.sharding.is_some().then(|| self.shards_text()));
        sections.extend(self.reshard.as_ref().map(|reshard| self.reshard_text(reshard)));
        sections.join("\n")
    }

    fn json(&self) -> impl Serialize {
        let placement = |placement: &Placement| match placement {
            Placement::Shard(dim) => format!("S{dim}"),
            Placement::Partial => "P".to_owned(),
            _ => "R".to_owned(),
        };
        let decision = |decision: &Decision| json!({"name": decision.logical(), "rule": decision.winner().map(|rule| rule.number()), "why": decision.to_string()});
        let shard = |(rank, shard, owner): (Rank, Shard, Rank)| json!({"rank": rank.0, "shape": shard.shape(), "offset": shard.offset(), "owner": owner.0});
        let listed = self.sharding.is_some() && self.shards_left_out(MOST_SHARDS_AS_JSON) == 0;
        let steps = |reshard: &Reshard| {
            Vec::from_iter(reshard.steps().iter().map(|step| {
                json!({"kind": step.kind().to_string(), "axis": step.axis().name(), "bytes": step.bytes_sent(self.element_bytes), "spec": axes_by_dim(step.after().spec())})
            }))
        };
        let rest = json!({
            "spec": axes_by_dim(&self.spec),
            "constraint": self.constraint.as_ref().map(axes_by_dim),
            "placements": self.spec.placements().ok().map(|all| Vec::from_iter(all.iter().map(placement))),
            "decisions": Vec::from_iter(self.decisions.iter().map(decision)),
            "shards": listed.then(|| Vec::from_iter(self.shards(MOST_SHARDS_AS_JSON).into_iter().map(shard))),
            "steps": self.reshard.as_ref().map(steps),
        });
        AxesJson { map: &self.map, rest }
    }
}
