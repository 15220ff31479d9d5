//! Runs the protocol itself, in virtual time, under seeded delays and faults.
//!
//! `SEEDS=100000 cargo test --release -p meshplan-rendezvous simulation` runs more seeds, and
//! `SEED=N` runs one. The seeds are dealt to the tests in turn.

mod job;
mod world;

use std::{
    collections::{BTreeSet, HashMap},
    env,
    time::Duration,
};

use fastrand::Rng;
use job::{LIMIT, Record, Setup, StoreKind};
use world::{FOREVER, Fault, FaultKind, Network};

use crate::CommErrorKind;

const TESTS: u64 = 7;
/// No rank waits this long unless it waits out a deadline.
const LONG: Duration = Duration::from_secs(600);

/// What a job of one seed has come to.
struct Run {
    setup: Setup,
    records: Vec<Record>,
    last_fault: Duration,
}

fn for_each_seed(test: u64, choose: fn(&mut Rng) -> Setup, check: fn(&Run) -> Result<(), String>) {
    let number = |name| env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let seeds = number("SEED").map_or(0..number("SEEDS").unwrap_or(400), |seed| seed..seed + 1);
    for seed in seeds.filter(|seed| seed % TESTS == test) {
        let mut random = Rng::with_seed(seed);
        let setup = choose(&mut random);
        let (records, last_fault) = job::run(&setup, random);
        let run = Run { setup, records, last_fault };
        if let Err(problem) = run.check_safety().and_then(|()| check(&run)) {
            let ends = run.records.iter().map(|it| format!("{:?} {:?}\n", it.generations, it.end));
            panic!("seed {seed}: {problem}\n{:?}\n{}", run.setup, String::from_iter(ends));
        }
    }
}

fn ensure(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem()) }
}

/// A job with no fault, whose delays stay well under the heartbeat limit.
fn usual(random: &mut Rng, nodes: u32) -> Setup {
    let ranks_per_node = random.u32(1..=2);
    let host = random.usize(..(nodes * ranks_per_node) as usize);
    let store =
        [StoreKind::Outside, StoreKind::Torchrun(host), StoreKind::Ours(host), StoreKind::Ours(0)];
    let store = random.choice(store).unwrap();
    let longest_latency = Duration::from_millis(random.choice([1, 20, 60]).unwrap());
    // Our own store is as new as its job.
    let has_leftovers = store == StoreKind::Outside && random.bool();
    Setup {
        nodes,
        ranks_per_node,
        shard: if random.u32(..4) == 0 { 1 } else { ranks_per_node },
        store,
        network: Network { longest_latency, loses_one_in: None },
        faults: Vec::new(),
        deadline: LONG,
        slowness: random.choice([Duration::ZERO, LIMIT / 4, 2 * LIMIT]).unwrap(),
        opens: true,
        odd_rank: None,
        aborting_rank: None,
        started_twice: None,
        earlier_job: has_leftovers.then(|| random.u64(..150)),
    }
}

/// One rank, or all ranks of its node.
fn some_victims(random: &mut Rng, setup: &Setup, node: u32) -> Vec<usize> {
    let ranks =
        (node * setup.ranks_per_node..(node + 1) * setup.ranks_per_node).map(|it| it as usize);
    if random.u32(..3) == 0 { Vec::from_iter(random.choice(ranks)) } else { ranks.collect() }
}

/// Small counts are as likely as large ones, so that every early step gets its fault.
fn some_count(random: &mut Rng, most_bits: u32) -> u64 {
    let bits = random.u32(1..=most_bits);
    random.u64(..1 << bits)
}

fn short_pause(random: &mut Rng, setup: &Setup) -> Fault {
    let node = random.u32(..setup.nodes);
    Fault {
        after_requests: some_count(random, 10),
        waits_for_open: false,
        victims: some_victims(random, setup, node),
        kind: FaultKind::Pause(LIMIT.mul_f64(0.9 * random.f64())),
    }
}

