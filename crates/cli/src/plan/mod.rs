//! `meshplan plan`.

mod json;
mod picture;
mod text;

use std::{
    cmp::Reverse,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Result, bail};
use meshplan::{Finding, Job, Launch, Plan, Rank, Severity, Syntax, draw, topo::NcclVersion};
use serde::Serialize;

use crate::{
    job_args::JobArgs,
    nvls,
    output::{self, Format, Report},
};

/// Above this many ranks, JSON lists every group only when asked to.
const MOST_RANKS_LISTED: u32 = 4096;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, after_help = EXAMPLES)]
pub struct Args {
    /// Take the cluster and the rank from the launcher's variables
    #[arg(long)]
    from_env: bool,
    /// The version of NCCL, for the check of the device order [default: the newest]
    #[arg(long, value_name = "VERSION", requires = "from_env")]
    nccl: Option<NcclVersion>,
    /// Show the groups of this rank
    #[arg(long, value_name = "R", value_parser = rank)]
    rank: Option<Rank>,
    /// List every group, however many ranks there are
    #[arg(long, conflicts_with = "rank")]
    groups: bool,
    /// Save the plan, as JSON if FILE ends in .json and else as TOML; - prints it instead of the report
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Write a page that shows every rank's groups; - prints it instead of the report
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write a picture of the mesh; with - or no FILE, print it instead of the report
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    job: JobArgs,
}

const EXAMPLES: &str = "\
Examples:
  meshplan plan --world 2 --strategy hybrid
  meshplan plan --nodes 16 --devices-per-node 8 --tp 2 --rank 37
  meshplan plan --nodes 4 --devices-per-node 8 --html mesh.html --svg mesh.svg
  torchrun --nproc-per-node 2 --no-python meshplan plan --from-env";

pub fn rank(text: &str) -> Result<Rank, &'static str> {
    text.parse().map(Rank).map_err(|_| "use a whole number from 0 to one less than the world size")
}

struct PlanReport {
    plan: Plan,
    /// The rank whose point of view to take.
    rank: Option<Rank>,
    listing: Listing,
    launch: Option<Launch>,
}

/// Which groups to spell out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Listing {
    Nothing,
    OfRank(Rank),
    All,
}

pub fn run(args: &Args, format: Format) -> Result<ExitCode> {
    args.check_outputs()?;
    let launch = args.from_env.then(Launch::from_env).transpose()?;
    let job = args.job.job()?;
    let plan = args.job.resolve(&job, launch.as_ref())?;
    let rank = args.rank.or(launch.as_ref().map(Launch::rank));
    rank.map(|rank| plan.cluster().node_of(rank)).transpose()?;

    let mut findings = args.job.findings(&plan);
    findings.extend(launch.iter().flat_map(Launch::findings));
    findings.extend(
        launch.iter().filter_map(|launch| nvls::finding(launch, &plan, args.nccl, job.topology())),
    );
    findings.sort_by_key(|finding| Reverse(finding.severity()));

    let mut printed = false;
    if let Some(path) = &args.html {
        printed |= deliver(path, &draw::plan_html(&plan, args.rank, &findings)?)?;
    }
    if let Some(path) = &args.svg {
        printed |= deliver(path, &draw::plan_svg(&plan, args.rank))?;
    }
    match args.save.as_deref() {
        Some(path) if path == Path::new("-") => {
            let syntax = if format == Format::Json { Syntax::Json } else { Syntax::Toml };
            output::print_text(&job.pinned_to(&plan)?.to_text(syntax)?)?;
            printed = true;
        }
        Some(_) if output::exit_code(&findings) != ExitCode::SUCCESS => {}
        Some(path) => job.pinned_to(&plan)?.save(path)?,
        None => {}
    }
    if printed {
        output::print_aside(&findings);
        return Ok(output::exit_code(&findings));
    }

    let listing = match (args.rank, format) {
        _ if args.groups => Listing::All,
        (_, Format::Text) => Listing::Nothing,
        (Some(rank), Format::Json) => Listing::OfRank(rank),
        (None, Format::Json) if plan.cluster().world() <= MOST_RANKS_LISTED => Listing::All,
        (None, Format::Json) => {
            let message = format!("groups are not listed above {MOST_RANKS_LISTED} ranks");
            findings.push(Finding::new(
                Severity::Note,
                "groups-omitted",
                message,
                "add `--rank R` or `--groups`",
            ));
            Listing::Nothing
        }
    };
    output::print(&PlanReport { plan, rank, listing, launch }, &findings, format)
}

impl Args {
    fn check_outputs(&self) -> Result<()> {
        let outputs = [("save", &self.save), ("html", &self.html), ("svg", &self.svg)];
        for (at, (flag, path)) in outputs.iter().enumerate() {
            let Some(path) = path else { continue };
            let whole = |path: &Path| std::path::absolute(path).ok();
            let earlier = outputs[..at]
                .iter()
                .find(|(_, other)| other.as_deref().map(whole) == Some(whole(path)));
            if let Some((other, _)) = earlier {
                bail!("`--{other}` and `--{flag}` both write to {path:?}; give each its own file");
            }
        }
        if let Some(path) = &self.save {
            let is_saved_plan = |path: &Path| Job::load(path).is_ok_and(|old| old.is_saved_plan());
            self.job.check_output("--save", path, "saved plan", is_saved_plan)?;
        }
        self.html.iter().chain(&self.svg).try_for_each(|path| check_target(path))
    }
}

/// Refuses to put a page or picture over a file of another kind.
pub fn check_target(path: &Path) -> Result<()> {
    if path == Path::new("-") { Ok(()) } else { Ok(draw::check_target(path)?) }
}

/// Saves a page or picture, or prints it for `-`. Says whether it printed.
pub fn deliver(path: &Path, drawing: &str) -> Result<bool> {
    let prints = path == Path::new("-");
    if prints {
        output::print_text(drawing)?;
    } else {
        draw::save(path, drawing)?;
    }
    Ok(prints)
}

impl Report for PlanReport {
    fn text(&self) -> String {
        text::render(self)
    }

    fn json(&self) -> impl Serialize {
        json::PlanJson::new(self)
    }
}
