//! The public items of `meshplan-cost` in release 0.1.0.

use std::{
    fmt::Debug, fmt::Display, str::FromStr,
};
use meshplan::{
    Cluster, Finding, MeshError, Plan, Request, Strategy, cost::Band, cost::Candidate,
    cost::Collective, cost::CostError, cost::Estimate, cost::Gpu, cost::GradSync, cost::Hardware,
    cost::Measurement, cost::Memory, cost::Model, cost::ModelBuilder, cost::Optimizer,
    cost::Precision, cost::Ranking, cost::Recompute, cost::ReshardAfterForward, cost::Schedule,
    cost::Search, cost::Step, cost::Traffic, cost::Training, cost::Workload, topo::Topology,
};

mod by_the_crates_own_path {
    use cost::{
        Band, Candidate, Collective, CostError, Estimate, Gpu, GradSync, Hardware, Measurement,
        Memory, Model, ModelBuilder, Optimizer, Precision, Ranking, Recompute, ReshardAfterForward,
        Schedule, Search, Step, Traffic, Training, Workload,
    };
}

implements!(Band: Copy + Debug + PartialEq + Send + Sync + serde::Serialize);
fn band_field_low(it: Band) -> f64 { it.low }
fn band_field_median(it: Band) -> f64 { it.median }
fn band_field_high(it: Band) -> f64 { it.high }

implements!(Candidate: Clone + Debug + Send + Sync);
fn candidate_field_plan(it: Candidate) -> Plan { it.plan }
fn candidate_field_estimate(it: Candidate) -> Estimate { it.estimate }

implements!(Collective: Copy + Debug + Display + Ord + Send + Sync + serde::Serialize);
const _: &[Collective] = &[Collective::AllGather, Collective::ReduceScatter, Collective::AllReduce, Collective::AllToAll, Collective::Send];

implements!(CostError: Clone + Eq + From<MeshError> + Send + Sync + std::error::Error);

implements!(Estimate: Clone + Debug + PartialEq + Send + Sync);
fn estimate_field_params(it: Estimate) -> u64 { it.params }
fn estimate_field_micro_batch(it: Estimate) -> u32 { it.micro_batch }
fn estimate_field_grad_accum(it: Estimate) -> u32 { it.grad_accum }
fn estimate_field_global_batch(it: Estimate) -> u64 { it.global_batch }
fn estimate_field_recompute(it: Estimate) -> Recompute { it.recompute }
fn estimate_field_memory(it: Estimate) -> Memory { it.memory }
fn estimate_field_fits(it: Estimate) -> bool { it.fits }
fn estimate_field_step(it: Estimate) -> Step { it.step }
fn estimate_field_traffic(it: Estimate) -> Vec<Traffic> { it.traffic }
fn estimate_field_seconds_band(it: Estimate) -> Band { it.seconds_band }
fn estimate_field_memory_band(it: Estimate) -> Band { it.memory_band }
fn estimate_field_findings(it: Estimate) -> Vec<Finding> { it.findings }

