//! Runs one rank's calls: meets the group, checks that the calls fit, and moves the data.

use std::{
    cell::Cell,
    sync::Arc,
    time::{Duration, Instant},
};

use mesh::Rank;
use rendezvous::name_ranks;
use util::text;

use super::{
    movement,
    shared_state::{GroupState, RankState, SharedState},
};
use crate::{
    CommError, CommErrorKind,
    backend::host::{
        engine::{HostEngine, Runner},
        sync::Monitor,
        task::Task,
    },
    call::Kind,
    context::Context,
    error::BuildError,
    error::Result,
    route::Route,
};
use util::{key, message};

pub(super) fn start(shared: Arc<SharedState>, context: Arc<Context>) -> Result<HostEngine> {
    HostEngine::start(context, |context| Some(Worker::new(shared, context)))
}

struct Worker {
    context: Arc<Context>,
    shared: Arc<SharedState>,
    /// By position in the plan's list; `None` on a rank outside the mesh.
    groups: Vec<Option<Arc<Monitor<GroupState>>>>,
    /// When the running batch started, and how long it may take.
    clock: Cell<(Instant, Duration)>,
}

/// One call, with its group.
struct GroupCall<'a> {
    worker: &'a Worker,
    task: &'a Arc<Task>,
    route: &'a Route,
    group: &'a Monitor<GroupState>,
    own: u32,
}

impl Worker {
    fn new(shared: Arc<SharedState>, context: Arc<Context>) -> Self {
        let colours =
            context.plan.communicators().iter().map(|planned| planned.axis().split(context.rank));
        let groups = colours
            .enumerate()
            .map(|(at, split)| split.map(|split| shared.group(at, split.colour)))
            .collect();
        Self { context, shared, groups, clock: Cell::new((Instant::now(), Duration::ZERO)) }
    }

    fn group_call<'a>(&'a self, task: &'a Arc<Task>) -> Option<GroupCall<'a>> {
        let route = &self.context.routes[task.tag.route];
        Some(GroupCall {
            worker: self,
            task,
            route,
            group: self.groups[route.communicator?].as_ref()?,
            own: route.index?.0,
        })
    }
}

impl Runner for Worker {
    /// All sends are posted first and awaited last, so a batch can send and receive in a ring.
    fn run(&self, batch: &[Arc<Task>], deadline: Duration) -> Result<()> {
        self.clock.set((Instant::now(), deadline));
        let is_send = |task: &&Arc<Task>| matches!(task.tag.kind, Kind::Send(_));
        batch
            .iter()
            .filter(is_send)
            .filter_map(|task| self.group_call(task))
            .for_each(|group_call| group_call.post());
        for task in batch.iter().filter(|task| !is_send(task)).chain(batch.iter().filter(is_send)) {
            let outcome = match (task.tag.kind, self.group_call(task)) {
                (Kind::Copy, _) | (_, None) => {
                    task.copy_locally();
                    Ok(())
                }
                (Kind::Send(peer), Some(group_call)) => group_call.await_receipt(peer),
                (Kind::Receive(peer), Some(group_call)) => group_call.receive(peer),
                (_, Some(group_call)) => group_call.collective(),
            };
            outcome
                .map_err(|error| self.context.fail(task.tag, error))
                .inspect_err(|error| self.shared.fail(error))?;
            self.shared.set_state(self.context.rank, RankState::Busy);
        }
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.set_state(self.context.rank, RankState::Gone);
    }
}

