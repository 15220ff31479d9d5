//! One rank of a launched job that can be made to fail, for `tests/jobs`; and the benchmarks of
//! joining and of the host back ends.

mod bench;
mod regroup;

use std::{
    env,
    process::ExitCode,
    sync::Mutex,
    time::{Duration, Instant},
};

use meshplan::{
    Backend, CommError, Joined, Nccl, OpenMesh, OpenOptions, Plan, ReduceOp, Rendezvous, Request,
};
use tracing::{Id, Subscriber, span::Attributes};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

/// When this rank last began a step, which is when its deadline started to run.
static LATEST_STEP: Mutex<Option<Instant>> = Mutex::new(None);

/// Kills this process as it enters a span.
struct Trap(Option<String>);

impl<S: Subscriber> Layer<S> for Trap {
    fn on_new_span(&self, span: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
        let name = span.metadata().name();
        if !name.starts_with("abort") {
            *LATEST_STEP.lock().unwrap() = Some(Instant::now());
        }
        if self.0.as_deref() == Some(name) {
            #[allow(unsafe_code, reason = "std cannot signal this process")]
            // SAFETY: it has no preconditions.
            unsafe {
                libc::raise(libc::SIGKILL)
            };
        }
    }
}

/// `job-check BACKEND SECONDS [RANK:SPAN]`. It prints one line: how it ended, and after a failure
/// how long its last step took until all was dropped.
fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    if args.first().is_some_and(|first| first == "findings") {
        return print_findings(args.get(1));
    }
    if let [mode, address, target] = &args[..]
        && mode == "forward"
    {
        meshplan_tests::relay::forward(address, target);
    }
    let [backend, seconds, trap @ ..] = &args[..] else { return bench::run(&args) };
    let (rank, deadline) = (
        meshplan::Launch::from_env().unwrap().rank(),
        Duration::from_secs_f64(seconds.parse().unwrap()),
    );
    let trap =
        trap.first().and_then(|trap| trap.strip_prefix(&format!("{rank}:"))).map(str::to_owned);
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Trap(trap)))
        .unwrap();
    let outcome = run(backend, deadline);
    let waited = LATEST_STEP.lock().unwrap().map_or(0.0, |since| since.elapsed().as_secs_f64());
    let line = match &outcome {
        Ok(done) => format!("rank {rank} ok: {done}\n"),
        Err(error) => format!("rank {rank} failed after {waited:.2} s: {error}\n"),
    };
    print!("{line}");
    ExitCode::from(u8::from(outcome.is_err()))
}

/// `job-check findings [DEVICE,…]` joins on NCCL, on the launcher's device or on its entry in the
/// list. It prints NCCL's minor version, and then the mesh's findings.
fn print_findings(devices: Option<&String>) -> ExitCode {
    let rank = meshplan::Launch::from_env().unwrap().rank().0 as usize;
    let chosen = devices.map(|list| list.split(',').nth(rank).unwrap().parse().unwrap());
    let backend = chosen.map_or_else(Nccl::new, Nccl::on_device);
    let options = OpenOptions::new().proof_bytes(4096);
    let mesh = OpenMesh::join(backend, &Request::default(), &options).unwrap();
    println!("{}", mesh.nccl_version().1);
    for finding in mesh.findings() {
        println!("{}: {}\n  {}", finding.code(), finding.message(), finding.fix());
    }
    mesh.close().unwrap();
    ExitCode::SUCCESS
}

fn run(backend: &str, deadline: Duration) -> Result<String, CommError> {
    let job = Rendezvous::from_env()?.join(deadline)?;
    if env::var_os("SAY_JOINED").is_some() {
        println!("joined");
    }
    let plan =
        tracing::info_span!("plan").in_scope(|| Request::default().resolve(job.cluster()))?;
    let limit = env::var("HEARTBEAT_LIMIT").map_or(30.0, |seconds| seconds.parse().unwrap());
    let options = OpenOptions::new()
        .heartbeat_limit(Duration::from_secs_f64(limit))
        .join_deadline(deadline)
        .open_deadline(deadline)
        .collective_deadline(deadline);
    match backend {
        #[cfg(feature = "mpi")]
        "mpi" => train(&job, meshplan::Mpi::new(), &plan, &options)?,
        // Two ranks to a root make four start the scalable way.
        "rig" => train(&job, Nccl::new().ranks_per_root(2), &plan, &options.proof_bytes(4096))?,
        "nccl" => train(&job, Nccl::new(), &plan, &options)?,
        "none" => {
            job.agree(&plan)?;
            for _ in 0..steps() {
                tracing::info_span!("step").in_scope(|| job.barrier())?;
            }
        }
        other => panic!("this build has no back end {other:?}"),
    }
    let group = plan.axis("dp_shard")?.group(job.rank())?;
    Ok(format!(
        "shards with {group} in domain {:?}",
        plan.cluster().domain_of(plan.cluster().node_of(job.rank())?)
    ))
}

fn steps() -> u64 {
    env::var("STEPS").map_or(3, |steps| steps.parse().unwrap())
}

fn train<B: Backend>(
    job: &Joined,
    backend: B,
    plan: &Plan,
    options: &OpenOptions,
) -> Result<(), CommError> {
    if let Some(stop_file) = env::var_os("REGROUP_UNTIL") {
        let mesh = job.open(backend, plan, &options.clone().proof_bytes(4096))?;
        return regroup::run(mesh, stop_file.as_ref());
    }
    let mesh = job.open(backend, plan, options)?;
    let (stream, data) = (mesh.stream()?, mesh.allocate::<f32>(16)?);
    for _ in 0..steps() {
        let _step = tracing::info_span!("step").entered();
        for axis in ["dp_shard", "dp_replicate"] {
            mesh.communicator(axis)?.all_reduce(&data, &data, ReduceOp::Sum, &stream)?.wait()?;
        }
    }
    mesh.close()?;
    job.barrier()
}
