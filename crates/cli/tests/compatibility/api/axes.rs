//! The public items of `meshplan-axes` in release 0.1.0.

use meshplan::ndarray;
use std::{
    fmt::Debug, fmt::Display, hash::Hash,
};
use meshplan::{
    AxesError, Axis, AxisMap, AxisMapBuilder, Decision, MAX_DIMS, Mesh, MeshError, MeshResource,
    Placement, Rank, Reshard, ReshardStep, Rule, Rules, Shard, Sharding, Spec, StepKind, Strategy,
    TrainingState, Verdict,
};

use super::exact_size;

mod by_the_crates_own_path {
    use axes::{
        AxesError, AxisMap, AxisMapBuilder, Decision, MAX_DIMS, MeshResource, Placement, Reshard,
        ReshardStep, Rule, Rules, Shard, Sharding, Spec, StepKind, TrainingState, Verdict,
    };
}

implements!(AxesError: Clone + Eq + From<MeshError> + Send + Sync + std::error::Error);
fn axes_error_variant_no_rules(it: AxesError) { let _ = matches!(it, AxesError::NoRules { .. }); }
fn axes_error_variant_rule_axis_unknown(it: AxesError) { if let AxesError::RuleAxisUnknown { rule, axis, .. } = it { let _: Rule = rule; let _: String = axis; } }
fn axes_error_variant_rule_axis_repeated(it: AxesError) { if let AxesError::RuleAxisRepeated { rule, axis, .. } = it { let _: Rule = rule; let _: String = axis; } }
fn axes_error_variant_repeated_logical(it: AxesError) { if let AxesError::RepeatedLogical { logical, first, second, .. } = it { let _: String = logical; let _: usize = first; let _: usize = second; } }
fn axes_error_variant_unknown_logical(it: AxesError) { if let AxesError::UnknownLogical { logical, dim, .. } = it { let _: String = logical; let _: usize = dim; } }
fn axes_error_variant_lost_claim(it: AxesError) { if let AxesError::LostClaim { dim, rule, axis, taken_by, .. } = it { let _: usize = dim; let _: Rule = rule; let _: String = axis; let _: usize = taken_by; } }
fn axes_error_variant_resource_axis_unknown(it: AxesError) { if let AxesError::ResourceAxisUnknown { resource, axis, .. } = it { let _: &'static str = resource; let _: String = axis; } }
fn axes_error_variant_tensor_and_sequence(it: AxesError) { if let AxesError::TensorAndSequence { tensor, sequence, .. } = it { let _: u32 = tensor; let _: u32 = sequence; } }
fn axes_error_variant_spec_axis_unknown(it: AxesError) { if let AxesError::SpecAxisUnknown { axis, .. } = it { let _: String = axis; } }
fn axes_error_variant_spec_axis_repeated(it: AxesError) { if let AxesError::SpecAxisRepeated { axis, .. } = it { let _: String = axis; } }
fn axes_error_variant_placement_count(it: AxesError) { if let AxesError::PlacementCount { placements, .. } = it { let _: usize = placements; } }
fn axes_error_variant_not_in_mesh_order(it: AxesError) { if let AxesError::NotInMeshOrder { dim, first, second, .. } = it { let _: usize = dim; let _: String = first; let _: String = second; } }
fn axes_error_variant_spec_too_long(it: AxesError) { if let AxesError::SpecTooLong { dim, shape, .. } = it { let _: usize = dim; let _: Vec<usize> = shape; } }
fn axes_error_variant_too_many_dims(it: AxesError) { let _ = matches!(it, AxesError::TooManyDims { .. }); }
fn axes_error_variant_too_many_elements(it: AxesError) { if let AxesError::TooManyElements { shape, .. } = it { let _: Vec<usize> = shape; } }
fn axes_error_variant_uneven(it: AxesError) { if let AxesError::Uneven { dim, size, shards, .. } = it { let _: usize = dim; let _: usize = size; let _: usize = shards; } }
fn axes_error_variant_wrong_shape(it: AxesError) { if let AxesError::WrongShape { actual, expected, .. } = it { let _: Vec<usize> = actual; let _: Vec<usize> = expected; } }
fn axes_error_variant_shard_count(it: AxesError) { if let AxesError::ShardCount { given, ranks, owners, .. } = it { let _: usize = given; let _: u32 = ranks; let _: usize = owners; } }
fn axes_error_variant_still_partial(it: AxesError) { if let AxesError::StillPartial { axis, .. } = it { let _: String = axis; } }
fn axes_error_variant_other_mesh(it: AxesError) { let _ = matches!(it, AxesError::OtherMesh { .. }); }
const _: fn(MeshError) -> AxesError = AxesError::Mesh;

implements!(AxisMap: Clone + Debug + Send + Sync);
fn axis_map_new(mesh: &Mesh, rules: &Rules) { let _: Result<AxisMap, AxesError> = AxisMap::new(mesh, rules); }
fn axis_map_builder() { let _: AxisMapBuilder = AxisMap::builder(); }
fn axis_map_is_empty(it: &AxisMap) { let _: bool = AxisMap::is_empty(it); }
fn axis_map_entries(it: &AxisMap) { let _: Option<(&str, &[String])> = AxisMap::entries(it).next(); }
fn axis_map_spec<'a>(it: &AxisMap, names: impl IntoIterator<Item = impl Into<Option<&'a str>>>) { let _: Result<Spec, AxesError> = AxisMap::spec(it, names); }
fn axis_map_constraint<'a>(it: &AxisMap, names: impl IntoIterator<Item = impl Into<Option<&'a str>>>) { let _: Result<Option<Spec>, AxesError> = AxisMap::constraint(it, names); }
fn axis_map_explain<'a>(it: &AxisMap, names: impl IntoIterator<Item = impl Into<Option<&'a str>>>) { let _: Result<Vec<Decision>, AxesError> = AxisMap::explain(it, names); }