implements!(Gpu: Copy + Debug + PartialEq + Send + Sync + serde::Serialize);
fn gpu_catalogue() { let _: &'static [Gpu] = Gpu::catalogue(); }
fn gpu_named(name: &str) { let _: Result<Gpu, CostError> = Gpu::named(name); }
fn gpu_field_name(it: Gpu) -> &'static str { it.name }
fn gpu_field_memory_gib(it: Gpu) -> f64 { it.memory_gib }
fn gpu_field_memory_gb_s(it: Gpu) -> f64 { it.memory_gb_s }
fn gpu_field_tflops(it: Gpu) -> f64 { it.tflops }
fn gpu_field_fp32_tflops(it: Gpu) -> f64 { it.fp32_tflops }
fn gpu_field_fp8_tflops(it: Gpu) -> Option<f64> { it.fp8_tflops }
fn gpu_field_bf16(it: Gpu) -> bool { it.bf16 }
fn gpu_field_nvlink(it: Gpu) -> bool { it.nvlink }
fn gpu_field_link_gb_s(it: Gpu) -> f64 { it.link_gb_s }
fn gpu_field_network_gbps_per_gpu(it: Gpu) -> f64 { it.network_gbps_per_gpu }
fn gpu_field_source(it: Gpu) -> &'static str { it.source }

implements!(GradSync: Copy + Debug + Display + Eq + FromStr + Send + Sync);
const _: &[GradSync] = &[GradSync::Every, GradSync::AllReduceLast, GradSync::Last];

implements!(Hardware: Clone + Debug + PartialEq + Send + Sync);
fn hardware_new(gpu: Gpu) { let _: Hardware = Hardware::new(gpu); }
fn hardware_gpu_memory(it: Hardware, gpu_memory: u64) { let _: Hardware = Hardware::gpu_memory(it, gpu_memory); }
fn hardware_gpu_memory_gb_s(it: Hardware, gpu_memory_gb_s: f64) { let _: Hardware = Hardware::gpu_memory_gb_s(it, gpu_memory_gb_s); }
fn hardware_gpu_tflops(it: Hardware, gpu_tflops: f64) { let _: Hardware = Hardware::gpu_tflops(it, gpu_tflops); }
fn hardware_link_gb_s(it: Hardware, link_gb_s: f64) { let _: Hardware = Hardware::link_gb_s(it, link_gb_s); }
fn hardware_network_gbps(it: Hardware, network_gbps: f64) { let _: Hardware = Hardware::network_gbps(it, network_gbps); }
fn hardware_topology(it: Hardware, node: &Topology) { let _: Hardware = Hardware::topology(it, node); }
fn hardware_measured(it: Hardware, measurement: Measurement) { let _: Hardware = Hardware::measured(it, measurement); }

implements!(Measurement: Copy + Debug + PartialEq + Send + Sync);
fn measurement_new(collective: Collective, ranks: u32, domains: u32, busbw_gb_s: f64) { let _: Measurement = Measurement::new(collective, ranks, domains, busbw_gb_s); }
fn measurement_groups(it: Measurement, groups: u32) { let _: Measurement = Measurement::groups(it, groups); }

implements!(Memory: Copy + Debug + Default + PartialEq + Send + Sync + serde::Serialize);
fn memory_field_total(it: Memory) -> u64 { it.total }
fn memory_field_parameters(it: Memory) -> u64 { it.parameters }
fn memory_field_gradients(it: Memory) -> u64 { it.gradients }
fn memory_field_optimizer(it: Memory) -> u64 { it.optimizer }
fn memory_field_gathered(it: Memory) -> u64 { it.gathered }
fn memory_field_activations(it: Memory) -> u64 { it.activations }
fn memory_field_pipeline(it: Memory) -> u64 { it.pipeline }
fn memory_field_logits(it: Memory) -> u64 { it.logits }
fn memory_field_slack(it: Memory) -> u64 { it.slack }
fn memory_field_communicators(it: Memory) -> u64 { it.communicators }
fn memory_field_context(it: Memory) -> u64 { it.context }
fn memory_field_capacity(it: Memory) -> u64 { it.capacity }
fn memory_field_stage(it: Memory) -> u32 { it.stage }

implements!(Model: Clone + Debug + PartialEq + Send + Sync);
fn model_from_params(params: f64) { let _: Result<Model, CostError> = Model::from_params(params); }
fn model_from_config(json: &str) { let _: Result<Model, CostError> = Model::from_config(json); }
fn model_presets() { let _: Option<&'static str> = Model::presets().next(); }
fn model_preset(name: &str) { let _: Result<Model, CostError> = Model::preset(name); }
fn model_builder() { let _: ModelBuilder = Model::builder(); }
fn model_params(it: &Model) { let _: u64 = Model::params(it); }
fn model_layers(it: &Model) { let _: u32 = Model::layers(it); }

implements!(ModelBuilder: Clone + Debug + Default + Send + Sync);
fn model_builder_layers(it: ModelBuilder, layers: u32) { let _: ModelBuilder = ModelBuilder::layers(it, layers); }
fn model_builder_hidden(it: ModelBuilder, hidden: u32) { let _: ModelBuilder = ModelBuilder::hidden(it, hidden); }
fn model_builder_ffn(it: ModelBuilder, ffn: u32) { let _: ModelBuilder = ModelBuilder::ffn(it, ffn); }
fn model_builder_heads(it: ModelBuilder, heads: u32) { let _: ModelBuilder = ModelBuilder::heads(it, heads); }
fn model_builder_kv_heads(it: ModelBuilder, kv_heads: u32) { let _: ModelBuilder = ModelBuilder::kv_heads(it, kv_heads); }
fn model_builder_head_dim(it: ModelBuilder, head_dim: u32) { let _: ModelBuilder = ModelBuilder::head_dim(it, head_dim); }
fn model_builder_vocab(it: ModelBuilder, vocab: u32) { let _: ModelBuilder = ModelBuilder::vocab(it, vocab); }
fn model_builder_gated_mlp(it: ModelBuilder, gated_mlp: bool) { let _: ModelBuilder = ModelBuilder::gated_mlp(it, gated_mlp); }
fn model_builder_tied_embeddings(it: ModelBuilder, tied_embeddings: bool) { let _: ModelBuilder = ModelBuilder::tied_embeddings(it, tied_embeddings); }
fn model_builder_experts(it: ModelBuilder, experts: u32) { let _: ModelBuilder = ModelBuilder::experts(it, experts); }
fn model_builder_top_k(it: ModelBuilder, top_k: u32) { let _: ModelBuilder = ModelBuilder::top_k(it, top_k); }
fn model_builder_build(it: ModelBuilder) { let _: Result<Model, CostError> = ModelBuilder::build(it); }

implements!(Optimizer: Copy + Debug + Display + Eq + FromStr + Send + Sync);
const _: &[Optimizer] = &[Optimizer::AdamW, Optimizer::AdamW8Bit, Optimizer::Momentum, Optimizer::Adafactor, Optimizer::Sgd];

implements!(Precision: Copy + Debug + Display + Eq + FromStr + Send + Sync);
const _: &[Precision] = &[Precision::Fp32, Precision::Bf16, Precision::Fp16, Precision::Fp8];

implements!(Ranking: Clone + Debug + Send + Sync);
fn ranking_field_candidates(it: Ranking) -> Vec<Candidate> { it.candidates }
fn ranking_field_reason(it: Ranking) -> String { it.reason }
fn ranking_field_considered(it: Ranking) -> usize { it.considered }
fn ranking_field_fitting(it: Ranking) -> usize { it.fitting }
fn ranking_field_findings(it: Ranking) -> Vec<Finding> { it.findings }

implements!(Recompute: Copy + Debug + Display + Eq + FromStr + Send + Sync);
const _: fn(u32) -> Recompute = Recompute::Layers;
const _: &[Recompute] = &[Recompute::None, Recompute::Attention, Recompute::Selective, Recompute::Alternate, Recompute::Full];

implements!(ReshardAfterForward: Copy + Debug + Eq + Send + Sync);
const _: fn(u32) -> ReshardAfterForward = ReshardAfterForward::To;
const _: &[ReshardAfterForward] = &[ReshardAfterForward::Always, ReshardAfterForward::Never];

implements!(Schedule: Copy + Debug + Display + Eq + FromStr + Send + Sync);
const _: &[Schedule] = &[Schedule::OneFOneB, Schedule::Interleaved, Schedule::GPipe];

implements!(Search: Clone + Debug + Default + PartialEq + Send + Sync);
fn search_new() { let _: Search = Search::new(); }
fn search_strategy(it: Search, strategy: Strategy) { let _: Search = Search::strategy(it, strategy); }
fn search_shard(it: Search, shard: u32) { let _: Search = Search::shard(it, shard); }
fn search_replicate(it: Search, replicate: u32) { let _: Search = Search::replicate(it, replicate); }
fn search_pp(it: Search, pp: u32) { let _: Search = Search::pp(it, pp); }
fn search_cp(it: Search, cp: u32) { let _: Search = Search::cp(it, cp); }
fn search_tp(it: Search, tp: u32) { let _: Search = Search::tp(it, tp); }
fn search_ep(it: Search, ep: u32) { let _: Search = Search::ep(it, ep); }
fn search_top(it: Search, top: usize) { let _: Search = Search::top(it, top); }
fn search_starting_from(it: Search, request: impl Fn(Strategy) -> Request) { let _: Search = Search::starting_from(it, request); }

implements!(Step: Copy + Debug + Default + PartialEq + Send + Sync + serde::Serialize);
fn step_field_seconds(it: Step) -> f64 { it.seconds }
fn step_field_compute(it: Step) -> f64 { it.compute }
fn step_field_launch(it: Step) -> f64 { it.launch }
fn step_field_communication(it: Step) -> f64 { it.communication }
fn step_field_bubble(it: Step) -> f64 { it.bubble }
fn step_field_tokens_per_s_per_gpu(it: Step) -> f64 { it.tokens_per_s_per_gpu }
fn step_field_mfu(it: Step) -> f64 { it.mfu }

implements!(Traffic: Copy + Debug + PartialEq + Send + Sync + serde::Serialize);
fn traffic_field_axis(it: Traffic) -> &'static str { it.axis }
fn traffic_field_collective(it: Traffic) -> Collective { it.collective }
fn traffic_field_group_size(it: Traffic) -> u32 { it.group_size }
fn traffic_field_count(it: Traffic) -> u64 { it.count }
fn traffic_field_bytes(it: Traffic) -> u64 { it.bytes }
fn traffic_field_seconds(it: Traffic) -> f64 { it.seconds }

implements!(Training: Copy + Debug + PartialEq + Send + Sync);
fn training_new(seq_len: u32) { let _: Training = Training::new(seq_len); }
fn training_micro_batch(it: Training, micro_batch: u32) { let _: Training = Training::micro_batch(it, micro_batch); }
fn training_grad_accum(it: Training, grad_accum: u32) { let _: Training = Training::grad_accum(it, grad_accum); }
fn training_global_batch(it: Training, global_batch: u32) { let _: Training = Training::global_batch(it, global_batch); }
fn training_precision(it: Training, precision: Precision) { let _: Training = Training::precision(it, precision); }
fn training_reduce_precision(it: Training, reduce_precision: Precision) { let _: Training = Training::reduce_precision(it, reduce_precision); }
fn training_recompute(it: Training, recompute: Recompute) { let _: Training = Training::recompute(it, recompute); }
fn training_compile(it: Training, compile: bool) { let _: Training = Training::compile(it, compile); }
fn training_fused_loss(it: Training, fused_loss: bool) { let _: Training = Training::fused_loss(it, fused_loss); }
fn training_optimizer(it: Training, optimizer: Optimizer) { let _: Training = Training::optimizer(it, optimizer); }
fn training_trainable(it: Training, trainable: f64) { let _: Training = Training::trainable(it, trainable); }
fn training_schedule(it: Training, schedule: Schedule) { let _: Training = Training::schedule(it, schedule); }
fn training_virtual_stages(it: Training, virtual_stages: u32) { let _: Training = Training::virtual_stages(it, virtual_stages); }
fn training_reshard_after_forward(it: Training, reshard_after_forward: ReshardAfterForward) { let _: Training = Training::reshard_after_forward(it, reshard_after_forward); }
fn training_grad_sync(it: Training, grad_sync: GradSync) { let _: Training = Training::grad_sync(it, grad_sync); }
fn training_overlap_tp(it: Training, overlap_tp: bool) { let _: Training = Training::overlap_tp(it, overlap_tp); }

implements!(Workload: Clone + Debug + PartialEq + Send + Sync);
fn workload_new(model: Model, training: Training, hardware: Hardware) { let _: Result<Workload, CostError> = Workload::new(model, training, hardware); }
fn workload_gpu(it: &Workload) { let _: &Gpu = Workload::gpu(it); }
fn workload_estimate(it: &Workload, plan: &Plan) { let _: Result<Estimate, CostError> = Workload::estimate(it, plan); }
fn workload_search(it: &Workload, cluster: &Cluster, search: &Search) { let _: Result<Ranking, CostError> = Workload::search(it, cluster, search); }
