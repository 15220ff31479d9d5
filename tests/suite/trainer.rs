//! The trainer over the NCCL double, which also checks every call against NCCL's rules.

use std::sync::mpsc::{self, Sender};

use fsdp::{
    Engine, Model, Options, Parameter, Precision, TrainError, Unit,
    transformer::{Run, Text, Training, Transformer},
};
use meshplan::{Cluster, CommErrorKind, Plan, Rank, Request, Strategy};
use meshplan_tests::double::Devices;
use ndarray::{Array2, ArrayView2, ArrayViewMut2};
use tracing::{field::Field, span::Attributes};
use tracing_subscriber::{
    Layer,
    layer::{Context, SubscriberExt},
};

use crate::rig::{self, OnThreads, Rig};

fn plan(strategy: Strategy, hosts: &str) -> Plan {
    let cluster = Cluster::from_hosts(hosts.split(',')).unwrap();
    fsdp::with_overlap(Request::new(strategy)).resolve(&cluster).unwrap()
}

fn training() -> Training {
    let model = Transformer::new().layers(3).hidden(10).ffn(7).heads(5).kv_heads(1);
    Training::new(model, Text::generated()).global_batch(7).seq_len(2).learning_rate(0.02).steps(4)
}

fn train<R: Rig>(plan: &Plan, training: &Training) -> Run {
    let (sender, runs) = mpsc::channel();
    rig::run::<R, _>(plan, |mesh| {
        sender.send(training.run(mesh, |_| {}).unwrap()).unwrap();
        Ok(())
    });
    let mut runs = Vec::from_iter(runs.try_iter());
    runs.dedup();
    assert_eq!(runs.len(), 1, "ranks differ: {runs:?}");
    runs.remove(0)
}

#[track_caller]
fn assert_same_losses(run: &Run, whole: &Run) {
    assert_eq!(run.resumed.unwrap_or(0) as usize + run.steps.len(), whole.steps.len());
    for step in &run.steps {
        let expected = whole.steps[step.number as usize - 1];
        let errors = [step.loss / expected.loss, step.gradient_norm / expected.gradient_norm];
        assert!(
            errors.iter().all(|ratio| (ratio - 1.0).abs() < 1e-4),
            "{step:?}, not {expected:?}"
        );
    }
}

#[test]
fn every_strategy_gives_the_losses_of_one_rank() {
    let alone = train::<OnThreads>(&plan(Strategy::Hybrid, "a"), &training());
    assert_same_losses(&train::<Devices>(&plan(Strategy::Hybrid, "a"), &training()), &alone);
    assert_same_losses(&train::<Devices>(&plan(Strategy::Hybrid, "a,a"), &training()), &alone);
    for strategy in ["hybrid", "full", "zero2", "hybrid-zero2", "zero1", "replicate"] {
        let plan = plan(strategy.parse().unwrap(), "a,b,a,b");
        assert_same_losses(&train::<Devices>(&plan, &training().grad_accum(2)), &alone);
    }
}

#[test]
fn bf16_gathers_give_the_losses_of_threads() {
    let training = training().options(Options::new().precision(Precision::Bf16));
    let plan = plan(Strategy::Hybrid, "a,a,b,b");
    assert_same_losses(&train::<Devices>(&plan, &training), &train::<OnThreads>(&plan, &training));
}

#[test]
fn a_checkpoint_moves_between_back_ends_and_meshes() {
    let dir = tempfile::tempdir().unwrap();
    let saving = training().checkpoint(dir.path(), 0);
    train::<Devices>(&plan(Strategy::Hybrid, "a,a,b,b"), &saving.clone().steps(1));
    train::<OnThreads>(&plan(Strategy::Zero1, "a,a"), &saving.clone().steps(2));
    let rest = train::<Devices>(&plan(Strategy::Full, "a,a,a"), &saving);
    assert_eq!(rest.resumed, Some(2));
    assert_same_losses(&rest, &train::<OnThreads>(&plan(Strategy::Hybrid, "a"), &training()));
}

