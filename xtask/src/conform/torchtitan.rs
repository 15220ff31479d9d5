//! torchtitan's parallel dims.

use anyhow::Result;
use meshplan::{Cluster, Rank, Request, Strategy};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{inputs, judge, numbers};

#[derive(Deserialize)]
struct Case {
    world: u32,
    rank: u32,
    pp: i64,
    dp_replicate: i64,
    dp_shard: i64,
    cp: i64,
    tp: i64,
    ep: i64,
}

/// In the order that torchtitan lists the active ones.
const AXES: [&str; 10] =
    ["pp", "dp_replicate", "dp_shard", "cp", "tp", "dp", "loss", "ep", "edp_shard", "dp_shard_cp"];

pub fn check(case: &Value) -> Result<()> {
    judge(case, answer(&inputs(case)?))
}

fn answer(case: &Case) -> Result<Value> {
    let mut request = Request::new(Strategy::Hybrid)
        .pp(case.pp.try_into()?)
        .replicate(case.dp_replicate.try_into()?)
        .cp(case.cp.try_into()?)
        .tp(case.tp.try_into()?)
        .ep(case.ep.try_into()?);
    if case.dp_shard != -1 {
        request = request.shard(case.dp_shard.try_into()?);
    }
    let plan = request.resolve(&Cluster::builder().world(case.world).nodes(1).build()?)?;

    let mut active = Vec::new();
    let mut groups = Map::new();
    for name in AXES {
        let axis = plan.axis(name)?;
        groups.insert(name.to_owned(), json!(numbers(axis.group(Rank(case.rank))?)));
        let is_active = match name {
            "dp_shard" => true,
            "edp_shard" => plan.axis("ep")?.size() > 1,
            "dp_shard_cp" => false,
            _ => axis.size() > 1,
        };
        active.extend(is_active.then_some(name));
    }
    Ok(json!({"dp_shard": plan.axis("dp_shard")?.size(), "active": active, "groups": groups}))
}
