//! Watches a job of `job-check` ranks that regroup, and kills or freezes some of them.

use std::{
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use crate::processes::{Process, command, free_port, signal};

const PATIENCE: Duration = Duration::from_secs(120);

pub struct RunningJob {
    processes: Vec<Process>,
    /// The ranks end once a file `stop` appears in it.
    folder: TempDir,
    /// By first rank.
    process_ids: Vec<u32>,
}

impl RunningJob {
    /// Returns once all of the `world` ranks have all-reduced. `lines` is given the variables that
    /// make a `job-check` regroup, and returns the command lines to start.
    pub fn start(world: u32, limit: Duration, lines: impl FnOnce(&str) -> Vec<String>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let variables = format!(
            "REGROUP_UNTIL={} HEARTBEAT_LIMIT={}",
            folder.path().join("stop").display(),
            limit.as_secs_f64()
        );
        let start = |line: &String| {
            // So the first of them hosts the store.
            thread::sleep(Duration::from_millis(100));
            Process::start(command(line))
        };
        let processes = lines(&variables).iter().map(start).collect();
        let mut job = Self { processes, folder, process_ids: Vec::new() };
        let id = |rank| job.wait_for(rank, "runs as process ").parse().unwrap();
        job.process_ids = (0..world).map(id).collect();
        job
    }

    /// `nodes` × 2 ranks on the CPU rig, with our own store on the rank `host`.
    pub fn on_rig(rig: &str, program: &str, nodes: u32, host: u32, limit: Duration) -> Self {
        let (world, port) = (2 * nodes, free_port());
        let line = |variables: &str, rank: u32| {
            format!(
                "{rig} {variables} RANK={rank} WORLD_SIZE={world} LOCAL_RANK={} NCCL_HOSTID=node{} \
                 MASTER_ADDR=127.0.0.1 MASTER_PORT={port} {program} nccl 600",
                rank % 2,
                rank / 2
            )
        };
        let order = (0..world).map(|rank| (rank + host) % world);
        Self::start(world, limit, |variables| order.map(|rank| line(variables, rank)).collect())
    }

    pub fn signal(&self, ranks: &[u32], number: i32) {
        ranks.iter().for_each(|&rank| signal(self.process_ids[rank as usize], number));
    }

    /// Waits until `rank` has printed `words`, and returns the rest of that line.
    #[track_caller]
    pub fn wait_for(&self, rank: u32, words: &str) -> String {
        let (start, name) = (Instant::now(), format!("rank {rank} "));
        loop {
            let printed: String = self.processes.iter().flat_map(Process::printed).collect();
            let own = || printed.lines().filter(|line| line.starts_with(&name));
            if let Some((_, rest)) = own().find_map(|line| line.split_once(words)) {
                return rest.to_owned();
            }
            let has_ended =
                own().any(|line| line.contains(" failed after ") || line.contains(" ok: "));
            assert!(
                !has_ended && start.elapsed() < PATIENCE,
                "rank {rank} never said {words:?}:\n{printed}"
            );
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// Waits until an all-reduce of exactly these `ranks` has been right on each of them.
    #[track_caller]
    pub fn wait_until_these_go_on(&self, ranks: &[u32]) {
        for &rank in ranks {
            self.wait_for(rank, &format!("goes on with {ranks:?}"));
        }
    }

    /// Has these `ranks` close their mesh, which must succeed.
    #[track_caller]
    pub fn finish(self, ranks: &[u32]) {
        std::fs::write(self.folder.path().join("stop"), "").unwrap();
        for &rank in ranks {
            self.wait_for(rank, "ok: ");
        }
    }
}

impl Drop for RunningJob {
    fn drop(&mut self) {
        // A launcher puts its ranks in groups of their own, where a frozen one would be left behind.
        if self.processes.len() < self.process_ids.len() {
            self.process_ids.iter().for_each(|&process| signal(process, libc::SIGKILL));
        }
    }
}
