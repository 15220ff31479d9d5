//! Joining a job, with ranks as threads that have variables of their own.

use std::{
    io::{self, Read, Write},
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use meshplan::{
    Cluster, CommErrorKind::*, Joined, Launch, MemoryStore, Rank, Rendezvous, Request, Store,
    Threads,
};
use meshplan_tests::{double::Devices, plan, processes::free_port, relay::connect};

use crate::rig::{Outcome, SHORT, each_rank, failed, hang, meet, options};

const LONG: Duration = Duration::from_secs(60);

fn rendezvous(rank: Rank, world: u32, host: &str, job: &str) -> Rendezvous {
    let (rank, world) = (rank.to_string(), world.to_string());
    let vars =
        [("RANK", &*rank), ("WORLD_SIZE", &world), ("NCCL_HOSTID", host), ("MESHPLAN_JOB_ID", job)];
    Rendezvous::new(Launch::detect(vars).unwrap())
}

fn joined<T: Send>(hosts: &[&str], work: impl Fn(Joined) -> T + Sync) -> Vec<T> {
    let (store, world) = (MemoryStore::new(), hosts.len() as u32);
    each_rank(world, |rank| {
        work(
            rendezvous(rank, world, hosts[rank.0 as usize], "")
                .store(store.clone())
                .join(LONG)
                .unwrap(),
        )
    })
}

/// A store that counts what passes, and whose link can be cut.
#[derive(Clone, Default)]
struct Tapped {
    store: MemoryStore,
    /// Writes, and reads that found something: the rest is polling, which depends on time.
    requests: Arc<AtomicUsize>,
    bytes: Arc<AtomicUsize>,
    cut: Arc<AtomicBool>,
    /// The NVLink fabric to write into a rank's card.
    fabric: Option<u32>,
}

impl Tapped {
    fn pass(&self, bytes: Option<usize>) -> io::Result<()> {
        if let Some(bytes) = bytes {
            self.requests.fetch_add(1, Relaxed);
            self.bytes.fetch_add(bytes, Relaxed);
        }
        if self.cut.load(Relaxed) { Err(io::Error::other("the link is cut")) } else { Ok(()) }
    }
}

impl Store for Tapped {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.pass(Some(value.len())).and_then(|()| self.store.set(key, value))
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<bool> {
        let fabric = self.fabric.map_or("null".to_owned(), |id| format!("\"{id}\""));
        let card = String::from_utf8_lossy(value)
            .replace("\"fabric\":null", &format!("\"fabric\":{fabric}"));
        self.pass(Some(value.len())).and_then(|()| self.store.set_if_absent(key, card.as_bytes()))
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        let value = self.store.get(key, wait)?;
        let news = value.as_ref().filter(|_| !key.ends_with("session"));
        self.pass(news.map(Vec::len)).map(|()| value)
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        self.pass(Some(0)).and_then(|()| self.store.remove(key))
    }
}

#[test]
fn the_mesh_follows_the_hosts_that_ranks_report() {
    let port = free_port();
    let ipv6 = TcpListener::bind("[::1]:0").is_ok().then(|| format!("[::1]:{port}"));
    let folder = tempfile::tempdir().unwrap();
    for place in [format!("127.0.0.1:{port}"), format!("file:{}", folder.path().display())]
        .into_iter()
        .chain(ipv6)
    {
        let groups = each_rank(4, |rank| {
            // Rank 0 comes last, so another hosts the store.
            thread::sleep(SHORT / 4 * u32::from(rank == Rank(0)));
            let job =
                rendezvous(rank, 4, ["b", "a"][rank.0 as usize % 2], "").at(&place)?.join(LONG)?;
            assert_eq!(job.hosts()?, ["b", "a"]);
            let mesh =
                job.open(Threads, &Request::default().resolve(job.cluster())?, &options())?;
            drop(job);
            let group = mesh.plan().axis("dp_shard")?.group(rank)?.to_string();
            meet(&mesh, "world").and(mesh.close()).map(|()| group)
        });
        assert_eq!(
            groups,
            ["0, 2", "1, 3", "0, 2", "1, 3"].map(|group| Outcome::Ok(group.to_owned())),
            "{place}"
        );
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn what_was_stated_must_be_true() {
    joined(&["a", "b", "a", "b"], |job| {
        failed(
            job.confirm(Cluster::builder().nodes(4)),
            Invalid,
            "`nodes` is 4, but the job has 4 ranks on 2 nodes",
        );
        failed(job.confirm(Cluster::builder().devices_per_node(1)), Invalid, "2 ranks");
        let words = "puts ranks 0-1 on the node of rank 1, which really has ranks 1, 3";
        failed(job.confirm(Cluster::builder().hosts(["a", "a", "b", "b"])), Invalid, words);
        failed(job.open(Threads, &plan("world=4 nodes=2"), &options()), Invalid, words);
        let named = job
            .confirm(Cluster::builder().hosts(["x", "y", "x", "y"]).nodes_per_domain(2))
            .unwrap();
        assert_eq!((named.host(1), named.domain_of(1)), (Some("y"), Some(0)));
    });
}

#[test]
fn disagreements_name_the_hosts() {
    let devices = Devices::reserve(3);
    joined(&["a", "b", "b"], |job| {
        let rank = job.rank();
        let full = plan("hosts=a,b,b strategy=full");
        let odd = if rank == Rank(0) { plan("hosts=a,b,b strategy=zero2") } else { full.clone() };
        failed(
            job.agree(&odd),
            Disagreement,
            "`strategy`: full on ranks 1-2 (b); zero2 on rank 0 (a)",
        );
        let shared = devices.backend(rank.min(Rank(1)));
        failed(job.open(shared, &full, &options()), Disagreement, "ranks 1-2 (b) use one device");
        if rank == Rank(2) {
            return job.abort("no data set");
        }
        failed(job.agree(&full), RankFailed, "no data set (on rank 2 (b))");
    });
}

#[test]
fn the_load_on_the_store_is_linear_in_the_world() {
    let placements: [fn(u32, u32) -> u32; 2] =
        [|rank, _| rank / 2, |rank, world| rank % (world / 2)];
    for node_of in placements {
        let [small, large] = [16, 128].map(|world| {
            let store = Tapped::default();
            each_rank(world, |rank| {
                let host = format!("host-{:03}", node_of(rank.0, world));
                let job =
                    rendezvous(rank, world, &host, "").store(store.clone()).join(LONG).unwrap();
                job.agree(&Request::default().resolve(job.cluster()).unwrap()).unwrap();
            });
            [&store.requests, &store.bytes]
                .map(|count| count.load(Relaxed) as f64 / f64::from(world))
        });
        assert!(
            large[0] < 1.1 * small[0] && large[1] < 1.1 * small[1],
            "for each rank: {small:?}, then {large:?}"
        );
    }
}

#[test]
fn a_timeout_says_who_is_silent_and_who_is_behind() {
    let (devices, store, cut_off) = (Devices::reserve(4), MemoryStore::new(), Rank(3));
    let errors = each_rank(4, |rank| {
        let link = Tapped { store: store.clone(), ..Tapped::default() };
        let job = rendezvous(rank, 4, ["a", "b"][rank.0 as usize / 2], "")
            .store(link.clone())
            .join(LONG)?;
        // Rank 0 is the first to give up.
        let deadline = if rank == Rank(2) { LONG } else { 5 * SHORT };
        let options = options().collective_deadline(deadline);
        let mesh = job.open(devices.backend(rank), &plan("hosts=a,a,b,b"), &options)?;
        meet(&mesh, "world")?;
        match rank.0 {
            0 => meet(&mesh, "dp_replicate"),
            1 => hang(&mesh),
            2 => meet(&mesh, "dp_shard"),
            _ => {
                link.cut.store(true, Relaxed);
                thread::sleep(10 * SHORT);
                meet(&mesh, "dp_replicate")
            }
        }
    });
    for outcome in &errors[..3] {
        let error = failed(outcome.clone(), Timeout, "unknown: rank 3 (b), with no answer");
        let states = (error.dead_ranks(), error.behind_ranks(), error.unknown_ranks());
        assert_eq!(states, (vec![], vec![Rank(2)], vec![cut_off]));
        failed(outcome.clone(), Timeout, "behind: rank 2 (b), in barrier on dp_shard (call ");
        assert_eq!((error.ranks(), error.axis()), (vec![cut_off], Some("dp_replicate")));
    }
    failed(
        errors[3].clone(),
        Timeout,
        "unknown: all other ranks, because the store failed: the link is cut",
    );
}

#[test]
fn a_silent_node_is_dead_at_the_heartbeat_limit_whatever_the_deadline() {
    let (store, opened) = (MemoryStore::new(), std::sync::Barrier::new(4));
    let errors = each_rank(4, |rank| {
        let link = Tapped { store: store.clone(), ..Tapped::default() };
        let job = rendezvous(rank, 4, ["a", "b"][rank.0 as usize % 2], "").store(link.clone());
        let options = options().collective_deadline(Duration::MAX).heartbeat_limit(5 * SHORT);
        let mesh = job.join(LONG)?.open(Threads, &plan("hosts=a,b,a,b"), &options)?;
        link.cut.store(rank.0 % 2 == 1, Relaxed);
        opened.wait();
        let outcome = if rank.0 % 2 == 1 { Ok(()) } else { meet(&mesh, "world") };
        opened.wait();
        outcome
    });
    for outcome in errors.into_iter().step_by(2) {
        let error = failed(outcome, RankFailed, "dead: ranks 1, 3 (b), with no heartbeat for 2.");
        assert_eq!(
            (error.dead_ranks(), error.ranks()),
            (vec![Rank(1), Rank(3)], vec![Rank(1), Rank(3)])
        );
    }
}

#[test]
fn missing_ranks_are_placed_on_their_hosts() {
    let slurm = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_NODEID=0 SLURM_GTIDS=0,2 \
        SLURM_STEP_NODELIST=gpu[1-2] SLURM_STEP_TASKS_PER_NODE=2(x2)";
    let torchrun =
        "TORCHELASTIC_RUN_ID=x RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 NCCL_HOSTID=a";
    for (vars, hosts) in [(slurm, "gpu1, gpu2"), (torchrun, "a")] {
        let launch = Launch::detect(vars.split_whitespace().filter_map(|it| it.split_once('=')));
        let joined = Rendezvous::new(launch.unwrap()).store(MemoryStore::new()).join(SHORT);
        let finding = failed(joined, Timeout, &format!("(expected on {hosts})")).finding();
        assert_eq!((finding.code(), &*finding.hosts().join(", ")), ("missing-rank", hosts));
    }
    let store = MemoryStore::new();
    each_rank(2, |rank| {
        let job = rendezvous(rank, 2, ["a", "b"][rank.0 as usize], "").store(store.clone());
        let job = job.join(5 * SHORT).unwrap();
        if rank == Rank(1) {
            failed(job.barrier(), Timeout, "rank 0 of 2 did not arrive within 2s (expected on a)");
        }
    });
}

#[test]
fn strays_and_other_jobs_are_dropped_without_harm() {
    let address = format!("127.0.0.1:{}", free_port());
    let join =
        |rank, job, deadline| rendezvous(Rank(rank), 2, "a", job).at(&address)?.join(deadline);
    thread::scope(|scope| {
        let first =
            scope.spawn(|| join(0, "ours", LONG).and_then(|job| job.barrier().and(job.barrier())));
        // PyTorch's VALIDATE and PING.
        let pytorch = [&[0][..], &0x3C85_F7CE_u32.to_ne_bytes(), &[13, 1, 2, 3, 4]].concat();
        for noise in [&b"GET / HTTP/1.1\r\n\r\n"[..], &pytorch, b"meshplan\x01another job"] {
            let mut stray = connect(&address);
            stray.write_all(noise).unwrap();
            assert!(matches!(stray.read(&mut [0]), Ok(0) | Err(_)), "the store answered {noise:?}");
        }
        failed(
            join(1, "theirs", SHORT),
            meshplan::CommErrorKind::Store,
            "belongs to another job or program",
        );

        // More than it has room for, and none says a word.
        let mut idle: Vec<_> = (0..200).map(|_| connect(&address)).collect();
        assert!(matches!(idle[0].read(&mut [0]), Ok(0) | Err(_)));
        let job = join(1, "ours", LONG).unwrap();
        job.barrier().unwrap();
        failed(join(1, "ours", SHORT), Timeout, "gone ahead without this process");
        job.barrier().unwrap();
        first.join().unwrap().unwrap();
    });
    TcpListener::bind(&address).unwrap();
}

#[test]
fn two_jobs_share_a_port_or_a_folder_without_mixing() {
    let (port, folder) = (free_port().to_string(), tempfile::tempdir().unwrap());
    for store in [String::new(), format!("file:{}", folder.path().display())] {
        let hosts = each_rank(4, |Rank(process)| {
            let (rank, job) = ((process % 2).to_string(), format!("job-{}-{port}", process / 2));
            let vars = [
                ("RANK", &*rank),
                ("WORLD_SIZE", "2"),
                ("MASTER_ADDR", "localhost"),
                ("MASTER_PORT", &port),
                ("MESHPLAN_STORE", &store),
                ("MESHPLAN_JOB_ID", &job),
                ("NCCL_HOSTID", &process.to_string()),
            ];
            let job = Rendezvous::new(Launch::detect(vars)?).join(LONG)?;
            job.hosts().and_then(|hosts| job.barrier().map(|()| hosts.join(" ")))
        });
        assert_eq!(hosts, ["0 1", "0 1", "2 3", "2 3"].map(|hosts| Ok(hosts.to_owned())));
    }
}

#[test]
fn reported_domains_are_added_to_what_was_stated_and_must_bear_it_out() {
    let (store, hosts) = (Tapped::default(), ["a", "b", "c", "d"]);
    each_rank(4, |rank| {
        let store = Tapped { fabric: Some(rank.0 / 2), ..store.clone() };
        let job = rendezvous(rank, 4, hosts[rank.0 as usize], "").store(store).join(LONG).unwrap();
        let stated = Cluster::builder().hosts(hosts).island_of_device([0, 0, 1, 1]);
        let cluster = job.confirm(stated).unwrap();
        assert_eq!((cluster.host(3), cluster.domain_of(3)), (Some("d"), Some(1)));
        assert!(cluster.island_of_device().is_some());
        job.confirm(Cluster::builder().nodes_per_domain(2)).unwrap();
        failed(job.confirm(Cluster::builder().nodes_per_domain(4)), Invalid, "nodes 0 and 2");
    });
}

#[test]
fn a_second_join_waits_for_the_host_to_leave_the_first() {
    let (place, first_joined) = (format!("127.0.0.1:{}", free_port()), std::sync::Barrier::new(2));
    each_rank(2, |rank| {
        let join = || rendezvous(rank, 2, "a", "").at(&place).unwrap().join(LONG).unwrap();
        // Rank 0 comes first, and so hosts the store.
        thread::sleep(SHORT / 4 * rank.0);
        let first = join();
        first_joined.wait();
        thread::sleep(Duration::from_secs(3) * (1 - rank.0));
        drop(first);
        join().barrier().unwrap();
    });
}

#[test]
fn a_folder_keeps_the_files_of_its_user() {
    let folder = tempfile::tempdir().unwrap();
    let own = folder.path().join("meshplan_job.toml");
    std::fs::write(&own, "format = 1").unwrap();
    each_rank(2, |rank| {
        drop(rendezvous(rank, 2, "a", "").folder(folder.path()).join(LONG).unwrap())
    });
    let left: Vec<_> = folder.path().read_dir().unwrap().map(|file| file.unwrap().path()).collect();
    assert_eq!(left, [own]);
}
