//! The MPI back end. Its calls are non-blocking, so that every wait can have a deadline.

mod bootstrap;
mod calls;
mod runtime;
mod worker;

use std::sync::{Arc, mpsc};

pub(crate) use bootstrap::bootstrap;
use rendezvous::agree::Field;

use crate::{
    Backend, CommError, CommErrorKind,
    backend::host::engine::HostEngine,
    backend::{BackendImpl, Identity},
    context::Context,
    error::BuildError,
    error::Result,
};
use util::{key, message};

/// The back end for processes without GPUs: buffers are host memory, and MPI moves the data. The
/// job must be started by the launcher of the MPI that this program was built with.
///
/// MPI is initialised when the first mesh opens, and finalised when the process exits, which
/// waits up to the deadline of collectives for the other processes. A program
/// that initialises MPI itself must ask for `MPI_THREAD_MULTIPLE`. One call moves under 2 GiB.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Mpi;

impl Mpi {
    /// On the MPI that this program was built with.
    pub fn new() -> Self {
        Self
    }
}

impl Backend for Mpi {}
impl crate::HostBackend for Mpi {}

impl BackendImpl for Mpi {
    type Engine = HostEngine;
    type Prepared = ();
    const NAME: &'static str = "mpi";
    const PROOF_BYTES: usize = 256 << 10;

    fn prepare_again((): &()) {}

    fn prepare(self) -> Result<((), Identity)> {
        let version = mpi::environment::library_version().unwrap_or_default();
        let version = version.split([',', '\n', '\0']).next().unwrap_or_default();
        let fields = vec![(Field::Version("MPI".to_owned()), util::text::quoted(version))];
        Ok(((), Identity { fields, device: None }))
    }

    /// MPI's init and its new communicators block, so the worker does them while this waits.
    fn open((): (), _: &[u8], context: Arc<Context>) -> Result<HostEngine> {
        let (sender, receiver) = mpsc::channel();
        let engine = HostEngine::start(Arc::clone(&context), move |context| {
            let worker = worker::Worker::open(context);
            sender.send(worker.as_ref().map(drop).map_err(CommError::clone)).ok().and(worker.ok())
        })?;
        let deadline = context.open_deadline;
        let timed_out = || {
            let cause = format!("MPI did not open its communicators within {deadline:?}");
            let fix =
                message!("check that mpirun started every rank, or raise {}", key("open_deadline"));
            Err(CommError::new(CommErrorKind::Timeout, cause).with_fix(fix))
        };
        let received = runtime::receive(&receiver, deadline, || context.health.check());
        if let Err(error) = received.and_then(|opened| opened.unwrap_or_else(timed_out)) {
            super::Engine::abort(&engine);
            return Err(error.during("split", "world"));
        }
        Ok(engine)
    }
}
