//! What meshplan adds to NCCL's own calls, how long joining and regrouping take, and threads beside Open MPI.

use std::process::Command;

use anyhow::Result;

use super::{Row, time};
use crate::{nccl, rig::Rig, shell, tools, wheels::NEWEST_NCCL};

pub(super) fn rows() -> Result<Vec<Row>> {
    let check = nccl::build("release", None)?;
    let rig = Rig::new(NEWEST_NCCL, "release")?;
    let mut printed = shell::read(Command::new(&check).arg("bench-proof"))?;
    for part in ["bench-open", "bench-call"] {
        printed += &shell::read(rig.bare_command(&check).arg(part))?;
    }
    printed += &host_figures()?;
    let mut regroup = Command::new(shell::built("release", "job-check"));
    printed += &shell::read(regroup.arg("bench-regroup").env("RIG", rig.assignments()))?;
    let figure = |name: &str| super::figure_in(&printed, name);
    let shown = |what: &str, nanos| Row {
        what: what.to_owned(),
        measured: time(nanos),
        target: "no target".to_owned(),
        met: true,
    };
    let (ours, raw, allocations) = (figure("split")?, figure("raw")?, figure("allocations")?);
    let (wrapped, bare) = (figure("wrapped")?, figure("bare")?);
    let mut rows = vec![
        shown("raw init and three splits, 2 × 2 on the CPU rig", raw),
        Row {
            target: format!("at most 1.05 × raw; it is {:.3} ×", ours / raw),
            ..Row::under("the same through meshplan", ours, 1.05 * raw)
        },
        shown("agreeing, through a folder", figure("agree")?),
        shown("proving 2 × 2 on threads, 256 KiB", figure("proof_small")?),
        shown("proving 2 × 2 on threads, 32 MiB", figure("proof_large")?),
        shown("a raw blocking all-reduce and its event, on the rig", bare),
        Row {
            target: format!("at most 1.15 × raw; it is {:.3} ×", wrapped / bare),
            ..Row::under("the same through meshplan", wrapped, 1.15 * bare)
        },
        Row {
            what: "  its allocations".to_owned(),
            measured: allocations.to_string(),
            target: "0".to_owned(),
            met: allocations == 0.0,
        },
    ];
    let [smallest, half, largest] = [128, 512, 1024].map(|world| figure(&format!("join_{world}")));
    let (smallest, half, largest) = (smallest?, half?, largest?);
    rows.extend([
        shown("128 ranks join on loopback", smallest),
        shown("256 ranks", figure("join_256")?),
        shown("512 ranks", half),
        Row::under("1,024 ranks", largest, 1e9),
    ]);
    // Differences leave out the fixed wait for a rank that was started twice. A square law gives 2.4.
    let growth = ((largest - half) / 512.0) / ((half - smallest) / 384.0);
    rows.push(Row {
        what: "  a rank's cost above 512, over that below".to_owned(),
        measured: format!("{growth:.2} ×"),
        target: "under 1.6 ×, so linear".to_owned(),
        met: growth < 1.6,
    });
    rows.extend([
        Row::under("from a node's kill to the next all-reduce, 3 × 2", figure("kill")?, 5e9),
        Row::under("the same from its freeze", figure("freeze")?, figure("heartbeat_limit")? + 5e9),
    ]);
    for bytes in (0..8).map(|step| 4096_u64 << (2 * step)) {
        let (ours, peer) = (figure(&format!("threads_{bytes}"))?, figure(&format!("mpi_{bytes}"))?);
        let counts = bytes >= 1 << 20;
        rows.push(Row {
            what: format!("all-reduce of {} KiB on 2 threads", bytes >> 10),
            measured: time(ours),
            target: format!(
                "{}Open MPI's {}",
                if counts { "at most " } else { "no target; " },
                time(peer)
            ),
            met: !counts || ours <= peer,
        });
    }
    Ok(rows)
}

fn host_figures() -> Result<String> {
    tools::open_mpi()?;
    shell::run(&mut shell::cargo("build --release --package meshplan-tests --bin job-check"))?;
    let (ours, peer) =
        (shell::target().join("release/job-check"), shell::target().join("allreduce"));
    shell::run(
        Command::new("mpicc")
            .args(["-O2", "-o"])
            .arg(&peer)
            .arg(shell::root().join("xtask/peers/allreduce.c")),
    )?;
    let mut mpirun = Command::new("mpirun");
    tools::for_mpirun(&mut mpirun).args(["--use-hwthread-cpus", "-n", "2"]).arg(peer);
    let run_ours = |part| shell::read(Command::new(&ours).arg(part));
    Ok(run_ours("bench-join")? + &run_ours("bench-threads")? + &shell::read(&mut mpirun)?)
}
