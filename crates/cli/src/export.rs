//! `meshplan export`.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use meshplan::{
    Launch,
    export::Target,
    report::{self, OutputFile},
};

use crate::{
    files::{self, is_dash},
    job_args::JobArgs,
    output::{Output, Result, print_text},
};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, after_help = EXAMPLES)]
pub struct Args {
    /// What to write the plan for
    #[arg(long, value_name = "TARGET", value_parser = target(), ignore_case = true)]
    to: Target,
    /// Write to this file in place of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Take the cluster from the launcher's variables
    #[arg(long)]
    from_env: bool,
    #[command(flatten)]
    pub job: JobArgs,
}

const EXAMPLES: &str = "\
Examples:
  meshplan export --to torch --nodes 2 --devices-per-node 8 --tp 2 -o plan.py
  meshplan export --to sbatch plan.toml -o job.sh";

fn target() -> impl TypedValueParser<Value = Target> {
    PossibleValuesParser::new(Target::ALL.iter().map(|target| target.name()))
        .try_map(|name| name.parse::<Target>())
}

pub fn run(args: &Args, output: &Output) -> Result<u8> {
    let file = args.output.as_deref().filter(|path| !is_dash(path));
    if let Some(path) = file {
        files::check_output("--output", path, OutputFile::Export, args.job.file.as_deref())?;
    }
    let launch = args.from_env.then(Launch::from_env).transpose()?;
    let report = report::export(&args.job.job()?, launch.as_ref(), args.to)?;
    let text = report.summary().export().text();

    if let Some(path) = file.filter(|_| !report.has_errors()) {
        files::write(path, text)?;
    }
    if output.is_json() {
        return output.print_json(&report);
    }
    // Standard output holds the target's file and nothing else.
    if file.is_none() {
        print_text(text)?;
    }
    Ok(output.print_findings_to_stderr(&report))
}
