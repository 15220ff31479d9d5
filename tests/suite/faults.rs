//! One failure ends the whole mesh, with an error instead of a hang.

use std::{
    panic::{self, AssertUnwindSafe},
    thread,
};

use meshplan::{CommErrorKind::*, GroupRank, OpenMesh, Rank, ReduceOp::Sum};
use meshplan_tests::plan;

use crate::rig::{Rig, SHORT, failed, gate, hang, meet, opened, options};

on_every_back_end!(
    a_late_rank_fails_every_rank,
    a_panic_is_reported_with_its_rank,
    a_rank_that_left_is_named,
    dropping_an_idle_mesh_fails_nobody,
    a_message_arrives_though_its_sender_drops_the_mesh,
    a_failed_mesh_refuses_results_and_a_new_one_opens,
    a_scope_extends_the_deadline_and_then_ends,
    ranks_that_issue_in_different_orders_time_out,
);

fn a_late_rank_fails_every_rank<R: Rig>() {
    let outcomes =
        opened(&R::new(4), &plan("hosts=a,a,b,b"), &options().collective_deadline(SHORT), |mesh| {
            match mesh.rank() {
                Rank(2) => meet(&mesh, "dp_shard"),
                _ => hang(&mesh),
            }
        });
    for outcome in outcomes {
        let error = failed(outcome, Timeout, "3");
        assert_eq!((error.operation(), error.axis()), (Some("barrier"), Some("dp_shard")));
    }
}

fn a_panic_is_reported_with_its_rank<R: Rig>() {
    let queued = gate::<R>(3);
    let outcomes = opened(&R::new(3), &plan("hosts=a*3"), &options(), |mesh| {
        mesh.communicator("dp_shard")?.warm_up(16)?;
        if mesh.rank() == Rank(1) {
            queued(mesh.rank());
            let unwind = move || {
                let _mesh = mesh;
                panic::resume_unwind(Box::new("out of cheese"))
            };
            return panic::catch_unwind(AssertUnwindSafe(unwind)).or(Ok(vec![]));
        }
        let (stream, data) = (mesh.stream()?, mesh.allocate::<f32>(4)?);
        mesh.communicator("dp_shard")?.all_reduce(&data, &data, Sum, &stream)?;
        queued(mesh.rank());
        mesh.download(&data, &stream)
    });
    for outcome in outcomes.into_iter().step_by(2) {
        assert_eq!(
            failed(outcome, RankFailed, "all_reduce on dp_shard: rank 1 panicked").ranks(),
            [Rank(1)]
        );
    }
}

fn a_rank_that_left_is_named<R: Rig>() {
    let left = gate::<R>(2);
    let outcomes =
        opened(&R::new(2), &plan("hosts=a,a"), &options().collective_deadline(SHORT), |mesh| {
            let rank = mesh.rank();
            let mesh = (rank == Rank(0)).then_some(mesh);
            left(rank);
            mesh.map_or(Ok(()), |mesh| meet(&mesh, "dp_shard"))
        });
    let error = outcomes[0].clone().unwrap_err();
    assert_eq!((error.ranks(), error.axis()), (vec![Rank(1)], Some("dp_shard")), "{error}");
}

fn dropping_an_idle_mesh_fails_nobody<R: Rig>() {
    let outcomes = opened(&R::new(4), &plan("hosts=a,a,b,b"), &options(), |mesh| {
        thread::sleep(SHORT * (mesh.rank().0 / 2));
        meet(&mesh, "dp_shard")
    });
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
}

/// On NCCL a small broadcast ends on its root before it arrives, and an abort would lose it.
fn a_message_arrives_though_its_sender_drops_the_mesh<R: Rig>() {
    let outcomes = opened(
        &R::new(2),
        &plan("hosts=a,b"),
        &options().collective_deadline(20 * SHORT),
        |mesh| {
            let (stream, data) = (mesh.stream()?, mesh.allocate::<u32>(1)?);
            mesh.upload(&[mesh.rank().0 + 7], &data, &stream)?;
            thread::sleep(SHORT / 4 * mesh.rank().0);
            mesh.communicator("world")?.broadcast(&data, GroupRank(0), &stream)?;
            mesh.download(&data, &stream)
        },
    );
    assert_eq!(outcomes, [Ok(vec![7]), Ok(vec![7])]);
}

fn a_failed_mesh_refuses_results_and_a_new_one_opens<R: Rig>() {
    let (rig, plan, store) = (R::new(2), plan("hosts=a,a"), R::store());
    let ready = gate::<R>(2);
    let sums = R::each_rank(2, |rank| {
        let open = || OpenMesh::open(rig.backend(rank), &plan, rank, store.clone(), &options());
        let mesh = open()?;
        let (old_stream, data) = (mesh.stream()?, mesh.allocate::<u32>(1)?);
        mesh.upload(&[rank.0 + 1], &data, &old_stream)?;
        ready(rank);
        if rank == Rank(1) {
            mesh.abort("the loss is NaN");
        }
        let words = "rank 1 aborted the mesh: the loss is NaN";
        failed(hang(&mesh), RankFailed, words);
        failed(mesh.download(&data, &old_stream), RankFailed, words);
        failed(mesh.communicator("world")?.barrier(&old_stream), RankFailed, words);
        failed(mesh.close(), RankFailed, words);

        let mesh = open()?;
        failed(mesh.synchronize(&old_stream), Invalid, "belongs to another mesh");
        let stream = mesh.stream()?;
        mesh.communicator("world")?.all_reduce(&data, &data, Sum, &stream)?;
        mesh.download(&data, &stream).and_then(|sum| mesh.close().map(|()| sum))
    });
    assert_eq!(sums, [Ok(vec![3]), Ok(vec![3])]);
    rig.assert_clean();
}

fn a_scope_extends_the_deadline_and_then_ends<R: Rig>() {
    let outcomes =
        opened(&R::new(2), &plan("hosts=a,a"), &options().collective_deadline(SHORT), |mesh| {
            let stream = mesh.stream()?;
            thread::sleep(3 * SHORT * mesh.rank().0);
            // The work outlives the scope that it was issued in.
            mesh.with_deadline(150 * SHORT, || mesh.communicator("world")?.barrier(&stream))?
                .wait()
                .unwrap();
            if mesh.rank() == Rank(0) { meet(&mesh, "world") } else { hang(&mesh) }
        });
    outcomes.into_iter().for_each(|outcome| _ = failed(outcome, Timeout, "400ms"));
}

fn ranks_that_issue_in_different_orders_time_out<R: Rig>() {
    let plan = meshplan::Request::default()
        .dedicated("second", "world")
        .resolve(plan("hosts=a,a").cluster())
        .unwrap();
    let outcomes = opened(&R::new(2), &plan, &options().collective_deadline(SHORT), |mesh| {
        let mut names = ["world", "second"];
        names.rotate_left(mesh.rank().0 as usize);
        let works = names.map(|name| mesh.communicator(name)?.barrier(&mesh.stream()?));
        works.into_iter().try_for_each(|work| work?.wait())
    });
    outcomes.into_iter().for_each(|outcome| _ = failed(outcome, Timeout, "barrier on"));
}
