//! Reshard steps give exactly the target's shards.

use meshplan::{
    Cluster, Mesh, Plan, Rank, Request, Reshard, ReshardError, Sharding, Spec, reshard,
};
use ndarray::{ArrayD, IxDyn};
use proptest::{
    collection::vec,
    prelude::{Just, Strategy},
    test_runner::{Config, RngSeed, TestRunner},
};

use crate::rig::{OnThreads, Rig, run};

on_every_back_end!(random_reshards_reach_their_targets);

/// For each axis in turn, the dim that it splits; 3 is partial, and a dim past the last replicates.
type Choice = Vec<(String, usize)>;

fn sharding(mesh: &Mesh, shape: &[usize], choice: &Choice) -> Sharding {
    let chose =
        |wanted| choice.iter().filter(move |(_, chosen)| *chosen == wanted).map(|(axis, _)| axis);
    Sharding::new(
        &Spec::new(mesh, (0..shape.len()).map(chose)).unwrap().with_partial(chose(3)).unwrap(),
        shape,
    )
    .unwrap()
}

/// A different number for each element and each term of a partial sum.
fn term(source: &Sharding, rank: Rank) -> ArrayD<i64> {
    let which = source
        .spec()
        .partial_axes()
        .fold(0, |which, axis| which * 3 + i64::from(axis.index(rank).unwrap().0));
    let elements = source.shape().iter().product::<usize>() as i64;
    ArrayD::from_shape_vec(
        IxDyn(source.shape()),
        (1..=elements).map(|at| at * (1 + which) + 1000 * which).collect(),
    )
    .unwrap()
}

/// The ranks whose values add up to the true shard of `rank`.
fn summands(sharding: &Sharding, rank: Rank) -> Vec<Rank> {
    sharding.spec().partial_axes().fold(vec![rank], |ranks, axis| {
        ranks.into_iter().flat_map(|rank| axis.group(rank).unwrap()).collect()
    })
}

fn check<R: Rig>(plan: &Plan, reshards: &[Reshard]) {
    let results = run::<R, _>(plan, |mesh| {
        let stream = mesh.stream()?;
        let run = |steps: &Reshard| {
            let whole = term(steps.source(), mesh.rank());
            reshard(mesh, steps, &steps.source().view(&whole, mesh.rank()).unwrap(), &stream)
                .unwrap()
        };
        Ok(reshards.iter().map(run).collect::<Vec<_>>())
    });
    let sum =
        |arrays: Vec<ArrayD<i64>>| arrays.into_iter().reduce(|sum, array| sum + array).unwrap();
    for (nth, steps) in reshards.iter().enumerate() {
        let whole = sum(summands(steps.source(), Rank(0))
            .into_iter()
            .map(|rank| term(steps.source(), rank))
            .collect());
        for rank in plan.mesh().ranks() {
            let got = sum(summands(steps.target(), rank)
                .into_iter()
                .map(|rank| results[rank.0 as usize][nth].clone())
                .collect());
            assert_eq!(
                got,
                steps.target().view(&whole, rank).unwrap(),
                "rank {rank} after {steps:?}"
            );
        }
    }
}

fn random_reshards_reach_their_targets<R: Rig>() {
    let choices = || {
        let order = Just(["x", "y", "z"].map(str::to_owned).to_vec()).prop_shuffle();
        (order, vec(0..5usize, 3))
            .prop_map(|(order, dims)| order.into_iter().zip(dims).collect::<Choice>())
    };
    let fits = |sizes: &[u32; 3]| sizes.iter().product::<u32>() <= R::most_ranks();
    let plans = [1..4u32, 1..4, 1..3].prop_filter("too many ranks", fits).prop_flat_map(|sizes| {
        Just((0..sizes.iter().product()).map(Rank).collect::<Vec<_>>()).prop_shuffle().prop_map(
            move |ranks| {
                let cluster =
                    Cluster::builder().world(ranks.len() as u32).nodes(1).build().unwrap();
                Request::from_mesh(
                    Mesh::from_ranks(["x", "y", "z"].into_iter().zip(sizes), ranks).unwrap(),
                )
                .resolve(&cluster)
                .unwrap()
            },
        )
    });
    // Sizes this small leave many shards uneven or empty.
    let cases = vec((vec(0..8usize, 0..4), choices(), choices()), 24);
    let config = Config {
        cases: R::random_meshes(16),
        max_shrink_iters: 30,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&(plans, cases), |(plan, cases)| {
        let on = |shape, choice| sharding(plan.mesh(), shape, choice);
        check::<R>(
            &plan,
            &cases
                .iter()
                .map(|(shape, from, to)| Reshard::new(&on(shape, from), &on(shape, to)).unwrap())
                .collect::<Vec<_>>(),
        );
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn the_direct_way_is_right_too() {
    let plan = meshplan_tests::plan("hosts=a*128 axes=a=2,b=2,c=2,d=2,e=2,f=2,g=2");
    let on = |axes: &str, dims: [usize; 7]| {
        sharding(plan.mesh(), &[5, 6, 7], &axes.chars().map(String::from).zip(dims).collect())
    };
    let steps =
        Reshard::new(&on("abcdefg", [0, 0, 1, 1, 2, 2, 3]), &on("gfedcba", [0, 1, 1, 2, 2, 3, 4]))
            .unwrap();
    assert!(!steps.is_cheapest());
    check::<OnThreads>(&plan, &[steps]);
}

#[test]
fn a_shard_of_the_wrong_shape_is_refused() {
    run::<OnThreads, _>(&meshplan_tests::plan("hosts=a,a"), |mesh| {
        let whole = Sharding::new(&Spec::replicated(mesh.plan().mesh()), &[4]).unwrap();
        let outcome = reshard(
            mesh,
            &Reshard::new(&whole, &whole).unwrap(),
            &ndarray::array![1.0_f32],
            &mesh.stream()?,
        );
        assert!(matches!(outcome, Err(ReshardError::Axes(_))), "{outcome:?}");
        Ok(())
    });
}
