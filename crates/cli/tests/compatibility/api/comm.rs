//! The public items of `meshplan-comm` in release 0.1.0.

use std::{
    ffi::c_void, fmt::Debug, fmt::Display, hash::Hash, ops::Range, ops::RangeBounds, path::PathBuf,
    time::Duration,
};
use meshplan::{
    Axis, Backend, Batch, Buffer, Cluster, ClusterBuilder, CommError, CommErrorKind, Communicator,
    CommunicatorOptions, Destination, Element, Finding, FolderStore, GradientReducer, GroupRank,
    Joined, Launch, LaunchError, MemoryStore, MeshError, Nccl, OpenMesh, OpenOptions, Plan, Proof,
    Rank, ReduceOp, Rendezvous, Request, Slice, Store, Stream, Threads, Work,
};

mod by_the_crates_own_path {
    use comm::{
        Backend, Batch, Buffer, CommError, CommErrorKind, Communicator, CommunicatorOptions,
        Destination, Element, FolderStore, GradientReducer, Joined, MemoryStore, Nccl, OpenMesh,
        OpenOptions, Proof, ReduceOp, Rendezvous, Slice, Store, Stream, Threads, Work,
    };
}

implements!(Batch<'static, meshplan::Threads>: Debug + Send + Sync);
fn batch_submit<'a, B: Backend>(it: Batch<'a, B>, stream: &Stream<B>) { let _: Result<Work<B>, CommError> = Batch::submit(it, stream); }

