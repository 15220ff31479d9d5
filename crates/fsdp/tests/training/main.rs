//! The `fsdp` crate through its public interface, on threads.

mod checkpoints;
mod faults;
mod losses;
mod memory;
mod plain;
mod toy;
mod traffic;
mod transformer;

use std::{fmt::Debug, time::Duration};

use meshplan::{Job, OpenMesh, OpenOptions, Plan, Threads};
use meshplan_fsdp::{
    TrainError,
    transformer::{Run, Text, Training, Transformer},
};

const STRATEGIES: [&str; 6] = ["hybrid", "full", "zero2", "hybrid-zero2", "zero1", "replicate"];
const RATE: f64 = 0.01;
/// No world above 1 divides it, and at world 8 a rank gets nothing.
const BATCH: u32 = 7;
const SEQ_LEN: u32 = 3;

/// A plan from job-file keys, such as `hosts=a,b,a,b strategy=zero2`.
fn plan(settings: &str) -> Plan {
    let mut job = Job::default();
    for (key, value) in settings.split_whitespace().filter_map(|setting| setting.split_once('=')) {
        job.set(key, value).unwrap();
    }
    job.assume_devices_per_node(16);
    let cluster = job.cluster().unwrap().build().unwrap();
    meshplan_fsdp::with_overlap(job.request().unwrap()).resolve(&cluster).unwrap()
}

/// What each rank returns. A rank's failure stays its own, so one that did not tell the others
/// leaves them to time out.
fn on_ranks<T: Send>(settings: &str, work: impl Fn(&OpenMesh<Threads>) -> T + Sync) -> Vec<T> {
    let options = OpenOptions::new().collective_deadline(Duration::from_secs(60)).proof_bytes(0);
    Threads::run(&plan(settings), &options, |mesh| Ok::<_, TrainError>(work(mesh))).unwrap()
}

/// What all ranks return alike.
#[track_caller]
fn on_all<T: Send + PartialEq + Debug>(
    settings: &str,
    work: impl Fn(&OpenMesh<Threads>) -> T + Sync,
) -> T {
    let mut results = on_ranks(settings, work);
    results.dedup();
    assert_eq!(results.len(), 1, "{settings}: ranks differ: {results:?}");
    results.remove(0)
}

/// Widths that shard groups of 3, 4, 6 and 8 do not divide, some with empty shards.
fn tiny() -> Transformer {
    Transformer::new().layers(2).hidden(10).ffn(7).heads(5).kv_heads(1).tied_embeddings(true)
}

fn training() -> Training {
    Training::new(tiny(), Text::generated())
        .global_batch(BATCH)
        .seq_len(SEQ_LEN)
        .learning_rate(RATE)
}

fn train(settings: &str, training: &Training) -> Result<Run, TrainError> {
    on_all(settings, |mesh| training.run(mesh, |_| {}))
}

#[track_caller]
fn assert_close(actual: f64, expected: f64, tolerance: f64, what: impl Debug) {
    let is_close = (actual - expected).abs() <= tolerance * expected.abs();
    assert!(is_close, "{what:?}: {actual}, not {expected}");
}

#[track_caller]
fn refused<T: Debug>(outcome: Result<T, TrainError>, words: &str) -> String {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
    message
}
