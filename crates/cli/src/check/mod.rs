//! `meshplan check`.

mod report;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use meshplan::{Backend, Check, CheckReport, Finding, Job, OpenMesh, Plan};

use crate::{
    job_args::JobArgs,
    output::{Format, Report},
    ranks::{self, Choice, Program, RankArgs, Run},
};

/// What all ranks' buffers may take where they share one process.
const MOST_BYTES_ON_THREADS: u64 = 8 << 30;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, after_help = EXAMPLES)]
pub struct Args {
    /// The sizes of the whole buffer, up to 1GiB each [default: 1MiB,128MiB on NCCL, 64KiB,4MiB on MPI, 16KiB,256KiB on threads]
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = size)]
    sizes: Vec<u64>,
    /// Fail if a group's all-reduce at the largest size stays under this bus bandwidth
    #[arg(long, value_name = "GB/S", value_parser = bandwidth)]
    min_busbw: Option<f64>,
    #[command(flatten)]
    ranks: RankArgs,
    #[command(flatten)]
    job: JobArgs,
}

const EXAMPLES: &str = "\
Examples:
  meshplan check --world 8 --nodes 2 --strategy hybrid
  srun --nodes 4 --ntasks-per-node 8 meshplan check --tp 2 --min-busbw 40
  torchrun --nproc-per-node 8 --no-python meshplan check";

fn size(text: &str) -> Result<u64, &'static str> {
    let bytes = text.trim().parse().ok().map(|size: ByteSize| size.as_u64());
    bytes
        .filter(|bytes| (1..=1 << 30).contains(bytes))
        .ok_or("use a size from 1 to 1GiB, such as 64KiB or 128MiB")
}

fn bandwidth(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|gb_s: &f64| gb_s.is_finite() && *gb_s >= 0.0)
        .ok_or("use a number of GB/s, such as 40")
}

pub fn run(args: &Args, format: Format) -> Result<ExitCode> {
    ranks::run(&args.ranks, &args.job, args, format)
}

impl Args {
    fn sizes(&self, backend: Choice) -> Vec<u64> {
        match backend {
            _ if !self.sizes.is_empty() => self.sizes.clone(),
            Choice::Threads => vec![16 << 10, 256 << 10],
            Choice::Mpi => vec![64 << 10, 4 << 20],
            _ => vec![1 << 20, 128 << 20],
        }
    }

    fn check(&self, backend: Choice) -> Result<Check> {
        let check =
            Check::new().sizes(self.sizes(backend))?.min_busbw_gb_s(self.min_busbw.unwrap_or(0.0));
        // Groups of threads differ only by the luck of the scheduler.
        Ok(if backend == Choice::Threads { check.slow_below(0.0) } else { check })
    }
}

impl Program for Args {
    type Output = CheckReport;
    const JUDGES_THE_JOB: bool = true;

    fn plan(&self, _: &Job, plan: Plan, run: &Run) -> Result<Plan> {
        let _ = self.check(run.backend)?;
        ensure!(
            self.min_busbw.is_none() || !self.ranks.wants_no_backend(),
            "`--min-busbw` cannot be checked with `--backend none`, which moves no data; leave one out"
        );
        let (world, largest) =
            (plan.cluster().world(), self.sizes(run.backend).into_iter().max().unwrap_or(0));
        let needed = 3 * largest * u64::from(world);
        ensure!(
            run.backend != Choice::Threads
                || self.sizes.is_empty()
                || needed <= MOST_BYTES_ON_THREADS,
            "{world} threads would need {} for a size of {}, and may take {}; lower `--sizes`",
            ByteSize(needed),
            ByteSize(largest),
            ByteSize(MOST_BYTES_ON_THREADS)
        );
        Ok(plan)
    }

    fn work<B: Backend>(&self, mesh: &OpenMesh<B>, run: &Run) -> Result<CheckReport> {
        Ok(self.check(run.backend)?.run(mesh)?)
    }

    fn report(&self, output: Option<CheckReport>, run: &Run) -> (impl Report, Vec<Finding>) {
        let check = output.or_else(|| Some(Check::new().not_run(run.plan.as_ref()?)));
        let findings = check.iter().flat_map(|check| check.findings(&run.hosts)).collect();
        (report::Checked { check, run }, findings)
    }
}
