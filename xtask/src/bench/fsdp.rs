//! What the sharding engine adds to a training step.

use anyhow::Result;

use super::{Row, time};
use crate::shell;

pub(super) fn rows() -> Result<Vec<Row>> {
    let printed = shell::read(&mut shell::cargo("bench -p meshplan-fsdp --bench steps"))?;
    let figure = |name| super::figure_in(&printed, name);
    let row = |what: &str, nanos, target: String, met| Row {
        what: what.to_owned(),
        measured: time(nanos),
        target,
        met,
    };
    let plain = figure("plain")?;
    let engine = figure("engine")?;
    let processes = figure("processes")?;
    let ranks = figure("ranks")?;
    let slowdown = engine / plain;
    let throughput = 100.0 * processes / ranks;
    Ok(vec![
        row("a step of the plain loop", plain, "no target".to_owned(), true),
        row(
            "the same through the engine, on one rank",
            engine,
            format!("at most 1.03 × plain; it is {slowdown:.3} ×"),
            slowdown <= 1.03,
        ),
        row("a step of two independent processes", processes, "no target".to_owned(), true),
        row(
            "the same work as two ranks, sharded, on threads",
            ranks,
            format!("at least 90% of their throughput; it is {throughput:.1}%"),
            throughput >= 90.0,
        ),
    ])
}