impl GroupCall<'_> {
    fn collective(&self) -> Result<()> {
        let tasks = self.exchange()?;
        let own = self.own as usize;
        if let Some(other) =
            (0..tasks.len()).find(|&other| !self.task.fits(own, &tasks[other], other))
        {
            return Err(self.mismatch(other as u32, &tasks[other]));
        }
        if self.task.tag.kind == Kind::Barrier {
            return Ok(());
        }
        self.worker.shared.unless_failed(|| movement::run_share(own, &tasks))?;
        // No member may reuse its buffers while another still reads or writes them.
        self.exchange().map(drop)
    }

    /// Waits for every member, and returns all their calls.
    fn exchange(&self) -> Result<Arc<[Arc<Task>]>> {
        let size = self.route.axis.size();
        let (round, last) = {
            let mut group = self.group.lock();
            group.arrived.insert(self.own, Arc::clone(self.task));
            (group.rounds_done, group.arrived.len() == size as usize)
        };
        if last {
            self.group.update(|group| {
                group.latest = Some(std::mem::take(&mut group.arrived).into_values().collect());
                group.rounds_done = round + 1;
                group.yet_to_take = size;
            });
        }
        self.group.until(|group| {
            if group.rounds_done == round {
                return self
                    .keep_waiting((0..size).filter(|member| !group.arrived.contains_key(member)));
            }
            group.yet_to_take -= 1;
            Ok(if group.yet_to_take == 0 { group.latest.take() } else { group.latest.clone() })
        })
    }

    fn post(&self) {
        if let Kind::Send(peer) = self.task.tag.kind {
            self.group.update(|group| {
                group.sends.entry((self.own, peer)).or_default().push_back(Arc::clone(self.task))
            });
        }
    }

    fn await_receipt(&self, peer: u32) -> Result<()> {
        self.group.until(|group| {
            let waiting = group
                .sends
                .get(&(self.own, peer))
                .into_iter()
                .flatten()
                .any(|send| Arc::ptr_eq(send, self.task));
            if waiting { self.keep_waiting([peer].into_iter()) } else { Ok(Some(())) }
        })
    }

    fn receive(&self, peer: u32) -> Result<()> {
        let send = self.group.until(|group| {
            match group.sends.get(&(peer, self.own)).and_then(|sends| sends.front()) {
                Some(send) => Ok(Some(Arc::clone(send))),
                None => self.keep_waiting([peer].into_iter()),
            }
        })?;
        if !self.task.carries_the_same_as(&send) {
            return Err(self.mismatch(peer, &send));
        }
        self.task
            .output
            .iter()
            .zip(&send.input)
            .for_each(|(output, input)| output.copy_from(input));
        self.group.update(|group| group.sends.entry((peer, self.own)).or_default().pop_front());
        Ok(())
    }

    fn rank_of(&self, member: u32) -> Rank {
        self.route.member(self.worker.context.rank, member)
    }

    /// `Ok(None)` while the `awaited` members may still come, and else an error.
    fn keep_waiting<T>(&self, awaited: impl Iterator<Item = u32>) -> Result<Option<T>> {
        let Worker { context, shared, clock, .. } = self.worker;
        context.health.check()?;
        let (start, deadline) = clock.get();
        let deadline = deadline.max(context.health.deadline());
        let waited = start.elapsed();
        clock.set((start, deadline));
        // Most waits are short, and need no look at every other rank.
        if waited < deadline.min(Duration::from_millis(10)) {
            return Ok(None);
        }
        let awaited: Vec<Rank> = awaited.map(|member| self.rank_of(member)).collect();
        let gone: Vec<Rank> = awaited
            .iter()
            .copied()
            .filter(|&rank| matches!(shared.state(rank), RankState::Gone))
            .collect();
        if !gone.is_empty() {
            let cause = format!("{} left the mesh without making this call", name_ranks(&gone));
            let fix = "every member must make it";
            return Err(CommError::new(CommErrorKind::RankFailed, cause)
                .with_fix(fix)
                .with_ranks(gone));
        }
        shared.set_state(context.rank, RankState::Waiting(Arc::clone(self.task), awaited.clone()));
        if waited < deadline || awaited.is_empty() {
            Ok(None)
        } else {
            Err(self.timeout(awaited, deadline))
        }
    }

    fn timeout(&self, awaited: Vec<Rank>, deadline: Duration) -> CommError {
        let Worker { context, shared, .. } = self.worker;
        let waited = format!(
            "rank {} waited {deadline:?} in {} for {}",
            context.rank,
            self.task,
            name_ranks(&awaited)
        );
        let late = shared.holding_up(&awaited);
        let error = CommError::new(CommErrorKind::Timeout, waited);
        match shared.state(awaited[0]) {
            RankState::Waiting(theirs, _) if late.is_empty() => {
                let is_send = |task: &Task| matches!(task.tag.kind, Kind::Send(_));
                let fix = if is_send(self.task) && is_send(&theirs) {
                    "put each rank's send and receive in one batch"
                } else {
                    "all ranks must issue their calls in one order"
                };
                let axis = text::shown(&context.routes[theirs.tag.route].name);
                let facts = format!(
                    "rank {} is in {theirs} on {axis}, and they wait in a circle",
                    awaited[0]
                );
                error.with_facts(facts).with_fix(fix).with_ranks(awaited)
            }
            _ => error
                .with_facts(format!(
                    "the wait ends at {}, with no call under way",
                    name_ranks(&late)
                ))
                .with_fix(message!("raise {} if it is only slow", key("collective_deadline")))
                .with_ranks(late),
        }
    }

    fn mismatch(&self, member: u32, theirs: &Task) -> CommError {
        let mut calls = [(self.worker.context.rank, &**self.task), (self.rank_of(member), theirs)];
        calls.sort_by_key(|&(rank, _)| rank);
        let [(first, first_call), (second, second_call)] = calls;
        let cause =
            format!("rank {first} called {first_call}, but rank {second} called {second_call}");
        let fix = "the calls of a group must match";
        CommError::new(CommErrorKind::Mismatch, cause).with_fix(fix).with_ranks([first, second])
    }
}
