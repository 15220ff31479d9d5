//! `meshplan search`.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use meshplan::{
    Job, Syntax,
    cost::{
        Candidate, Ranking,
        text::{bytes, seconds},
    },
    text::counted,
};
use serde::Serialize;

use crate::{
    estimate::{EstimateJson, WorkArgs, error_bands},
    output::{self, BOLD, Format, Report, columns},
};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, after_help = EXAMPLES)]
pub struct Args {
    /// How many layouts to show
    #[arg(long, value_name = "N", default_value = "10")]
    top: NonZeroUsize,
    /// Write the winner as a job file, in JSON if FILE ends in .json; - prints it instead of the report
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    work: WorkArgs,
}

const EXAMPLES: &str = "\
Whatever the job states of the strategy, the degrees, the micro-batch and recompute is kept.

Examples:
  meshplan search job.toml --save best.toml
  meshplan search --nodes 8 --devices-per-node 8 --gpu H100 --preset llama3-70b --seq-len 8192 --global-batch 256";

struct SearchReport(Ranking);

pub fn run(args: &Args, format: Format) -> Result<ExitCode> {
    let work = &args.work;
    if let Some(path) = &args.save {
        work.job.check_output("--save", path, "job file", |path| Job::load(path).is_ok())?;
    }
    let job = work.job()?;
    let ranking = work.explain(job.search(args.top.get()))?;
    let winner = ranking.candidates.first();
    // The search has weighed the layout, so only what is said of the cluster still stands.
    let is_of_cluster = |code: &str| code.starts_with("assumed-") || code.starts_with("uneven-");
    let of_cluster = winner.into_iter().flat_map(|winner| winner.plan.findings());
    let of_cluster = of_cluster.filter(|it| is_of_cluster(it.code()));
    let findings = work.findings(ranking.findings.iter().cloned().chain(of_cluster));
    match (args.save.as_deref(), winner.map(|winner| job.with_candidate(winner))) {
        (Some(path), best) if path == Path::new("-") => {
            let syntax = if format == Format::Json { Syntax::Json } else { Syntax::Toml };
            best.iter().try_for_each(|best| output::print_text(&best.to_text(syntax)?))?;
            output::print_aside(&findings);
            return Ok(output::exit_code(&findings));
        }
        (Some(path), Some(best)) => best.save(path)?,
        _ => {}
    }
    output::print(&SearchReport(ranking), &findings, format)
}

#[derive(Serialize)]
struct SearchJson<'a> {
    considered: usize,
    fitting: usize,
    reason: &'a str,
    candidates: Vec<EstimateJson<'a>>,
}

impl Report for SearchReport {
    fn text(&self) -> String {
        let Ranking { candidates, reason, considered, fitting, .. } = &self.0;
        let tally =
            format!("{} estimated, of which {fitting} fit", counted(*considered as u64, "layout"));
        let Some(winner) = candidates.first() else { return tally + "\n" };
        format!(
            "{BOLD}Global batch {}{BOLD:#}: {tally}. Within 2%, the simpler comes first.\n\n{}\nWhy the first wins: {reason}\n{}",
            winner.estimate.global_batch,
            table(candidates),
            error_bands(&winner.estimate),
        )
    }

    fn json(&self) -> impl Serialize {
        let Ranking { candidates, reason, considered, fitting, .. } = &self.0;
        let candidates =
            candidates.iter().map(|it| EstimateJson::new(&it.plan, &it.estimate)).collect();
        SearchJson { considered: *considered, fitting: *fitting, reason, candidates }
    }
}

fn table(candidates: &[Candidate]) -> String {
    let size = |it: &Candidate, axis| it.plan.axis(axis).map_or(1, |axis| axis.size());
    let used = |axis: &&'static str| {
        axis.starts_with("dp_") || candidates.iter().any(|it| size(it, *axis) > 1)
    };
    let axes: Vec<&str> =
        ["dp_replicate", "dp_shard", "pp", "cp", "tp", "ep"].into_iter().filter(used).collect();
    let head =
        ["", "strategy"].into_iter().chain(axes.iter().map(|axis| axis.trim_start_matches("dp_")));
    let head = head.chain(["batch × accum", "recompute", "memory", "step", "tokens/s/GPU"]);
    let row = |(place, it): (usize, &Candidate)| {
        let (estimate, strategy) = (&it.estimate, it.plan.strategy().unwrap_or_default());
        let mut row = vec![place.to_string(), strategy.to_string()];
        row.extend(axes.iter().map(|axis| size(it, axis).to_string()));
        row.extend([
            format!("{} × {}", estimate.micro_batch, estimate.grad_accum),
            estimate.recompute.to_string(),
            bytes(estimate.memory.total),
            seconds(estimate.step.seconds),
            format!("{:.0}", estimate.step.tokens_per_s_per_gpu),
        ]);
        row
    };
    columns([head.map(str::to_owned).collect()].into_iter().chain((1..).zip(candidates).map(row)))
}
