//! The public items of `meshplan` in release 0.1.0.

use meshplan::ndarray;
use std::{
    fmt::Debug, fmt::Display, hash::Hash, io::Read, path::Path, str::FromStr,
};
use meshplan::{
    AxesError, AxisCheck, Backend, Check, CheckReport, Cluster, ClusterBuilder, CommError, Element,
    Finding, GroupCheck, Job, JobError, Launch, MAX_FILE_BYTES, OpenMesh, Plan, Rank, Request,
    Reshard, ReshardError, Rules, Scope, Stream, Syntax, Timing, cost::Candidate, cost::Estimate,
    cost::Ranking, cost::Workload, draw::DrawError, draw::diagnosis_html, draw::plan_html,
    draw::plan_svg, export::Export, export::ExportError, export::Target, reshard, topo::Diagnosis,
    topo::Evidence, topo::Topology,
};

implements!(AxisCheck: Clone + Debug + PartialEq + Send + Sync);
fn axis_check_name(it: &AxisCheck) { let _: &str = AxisCheck::name(it); }
fn axis_check_size(it: &AxisCheck) { let _: u32 = AxisCheck::size(it); }
fn axis_check_scope(it: &AxisCheck) { let _: Scope = AxisCheck::scope(it); }
fn axis_check_groups(it: &AxisCheck) { let _: &[GroupCheck] = AxisCheck::groups(it); }
fn axis_check_verified(it: &AxisCheck) { let _: bool = AxisCheck::verified(it); }
fn axis_check_busbw_gb_s(it: &AxisCheck) { let _: Option<f64> = AxisCheck::busbw_gb_s(it); }

implements!(Check: Clone + Debug + Default + PartialEq + Send + Sync);
fn check_new() { let _: Check = Check::new(); }
fn check_sizes(it: Check, bytes: impl IntoIterator<Item = u64>) { let _: Result<Check, CommError> = Check::sizes(it, bytes); }
fn check_min_busbw_gb_s(it: Check, gb_s: f64) { let _: Check = Check::min_busbw_gb_s(it, gb_s); }
fn check_slow_below(it: Check, share: f64) { let _: Check = Check::slow_below(it, share); }
fn check_run<B: Backend>(it: &Check, mesh: &OpenMesh<B>) { let _: Result<CheckReport, CommError> = Check::run(it, mesh); }

implements!(CheckReport: Clone + Debug + PartialEq + Send + Sync);
fn check_report_axes(it: &CheckReport) { let _: &[AxisCheck] = CheckReport::axes(it); }
fn check_report_findings(it: &CheckReport, hosts: &[String]) { let _: Vec<Finding> = CheckReport::findings(it, hosts); }

implements!(GroupCheck: Clone + Debug + PartialEq + Send + Sync);
fn group_check_ranks(it: &GroupCheck) { let _: &[Rank] = GroupCheck::ranks(it); }
fn group_check_nodes(it: &GroupCheck) { let _: &[u32] = GroupCheck::nodes(it); }
fn group_check_verified(it: &GroupCheck) { let _: bool = GroupCheck::verified(it); }
fn group_check_timings(it: &GroupCheck) { let _: &[Timing] = GroupCheck::timings(it); }
fn group_check_busbw_gb_s(it: &GroupCheck) { let _: Option<f64> = GroupCheck::busbw_gb_s(it); }

