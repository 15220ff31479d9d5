//! After a failure, the whole replicas go on. `tests/jobs` kills and freezes real processes.

use std::{thread, time::Duration};

use meshplan::{
    Backend, CommErrorKind::*, CommunicatorOptions, OpenMesh, Rank, ReduceOp::Sum, RegroupOptions,
    Threads,
};
use meshplan_tests::plan;

use crate::rig::{Outcome, Rig, SHORT, failed, gate, hang, meet, opened, options};

on_every_back_end!(
    whole_replicas_go_on_with_their_buffers,
    a_mesh_regroups_again_and_again,
    too_few_replicas_stop_every_rank,
    a_replica_that_is_late_is_dropped_and_told_so,
    a_rank_that_is_only_slow_is_not_dead,
);

/// The members of this rank's group along `axis`, as the sum of their `bit`s.
fn members<B: Backend>(mesh: &OpenMesh<B>, axis: &str, bit: u32) -> Outcome<u32> {
    let (stream, data) = (mesh.stream()?, mesh.allocate::<u32>(1)?);
    mesh.upload(&[1 << bit], &data, &stream)?;
    mesh.communicator(axis)?.all_reduce(&data, &data, Sum, &stream)?;
    Ok(mesh.download(&data, &stream)?[0])
}

fn whole_replicas_go_on_with_their_buffers<R: Rig>() {
    // The world's communicator and the shard group's become one if a single replica is left.
    let options = options().communicator("world", CommunicatorOptions::new().max_ctas(2));
    for (hosts, victim, expected) in [
        ("a,b,c,a,b,c", 0, [(1, 0b110110, 0b010010), (5, 0b110110, 0b100100)]),
        ("a,a,b,b", 1, [(2, 0b1100, 0b1100), (3, 0b1100, 0b1100)]),
    ] {
        let plan = plan(&format!("hosts={hosts}"));
        let ready = gate::<R>(plan.cluster().world());
        let outcomes = opened(&R::new(plan.cluster().world()), &plan, &options, |mesh| {
            let (rank, weights) = (mesh.rank(), mesh.allocate::<u32>(1)?);
            mesh.upload(&[rank.0 + 70], &weights, &mesh.stream()?)?;
            failed(mesh.regroup(&RegroupOptions::new()), Invalid, "has not failed");
            members(&mesh, "world", 0)?;
            ready(rank);
            if rank == Rank(victim) {
                mesh.abort("its GPU is lost");
                return mesh.close().map(|()| (0, 0));
            }
            failed(members(&mesh, "world", 0), RankFailed, "its GPU is lost");
            let regrouped = mesh.regroup(&RegroupOptions::new())?;
            failed(mesh.regroup(&RegroupOptions::new()), Invalid, "regrouped already");
            let new_rank = regrouped.new_rank(rank).unwrap();
            assert_eq!(regrouped.old_ranks()[new_rank.0 as usize], rank);
            assert_eq!(regrouped.new_rank(Rank(victim)), None);

            let old_position = mesh.communicator("dp_shard")?.index();
            drop(mesh);
            let mesh = regrouped.into_mesh();
            assert_eq!((mesh.rank(), mesh.generation()), (new_rank, 1));
            assert_eq!(mesh.communicator("dp_shard")?.index(), old_position);
            assert_eq!(mesh.download(&weights, &mesh.stream()?)?, [rank.0 + 70]);
            let groups = (members(&mesh, "world", rank.0)?, members(&mesh, "dp_shard", rank.0)?);
            mesh.close().map(|()| groups)
        });
        for (rank, world, shard) in expected {
            assert_eq!(outcomes[rank], Ok((world, shard)), "{outcomes:?}");
        }
        let shard_group = plan.axis("dp_shard").unwrap().group(Rank(victim)).unwrap();
        let mate = shard_group.iter().find(|rank| rank.0 != victim).unwrap();
        let error = failed(outcomes[mate.0 as usize].clone(), Excluded, "goes on without");
        assert!(error.ranks().into_iter().eq(shard_group.iter()));
    }
}

fn a_mesh_regroups_again_and_again<R: Rig>() {
    let outcomes = opened(&R::new(4), &plan("hosts=a,b,c,d"), &options(), |mut mesh| {
        let first_rank = mesh.rank().0;
        // Nobody leaves the first time, so all go on.
        for (culprit, leaves) in [(3, false), (0, true), (2, true)] {
            if first_rank == culprit {
                mesh.abort("out of cheese");
                if leaves {
                    return Ok((mesh.generation(), 0));
                }
            }
            failed(hang(&mesh), RankFailed, "out of cheese");
            mesh = mesh.regroup(&RegroupOptions::new())?.into_mesh();
        }
        let ended = (mesh.generation(), members(&mesh, "world", first_rank)?);
        mesh.close().map(|()| ended)
    });
    assert_eq!(outcomes, [Ok((1, 0)), Ok((3, 0b1010)), Ok((2, 0)), Ok((3, 0b1010))]);
}

