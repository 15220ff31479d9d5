//! `meshplan export`.

use std::{
    cmp::Reverse,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use meshplan::{
    Launch,
    export::{Export, Target},
};
use serde::Serialize;

use crate::{
    job_args::JobArgs,
    output::{self, Format, Report},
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
    job: JobArgs,
}

const EXAMPLES: &str = "\
Examples:
  meshplan export --to torch --nodes 2 --devices-per-node 8 --tp 2 -o plan.py
  meshplan export --to sbatch plan.toml -o job.sh";

fn target() -> impl TypedValueParser<Value = Target> {
    PossibleValuesParser::new(Target::ALL.iter().map(|target| target.name()))
        .try_map(|name| name.parse::<Target>())
}

#[derive(Serialize)]
struct ExportReport<'a> {
    target: &'static str,
    fingerprint: String,
    text: &'a str,
}

pub fn run(args: &Args, format: Format) -> Result<ExitCode> {
    if let Some(path) = &args.output {
        args.job.check_output("--output", path, "export", is_export)?;
    }
    let launch = args.from_env.then(Launch::from_env).transpose()?;
    let plan = args.job.resolve(&args.job.job()?, launch.as_ref())?;
    let export = Export::new(&plan, args.to)
        .map_err(|error| anyhow!(args.job.reword(&error.to_string())))?;

    let mut findings = args.job.findings(&plan);
    findings.extend(launch.iter().flat_map(Launch::findings));
    findings.extend_from_slice(export.findings());
    findings.sort_by_key(|finding| Reverse(finding.severity()));
    let code = output::exit_code(&findings);

    let file = args.output.as_deref().filter(|&path| path != Path::new("-"));
    if let Some(path) = file.filter(|_| code == ExitCode::SUCCESS) {
        export.save(path).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let fingerprint = plan.fingerprint().to_string();
    let report = ExportReport { target: args.to.name(), fingerprint, text: export.text() };
    if format == Format::Json {
        return output::print(&report, &findings, format);
    }
    // Standard output holds the target's file and nothing else.
    if file.is_none() {
        output::print_text(&report.text())?;
    }
    output::print_aside(&findings);
    Ok(code)
}

/// Each one says so in its first lines.
fn is_export(path: &Path) -> bool {
    let mut start = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(1024).read_to_end(&mut start));
    String::from_utf8_lossy(&start).contains("Written by meshplan")
}

impl Report for ExportReport<'_> {
    fn text(&self) -> String {
        self.text.to_owned()
    }

    fn json(&self) -> impl Serialize {
        self
    }
}
