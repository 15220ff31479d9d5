//! The files that flags name, where `-` is standard input or output.

use std::path::Path;

use meshplan::{Diagnostic, report::OutputFile};
use util::file::{is_same, write_atomically};

use crate::output::{self, Result, bad_input};

/// What messages call the file `-`.
pub const STDIN_NAME: &str = "standard input";

pub fn is_dash(path: &Path) -> bool {
    path == Path::new("-")
}

/// Refuses to let `flag` replace the file being read, or a file of another `kind`.
pub fn check_output(flag: &str, path: &Path, kind: OutputFile, input: Option<&Path>) -> Result<()> {
    if is_dash(path) {
        return Ok(());
    }
    if input.is_some_and(|input| is_same(input, path)) {
        let cause = format!("`{flag}` would overwrite {path:?}, the file being read");
        return Err(bad_input(cause, "choose another name"));
    }
    kind.check_target(path)
}

/// Writes `text` to the file, or prints it for `-`.
pub fn write(path: &Path, text: &str) -> Result<()> {
    if is_dash(path) {
        return output::print_text(text);
    }
    write_atomically(path, text.as_bytes())
        .map_err(|error| Diagnostic::new(format!("cannot write {path:?}: {error}")).into())
}
