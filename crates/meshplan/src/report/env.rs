//! The report of `meshplan env`.

use launch::{DeviceId, Launch, Launcher};
use schemars::JsonSchema;
use serde::Serialize;

use super::{Report, fields::Name};

/// What the launcher's variables say about this process.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct EnvSummary {
    #[serde(skip)]
    launch: Launch,
    /// The launcher that won.
    launcher: Name<Launcher>,
    /// Other launchers whose variables are set.
    ignored: Vec<Name<Launcher>>,
    /// This process's rank.
    rank: u32,
    /// The number of ranks.
    world: u32,
    /// Its place on its node. Null where the launcher does not say.
    local_rank: Option<u32>,
    /// The ranks on its node. Null where the launcher does not say.
    local_world: Option<u32>,
    /// The number of nodes. Null where the launcher does not say.
    nodes: Option<u32>,
    /// Its node, from 0. Null where the launcher does not say.
    node_rank: Option<u32>,
    /// This node's name in a Slurm step, else null.
    host: Option<String>,
    /// The CUDA ordinal to use; null if there is none or it is unknown.
    device: Option<u32>,
    /// `CUDA_VISIBLE_DEVICES` as the driver reads it; null if unset.
    visible_devices: Option<Vec<String>>,
}

impl EnvSummary {
    /// What the variables say.
    pub fn launch(&self) -> &Launch {
        &self.launch
    }

    /// This node's name, if the launcher lists the nodes.
    pub fn host(&self) -> Option<&str> {
        self.host.as_deref()
    }
}

/// What `launch` says about this process, and what is wrong with it.
pub fn env(launch: &Launch) -> Report<EnvSummary> {
    let host = match (launch.node_names(), launch.node_rank()) {
        (Some(hosts), Some(node)) => hosts.iter().nth(node as usize),
        _ => None,
    };
    let visible = launch.visible_devices().map(|visible| visible.devices());
    let summary = EnvSummary {
        launch: launch.clone(),
        launcher: Name(launch.launcher()),
        ignored: launch.ignored().iter().copied().map(Name).collect(),
        rank: launch.rank().0,
        world: launch.world(),
        local_rank: launch.local_rank(),
        local_world: launch.local_world(),
        nodes: launch.nodes(),
        node_rank: launch.node_rank(),
        host,
        device: launch.device().ok(),
        visible_devices: visible.map(|devices| devices.iter().map(DeviceId::to_string).collect()),
    };
    Report::new(summary, launch.findings())
}
