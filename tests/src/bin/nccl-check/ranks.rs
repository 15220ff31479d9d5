//! Starts this program once for each rank.

use std::{
    env,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use meshplan::{CommError, FolderStore, Nccl, OpenMesh, OpenOptions, Plan, Rank};
use meshplan_tests::plan;

const PATIENCE: Duration = Duration::from_secs(300);

/// A scenario with this ending has non-blocking communicators on every release.
pub const POLLED: &str = "-polled";

/// One rank's part in a scenario.
pub struct Place {
    pub plan: Plan,
    pub rank: Rank,
    pub device: u32,
    pub store: FolderStore,
}

impl Place {
    pub fn parse(args: &[&str]) -> Result<Self> {
        let [settings, rank, device, folder] = args else {
            bail!("a rank takes settings, rank, device and folder")
        };
        Ok(Self {
            plan: plan(settings),
            rank: Rank(rank.parse()?),
            device: device.parse()?,
            store: FolderStore::new(folder)?,
        })
    }

    pub fn open(&self, options: &OpenOptions) -> Result<OpenMesh<Nccl>, CommError> {
        OpenMesh::open(
            Nccl::on_device(self.device),
            &self.plan,
            self.rank,
            self.store.clone(),
            options,
        )
    }
}

pub fn by_local_rank(_rank: u32, local_rank: u32) -> Option<u32> {
    Some(local_rank)
}

/// `device` gets a rank and its local rank, and gives `None` for one that is never started. Each
/// host of the plan gets an `NCCL_HOSTID`, so that NCCL takes it for a node.
pub fn launch(
    scenario: &str,
    settings: &str,
    device: impl Fn(u32, u32) -> Option<u32>,
) -> Result<()> {
    let (plan, folder) = (plan(settings), tempfile::tempdir()?);
    let mut children = Vec::new();
    for node in 0..plan.cluster().nodes() {
        for (local_rank, rank) in (0..).zip(plan.cluster().ranks_on(node)) {
            let Some(device) = device(rank.0, local_rank) else { continue };
            let mut command = Command::new(env::current_exe()?);
            command
                .args(["rank", scenario, settings, &rank.to_string(), &device.to_string()])
                .arg(folder.path());
            command
                .env("NCCL_HOSTID", plan.cluster().host(node).context("the plan needs hosts")?)
                .env("NCCL_SOCKET_IFNAME", "lo");
            if scenario.ends_with(POLLED) {
                command.env("NCCL_COMM_BLOCKING", "0");
            }
            if scenario == "names" {
                command.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_SUBSYS", "ENV");
                command.env("NCCL_DEBUG_FILE", folder.path().join(format!("log-{rank}")));
            }
            children.push((rank, command.spawn()?));
        }
    }
    let (start, mut failed) = (Instant::now(), Vec::new());
    for (rank, mut child) in children {
        while child.try_wait()?.is_none() && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(10));
        }
        child.kill()?;
        let status = child.wait()?;
        failed.extend((!status.success()).then(|| format!("rank {rank}: {status}")));
    }
    ensure!(failed.is_empty(), "{scenario} on {settings} failed: {}", failed.join(", "));
    Ok(())
}
