//! `meshplan train`.

mod progress;
mod report;
mod settings;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    sync::OnceLock,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use fsdp::{Checkpoint, TrainError, transformer};
use meshplan::{Backend, Finding, Job, Launch, OpenMesh, Plan, Rank};
use progress::Progress;
use report::{Merged, Trained};
use settings::Settings;

use crate::{
    job_args::JobArgs,
    output::{self, Format, Report},
    ranks::{self, Program, RankArgs, Run},
};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    /// Train nothing, and merge the checkpoint's weights into this one safetensors file
    #[arg(
        long,
        value_name = "FILE",
        requires = "checkpoint",
        conflicts_with = "steps",
        help_heading = "Checkpoints"
    )]
    merge: Option<PathBuf>,
    #[command(flatten)]
    ranks: RankArgs,
    #[command(flatten)]
    job: JobArgs,
}

const EXAMPLES: &str = "\
Examples:
  meshplan train --world 2 --strategy hybrid
  meshplan train --world 4 --nodes 2 --data book.txt --steps 500 --checkpoint run
  meshplan train --checkpoint run --merge model.safetensors
  mpirun -n 4 meshplan train --backend mpi --shard 2";

pub fn run(args: &Args, format: Format) -> Result<ExitCode> {
    if let Some((file, dir)) = args.merge.as_ref().zip(args.settings.checkpoint.as_ref()) {
        let checkpoint = Checkpoint::open(dir)?;
        checkpoint.merge(file)?;
        return output::print(&Merged { step: checkpoint.steps(), file }, &[], format);
    }
    ensure!(
        !args.ranks.wants_no_backend(),
        "`--backend none` moves no data, so it cannot train; choose another, or run `meshplan check`"
    );
    // With no launcher and no word of a mesh, one rank is meant.
    let says_nothing = !args.job.describes_a_job() && args.job.mesh.is_none();
    let alone = (says_nothing && Launch::from_env()?.world() == 1).then(JobArgs::one_rank);
    let job = alone.as_ref().unwrap_or(&args.job);
    ranks::run(&args.ranks, job, &Trainer { args, training: OnceLock::new() }, format)
}

struct Trainer<'a> {
    args: &'a Args,
    /// Made once the ranks have met, so that all hear of one that cannot read the text.
    training: OnceLock<transformer::Training>,
}

impl Trainer<'_> {
    fn reword(&self, message: &str) -> String {
        self.args.job.reword(&settings::reword(message))
    }
}

impl Program for Trainer<'_> {
    type Output = (transformer::Run, Duration);

    fn plan(&self, job: &Job, plan: Plan, run: &Run) -> Result<Plan> {
        let settings = &self.args.settings;
        ensure!(
            run.launch.world() == 1 || settings.data.as_deref() != Some(Path::new("-")),
            "`--data -` reaches only one of the launcher's processes; give a file that all can read"
        );
        let _ = self.training.set(settings.training()?);
        // A saved plan's communicators are fixed, and the trainer refuses axes of your own itself.
        if job.is_saved_plan() || plan.strategy().is_none() {
            return Ok(plan);
        }
        Ok(fsdp::with_overlap(job.request_on(plan.cluster())?).resolve(plan.cluster())?)
    }

    fn work<B: Backend>(&self, mesh: &OpenMesh<B>, _: &Run) -> Result<Self::Output> {
        let (training, start) = (self.training.get().context("no plan was made")?, Instant::now());
        let mut progress =
            (mesh.rank() == Rank(0)).then(|| Progress::new(self.args.settings.steps));
        match training.run(mesh, |step| progress.iter_mut().for_each(|shown| shown.show(step))) {
            Ok(trained) => Ok((trained, start.elapsed())),
            Err(TrainError::Comm(failure)) => Err(failure.into()),
            Err(refusal) => Err(anyhow!(self.reword(&refusal.to_string()))),
        }
    }

    fn report(&self, output: Option<Self::Output>, run: &Run) -> (impl Report, Vec<Finding>) {
        let reworded = |found: &Finding| {
            let [message, fix] = [found.message(), found.fix()].map(|text| self.reword(text));
            Finding::new(found.severity(), found.code(), message, fix)
        };
        let (trained, elapsed) = output.unzip();
        let findings = trained.iter().flat_map(|trained| &trained.findings).map(reworded).collect();
        let (settings, elapsed) = (&self.args.settings, elapsed.unwrap_or_default());
        (Trained { settings, run, trained, elapsed }, findings)
    }
}
