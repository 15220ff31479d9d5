//! `meshplan estimate`.

mod args;
mod json;
mod text;

use std::process::ExitCode;

use anyhow::Result;
pub use args::WorkArgs;
pub use json::{EstimateJson, MeshJson};
use meshplan::{
    Plan,
    cost::{Estimate, Gpu, Model},
};
use serde::Serialize;
pub use text::error_bands;

use crate::output::{self, Format, Report};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, after_help = EXAMPLES)]
pub struct Args {
    /// List the GPUs of the catalogue and the preset models, and stop
    #[arg(long)]
    list: bool,
    #[command(flatten)]
    work: WorkArgs,
}

const EXAMPLES: &str = "\
Examples:
  meshplan estimate job.toml
  meshplan estimate job.toml --strategy full --recompute selective
  meshplan estimate --nodes 4 --devices-per-node 8 --gpu H100 --preset llama3-8b --seq-len 4096";

struct EstimateReport {
    plan: Plan,
    gpu: Gpu,
    estimate: Estimate,
}

pub fn run(args: &Args, format: Format) -> Result<ExitCode> {
    if args.list {
        return output::print(&Catalogue, &[], format);
    }
    let work = &args.work;
    let job = work.job()?;
    let plan = work.explain(job.plan())?;
    let estimate = work.explain(job.estimate(&plan))?;
    let gpu = *work.explain(job.workload(plan.cluster()))?.gpu();
    let findings = [estimate.findings.clone(), job.findings(&plan), plan.findings()];
    let findings = work.findings(findings.into_iter().flatten());
    output::print(&EstimateReport { plan, gpu, estimate }, &findings, format)
}

impl Report for EstimateReport {
    fn text(&self) -> String {
        text::render(self)
    }

    fn json(&self) -> impl Serialize {
        EstimateJson::new(&self.plan, &self.estimate)
    }
}

struct Catalogue;

impl Report for Catalogue {
    fn text(&self) -> String {
        text::catalogue()
    }

    fn json(&self) -> impl Serialize {
        serde_json::json!({"gpus": Gpu::catalogue(), "presets": Model::presets().collect::<Vec<_>>()})
    }
}