#[test]
fn a_failure_in_a_step_ends_every_rank_and_saves_no_garbage() {
    let (dir, devices) = (tempfile::tempdir().unwrap(), Devices::reserve(4));
    let training = training().checkpoint(dir.path(), 2);
    let plan = plan(Strategy::Hybrid, "a,a,b,b");
    let outcomes = rig::opened(&devices, &plan, &rig::options(), |mesh| {
        let run = training.run(&mesh, |step| {
            if (step.number, mesh.rank()) == (3, Rank(1)) {
                devices.inject(Rank(1), "async-error");
            }
        });
        match run {
            Err(TrainError::Comm(failure)) => Err(failure),
            other => Ok(format!("{other:?}")),
        }
    });
    for outcome in outcomes {
        assert_eq!(outcome.unwrap_err().kind(), CommErrorKind::Backend);
    }
    assert_eq!(fsdp::Checkpoint::open(&dir).unwrap().steps(), 2);
}

/// Logs each collective as the library traces it: the operation, the axis and the bytes.
struct Collectives(Sender<String>);

impl<S: tracing::Subscriber> Layer<S> for Collectives {
    fn on_new_span(&self, span: &Attributes<'_>, _: &tracing::Id, _: Context<'_, S>) {
        let mut words = Vec::new();
        span.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            if ["operation", "axis", "bytes"].contains(&field.name()) {
                words.push(format!("{value:?}").replace('"', ""));
            }
        });
        self.0.send(words.join(" ")).unwrap();
    }
}

/// Logs its passes.
struct Logged(char, Sender<String>);

impl Unit<()> for Logged {
    fn parameters(&self) -> Vec<Parameter> {
        vec![Parameter::new(self.0, [("embed", 4)])]
    }

    fn forward(&mut self, _: &[ArrayView2<f32>], (): &(), _: Array2<f32>) -> Array2<f32> {
        self.1.send(format!("forward {}", self.0)).unwrap();
        Array2::zeros((1, 1))
    }

    fn backward(
        &mut self,
        _: &[ArrayView2<f32>],
        _: &mut [ArrayViewMut2<f32>],
        (): &(),
        upstream: Array2<f32>,
    ) -> Array2<f32> {
        self.1.send(format!("backward {}", self.0)).unwrap();
        upstream
    }
}

#[test]
fn gathers_run_a_unit_ahead_and_scatters_have_their_own_communicator() {
    const GATHER: &str = "all_gather dp_shard_cp 16";
    const SCATTER: &str = "reduce_scatter fsdp_scatter 16";
    const ACROSS: &str = "all_reduce dp_replicate 8";
    // With one subscriber alone, tracing would cache that other threads' call sites are of no interest.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let ranks = rig::run::<Devices, _>(&plan(Strategy::Hybrid, "a,a,b,b"), |mesh| {
        let (log, logged) = mpsc::channel();
        let units = ['a', 'b', 'c'].map(|name| Logged(name, log.clone()));
        let model = units.into_iter().fold(Model::new("logged"), Model::unit);
        let mut engine = Engine::new(mesh, model, &Options::new()).unwrap();
        let subscriber = tracing_subscriber::registry().with(Collectives(log));
        let step = tracing::subscriber::with_default(subscriber, || engine.step(&[(), ()], 0.1));
        let traffic = step.unwrap().traffic;
        let reported = [traffic.all_gather, traffic.reduce_scatter, traffic.all_reduce];
        Ok((reported.map(|made| (made.count, made.bytes)), Vec::from_iter(logged.try_iter())))
    });
    let expected: [&[&str]; 5] = [
        &[GATHER, GATHER, "forward a", GATHER, "forward b", GATHER, "forward c"],
        &["backward c", SCATTER, GATHER, "backward b", SCATTER, GATHER, "backward a", SCATTER],
        &["forward a", GATHER, "forward b", GATHER, "forward c"],
        &["backward c", SCATTER, ACROSS, GATHER, "backward b", SCATTER, ACROSS],
        &["backward a", SCATTER, ACROSS, "all_reduce world 32"],
    ];
    for (reported, log) in ranks {
        assert_eq!(log, expected.concat());
        assert_eq!(reported, [(9, 144), (6, 96), (3, 24)]);
    }
}
