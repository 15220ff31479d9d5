//! Holds back the end of the process while one of our threads is freeing NCCL's or CUDA's
//! resources. CUDA's own exit handlers would take the driver away under that thread.

use std::{
    process,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use super::poll::TICK;

/// An abort can hang for good, so the process ends after this all the same.
const EXIT_BOUND: Duration = Duration::from_secs(5);

static RUNNING: AtomicUsize = AtomicUsize::new(0);
static PROCESS: OnceLock<u32> = OnceLock::new();

/// Call it once CUDA has started: exit handlers run in reverse, so this one then precedes CUDA's.
pub(super) fn install_handler() {
    PROCESS.get_or_init(|| {
        // SAFETY: the handler only reads atomics and sleeps.
        unsafe { libc::atexit(wait_for_teardown) };
        process::id()
    });
}

extern "C" fn wait_for_teardown() {
    // A forked child has the count, but not the threads.
    if PROCESS.get() != Some(&process::id()) {
        return;
    }
    let start = Instant::now();
    while RUNNING.load(Ordering::Acquire) > 0 && start.elapsed() < EXIT_BOUND {
        thread::sleep(TICK);
    }
}

/// The process waits for this to be dropped before it exits.
pub(super) struct Teardown(());

impl Teardown {
    pub fn begin() -> Self {
        RUNNING.fetch_add(1, Ordering::AcqRel);
        Self(())
    }
}

impl Drop for Teardown {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, Ordering::AcqRel);
    }
}
