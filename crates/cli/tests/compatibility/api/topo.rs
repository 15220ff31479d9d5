//! The public items of `meshplan-topo` in release 0.1.0.

use std::{
    fmt::Debug, fmt::Display, hash::Hash, io::Read, path::Path, str::FromStr,
};
use meshplan::{
    Axis, Cluster, ClusterBuilder, Finding, topo::Benchmark, topo::DevicePath, topo::Diagnosis,
    topo::Evidence, topo::FileKind, topo::Gpu, topo::Limit, topo::LinkKind, topo::NcclVersion,
    topo::Nic, topo::Part, topo::PartKind, topo::PathType, topo::Paths, topo::Remedy, topo::Rings,
    topo::Settings, topo::Source, topo::TopoError, topo::Topology, topo::nvls_rank_order,
};

mod by_the_crates_own_path {
    use topo::{
        Benchmark, DevicePath, Diagnosis, Evidence, FileKind, Gpu, Limit, LinkKind, NcclVersion,
        Nic, Part, PartKind, PathType, Paths, Remedy, Rings, Settings, Source, TopoError, Topology,
        nvls_rank_order,
    };
}

implements!(Benchmark: Clone + Debug + PartialEq + Send + Sync);
fn benchmark_ranks(it: &Benchmark) { let _: Option<u32> = Benchmark::ranks(it); }
fn benchmark_nodes(it: &Benchmark) { let _: Option<u32> = Benchmark::nodes(it); }
fn benchmark_field_collective(it: Benchmark) -> Option<String> { it.collective }
fn benchmark_field_busbw_gb_s(it: Benchmark) -> f64 { it.busbw_gb_s }
fn benchmark_field_bytes(it: Benchmark) -> u64 { it.bytes }
fn benchmark_field_source(it: Benchmark) -> Source { it.source }

implements!(DevicePath: Copy + Debug + PartialEq + Send + Sync);
fn device_path_field_kind(it: DevicePath) -> PathType { it.kind }
fn device_path_field_gb_s(it: DevicePath) -> Option<f64> { it.gb_s }
fn device_path_field_direct(it: DevicePath) -> Option<bool> { it.direct }

implements!(Diagnosis: Clone + Debug + Send + Sync);
fn diagnosis_nccl(it: &Diagnosis) { let _: Option<NcclVersion> = Diagnosis::nccl(it); }
fn diagnosis_nodes(it: &Diagnosis) { let _: u32 = Diagnosis::nodes(it); }
fn diagnosis_variables(it: &Diagnosis) { let _: Option<(&str, &str)> = Diagnosis::variables(it).next(); }
fn diagnosis_topology(it: &Diagnosis) { let _: Option<&Topology> = Diagnosis::topology(it); }
fn diagnosis_paths(it: &Diagnosis) { let _: Option<&Paths> = Diagnosis::paths(it); }
fn diagnosis_rings(it: &Diagnosis) { let _: Option<&Rings> = Diagnosis::rings(it); }
fn diagnosis_observed(it: &Diagnosis) { let _: Option<&Rings> = Diagnosis::observed(it); }
fn diagnosis_predicted(it: &Diagnosis) { let _: Option<&Rings> = Diagnosis::predicted(it); }
fn diagnosis_axis_rings(it: &Diagnosis, cluster: &Cluster, axis: &Axis) { let _: Option<Rings> = Diagnosis::axis_rings(it, cluster, axis); }
fn diagnosis_remedies(it: &Diagnosis) { let _: &[Remedy] = Diagnosis::remedies(it); }
fn diagnosis_findings(it: &Diagnosis) { let _: &[Finding] = Diagnosis::findings(it); }
fn diagnosis_unknowns(it: &Diagnosis) { let _: &[String] = Diagnosis::unknowns(it); }

implements!(Evidence: Clone + Debug + Default + Send + Sync);
fn evidence_diagnose(it: &Evidence, settings: &Settings, nodes: Option<u32>) { let _: Result<Diagnosis, TopoError> = Evidence::diagnose(it, settings, nodes); }
fn evidence_load(it: &mut Evidence, path: impl AsRef<Path>) { let _: Result<(), TopoError> = Evidence::load(it, path); }
fn evidence_read(it: &mut Evidence, name: &str, reader: impl Read) { let _: Result<(), TopoError> = Evidence::read(it, name, reader); }
fn evidence_files(it: &Evidence) { let _: Option<(&str, &[FileKind])> = Evidence::files(it).next(); }
fn evidence_benchmarks(it: &Evidence) { let _: &[Benchmark] = Evidence::benchmarks(it); }
fn evidence_topology(it: &Evidence) { let _: Option<Topology> = Evidence::topology(it); }
fn evidence_this_machine() { let _: Evidence = Evidence::this_machine(); }

