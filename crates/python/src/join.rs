//! Joining a job. Every wait releases the GIL, and ends on Ctrl-C.

use std::{
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread,
    time::Duration,
};

use meshplan::{
    Interrupt, Joined, Launcher, Rank,
    driver::framework::{self, Entry, Gpus, Initialized, Ranks},
};
use pyo3::{exceptions::PyRuntimeError, prelude::*};

use crate::{
    error::{Error, Result},
    job::JobSource,
    plan::Plan,
    store::PythonStore,
};

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// How long an interrupted wait gets to tell the other ranks.
const INTERRUPT_BOUND: Duration = Duration::from_secs(2);

/// This process's rank, the number of processes, and their store.
type Place = (u32, u32, Py<PyAny>);
/// The fields of [`Gpus`].
type GpuFacts = (u32, Option<u32>, Option<u32>, Option<String>);

/// A process whose job has agreed on a plan.
#[pyclass(frozen, module = "meshplan._native")]
pub struct Member {
    #[pyo3(get)]
    plan: Py<Plan>,
    #[pyo3(get)]
    rank: u32,
    #[pyo3(get)]
    device: Option<u32>,
    #[pyo3(get)]
    micro_batch: u32,
    #[pyo3(get)]
    grad_accum: u32,
    #[pyo3(get)]
    is_under_torchrun: bool,
    joined: Mutex<Option<Arc<Joined>>>,
    interrupt: Interrupt,
}

#[pymethods]
impl Member {
    fn share_port(&self, py: Python<'_>, port: u16) -> PyResult<(String, u16)> {
        let joined = self.joined.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let joined = joined.ok_or_else(|| PyRuntimeError::new_err("this rank has left its job"))?;
        wait(py, &self.interrupt, Rank(self.rank), move || Ok(joined.share_port(port)?))
    }

    /// Frees the store. With a `problem`, the other ranks get that in place of their next wait.
    fn leave(&self, py: Python<'_>, problem: Option<String>) -> PyResult<()> {
        let joined = self.joined.lock().unwrap_or_else(PoisonError::into_inner).take();
        wait(py, &self.interrupt, Rank(self.rank), move || {
            if let Some((joined, problem)) = joined.zip(problem) {
                joined.abort(&problem);
            }
            Ok(())
        })
    }
}

#[pyfunction]
pub fn join_processes(
    py: Python<'_>,
    source: &JobSource,
    timeout: Duration,
    place: Option<Place>,
    device_type: String,
    gpus: Option<GpuFacts>,
) -> PyResult<Member> {
    let gpus = gpus.map(|(count, current, bound, nccl)| Gpus {
        count,
        current,
        bound,
        nccl: nccl.and_then(|version| version.parse().ok()),
    });
    join(py, source, timeout, place, Ranks::Processes { device_type, gpus })
}

/// `processes` has the process of each device.
#[pyfunction]
pub fn join_devices(
    py: Python<'_>,
    source: &JobSource,
    timeout: Duration,
    place: Place,
    processes: Vec<u32>,
) -> PyResult<Member> {
    join(py, source, timeout, Some(place), Ranks::Devices(processes))
}

fn join(
    py: Python<'_>,
    source: &JobSource,
    timeout: Duration,
    place: Option<Place>,
    ranks: Ranks,
) -> PyResult<Member> {
    let initialized = place.map(|(rank, world, store)| Initialized {
        rank,
        world,
        store: Arc::new(PythonStore(store)),
    });
    let interrupt = Interrupt::default();
    let entry = Entry::new(initialized, interrupt.clone()).map_err(Error::from)?;
    let (rank, launcher) = (entry.launch().rank(), entry.launch().launcher());
    let job = py.detach(|| source.load().map_err(Into::into));
    let framework::Member { joined, job, plan, findings, device, micro_batch, grad_accum } =
        wait(py, &interrupt, rank, move || Ok(entry.join(job, &ranks, timeout)?))?;
    Ok(Member {
        plan: Py::new(py, Plan { job, plan, findings })?,
        rank: rank.0,
        device,
        micro_batch,
        grad_accum,
        is_under_torchrun: launcher == Launcher::Torchrun,
        joined: Mutex::new(Some(Arc::new(joined))),
        interrupt,
    })
}

/// Runs `work` on a thread, since only Python's main thread can handle a signal.
fn wait<T: Send + 'static>(
    py: Python<'_>,
    interrupt: &Interrupt,
    rank: Rank,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new()
        .name("meshplan-join".to_owned())
        .spawn(move || _ = sender.send(work()))?;
    py.detach(move || {
        loop {
            match receiver.recv_timeout(SIGNAL_INTERVAL) {
                Ok(outcome) => return Ok(outcome?),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(_) => return Err(PyRuntimeError::new_err("meshplan's thread has panicked")),
            }
            if let Err(signal) = Python::attach(|py| py.check_signals()) {
                interrupt.trigger(rank);
                let _ = receiver.recv_timeout(INTERRUPT_BOUND);
                return Err(signal);
            }
        }
    })
}
