//! The flags that describe the work, shared by `estimate` and `search`.

use anyhow::{Context, Result, anyhow};
use meshplan::{Finding, Job, JobError, text::quoted};

use crate::job_args::{JobArgs, as_flags};

#[derive(clap::Args)]
pub struct WorkArgs {
    #[command(flatten)]
    pub job: JobArgs,

    /// A GPU of the catalogue, such as H100
    #[arg(long, value_name = "NAME", help_heading = "Hardware")]
    gpu: Option<String>,
    /// Its memory, such as '40 GiB'
    #[arg(long, value_name = "SIZE", help_heading = "Hardware")]
    gpu_memory: Option<String>,
    /// The rate of all the NICs of a node, in Gb/s
    #[arg(long, value_name = "N", help_heading = "Hardware")]
    network_gbps: Option<String>,
    /// The output of nccl-tests or of `meshplan check --format json`; may be repeated
    #[arg(long, value_name = "FILE", help_heading = "Hardware")]
    measured: Vec<String>,

    /// A well-known model, such as llama3-8b
    #[arg(long, value_name = "NAME", help_heading = "Model", group = "which")]
    preset: Option<String>,
    /// A Hugging Face config.json, or its folder
    #[arg(long, value_name = "FILE", help_heading = "Model", group = "which")]
    config: Option<String>,
    /// A parameter count, such as 7e9 or 7B; the shape is assumed
    #[arg(long, value_name = "N", help_heading = "Model", group = "which")]
    params: Option<String>,

    /// The tokens in a sequence
    #[arg(long, value_name = "N", help_heading = "Training")]
    seq_len: Option<String>,
    /// The sequences that a data-parallel rank takes at once
    #[arg(long, value_name = "N", help_heading = "Training")]
    micro_batch: Option<String>,
    /// The micro-batches in a step
    #[arg(long, value_name = "N", help_heading = "Training")]
    grad_accum: Option<String>,
    /// The sequences in a step, over all ranks
    #[arg(long, value_name = "N", help_heading = "Training")]
    global_batch: Option<String>,
    /// bf16 (the default), fp16, fp8 or fp32
    #[arg(long, value_name = "NAME", help_heading = "Training")]
    precision: Option<String>,
    /// none, attention, selective, alternate, layers:N or full
    #[arg(long, value_name = "MODE", help_heading = "Training")]
    recompute: Option<String>,
    /// Another key of the hardware, [model] or [training], such as compile=true or trainable=0.01; may be repeated
    #[arg(long, value_name = "KEY=VALUE", help_heading = "Training")]
    set: Vec<String>,
}

impl WorkArgs {
    /// Each job-file key that has a flag here, and the flag's values.
    fn settings(&self) -> [(&'static str, &[String]); 13] {
        [
            ("gpu", self.gpu.as_slice()),
            ("gpu_memory", self.gpu_memory.as_slice()),
            ("network_gbps", self.network_gbps.as_slice()),
            ("measured", &self.measured),
            ("preset", self.preset.as_slice()),
            ("config", self.config.as_slice()),
            ("params", self.params.as_slice()),
            ("seq_len", self.seq_len.as_slice()),
            ("micro_batch", self.micro_batch.as_slice()),
            ("grad_accum", self.grad_accum.as_slice()),
            ("global_batch", self.global_batch.as_slice()),
            ("precision", self.precision.as_slice()),
            ("recompute", self.recompute.as_slice()),
        ]
    }

    pub fn job(&self) -> Result<Job> {
        let mut job = self.job.job()?;
        for (key, values) in self.settings() {
            values.iter().try_for_each(|value| self.explain(job.set(key, value)))?;
        }
        for setting in &self.set {
            let (key, value) = setting
                .split_once('=')
                .with_context(|| format!("`--set` is {}; write KEY=VALUE", quoted(setting)))?;
            job.set(key.trim(), value.trim())?;
        }
        Ok(job)
    }

    pub fn explain<T>(&self, outcome: Result<T, JobError>) -> Result<T> {
        outcome.map_err(|error| anyhow!(self.reword(&error.to_string())))
    }

    /// Each code once, the gravest first, with fixes spelt as they must be given.
    pub fn findings(&self, all: impl IntoIterator<Item = Finding>) -> Vec<Finding> {
        let mut kept: Vec<Finding> = Vec::new();
        for it in all {
            if kept.iter().all(|seen| seen.code() != it.code()) {
                kept.push(Finding::new(
                    it.severity(),
                    it.code(),
                    it.message(),
                    self.reword(it.fix()),
                ));
            }
        }
        kept.sort_by_key(|finding| std::cmp::Reverse(finding.severity()));
        kept
    }

    fn reword(&self, message: &str) -> String {
        let flags = self.settings().map(|(key, values)| (key, !values.is_empty()));
        as_flags(&self.job.reword(message), self.job.file.is_some(), flags)
    }
}
