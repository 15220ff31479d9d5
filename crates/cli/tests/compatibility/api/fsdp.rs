//! The public items of `meshplan-fsdp` in release 0.1.0.

use meshplan::ndarray;
use std::{
    fmt::Debug, fmt::Display, io::Read, ops::Range, path::Path, path::PathBuf,
};
use fsdp::{
    Checkpoint, Engine, Model, Options, Parameter, Precision, Step, Traffic, TrainError, Unit,
    Volume, transformer::Run, transformer::Sequences, transformer::Text, transformer::Training,
    transformer::Transformer, with_overlap,
};
use meshplan::{
    AxesError, Backend, CommError, Finding, MeshError, OpenMesh, Request, Sharding,
};

implements!(Checkpoint: Clone + Debug + Send + Sync);
fn checkpoint_merge(it: &Checkpoint, file: impl AsRef<Path>) { let _: Result<(), TrainError> = Checkpoint::merge(it, file); }
fn checkpoint_open(dir: impl AsRef<Path>) { let _: Result<Checkpoint, TrainError> = Checkpoint::open(dir); }
fn checkpoint_find<B: Backend>(mesh: &OpenMesh<B>, dir: impl AsRef<Path>) { let _: Result<Option<Checkpoint>, TrainError> = Checkpoint::find(mesh, dir); }
fn checkpoint_steps(it: &Checkpoint) { let _: u64 = Checkpoint::steps(it); }
fn checkpoint_note(it: &Checkpoint, key: &str) { let _: Option<&str> = Checkpoint::note(it, key); }

