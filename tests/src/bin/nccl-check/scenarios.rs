//! What is asked of the real NCCL, on the CPU rig and on GPUs.
#![allow(unsafe_code, reason = "it asks NCCL and CUDA directly")]

use std::{
    env, fs, io, process, thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use meshplan::{
    CommError, CommErrorKind, FolderStore, GroupRank, Nccl, OpenMesh, OpenOptions, Rank, Store,
};
use meshplan_tests::{
    cuda_features,
    features::{self, HeadStart},
    raw::Raw,
    serial,
};

use crate::ranks::{POLLED, Place, by_local_rank, launch};

const DEADLINE: Duration = Duration::from_secs(3);
/// What a failure may take beyond its deadline: the bound on an abort, and a busy machine.
const SLACK: Duration = Duration::from_secs(4);
/// Before 2.24, NCCL retries a dead peer's address 20,000 times, and no abort interrupts that. It
/// takes 20 s on an idle machine.
const RETRIES: Duration = Duration::from_secs(120);

const ON_FOUR_RANKS: [&str; 4] = ["values", "features", "features-polled", "overlap"];
const ON_TWO_RANKS: [&str; 6] =
    ["names", "late", "blocked", "blocked-polled", "killed", "unreachable"];

pub fn report(
    scenario: &str,
    settings: &str,
    device: impl Fn(u32, u32) -> Option<u32>,
) -> Result<()> {
    let start = Instant::now();
    launch(scenario, settings, device)?;
    println!("ok  {scenario:<15} {settings} ({:.1} s)", start.elapsed().as_secs_f64());
    Ok(())
}

pub fn on_rig() -> Result<()> {
    report("identity", "hosts=a*4,b*4 tp=2", by_local_rank)?;
    report("identity", "hosts=a,b,a,b", by_local_rank)?;
    for scenario in ON_FOUR_RANKS {
        report(scenario, "hosts=a,a,b,b", by_local_rank)?;
    }
    for scenario in ON_TWO_RANKS {
        report(scenario, "hosts=a,b", by_local_rank)?;
    }
    report("absent", "hosts=a*3", |rank, local_rank| (rank != 2).then_some(local_rank))?;
    report("dies", "hosts=a*3", by_local_rank)
}

/// With one GPU, every rank is a node of its own, which is how NCCL lets them share it.
pub fn on_gpus() -> Result<()> {
    let mut gpus = 0;
    // SAFETY: it writes one integer.
    let code = unsafe { (nccl_sys::Cuda::load(None)?.calls.cudaGetDeviceCount)(&raw mut gpus) };
    ensure!(
        code == 0 && gpus > 0,
        "this needs a GPU, and cudaGetDeviceCount gave CUDA error {code}"
    );
    let spread = |rank, _| Some(rank % gpus as u32);
    let pair = if gpus > 1 { "hosts=a,a" } else { "hosts=a,b" };
    let grid = if gpus > 3 { "hosts=a,b,a,b" } else { "hosts=a,b,c,d shard=2" };
    for settings in ["hosts=a", pair] {
        report("identity", settings, spread)?;
        report("values", settings, spread)?;
    }
    report("identity", grid, spread)?;
    for scenario in ON_FOUR_RANKS {
        report(scenario, grid, spread)?;
    }
    for scenario in ON_TWO_RANKS {
        report(scenario, pair, spread)?;
    }
    report("dies", "hosts=a,b,c", spread)
}

pub fn as_rank(scenario: &str, place: &Place) -> Result<()> {
    let mut proven = OpenOptions::new()
        .join_deadline(40 * DEADLINE)
        .open_deadline(40 * DEADLINE)
        .collective_deadline(20 * DEADLINE);
    // The rig moves data slowly, and `meshplan check` runs the proof there at its full size.
    if env::var_os("RIG_FOLDER").is_some() {
        proven = proven.proof_bytes(1 << 16);
    }
    let unproven = proven.clone().proof_bytes(0);
    match scenario.trim_end_matches(POLLED) {
        "identity" => identity(place, place.open(&unproven)?),
        "values" => values(place.open(&proven)?),
        "features" => all_features(place, place.open(&proven)?),
        "overlap" => {
            let mesh = place.open(&proven.overlap(true))?;
            features::a_gather_overtakes_an_all_reduce(&mesh, &place.store)?;
            Ok(mesh.close()?)
        }
        "names" => names(place.open(&unproven)?),
        "blocked" => blocked(place, &proven),
        "killed" | "unreachable" => killed(place, &proven, scenario == "unreachable"),
        "absent" => in_time(|| {
            expect(
                place.open(&unproven.join_deadline(DEADLINE)),
                CommErrorKind::Timeout,
                "rank 2 of 3 did not arrive",
            )
        }),
        "dies" => dies(place, &unproven),
        "late" => late(place, &proven),
        _ => bail!("no scenario {scenario}"),
    }
}

fn expect<T>(outcome: Result<T, CommError>, kind: CommErrorKind, words: &str) -> Result<()> {
    let Err(error) = outcome else { bail!("no error, where one with {words:?} was due") };
    ensure!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    Ok(())
}

fn in_time(fail: impl FnOnce() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    fail()?;
    ensure!(start.elapsed() < DEADLINE + SLACK, "the error took {:?}", start.elapsed());
    Ok(())
}

/// NCCL's own rank and count are the plan's, on every axis.
fn identity(place: &Place, mesh: OpenMesh<Nccl>) -> Result<()> {
    let raw = Raw::on_device(None, place.device);
    for axis in place
        .plan
        .mesh()
        .axes()
        .iter()
        .chain([place.plan.axis("world")?])
        .filter(|axis| axis.size() > 1)
    {
        // SAFETY: the lent handle is live during the call.
        let seen = mesh
            .communicator(axis.name())?
            .with_raw(|comm| unsafe { raw.identity(comm.cast()) })?;
        ensure!(seen == [axis.index(place.rank)?.0, axis.size()], "NCCL has {seen:?} on {axis:?}");
    }
    Ok(mesh.close()?)
}

fn all_features(place: &Place, mesh: OpenMesh<Nccl>) -> Result<()> {
    let raw = Raw::on_device(None, place.device);
    let store = &place.store;
    features::short_lived_threads_alternate_communicators(&mesh)?;
    features::an_owned_communicator_moves_to_another_thread(&mesh)?;
    features::a_stream_waits_for_another(&mesh, store)?;
    features::pooled_memory_follows_its_stream(&mesh, store)?;
    features::a_dropped_buffer_blocks_no_later_call(&mesh, store)?;
    // 2.19 registers only for NVLS.
    let is_registered = features::registered_buffers_carry_collectives(&mesh)?;
    ensure!(is_registered || mesh.nccl_version() < (2, 20, 0), "no buffer was registered");
    cuda_features::the_per_thread_stream_orders_kernels_and_collectives(&mesh, &raw, store)?;
    cuda_features::a_graph_is_captured_beside_a_running_collective(&mesh, &raw, store)?;
    cuda_features::a_failed_allocation_leaves_no_error_behind(&mesh, &raw);
    cuda_features::fp8_is_reduced_or_refused(&mesh, raw.generation(place.device))?;
    cuda_features::a_lent_handle_outlives_a_failure(&mesh, &raw, store);
    Ok(())
}

/// From 2.27, NCCL's log has each communicator's name.
fn names(mesh: OpenMesh<Nccl>) -> Result<()> {
    let has_names = mesh.nccl_version() >= (2, 27, 0);
    mesh.close()?;
    let log = fs::read_to_string(env::var("NCCL_DEBUG_FILE")?)?;
    ensure!(log.contains("Comm name set to world") == has_names, "NCCL logged:\n{log}");
    Ok(())
}

fn values(mesh: OpenMesh<Nccl>) -> Result<()> {
    ["world", "dp_replicate", "dp_shard"]
        .into_iter()
        .flat_map(serial::sweep)
        .try_for_each(|case| serial::check(&mesh, &case))?;
    Ok(mesh.close()?)
}

/// A store whose process ends as soon as it learns NCCL's id.
struct Fatal(FolderStore);

impl Store for Fatal {
    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<bool> {
        self.0.set_if_absent(key, value)
    }

    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.set(key, value)
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        self.0.get(key, wait).inspect(|value| {
            if value.is_some() && key.ends_with("round/0/outcome") {
                process::exit(0);
            }
        })
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        self.0.remove(key)
    }
}