implements!(AxisMapBuilder: Clone + Debug + Default + Send + Sync);
fn axis_map_builder_mesh<'a>(it: AxisMapBuilder, mesh: impl Into<Option<&'a Mesh>>) { let _: AxisMapBuilder = AxisMapBuilder::mesh(it, mesh); }
fn axis_map_builder_manual<N: Into<String>>(it: AxisMapBuilder, axes: impl IntoIterator<Item = N>) { let _: AxisMapBuilder = AxisMapBuilder::manual(it, axes); }
fn axis_map_builder_rules(it: AxisMapBuilder, rules: &Rules) { let _: AxisMapBuilder = AxisMapBuilder::rules(it, rules); }
fn axis_map_builder_resource(it: AxisMapBuilder, resource: MeshResource) { let _: AxisMapBuilder = AxisMapBuilder::resource(it, resource); }
fn axis_map_builder_strict(it: AxisMapBuilder, strict: bool) { let _: AxisMapBuilder = AxisMapBuilder::strict(it, strict); }
fn axis_map_builder_build(it: AxisMapBuilder) { let _: Result<AxisMap, AxesError> = AxisMapBuilder::build(it); }

implements!(Decision: Clone + Debug + Display + Eq + Send + Sync);
fn decision_logical(it: &Decision) { let _: Option<&str> = Decision::logical(it); }
fn decision_winner(it: &Decision) { let _: Option<&Rule> = Decision::winner(it); }
fn decision_verdicts(it: &Decision) { let _: &[(Rule, Verdict)] = Decision::verdicts(it); }

const _: usize = MAX_DIMS;

implements!(MeshResource: Clone + Debug + Default + Eq + Send + Sync);
fn mesh_resource_new() { let _: MeshResource = MeshResource::new(); }
fn mesh_resource_data(it: MeshResource, axis: impl Into<String>) { let _: MeshResource = MeshResource::data(it, axis); }
fn mesh_resource_fsdp(it: MeshResource, axis: impl Into<String>) { let _: MeshResource = MeshResource::fsdp(it, axis); }
fn mesh_resource_tensor(it: MeshResource, axis: impl Into<String>) { let _: MeshResource = MeshResource::tensor(it, axis); }
fn mesh_resource_sequence(it: MeshResource, axis: impl Into<String>) { let _: MeshResource = MeshResource::sequence(it, axis); }
fn mesh_resource_context(it: MeshResource, axis: impl Into<String>) { let _: MeshResource = MeshResource::context(it, axis); }

