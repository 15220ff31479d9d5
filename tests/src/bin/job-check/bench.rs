//! Measurements for `cargo xtask bench comm`. Each prints lines of a name and nanoseconds.

use std::{
    env,
    process::ExitCode,
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use meshplan::{CommError, Launch, OpenOptions, ReduceOp, Rendezvous, Threads};
use meshplan_tests::{plan, processes::free_port, survivors::RunningJob};

pub fn run(args: &[String]) -> ExitCode {
    match args.first().map(String::as_str) {
        Some("bench-join") => {
            rlimit::increase_nofile_limit(8192).unwrap();
            [128, 256, 512, 1024].into_iter().for_each(join);
        }
        Some("bench-regroup") => regroup(),
        Some("bench-threads") => threads(),
        _ => {
            eprintln!(
                "usage: job-check none|mpi|nccl|rig SECONDS [RANK:SPAN], or bench-join, bench-regroup or bench-threads"
            );
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

/// Each rank is a thread with a connection of its own, dealt in turn to nodes of eight.
fn join(world: u32) {
    let once = |_| {
        let (place, ready) = (format!("127.0.0.1:{}", free_port()), Barrier::new(world as usize));
        let rank = |rank: u32| {
            let vars = [("RANK", rank), ("WORLD_SIZE", world), ("NCCL_HOSTID", rank % (world / 8))];
            let launch =
                Launch::detect(vars.map(|(name, value)| (name, value.to_string()))).unwrap();
            let rendezvous = Rendezvous::new(launch).at(&place).unwrap();
            ready.wait();
            let start = Instant::now();
            let job = rendezvous.join(Duration::from_secs(60)).unwrap();
            let end = Instant::now();
            assert_eq!(job.cluster().nodes(), world / 8);
            ready.wait();
            (start, end)
        };
        let (starts, ends): (Vec<_>, Vec<_>) = thread::scope(|scope| {
            let threads: Vec<_> =
                (0..world).map(|number| scope.spawn(move || rank(number))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).unzip()
        });
        *ends.iter().max().unwrap() - *starts.iter().min().unwrap()
    };
    let mut times: Vec<_> = (0..7).map(once).collect();
    times.sort_unstable();
    println!("join_{world} {}", times[times.len() / 2].as_nanos());
}

/// From the signal to the survivors' next right all-reduce: the slowest of the three nodes of a 3 × 2
/// job on the CPU rig, whose variables are in `RIG`. The store is on the first node.
fn regroup() {
    let (rig, program) = (env::var("RIG").unwrap(), env::current_exe().unwrap());
    let limit = Duration::from_secs(30);
    println!("heartbeat_limit {}", limit.as_nanos());
    for (name, signal) in [("kill", libc::SIGKILL), ("freeze", libc::SIGSTOP)] {
        let time = |node: u32| {
            let job = RunningJob::on_rig(&rig, &program.to_string_lossy(), 3, 0, limit);
            let (victims, survivors): (Vec<_>, Vec<_>) = (0..6).partition(|rank| rank / 2 == node);
            let start = Instant::now();
            job.signal(&victims, signal);
            job.wait_until_these_go_on(&survivors);
            let time = start.elapsed();
            job.finish(&survivors);
            time
        };
        println!("{name} {}", (0..3).map(time).max().unwrap().as_nanos());
    }
}

/// The same loop as `xtask/peers/allreduce.c`: the fastest of 15 rounds, waiting for each call.
fn threads() {
    let timed = Threads::run(&plan("hosts=a,a"), &OpenOptions::new(), |mesh| {
        let (world, stream) = (mesh.communicator("world")?, mesh.stream()?);
        for bytes in (0..8).map(|step| 4096_usize << (2 * step)) {
            let (input, output) = (mesh.allocate::<f32>(bytes / 4)?, mesh.allocate(bytes / 4)?);
            mesh.upload(&vec![1.0; bytes / 4], &input, &stream)?;
            let (calls, mut best) = (((64 << 20) / bytes).clamp(2, 500) as u32, Duration::MAX);
            for _ in 0..15 {
                world.barrier(&stream)?.wait()?;
                let start = Instant::now();
                (0..calls).try_for_each(|_| {
                    world.all_reduce(&input, &output, ReduceOp::Sum, &stream)?.wait()
                })?;
                best = best.min(start.elapsed() / calls);
            }
            assert!(mesh.download(&output, &stream)?.iter().all(|&sum| sum == 2.0));
            if mesh.rank().0 == 0 {
                println!("threads_{bytes} {}", best.as_nanos());
            }
        }
        Ok::<_, CommError>(())
    });
    timed.unwrap();
}
