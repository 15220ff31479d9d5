//! DTensor's `redistribute`. The steps may differ; the bytes sent must not be more.

use anyhow::{Context, Result, bail, ensure};
use meshplan::{Placement, Reshard, Sharding, Spec};
use serde::Deserialize;
use serde_json::Value;

use super::{inputs, shards::unnamed_mesh};

#[derive(Deserialize)]
struct Case {
    mesh_shape: Vec<u32>,
    shape: Vec<usize>,
    src: Vec<String>,
    dst: Vec<String>,
    expect: Option<Expected>,
}

#[derive(Deserialize)]
struct Expected {
    steps: Vec<Step>,
}

#[derive(Deserialize)]
struct Step {
    kind: String,
    mesh_dim: usize,
    input_elements: u64,
}

pub fn check(case: &Value) -> Result<()> {
    let (ours, theirs) = elements_sent(case)?;
    ensure!(
        theirs.is_none_or(|theirs| ours <= theirs),
        "we send {ours} elements, and the peer {theirs:?}"
    );
    Ok(())
}

pub fn summary(cases: &[Value]) -> String {
    let pairs = cases.iter().filter_map(|case| elements_sent(case).ok());
    let pairs: Vec<(u64, u64)> = pairs.filter_map(|(ours, theirs)| Some((ours, theirs?))).collect();
    let fewer = pairs.iter().filter(|(ours, theirs)| ours < theirs).count();
    let ours: u64 = pairs.iter().map(|(ours, _)| ours).sum();
    let theirs: u64 = pairs.iter().map(|(_, theirs)| theirs).sum();
    format!(
        "fewer bytes than the peer in {fewer} of the {} cases that it accepts; {ours} elements \
         against {theirs} in all",
        pairs.len()
    )
}

/// Ours, and the peer's unless it refuses.
fn elements_sent(case: &Value) -> Result<(u64, Option<u64>)> {
    let case: Case = inputs(case)?;
    let mesh = unnamed_mesh(&case.mesh_shape)?;
    let sharding = |placements: &[String]| {
        let placements: Vec<_> =
            placements.iter().map(|text| placement(text)).collect::<Result<_>>()?;
        anyhow::Ok(Sharding::new(&Spec::from_placements(&mesh, &placements)?, &case.shape)?)
    };
    let ours = Reshard::new(&sharding(&case.src)?, &sharding(&case.dst)?)?.bytes_sent(1);
    let Some(expected) = &case.expect else {
        let becomes_partial =
            case.src.iter().zip(&case.dst).any(|(from, to)| from == "R" && to == "P");
        ensure!(becomes_partial, "the peer refuses, and not because a replica becomes partial");
        return Ok((ours, None));
    };
    let sent = |step: &Step| {
        let members = u64::from(*case.mesh_shape.get(step.mesh_dim).context("no such mesh dim")?);
        let to_others = step.input_elements * (members - 1);
        Ok(match step.kind.as_str() {
            "all_gather" => to_others,
            "reduce_scatter" | "all_to_all" => to_others.div_ceil(members),
            "all_reduce" => (2 * to_others).div_ceil(members),
            other => bail!("unknown step {other}"),
        })
    };
    Ok((ours, Some(expected.steps.iter().map(sent).sum::<Result<u64>>()?)))
}

fn placement(text: &str) -> Result<Placement> {
    Ok(match text {
        "R" => Placement::Replicate,
        "P" => Placement::Partial,
        _ => Placement::Shard(text.strip_prefix('S').context("unknown placement")?.parse()?),
    })
}
