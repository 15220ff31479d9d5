//! The threads back end: every rank is a thread of this process.
//!
//! Each rank has one worker, which runs its calls in the order they were issued, whatever their
//! streams. That is the order NCCL demands, so a program that breaks it fails here too.

#[cfg(test)]
mod model_check;
mod movement;
mod shared_state;
mod worker;

use std::{panic, sync::Arc, thread};

use mesh::{Plan, Rank};
use rendezvous::{agree::Field, no_thread};

use crate::{
    Backend, CommError, HostBackend, MemoryStore, OpenMesh, OpenOptions,
    backend::host::engine::HostEngine,
    backend::{BackendImpl, Identity},
    context::Context,
    error::Result,
    error::require,
};

/// Each rank takes three threads.
const MAX_RANKS: u32 = 1024;

/// The back end that needs nothing installed: ranks are threads, buffers are host memory, and the
/// plan's nodes are pretend. It takes up to 1,024 ranks.
///
/// Use [`run`](Self::run), or give it to [`OpenMesh::open`] on threads of your own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Threads;

impl Backend for Threads {}
impl HostBackend for Threads {}

impl BackendImpl for Threads {
    type Engine = HostEngine;
    type Prepared = ();
    const NAME: &'static str = "threads";
    const PROOF_BYTES: usize = 256 << 10;

    fn prepare_again((): &()) {}

    fn prepare(self) -> Result<((), Identity)> {
        let process = (Field::Process, std::process::id().to_string());
        Ok(((), Identity { fields: vec![process], device: None }))
    }

    fn open((): (), _: &[u8], context: Arc<Context>) -> Result<Self::Engine> {
        check_world(&context.plan)?;
        worker::start(shared_state::SharedState::of_session(&context), context)
    }
}

impl Threads {
    /// Opens `plan` with one thread for each rank, runs `work` on each, closes the mesh, and
    /// returns the results in rank order.
    ///
    /// # Errors
    /// The error of the rank that failed first. It aborts the mesh, so the others do not wait.
    ///
    /// # Panics
    /// If `work` panics, once every rank has ended.
    pub fn run<T: Send, E: From<CommError> + std::fmt::Display + Send>(
        plan: &Plan,
        options: &OpenOptions,
        work: impl Fn(&OpenMesh<Threads>) -> std::result::Result<T, E> + Sync,
    ) -> std::result::Result<Vec<T>, E> {
        check_world(plan)?;
        let store = MemoryStore::new();
        let first_error = parking_lot::Mutex::new(None);
        let keep_if_first = |error: E| _ = first_error.lock().get_or_insert(error);
        let one_rank = |rank| {
            let mesh = OpenMesh::open(Threads, plan, rank, store.clone(), options)
                .map_err(|error| keep_if_first(error.into()))
                .ok()?;
            let result = work(&mesh).map_err(|error| {
                let reason = error.to_string();
                keep_if_first(error);
                mesh.abort(&reason);
            });
            // A mesh that has regrouped has failed, and its rank has dealt with that.
            let has_regrouped = mesh.reopening.lock().is_none();
            let closed = if has_regrouped { Ok(()) } else { mesh.close() };
            closed.map_err(|error| keep_if_first(error.into())).and(result).ok()
        };
        // No rank starts before all have their threads, or it would wait for one that never comes.
        let all_started = &std::sync::OnceLock::<bool>::new();
        let results = thread::scope(|scope| {
            let start = |rank| {
                let thread = thread::Builder::new().name(format!("rank {rank}"));
                thread
                    .spawn_scoped(scope, move || {
                        all_started.wait().then(|| one_rank(Rank(rank)))?
                    })
                    .map_err(|error| keep_if_first(no_thread(error).into()))
                    .ok()
            };
            let threads: Vec<_> = (0..plan.cluster().world()).map_while(start).collect();
            let _ = all_started.set(threads.len() == plan.cluster().world() as usize);
            threads.into_iter().map(|thread| thread.join()).collect::<Vec<_>>()
        });
        let results = results
            .into_iter()
            .filter_map(|result| result.unwrap_or_else(|payload| panic::resume_unwind(payload)))
            .collect();
        first_error.into_inner().map_or(Ok(results), Err)
    }
}

fn check_world(plan: &Plan) -> Result<()> {
    let world = plan.cluster().world();
    require(world <= MAX_RANKS, || {
        (
            format!("the threads back end runs at most {MAX_RANKS} ranks, not {world}"),
            "use a smaller world",
        )
    })
}
