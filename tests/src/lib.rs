//! What the test suite and `nccl-check` share.
#![allow(missing_docs, missing_debug_implementations, clippy::missing_errors_doc)]

pub mod cuda_features;
pub mod double;
pub mod features;
pub mod processes;
pub mod raw;
pub mod relay;
pub mod serial;
pub mod slurm;
pub mod survivors;

use meshplan::{Job, Plan};

/// A plan from job-file keys, such as `hosts=a,b,a,b tp=2`.
pub fn plan(settings: &str) -> Plan {
    let mut job = Job::default();
    for (key, value) in settings.split_whitespace().filter_map(|setting| setting.split_once('=')) {
        job.set(key, value).unwrap();
    }
    job.plan().unwrap()
}