implements!(Placement: Copy + Debug + Eq + Hash + Send + Sync);
const _: fn(usize) -> Placement = Placement::Shard;
const _: &[Placement] = &[Placement::Replicate, Placement::Partial];

implements!(Reshard: Clone + Debug + Eq + Send + Sync);
fn reshard_new(source: &Sharding, target: &Sharding) { let _: Result<Reshard, AxesError> = Reshard::new(source, target); }
fn reshard_source(it: &Reshard) { let _: &Sharding = Reshard::source(it); }
fn reshard_target(it: &Reshard) { let _: &Sharding = Reshard::target(it); }
fn reshard_steps(it: &Reshard) { let _: &[ReshardStep] = Reshard::steps(it); }
fn reshard_bytes_sent(it: &Reshard, element_bytes: usize) { let _: u64 = Reshard::bytes_sent(it, element_bytes); }
fn reshard_is_cheapest(it: &Reshard) { let _: bool = Reshard::is_cheapest(it); }

implements!(ReshardStep: Clone + Debug + Display + Eq + Send + Sync);
fn reshard_step_kind(it: &ReshardStep) { let _: StepKind = ReshardStep::kind(it); }
fn reshard_step_axis(it: &ReshardStep) { let _: &Axis = ReshardStep::axis(it); }
fn reshard_step_before(it: &ReshardStep) { let _: &Sharding = ReshardStep::before(it); }
fn reshard_step_after(it: &ReshardStep) { let _: &Sharding = ReshardStep::after(it); }
fn reshard_step_block_len(it: &ReshardStep) { let _: usize = ReshardStep::block_len(it); }
fn reshard_step_bytes_sent(it: &ReshardStep, element_bytes: usize) { let _: u64 = ReshardStep::bytes_sent(it, element_bytes); }

implements!(Rule: Clone + Debug + Display + Eq + Send + Sync);
fn rule_number(it: &Rule) { let _: usize = Rule::number(it); }
fn rule_logical(it: &Rule) { let _: &str = Rule::logical(it); }
fn rule_axes(it: &Rule) { let _: &[String] = Rule::axes(it); }

implements!(Rules: Clone + Debug + Default + Eq + Send + Sync);
fn rules_for_strategy(strategy: Strategy) { let _: Rules = Rules::for_strategy(strategy); }
fn rules_for_state(strategy: Strategy, state: TrainingState) { let _: Rules = Rules::for_state(strategy, state); }
fn rules_new() { let _: Rules = Rules::new(); }
fn rules_rule<N: Into<String>>(it: Rules, logical: impl Into<String>, axes: impl IntoIterator<Item = N>) { let _: Rules = Rules::rule(it, logical, axes); }
fn rules_replicate(it: Rules, logical: impl Into<String>) { let _: Rules = Rules::replicate(it, logical); }
fn rules_then(it: Rules, fallbacks: &Rules) { let _: Rules = Rules::then(it, fallbacks); }
fn rules_iter(it: &Rules) { let _: Option<&Rule> = exact_size(Rules::iter(it)).next(); }

implements!(Shard: Copy + Debug + Eq + Hash + Send + Sync);
fn shard_shape(it: &Shard) { let _: &[usize] = Shard::shape(it); }
fn shard_offset(it: &Shard) { let _: &[usize] = Shard::offset(it); }
fn shard_len(it: &Shard) { let _: usize = Shard::len(it); }
fn shard_is_empty(it: &Shard) { let _: bool = Shard::is_empty(it); }
fn shard_overlap(it: &Shard, other: &Shard) { let _: Option<Shard> = Shard::overlap(it, other); }

