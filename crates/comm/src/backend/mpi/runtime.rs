//! MPI's init and finalize, which a process may do once each, from one thread.

use std::{
    process,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use mesh::Rank;
use mpi::{Threading, environment, topology::SimpleCommunicator, traits::Communicator};

use parking_lot::Mutex;
use rendezvous::spawn;

use crate::{CommError, error::BuildError, error::Result};

/// How long an exit waits for workers to end.
const EXIT_BOUND: Duration = Duration::from_millis(250);

/// Asks the thread that initialised MPI to finalize it, and to answer when it has. With the id of
/// the process that it is in.
static FINALIZER: OnceLock<(Sender<Sender<()>>, u32)> = OnceLock::new();
static USERS: AtomicUsize = AtomicUsize::new(0);
static FAILED: AtomicBool = AtomicBool::new(false);
/// How long an exit waits for the other processes, if nothing has failed.
static FINALIZE_DEADLINE: Mutex<Duration> = Mutex::new(Duration::from_secs(600));

/// Hold one while calling MPI: it is not finalised while any exists.
pub(super) struct MpiGuard(());

impl MpiGuard {
    /// Blocks until every process of the job has initialised MPI.
    pub fn take(rank: Rank, world: u32) -> Result<Self> {
        static STARTED: OnceLock<Result<()>> = OnceLock::new();
        STARTED.get_or_init(start).clone()?;
        if environment::is_finalized() || environment::threading_support() < Threading::Multiple {
            return Err(CommError::unavailable(
                "MPI is finalised, or runs without MPI_THREAD_MULTIPLE",
            )
            .with_fix("ask for that level, or leave its init to meshplan"));
        }
        USERS.fetch_add(1, Ordering::AcqRel);
        let guard = Self(());
        let (index, size) =
            (guard.world().rank().unsigned_abs(), guard.world().size().unsigned_abs());
        if index != rank.0 || size < world {
            return Err(CommError::unavailable(format!("this is rank {rank} of {world}, but MPI has it as {index} of {size}")).with_fix("start the job with the mpirun of the MPI that it was built with, or with srun --mpi=pmix"));
        }
        Ok(guard)
    }

    pub fn world(&self) -> SimpleCommunicator {
        SimpleCommunicator::world()
    }

    pub fn set_exit_deadline(&self, deadline: Duration) {
        *FINALIZE_DEADLINE.lock() = deadline;
    }

    /// Finalize waits for all processes, which is hopeless once one may be dead. Nor may it be begun
    /// and given up: an exit in the middle of it can hang Open MPI's mpirun.
    pub fn note_failure(&self) {
        FAILED.store(true, Ordering::Release);
    }
}

impl Drop for MpiGuard {
    fn drop(&mut self) {
        USERS.fetch_sub(1, Ordering::AcqRel);
    }
}

fn start() -> Result<()> {
    if environment::is_initialized() {
        return Ok(());
    }
    let (started, has_started) = mpsc::channel();
    let (finalizer, requests) = mpsc::channel::<Sender<()>>();
    spawn("meshplan-mpi", move || {
        let universe = mpi::initialize_with_threading(Threading::Multiple);
        let _ = started.send(());
        let asker = requests.recv();
        drop(universe);
        drop(asker);
    })?;
    let _ = has_started.recv();
    FINALIZER.get_or_init(|| (finalizer, process::id()));
    #[allow(unsafe_code, reason = "the C library's exit hook")]
    // SAFETY: `finalize` is a plain function that does not unwind.
    unsafe {
        libc::atexit(finalize)
    };
    Ok(())
}

/// Finalises MPI as the process exits, since mpirun takes an exit without that for a crash.
extern "C" fn finalize() {
    let Some((finalizer, _)) = FINALIZER.get().filter(|(_, owner)| *owner == process::id()) else {
        return;
    };
    let start = Instant::now();
    while USERS.load(Ordering::Acquire) > 0 {
        if start.elapsed() > EXIT_BOUND {
            return;
        }
        thread::sleep(Duration::from_millis(1));
    }
    if !FAILED.load(Ordering::Acquire) {
        let (asker, answer) = mpsc::channel();
        let _ = finalizer.send(asker).map(|()| answer.recv_timeout(*FINALIZE_DEADLINE.lock()));
    }
}

/// What a thread that may be stuck in MPI sends, or `None` once `deadline` has passed.
pub(super) fn receive<T>(
    receiver: &Receiver<T>,
    deadline: Duration,
    check: impl Fn() -> Result<()>,
) -> Result<Option<T>> {
    let start = Instant::now();
    while start.elapsed() < deadline {
        match receiver.recv_timeout(Duration::from_millis(10)) {
            Ok(value) => return Ok(Some(value)),
            Err(mpsc::RecvTimeoutError::Timeout) => check()?,
            Err(mpsc::RecvTimeoutError::Disconnected) => break,
        }
    }
    Ok(None)
}
