//! Collectives give the serial result.

use meshplan::{Cluster, GroupRank, Mesh, Rank, ReduceOp, Request, Strategy};
use meshplan_tests::{
    plan,
    serial::{self, COLLECTIVES, Case, OPS, TYPES},
};
use proptest::{
    collection::vec,
    prelude::{Just, Strategy as _, any},
    sample::select,
    test_runner::{Config, RngSeed, TestRunner},
};

use crate::rig::{Rig, gate, meet, run};

on_every_back_end!(
    every_type_and_reduction,
    random_collectives_on_random_meshes,
    messages_larger_than_one_step,
    gradients_are_averaged_under_every_strategy,
    the_halves_allow_accumulation_and_a_dedicated_communicator,
    a_pipeline_passes_messages_in_order,
    one_batch_spans_communicators,
    sends_to_oneself_stay_on_their_axis,
    slices_nest_and_copy,
    work_is_queued_and_can_be_ordered_before_another_stream,
    dropped_buffers_streams_and_handles_do_no_harm,
    ranks_outside_the_mesh_keep_the_world,
);

fn every_type_and_reduction<R: Rig>() {
    run::<R, _>(&plan("hosts=a,b,a,b,a,b"), |mesh| {
        ["dp_shard", "tp"]
            .into_iter()
            .flat_map(serial::sweep)
            .try_for_each(|case| serial::check(mesh, &case))
    });
}

fn random_collectives_on_random_meshes<R: Rig>() {
    let sizes = (1..3u32, 1..4u32, 1..3u32, 1..3u32);
    let fits =
        |&(nodes, shard, tp, _): &(u32, u32, u32, u32)| nodes * shard * tp <= R::most_ranks();
    let plans =
        sizes.prop_filter("too many ranks", fits).prop_flat_map(|(nodes, shard, tp, ep)| {
            let placement: Vec<u32> = (0..nodes * shard * tp).map(|rank| rank % nodes).collect();
            (Just(placement).prop_shuffle(), Just(vec!["dp", "tp"]).prop_shuffle()).prop_map(
                move |(placement, order)| {
                    let request = Request::default()
                        .shard(shard)
                        .tp(tp)
                        .ep(ep.min(tp))
                        .order(order)
                        .communicator("dp")
                        .communicator("edp");
                    request
                        .resolve(&Cluster::builder().node_of_rank(placement).build().unwrap())
                        .unwrap()
                },
            )
        });
    let axes = select(vec!["world", "dp_replicate", "dp_shard", "tp", "pp", "dp", "ep", "edp"]);
    let cases = (
        axes,
        select(&COLLECTIVES[..]),
        select(&OPS[..]),
        0..TYPES,
        0..20usize,
        0..12u32,
        any::<bool>(),
    )
        .prop_map(|(axis, collective, op, element, block, root, in_place)| Case {
            axis: axis.to_owned(),
            collective,
            op,
            element,
            block,
            root,
            in_place,
        });
    let config = Config {
        cases: R::random_meshes(24),
        max_shrink_iters: 30,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&(plans, vec(cases, 16)), |(plan, cases)| {
        run::<R, _>(&plan, |mesh| cases.iter().try_for_each(|case| serial::check(mesh, case)));
        Ok(())
    });
    outcome.unwrap();
}

fn messages_larger_than_one_step<R: Rig>() {
    let case = |collective| Case {
        axis: "world".to_owned(),
        collective,
        op: ReduceOp::Sum,
        element: 8,
        block: 30_001,
        root: 2,
        in_place: true,
    };
    run::<R, _>(&plan("hosts=a*3"), |mesh| {
        COLLECTIVES.into_iter().try_for_each(|collective| serial::check(mesh, &case(collective)))
    });
}

fn gradients_are_averaged_under_every_strategy<R: Rig>() {
    for settings in ["", "shard=1", "strategy=full", "strategy=replicate cp=2", "cp=2", "tp=2 ep=2"]
    {
        run::<R, _>(&plan(&format!("hosts=a,b,a,b,a,b,a,b {settings}")), |mesh| {
            let (plan, stream) = (mesh.plan(), mesh.stream()?);
            let of_rank = |rank: Rank, at: usize| f64::from(rank.0 * rank.0) + 100.0 * at as f64;
            for (reducer, groups) in [
                (mesh.dense_gradients()?, plan.dense_gradients()?),
                (mesh.expert_gradients()?, plan.expert_gradients()?),
            ] {
                let gradient = mesh.allocate::<f64>(8)?;
                mesh.upload(
                    &(0..8).map(|at| of_rank(mesh.rank(), at)).collect::<Vec<_>>(),
                    &gradient,
                    &stream,
                )?;
                let shard = reducer.shard_group().own_block(&gradient)?;
                reducer.reduce(&gradient, shard, ReduceOp::Average, &stream)?;

                let (all, start) = (
                    groups.all().group(mesh.rank())?,
                    groups.scatter().index(mesh.rank())?.0 as usize * shard.len(),
                );
                let mean = |at| {
                    all.iter().map(|rank| of_rank(rank, at)).sum::<f64>() / f64::from(all.size())
                };
                assert_eq!(
                    mesh.download(shard, &stream)?,
                    (start..start + shard.len()).map(mean).collect::<Vec<_>>(),
                    "{settings}"
                );
            }
            Ok(())
        });
    }
}

