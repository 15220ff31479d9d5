//! `nvls-rank-order` for the GPUs that the launcher gave the ranks.

use meshplan::{
    DeviceId, Finding, Joined, Launch, Plan, Rank, text,
    topo::{Evidence, NcclVersion, Settings, Topology, nvls_rank_order},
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

/// For the first node of `job` that is affected. Without a `topology`, it is taken to be built
/// like this machine.
pub fn finding_in(
    job: &Joined,
    nccl: Option<NcclVersion>,
    topology: Option<&Topology>,
) -> Option<Finding> {
    let own = (topology.is_none() && !job.device_orders().is_empty())
        .then(|| Evidence::this_machine().topology())
        .flatten();
    job.device_orders().iter().find_map(|(node, devices)| {
        let found = nvls_rank_order(&settings(nccl), devices, topology.or(own.as_ref()))?;
        let ranks: Vec<Rank> = job.cluster().ranks_on(*node).collect();
        let message = format!("on the node of ranks {}, {}", text::ranges(ranks), found.message());
        Some(Finding::new(found.severity(), found.code(), message, found.fix()))
    })
}

fn settings(nccl: Option<NcclVersion>) -> Settings {
    nccl.into_iter().fold(Settings::from_env(), Settings::nccl)
}