implements!(Engine<'static, meshplan::Threads, f32>: Debug);
fn engine_resume<'m, B: Backend, Batch>(mesh: &'m OpenMesh<B>, model: Model<Batch>, options: &Options, checkpoint: &Checkpoint) { let _: Result<Engine<'m, B, Batch>, TrainError> = Engine::resume(mesh, model, options, checkpoint); }
fn engine_save<B: Backend, Batch>(it: &Engine<'_, B, Batch>, dir: impl AsRef<Path>, notes: &[(&str, &str)]) { let _: Result<(), TrainError> = Engine::save(it, dir, notes); }
fn engine_new<'m, B: Backend, Batch>(mesh: &'m OpenMesh<B>, model: Model<Batch>, options: &Options) { let _: Result<Engine<'m, B, Batch>, TrainError> = Engine::new(mesh, model, options); }
fn engine_step<'m, B: Backend, Batch>(it: &mut Engine<'m, B, Batch>, micro_batches: &[Batch], learning_rate: f64) { let _: Result<Step, TrainError> = Engine::step(it, micro_batches, learning_rate); }
fn engine_steps<'m, B: Backend, Batch>(it: &Engine<'m, B, Batch>) { let _: u64 = Engine::steps(it); }
fn engine_shards<'m, B: Backend, Batch>(it: &Engine<'m, B, Batch>) { let _: Option<(&str, &Sharding, ndarray::ArrayViewD<'_, f32>)> = Engine::shards(it).next(); }

implements!(Model<f32>: Debug);
fn model_new<Batch>(name: impl Into<String>) { let _: Model<Batch> = Model::new(name); }
fn model_unit<Batch>(it: Model<Batch>, unit: impl Unit<Batch> + 'static) { let _: Model<Batch> = Model::unit(it, unit); }

implements!(Options: Copy + Debug + Default + PartialEq + Send + Sync);
fn options_new() { let _: Options = Options::new(); }
fn options_betas(it: Options, first: f64, second: f64) { let _: Options = Options::betas(it, first, second); }
fn options_epsilon(it: Options, epsilon: f64) { let _: Options = Options::epsilon(it, epsilon); }
fn options_weight_decay(it: Options, weight_decay: f64) { let _: Options = Options::weight_decay(it, weight_decay); }
fn options_clip(it: Options, norm: impl Into<Option<f64>>) { let _: Options = Options::clip(it, norm); }
fn options_precision(it: Options, precision: Precision) { let _: Options = Options::precision(it, precision); }

implements!(Parameter: Clone + Debug + Send + Sync);
fn parameter_new<A: Into<String>>(name: impl Into<String>, dims: impl IntoIterator<Item = (A, usize)>) { let _: Parameter = Parameter::new(name, dims); }
fn parameter_starting_as(it: Parameter, value: impl Fn(usize) -> f32 + Send + Sync + 'static) { let _: Parameter = Parameter::starting_as(it, value); }
fn parameter_uniform(it: Parameter, bound: f32, seed: u64) { let _: Parameter = Parameter::uniform(it, bound, seed); }
fn parameter_name(it: &Parameter) { let _: &str = Parameter::name(it); }
fn parameter_shape(it: &Parameter) { let _: &[usize] = Parameter::shape(it); }
fn parameter_initial(it: &Parameter, index: usize) { let _: f32 = Parameter::initial(it, index); }

implements!(Precision: Copy + Debug + Default + Eq + Send + Sync);
const _: &[Precision] = &[Precision::Fp32, Precision::Bf16];

implements!(Step: Copy + Debug + PartialEq + Send + Sync);
fn step_field_number(it: Step) -> u64 { it.number }
fn step_field_loss(it: Step) -> f64 { it.loss }
fn step_field_gradient_norm(it: Step) -> f64 { it.gradient_norm }
fn step_field_traffic(it: Step) -> Traffic { it.traffic }

implements!(Traffic: Copy + Debug + Default + Eq + Send + Sync);
fn traffic_field_all_gather(it: Traffic) -> Volume { it.all_gather }
fn traffic_field_reduce_scatter(it: Traffic) -> Volume { it.reduce_scatter }
fn traffic_field_all_reduce(it: Traffic) -> Volume { it.all_reduce }
fn traffic_field_scalars(it: Traffic) -> Volume { it.scalars }

implements!(TrainError: Clone + From<AxesError> + From<CommError> + From<MeshError> + PartialEq + Send + Sync + std::error::Error);
const _: fn(String) -> TrainError = TrainError::Invalid;
const _: fn(String) -> TrainError = TrainError::Checkpoint;
const _: fn(String) -> TrainError = TrainError::Unavailable;
fn train_error_variant_not_finite(it: TrainError) { if let TrainError::NotFinite { step, loss, gradient_norm, .. } = it { let _: u64 = step; let _: f64 = loss; let _: f64 = gradient_norm; } }
const _: fn(CommError) -> TrainError = TrainError::Comm;

fn unit_parameters<Batch, Own: Unit<Batch>>(it: &Own) { let _: Vec<Parameter> = Own::parameters(it); }
fn unit_is_root<Batch, Own: Unit<Batch>>(it: &Own) { let _: bool = Own::is_root(it); }
fn unit_forward<Batch, Own: Unit<Batch>>(it: &mut Own, weights: &[ndarray::ArrayView2<'_, f32>], batch: &Batch, input: ndarray::Array2<f32>) { let _: ndarray::Array2<f32> = Own::forward(it, weights, batch, input); }
fn unit_backward<Batch, Own: Unit<Batch>>(it: &mut Own, weights: &[ndarray::ArrayView2<'_, f32>], gradients: &mut [ndarray::ArrayViewMut2<'_, f32>], batch: &Batch, upstream: ndarray::Array2<f32>) { let _: ndarray::Array2<f32> = Own::backward(it, weights, gradients, batch, upstream); }

implements!(Volume: Copy + Debug + Default + Eq + Send + Sync);
fn volume_field_count(it: Volume) -> u64 { it.count }
fn volume_field_bytes(it: Volume) -> u64 { it.bytes }

fn call_with_overlap(request: Request) { let _: Request = with_overlap(request); }

implements!(Run: Clone + Debug + PartialEq + Send + Sync);
fn run_field_params(it: Run) -> u64 { it.params }
fn run_field_resumed(it: Run) -> Option<u64> { it.resumed }
fn run_field_steps(it: Run) -> Vec<Step> { it.steps }
fn run_field_saved(it: Run) -> Option<u64> { it.saved }
fn run_field_findings(it: Run) -> Vec<Finding> { it.findings }

implements!(Sequences: Clone + Debug + Eq + Send + Sync);

implements!(Text: Clone + Debug + Send + Sync);
fn text_generated() { let _: Text = Text::generated(); }
fn text_load(path: impl AsRef<Path>) { let _: Result<Text, TrainError> = Text::load(path); }
fn text_read(name: &str, reader: impl Read) { let _: Result<Text, TrainError> = Text::read(name, reader); }
fn text_sequences(it: &Text, seed: u64, step: u64, places: Range<u32>, seq_len: u32) { let _: Result<Sequences, TrainError> = Text::sequences(it, seed, step, places, seq_len); }

implements!(Training: Clone + Debug + Send + Sync);
fn training_new(model: Transformer, text: Text) { let _: Training = Training::new(model, text); }
fn training_steps(it: Training, steps: u64) { let _: Training = Training::steps(it, steps); }
fn training_seed(it: Training, seed: u64) { let _: Training = Training::seed(it, seed); }
fn training_global_batch(it: Training, batch: u32) { let _: Training = Training::global_batch(it, batch); }
fn training_seq_len(it: Training, seq_len: u32) { let _: Training = Training::seq_len(it, seq_len); }
fn training_grad_accum(it: Training, grad_accum: u32) { let _: Training = Training::grad_accum(it, grad_accum); }
fn training_learning_rate(it: Training, learning_rate: f64) { let _: Training = Training::learning_rate(it, learning_rate); }
fn training_options(it: Training, options: Options) { let _: Training = Training::options(it, options); }
fn training_checkpoint(it: Training, dir: impl Into<PathBuf>, save_every: u64) { let _: Training = Training::checkpoint(it, dir, save_every); }
fn training_run<B: Backend>(it: &Training, mesh: &OpenMesh<B>, progress: impl FnMut(&Step)) { let _: Result<Run, TrainError> = Training::run(it, mesh, progress); }

implements!(Transformer: Copy + Debug + Default + Display + Eq + Send + Sync);
fn transformer_new() { let _: Transformer = Transformer::new(); }
fn transformer_layers(it: Transformer, layers: u32) { let _: Transformer = Transformer::layers(it, layers); }
fn transformer_hidden(it: Transformer, hidden: u32) { let _: Transformer = Transformer::hidden(it, hidden); }
fn transformer_ffn(it: Transformer, ffn: u32) { let _: Transformer = Transformer::ffn(it, ffn); }
fn transformer_heads(it: Transformer, heads: u32) { let _: Transformer = Transformer::heads(it, heads); }
fn transformer_kv_heads(it: Transformer, kv_heads: u32) { let _: Transformer = Transformer::kv_heads(it, kv_heads); }
fn transformer_tied_embeddings(it: Transformer, tied_embeddings: bool) { let _: Transformer = Transformer::tied_embeddings(it, tied_embeddings); }
fn transformer_model(it: &Transformer, seed: u64) { let _: Result<Model<Sequences>, TrainError> = Transformer::model(it, seed); }

/// Programs implement this trait, so it may gain no required method.
struct OwnUnit;

impl Unit<()> for OwnUnit {
    fn parameters(&self) -> Vec<Parameter> { Vec::new() }
    fn forward(&mut self, _: &[ndarray::ArrayView2<'_, f32>], _: &(), input: ndarray::Array2<f32>) -> ndarray::Array2<f32> { input }
    fn backward(&mut self, _: &[ndarray::ArrayView2<'_, f32>], _: &mut [ndarray::ArrayViewMut2<'_, f32>], _: &(), upstream: ndarray::Array2<f32>) -> ndarray::Array2<f32> { upstream }
}