impl Run {
    /// What holds under any delay and any fault.
    fn check_safety(&self) -> Result<(), String> {
        let mut outcomes = HashMap::new();
        let answered = self.records.iter().flat_map(|record| &record.outcomes);
        // A rank that has lost its store has had no answer.
        let is_answer = |error: &crate::CommError| error.kind() != CommErrorKind::Store;
        for (name, outcome) in answered.filter(|(_, it)| it.as_ref().err().is_none_or(is_answer)) {
            let first = *outcomes.entry(name).or_insert(outcome);
            ensure(first == outcome, || format!("{name} gave both {first:?} and {outcome:?}"))?;
        }
        let mut generations = HashMap::new();
        for generation in self.records.iter().flat_map(|record| &record.generations) {
            let first = *generations.entry(generation.0).or_insert(generation);
            ensure(first == generation, || format!("both {first:?} and {generation:?} exist"))?;
        }
        let is_stopped =
            |fault: &Fault| matches!(fault.kind, FaultKind::Kill | FaultKind::Pause(FOREVER));
        let stopped = self.setup.faults.iter().filter(|fault| is_stopped(fault));
        let stopped = BTreeSet::from_iter(stopped.flat_map(|fault| &fault.victims));
        let hangs = |(at, record): &(usize, &Record)| record.end.is_none() && !stopped.contains(at);
        match self.records.iter().enumerate().find(hangs) {
            Some((at, _)) => Err(format!("process {at} hangs")),
            None => Ok(()),
        }
    }

    fn victims(&self) -> BTreeSet<u32> {
        let is_lasting =
            |fault: &&Fault| !matches!(fault.kind, FaultKind::Pause(time) if time < LIMIT);
        let lasting = self.setup.faults.iter().filter(is_lasting);
        lasting.flat_map(|fault| &fault.victims).map(|&it| it as u32).collect()
    }

    fn check_all_end_alike(&self, expected: Option<CommErrorKind>) -> Result<(), String> {
        for (at, record) in self.records.iter().enumerate() {
            let (time, outcome) = record.end.as_ref().ok_or("a process has not ended")?;
            let kind = outcome.as_ref().err().map(crate::CommError::kind);
            ensure(kind == expected, || format!("process {at} ended with {outcome:?}"))?;
            ensure(*time < LONG, || format!("process {at} waited out a deadline"))?;
            ensure(record.generations.len() <= 1, || format!("process {at} regrouped"))?;
        }
        Ok(())
    }

    /// Exactly the replicas without a victim finish the work, and only victims are called dead.
    fn check_whole_replicas_go_on(&self) -> Result<(), String> {
        let (victims, shard) = (self.victims(), self.setup.shard);
        let is_whole = |rank: &u32| victims.iter().all(|victim| victim / shard != rank / shard);
        let kept = Vec::from_iter((0..self.setup.world()).filter(is_whole));
        for (rank, record) in (0..).zip(&self.records).filter(|(it, _)| !victims.contains(it)) {
            let (time, outcome) = record.end.as_ref().ok_or("a process has not ended")?;
            let slandered = record.called_dead.iter().find(|rank| !victims.contains(rank));
            ensure(slandered.is_none(), || format!("rank {rank} called {slandered:?} dead"))?;
            ensure(*time < self.last_fault + LONG / 4, || format!("rank {rank} took too long"))?;
            let has_ended_right = match outcome {
                Ok(()) => record.generations.last().is_some_and(|(.., ranks)| *ranks == kept),
                Err(error) => error.kind() == CommErrorKind::Excluded && !is_whole(&rank),
            };
            ensure(has_ended_right, || format!("rank {rank} ended with {outcome:?}"))?;
        }
        Ok(())
    }
}

#[test]
fn a_healthy_job_never_fails_or_waits_out_a_deadline() {
    let choose = |random: &mut Rng| {
        let nodes = random.u32(1..=4);
        let mut setup = Setup { opens: random.bool(), ..usual(random, nodes) };
        // Each lost message costs a second of silence, so a job gets those or a pause.
        if random.u32(..4) == 0 {
            setup.network.loses_one_in = Some(500);
        } else {
            setup.faults.push(short_pause(random, &setup));
        }
        setup
    };
    for_each_seed(0, choose, |run| run.check_all_end_alike(None));
}

#[test]
fn every_rank_hears_of_a_disagreement_whoever_exits_first() {
    let choose = |random: &mut Rng| {
        let nodes = random.u32(2..=4);
        let mut setup = usual(random, nodes);
        setup.odd_rank = Some(random.u32(..setup.world()));
        setup.faults.push(short_pause(random, &setup));
        setup
    };
    for_each_seed(1, choose, |run| run.check_all_end_alike(Some(CommErrorKind::Disagreement)));
}