fn the_halves_allow_accumulation_and_a_dedicated_communicator<R: Rig>() {
    let request = Request::new(Strategy::Hybrid).dedicated("scatter", "dp_shard");
    let shards = run::<R, _>(&request.resolve(plan("hosts=a,a,b,b").cluster()).unwrap(), |mesh| {
        assert!(mesh.dense_gradients()?.using(mesh.communicator("world")?).is_err());
        let reducer = mesh.dense_gradients()?.using(mesh.communicator("scatter")?)?;
        let (stream, gradient, shard) =
            (mesh.stream()?, mesh.allocate::<i32>(2)?, mesh.allocate::<i32>(1)?);
        let mut accumulated = 0;
        for micro_batch in [1, 100] {
            mesh.upload(&[micro_batch, micro_batch * mesh.rank().0 as i32], &gradient, &stream)?;
            reducer.within_shard_group(&gradient, &shard, ReduceOp::Sum, &stream)?;
            accumulated += mesh.download(&shard, &stream)?[0];
        }
        mesh.upload(&[accumulated], &shard, &stream)?;
        reducer.across_replicas(&shard, ReduceOp::Sum, &stream)?;
        mesh.download(&shard, &stream)
    });
    assert_eq!(shards, [[404], [606], [404], [606]]);
}

fn a_pipeline_passes_messages_in_order<R: Rig>() {
    let seen = run::<R, _>(&plan("hosts=a*3 pp=3"), |mesh| {
        let (pp, stream, data) =
            (mesh.communicator("pp")?, mesh.stream()?, mesh.allocate::<u8>(3)?);
        let stage = pp.index().0;
        if stage == 0 {
            mesh.upload(&[7, 8, 9], &data, &stream)?;
        }
        for message in [data.slice(..1), data.slice(1..)] {
            if stage > 0 {
                pp.receive(message, GroupRank(stage - 1), &stream)?;
            }
            if stage < 2 {
                pp.send(message, GroupRank(stage + 1), &stream)?;
            }
        }
        mesh.download(&data, &stream)
    });
    assert_eq!(seen, [[7, 8, 9]; 3]);
}

fn slices_nest_and_copy<R: Rig>() {
    let seen = run::<R, _>(&plan("hosts=a,a"), |mesh| {
        let (stream, data, zeros) =
            (mesh.stream()?, mesh.allocate::<u8>(6)?, mesh.allocate::<u8>(2)?);
        mesh.upload(&[1, 2, 3, 4, 5, 6], &data, &stream)?;
        let tail = mesh.communicator("world")?.own_block(&data)?.slice(1..);
        mesh.copy(&zeros, tail, &stream)?;
        Ok((tail.range(), mesh.download(&data, &stream)?))
    });
    assert_eq!(seen, [(1..3, vec![1, 0, 0, 4, 5, 6]), (4..6, vec![1, 2, 3, 4, 0, 0])]);
}

fn one_batch_spans_communicators<R: Rig>() {
    let sums = run::<R, _>(&plan("hosts=a,a,b,b"), |mesh| {
        let (stream, data) = (mesh.stream()?, mesh.allocate::<u32>(4)?);
        mesh.upload(&[mesh.rank().0], data.slice(..1), &stream)?;
        mesh.batch().submit(&stream)?.wait()?;
        let mut batch = mesh.batch();
        for (at, axis) in (1..).zip(["dp_shard", "dp_replicate", "tp"]) {
            mesh.communicator(axis)?.all_reduce(
                data.slice(..1),
                data.slice(at..=at),
                ReduceOp::Sum,
                &mut batch,
            )?;
        }
        batch.submit(&stream)?;
        mesh.download(data.slice(1..), &stream)
    });
    assert_eq!(sums, [[1, 2, 0], [1, 4, 1], [5, 2, 2], [5, 4, 3]]);
}

