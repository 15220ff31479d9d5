//! Ranks agree before they split, through any store.

use std::{fs, sync::Mutex, thread};

use meshplan::{
    Cluster, CommErrorKind::*, CommunicatorOptions, FolderStore, MemoryStore, OpenMesh,
    OpenOptions, Plan, Rank, Request, Store,
};
use meshplan_tests::plan;
use tracing_subscriber::{Layer, layer::SubscriberExt};

use crate::rig::{Outcome, Rig, SHORT, failed, meet, opened, options, run};

on_every_back_end!(
    every_rank_names_the_field_that_differs,
    a_missing_rank_is_named_by_all_who_came,
    one_ranks_bad_options_are_told_to_all,
    an_assumed_placement_is_not_opened,
    a_folder_with_leftovers_serves_and_keeps_only_the_last_keys,
    the_proof_says_which_sizes_it_covers,
    each_step_has_a_span,
);

/// Opens and closes on the ranks for which `given` has something.
fn attempt<R: Rig>(
    world: u32,
    store: impl Store + Clone,
    given: impl Fn(u32) -> Option<(Plan, OpenOptions)> + Sync,
) -> Vec<Outcome> {
    let rig = R::new(world);
    let outcomes = R::each_rank(world, |rank| {
        let (plan, options) = given(rank.0)?;
        Some(
            OpenMesh::open(rig.backend(rank), &plan, rank, store.clone(), &options)
                .and_then(|mesh| meet(&mesh, "world").and(mesh.close())),
        )
    });
    rig.assert_clean();
    outcomes.into_iter().flatten().collect()
}

fn every_rank_names_the_field_that_differs<R: Rig>() {
    for (odd_plan, odd_options, words) in [
        ("hosts=a,a,b,b tp=2", options(), "`tp`: 1 on ranks 0, 2-3; 2 on rank 1"),
        (
            "hosts=a,a,b,b strategy=hybrid-zero2",
            options(),
            "`strategy`: hybrid on ranks 0, 2-3; hybrid-zero2 on rank 1",
        ),
        ("hosts=a,b,a,b", options(), "`placement`"),
        ("hosts=a,a", options(), "`world`: 4 on ranks 0, 2-3; 2 on rank 1"),
        ("hosts=a,a,b,b", options().proof_bytes(0), "`proof_bytes`"),
        (
            "hosts=a,a,b,b",
            options().communicator("world", CommunicatorOptions::new().max_ctas(2)),
            "`communicator options`",
        ),
    ] {
        let given = |rank| {
            Some(if rank == 1 {
                (plan(odd_plan), odd_options.clone())
            } else {
                (plan("hosts=a,a,b,b"), options())
            })
        };
        let outcomes = attempt::<R>(4, R::store(), given);
        assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "{outcomes:?}");
        assert_eq!(failed(outcomes[0].clone(), Disagreement, words).ranks(), [Rank(1)]);
    }
}

fn a_missing_rank_is_named_by_all_who_came<R: Rig>() {
    // Whoever runs out of patience first, rank 0 or another, all give the same account.
    for (absent, impatient, words) in
        [(&[2, 3][..], 0, "ranks 2-3 of 5"), (&[4], 1, "rank 4 of 5"), (&[0], 9, "rank 0 of 5")]
    {
        let outcomes = attempt::<R>(5, R::store(), |rank| {
            let options = if rank == impatient || absent == [0] {
                options().join_deadline(4 * SHORT)
            } else {
                options()
            };
            (!absent.contains(&rank)).then(|| (plan("hosts=a*5"), options))
        });
        for outcome in outcomes {
            assert!(failed(outcome, Timeout, words).ranks().iter().map(|rank| &rank.0).eq(absent));
        }
    }
}

