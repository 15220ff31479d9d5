//! Pictures and pages of a plan or a diagnosis. Each is one file that works offline, and every name
//! in it stays text.
//!
//! ```
//! use meshplan::{Cluster, Request, Strategy, draw};
//!
//! let cluster = Cluster::builder().nodes(2).devices_per_node(8).build()?;
//! let plan = Request::new(Strategy::Hybrid).resolve(&cluster)?;
//! assert!(draw::plan_svg(&plan, None).contains("2 × 8 mesh"));
//! let page = draw::plan_html(&plan, None, &plan.findings())?;
//! assert!(page.starts_with("<!doctype html>"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod diagnosis;
mod file;
mod outline;
mod picture;
mod plan;
mod tree;

use std::{io, path::PathBuf};

pub use diagnosis::diagnosis_html;
#[doc(hidden)]
pub use file::{check_target, save};
pub use picture::plan_svg;
pub use plan::plan_html;

/// Why a page was not made or not saved.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DrawError {
    /// The plan is too large for a page, which lists every group.
    #[error(
        "a page holds up to {most} ranks, and this plan has {world}; the SVG picture takes any number"
    )]
    #[non_exhaustive]
    TooManyRanks {
        /// The plan's ranks.
        world: u32,
        /// The limit.
        most: u32,
    },
    /// The file holds something else, such as the job or the topology.
    #[error("{path:?} exists and is no page or picture; choose another name, or remove it first")]
    #[doc(hidden)]
    WouldOverwrite {
        /// The file.
        path: PathBuf,
    },
    /// The file cannot be written.
    #[error("cannot write {path:?}: {cause}")]
    #[doc(hidden)]
    Write {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

const STYLE: &str = include_str!("../../templates/page.css");

/// Light enough for dark numbers. Their count is prime, so that groups a usual stride apart differ.
const COLOURS: [&str; 13] = [
    "#7db7f0", "#ffb066", "#7fd08a", "#f58f9b", "#bfa2f2", "#f0dc5e", "#62d3cf", "#d2a98a",
    "#f7b6e6", "#b5c94f", "#b9e2fa", "#e08ad6", "#c9f0b8",
];

/// Templates escape markup. This spells out what XML forbids, and what would hide or reorder text.
fn legible(text: &str) -> String {
    let mut legible = String::with_capacity(text.len());
    for c in text.chars() {
        if mesh::text::garbles(c) || matches!(c, '\u{fffe}' | '\u{ffff}') {
            legible.extend(c.escape_default());
        } else {
            legible.push(c);
        }
    }
    legible
}

/// At most `most` characters. The middle goes, since names tend to differ at their ends.
fn shortened(text: &str, most: usize) -> String {
    let chars: Vec<char> = legible(text).chars().collect();
    if chars.len() <= most {
        return chars.into_iter().collect();
    }
    let (head, tail) = (most / 2, (most - 1) / 2);
    chars[..head].iter().chain(&['…']).chain(&chars[chars.len() - tail..]).collect()
}

/// About how many pixels `text` takes in a monospace font of `size` pixels.
fn text_width(text: &str, size: usize) -> usize {
    let fifths: usize = text.chars().map(|c| if c < '\u{2e80}' { 3 } else { 5 }).sum();
    (fifths * size).div_ceil(5)
}

fn count(findings: &[mesh::Finding]) -> String {
    mesh::text::counted(findings.len() as u64, "finding")
}

fn render(template: &impl askama::Template) -> String {
    template.render().expect("strings and numbers can always be written to a string") + "\n"
}