fn deaths(random: &mut Rng, nodes: u32, count: usize) -> Setup {
    let mut setup = usual(random, nodes);
    let mut order = Vec::from_iter(0..nodes);
    random.shuffle(&mut order);
    for &node in &order[..count] {
        let kinds = [FaultKind::Kill, FaultKind::Pause(FOREVER), FaultKind::CutOff];
        let (kind, victims) = (random.choice(kinds).unwrap(), some_victims(random, &setup, node));
        let after_requests = some_count(random, if setup.faults.is_empty() { 8 } else { 12 });
        setup.faults.push(Fault { after_requests, waits_for_open: true, victims, kind });
    }
    setup
}

#[test]
fn the_other_replicas_go_on_when_any_node_dies() {
    let choose = |random: &mut Rng| {
        let nodes = random.u32(3..=4);
        deaths(random, nodes, 1)
    };
    for_each_seed(2, choose, Run::check_whole_replicas_go_on);
}

#[test]
fn they_go_on_when_another_dies_during_the_regrouping() {
    for_each_seed(3, |random| deaths(random, 5, 2), Run::check_whole_replicas_go_on);
}

#[test]
fn no_delay_or_fault_gives_two_answers_or_two_memberships() {
    let choose = |random: &mut Rng| {
        let nodes = random.u32(2..=5);
        let mut setup = usual(random, nodes);
        setup.deadline = random.choice([LIMIT / 4, 2 * LIMIT, 10 * LIMIT, 10 * LIMIT]).unwrap();
        setup.network.longest_latency *= random.choice([1, 1, 5, 25]).unwrap();
        setup.network.loses_one_in = random.choice([None, Some(20), Some(200)]).unwrap();
        setup.started_twice = (random.u32(..8) == 0).then(|| random.u32(..setup.world()));
        let waits_for_open = random.u32(..4) > 0;
        for _ in 0..random.u32(1..=4) {
            let pause = FaultKind::Pause(LIMIT.mul_f64(5.0 * random.f64()));
            let kind = random.choice([FaultKind::Kill, FaultKind::CutOff, pause, pause]).unwrap();
            let node = random.u32(..nodes);
            let victims = match random.u32(..4) {
                0 => (0..setup.world() as usize).filter(|_| random.bool()).collect(),
                _ => some_victims(random, &setup, node),
            };
            let after_requests = some_count(random, 10);
            setup.faults.push(Fault { after_requests, waits_for_open, victims, kind });
        }
        setup
    };
    for_each_seed(4, choose, |_| Ok(()));
}

#[test]
fn an_abort_while_the_store_is_slow_costs_no_rank() {
    let choose = |random: &mut Rng| {
        let nodes = random.u32(2..=4);
        let mut setup = usual(random, nodes);
        let host = random.usize(..setup.world() as usize);
        setup.store = random.choice([StoreKind::Ours(host), StoreKind::Torchrun(host)]).unwrap();
        setup.earlier_job = None;
        setup.aborting_rank = Some(random.u32(..setup.world()));
        let pause = short_pause(random, &setup);
        setup.faults.push(Fault { waits_for_open: true, victims: vec![host], ..pause });
        setup
    };
    for_each_seed(5, choose, Run::check_whole_replicas_go_on);
}

#[test]
fn the_loss_of_many_nodes_at_once_costs_no_more_than_that_of_two() {
    let choose = |random: &mut Rng| {
        let mut setup = Setup { ranks_per_node: 1, shard: 1, ..usual(random, 11) };
        let host = random.usize(..11);
        setup.store = random.choice([StoreKind::Outside, StoreKind::Ours(host)]).unwrap();
        (setup.deadline, setup.slowness, setup.earlier_job) = (3 * LIMIT, Duration::ZERO, None);
        setup.network.longest_latency = Duration::from_millis(1);
        let kind =
            random.choice([FaultKind::Kill, FaultKind::Pause(FOREVER), FaultKind::CutOff]).unwrap();
        let first = random.usize(..3);
        let (after_requests, victims) = (some_count(random, 8), (first..first + 5).collect());
        setup.faults.push(Fault { after_requests, waits_for_open: true, victims, kind });
        setup
    };
    for_each_seed(6, choose, Run::check_whole_replicas_go_on);
}
