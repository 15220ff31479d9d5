//! The public items of `meshplan-mesh` in release 0.1.0.

use meshplan::ndarray;
use std::{
    fmt::Debug, fmt::Display, hash::Hash, str::FromStr,
};
use meshplan::{
    Axis, Cluster, ClusterBuilder, Coord, Finding, Fingerprint, GradientGroups, Group, GroupName,
    GroupRank, MAX_AXES, MAX_NAME_BYTES, MAX_RANKS, Members, Mesh, MeshError, Plan,
    PlannedCommunicator, Rank, Request, Scope, Severity, Split, Strategy,
};

use super::exact_size;

mod by_the_crates_own_path {
    use mesh::{
        Axis, Cluster, ClusterBuilder, Coord, Finding, Fingerprint, GradientGroups, Group,
        GroupName, GroupRank, MAX_AXES, MAX_NAME_BYTES, MAX_RANKS, Members, Mesh, MeshError, Plan,
        PlannedCommunicator, Rank, Request, Scope, Severity, Split, Strategy,
    };
}

implements!(Axis: Clone + Debug + Eq + Send + Sync);
fn axis_name(it: &Axis) { let _: &str = Axis::name(it); }
fn axis_size(it: &Axis) { let _: u32 = Axis::size(it); }
fn axis_group_name(it: &Axis) { let _: GroupName = Axis::group_name(it); }
fn axis_group(it: &Axis, rank: Rank) { let _: Result<Group<'_>, MeshError> = Axis::group(it, rank); }
fn axis_index(it: &Axis, rank: Rank) { let _: Result<GroupRank, MeshError> = Axis::index(it, rank); }
fn axis_previous(it: &Axis, rank: Rank) { let _: Result<Option<Rank>, MeshError> = Axis::previous(it, rank); }
fn axis_next(it: &Axis, rank: Rank) { let _: Result<Option<Rank>, MeshError> = Axis::next(it, rank); }
fn axis_split(it: &Axis, rank: Rank) { let _: Option<Split> = Axis::split(it, rank); }
fn axis_groups(it: &Axis) { let _: Option<Group<'_>> = exact_size(Axis::groups(it)).next(); }

implements!(Cluster: Clone + Debug + Eq + Send + Sync);
fn cluster_island_of_device(it: &Cluster) { let _: Option<&[u32]> = Cluster::island_of_device(it); }
fn cluster_builder() { let _: ClusterBuilder = Cluster::builder(); }
fn cluster_from_hosts<N: AsRef<str>>(hosts: impl IntoIterator<Item = N>) { let _: Result<Cluster, MeshError> = Cluster::from_hosts(hosts); }
fn cluster_world(it: &Cluster) { let _: u32 = Cluster::world(it); }
fn cluster_nodes(it: &Cluster) { let _: u32 = Cluster::nodes(it); }
fn cluster_ranks_per_node(it: &Cluster) { let _: Option<u32> = Cluster::ranks_per_node(it); }
fn cluster_devices_per_node(it: &Cluster) { let _: Option<u32> = Cluster::devices_per_node(it); }
fn cluster_devices_assumed(it: &Cluster) { let _: bool = Cluster::devices_assumed(it); }
fn cluster_placement_assumed(it: &Cluster) { let _: bool = Cluster::placement_assumed(it); }
fn cluster_is_even_blocks(it: &Cluster) { let _: bool = Cluster::is_even_blocks(it); }
fn cluster_node_of(it: &Cluster, rank: Rank) { let _: Result<u32, MeshError> = Cluster::node_of(it, rank); }
fn cluster_ranks_on(it: &Cluster, node: u32) { let _: Option<Rank> = exact_size(Cluster::ranks_on(it, node)).next_back(); }
fn cluster_host(it: &Cluster, node: u32) { let _: Option<&str> = Cluster::host(it, node); }
fn cluster_domain_of(it: &Cluster, node: u32) { let _: Option<u32> = Cluster::domain_of(it, node); }
fn cluster_nodes_per_domain(it: &Cluster) { let _: Option<u32> = Cluster::nodes_per_domain(it); }
fn cluster_scope(it: &Cluster, axis: &Axis) { let _: Scope = Cluster::scope(it, axis); }

implements!(ClusterBuilder: Clone + Debug + Default + Send + Sync);
fn cluster_builder_world(it: ClusterBuilder, world: u32) { let _: ClusterBuilder = ClusterBuilder::world(it, world); }
fn cluster_builder_nodes(it: ClusterBuilder, nodes: u32) { let _: ClusterBuilder = ClusterBuilder::nodes(it, nodes); }
fn cluster_builder_ranks_per_node(it: ClusterBuilder, ranks: u32) { let _: ClusterBuilder = ClusterBuilder::ranks_per_node(it, ranks); }
fn cluster_builder_devices_per_node(it: ClusterBuilder, devices: u32) { let _: ClusterBuilder = ClusterBuilder::devices_per_node(it, devices); }
fn cluster_builder_assume_devices_per_node(it: ClusterBuilder, devices: u32) { let _: ClusterBuilder = ClusterBuilder::assume_devices_per_node(it, devices); }
fn cluster_builder_assume_placement(it: ClusterBuilder) { let _: ClusterBuilder = ClusterBuilder::assume_placement(it); }
fn cluster_builder_hosts<N: AsRef<str>>(it: ClusterBuilder, hosts: impl IntoIterator<Item = N>) { let _: ClusterBuilder = ClusterBuilder::hosts(it, hosts); }
fn cluster_builder_node_of_rank(it: ClusterBuilder, ids: impl IntoIterator<Item = u32>) { let _: ClusterBuilder = ClusterBuilder::node_of_rank(it, ids); }
fn cluster_builder_nodes_per_domain(it: ClusterBuilder, nodes: u32) { let _: ClusterBuilder = ClusterBuilder::nodes_per_domain(it, nodes); }
fn cluster_builder_domain_of_node(it: ClusterBuilder, ids: impl IntoIterator<Item = u32>) { let _: ClusterBuilder = ClusterBuilder::domain_of_node(it, ids); }
fn cluster_builder_island_of_device(it: ClusterBuilder, ids: impl IntoIterator<Item = u32>) { let _: ClusterBuilder = ClusterBuilder::island_of_device(it, ids); }
fn cluster_builder_build(it: ClusterBuilder) { let _: Result<Cluster, MeshError> = ClusterBuilder::build(it); }

implements!(Coord: Copy + Debug + Eq + Hash + Send + Sync);

implements!(Finding: Clone + Debug + Display + Eq + Send + Sync);
fn finding_new(severity: Severity, code: &'static str, message: impl Into<String>, fix: impl Into<String>) { let _: Finding = Finding::new(severity, code, message, fix); }
fn finding_severity(it: &Finding) { let _: Severity = Finding::severity(it); }
fn finding_code(it: &Finding) { let _: &'static str = Finding::code(it); }
fn finding_message(it: &Finding) { let _: &str = Finding::message(it); }
fn finding_fix(it: &Finding) { let _: &str = Finding::fix(it); }

implements!(Fingerprint: Copy + Debug + Display + Hash + Ord + Send + Sync);

implements!(GradientGroups: Clone + Debug + Eq + Send + Sync);
fn gradient_groups_scatter(it: &GradientGroups) { let _: &Axis = GradientGroups::scatter(it); }
fn gradient_groups_replicas(it: &GradientGroups) { let _: &Axis = GradientGroups::replicas(it); }
fn gradient_groups_all(it: &GradientGroups) { let _: &Axis = GradientGroups::all(it); }

implements!(Group<'static>: Copy + Debug + Display + Eq + IntoIterator + Send + Sync);
fn group_size<'a>(it: &Group<'a>) { let _: u32 = Group::size(it); }
fn group_first<'a>(it: &Group<'a>) { let _: Rank = Group::first(it); }
fn group_get<'a>(it: &Group<'a>, index: GroupRank) { let _: Option<Rank> = Group::get(it, index); }
fn group_index_of<'a>(it: &Group<'a>, rank: Rank) { let _: Option<GroupRank> = Group::index_of(it, rank); }
fn group_iter<'a>(it: &Group<'a>) { let _: Members<'a> = Group::iter(it); }
fn group_to_vec<'a>(it: &Group<'a>) { let _: Vec<Rank> = Group::to_vec(it); }

