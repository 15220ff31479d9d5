//! Builds the Python package as a wheel, and tests what that installs.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::{exports, launchers, shell, tools};

const OLDEST_PYTORCH: &str = "pytorch-cpu=2.6";
const OLDEST_PYTHON: &str = "python=3.10";

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Part {
    /// ruff, mypy, and the stubs against the module
    Lint,
    /// Everything that needs no other launcher than torchrun and mpirun
    Pytest,
    /// The groups on the oldest PyTorch and Python
    Oldest,
    /// Training under a real Slurm
    Srun,
    /// pip install from the wheel with no Rust, and from a git URL
    Install,
}

pub fn run(parts: &[Part]) -> Result<bool> {
    let parts = if parts.is_empty() { Part::value_variants() } else { parts };
    let (python, wheel) = installed("dev")?;
    for part in parts {
        match part {
            Part::Lint => lint(&python),
            Part::Pytest => {
                tools::open_mpi()?;
                shell::run(isolated(&python)?.args(["-m", "pytest", "-rs"]))
            }
            Part::Oldest => test_oldest(&wheel),
            Part::Srun => test_under_slurm(&python),
            Part::Install => test_install(&python, &wheel),
        }?;
    }
    Ok(true)
}

/// A Python that has PyTorch, JAX and the package as it is now, and the package's wheel.
pub fn installed(profile: &str) -> Result<(PathBuf, PathBuf)> {
    let python = exports::python()?.join("bin/python");
    let wheels = shell::target().join("python-wheel");
    let _ = fs::remove_dir_all(&wheels);
    let mut maturin = Command::new(python.with_file_name("maturin"));
    maturin.args(["build", "--profile", profile, "--strip", "--out"]).arg(&wheels);
    shell::run(maturin.current_dir(package()))?;
    let wheel = fs::read_dir(&wheels)?.next().context("maturin built no wheel")??.path();
    shell::run(pip_install(&python).args(["--force-reinstall", "--no-index"]).arg(&wheel))?;
    Ok((python, wheel))
}

/// `program` in the package's folder. Launchers listen on every address, so it gets a network of its own.
pub fn isolated(program: &Path) -> Result<Command> {
    tools::iproute()?;
    ensure!(
        launchers::in_namespace("true").status().is_ok_and(|status| status.success()),
        "this needs a network namespace; run it as root, or allow user namespaces"
    );
    let mut command = launchers::in_namespace(program);
    tools::for_mpirun(&mut command).current_dir(package());
    command.envs([("OMP_NUM_THREADS", "1"), ("GLOO_SOCKET_IFNAME", "lo")]);
    Ok(command)
}

fn package() -> PathBuf {
    shell::root().join("crates/python")
}

fn pip_install(python: &Path) -> Command {
    let mut command = Command::new(python);
    command.args(["-m", "pip", "install", "--quiet"]);
    command
}

fn lint(python: &Path) -> Result<()> {
    for check in [
        "ruff check",
        "ruff format --diff",
        "mypy python/meshplan",
        "mypy.stubtest --mypy-config-file pyproject.toml meshplan._native",
    ] {
        shell::run(Command::new(python).arg("-m").args(check.split(' ')).current_dir(package()))?;
    }
    Ok(())
}

fn test_oldest(wheel: &Path) -> Result<()> {
    let prefix = shell::target().join("oldest-torch");
    let python = prefix.join("bin/python");
    if !prefix.join("bin/pytest").exists() {
        let mut conda = Command::new("micromamba");
        conda.args(["create", "--quiet", "--yes", "--channel", "conda-forge", "--prefix"]);
        shell::run(conda.arg(&prefix).args([OLDEST_PYTHON, OLDEST_PYTORCH, "pip", "pytest"]))?;
    }
    shell::run(pip_install(&python).args(["--force-reinstall", "--no-index"]).arg(wheel))?;
    let files = ["tests/test_torch_groups.py", "tests/test_torch_gpus.py", "tests/test_api.py"];
    shell::run(isolated(&python)?.args(["-m", "pytest", "-rs"]).args(files))
}

fn test_under_slurm(python: &Path) -> Result<()> {
    tools::slurm()?;
    let [jobs] = launchers::build_tests("--workspace --test jobs", ["jobs"])?;
    shell::run(isolated(&jobs)?.env("PYTHON", python).args(["--ignored", "python::"]))
}

fn test_install(python: &Path, wheel: &Path) -> Result<()> {
    let home = tempfile::tempdir()?;
    let url = format!("git+file://{}#subdirectory=crates/python", shell::root().display());
    for (name, source) in [("from-wheel", wheel.as_os_str()), ("from-git", url.as_ref())] {
        let bin = home.path().join(name).join("bin");
        shell::run(Command::new(python).args(["-m", "venv"]).arg(home.path().join(name)))?;
        let mut install = pip_install(&bin.join("python"));
        if source == wheel {
            // Neither Rust nor any other package is within reach.
            install.env_clear().env("PATH", &bin).arg("--no-index");
        }
        shell::run(install.arg(source))?;
        let group = "import meshplan; print(meshplan.plan(hosts='a,b,a,b').group('dp_shard', 2))";
        let printed = shell::read(Command::new(bin.join("python")).args(["-c", group]))?;
        ensure!(printed.trim() == "[0, 2]", "{name} printed {printed}");
        shell::run(Command::new(bin.join("meshplan")).args(["plan", "--world", "2"]))?;
    }
    Ok(())
}
