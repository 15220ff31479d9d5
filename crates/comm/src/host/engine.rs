//! One rank's queue of work.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use super::{
    memory::{HostMemory, Span},
    sync::{Monitor, thread},
    task::Task,
};
use crate::{
    backend::{Engine, Ordered, Owner},
    call::{Call, Region, leading},
    context::{Context, Tag},
    error::Result,
    health::no_thread,
    open_mesh::closed,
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
    agenda: Arc<Monitor<Agenda>>,
    check: fn(&Task) -> Result<()>,
}

#[derive(Default)]
struct Agenda {
    /// Each batch, with the deadline that held when it was issued.
    waiting: VecDeque<(Vec<Arc<Task>>, Duration)>,
    /// The leading call of each batch that has not ended.
    unfinished: VecDeque<Tag>,
    done: u64,
    stopped: bool,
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
        self.wait_until(|agenda| Arc::strong_count(memory) == 1 || agenda.unfinished.is_empty())
    }

    fn wait_until(&self, ready: impl Fn(&Agenda) -> bool) -> Result<()> {
        self.agenda.until(|agenda| {
            self.context.health.check()?;
            match ready(agenda) {
                // An owned communicator can queue work while its mesh closes.
                false if agenda.stopped => Err(closed()),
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
            Self { context: Arc::clone(&context), agenda: Arc::default(), check: R::check };
        let (agenda, name) =
            (Arc::clone(&engine.agenda), format!("meshplan-worker-{}", context.rank));
        let work = move || {
            let Some(runner) = runner(Arc::clone(&context)) else { return };
            let next = |agenda: &mut Agenda| {
                let batch = agenda.waiting.pop_front().zip(agenda.unfinished.front().copied());
                Ok(if agenda.stopped { Some(None) } else { batch.map(Some) })
            };
            while let Ok(Some(((batch, deadline), tag))) = agenda.until(next) {
                context.health.position.lock().running = Some(tag);
                let outcome = runner.run(&batch, deadline);
                drop(batch);
                if outcome.is_ok() {
                    let mut position = context.health.position.lock();
                    position.running = None;
                    position.end(tag);
                }
                agenda.update(|agenda| match outcome {
                    Ok(()) => agenda.done += u64::from(agenda.unfinished.pop_front().is_some()),
                    Err(_) => agenda.stopped = true,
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
        let work = self.agenda.update(|agenda| {
            agenda.waiting.push_back((batch, self.context.health.deadline()));
            agenda.unfinished.push_back(leading(calls));
            agenda.done + agenda.unfinished.len() as u64
        });
        self.order(work, queue).map(|()| work)
    }

    fn is_done(&self, work: u64) -> Result<bool> {
        Ok(self.agenda.lock().done >= work)
    }

    fn wait(&self, work: u64) -> Result<()> {
        self.wait_until(|agenda| agenda.done >= work)
    }

    fn order(&self, work: u64, queue: &HostQueue) -> Result<()> {
        queue.0.fetch_max(work, Ordering::Relaxed);
        Ok(())
    }

    fn synchronize(&self, queue: &HostQueue) -> Result<()> {
        self.wait(queue.0.load(Ordering::Relaxed))
    }

    fn oldest_unfinished(&self) -> Option<Tag> {
        self.agenda.lock().unfinished.front().copied()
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
        self.wait_until(|agenda| agenda.unfinished.is_empty())
    }

    fn abort(&self) {
        self.agenda.update(|agenda| {
            agenda.stopped = true;
            agenda.waiting.clear();
        });
    }
}