implements!(FileKind: Copy + Debug + Display + Hash + Ord + Send + Sync);
const _: &[FileKind] = &[FileKind::Topology, FileKind::Graph, FileKind::Log, FileKind::Matrix, FileKind::Table, FileKind::Machine];

implements!(Gpu: Clone + Debug + PartialEq + Send + Sync);
fn gpu_dev(it: &Gpu) { let _: u32 = Gpu::dev(it); }
fn gpu_part(it: &Gpu) { let _: usize = Gpu::part(it); }
fn gpu_sm(it: &Gpu) { let _: Option<u32> = Gpu::sm(it); }
fn gpu_nvlinks(it: &Gpu) { let _: u32 = Gpu::nvlinks(it); }

implements!(Limit: Clone + Debug + Display + PartialEq + Send + Sync);
fn limit_kind(it: &Limit) { let _: LinkKind = Limit::kind(it); }
fn limit_part(it: &Limit) { let _: usize = Limit::part(it); }
fn limit_gb_s(it: &Limit) { let _: f64 = Limit::gb_s(it); }
fn limit_source(it: &Limit) { let _: &Source = Limit::source(it); }

implements!(LinkKind: Copy + Debug + Hash + Ord + Send + Sync);
const _: &[LinkKind] = &[LinkKind::Wire, LinkKind::CardPci, LinkKind::GpuPci, LinkKind::SwitchUplink, LinkKind::Socket, LinkKind::Nvlink, LinkKind::GpuToCpu];

implements!(NcclVersion: Copy + Debug + Display + From<(u32, u32, u32)> + FromStr + Hash + Ord + Send + Sync);
const _: NcclVersion = NcclVersion::NEWEST;
fn nccl_version_new(major: u32, minor: u32, patch: u32) { let _: NcclVersion = NcclVersion::new(major, minor, patch); }
fn nccl_version_numbers(it: NcclVersion) { let _: (u32, u32, u32) = NcclVersion::numbers(it); }

implements!(Nic: Clone + Debug + PartialEq + Send + Sync);
fn nic_dev(it: &Nic) { let _: u32 = Nic::dev(it); }
fn nic_name(it: &Nic) { let _: &str = Nic::name(it); }
fn nic_part(it: &Nic) { let _: usize = Nic::part(it); }
fn nic_gb_s(it: &Nic) { let _: Option<f64> = Nic::gb_s(it); }

implements!(Part: Clone + Debug + PartialEq + Send + Sync);
fn part_kind(it: &Part) { let _: PartKind = Part::kind(it); }
fn part_id(it: &Part) { let _: &str = Part::id(it); }
fn part_parent(it: &Part) { let _: Option<usize> = Part::parent(it); }
fn part_uplink_gb_s(it: &Part) { let _: Option<f64> = Part::uplink_gb_s(it); }
fn part_source(it: &Part) { let _: &Source = Part::source(it); }

implements!(PartKind: Copy + Debug + Eq + Hash + Send + Sync);
const _: &[PartKind] = &[PartKind::Cpu, PartKind::Switch, PartKind::Gpu, PartKind::Card, PartKind::Other];

implements!(PathType: Copy + Debug + Display + Hash + Ord + Send + Sync);
const _: &[PathType] = &[PathType::Loc, PathType::Nvl, PathType::Nvb, PathType::C2c, PathType::Pix, PathType::Pxb, PathType::P2c, PathType::Pxn, PathType::Phb, PathType::Sys, PathType::Net, PathType::Dis];

implements!(Paths: Clone + Debug + PartialEq + Send + Sync);
fn paths_field_gpu_gpu(it: Paths) -> Vec<Vec<DevicePath>> { it.gpu_gpu }
fn paths_field_gpu_nic(it: Paths) -> Vec<Vec<DevicePath>> { it.gpu_nic }
fn paths_field_nic_gpu(it: Paths) -> Vec<Vec<DevicePath>> { it.nic_gpu }

