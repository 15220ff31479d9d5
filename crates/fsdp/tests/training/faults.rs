//! What goes wrong on one rank ends the call on all of them, with one message.

use meshplan_fsdp::{Engine, Options, TrainError};

use crate::{
    RATE, STRATEGIES, on_all, refused,
    toy::{self, parameter},
    train, training,
};

#[test]
fn a_nan_on_one_rank_stops_all_and_changes_nothing() {
    for (strategy, poison) in STRATEGIES.into_iter().zip([f32::NAN, f32::INFINITY].repeat(3)) {
        on_all(&format!("hosts=a,a,b,b strategy={strategy}"), |mesh| {
            let engine = || Engine::new(mesh, toy::odd(), &Options::new()).unwrap();
            let (mut poisoned, mut clean) = (engine(), engine());
            let batches = [vec![1.0], vec![2.0]];
            assert_eq!(poisoned.step(&batches, RATE), clean.step(&batches, RATE));
            let example = if mesh.rank().0 == 3 { poison } else { 1.0 };
            let error = poisoned.step(&[vec![example], vec![1.0]], RATE).unwrap_err();
            assert!(matches!(error, TrainError::NotFinite { step: 2, .. }), "{error}");
            for _ in 0..2 {
                assert_eq!(poisoned.step(&batches, RATE), clean.step(&batches, RATE));
            }
        });
    }
}

#[test]
fn a_run_that_diverges_keeps_its_last_good_checkpoint() {
    let dir = tempfile::tempdir().unwrap();
    let training = training().checkpoint(dir.path(), 0);
    train("world=2", &training.clone().steps(2)).unwrap();
    let run = train("world=3", &training.clone().learning_rate(1e30)).unwrap();
    let codes: Vec<_> = run.findings.iter().map(|finding| finding.code()).collect();
    assert_eq!(codes, ["uneven-batch", "settings-changed", "non-finite-loss"]);
    assert!(run.saved.is_none() && run.steps.iter().all(|step| step.loss.is_finite()));

    // This update overflows, though the loss before it is finite.
    let overflowing = training.clone().steps(3).learning_rate(3e38);
    refused(train("world=2", &overflowing), "is not finite after step 3, so it is not saved");
    assert_eq!(train("world=1", &training.steps(3)).unwrap().resumed, Some(2));
}

#[test]
fn ranks_that_differ_are_named() {
    let message = on_all("world=3", |mesh| {
        let size = if mesh.rank().0 == 2 { 6 } else { 3 };
        let model = toy::model([(false, vec![parameter("w", &[("embed", size)])])]);
        Engine::new(mesh, model, &Options::new()).map(drop)
    });
    refused(message, "ranks 0 and 2 differ in their models");
    let seeded_by_rank = on_all("world=2", |mesh| {
        let weights = parameter("w", &[("embed", 4)]).uniform(1.0, mesh.rank().0.into());
        Engine::new(mesh, toy::model([(false, vec![weights])]), &Options::new()).map(drop)
    });
    refused(seeded_by_rank, "ranks 0 and 1 differ in their initial weights");
    let on_rank_one = |decay: f64| {
        on_all("world=3", |mesh| {
            let options = Options::new().weight_decay(if mesh.rank().0 == 1 { decay } else { 0.0 });
            Engine::new(mesh, toy::odd(), &options).map(drop)
        })
    };
    refused(on_rank_one(0.5), "ranks 0 and 1 differ in their options");
    refused(on_rank_one(-1.0), "`weight_decay` is -1.0");
    let step = on_all("world=3 shard=1", |mesh| {
        let rate = f64::from(mesh.rank().0) - 1.0;
        Engine::new(mesh, toy::odd(), &Options::new())?.step(&[vec![1.0]], rate)
    });
    refused(step, "ranks differ in `learning_rate`");
    let run = on_all("world=2", |mesh| training().seed(mesh.rank().0.into()).run(mesh, |_| {}));
    refused(run, "ranks 0 and 1 differ in `seed`");
}

#[test]
fn models_and_plans_that_cannot_be_trained_are_refused() {
    let w = |dims: &[(&str, usize)]| vec![parameter("w", dims)];
    let (two, three) = (w(&[("embed", 2)]), w(&[("embed", 3)]));
    for (units, words) in [
        (vec![], "the model has no parameters"),
        (vec![(false, w(&[]))], "parameter \"w\": its shape is []"),
        (vec![(false, w(&[("embed", 0)]))], "no size of 0"),
        (vec![(false, w(&[("embed", 2), ("embed", 2)]))], "parameter \"w\""),
        (vec![(false, w(&[("a", usize::MAX), ("b", 2)]))], "parameter \"w\""),
        (vec![(false, w(&[("embed", 1 << 60)]))], "there is no memory"),
        (vec![(true, two.clone()), (false, two.clone())], "two parameters are named \"w\""),
        (vec![(true, [two.clone(), two.clone()].concat())], "two parameters are named \"w\""),
        (vec![(true, two.clone()), (true, three)], "has the shapes [[2], [3]]"),
    ] {
        let model = || toy::model(units.clone());
        refused(
            on_all("world=2", |mesh| Engine::new(mesh, model(), &Options::new()).map(drop)),
            words,
        );
    }
    for axis in ["pp", "cp", "tp", "ep"] {
        refused(train(&format!("world=2 {axis}=2"), &training()), &format!("`{axis}` is 2"));
    }
    for batches in [vec![], vec![vec![]]] {
        let step = on_all("world=2", |mesh| {
            Engine::new(mesh, toy::odd(), &Options::new())?.step(&batches, RATE)
        });
        refused(step, "step 1 has no examples");
    }
}
