//! `meshplan completions`.

use clap::{Arg, Command, ValueHint, builder::PossibleValuesParser};
use clap_complete::Shell;
use meshplan::Job;
use serde_json::Value;

use crate::output::{DONE, Result, print_text};

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The shell to write a script for
    #[arg(value_enum, ignore_case = true)]
    shell: Shell,
}

const EXAMPLES: &str = "\
The script is text, whatever --format says.

Examples:
  source <(meshplan completions bash)
  meshplan completions zsh > ~/.zfunc/_meshplan
  meshplan completions fish > ~/.config/fish/completions/meshplan.fish";

pub fn run(args: &Args, command: Command) -> Result<u8> {
    let job = Job::json_schema();
    let mut command =
        command.mut_subcommands(|it| it.mut_args(|flag| with_names(with_paths(flag), &job)));
    // The generator panics if a write fails, as it does on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "meshplan", &mut script);
    print_text(&String::from_utf8_lossy(&script))?;
    Ok(DONE)
}

fn with_paths(flag: Arg) -> Arg {
    match flag.get_value_names().and_then(|names| names.first()).map(|name| name.as_str()) {
        Some("FILE") => flag.value_hint(ValueHint::FilePath),
        Some("DIR") => flag.value_hint(ValueHint::DirPath),
        _ => flag,
    }
}

/// A flag such as `--strategy` takes too many spellings for clap to list. It offers the names that
/// the schema gives for the job file's key.
fn with_names(flag: Arg, job: &Value) -> Arg {
    let key = flag.get_long().unwrap_or_default().replace('-', "_");
    let mut tables = job["properties"].as_object().into_iter().flat_map(|tables| tables.values());
    match tables.find_map(|table| table["properties"][&key]["examples"].as_array()) {
        Some(names) if flag.get_possible_values().is_empty() => {
            let names = names.iter().filter_map(Value::as_str).map(str::to_owned);
            flag.value_parser(PossibleValuesParser::new(names))
        }
        _ => flag,
    }
}