implements!(Remedy: Clone + Debug + PartialEq + Send + Sync);
fn remedy_field_change(it: Remedy) -> String { it.change }
fn remedy_field_gb_s(it: Remedy) -> f64 { it.gb_s }

implements!(Rings: Clone + Debug + PartialEq + Send + Sync);
fn rings_channels(it: &Rings) { let _: u32 = Rings::channels(it); }
fn rings_gb_s(it: &Rings) { let _: f64 = Rings::gb_s(it); }
fn rings_nics(it: &Rings) { let _: &[u32] = Rings::nics(it); }
fn rings_limit(it: &Rings) { let _: Option<&Limit> = Rings::limit(it); }
fn rings_observed(it: &Rings) { let _: Option<&Source> = Rings::observed(it); }

implements!(Settings: Clone + Debug + Default + PartialEq + Send + Sync);
fn settings_from_vars<K: AsRef<str>, V: AsRef<str>>(vars: impl IntoIterator<Item = (K, V)>) { let _: Settings = Settings::from_vars(vars); }
fn settings_from_env() { let _: Settings = Settings::from_env(); }
fn settings_nccl(it: Settings, version: NcclVersion) { let _: Settings = Settings::nccl(it, version); }
fn settings_driver_p2p(it: Settings, allowed: bool) { let _: Settings = Settings::driver_p2p(it, allowed); }
fn settings_set(it: Settings, name: &str, value: &str) { let _: Result<Settings, TopoError> = Settings::set(it, name, value); }

implements!(Source: Clone + Debug + Display + Eq + Send + Sync);
fn source_file(it: &Source) { let _: &str = Source::file(it); }
fn source_line(it: &Source) { let _: Option<u64> = Source::line(it); }

implements!(TopoError: Send + Sync + std::error::Error);
fn topo_error_variant_unreadable(it: TopoError) { if let TopoError::Unreadable { file, reason, .. } = it { let _: String = file; let _: std::io::Error = reason; } }
fn topo_error_variant_malformed(it: TopoError) { if let TopoError::Malformed { at, problem, .. } = it { let _: Source = at; let _: String = problem; } }
fn topo_error_variant_no_gpus(it: TopoError) { if let TopoError::NoGpus { file, .. } = it { let _: String = file; } }
fn topo_error_variant_bad_setting(it: TopoError) { if let TopoError::BadSetting { name, value, expected, .. } = it { let _: String = name; let _: String = value; let _: String = expected; } }

implements!(Topology: Clone + Debug + PartialEq + Send + Sync);
fn topology_paths(it: &Topology, settings: &Settings) { let _: Result<Paths, TopoError> = Topology::paths(it, settings); }
fn topology_axis_rings(it: &Topology, settings: &Settings, cluster: &Cluster, axis: &Axis) { let _: Result<Option<Rings>, TopoError> = Topology::axis_rings(it, settings, cluster, axis); }
fn topology_rings(it: &Topology, settings: &Settings, nodes: u32) { let _: Result<Option<Rings>, TopoError> = Topology::rings(it, settings, nodes); }
fn topology_islands(it: &Topology) { let _: Vec<Vec<u32>> = Topology::islands(it); }
fn topology_load(path: impl AsRef<Path>) { let _: Result<Topology, TopoError> = Topology::load(path); }
fn topology_read(name: &str, reader: impl Read) { let _: Result<Topology, TopoError> = Topology::read(name, reader); }
fn topology_devices_per_node(it: &Topology) { let _: u32 = Topology::devices_per_node(it); }
fn topology_describe(it: &Topology, cluster: ClusterBuilder) { let _: ClusterBuilder = Topology::describe(it, cluster); }
fn topology_parts(it: &Topology) { let _: &[Part] = Topology::parts(it); }
fn topology_gpus(it: &Topology) { let _: &[Gpu] = Topology::gpus(it); }
fn topology_nics(it: &Topology) { let _: &[Nic] = Topology::nics(it); }
fn topology_source(it: &Topology) { let _: &Source = Topology::source(it); }
fn topology_under(it: &Topology, settings: &Settings) { let _: Result<Topology, TopoError> = Topology::under(it, settings); }

fn call_nvls_rank_order(settings: &Settings, devices: &[u32], topology: Option<&Topology>) { let _: Option<Finding> = nvls_rank_order(settings, devices, topology); }