implements!(GroupName: Copy + Debug + Display + Hash + Ord + Send + Sync);

implements!(GroupRank: Copy + Debug + Display + Hash + Ord + Send + Sync);
fn group_rank_field_0(it: GroupRank) -> u32 { it.0 }

const _: usize = MAX_AXES;

const _: usize = MAX_NAME_BYTES;

const _: u32 = MAX_RANKS;

implements!(Members<'static>: Clone + Debug + ExactSizeIterator + Iterator + Send + Sync);

implements!(Mesh: Clone + Debug + Display + Eq + Send + Sync);
fn mesh_new<N: AsRef<str>>(axes: impl IntoIterator<Item = (N, u32)>) { let _: Result<Mesh, MeshError> = Mesh::new(axes); }
fn mesh_infer<N: AsRef<str>>(world: u32, axes: impl IntoIterator<Item = (N, Option<u32>)>) { let _: Result<Mesh, MeshError> = Mesh::infer(world, axes); }
fn mesh_from_ranks<N: AsRef<str>>(axes: impl IntoIterator<Item = (N, u32)>, ranks: impl IntoIterator<Item = Rank>) { let _: Result<Mesh, MeshError> = Mesh::from_ranks(axes, ranks); }
fn mesh_from_array<N: AsRef<str>, D: ndarray::Dimension>(names: impl IntoIterator<Item = N>, ranks: &ndarray::ArrayRef<u32, D>) { let _: Result<Mesh, MeshError> = Mesh::from_array(names, ranks); }
fn mesh_by_node(cluster: &Cluster) { let _: Result<Mesh, MeshError> = Mesh::by_node(cluster); }
fn mesh_nested<N: AsRef<str>>(cluster: &Cluster, axes: impl IntoIterator<Item = (N, u32, u32)>) { let _: Result<Mesh, MeshError> = Mesh::nested(cluster, axes); }
fn mesh_megatron<N: AsRef<str>>(order: &str, sizes: impl IntoIterator<Item = (N, u32)>) { let _: Result<Mesh, MeshError> = Mesh::megatron(order, sizes); }
fn mesh_submesh<N: AsRef<str>>(it: &Mesh, names: impl IntoIterator<Item = N>, rank: Rank) { let _: Result<Mesh, MeshError> = Mesh::submesh(it, names, rank); }
fn mesh_permute<N: AsRef<str>>(it: &Mesh, names: impl IntoIterator<Item = N>) { let _: Result<Mesh, MeshError> = Mesh::permute(it, names); }
fn mesh_view<N: AsRef<str>>(it: &Mesh, name: &str, parts: impl IntoIterator<Item = N>) { let _: Result<Axis, MeshError> = Mesh::view(it, name, parts); }
fn mesh_flatten<N: AsRef<str>>(it: &Mesh, name: &str, parts: impl IntoIterator<Item = N>) { let _: Result<Mesh, MeshError> = Mesh::flatten(it, name, parts); }
fn mesh_unflatten<N: AsRef<str>>(it: &Mesh, name: &str, parts: impl IntoIterator<Item = (N, u32)>) { let _: Result<Mesh, MeshError> = Mesh::unflatten(it, name, parts); }
fn mesh_shifted(it: &Mesh, offset: u32) { let _: Result<Mesh, MeshError> = Mesh::shifted(it, offset); }
fn mesh_axes(it: &Mesh) { let _: &[Axis] = Mesh::axes(it); }
fn mesh_axis(it: &Mesh, name: &str) { let _: Result<&Axis, MeshError> = Mesh::axis(it, name); }
fn mesh_shape(it: &Mesh) { let _: &[u32] = Mesh::shape(it); }
fn mesh_size(it: &Mesh) { let _: u32 = Mesh::size(it); }
fn mesh_contains(it: &Mesh, rank: Rank) { let _: bool = Mesh::contains(it, rank); }
fn mesh_coord_of(it: &Mesh, rank: Rank) { let _: Result<Coord, MeshError> = Mesh::coord_of(it, rank); }
fn mesh_rank_of(it: &Mesh, coord: &[u32]) { let _: Result<Rank, MeshError> = Mesh::rank_of(it, coord); }
fn mesh_ranks(it: &Mesh) { let _: Option<Rank> = exact_size(Mesh::ranks(it)).next(); }
fn mesh_to_array(it: &Mesh) { let _: ndarray::ArrayD<u32> = Mesh::to_array(it); }

implements!(MeshError: Clone + Eq + Send + Sync + std::error::Error);
fn mesh_error_variant_count_out_of_range(it: MeshError) { if let MeshError::CountOutOfRange { key, value, .. } = it { let _: &'static str = key; let _: u64 = value; } }
fn mesh_error_variant_name_length(it: MeshError) { if let MeshError::NameLength { key, bytes, .. } = it { let _: &'static str = key; let _: usize = bytes; } }
fn mesh_error_variant_too_many_entries(it: MeshError) { if let MeshError::TooManyEntries { key, limit, .. } = it { let _: &'static str = key; let _: usize = limit; } }
fn mesh_error_variant_exclusive(it: MeshError) { if let MeshError::Exclusive { first, second, .. } = it { let _: &'static str = first; let _: &'static str = second; } }
fn mesh_error_variant_world_unknown(it: MeshError) { let _ = matches!(it, MeshError::WorldUnknown { .. }); }
fn mesh_error_variant_placement_unknown(it: MeshError) { if let MeshError::PlacementUnknown { world, .. } = it { let _: u32 = world; } }
fn mesh_error_variant_contradiction(it: MeshError) { if let MeshError::Contradiction { key, stated, actual, .. } = it { let _: &'static str = key; let _: u32 = stated; let _: u32 = actual; } }
fn mesh_error_variant_uneven_blocks(it: MeshError) { if let MeshError::UnevenBlocks { world, key, value, assumed, .. } = it { let _: u32 = world; let _: &'static str = key; let _: u32 = value; let _: bool = assumed; } }
fn mesh_error_variant_too_few_devices(it: MeshError) { if let MeshError::TooFewDevices { ranks, devices, nodes_needed, .. } = it { let _: u32 = ranks; let _: u32 = devices; let _: u32 = nodes_needed; } }
fn mesh_error_variant_domain_count(it: MeshError) { if let MeshError::DomainCount { listed, nodes, .. } = it { let _: usize = listed; let _: u32 = nodes; } }
fn mesh_error_variant_uneven_nodes(it: MeshError) { let _ = matches!(it, MeshError::UnevenNodes { .. }); }
fn mesh_error_variant_no_common_shard(it: MeshError) { if let MeshError::NoCommonShard { common, strategy, .. } = it { let _: u32 = common; let _: Strategy = strategy; } }
fn mesh_error_variant_unknown_strategy(it: MeshError) { if let MeshError::UnknownStrategy { name, .. } = it { let _: String = name; } }
fn mesh_error_variant_not_a_divisor(it: MeshError) { if let MeshError::NotADivisor { key, product, world, .. } = it { let _: &'static str = key; let _: u64 = product; let _: u32 = world; } }
fn mesh_error_variant_uneven_degree(it: MeshError) { if let MeshError::UnevenDegree { key, value, data, world, .. } = it { let _: &'static str = key; let _: u32 = value; let _: u32 = data; let _: u32 = world; } }
fn mesh_error_variant_wrong_product(it: MeshError) { if let MeshError::WrongProduct { key, product, expected, .. } = it { let _: &'static str = key; let _: u64 = product; let _: u32 = expected; } }
fn mesh_error_variant_fixed_by_strategy(it: MeshError) { if let MeshError::FixedByStrategy { strategy, key, value, needed, .. } = it { let _: Strategy = strategy; let _: &'static str = key; let _: u32 = value; let _: u32 = needed; } }
fn mesh_error_variant_uneven_experts(it: MeshError) { if let MeshError::UnevenExperts { ep, pool, .. } = it { let _: u32 = ep; let _: u32 = pool; } }
fn mesh_error_variant_expert_order(it: MeshError) { if let MeshError::ExpertOrder { ep, .. } = it { let _: u32 = ep; } }
fn mesh_error_variant_order_omits(it: MeshError) { if let MeshError::OrderOmits { name, size, .. } = it { let _: String = name; let _: u32 = size; } }
fn mesh_error_variant_too_many_axes(it: MeshError) { if let MeshError::TooManyAxes { count, .. } = it { let _: usize = count; } }
fn mesh_error_variant_axis_size(it: MeshError) { if let MeshError::AxisSize { name, size, .. } = it { let _: String = name; let _: u64 = size; } }
fn mesh_error_variant_too_many_ranks(it: MeshError) { let _ = matches!(it, MeshError::TooManyRanks { .. }); }
fn mesh_error_variant_two_inferred(it: MeshError) { if let MeshError::TwoInferred { first, second, .. } = it { let _: String = first; let _: String = second; } }
fn mesh_error_variant_repeated_name(it: MeshError) { if let MeshError::RepeatedName { key, name, .. } = it { let _: &'static str = key; let _: String = name; } }
fn mesh_error_variant_name_taken(it: MeshError) { if let MeshError::NameTaken { key, name, .. } = it { let _: &'static str = key; let _: String = name; } }
fn mesh_error_variant_unknown_axis(it: MeshError) { if let MeshError::UnknownAxis { key, name, .. } = it { let _: &'static str = key; let _: String = name; } }
fn mesh_error_variant_out_of_mesh_order(it: MeshError) { if let MeshError::OutOfMeshOrder { outer, inner, .. } = it { let _: String = outer; let _: String = inner; } }
fn mesh_error_variant_name_count(it: MeshError) { if let MeshError::NameCount { names, dims, .. } = it { let _: usize = names; let _: usize = dims; } }
fn mesh_error_variant_repeated_rank(it: MeshError) { if let MeshError::RepeatedRank { rank, first, second, .. } = it { let _: Rank = rank; let _: u32 = first; let _: u32 = second; } }
fn mesh_error_variant_rank_too_high(it: MeshError) { if let MeshError::RankTooHigh { rank, .. } = it { let _: u64 = rank; } }
fn mesh_error_variant_rank_not_in_world(it: MeshError) { if let MeshError::RankNotInWorld { rank, world, .. } = it { let _: Rank = rank; let _: u32 = world; } }
fn mesh_error_variant_rank_not_in_mesh(it: MeshError) { if let MeshError::RankNotInMesh { rank, size, .. } = it { let _: Rank = rank; let _: u32 = size; } }
fn mesh_error_variant_coord_outside(it: MeshError) { if let MeshError::CoordOutside { coord, shape, .. } = it { let _: Vec<u32> = coord; let _: Vec<u32> = shape; } }
fn mesh_error_variant_no_strategy(it: MeshError) { let _ = matches!(it, MeshError::NoStrategy { .. }); }

implements!(Plan: Clone + Debug + Eq + Send + Sync);
fn plan_cluster(it: &Plan) { let _: &Cluster = Plan::cluster(it); }
fn plan_strategy(it: &Plan) { let _: Option<Strategy> = Plan::strategy(it); }
fn plan_mesh(it: &Plan) { let _: &Mesh = Plan::mesh(it); }
fn plan_views(it: &Plan) { let _: &[Axis] = Plan::views(it); }
fn plan_added_views(it: &Plan) { let _: Option<(&str, &[String])> = Plan::added_views(it).next(); }
fn plan_dedicated(it: &Plan) { let _: Option<(&str, &str)> = Plan::dedicated(it).next(); }
fn plan_axis(it: &Plan, name: &str) { let _: Result<&Axis, MeshError> = Plan::axis(it, name); }
fn plan_dense_gradients(it: &Plan) { let _: Result<&GradientGroups, MeshError> = Plan::dense_gradients(it); }
fn plan_expert_gradients(it: &Plan) { let _: Result<&GradientGroups, MeshError> = Plan::expert_gradients(it); }
fn plan_communicators(it: &Plan) { let _: &[PlannedCommunicator] = Plan::communicators(it); }
fn plan_communicator_of(it: &Plan, axis: &Axis) { let _: Option<usize> = Plan::communicator_of(it, axis); }
fn plan_fingerprint(it: &Plan) { let _: Fingerprint = Plan::fingerprint(it); }
fn plan_findings(it: &Plan) { let _: Vec<Finding> = Plan::findings(it); }

implements!(PlannedCommunicator: Clone + Debug + Eq + Send + Sync);
fn planned_communicator_axis(it: &PlannedCommunicator) { let _: &Axis = PlannedCommunicator::axis(it); }
fn planned_communicator_label(it: &PlannedCommunicator) { let _: Option<&str> = PlannedCommunicator::label(it); }
fn planned_communicator_name(it: &PlannedCommunicator) { let _: &str = PlannedCommunicator::name(it); }

implements!(Rank: Copy + Debug + Display + Hash + Ord + Send + Sync);
fn rank_field_0(it: Rank) -> u32 { it.0 }

implements!(Request: Clone + Debug + Default + Eq + Send + Sync);
fn request_new(strategy: Strategy) { let _: Request = Request::new(strategy); }
fn request_from_axes<N: Into<String>>(axes: impl IntoIterator<Item = (N, Option<u32>)>) { let _: Request = Request::from_axes(axes); }
fn request_from_mesh(mesh: Mesh) { let _: Request = Request::from_mesh(mesh); }
fn request_shard(it: Request, size: u32) { let _: Request = Request::shard(it, size); }
fn request_replicate(it: Request, size: u32) { let _: Request = Request::replicate(it, size); }
fn request_pp(it: Request, size: u32) { let _: Request = Request::pp(it, size); }
fn request_cp(it: Request, size: u32) { let _: Request = Request::cp(it, size); }
fn request_tp(it: Request, size: u32) { let _: Request = Request::tp(it, size); }
fn request_ep(it: Request, size: u32) { let _: Request = Request::ep(it, size); }
fn request_order<N: Into<String>>(it: Request, names: impl IntoIterator<Item = N>) { let _: Request = Request::order(it, names); }
fn request_megatron_order(it: Request, order: &str) { let _: Request = Request::megatron_order(it, order); }
fn request_view<N: Into<String>>(it: Request, name: impl Into<String>, parts: impl IntoIterator<Item = N>) { let _: Request = Request::view(it, name, parts); }
fn request_communicator(it: Request, view: impl Into<String>) { let _: Request = Request::communicator(it, view); }
fn request_dedicated(it: Request, label: impl Into<String>, axis: impl Into<String>) { let _: Request = Request::dedicated(it, label, axis); }
fn request_resolve(it: &Request, cluster: &Cluster) { let _: Result<Plan, MeshError> = Request::resolve(it, cluster); }

implements!(Scope: Copy + Debug + Display + Hash + Ord + Send + Sync);
const _: &[Scope] = &[Scope::None, Scope::IntraNode, Scope::IntraDomain, Scope::InterNode];

implements!(Severity: Copy + Debug + Display + Hash + Ord + Send + Sync);
const _: &[Severity] = &[Severity::Note, Severity::Warning, Severity::Error];

implements!(Split: Copy + Debug + Eq + Hash + Send + Sync);
fn split_field_colour(it: Split) -> u32 { it.colour }
fn split_field_key(it: Split) -> u32 { it.key }

implements!(Strategy: Copy + Debug + Default + Display + Eq + FromStr + Hash + Send + Sync);
fn strategy_name(it: Strategy) { let _: &'static str = Strategy::name(it); }
fn strategy_is_hybrid(it: Strategy) { let _: bool = Strategy::is_hybrid(it); }
const _: &[Strategy] = &[Strategy::Hybrid, Strategy::Full, Strategy::Zero2, Strategy::HybridZero2, Strategy::Zero1, Strategy::Replicate];
