//! Ranks and their store: slow readers, broken connections, a host that leaves first, a port that the
//! next program needs, and other releases.

use std::{
    io::{self, Read, Write},
    net::TcpListener,
    sync::Barrier,
    thread,
    time::Duration,
};

use meshplan::{
    CommErrorKind::*, Launch, MemoryStore, Rank, Rendezvous, Request, Store, Strategy, Threads,
};
use meshplan_tests::{
    processes::free_port,
    relay::{Relay, connect},
};

use crate::rig::{SHORT, each_rank, failed, meet, options};

const LONG: Duration = Duration::from_secs(20);

fn rendezvous(rank: Rank, world: u32) -> Rendezvous {
    let vars = [("RANK", rank.to_string()), ("WORLD_SIZE", world.to_string())];
    Rendezvous::new(Launch::detect(vars).unwrap())
}

/// Rank 0 hosts the store, and rank 1 reaches it through the relay.
fn behind_a_relay(work: impl Fn(meshplan::Joined, &Relay) + Sync) {
    let address = format!("127.0.0.1:{}", free_port());
    let relay = Relay::to(&address);
    each_rank(2, |rank| {
        let place = if rank == Rank(0) { &address } else { &relay.address };
        work(rendezvous(rank, 2).at(place).unwrap().join(LONG).unwrap(), &relay);
    });
}

type Found = io::Result<Option<Vec<u8>>>;

/// A store that one rank reads through a function of the test's.
struct OddReader(MemoryStore, fn(&MemoryStore, &str, Duration) -> Found);

impl Store for OddReader {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.set(key, value)
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<bool> {
        self.0.set_if_absent(key, value)
    }

    fn get(&self, key: &str, wait: Duration) -> Found {
        self.1(&self.0, key, wait)
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        self.0.remove(key)
    }
}

/// A wait has always just ended in vain, so that the rank reads everything late.
fn read_late(store: &MemoryStore, key: &str, _: Duration) -> Found {
    let value = store.get(key, Duration::ZERO);
    thread::sleep(SHORT / 4);
    value
}

#[test]
fn a_slow_reader_does_not_carry_its_request_into_the_next_exchange() {
    let store = MemoryStore::new();
    each_rank(2, |rank| {
        let job = match rank {
            Rank(0) => rendezvous(rank, 2).store(store.clone()),
            _ => rendezvous(rank, 2).store(OddReader(store.clone(), read_late)),
        };
        let job = job.join(LONG).unwrap();
        let plan = Request::default().resolve(job.cluster()).unwrap();
        for _ in 0..3 {
            job.agree(&plan).unwrap();
            job.barrier().unwrap();
        }
    });
}

#[test]
fn the_host_stays_until_a_slow_rank_has_read_the_outcome() {
    for strategy in [Strategy::Hybrid, Strategy::Full] {
        behind_a_relay(|job, relay| {
            job.barrier().unwrap();
            let strategy = if job.rank() == Rank(0) { Strategy::Hybrid } else { strategy };
            let plan = Request::new(strategy).resolve(job.cluster()).unwrap();
            if job.rank() == Rank(1) {
                relay.delay_replies(4 * SHORT);
            }
            match job.agree(&plan) {
                Ok(()) => assert_eq!(strategy, Strategy::Hybrid),
                outcome => _ = failed(outcome, Disagreement, "`strategy`"),
            }
        });
    }
}

#[test]
fn the_port_is_free_as_soon_as_any_rank_has_joined() {
    let (address, tried) = (format!("127.0.0.1:{}", free_port()), Barrier::new(2));
    each_rank(2, |rank| {
        let job = rendezvous(rank, 2).at(&address).unwrap().join(LONG).unwrap();
        let next_program = (rank == Rank(1)).then(|| TcpListener::bind(&address));
        tried.wait();
        next_program.transpose().unwrap();
        job.barrier().unwrap();
    });
}

#[test]
fn a_broken_connection_is_made_anew() {
    behind_a_relay(|job, relay| {
        let plan = Request::default().resolve(job.cluster()).unwrap();
        let mesh = job.open(Threads, &plan, &options()).unwrap();
        relay.break_connection();
        // Longer than a connection may stay closed.
        thread::sleep(5 * SHORT);
        meet(&mesh, "world").and(mesh.close()).and(job.barrier()).unwrap();
    });
}

#[test]
fn a_host_that_has_finished_fails_nobody() {
    behind_a_relay(|job, _| {
        let plan = Request::default().resolve(job.cluster()).unwrap();
        let mesh = job.open(Threads, &plan, &options()).unwrap();
        thread::sleep(8 * SHORT * job.rank().0);
        mesh.health().and(mesh.close()).unwrap();
    });
}

#[test]
fn a_slow_rank_fails_nobody_once_the_host_has_finished() {
    let (address, limit) = (format!("127.0.0.1:{}", free_port()), 5 * SHORT);
    each_rank(4, |rank| {
        if rank != Rank(0) {
            drop(connect(&address));
        }
        let job = rendezvous(rank, 4).at(&address).unwrap().join(LONG).unwrap();
        let plan = Request::default().shard(2).resolve(job.cluster()).unwrap();
        let mesh = job.open(Threads, &plan, &options().heartbeat_limit(limit)).unwrap();
        thread::sleep(3 * limit * u32::from(rank == Rank(3)));
        meet(&mesh, "dp_shard").and(mesh.close()).unwrap();
    });
}

#[test]
fn a_store_of_the_first_release_is_refused_by_name() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    // It answers its own handshake, as rank 3 on gpu7, and hangs up on anything else.
    thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let mut hello = [0; 17];
            if socket.read_exact(&mut hello).is_ok() && hello.starts_with(b"meshplan\x01") {
                let welcome = [&hello[..9], &3_u64.to_ne_bytes(), &4_u64.to_ne_bytes(), b"gpu7"];
                socket.write_all(&welcome.concat()).unwrap();
            }
        }
    });
    let joined = rendezvous(Rank(0), 4).at(&address).unwrap().join(LONG);
    failed(joined, Disagreement, "rank 3 (gpu7) runs an older meshplan");
}

/// Reads every release as another.
fn read_as_another_release(store: &MemoryStore, key: &str, wait: Duration) -> Found {
    let renamed =
        |json| String::from_utf8(json).unwrap().replace("with protocol ", "with protocol 9");
    Ok(store.get(key, wait)?.map(|json| renamed(json).into_bytes()))
}

#[test]
fn ranks_of_two_releases_refuse_each_other() {
    let store = MemoryStore::new();
    let outcomes = each_rank(2, |rank| match rank {
        Rank(0) => rendezvous(rank, 2).store(store.clone()).join(LONG),
        _ => {
            rendezvous(rank, 2).store(OddReader(store.clone(), read_as_another_release)).join(LONG)
        }
    });
    for (outcome, other) in outcomes.into_iter().zip([1, 0]) {
        assert_eq!(
            failed(outcome, Disagreement, "install one meshplan version").ranks(),
            [Rank(other)]
        );
    }
}

#[test]
fn a_silent_store_is_not_taken_for_another_program() {
    let address = format!("127.0.0.1:{}", free_port());
    let relay = Relay::to(&address);
    relay.delay_replies(8 * SHORT);
    thread::scope(|scope| {
        scope.spawn(|| {
            drop(connect(&address));
            thread::sleep(4 * SHORT);
            relay.delay_replies(Duration::ZERO);
        });
        each_rank(2, |rank| {
            let place = if rank == Rank(0) { &address } else { &relay.address };
            rendezvous(rank, 2).at(place).unwrap().join(LONG).unwrap().barrier().unwrap();
        });
    });
}
