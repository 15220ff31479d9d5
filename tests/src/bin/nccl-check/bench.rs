//! Measurements for `cargo xtask bench comm`. Each prints lines of a name and a number, with times
//! in nanoseconds.
#![allow(unsafe_code, reason = "the peer is NCCL called directly")]

use std::{
    collections::HashMap,
    hint::black_box,
    ptr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use meshplan::{CommError, OpenOptions, Rank, ReduceOp, Store, Threads};
use meshplan_tests::{
    features::HeadStart,
    plan,
    raw::{Raw, RawComm},
};
use nccl_sys::bindings::{ncclFloat32, ncclSum, ncclUniqueId};
use tracing::{Id, Subscriber};
use tracing_subscriber::{Layer, layer::Context, prelude::*, registry::LookupSpan};

use crate::ranks::Place;

/// The time of each of the library's spans, by name.
#[derive(Clone, Default)]
struct Spans(Arc<Mutex<HashMap<&'static str, Vec<Duration>>>>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Spans {
    fn on_new_span(&self, _: &tracing::span::Attributes<'_>, id: &Id, context: Context<'_, S>) {
        context.span(id).unwrap().extensions_mut().insert(Instant::now());
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let span = context.span(&id).unwrap();
        self.0
            .lock()
            .unwrap()
            .entry(span.name())
            .or_default()
            .push(span.extensions().get::<Instant>().unwrap().elapsed());
    }
}

impl Spans {
    fn install() -> Result<Self> {
        let spans = Self::default();
        tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(spans.clone()),
        )?;
        Ok(spans)
    }

    fn median(&self, name: &str) -> u128 {
        median(self.0.lock().unwrap()[name].clone())
    }
}

fn median(mut times: Vec<Duration>) -> u128 {
    times.sort_unstable();
    times[times.len() / 2].as_nanos()
}

/// The blocking communicators of the plan, world first, made as meshplan makes them.
fn open_directly(raw: &Raw, place: &Place, id: ncclUniqueId) -> Vec<RawComm> {
    let parent = raw.init(id, place.rank, place.plan.cluster().world());
    let planned = place.plan.communicators().iter();
    let splits = planned.filter_map(|planned| planned.axis().split(place.rank));
    let children = splits.map(|split| raw.split(&parent, split, true)).collect();
    raw.close(parent);
    children
}

/// Init and splits on the real NCCL, ours and raw in turn. Both start once rank 0 has the id.
pub fn open(place: &Place) -> Result<()> {
    let (spans, raw, world) =
        (Spans::install()?, Raw::on_device(None, place.device), place.plan.cluster().world());
    let line_up = |name: String| {
        place.store.set(&format!("{name}/{}", place.rank), b"")?;
        (0..world).try_for_each(|rank| {
            place.store.get(&format!("{name}/{rank}"), Duration::from_secs(120)).map(drop)
        })
    };
    let mut raw_times = Vec::new();
    for round in 0..31 {
        line_up(format!("raw-{round}"))?;
        let id = raw.share_id(&place.store, &format!("id-{round}"), place.rank);
        let start = Instant::now();
        let comms = open_directly(&raw, place, id);
        raw_times.push(start.elapsed());
        line_up(format!("raw-open-{round}"))?;
        comms.into_iter().rev().for_each(|comm| raw.close(comm));

        line_up(format!("ours-{round}"))?;
        place.open(&OpenOptions::new().proof_bytes(0))?.close()?;
    }
    if place.rank == Rank(0) {
        println!(
            "raw {}\nsplit {}\nagree {}",
            median(raw_times),
            spans.median("split"),
            spans.median("agree")
        );
    }
    Ok(())
}

/// The proof on four threads, at each back end's default cap.
pub fn proof() -> Result<()> {
    let spans = Spans::install()?;
    for (name, bytes) in [("proof_small", 256 << 10), ("proof_large", 32 << 20)] {
        spans.0.lock().unwrap().clear();
        for _ in 0..5 {
            Threads::run(&plan("hosts=a,a,b,b"), &OpenOptions::new().proof_bytes(bytes), |_| {
                Ok::<_, CommError>(())
            })?;
        }
        println!("{name} {}", spans.median("prove"));
    }
    Ok(())
}

/// Queueing one all-reduce on the real NCCL through meshplan, and directly: the blocking call, with
/// the record and the query of an event that tell when it has ended. Rank 1 only stays alive, since
/// kernels do nothing here.
pub fn call(place: &Place) -> Result<()> {
    const CALLS: u32 = 2000;
    const ROUNDS: usize = 201;
    const COUNT: usize = 1024;
    let raw = Raw::on_device(None, place.device);
    let comm = open_directly(&raw, place, raw.share_id(&place.store, "id", place.rank)).remove(0);
    let mesh = place.open(&OpenOptions::new().proof_bytes(0))?;
    let (world, stream) = (mesh.communicator("world")?, mesh.stream()?);
    let (input, output) = (mesh.allocate::<f32>(COUNT)?, mesh.allocate::<f32>(COUNT)?);
    let cuda = &raw.cuda.calls;
    let mut event = ptr::null_mut();
    // SAFETY: it writes one handle.
    ensure!(unsafe { (cuda.cudaEventCreateWithFlags)(&raw mut event, 2) } == 0);

    let ours =
        || drop(black_box(world.all_reduce(&input, &output, ReduceOp::Sum, &stream).unwrap()));
    let (from, to) = (input.device_pointer().cast(), output.device_pointer().cast());
    let raw_stream = stream.raw().cast();
    let direct = || {
        let nccl = &raw.nccl.required;
        // SAFETY: the buffers, the communicator, the stream and the event are all live.
        let codes = unsafe {
            [
                nccl.ncclAllReduce(from, to, COUNT, ncclFloat32, ncclSum, comm.handle(), raw_stream)
                    as i32,
                (cuda.cudaEventRecord)(event, raw_stream),
                (cuda.cudaEventQuery)(event),
            ]
        };
        assert_eq!(codes, [0; 3]);
    };
    // The first calls connect, which takes both ranks.
    ours();
    direct();

    let head_start = HeadStart::for_rank_0(&place.store, "timed", &mesh);
    if place.rank == Rank(0) {
        let time = |call: &dyn Fn()| {
            let start = Instant::now();
            (0..CALLS).for_each(|_| call());
            start.elapsed() / CALLS
        };
        let (wrapped, bare) = (0..ROUNDS).map(|_| (time(&ours), time(&direct))).unzip();
        let allocations = allocation_counter::measure(|| _ = time(&ours)).count_total;
        println!("wrapped {}\nbare {}\nallocations {allocations}", median(wrapped), median(bare));
    }
    head_start.end();
    raw.close(comm);
    Ok(mesh.close()?)
}