/// Rank 2 agrees but never reaches NCCL's init. The others give up, and open a mesh without it.
fn dies(place: &Place, options: &OpenOptions) -> Result<()> {
    if place.rank == Rank(2) {
        OpenMesh::open(
            Nccl::on_device(place.device),
            &place.plan,
            place.rank,
            Fatal(place.store.clone()),
            options,
        )?;
        bail!("rank 2 outlived the agreement");
    }
    in_time(|| {
        expect(
            place.open(&options.clone().open_deadline(DEADLINE)),
            CommErrorKind::Timeout,
            "unknown: rank 2",
        )
    })?;
    let survivors = meshplan_tests::plan("hosts=a,a");
    Ok(OpenMesh::open(
        Nccl::on_device(place.device),
        &survivors,
        place.rank,
        place.store.clone(),
        options,
    )?
    .close()?)
}

/// A kernel that waits for a peer that never calls is ended by the watchdog.
fn late(place: &Place, options: &OpenOptions) -> Result<()> {
    let mesh = place.open(&options.clone().collective_deadline(DEADLINE))?;
    mesh.communicator("world")?.warm_up(4)?;
    in_time(|| {
        if place.rank == Rank(0) {
            return expect(
                mesh.communicator("world")?.barrier(&mesh.stream()?).and_then(|work| work.wait()),
                CommErrorKind::Timeout,
                "barrier on world",
            );
        }
        expect(wait_for_failure(&mesh), CommErrorKind::Timeout, "barrier on world")
    })?;
    drop(mesh);
    values(place.open(options)?)
}

