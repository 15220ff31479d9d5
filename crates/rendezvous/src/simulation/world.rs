//! Processes, stores and the network between them, in virtual time.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    future::poll_fn,
    io::{self, ErrorKind},
    sync::Arc,
    task::Poll,
    time::Duration,
};

use parking_lot::Mutex;

use crate::{
    runtime::{Pending, Runtime},
    store::CLOSED_KEY,
};

pub const FOREVER: Duration = Duration::from_secs(1 << 30);
/// How long our store takes to list a connection that has closed.
const CLOSING_DELAY: Duration = Duration::from_millis(1100);

const STALLED_WAIT: Duration = Duration::from_millis(20);

pub type Shared = Arc<Mutex<World>>;
type Reply = Result<Option<Vec<u8>>, ErrorKind>;

pub struct World {
    pub now: Duration,
    pub random: fastrand::Rng,
    pub processes: Vec<Process>,
    pub stores: Vec<SimulatedStore>,
    pub network: Network,
    pub faults: Vec<Fault>,
    pub last_fault: Duration,
    pub requests: u64,
    pub current_task: usize,
    tasks: Vec<Task>,
    events: BTreeMap<(Duration, u64), Event>,
    next_id: u64,
    /// When the last request of a process reaches a store. Requests keep their order, as on TCP.
    last_arrival: HashMap<(usize, usize), Duration>,
    /// The connections on which a request is lost for good.
    stalled: BTreeSet<(usize, usize)>,
}

#[derive(Default)]
pub struct Process {
    pub rank: u32,
    pub ended: Option<Duration>,
    pub paused_until: Duration,
    /// Messages pass only between processes on one side.
    pub side: u32,
}

