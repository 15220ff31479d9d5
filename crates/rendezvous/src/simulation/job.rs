//! What each simulated process runs: it joins, agrees, opens a mesh, works, and regroups when that fails.

use std::{
    cell::{Cell, OnceCell, RefCell},
    rc::Rc,
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

use mesh::{Cluster, Plan, Rank, Request};
use serde::{Deserialize, Serialize};

use super::world::{Connection, Fault, Network, Process, Shared, World};
use crate::{
    BuildError, CheckIn, CommError, CommErrorKind, Generation, JsonStore, Monitor, Participant,
    Phase, Progress, RankState, RankStatus, Result, Voter,
    agree::{Field, Proposal},
    candidates,
    runtime::Pending,
    store::StoreHost,
};

pub const LIMIT: Duration = Duration::from_secs(3);
/// A job that has not ended by then hangs.
const END_OF_TIME: Duration = Duration::from_secs(3000);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StoreKind {
    Outside,
    /// Torchrun's, on the node of this rank.
    Torchrun(usize),
    Ours(usize),
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub nodes: u32,
    pub ranks_per_node: u32,
    pub shard: u32,
    pub store: StoreKind,
    pub network: Network,
    pub faults: Vec<Fault>,
    /// Of every exchange, and of regrouping.
    pub deadline: Duration,
    /// How far apart the processes start, and how long one may take between two steps.
    pub slowness: Duration,
    /// Whether the job goes on from agreeing to opening a mesh.
    pub opens: bool,
    pub odd_rank: Option<u32>,
    /// This rank fails the first mesh as soon as the first fault has struck.
    pub aborting_rank: Option<u32>,
    pub started_twice: Option<u32>,
    /// An earlier job at the same store is killed after this many requests.
    pub earlier_job: Option<u64>,
}

impl Setup {
    pub fn world(&self) -> u32 {
        self.nodes * self.ranks_per_node
    }
}

/// What one process has seen.
#[derive(Clone, Debug, Default)]
pub struct Record {
    /// The outcome of each exchange, under a name that is the same on all ranks.
    pub outcomes: Vec<(String, Result<String>)>,
    /// The number and the name of each generation that it was in, with the processes' first ranks.
    pub generations: Vec<(u64, String, Vec<u32>)>,
    /// The first ranks of the processes that a failure called dead.
    pub called_dead: Vec<u32>,
    pub end: Option<(Duration, Result<()>)>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct InACall(bool);

impl Progress for InACall {
    fn is_in_a_call(&self) -> bool {
        self.0
    }
}

struct Job {
    setup: Setup,
    plan: Plan,
    world: Shared,
    store: usize,
    standbys: Vec<usize>,
    /// The number of its first process.
    first_process: usize,
    records: RefCell<Vec<Record>>,
    opened: Cell<u32>,
    spawned: RefCell<Vec<Pending<'static, ()>>>,
}

/// Runs the job until every process has ended or is frozen for good. Returns their records, and
/// when the last fault struck.
pub fn run(setup: &Setup, random: fastrand::Rng) -> (Vec<Record>, Duration) {
    let world = Shared::new(World::new(random).into());
    world.lock().network = setup.network;
    let (host, is_ours) = match setup.store {
        StoreKind::Outside => (None, false),
        StoreKind::Torchrun(process) => (Some(process), false),
        StoreKind::Ours(process) => (Some(process), true),
    };
    let store = world.lock().add_store(host, is_ours, Duration::from_secs(1));
    let job = Job::new(setup, &world, store);
    let mut tasks = Vec::new();
    if let Some(requests) = setup.earlier_job {
        let earlier = Job::new(setup, &world, store);
        earlier.start_processes();
        earlier.run_until(&mut tasks, |world| world.requests >= requests);
        let mut world = world.lock();
        (earlier.first_process..world.processes.len()).for_each(|it| world.end_process(it));
        drop(world);
        // Two jobs must not use one store at the same time, so its last requests land first.
        earlier.run_until(&mut tasks, |_| false);
    }
    world.lock().faults.clone_from(&setup.faults);
    job.start_processes();
    job.run_until(&mut tasks, |world| world.now >= END_OF_TIME);
    let last_fault = world.lock().last_fault;
    (job.records.take(), last_fault)
}

impl Job {
    fn new(setup: &Setup, shared: &Shared, store: usize) -> Rc<Self> {
        let cluster = Cluster::builder().world(setup.world()).nodes(setup.nodes).build().unwrap();
        let plan = Request::default().shard(setup.shard).resolve(&cluster).unwrap();
        let mut world = shared.lock();
        let first_process = world.processes.len();
        let ranks = (0..setup.world()).chain(setup.started_twice);
        world.processes.extend(ranks.map(|rank| Process { rank, ..Process::default() }));
        let standby =
            |rank: Rank| world.add_store(Some(rank.0 as usize), true, Duration::from_millis(250));
        let keepers = candidates(&plan).into_iter().filter(|_| setup.store != StoreKind::Outside);
        let standbys = keepers.map(standby).collect();
        Rc::new(Self {
            setup: setup.clone(),
            plan,
            world: Arc::clone(shared),
            store,
            standbys,
            first_process,
            records: vec![Record::default(); world.processes.len() - first_process].into(),
            opened: Cell::new(0),
            spawned: RefCell::default(),
        })
    }

    fn start_processes(self: &Rc<Self>) {
        for at in 0..self.records.borrow().len() {
            let process = Rc::new(Running::new(Rc::clone(self), at));
            let delay = self.world.lock().some_time(self.setup.slowness);
            self.spawn(at, delay, process.main());
        }
    }

    fn spawn(&self, at: usize, delay: Duration, task: impl Future<Output = ()> + 'static) {
        self.world.lock().add_task(self.first_process + at, delay);
        self.spawned.borrow_mut().push(Box::pin(task));
    }

    fn run_until(&self, tasks: &mut Vec<Pending<'static, ()>>, is_over: impl Fn(&World) -> bool) {
        loop {
            tasks.append(&mut self.spawned.borrow_mut());
            let mut world = self.world.lock();
            let Some(task) = (!is_over(&world)).then(|| world.next_task()).flatten() else {
                return;
            };
            drop(world);
            let _ = tasks[task].as_mut().poll(&mut Context::from_waker(Waker::noop()));
            self.world.lock().count_request(self.opened.get() >= self.setup.world());
        }
    }
}

struct Running {
    job: Rc<Job>,
    at: usize,
    clock_offset: Duration,
    participant: Participant,
}

impl Running {
    fn new(job: Rc<Job>, at: usize) -> Self {
        let clock_offset = job.world.lock().some_time(Duration::from_secs(100_000));
        let rank = Rank(job.world.lock().processes[job.first_process + at].rank);
        let host = match job.setup.store {
            StoreKind::Outside => StoreHost::Outside,
            StoreKind::Torchrun(_) => StoreHost::Torchrun,
            StoreKind::Ours(host) => StoreHost::Rank(Rank(host as u32)),
        };
        let connection =
            Connection { world: Arc::clone(&job.world), store: job.store, clock_offset };
        let store = JsonStore::on(Arc::new(connection), host);
        Self {
            participant: Participant::new(store, rank, job.setup.world()),
            job,
            at,
            clock_offset,
        }
    }

    async fn main(self: Rc<Self>) {
        let outcome = self.join_and_work().await;
        let now = self.job.world.lock().now;
        self.record(|record| record.end = Some((now, outcome)));
        self.participant.receipts.wait().await;
        if self.job.setup.store == StoreKind::Torchrun(self.at) {
            // The agent outlives its ranks, and waits for the other agents.
            self.participant.keys().sleep(10 * LIMIT).await;
        }
        self.job.world.lock().end_process(self.job.first_process + self.at);
    }

    async fn join_and_work(self: &Rc<Self>) -> Result<()> {
        let (participant, setup) = (&self.participant, &self.job.setup);
        let processes = async |check_ins: &[CheckIn<usize>], keys: &JsonStore| {
            let processes = Vec::from_iter(check_ins.iter().map(|check_in| check_in.body));
            Ok((keys.nonce()?, processes))
        };
        let own = self.job.first_process + self.at;
        let met = participant.exchange(Phase::Join, setup.deadline).run(own, |_| Ok(()), processes);
        let (name, processes) = met.await?;
        assert!(processes.contains(&own), "process {own} took the outcome of {processes:?}");
        self.record(|record| record.outcomes.push(("join".into(), Ok(name.clone()))));

        let tp = 1 + u32::from(setup.odd_rank == Some(participant.rank.0));
        let fields = vec![(Field::Setting("tp".into()), tp.to_string())];
        let rounds = [
            (Phase::Agree, Proposal { fields, ..Proposal::default() }),
            (Phase::Barrier, Proposal::default()),
        ];
        for (phase, proposal) in rounds {
            self.dawdle().await;
            let outcome = participant.compare(phase, proposal, setup.deadline).await;
            self.record_outcome(format!("{phase:?}"), &outcome);
            outcome?;
        }
        if !setup.opens {
            return Ok(());
        }
        let standbys =
            self.job.standbys.iter().zip(candidates(&self.job.plan)).map(|(&store, rank)| {
                let (world, clock_offset) = (Arc::clone(&self.job.world), self.clock_offset);
                JsonStore::on(
                    Arc::new(Connection { world, store, clock_offset }),
                    StoreHost::Rank(rank),
                )
            });
        let plan = self.job.plan.clone();
        let mut generation = Generation::first(participant, name, plan, standbys.collect(), LIMIT);
        while let Some(next) = self.work(Arc::new(generation)).await? {
            generation = next;
        }
        Ok(())
    }

    /// Returns the next generation, or `None` once the work is done.
    async fn work(self: &Rc<Self>, generation: Arc<Generation>) -> Result<Option<Generation>> {
        let ranks =
            (0..generation.participant().world).map(|rank| generation.process_rank(Rank(rank)).0);
        let entry = (generation.number(), generation.name().to_owned(), ranks.collect());
        self.record(|record| record.generations.push(entry));

        let monitor = Rc::new(Monitor::new(&generation, name_the_dead));
        let voter = Rc::new(Voter::new(Arc::clone(&generation)));
        let successor = Rc::new(OnceCell::new());
        let background = (Rc::clone(&monitor), Rc::clone(&voter), Rc::clone(&successor));
        let can_regroup = generation.can_regroup();
        self.job.spawn(self.at, Duration::ZERO, async move {
            let (monitor, voter, successor) = background;
            monitor.watch().await;
            if let Some(failure) = monitor.failure().filter(|_| can_regroup) {
                let _ = successor.set(RefCell::new(Some(voter.vote(failure).await)));
            }
        });

        let Err(error) = self.take_steps(&generation, &monitor).await else {
            monitor.leave(LIMIT).await;
            return Ok(None);
        };
        let failure = monitor.fail(error).await;
        let dead = failure.dead_ranks().into_iter().map(|rank| generation.process_rank(rank).0);
        self.record(|record| record.called_dead.extend(dead));
        if !can_regroup {
            return Err(failure);
        }
        self.dawdle().await;
        voter.ask_to_regroup(1, self.job.setup.deadline);
        loop {
            if let Some(next) = successor.get().and_then(RefCell::take) {
                return next.map(Some);
            }
            self.participant.keys().sleep(Duration::from_millis(100)).await;
        }
    }

    /// An exchange stands for each collective. The work is done a while after the last fault.
    async fn take_steps(&self, generation: &Generation, monitor: &Monitor<InACall>) -> Result<()> {
        let start = self.job.world.lock().now;
        let steps_since_faults = Cell::new(0);
        let is_done = async |_: &[CheckIn<()>], _: &JsonStore| {
            let world = self.job.world.lock();
            steps_since_faults.update(|steps| steps + u32::from(world.faults.is_empty()));
            // A fault never strikes if it waits for a rank that has failed to open.
            let is_overdue = world.now >= start + 40 * LIMIT;
            Ok(is_overdue || (steps_since_faults.get() >= 3 && world.now >= start + LIMIT / 2))
        };
        for step in 0.. {
            *monitor.position.lock() = InACall(true);
            let exchange = generation.participant().exchange(Phase::Open, self.job.setup.deadline);
            let outcome = exchange.run((), |_| Ok(()), &is_done).await;
            *monitor.position.lock() = InACall(false);
            if outcome.is_ok() {
                self.record_outcome(format!("{} step {step}", generation.name()), &outcome);
            }
            if step == 0 && generation.number() == 0 {
                self.job.opened.set(self.job.opened.get() + 1);
            }
            if outcome? {
                break;
            }
            if generation.number() == 0
                && self.job.setup.aborting_rank == Some(self.participant.rank.0)
            {
                return Err(self.abort_after_the_fault().await);
            }
            self.participant.keys().sleep(Duration::from_millis(400)).await;
            self.dawdle().await;
        }
        Ok(())
    }

    async fn abort_after_the_fault(&self) -> CommError {
        while !self.job.world.lock().faults.is_empty() {
            self.participant.keys().sleep(Duration::from_millis(50)).await;
        }
        CommError::new(CommErrorKind::RankFailed, "aborted").with_ranks([self.participant.rank])
    }

    async fn dawdle(&self) {
        let time = self.job.world.lock().some_time(self.job.setup.slowness);
        self.participant.keys().sleep(time).await;
    }

    fn record(&self, change: impl FnOnce(&mut Record)) {
        change(&mut self.job.records.borrow_mut()[self.at]);
    }

    fn record_outcome(&self, name: String, outcome: &Result<impl std::fmt::Debug>) {
        let outcome = outcome.as_ref().map(|answer| format!("{answer:?}")).map_err(Clone::clone);
        self.record(|record| record.outcomes.push((name, outcome)));
    }
}

fn name_the_dead(error: CommError, statuses: &[RankStatus<InACall>]) -> CommError {
    let ranks = (0..).map(Rank).zip(statuses);
    error.with_dead(ranks.filter(|(_, it)| matches!(it.state, RankState::Dead(_))).map(|it| it.0))
}