fn one_ranks_bad_options_are_told_to_all<R: Rig>() {
    let limited = |count| CommunicatorOptions::new().max_ctas(count);
    for (bad, words) in [
        (options().communicator("dp_shard", limited(99)), "max_ctas is 99"),
        (options().communicator("nothing", limited(1)), "no axis, view or label \"nothing\""),
        (
            options().communicator("world", limited(1)).communicator("dp_shard", limited(2)),
            "share one communicator",
        ),
    ] {
        let outcomes = attempt::<R>(2, R::store(), |rank| {
            Some((plan("hosts=a,a"), if rank == 1 { bad.clone() } else { options() }))
        });
        let errors: Vec<_> =
            outcomes.into_iter().map(|outcome| failed(outcome, Invalid, words)).collect();
        assert_eq!(errors[0].ranks(), [Rank(1)]);
    }
}

fn an_assumed_placement_is_not_opened<R: Rig>() {
    let guess = Request::default()
        .resolve(&Cluster::builder().world(2).nodes(2).assume_placement().build().unwrap())
        .unwrap();
    for outcome in opened(&R::new(2), &guess, &options(), |_| Ok(())) {
        failed(outcome, Invalid, "placement was assumed");
    }
}

fn a_folder_with_leftovers_serves_and_keeps_only_the_last_keys<R: Rig>() {
    let folder = R::folder();
    let folder = (*folder).as_ref();
    let store = FolderStore::new(folder).unwrap();
    // What a job leaves whose rank 0 was killed after it had announced itself.
    R::each_rank(1, |_| {
        store
            .set("meshplan/session", br#"{"name": "0123", "world": 3, "stand_in": false}"#)
            .unwrap();
        store.set("meshplan/0123/hello/1", b"stale").unwrap();
    });
    for _ in 0..2 {
        let outcomes = attempt::<R>(3, store.clone(), |rank| {
            thread::sleep(SHORT / 4 * u32::from(rank == 0));
            Some((plan("hosts=a*3"), options()))
        });
        assert_eq!(outcomes, [Ok(()), Ok(()), Ok(())]);
    }
    let left = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    // No rank can know that the others have read these. They go when the last rank lets go of the folder.
    let is_last = |name: &str| name.contains("_left_") || name.ends_with("_outcome");
    let left: Vec<_> =
        left.filter(|name| !name.contains("0123") && name != "meshplan.lock").collect();
    assert!(left.len() == 2 * (3 + 1) && left.iter().all(|name| is_last(name)), "{left:?}");
    assert!(store.set("../outside", b"").is_err());
}

fn the_proof_says_which_sizes_it_covers<R: Rig>() {
    let proofs = run::<R, _>(&plan("hosts=a*3,b*3"), |mesh| {
        Ok((format!("{:?}", mesh.proof().sizes().collect::<Vec<_>>()), mesh.proof().to_string()))
    });
    let sizes =
        [("world", &[24, 4080][..]), ("dp_replicate", &[8, 4096]), ("dp_shard", &[12, 4092])];
    assert_eq!(proofs[0].0, format!("{sizes:?}"));
    assert!(proofs[0].1.ends_with("this covers only those sizes"));
}

fn each_step_has_a_span<R: Rig>() {
    struct Names(&'static Mutex<Vec<&'static str>>);
    impl<S: tracing::Subscriber> Layer<S> for Names {
        fn on_new_span(
            &self,
            span: &tracing::span::Attributes<'_>,
            _: &tracing::Id,
            _: tracing_subscriber::layer::Context<'_, S>,
        ) {
            self.0.lock().unwrap().push(span.metadata().name());
        }
    }
    let (names, rig): (&Mutex<_>, _) = (Box::leak(Box::default()), R::new(1));
    // With one subscriber alone, tracing would cache that other threads' call sites are of no interest.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let seen = R::each_rank(1, |rank| {
        tracing::subscriber::with_default(
            tracing_subscriber::registry().with(Names(names)),
            || {
                let mesh = OpenMesh::open(
                    rig.backend(rank),
                    &plan("hosts=a"),
                    rank,
                    MemoryStore::new(),
                    &options(),
                )
                .unwrap();
                meet(&mesh, "world").and(mesh.close()).unwrap();
            },
        );
        names.lock().unwrap().join(" ")
    });
    assert_eq!(seen, ["open agree split prove collective close"]);
}
