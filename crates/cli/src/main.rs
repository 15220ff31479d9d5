//! The `meshplan` command.

fn main() -> std::process::ExitCode {
    meshplan_cli::run(std::env::args_os()).into()
}
