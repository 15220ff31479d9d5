//! Finds or installs the launchers that tests and benchmarks need.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::shell;

pub fn on_path(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into()]);
    folders.map(|folder| folder.join(program)).find(|file| file.is_file())
}

/// mpirun, and what the `mpi` crate builds with.
pub fn open_mpi() -> Result<()> {
    let has_headers = || {
        Command::new("mpicc").arg("--showme:incdirs").output().is_ok_and(|found| {
            String::from_utf8_lossy(&found.stdout)
                .split_whitespace()
                .any(|folder| Path::new(folder).join("mpi.h").exists())
        })
    };
    let llvm_folders = fs::read_dir("/usr/lib").into_iter().flatten().flatten();
    let has_libclang = env::var_os("LIBCLANG_PATH").is_some()
        || llvm_folders
            .map(|folder| folder.path())
            .chain(["/usr".into()])
            .any(|folder| folder.join("lib/libclang.so").exists());
    debian(
        on_path("mpirun").is_some() && has_headers() && has_libclang,
        "openmpi-bin libopenmpi-dev libclang-dev",
    )
}

pub fn slurm() -> Result<()> {
    debian(
        ["slurmctld", "slurmd", "srun"].iter().all(|name| on_path(name).is_some()),
        "slurmctld slurmd slurm-client",
    )
}

pub fn iproute() -> Result<()> {
    debian(on_path("ip").is_some(), "iproute2")
}

pub fn chromium() -> Result<PathBuf> {
    let find = || ["chromium", "chromium-browser", "google-chrome"].into_iter().find_map(on_path);
    debian(find().is_some(), "chromium fonts-dejavu-core")?;
    find().context("chromium is not on the PATH; give it with `--chromium`")
}

fn debian(present: bool, packages: &str) -> Result<()> {
    let apt = |args: &str| {
        shell::run(
            Command::new("apt-get").env("DEBIAN_FRONTEND", "noninteractive").args(args.split(' ')),
        )
    };
    let install = || {
        apt("update -qq")
            .and_then(|()| apt(&format!("install -qq --yes --no-install-recommends {packages}")))
    };
    if present {
        Ok(())
    } else {
        install().with_context(|| format!("install Debian's {packages}, or their like"))
    }
}

/// One on the `PATH`; else conda-forge's CPU build, a third the size; else PyPI's.
pub fn torchrun() -> Result<PathBuf> {
    let prefix = shell::target().join("torch");
    let whole = shell::target().join("torch/installed");
    if let Some(found) = on_path("torchrun").filter(|_| !whole.exists()) {
        return Ok(found);
    }
    if !whole.exists() {
        let _ = fs::remove_dir_all(&prefix);
        let mut conda = Command::new("micromamba");
        conda.args([
            "create",
            "--quiet",
            "--yes",
            "--channel",
            "conda-forge",
            "pytorch-cpu",
            "--prefix",
        ]);
        if shell::run(conda.arg(&prefix)).is_err() {
            shell::run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&prefix))?;
            shell::run(Command::new(prefix.join("bin/pip")).args(["install", "--quiet", "torch"]))?;
        }
        fs::write(whole, "")?;
    }
    Ok(prefix.join("bin/torchrun"))
}

/// Lets mpirun run as root, and keeps it and its ranks on loopback.
pub fn for_mpirun(command: &mut Command) -> &mut Command {
    command.envs([
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_oob_tcp_if_include", "lo"),
        ("OMPI_MCA_btl", "self,vader"),
        ("OMPI_MCA_pml", "ob1"),
    ])
}
