//! `nvls-rank-order` for the GPUs that the launcher gave the ranks.

use meshplan::{
    DeviceId, Finding, Launch, Plan,
    topo::{NcclVersion, Settings, Topology, nvls_rank_order},
};

/// Only indices in `CUDA_VISIBLE_DEVICES` show the order of a node's GPUs.
pub fn finding(
    launch: &Launch,
    plan: &Plan,
    nccl: Option<NcclVersion>,
    topology: Option<&Topology>,
) -> Option<Finding> {
    let node = plan.cluster().node_of(launch.rank()).ok()?;
    let visible = launch.visible_devices()?.devices().get(..plan.cluster().ranks_on(node).len())?;
    let devices: Vec<u32> = visible.iter().map(DeviceId::index).collect::<Option<_>>()?;
    nvls_rank_order(&settings(nccl), &devices, topology)
}

fn settings(nccl: Option<NcclVersion>) -> Settings {
    nccl.into_iter().fold(Settings::of_this_process(), Settings::nccl)
}