fn wait_for_failure(mesh: &OpenMesh<Nccl>) -> Result<(), CommError> {
    let start = Instant::now();
    while start.elapsed() < DEADLINE + SLACK {
        mesh.health()?;
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// The first send to a peer stays inside NCCL until that peer calls too. The abort frees it, and
/// the same thread can then use a new mesh.
fn blocked(place: &Place, options: &OpenOptions) -> Result<()> {
    let mesh = place.open(&options.clone().collective_deadline(DEADLINE))?;
    let (stream, data) = (mesh.stream()?, mesh.allocate::<u8>(1)?);
    in_time(|| {
        let outcome = match place.rank {
            Rank(0) => mesh.communicator("world")?.send(&data, GroupRank(1), &stream).map(drop),
            _ => wait_for_failure(&mesh),
        };
        expect(outcome, CommErrorKind::Timeout, "send on world")
    })?;
    drop(mesh);
    values(place.open(options)?)
}

/// Rank 1 is killed. Rank 0 then waits for it in a kernel, or else has yet to connect to it.
fn killed(place: &Place, options: &OpenOptions, must_connect: bool) -> Result<()> {
    let mesh = place.open(&options.clone().collective_deadline(DEADLINE))?;
    let (world, stream) = (mesh.communicator("world")?, mesh.stream()?);
    let data = mesh.allocate::<u8>(1)?;
    world.barrier(&stream)?.wait()?;
    HeadStart::for_rank_0(&place.store, "warm", &mesh).end();
    HeadStart::begin(&place.store, "killed", place.rank == Rank(1)).end();
    if place.rank == Rank(1) {
        // SAFETY: it ends the process as a kill would, but with a status that counts as a pass.
        unsafe { libc::_exit(0) };
    }
    thread::sleep(Duration::from_millis(200));

    let start = Instant::now();
    let work = if must_connect {
        world.receive(&data, GroupRank(1), &stream)
    } else {
        world.barrier(&stream)
    };
    let Err(error) = work.and_then(|work| work.wait()) else { bail!("a dead rank answered") };
    let may_retry = must_connect && mesh.nccl_version() < (2, 24, 0);
    let bound = if may_retry { RETRIES } else { DEADLINE + SLACK };
    ensure!(start.elapsed() < bound, "{error:?} took {:?}", start.elapsed());
    ensure!(error.ranks() == [Rank(1)], "{error:?}");
    Ok(())
}