fn too_few_replicas_stop_every_rank<R: Rig>() {
    for (hosts, words) in [
        ("a,b,c", "2 of 3 replicas are whole, but the least is 3"),
        ("a,a,a", "no replica to spare"),
    ] {
        let outcomes = opened(&R::new(3), &plan(&format!("hosts={hosts}")), &options(), |mesh| {
            if mesh.rank() == Rank(1) {
                mesh.abort("out of cheese");
                return Ok(());
            }
            failed(hang(&mesh), RankFailed, "out of cheese");
            mesh.regroup(&RegroupOptions::new().min_replicas(3)).map(drop)
        });
        for outcome in outcomes.into_iter().step_by(2) {
            assert_eq!(failed(outcome, TooFewReplicas, words).ranks(), [Rank(1)]);
        }
    }
}

fn a_replica_that_is_late_is_dropped_and_told_so<R: Rig>() {
    let went_on = gate::<R>(3);
    let outcomes = opened(&R::new(3), &plan("hosts=a,b,c"), &options(), |mesh| {
        let rank = mesh.rank();
        if rank == Rank(0) {
            mesh.abort("out of cheese");
            went_on(rank);
        }
        failed(hang(&mesh), RankFailed, "out of cheese");
        // Long enough for the other rank's abort, even on a busy machine.
        let options = RegroupOptions::new().deadline(Duration::from_secs(4));
        let mesh = mesh.regroup(&options)?.into_mesh();
        went_on(rank);
        members(&mesh, "world", rank.0).and_then(|world| mesh.close().map(|()| world))
    });
    failed(outcomes[0].clone(), Excluded, "goes on without rank 0");
    assert_eq!(outcomes[1..], [Ok(0b110), Ok(0b110)]);
}

fn a_rank_that_is_only_slow_is_not_dead<R: Rig>() {
    let limit = 5 * SHORT;
    let outcomes =
        opened(&R::new(2), &plan("hosts=a,b"), &options().heartbeat_limit(limit), |mesh| {
            thread::sleep(2 * limit * mesh.rank().0);
            meet(&mesh, "world").and(mesh.close())
        });
    assert_eq!(outcomes, [Ok(()), Ok(())]);
}

#[test]
fn ranks_that_run_on_threads_of_ours_can_regroup() {
    let generations = Threads::run(&plan("hosts=a,b"), &options(), |mesh| {
        mesh.abort("once more");
        let mesh = mesh.regroup(&RegroupOptions::new())?.into_mesh();
        let generation = mesh.generation();
        mesh.close().map(|()| generation)
    });
    assert_eq!(generations, Ok(vec![1, 1]));
}

#[test]
fn a_rank_that_has_left_is_not_waited_for() {
    let options = options().heartbeat_limit(Duration::from_secs(60));
    let outcomes = opened(&crate::rig::OnThreads, &plan("hosts=a,b,c"), &options, |mesh| {
        if mesh.rank() == Rank(0) {
            return Ok(Vec::new());
        }
        failed(meet(&mesh, "world"), RankFailed, "rank 0 left the mesh");
        let start = std::time::Instant::now();
        let regrouped = mesh.regroup(&RegroupOptions::new().deadline(Duration::MAX))?;
        assert!(start.elapsed() < Duration::from_secs(60), "it waited out the heartbeat limit");
        Ok(regrouped.old_ranks().iter().map(|rank| rank.0).collect())
    });
    assert_eq!(outcomes[1..], [Ok(vec![1, 2]), Ok(vec![1, 2])]);
}

#[test]
fn impossible_options_are_refused() {
    let brief = options().heartbeat_limit(Duration::from_millis(10));
    let opened = Threads::run(&plan("hosts=a,b"), &brief, |_| Outcome::Ok(()));
    failed(opened, Invalid, "`heartbeat_limit` is 10ms; use at least 1s");
    let regrouped = Threads::run(&plan("hosts=a,b"), &options(), |mesh| {
        mesh.regroup(&RegroupOptions::new().min_replicas(0)).map(drop)
    });
    failed(regrouped, Invalid, "`min_replicas` is 0");
}