implements!(Sharding: Clone + Debug + Eq + Send + Sync);
fn sharding_view<'a, T, D: ndarray::Dimension>(it: &Sharding, whole: &'a ndarray::ArrayRef<T, D>, rank: Rank) { let _: Result<ndarray::ArrayView<'a, T, D>, AxesError> = Sharding::view(it, whole, rank); }
fn sharding_view_mut<'a, T, D: ndarray::Dimension>(it: &Sharding, whole: &'a mut ndarray::ArrayRef<T, D>, rank: Rank) { let _: Result<ndarray::ArrayViewMut<'a, T, D>, AxesError> = Sharding::view_mut(it, whole, rank); }
fn sharding_assemble<'a, T: Clone + Default + 'a, D: ndarray::Dimension>(it: &Sharding, shards: impl IntoIterator<Item = ndarray::ArrayView<'a, T, D>>) { let _: Result<ndarray::ArrayD<T>, AxesError> = Sharding::assemble(it, shards); }
fn sharding_new(spec: &Spec, shape: &[usize]) { let _: Result<Sharding, AxesError> = Sharding::new(spec, shape); }
fn sharding_exact(spec: &Spec, shape: &[usize]) { let _: Result<Sharding, AxesError> = Sharding::exact(spec, shape); }
fn sharding_spec(it: &Sharding) { let _: &Spec = Sharding::spec(it); }
fn sharding_shape(it: &Sharding) { let _: &[usize] = Sharding::shape(it); }
fn sharding_padded_len(it: &Sharding) { let _: usize = Sharding::padded_len(it); }
fn sharding_shard(it: &Sharding, rank: Rank) { let _: Result<Shard, AxesError> = Sharding::shard(it, rank); }
fn sharding_owner(it: &Sharding, rank: Rank) { let _: Result<Rank, AxesError> = Sharding::owner(it, rank); }

implements!(Spec: Clone + Debug + Display + Eq + Send + Sync);
fn spec_new<N: AsRef<str>>(mesh: &Mesh, dims: impl IntoIterator<Item = impl IntoIterator<Item = N>>) { let _: Result<Spec, AxesError> = Spec::new(mesh, dims); }
fn spec_replicated(mesh: &Mesh) { let _: Spec = Spec::replicated(mesh); }
fn spec_from_placements(mesh: &Mesh, placements: &[Placement]) { let _: Result<Spec, AxesError> = Spec::from_placements(mesh, placements); }
fn spec_with_partial<N: AsRef<str>>(it: Spec, axes: impl IntoIterator<Item = N>) { let _: Result<Spec, AxesError> = Spec::with_partial(it, axes); }
fn spec_mesh(it: &Spec) { let _: &Mesh = Spec::mesh(it); }
fn spec_dims(it: &Spec) { let _: usize = Spec::dims(it); }
fn spec_axes_of(it: &Spec, dim: usize) { let _: Option<&Axis> = Spec::axes_of(it, dim).next(); }
fn spec_partial_axes(it: &Spec) { let _: Option<&Axis> = Spec::partial_axes(it).next(); }
fn spec_placements(it: &Spec) { let _: Result<Vec<Placement>, AxesError> = Spec::placements(it); }

implements!(StepKind: Copy + Debug + Display + Eq + Hash + Send + Sync);
const _: &[StepKind] = &[StepKind::AllGather, StepKind::AllToAll, StepKind::AllReduce, StepKind::ReduceScatter, StepKind::Slice, StepKind::Pad, StepKind::KeepFirst];

implements!(TrainingState: Copy + Debug + Eq + Send + Sync);
fn training_state_is_sharded_by(it: TrainingState, strategy: Strategy) { let _: bool = TrainingState::is_sharded_by(it, strategy); }
const _: &[TrainingState] = &[TrainingState::Parameters, TrainingState::Gradients, TrainingState::Optimizer];

implements!(Verdict: Clone + Debug + Eq + Send + Sync);
fn verdict_variant_taken(it: Verdict) { if let Verdict::Taken { axis, dim, .. } = it { let _: String = axis; let _: usize = dim; } }
const _: &[Verdict] = &[Verdict::Won, Verdict::NotNeeded];
