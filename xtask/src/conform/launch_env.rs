//! The variables of real launchers.

use std::collections::BTreeMap;

use anyhow::Result;
use meshplan::Launch;
use serde_json::{Value, json};

use super::{inputs, judge};

pub fn check(case: &Value) -> Result<()> {
    judge(case, answer(inputs(&case["env"])?))
}

fn answer(env: BTreeMap<String, String>) -> Result<Value> {
    let launch = Launch::detect(env)?;
    let mut answer = json!({
        "launcher": launch.launcher().name(),
        "rank": launch.rank().0,
        "world": launch.world(),
    });
    for (field, value) in [
        ("local_rank", launch.local_rank()),
        ("local_world", launch.local_world()),
        ("nodes", launch.nodes()),
        ("node_rank", launch.node_rank()),
    ] {
        if let Some(value) = value {
            answer[field] = json!(value);
        }
    }
    Ok(answer)
}