fn sends_to_oneself_stay_on_their_axis<R: Rig>() {
    let seen = run::<R, _>(&plan("hosts=a,a"), |mesh| {
        let (stream, data) = (mesh.stream()?, mesh.allocate::<u32>(4)?);
        mesh.upload(&[1, 2, 0, 0], &data, &stream)?;
        let (pp, cp, mut batch) =
            (mesh.communicator("pp")?, mesh.communicator("cp")?, mesh.batch());
        pp.send(data.slice(0..1), GroupRank(0), &mut batch)?;
        cp.send(data.slice(1..2), GroupRank(0), &mut batch)?;
        cp.receive(data.slice(3..4), GroupRank(0), &mut batch)?;
        pp.receive(data.slice(2..3), GroupRank(0), &mut batch)?;
        batch.submit(&stream)?;
        mesh.download(data.slice(2..), &stream)
    });
    assert_eq!(seen, [[1, 2], [1, 2]]);
}

fn work_is_queued_and_can_be_ordered_before_another_stream<R: Rig>() {
    let rank_0_has_queued = gate::<R>(4);
    run::<R, _>(&plan("hosts=a,a,b,b"), |mesh| {
        let [gather, scatter, compute] = [mesh.stream()?, mesh.stream()?, mesh.stream()?];
        let [first, second, local] =
            [mesh.allocate::<f32>(1)?, mesh.allocate(1)?, mesh.allocate(1)?];
        [&first, &second]
            .into_iter()
            .try_for_each(|buffer| mesh.upload(&[1.5], buffer, &compute))?;
        // NCCL would otherwise wait for the peers, to connect.
        mesh.communicator("dp_shard")?.warm_up(4)?;
        mesh.communicator("world")?.warm_up(4)?;
        if mesh.rank() != Rank(0) {
            rank_0_has_queued(mesh.rank());
        }
        let works = [
            mesh.communicator("dp_shard")?.all_reduce(&first, &first, ReduceOp::Sum, &gather)?,
            mesh.communicator("world")?.all_reduce(&second, &second, ReduceOp::Sum, &scatter)?,
        ];
        if mesh.rank() == Rank(0) {
            // No peer has called yet, and the compute stream still runs.
            mesh.upload(&[9.0], &local, &compute)?;
            assert_eq!((mesh.download(&local, &compute)?, works[0].is_done()?), (vec![9.0], false));
            rank_0_has_queued(mesh.rank());
        }
        works.iter().try_for_each(|work| work.before(&compute))?;
        assert_eq!(
            [mesh.download(&first, &compute)?, mesh.download(&second, &compute)?],
            [[3.0], [6.0]]
        );
        assert!(works[1].is_done()?);
        Ok(())
    });
}

fn dropped_buffers_streams_and_handles_do_no_harm<R: Rig>() {
    let rank_0_has_let_go = gate::<R>(2);
    let seen = run::<R, _>(&plan("hosts=a,a"), |mesh| {
        let (stream, data) = (mesh.stream()?, mesh.allocate::<u64>(1000)?);
        let broadcast = || mesh.communicator("world")?.broadcast(&data, GroupRank(0), &stream);
        if mesh.rank() == Rank(0) {
            mesh.upload(&[42; 1000], &data, &stream)?;
            (0..200).try_for_each(|_| broadcast().map(drop))?;
            drop((data, stream));
            rank_0_has_let_go(mesh.rank());
            return Ok(vec![]);
        }
        rank_0_has_let_go(mesh.rank());
        (0..200).try_for_each(|_| broadcast().map(drop))?;
        mesh.download(data.slice(998..), &stream)
    });
    assert_eq!(seen[1], [42, 42]);
}

fn ranks_outside_the_mesh_keep_the_world<R: Rig>() {
    let listed = Mesh::from_ranks([("rows", 1), ("pair", 2)], [3, 1].map(Rank)).unwrap();
    let pair = listed.submesh(["pair"], Rank(1)).unwrap().axes()[0].clone();
    let indices = run::<R, _>(
        &Request::from_mesh(listed).resolve(plan("hosts=a*4").cluster()).unwrap(),
        |mesh| {
            meet(mesh, "world")?;
            let Ok(group) = mesh.communicator_for(&pair) else { return Ok(None) };
            serial::sweep("pair").step_by(9).try_for_each(|case| serial::check(mesh, &case))?;
            Ok(Some(group.index().0))
        },
    );
    assert_eq!(indices, [None, Some(1), None, Some(0)]);
}
