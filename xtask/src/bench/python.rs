//! The Python package beside PyTorch's own mesh.

use anyhow::Result;

use super::{Row, figure_in, time};
use crate::{python, shell};

pub(super) fn rows() -> Result<Vec<Row>> {
    let (python, _) = python::installed("release")?;
    let printed = shell::read(python::isolated(&python)?.arg("benches/speed.py"))?;
    let figure = |name| figure_in(&printed, name);
    let (init, torch_init) = (figure("init")?, figure("torch_init")?);
    let (groups, torch_groups) = (figure("groups")?, figure("torch_groups")?);
    Ok(vec![
        Row::under("import meshplan", figure("import")?, 30e6),
        Row {
            target: format!("within 0.3 s of PyTorch's {}", time(torch_init)),
            ..Row::under("init on 8 ranks", init, torch_init + 300e6)
        },
        Row {
            target: format!(
                "1,000 × faster than PyTorch's {}; it is {:.0} ×",
                time(torch_groups),
                torch_groups / groups
            ),
            ..Row::under("one rank's groups of 2^20", groups, torch_groups / 1000.0)
        },
    ])
}
