//! `meshplan env`.

use meshplan::{
    Launch,
    report::{self, EnvSummary},
};
use util::text::shown;

use crate::{
    output::{Output, Result},
    table::labelled,
};

#[derive(clap::Args)]
#[command(
    after_help = "MESHPLAN_LAUNCHER=NAME picks the launcher, and MESHPLAN_DEVICE=N the CUDA ordinal."
)]
pub struct Args {}

pub fn run(output: &Output) -> Result<u8> {
    output.print(&report::env(&Launch::from_env()?), text)
}

fn text(summary: &EnvSummary) -> String {
    let launch = summary.launch();
    let host = summary.host().map_or(String::new(), |host| format!(" ({})", shown(host)));
    let mut device = or_unknown(launch.device().ok());
    let visible = match launch.visible_devices().map(|visible| visible.devices()) {
        None => "all (CUDA_VISIBLE_DEVICES is unset)".to_owned(),
        Some([]) => {
            device = "none".to_owned();
            "none".to_owned()
        }
        Some(ids) => ids.iter().map(|id| shown(&id.to_string())).collect::<Vec<_>>().join(", "),
    };
    labelled([
        ("launcher", launch.launcher().name().to_owned()),
        ("rank", format!("{} of {}", launch.rank(), launch.world())),
        ("local rank", index_of(launch.local_rank(), launch.local_world())),
        ("node", index_of(launch.node_rank(), launch.nodes()) + &host),
        ("device", device),
        ("visible", visible),
    ])
}

fn or_unknown(value: Option<u32>) -> String {
    value.map_or("unknown".to_owned(), |value| value.to_string())
}

/// `3 of 8`.
fn index_of(index: Option<u32>, count: Option<u32>) -> String {
    if index.is_none() && count.is_none() {
        return "unknown".to_owned();
    }
    format!("{} of {}", or_unknown(index), or_unknown(count))
}