implements!(Buffer<meshplan::Threads, f32>: Debug + Send + Sync);
fn buffer_len<B: Backend, T: Element>(it: &Buffer<B, T>) { let _: usize = Buffer::len(it); }
fn buffer_is_empty<B: Backend, T: Element>(it: &Buffer<B, T>) { let _: bool = Buffer::is_empty(it); }
fn buffer_slice<B: Backend, T: Element>(it: &Buffer<B, T>, range: impl RangeBounds<usize>) { let _: Slice<'_, B, T> = Buffer::slice(it, range); }
fn buffer_device_pointer<T: Element>(it: &Buffer<Nccl, T>) { let _: *mut T = Buffer::device_pointer(it); }

implements!(CommError: Clone + Eq + From<LaunchError> + From<MeshError> + Send + Sync + serde::Serialize + std::error::Error);
fn comm_error_kind(it: &CommError) { let _: CommErrorKind = CommError::kind(it); }
fn comm_error_operation(it: &CommError) { let _: Option<&str> = CommError::operation(it); }
fn comm_error_axis(it: &CommError) { let _: Option<&str> = CommError::axis(it); }
fn comm_error_ranks(it: &CommError) { let _: Vec<Rank> = CommError::ranks(it); }

implements!(CommErrorKind: Copy + Debug + Eq + Hash + Send + Sync + serde::Serialize);
const _: &[CommErrorKind] = &[CommErrorKind::Invalid, CommErrorKind::Unavailable, CommErrorKind::Disagreement, CommErrorKind::Timeout, CommErrorKind::RankFailed, CommErrorKind::Mismatch, CommErrorKind::ProofFailed, CommErrorKind::Backend, CommErrorKind::Store];

implements!(Communicator<'static, meshplan::Threads>: Copy + Debug + Send + Sync);
fn communicator_axis<'m, B: Backend>(it: &Communicator<'m, B>) { let _: &'m Axis = Communicator::axis(it); }
fn communicator_index<'m, B: Backend>(it: &Communicator<'m, B>) { let _: GroupRank = Communicator::index(it); }
fn communicator_size<'m, B: Backend>(it: &Communicator<'m, B>) { let _: u32 = Communicator::size(it); }
fn communicator_own_block<'a, 'm, B: Backend, T: Element>(it: &Communicator<'m, B>, whole: impl Into<Slice<'a, B, T>>) { let _: Result<Slice<'a, B, T>, CommError> = Communicator::own_block(it, whole); }
fn communicator_all_reduce<'a, 'm, B: Backend, T: Element, D: Destination<'a, B>>(it: &Communicator<'m, B>, input: impl Into<Slice<'a, B, T>>, output: impl Into<Slice<'a, B, T>>, op: ReduceOp, on: D) { let _: Result<D::Output, CommError> = Communicator::all_reduce(it, input, output, op, on); }
fn communicator_all_gather<'a, 'm, B: Backend, T: Element, D: Destination<'a, B>>(it: &Communicator<'m, B>, input: impl Into<Slice<'a, B, T>>, output: impl Into<Slice<'a, B, T>>, on: D) { let _: Result<D::Output, CommError> = Communicator::all_gather(it, input, output, on); }
fn communicator_reduce_scatter<'a, 'm, B: Backend, T: Element, D: Destination<'a, B>>(it: &Communicator<'m, B>, input: impl Into<Slice<'a, B, T>>, output: impl Into<Slice<'a, B, T>>, op: ReduceOp, on: D) { let _: Result<D::Output, CommError> = Communicator::reduce_scatter(it, input, output, op, on); }
fn communicator_broadcast<'a, 'm, B: Backend, T: Element, D: Destination<'a, B>>(it: &Communicator<'m, B>, data: impl Into<Slice<'a, B, T>>, root: GroupRank, on: D) { let _: Result<D::Output, CommError> = Communicator::broadcast(it, data, root, on); }
fn communicator_reduce<'a, 'm, B: Backend, T: Element, D: Destination<'a, B>>(it: &Communicator<'m, B>, input: impl Into<Slice<'a, B, T>>, output: impl Into<Slice<'a, B, T>>, op: ReduceOp, root: GroupRank, on: D) { let _: Result<D::Output, CommError> = Communicator::reduce(it, input, output, op, root, on); }
fn communicator_all_to_all<'a, 'm, B: Backend, T: Element, D: Destination<'a, B>>(it: &Communicator<'m, B>, input: impl Into<Slice<'a, B, T>>, output: impl Into<Slice<'a, B, T>>, on: D) { let _: Result<D::Output, CommError> = Communicator::all_to_all(it, input, output, on); }
fn communicator_all_to_all_uneven<'a, 'm, B: Backend, T: Element, D: Destination<'a, B>>(it: &Communicator<'m, B>, input: impl Into<Slice<'a, B, T>>, send_counts: &'a [usize], output: impl Into<Slice<'a, B, T>>, receive_counts: &'a [usize], on: D) { let _: Result<D::Output, CommError> = Communicator::all_to_all_uneven(it, input, send_counts, output, receive_counts, on); }
fn communicator_send<'a, 'm, B: Backend, T: Element, D: Destination<'a, B>>(it: &Communicator<'m, B>, input: impl Into<Slice<'a, B, T>>, peer: GroupRank, on: D) { let _: Result<D::Output, CommError> = Communicator::send(it, input, peer, on); }
fn communicator_receive<'a, 'm, B: Backend, T: Element, D: Destination<'a, B>>(it: &Communicator<'m, B>, output: impl Into<Slice<'a, B, T>>, peer: GroupRank, on: D) { let _: Result<D::Output, CommError> = Communicator::receive(it, output, peer, on); }
fn communicator_barrier<'a, 'm, B: Backend, D: Destination<'a, B>>(it: &Communicator<'m, B>, on: D) { let _: Result<D::Output, CommError> = Communicator::barrier(it, on); }
fn communicator_with_raw<R>(it: &Communicator<'_, Nccl>, call: impl FnOnce(*mut c_void) -> R) { let _: Result<R, CommError> = Communicator::with_raw(it, call); }

implements!(CommunicatorOptions: Clone + Debug + Default + Eq + Send + Sync);
fn communicator_options_new() { let _: CommunicatorOptions = CommunicatorOptions::new(); }
fn communicator_options_min_ctas(it: CommunicatorOptions, count: u32) { let _: CommunicatorOptions = CommunicatorOptions::min_ctas(it, count); }
fn communicator_options_max_ctas(it: CommunicatorOptions, count: u32) { let _: CommunicatorOptions = CommunicatorOptions::max_ctas(it, count); }
fn communicator_options_cga_cluster_size(it: CommunicatorOptions, size: u32) { let _: CommunicatorOptions = CommunicatorOptions::cga_cluster_size(it, size); }
fn communicator_options_net_name(it: CommunicatorOptions, name: impl Into<String>) { let _: CommunicatorOptions = CommunicatorOptions::net_name(it, name); }

implements!(FolderStore: Clone + Debug + Send + Sync);
fn folder_store_new(folder: impl Into<PathBuf>) { let _: std::io::Result<FolderStore> = FolderStore::new(folder); }

implements!(GradientReducer<'static, meshplan::Threads>: Debug + Send + Sync);
fn gradient_reducer_using<'m, B: Backend>(it: GradientReducer<'m, B>, dedicated: Communicator<'m, B>) { let _: Result<GradientReducer<'m, B>, CommError> = GradientReducer::using(it, dedicated); }
fn gradient_reducer_shard_group<'m, B: Backend>(it: &GradientReducer<'m, B>) { let _: Communicator<'m, B> = GradientReducer::shard_group(it); }
fn gradient_reducer_replica_group<'m, B: Backend>(it: &GradientReducer<'m, B>) { let _: Communicator<'m, B> = GradientReducer::replica_group(it); }
fn gradient_reducer_reduce<'a, 'm, B: Backend, T: Element>(it: &GradientReducer<'m, B>, gradient: impl Into<Slice<'a, B, T>>, shard: impl Into<Slice<'a, B, T>>, op: ReduceOp, stream: &Stream<B>) { let _: Result<Work<B>, CommError> = GradientReducer::reduce(it, gradient, shard, op, stream); }
fn gradient_reducer_within_shard_group<'a, 'm, B: Backend, T: Element, D: Destination<'a, B>>(it: &GradientReducer<'m, B>, gradient: impl Into<Slice<'a, B, T>>, shard: impl Into<Slice<'a, B, T>>, op: ReduceOp, on: D) { let _: Result<D::Output, CommError> = GradientReducer::within_shard_group(it, gradient, shard, op, on); }
fn gradient_reducer_across_replicas<'a, 'm, B: Backend, T: Element, D: Destination<'a, B>>(it: &GradientReducer<'m, B>, shard: impl Into<Slice<'a, B, T>>, op: ReduceOp, on: D) { let _: Result<D::Output, CommError> = GradientReducer::across_replicas(it, shard, op, on); }

implements!(Joined: Debug + Send + Sync);
fn joined_rank(it: &Joined) { let _: Rank = Joined::rank(it); }
fn joined_cluster(it: &Joined) { let _: &Cluster = Joined::cluster(it); }
fn joined_confirm(it: &Joined, stated: ClusterBuilder) { let _: Result<Cluster, CommError> = Joined::confirm(it, stated); }
fn joined_hosts(it: &Joined) { let _: Result<Vec<String>, CommError> = Joined::hosts(it); }
fn joined_findings(it: &Joined) { let _: Vec<Finding> = Joined::findings(it); }
fn joined_agree(it: &Joined, plan: &Plan) { let _: Result<(), CommError> = Joined::agree(it, plan); }
fn joined_barrier(it: &Joined) { let _: Result<(), CommError> = Joined::barrier(it); }
fn joined_open<B: Backend>(it: &Joined, backend: B, plan: &Plan, options: &OpenOptions) { let _: Result<OpenMesh<B>, CommError> = Joined::open(it, backend, plan, options); }
fn joined_abort(it: &Joined, reason: &str) { Joined::abort(it, reason); }

implements!(MemoryStore: Clone + Debug + Default + Send + Sync);
fn memory_store_new() { let _: MemoryStore = MemoryStore::new(); }

implements!(Nccl: Debug + Default + Send);
fn nccl_new() { let _: Nccl = Nccl::new(); }
fn nccl_on_device(ordinal: u32) { let _: Nccl = Nccl::on_device(ordinal); }
fn nccl_ranks_per_root(it: Nccl, ranks: u32) { let _: Nccl = Nccl::ranks_per_root(it, ranks); }
fn nccl_probe(it: &Nccl) { let _: Result<(u32, u32, u32), CommError> = Nccl::probe(it); }
fn nccl_library(it: Nccl, path: impl Into<PathBuf>) { let _: Nccl = Nccl::library(it, path); }
fn nccl_cuda_runtime(it: Nccl, path: impl Into<PathBuf>) { let _: Nccl = Nccl::cuda_runtime(it, path); }
fn nccl_split_from(it: Nccl, parent: *mut c_void) { let _: Nccl = unsafe { Nccl::split_from(it, parent) }; }

implements!(OpenMesh<meshplan::Threads>: Debug + Send + Sync);
fn open_mesh_join<B: Backend>(backend: B, request: &Request, options: &OpenOptions) { let _: Result<OpenMesh<B>, CommError> = OpenMesh::join(backend, request, options); }
fn open_mesh_borrow_buffer<T: Element>(it: &OpenMesh<Nccl>, pointer: *mut T, len: usize, owner: impl Send + Sync + 'static) { let _: Result<Buffer<Nccl, T>, CommError> = unsafe { OpenMesh::borrow_buffer(it, pointer, len, owner) }; }
fn open_mesh_borrow_stream(it: &OpenMesh<Nccl>, stream: *mut c_void, owner: impl Send + Sync + 'static) { let _: Stream<Nccl> = unsafe { OpenMesh::borrow_stream(it, stream, owner) }; }
fn open_mesh_nccl_version(it: &OpenMesh<Nccl>) { let _: (u32, u32, u32) = OpenMesh::nccl_version(it); }
fn open_mesh_open<B: Backend>(backend: B, plan: &Plan, rank: Rank, store: impl Store, options: &OpenOptions) { let _: Result<OpenMesh<B>, CommError> = OpenMesh::open(backend, plan, rank, store, options); }
fn open_mesh_plan<B: Backend>(it: &OpenMesh<B>) { let _: &Plan = OpenMesh::plan(it); }
fn open_mesh_rank<B: Backend>(it: &OpenMesh<B>) { let _: Rank = OpenMesh::rank(it); }
fn open_mesh_proof<B: Backend>(it: &OpenMesh<B>) { let _: &Proof = OpenMesh::proof(it); }
fn open_mesh_communicator<B: Backend>(it: &OpenMesh<B>, name: &str) { let _: Result<Communicator<'_, B>, CommError> = OpenMesh::communicator(it, name); }
fn open_mesh_communicator_for<B: Backend>(it: &OpenMesh<B>, axis: &Axis) { let _: Result<Communicator<'_, B>, CommError> = OpenMesh::communicator_for(it, axis); }
fn open_mesh_dense_gradients<B: Backend>(it: &OpenMesh<B>) { let _: Result<GradientReducer<'_, B>, CommError> = OpenMesh::dense_gradients(it); }
fn open_mesh_expert_gradients<B: Backend>(it: &OpenMesh<B>) { let _: Result<GradientReducer<'_, B>, CommError> = OpenMesh::expert_gradients(it); }
fn open_mesh_stream<B: Backend>(it: &OpenMesh<B>) { let _: Result<Stream<B>, CommError> = OpenMesh::stream(it); }
fn open_mesh_batch<B: Backend>(it: &OpenMesh<B>) { let _: Batch<'_, B> = OpenMesh::batch(it); }
fn open_mesh_allocate<B: Backend, T: Element>(it: &OpenMesh<B>, len: usize) { let _: Result<Buffer<B, T>, CommError> = OpenMesh::allocate(it, len); }
fn open_mesh_upload<'a, B: Backend, T: Element>(it: &OpenMesh<B>, values: &[T], to: impl Into<Slice<'a, B, T>>, stream: &Stream<B>) { let _: Result<(), CommError> = OpenMesh::upload(it, values, to, stream); }
fn open_mesh_download<'a, B: Backend, T: Element>(it: &OpenMesh<B>, from: impl Into<Slice<'a, B, T>>, stream: &Stream<B>) { let _: Result<Vec<T>, CommError> = OpenMesh::download(it, from, stream); }
fn open_mesh_download_into<'a, B: Backend, T: Element>(it: &OpenMesh<B>, from: impl Into<Slice<'a, B, T>>, values: &mut [T], stream: &Stream<B>) { let _: Result<(), CommError> = OpenMesh::download_into(it, from, values, stream); }
fn open_mesh_copy<'a, B: Backend, T: Element, D: Destination<'a, B>>(it: &OpenMesh<B>, from: impl Into<Slice<'a, B, T>>, to: impl Into<Slice<'a, B, T>>, on: D) { let _: Result<D::Output, CommError> = OpenMesh::copy(it, from, to, on); }
fn open_mesh_synchronize<B: Backend>(it: &OpenMesh<B>, stream: &Stream<B>) { let _: Result<(), CommError> = OpenMesh::synchronize(it, stream); }
fn open_mesh_health<B: Backend>(it: &OpenMesh<B>) { let _: Result<(), CommError> = OpenMesh::health(it); }
fn open_mesh_with_deadline<B: Backend, R>(it: &OpenMesh<B>, deadline: Duration, pause: impl FnOnce() -> R) { let _: R = OpenMesh::with_deadline(it, deadline, pause); }
fn open_mesh_abort<B: Backend>(it: &OpenMesh<B>, reason: &str) { OpenMesh::abort(it, reason); }
fn open_mesh_close<B: Backend>(it: OpenMesh<B>) { let _: Result<(), CommError> = OpenMesh::close(it); }

implements!(OpenOptions: Clone + Debug + Default + Eq + Send + Sync);
fn open_options_new() { let _: OpenOptions = OpenOptions::new(); }
fn open_options_join_deadline(it: OpenOptions, deadline: Duration) { let _: OpenOptions = OpenOptions::join_deadline(it, deadline); }
fn open_options_open_deadline(it: OpenOptions, deadline: Duration) { let _: OpenOptions = OpenOptions::open_deadline(it, deadline); }
fn open_options_collective_deadline(it: OpenOptions, deadline: Duration) { let _: OpenOptions = OpenOptions::collective_deadline(it, deadline); }
fn open_options_proof_bytes(it: OpenOptions, bytes: usize) { let _: OpenOptions = OpenOptions::proof_bytes(it, bytes); }
fn open_options_communicator(it: OpenOptions, name: impl Into<String>, options: CommunicatorOptions) { let _: OpenOptions = OpenOptions::communicator(it, name, options); }

implements!(Proof: Clone + Debug + Default + Display + Eq + Send + Sync);
fn proof_sizes(it: &Proof) { let _: Option<(&str, &[usize])> = Proof::sizes(it).next(); }

implements!(ReduceOp: Copy + Debug + Eq + Hash + Send + Sync + serde::Serialize);
const _: &[ReduceOp] = &[ReduceOp::Sum, ReduceOp::Average, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max];

implements!(Rendezvous: Debug + Send + Sync);
fn rendezvous_from_env() { let _: Result<Rendezvous, CommError> = Rendezvous::from_env(); }
fn rendezvous_new(launch: Launch) { let _: Rendezvous = Rendezvous::new(launch); }
fn rendezvous_at(it: Rendezvous, place: &str) { let _: Result<Rendezvous, CommError> = Rendezvous::at(it, place); }
fn rendezvous_folder(it: Rendezvous, folder: impl Into<PathBuf>) { let _: Rendezvous = Rendezvous::folder(it, folder); }
fn rendezvous_store(it: Rendezvous, store: impl Store) { let _: Rendezvous = Rendezvous::store(it, store); }
fn rendezvous_join(it: Rendezvous, deadline: Duration) { let _: Result<Joined, CommError> = Rendezvous::join(it, deadline); }

implements!(Slice<'static, meshplan::Threads, f32>: Copy + Debug + Send + Sync);
fn slice_len<'a, B: Backend, T: Element>(it: &Slice<'a, B, T>) { let _: usize = Slice::len(it); }
fn slice_is_empty<'a, B: Backend, T: Element>(it: &Slice<'a, B, T>) { let _: bool = Slice::is_empty(it); }
fn slice_range<'a, B: Backend, T: Element>(it: &Slice<'a, B, T>) { let _: Range<usize> = Slice::range(it); }
fn slice_slice<'a, B: Backend, T: Element>(it: Slice<'a, B, T>, range: impl RangeBounds<usize>) { let _: Slice<'a, B, T> = Slice::slice(it, range); }

fn store_set<Own: Store>(it: &Own, key: &str, value: &[u8]) { let _: std::io::Result<()> = Own::set(it, key, value); }
fn store_set_if_absent<Own: Store>(it: &Own, key: &str, value: &[u8]) { let _: std::io::Result<bool> = Own::set_if_absent(it, key, value); }
fn store_get<Own: Store>(it: &Own, key: &str, wait: Duration) { let _: std::io::Result<Option<Vec<u8>>> = Own::get(it, key, wait); }
fn store_remove<Own: Store>(it: &Own, key: &str) { let _: std::io::Result<()> = Own::remove(it, key); }

implements!(Stream<meshplan::Threads>: Debug + Send + Sync);
fn stream_raw(it: &Stream<Nccl>) { let _: *mut c_void = Stream::raw(it); }

implements!(Threads: Copy + Debug + Default + Send + Sync);
fn threads_run<T: Send, E: From<CommError> + Display + Send>(plan: &Plan, options: &OpenOptions, work: impl Fn(&OpenMesh<Threads>) -> Result<T, E> + Sync) { let _: Result<Vec<T>, E> = Threads::run(plan, options, work); }
const _: Threads = Threads;

implements!(Work<meshplan::Threads>: Debug + Send + Sync);
fn work_wait<B: Backend>(it: &Work<B>) { let _: Result<(), CommError> = Work::wait(it); }
fn work_is_done<B: Backend>(it: &Work<B>) { let _: Result<bool, CommError> = Work::is_done(it); }
fn work_before<B: Backend>(it: &Work<B>, stream: &Stream<B>) { let _: Result<(), CommError> = Work::before(it, stream); }

const _: (meshplan::bf16, meshplan::f16) = (comm::bf16::ZERO, comm::f16::ZERO);

#[cfg(feature = "mpi")]
implements!(meshplan::Mpi: Backend + Copy + Debug + Default + Send + Sync);
#[cfg(feature = "mpi")]
fn mpi_new() { let _: meshplan::Mpi = comm::Mpi::new(); }

implements!(Threads: Backend);
implements!(Nccl: Backend);
implements!(FolderStore: Store);
implements!(MemoryStore: Store);

/// Programs implement this trait, so it may gain no required method.
struct OwnStore;

impl Store for OwnStore {
    fn set(&self, _: &str, _: &[u8]) -> std::io::Result<()> { Ok(()) }
    fn set_if_absent(&self, _: &str, _: &[u8]) -> std::io::Result<bool> { Ok(true) }
    fn get(&self, _: &str, _: Duration) -> std::io::Result<Option<Vec<u8>>> { Ok(None) }
    fn remove(&self, _: &str) -> std::io::Result<()> { Ok(()) }
}