implements!(Job: Clone + Debug + Default + Send + Sync);
fn job_workload(it: &Job, cluster: &Cluster) { let _: Result<Workload, JobError> = Job::workload(it, cluster); }
fn job_estimate(it: &Job, plan: &Plan) { let _: Result<Estimate, JobError> = Job::estimate(it, plan); }
fn job_search(it: &Job, top: usize) { let _: Result<Ranking, JobError> = Job::search(it, top); }
fn job_with_candidate(it: &Job, candidate: &Candidate) { let _: Job = Job::with_candidate(it, candidate); }
fn job_findings(it: &Job, plan: &Plan) { let _: Vec<Finding> = Job::findings(it, plan); }
fn job_topology(it: &Job) { let _: Option<&Topology> = Job::topology(it); }
fn job_parse(text: &str) { let _: Result<Job, JobError> = Job::parse(text); }
fn job_load(path: impl AsRef<Path>) { let _: Result<Job, JobError> = Job::load(path); }
fn job_read(name: &str, reader: impl Read) { let _: Result<Job, JobError> = Job::read(name, reader); }
fn job_from_plan(plan: &Plan) { let _: Job = Job::from_plan(plan); }
fn job_pinned_to(it: &Job, plan: &Plan) { let _: Result<Job, JobError> = Job::pinned_to(it, plan); }
fn job_is_saved_plan(it: &Job) { let _: bool = Job::is_saved_plan(it); }
fn job_set(it: &mut Job, key: &str, value: &str) { let _: Result<(), JobError> = Job::set(it, key, value); }
fn job_assume_devices_per_node(it: &mut Job, devices: u32) { Job::assume_devices_per_node(it, devices); }
fn job_cluster(it: &Job) { let _: Result<ClusterBuilder, JobError> = Job::cluster(it); }
fn job_request(it: &Job) { let _: Result<Request, JobError> = Job::request(it); }
fn job_request_on(it: &Job, cluster: &Cluster) { let _: Result<Request, JobError> = Job::request_on(it, cluster); }
fn job_rules(it: &Job, plan: &Plan) { let _: Result<Rules, JobError> = Job::rules(it, plan); }
fn job_plan(it: &Job) { let _: Result<Plan, JobError> = Job::plan(it); }
fn job_plan_under(it: &Job, launch: &Launch) { let _: Result<Plan, JobError> = Job::plan_under(it, launch); }
fn job_plan_on(it: &Job, cluster: &Cluster) { let _: Result<Plan, JobError> = Job::plan_on(it, cluster); }
fn job_to_text(it: &Job, syntax: Syntax) { let _: Result<String, JobError> = Job::to_text(it, syntax); }
fn job_save(it: &Job, path: impl AsRef<Path>) { let _: Result<(), JobError> = Job::save(it, path); }

implements!(JobError: Clone + Eq + Send + Sync + std::error::Error);
fn job_error_line(it: &JobError) { let _: Option<usize> = JobError::line(it); }

const _: u64 = MAX_FILE_BYTES;

implements!(ReshardError: Clone + Eq + From<AxesError> + From<CommError> + Send + Sync + std::error::Error);
const _: fn(AxesError) -> ReshardError = ReshardError::Axes;
const _: fn(CommError) -> ReshardError = ReshardError::Comm;

implements!(Syntax: Copy + Debug + Eq + Send + Sync);
const _: &[Syntax] = &[Syntax::Toml, Syntax::Json];

implements!(Timing: Copy + Debug + PartialEq + Send + Sync);
fn timing_collective(it: &Timing) { let _: &'static str = Timing::collective(it); }
fn timing_bytes(it: &Timing) { let _: u64 = Timing::bytes(it); }
fn timing_seconds(it: &Timing) { let _: f64 = Timing::seconds(it); }
fn timing_busbw_gb_s(it: &Timing) { let _: f64 = Timing::busbw_gb_s(it); }

fn call_reshard<B: Backend, T: Element, D: ndarray::Dimension>(mesh: &OpenMesh<B>, steps: &Reshard, shard: &ndarray::ArrayRef<T, D>, stream: &Stream<B>) { let _: Result<ndarray::ArrayD<T>, ReshardError> = reshard(mesh, steps, shard, stream); }

implements!(DrawError: Send + Sync + std::error::Error);
fn draw_error_variant_too_many_ranks(it: DrawError) { if let DrawError::TooManyRanks { world, most, .. } = it { let _: u32 = world; let _: u32 = most; } }

fn call_diagnosis_html(evidence: &Evidence, diagnosis: &Diagnosis, plan: Option<&Plan>) { let _: String = diagnosis_html(evidence, diagnosis, plan); }

fn call_plan_html(plan: &Plan, rank: Option<Rank>, findings: &[Finding]) { let _: Result<String, DrawError> = plan_html(plan, rank, findings); }

fn call_plan_svg(plan: &Plan, rank: Option<Rank>) { let _: String = plan_svg(plan, rank); }

implements!(Export: Clone + Debug + Eq + Send + Sync);
fn export_new(plan: &Plan, target: Target) { let _: Result<Export, ExportError> = Export::new(plan, target); }
fn export_text(it: &Export) { let _: &str = Export::text(it); }
fn export_findings(it: &Export) { let _: &[Finding] = Export::findings(it); }
fn export_save(it: &Export, path: impl AsRef<Path>) { let _: std::io::Result<()> = Export::save(it, path); }

implements!(ExportError: Clone + Eq + Send + Sync + std::error::Error);

implements!(Target: Copy + Debug + Display + Eq + FromStr + Hash + Send + Sync);
const _: &[Target] = Target::ALL;
fn target_name(it: Target) { let _: &'static str = Target::name(it); }
const _: &[Target] = &[Target::Torch, Target::Torchtitan, Target::Accelerate, Target::Jax, Target::Sbatch];
