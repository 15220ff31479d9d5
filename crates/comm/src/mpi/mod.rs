//! The MPI back end. Its calls are non-blocking, so that every wait can have a deadline.

mod calls;
mod rendezvous;
mod runtime;
mod worker;

use std::sync::{Arc, mpsc};

pub(crate) use rendezvous::rendezvous;

use crate::{
    Backend, CommError, CommErrorKind,
    backend::{Credentials, Driver},
    context::Context,
    error::Result,
    host::engine::HostEngine,
};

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

impl Driver for Mpi {
    type Engine = HostEngine;
    type Prepared = ();
    const NAME: &'static str = "mpi";
    const PROOF_BYTES: usize = 256 << 10;

    fn prepare(self) -> Result<((), Credentials)> {
        let version = mpi::environment::library_version().unwrap_or_default();
        let version = version.split([',', '\n', '\0']).next().unwrap_or_default();
        let fields = vec![("MPI version".to_owned(), mesh::text::quoted(version))];
        Ok(((), Credentials { fields, device: None }))
    }

    /// MPI's init and its new communicators block, so the worker does them while this waits.
    fn open((): (), _: &[u8], context: Arc<Context>) -> Result<HostEngine> {
        let (sender, receiver) = mpsc::channel();
        let engine = HostEngine::start(Arc::clone(&context), move |context| {
            let worker = worker::Worker::open(context);
            sender.send(worker.as_ref().map(drop).map_err(CommError::clone)).ok().and(worker.ok())
        })?;
        let opened = runtime::receive(&receiver, context.open_deadline, || context.health.check())
            .and_then(|opened| opened.unwrap_or_else(|| {
                let message = format!(
                    "MPI did not open its communicators within {:?}; check that mpirun started every rank, or raise `open_deadline`",
                    context.open_deadline
                );
                Err(CommError::new(CommErrorKind::Timeout, message))
            }));
        match opened {
            Ok(()) => Ok(engine),
            Err(error) => {
                crate::backend::Engine::abort(&engine);
                Err(error.during("split", "world"))
            }
        }
    }
}
