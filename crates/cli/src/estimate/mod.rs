//! `meshplan estimate`.

mod text;

use meshplan::report;
pub use text::error_bands;

use crate::{
    output::{Output, Result},
    work_args::WorkArgs,
};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, after_help = EXAMPLES)]
pub struct Args {
    /// List the GPUs of the catalogue and the preset models, and stop
    #[arg(long)]
    list: bool,
    #[command(flatten)]
    pub work: WorkArgs,
}

const EXAMPLES: &str = "\
Examples:
  meshplan estimate job.toml
  meshplan estimate job.toml --strategy full --recompute selective
  meshplan estimate --nodes 4 --devices-per-node 8 --gpu H100 --preset llama3-8b --seq-len 4096";

pub fn run(args: &Args, output: &Output) -> Result<u8> {
    if args.list {
        return output.print(&report::catalogue(), text::catalogue);
    }
    output.print(&report::estimate(&args.work.job()?)?, text::render)
}
