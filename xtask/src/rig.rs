//! Builds the CPU rig, and runs programs on it. `tests/rig/README.md` describes it.

use std::{path::Path, process::Command};

use anyhow::Result;
use tempfile::TempDir;

use crate::{shell, wheels};

const SETTINGS: [(&str, &str); 14] = [
    ("STANDIN_GPUS", "4"),
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_RAS_ENABLE", "0"),
    ("NCCL_NET_PLUGIN", "none"),
    // The rig cannot share this kind of host memory between processes.
    ("NCCL_CUMEM_HOST_ENABLE", "0"),
    // Most of the time would otherwise go into zeroing buffers that no kernel uses.
    ("NCCL_MAX_NCHANNELS", "2"),
    ("NCCL_BUFFSIZE", "65536"),
    ("NCCL_LL_BUFFSIZE", "65536"),
    ("NCCL_LL128_BUFFSIZE", "65536"),
    ("NCCL_WORK_FIFO_DEPTH", "1024"),
    ("NCCL_CONF_FILE", "/dev/null"),
    // Freed memory is overwritten at once, so that a use of it shows.
    ("MALLOC_PERTURB_", "165"),
    ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"),
];

pub struct Rig {
    variables: Vec<(&'static str, String)>,
    /// Holds the stand-in for a GPU, under each library's name.
    _libraries: TempDir,
    /// Holds the messages between ranks.
    _messages: TempDir,
}

impl Rig {
    /// The rig for the wheel of this `version`, built with a Cargo `profile`.
    pub fn new(version: &str, profile: &str) -> Result<Self> {
        let nccl = wheels::nccl_library(version)?;
        shell::run(&mut shell::cargo(&format!("build --package nccl-rig --profile {profile}")))?;
        let libraries = tempfile::tempdir_in(shell::target())?;
        let stand_in = libraries.path().join("standin.so");
        // A search of the stand-in goes on in this order, so it finds the relay's functions first.
        let mut cc = Command::new("cc");
        cc.args(["-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o"]).arg(&stand_in);
        cc.arg(shell::root().join("tests/rig/standin.c")).arg("-Wl,--no-as-needed");
        shell::run(cc.arg(shell::built(profile, "libnccl_rig.so")).arg(&nccl).arg("-ldl"))?;
        // No libcuda.so.1: NVIDIA's own runtime must never take this for a driver.
        let names = ["libnvidia-ml.so.1", "libcuda.so", "libcudart.so.12"];
        shell::link(&stand_in, libraries.path(), &names)?;

        let messages = tempfile::tempdir_in("/dev/shm")?;
        let text = |path: &Path| path.display().to_string();
        let mut variables = vec![
            ("STANDIN_NCCL", text(&nccl)),
            // NCCL comes first, so that its calls to itself do not pass through the relay.
            ("LD_PRELOAD", format!("{}:{}", text(&nccl), text(&stand_in))),
            ("LD_LIBRARY_PATH", text(libraries.path())),
            ("MESHPLAN_NCCL_LIBRARY", text(&stand_in)),
            ("RIG_FOLDER", text(messages.path())),
        ];
        variables.extend(SETTINGS.map(|(name, value)| (name, value.to_owned())));
        Ok(Self { variables, _libraries: libraries, _messages: messages })
    }

    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.envs(self.variables.clone());
        command
    }

    /// For benchmarks: `program` calls NCCL with no relay, so no data moves, and freed memory is
    /// left as it is.
    pub fn bare_command(&self, program: &Path) -> Command {
        let mut command = self.command(program);
        for name in ["MESHPLAN_NCCL_LIBRARY", "MALLOC_PERTURB_", "GLIBC_TUNABLES"] {
            command.env_remove(name);
        }
        command
    }

    /// The variables as arguments of `env`, for tests that start ranks themselves.
    pub fn assignments(&self) -> String {
        let assignments = self.variables.iter().map(|(name, value)| format!("{name}={value}"));
        Vec::from_iter(assignments).join(" ")
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// The version of the wheel nvidia-nccl-cu12
    #[arg(long, default_value = wheels::NEWEST_NCCL)]
    nccl: String,
    /// Pretend nodes
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=16))]
    nodes: u32,
    /// Ranks on each node
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=4))]
    ranks_per_node: u32,
    /// The program that each rank runs, and its arguments
    #[arg(required = true, last = true)]
    program: Vec<String>,
}

/// Starts the program once for each rank, and says whether all succeeded.
pub fn run(args: &Args) -> Result<bool> {
    let rig = Rig::new(&args.nccl, "dev")?;
    let store = tempfile::tempdir()?;
    let world = args.nodes * args.ranks_per_node;
    let mut ranks = Vec::new();
    for rank in 0..world {
        let mut command = rig.command(args.program[0].as_ref());
        command.args(&args.program[1..]);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", world.to_string());
        command.env("LOCAL_RANK", (rank % args.ranks_per_node).to_string());
        command.env("NCCL_HOSTID", format!("node{}", rank / args.ranks_per_node));
        command.env("MESHPLAN_STORE", format!("file:{}", store.path().display()));
        ranks.push(command.spawn()?);
    }
    let mut passed = true;
    for (rank, mut child) in ranks.into_iter().enumerate() {
        let status = child.wait()?;
        if !status.success() {
            eprintln!("rank {rank} ended with {status}");
            passed = false;
        }
    }
    Ok(passed)
}
