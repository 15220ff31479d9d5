//! One rank's queue of work.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use rendezvous::no_thread;

use super::{
    memory::{HostMemory, Span},
    sync::{Monitor, thread},
    task::Task,
};
use crate::{
    backend::{Engine, Ordered, Owner},
    call::Tag,
    call::{Call, Region, leading},
    context::Context,
    error::{Result, closed},
};

/// Runs batches on the engine's worker thread, one after another.
pub(crate) trait Runner {
    /// Refuses a call before it is queued.
    fn check(_: &Task) -> Result<()> {
        Ok(())
    }

    /// An error has already failed the mesh.
    fn run(&self, batch: &[Arc<Task>], deadline: Duration) -> Result<()>;
}

pub struct HostEngine {
    context: Arc<Context>,
    work_list: Arc<Monitor<WorkList>>,
    check: fn(&Task) -> Result<()>,
}

#[derive(Default)]
struct WorkList {
    /// Each batch, with the deadline that held when it was issued.
    waiting: VecDeque<(Vec<Arc<Task>>, Duration)>,
    /// The leading call of each batch that has not ended.
    unfinished: VecDeque<Tag>,
    done: u64,
    stopped: bool,
    /// Whether the worker has a batch.
    is_running: bool,
}

/// Work runs in one order anyway, so a stream is just the latest work that it must follow.
#[derive(Default)]
pub struct HostQueue(AtomicU64);

impl Ordered for HostQueue {
    fn wait_for(&self, other: &Self) -> Result<()> {
        self.0.fetch_max(other.0.load(Ordering::Relaxed), Ordering::Relaxed);
        Ok(())
    }
}

impl HostEngine {
    /// Waits until no queued work uses `memory`.
    pub(super) fn wait_for_users_of(&self, memory: &Arc<HostMemory>) -> Result<()> {
        self.wait_until(|work_list| {
            Arc::strong_count(memory) == 1 || work_list.unfinished.is_empty()
        })
    }

    fn wait_until(&self, ready: impl Fn(&WorkList) -> bool) -> Result<()> {
        self.work_list.until(|work_list| {
            self.context.health.check()?;
            match ready(work_list) {
                // An owned communicator can queue work while its mesh closes.
                false if work_list.stopped => Err(closed()),
                is_ready => Ok(is_ready.then_some(())),
            }
        })
    }

    /// `runner` is called on the worker thread, which keeps what it makes.
    pub(crate) fn start<R: Runner>(
        context: Arc<Context>,
        runner: impl FnOnce(Arc<Context>) -> Option<R> + Send + 'static,
    ) -> Result<Self> {
        let engine =
            Self { context: Arc::clone(&context), work_list: Arc::default(), check: R::check };
        let work_list = Arc::clone(&engine.work_list);
        let name = format!("meshplan-worker-{}", context.rank);
        let work = move || {
            let Some(runner) = runner(Arc::clone(&context)) else { return };
            // `None` goes on waiting, and `Some(None)` ends the worker.
            let next = |work_list: &mut WorkList| {
                let batch =
                    work_list.waiting.pop_front().zip(work_list.unfinished.front().copied());
                work_list.is_running = batch.is_some() && !work_list.stopped;
                Ok(if work_list.stopped { Some(None) } else { batch.map(Some) })
            };
            while let Ok(Some(((batch, deadline), tag))) = work_list.until(next) {
                context.health.position().lock().running = Some(tag);
                let outcome = runner.run(&batch, deadline);
                drop(batch);
                if outcome.is_ok() {
                    let mut position = context.health.position().lock();
                    position.running = None;
                    position.end(tag);
                }
                work_list.update(|work_list| match outcome {
                    Ok(()) => {
                        work_list.unfinished.pop_front();
                        work_list.done += 1;
                    }
                    Err(_) => work_list.stopped = true,
                });
            }
        };
        thread::Builder::new().name(name).spawn(work).map_err(no_thread)?;
        Ok(engine)
    }
}

impl Engine for HostEngine {
    type Memory = HostMemory;
    type Queue = HostQueue;

    fn allocate(&self, bytes: usize) -> Result<HostMemory> {
        HostMemory::zeroed(bytes)
    }

    #[allow(unsafe_code, reason = "it hands over a buffer")]
    unsafe fn borrow(&self, pointer: *mut u8, bytes: usize, owner: Owner) -> HostMemory {
        // SAFETY: this function's own contract.
        unsafe { HostMemory::borrowed(pointer, bytes, owner) }
    }

    fn check_reachable(&self, memory: &HostMemory) -> Result<()> {
        super::access::check_not_lent(memory)
    }

    fn queue(&self, _priority: i32) -> Result<HostQueue> {
        Ok(HostQueue::default())
    }

    fn submit(&self, calls: &[Call<'_, HostMemory>], queue: &HostQueue) -> Result<u64> {
        let task = |call: &Call<'_, HostMemory>| {
            let task = Task::new(call, self.context.routes[call.tag.route].axis.size());
            (self.check)(&task).map(|()| Arc::new(task))
        };
        let batch = calls.iter().map(task).collect::<Result<_>>()?;
        let work = self.work_list.update(|work_list| {
            work_list.waiting.push_back((batch, self.context.health.deadline()));
            work_list.unfinished.push_back(leading(calls));
            work_list.done + work_list.unfinished.len() as u64
        });
        self.order(work, queue).map(|()| work)
    }

    fn is_done(&self, work: u64) -> Result<bool> {
        Ok(self.work_list.lock().done >= work)
    }

    fn wait(&self, work: u64) -> Result<()> {
        self.wait_until(|work_list| work_list.done >= work)
    }

    fn order(&self, work: u64, queue: &HostQueue) -> Result<()> {
        queue.0.fetch_max(work, Ordering::Relaxed);
        Ok(())
    }

    fn synchronize(&self, queue: &HostQueue) -> Result<()> {
        self.wait(queue.0.load(Ordering::Relaxed))
    }

    fn oldest_unfinished(&self) -> Option<Tag> {
        self.work_list.lock().unfinished.front().copied()
    }

    fn write(&self, bytes: &[u8], to: Region<'_, HostMemory>, _: &HostQueue) -> Result<()> {
        Span::from(to).write(0..bytes.len(), |to| to.copy_from_slice(bytes));
        Ok(())
    }

    fn read(&self, from: Region<'_, HostMemory>, bytes: &mut [u8], _: &HostQueue) -> Result<()> {
        Span::from(from).read(0..bytes.len(), |from| bytes.copy_from_slice(from));
        Ok(())
    }

    fn close(&self) -> Result<()> {
        self.wait_until(|work_list| work_list.unfinished.is_empty())
    }

    fn abort(&self) {
        self.work_list.update(|work_list| {
            work_list.stopped = true;
            work_list.waiting.clear();
        });
    }

    fn wait_until_stopped(&self, bound: Duration) -> bool {
        let start = Instant::now();
        let stopped = self.work_list.until(|work_list| {
            let is_abandoned = self.context.is_worker_abandoned.load(Ordering::Acquire);
            let has_stopped = !work_list.is_running || is_abandoned;
            Ok((has_stopped || start.elapsed() >= bound).then_some(has_stopped))
        });
        stopped == Ok(true)
    }
}
