//! Megatron's `RankGenerator`.

use std::collections::BTreeMap;

use anyhow::Result;
use meshplan::Mesh;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{inputs, judge, numbers, same};

#[derive(Deserialize)]
struct Case {
    sizes: BTreeMap<String, u32>,
    order: String,
    rank_offset: u32,
    token: String,
}

pub fn check(recorded: &Value) -> Result<()> {
    let case: Case = inputs(recorded)?;
    let ours = answer(&case);
    // Megatron refuses this pair of axes, though its order defines their groups like any others.
    let ep_with_cp = ["ep", "cp"].iter().all(|&axis| case.sizes.get(axis) > Some(&1));
    match by_definition(&case).filter(|_| ep_with_cp) {
        Some(groups) => same(&ours?, &json!({"groups": groups})),
        None => judge(recorded, ours),
    }
}

fn answer(case: &Case) -> Result<Value> {
    let mesh = Mesh::megatron(&case.order, case.sizes.clone())?.shifted(case.rank_offset)?;
    let view = mesh.view(&case.token, case.token.split('-'))?;
    Ok(json!({"groups": view.groups().map(numbers).collect::<Vec<_>>()}))
}

/// Ranks share a group when their digits agree on every axis outside the token. `None` if the
/// order or token is unsound.
fn by_definition(case: &Case) -> Option<Vec<Vec<u32>>> {
    let order = case.order.split('-').map(|name| Some((name, *case.sizes.get(name)?)));
    let order: Vec<(&str, u32)> = order.collect::<Option<_>>()?;
    let token: Vec<&str> = case.token.split('-').collect();
    let world: u32 = case.sizes.values().product();
    if order.iter().map(|axis| axis.1).product::<u32>() != world
        || !token.iter().all(|&name| case.sizes.contains_key(name))
    {
        return None;
    }
    let mut groups: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
    for rank in 0..world {
        let mut stride = 1;
        let mut first = rank;
        for &(name, size) in &order {
            if token.contains(&name) {
                first -= rank / stride % size * stride;
            }
            stride *= size;
        }
        groups.entry(first).or_default().push(rank + case.rank_offset);
    }
    Some(groups.into_values().collect())
}
