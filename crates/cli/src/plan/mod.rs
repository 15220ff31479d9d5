//! `meshplan plan`.

mod picture;
mod text;

use std::path::{self, Path, PathBuf};

use meshplan::{
    Launch, Rank, draw,
    report::{self, GroupListing, OutputFile, PlanOptions},
    topo::NcclVersion,
};

use crate::{
    files::{self, is_dash},
    job_args::JobArgs,
    output::{Output, Result, bad_input, print_text},
    values,
};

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
    #[arg(long, value_name = "R", value_parser = values::rank)]
    rank: Option<Rank>,
    /// List every group, however many ranks there are
    #[arg(long, conflicts_with = "rank")]
    groups: bool,
    /// Also show the plan's fingerprint and each axis's group name, as the JSON always does
    #[arg(long)]
    hashes: bool,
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
    pub job: JobArgs,
}

const EXAMPLES: &str = "\
Examples:
  meshplan plan --world 2 --strategy hybrid
  meshplan plan --nodes 16 --devices-per-node 8 --tp 2 --rank 37
  meshplan plan --nodes 4 --devices-per-node 8 --html mesh.html --svg mesh.svg
  torchrun --nproc-per-node 2 --no-python meshplan plan --from-env";

pub fn run(args: &Args, output: &Output) -> Result<u8> {
    args.check_outputs()?;
    let prints_a_file = args.outputs().any(|(_, path, _)| is_dash(path));
    let listing = if args.groups {
        GroupListing::All
    } else if output.is_json() && !prints_a_file {
        GroupListing::Auto
    } else {
        GroupListing::None
    };
    let launch = args.from_env.then(Launch::from_env).transpose()?;
    let options =
        PlanOptions::new().launch(launch.clone()).nccl(args.nccl).rank(args.rank).groups(listing);
    let report = report::plan(&args.job.job()?, &options)?;

    let summary = report.summary();
    if let Some(path) = &args.html {
        files::write(
            path,
            &draw::plan_html(summary.plan(), args.rank, &output.findings(&report))?,
        )?;
    }
    if let Some(path) = &args.svg {
        files::write(path, &draw::plan_svg(summary.plan(), args.rank))?;
    }
    match &args.save {
        Some(path) if is_dash(path) => {
            print_text(&summary.saved_plan()?.to_text(output.syntax())?)?
        }
        Some(path) if !report.has_errors() => summary.saved_plan()?.save(path)?,
        _ => {}
    }
    if prints_a_file {
        return Ok(output.print_findings_to_stderr(&report));
    }
    output.print(&report, |summary| text::render(summary, args, launch.as_ref()))
}

impl Args {
    /// Each file to write, with its flag and its kind.
    fn outputs(&self) -> impl Iterator<Item = (&'static str, &Path, OutputFile)> {
        let all = [
            ("--save", &self.save, OutputFile::SavedPlan),
            ("--html", &self.html, OutputFile::Drawing),
            ("--svg", &self.svg, OutputFile::Drawing),
        ];
        all.into_iter().filter_map(|(flag, path, kind)| Some((flag, path.as_deref()?, kind)))
    }

    fn check_outputs(&self) -> Result<()> {
        for (position, (flag, path, kind)) in self.outputs().enumerate() {
            for (earlier_flag, earlier_path, _) in self.outputs().take(position) {
                if path::absolute(earlier_path).ok() == path::absolute(path).ok() {
                    let cause = format!("`{earlier_flag}` and `{flag}` both write to {path:?}");
                    return Err(bad_input(cause, "give each its own file"));
                }
            }
            files::check_output(flag, path, kind, self.job.file.as_deref())?;
        }
        Ok(())
    }
}
