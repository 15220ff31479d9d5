//! NVIDIA's wheels, unpacked under `target` by pip.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Result;

use crate::shell;

#[cfg(feature = "bindgen")]
pub const OLDEST_NCCL: &str = "2.18.1";
pub const NEWEST_NCCL: &str = "2.32.7";

/// The last patch release of each minor version that has a wheel.
pub const EVERY_NCCL: [&str; 15] = [
    "2.18.3",
    "2.19.3",
    "2.20.5",
    "2.21.5",
    "2.22.3",
    "2.23.4",
    "2.24.3",
    "2.25.1",
    "2.26.5",
    "2.27.7",
    "2.28.9",
    "2.29.7",
    "2.30.7",
    "2.31.2",
    NEWEST_NCCL,
];

/// The folder with NCCL's `include` and `lib`.
pub fn nccl(version: &str) -> Result<PathBuf> {
    Ok(unpack("nvidia-nccl-cu12", version)?.join("nvidia/nccl"))
}

pub fn nccl_library(version: &str) -> Result<PathBuf> {
    Ok(nccl(version)?.join("lib/libnccl.so.2"))
}

pub fn cuda_runtime() -> Result<PathBuf> {
    Ok(unpack("nvidia-cuda-runtime-cu12", "12.9.79")?
        .join("nvidia/cuda_runtime/lib/libcudart.so.12"))
}

fn unpack(package: &str, version: &str) -> Result<PathBuf> {
    let folder = shell::target().join(format!("wheels/{package}-{version}"));
    if !folder.exists() {
        // Renamed once whole, so that an interrupted download is not taken for a wheel.
        let partial = shell::target().join("wheels/partial");
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target"])
            .arg(&partial);
        shell::run(pip.arg(format!("{package}=={version}")))?;
        fs::rename(partial, &folder)?;
    }
    Ok(folder)
}
