//! A rank that all-reduces until it is told to stop, and regroups whenever the mesh fails.

use std::{path::Path, process, thread, time::Duration};

use meshplan::{Backend, Buffer, CommError, OpenMesh, ReduceOp, RegroupOptions};

pub fn run<B: Backend>(mut mesh: OpenMesh<B>, stop_file: &Path) -> Result<(), CommError> {
    let rank = mesh.rank().0;
    // One buffer serves every mesh: this rank's bit and its wish to stop, and then their sums.
    let data = mesh.allocate::<u32>(4)?;
    mesh.upload(&[1 << rank, 0, 0, 0], &data, &mesh.stream()?)?;
    let mut members = Vec::from_iter(0..mesh.plan().cluster().world());
    loop {
        let Err(failure) = all_reduce_until_stopped(&mesh, &data, rank, &members, stop_file) else {
            return mesh.close();
        };
        let dead = Vec::from_iter(failure.dead_ranks().iter().map(|it| members[it.0 as usize]));
        say(rank, &format!("has lost {dead:?}: {failure}"));
        let regrouped = mesh.regroup(&RegroupOptions::new())?;
        members = regrouped.old_ranks().iter().map(|old| members[old.0 as usize]).collect();
        mesh = regrouped.into_mesh();
    }
}

fn all_reduce_until_stopped<B: Backend>(
    mesh: &OpenMesh<B>,
    data: &Buffer<B, u32>,
    rank: u32,
    members: &[u32],
    stop_file: &Path,
) -> Result<(), CommError> {
    let (world, stream) = (mesh.communicator("world")?, mesh.stream()?);
    for step in 0.. {
        mesh.upload(&[u32::from(stop_file.exists())], data.slice(1..2), &stream)?;
        world.all_reduce(data.slice(..2), data.slice(2..), ReduceOp::Sum, &stream)?;
        let sums = mesh.download(data.slice(2..), &stream)?;
        assert_eq!(sums[0], members.iter().map(|member| 1 << member).sum::<u32>());
        match (step, mesh.generation()) {
            (0, 0) => say(rank, &format!("runs as process {}", process::id())),
            (0, _) => say(rank, &format!("goes on with {members:?}")),
            _ => {}
        }
        if sums[1] > 0 {
            break;
        }
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// In one write, since ranks may share their output.
fn say(rank: u32, words: &str) {
    let line = format!("rank {rank} {words}\n");
    print!("{line}");
}