#[derive(Default)]
pub struct SimulatedStore {
    pub host: Option<usize>,
    /// Whether it is our own, which lists the connections that have closed.
    pub tracks_connections: bool,
    pub reply_timeout: Duration,
    values: HashMap<String, Vec<u8>>,
    waiters: Vec<Request>,
    clients: BTreeSet<usize>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Network {
    pub longest_latency: Duration,
    /// One message in this many is lost with its connection.
    pub loses_one_in: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Fault {
    /// It strikes this many requests after the fault before it.
    pub after_requests: u64,
    /// Whether requests count only once all ranks have opened.
    pub waits_for_open: bool,
    pub victims: Vec<usize>,
    pub kind: FaultKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
    Kill,
    Pause(Duration),
    CutOff,
}

struct Task {
    process: usize,
    awaited: u64,
    reply: Option<Reply>,
}

#[derive(Clone)]
struct Request {
    id: u64,
    task: usize,
    store: usize,
    key: String,
    action: Action,
}

#[derive(Clone)]
enum Action {
    Set(Vec<u8>),
    SetIfAbsent(Vec<u8>),
    Get(Duration),
    Remove,
}

enum Event {
    Arrive(Request),
    EndWait { store: usize, id: u64 },
    Wake { task: usize, id: u64, reply: Reply },
}

impl World {
    pub fn new(random: fastrand::Rng) -> Self {
        Self {
            now: Duration::ZERO,
            random,
            processes: Vec::new(),
            stores: Vec::new(),
            network: Network::default(),
            faults: Vec::new(),
            last_fault: Duration::ZERO,
            requests: 0,
            current_task: 0,
            tasks: Vec::new(),
            events: BTreeMap::new(),
            next_id: 0,
            last_arrival: HashMap::new(),
            stalled: BTreeSet::new(),
        }
    }

    /// A task that first runs after `delay`.
    pub fn add_task(&mut self, process: usize, delay: Duration) {
        self.tasks.push(Task { process, awaited: 0, reply: None });
        self.wake(self.tasks.len() - 1, 0, delay, Ok(None));
    }

    pub fn add_store(&mut self, host: Option<usize>, is_ours: bool, timeout: Duration) -> usize {
        let store = SimulatedStore::default();
        self.stores.push(SimulatedStore {
            host,
            tracks_connections: is_ours,
            reply_timeout: timeout,
            ..store
        });
        self.stores.len() - 1
    }

    pub fn end_process(&mut self, process: usize) {
        self.processes[process].ended.get_or_insert(self.now);
    }

    /// A time up to `longest`, and mostly far shorter.
    pub fn some_time(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(self.random.f64().powi(4))
    }

    /// Handles events until a task can go on, and returns that task. `None` if none ever can.
    pub fn next_task(&mut self) -> Option<usize> {
        while let Some(((time, _), event)) = self.events.pop_first() {
            let process = match &event {
                Event::Arrive(Request { store, .. }) | Event::EndWait { store, .. } => {
                    self.stores[*store].host
                }
                Event::Wake { task, .. } => Some(self.tasks[*task].process),
            };
            let paused_until = process.map_or(time, |it| self.processes[it].paused_until);
            self.now = time;
            if paused_until > time {
                if paused_until < FOREVER {
                    self.schedule(paused_until - time, event);
                }
                continue;
            }
            match event {
                Event::Arrive(request) => self.serve(request),
                Event::EndWait { store, id } => self.answer_waiters(store, |it| it.id == id),
                Event::Wake { task, id, reply } => {
                    let Task { process, awaited, reply: slot } = &mut self.tasks[task];
                    if *awaited == id && self.processes[*process].ended.is_none() {
                        (*awaited, *slot) = (u64::MAX, Some(reply));
                        self.current_task = task;
                        return Some(task);
                    }
                }
            }
        }
        None
    }

    /// Counts a request towards the next fault.
    pub fn count_request(&mut self, have_all_opened: bool) {
        let Some(fault) = self.faults.first_mut() else { return };
        if fault.waits_for_open && !have_all_opened {
            return;
        }
        fault.after_requests = fault.after_requests.saturating_sub(1);
        if fault.after_requests > 0 {
            return;
        }
        let Fault { victims, kind, .. } = self.faults.remove(0);
        self.last_fault = self.now;
        let side = self.random.u32(1..);
        for victim in victims {
            match kind {
                FaultKind::Kill => self.end_process(victim),
                FaultKind::Pause(time) => self.processes[victim].paused_until = self.now + time,
                FaultKind::CutOff => self.processes[victim].side = side,
            }
        }
    }

    fn begin_wait(&mut self) -> u64 {
        self.next_id += 1;
        let task = &mut self.tasks[self.current_task];
        (task.awaited, task.reply) = (self.next_id, None);
        self.next_id
    }

    fn send(&mut self, store: usize, key: &str, action: Action) {
        self.requests += 1;
        let (task, id) = (self.current_task, self.begin_wait());
        let wait = if let Action::Get(wait) = action { wait } else { Duration::ZERO };
        let timeout = self.timeout(self.tasks[task].process, store, wait);
        self.wake(task, id, timeout, Err(ErrorKind::TimedOut));
        let Some(latency) = self.latency(task, store) else { return };
        let arrival = self.last_arrival.entry((self.tasks[task].process, store)).or_default();
        *arrival = (self.now + latency).max(*arrival);
        let delay = *arrival - self.now;
        self.schedule(delay, Event::Arrive(Request { id, task, store, key: key.into(), action }));
    }

    /// As in the real client, only the first request to a silent store waits the whole timeout.
    fn timeout(&mut self, process: usize, store: usize, wait: Duration) -> Duration {
        let is_frozen =
            self.stores[store].host.is_some_and(|it| self.processes[it].paused_until >= FOREVER);
        let is_silent = is_frozen || !self.reaches(process, store);
        if is_silent && !self.stalled.insert((process, store)) {
            return STALLED_WAIT;
        }
        wait + self.stores[store].reply_timeout
    }

    /// `None` if the message is lost.
    fn latency(&mut self, task: usize, store: usize) -> Option<Duration> {
        let Network { longest_latency, loses_one_in } = self.network;
        let is_lost = loses_one_in.is_some_and(|odds| self.random.u32(..odds) == 0);
        let passes = self.reaches(self.tasks[task].process, store) && !is_lost;
        passes.then(|| Duration::from_micros(50) + self.some_time(longest_latency))
    }

    fn reaches(&self, process: usize, store: usize) -> bool {
        let side = self.stores[store].host.map_or(0, |host| self.processes[host].side);
        self.processes[process].side == side
    }

    fn serve(&mut self, request: Request) {
        if self.stores[request.store].host.is_some_and(|it| self.processes[it].ended.is_some()) {
            return self.reply(&request, Err(ErrorKind::ConnectionRefused));
        }
        let closed = (request.key == CLOSED_KEY).then(|| self.closed_ranks(request.store));
        let store = &mut self.stores[request.store];
        store.clients.insert(self.tasks[request.task].process);
        let key = request.key.clone();
        match &request.action {
            Action::Set(value) => _ = store.values.insert(key.clone(), value.clone()),
            Action::SetIfAbsent(value) => {
                _ = store.values.entry(key.clone()).or_insert(value.clone())
            }
            Action::Remove => _ = store.values.remove(&key),
            &Action::Get(wait) if !wait.is_zero() && !store.values.contains_key(&key) => {
                let end = Event::EndWait { store: request.store, id: request.id };
                store.waiters.push(request);
                return self.schedule(wait, end);
            }
            Action::Get(_) => {}
        }
        let value = store.values.get(&key).cloned();
        if value.is_some() {
            self.answer_waiters(request.store, |waiter| waiter.key == key);
        }
        self.reply(&request, Ok(closed.or(value)));
    }

    fn closed_ranks(&self, store: usize) -> Vec<u8> {
        let is_closed = |&&client: &&usize| {
            self.stores[store].tracks_connections
                && self.reaches(client, store)
                && self.processes[client].ended.is_some_and(|at| self.now >= at + CLOSING_DELAY)
        };
        let clients = &self.stores[store].clients;
        let rank = |&client: &usize| self.processes[client].rank;
        let mut closed = BTreeSet::from_iter(clients.iter().filter(is_closed).map(rank));
        // A rank that was started twice is there as long as one of its processes is.
        clients.iter().filter(|it| !is_closed(it)).for_each(|it| _ = closed.remove(&rank(it)));
        serde_json::to_vec(&closed).unwrap()
    }

    fn answer_waiters(&mut self, store: usize, is_due: impl Fn(&Request) -> bool) {
        let due = Vec::from_iter(self.stores[store].waiters.extract_if(.., |it| is_due(it)));
        for waiter in due {
            self.reply(&waiter, Ok(self.stores[store].values.get(&waiter.key).cloned()));
        }
    }

    fn reply(&mut self, request: &Request, reply: Reply) {
        if let Some(latency) = self.latency(request.task, request.store) {
            self.wake(request.task, request.id, latency, reply);
        }
    }

    fn wake(&mut self, task: usize, id: u64, delay: Duration, reply: Reply) {
        self.schedule(delay, Event::Wake { task, id, reply });
    }

    fn schedule(&mut self, delay: Duration, event: Event) {
        self.next_id += 1;
        self.events.insert((self.now + delay, self.next_id), event);
    }
}

/// One process's connection to one store.
pub struct Connection {
    pub world: Shared,
    pub store: usize,
    /// No two processes have the same clock.
    pub clock_offset: Duration,
}

impl Connection {
    fn reply(&self) -> impl Future<Output = io::Result<Option<Vec<u8>>>> {
        poll_fn(|_| {
            let world = &mut *self.world.lock();
            let reply = world.tasks[world.current_task].reply.take();
            reply.map_or(Poll::Pending, |reply| Poll::Ready(reply.map_err(io::Error::from)))
        })
    }

    fn request<T>(
        &self,
        key: &str,
        action: Action,
        result: impl FnOnce(Option<Vec<u8>>) -> T + 'static,
    ) -> Pending<'_, io::Result<T>> {
        self.world.lock().send(self.store, key, action);
        Box::pin(async { self.reply().await.map(result) })
    }
}

impl Runtime for Connection {
    fn now(&self) -> Duration {
        self.world.lock().now + self.clock_offset
    }

    fn random(&self) -> io::Result<u64> {
        Ok(self.world.lock().random.u64(..))
    }

    fn sleep(&self, duration: Duration) -> Pending<'_, ()> {
        let world = &mut *self.world.lock();
        let id = world.begin_wait();
        world.wake(world.current_task, id, duration, Ok(None));
        Box::pin(async { _ = self.reply().await })
    }

    fn set(&self, key: &str, value: &[u8]) -> Pending<'_, io::Result<()>> {
        self.request(key, Action::Set(value.to_vec()), drop)
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> Pending<'_, io::Result<bool>> {
        let own = Some(value.to_vec());
        self.request(key, Action::SetIfAbsent(value.to_vec()), move |held| held == own)
    }

    fn get(&self, key: &str, wait: Duration) -> Pending<'_, io::Result<Option<Vec<u8>>>> {
        self.request(key, Action::Get(wait), |value| value)
    }

    fn remove(&self, key: &str) -> Pending<'_, io::Result<()>> {
        self.request(key, Action::Remove, drop)
    }
}
