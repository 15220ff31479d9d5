//! The public items of `meshplan-launch` in release 0.1.0.

use std::{
    fmt::Debug, fmt::Display, hash::Hash, str::FromStr,
};
use meshplan::{
    Cluster, ClusterBuilder, DeviceId, Finding, HostList, Launch, LaunchError, Launcher, MeshError,
    Rank, VisibleDevices,
};

mod by_the_crates_own_path {
    use launch::{
        DeviceId, HostList, Launch, LaunchError, Launcher, VisibleDevices,
    };
}

implements!(DeviceId: Clone + Debug + Display + Eq + Hash + Send + Sync);
fn device_id_index(it: &DeviceId) { let _: Option<u32> = DeviceId::index(it); }
const _: fn(u32) -> DeviceId = DeviceId::Index;
const _: fn(String) -> DeviceId = DeviceId::Gpu;
const _: fn(String) -> DeviceId = DeviceId::Mig;

implements!(HostList: Clone + Debug + Eq + FromStr + Send + Sync);
fn host_list_count(it: &HostList) { let _: u32 = HostList::count(it); }
fn host_list_iter(it: &HostList) { let _: Option<String> = HostList::iter(it).next(); }

implements!(Launch: Clone + Debug + Eq + Send + Sync);
fn launch_device(it: &Launch) { let _: Result<u32, LaunchError> = Launch::device(it); }
fn launch_detect<K: Into<String>, V: Into<String>>(vars: impl IntoIterator<Item = (K, V)>) { let _: Result<Launch, LaunchError> = Launch::detect(vars); }
fn launch_from_env() { let _: Result<Launch, LaunchError> = Launch::from_env(); }
fn launch_launcher(it: &Launch) { let _: Launcher = Launch::launcher(it); }
fn launch_ignored(it: &Launch) { let _: &[Launcher] = Launch::ignored(it); }
fn launch_rank(it: &Launch) { let _: Rank = Launch::rank(it); }
fn launch_world(it: &Launch) { let _: u32 = Launch::world(it); }
fn launch_local_rank(it: &Launch) { let _: Option<u32> = Launch::local_rank(it); }
fn launch_local_world(it: &Launch) { let _: Option<u32> = Launch::local_world(it); }
fn launch_node_rank(it: &Launch) { let _: Option<u32> = Launch::node_rank(it); }
fn launch_nodes(it: &Launch) { let _: Option<u32> = Launch::nodes(it); }
fn launch_node_names(it: &Launch) { let _: Option<&HostList> = Launch::node_names(it); }
fn launch_visible_devices(it: &Launch) { let _: Option<&VisibleDevices> = Launch::visible_devices(it); }
fn launch_findings(it: &Launch) { let _: Vec<Finding> = Launch::findings(it); }
fn launch_cluster(it: &Launch, stated: ClusterBuilder) { let _: Result<Cluster, LaunchError> = Launch::cluster(it, stated); }

implements!(LaunchError: Clone + Eq + From<MeshError> + Send + Sync + std::error::Error);
fn launch_error_variant_bad_value(it: LaunchError) { if let LaunchError::BadValue { variable, value, .. } = it { let _: &'static str = variable; let _: String = value; } }
fn launch_error_variant_missing(it: LaunchError) { if let LaunchError::Missing { launcher, variable, .. } = it { let _: Launcher = launcher; let _: &'static str = variable; } }
fn launch_error_variant_contradiction(it: LaunchError) { if let LaunchError::Contradiction { launcher, variable, value, actual, .. } = it { let _: Launcher = launcher; let _: &'static str = variable; let _: String = value; let _: u32 = actual; } }
fn launch_error_variant_allocation_shell(it: LaunchError) { let _ = matches!(it, LaunchError::AllocationShell { .. }); }
fn launch_error_variant_pod_without_torchrun(it: LaunchError) { if let LaunchError::PodWithoutTorchrun { value, .. } = it { let _: String = value; } }
fn launch_error_variant_unknown_launcher(it: LaunchError) { if let LaunchError::UnknownLauncher { name, .. } = it { let _: String = name; } }
fn launch_error_variant_bad_host_list(it: LaunchError) { if let LaunchError::BadHostList { list, .. } = it { let _: String = list; } }
fn launch_error_variant_stated_otherwise(it: LaunchError) { if let LaunchError::StatedOtherwise { launcher, key, stated, actual, .. } = it { let _: Launcher = launcher; let _: &'static str = key; let _: u32 = stated; let _: u32 = actual; } }
fn launch_error_variant_not_even_blocks(it: LaunchError) { let _ = matches!(it, LaunchError::NotEvenBlocks { .. }); }
fn launch_error_variant_wrong_hosts(it: LaunchError) { let _ = matches!(it, LaunchError::WrongHosts { .. }); }
fn launch_error_variant_no_device(it: LaunchError) { let _ = matches!(it, LaunchError::NoDevice { .. }); }
const _: fn(MeshError) -> LaunchError = LaunchError::Mesh;

implements!(Launcher: Copy + Debug + Display + Eq + FromStr + Hash + Send + Sync);
fn launcher_name(it: Launcher) { let _: &'static str = Launcher::name(it); }
const _: &[Launcher] = &[Launcher::Torchrun, Launcher::DeepSpeed, Launcher::Jsrun, Launcher::OpenMpi, Launcher::Mvapich, Launcher::Pals, Launcher::Hydra, Launcher::Flux, Launcher::Slurm, Launcher::Kubeflow, Launcher::Env, Launcher::SageMaker, Launcher::Single];

implements!(VisibleDevices: Clone + Debug + Eq + Send + Sync);
fn visible_devices_parse(value: &str) { let _: VisibleDevices = VisibleDevices::parse(value); }
fn visible_devices_devices(it: &VisibleDevices) { let _: &[DeviceId] = VisibleDevices::devices(it); }
