//! Where NCCL is found. Each search runs in a fresh process with an environment of its own.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use meshplan::{CommErrorKind::Unavailable, MemoryStore, Nccl, OpenMesh, Rank};
use meshplan_tests::{
    double::{self, Devices},
    plan,
};

use crate::rig::{failed, options};

/// What opening one rank prints.
fn open_with(vars: &[(&str, &Path)]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nccl-check"));
    command
        .arg("open")
        .env_clear()
        .env("MESHPLAN_CUDART_LIBRARY", double::path())
        .envs(vars.iter().copied());
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

#[test]
fn each_place_is_searched_and_a_miss_lists_them() {
    let root = tempfile::tempdir().unwrap();
    let nowhere = open_with(&[("VIRTUAL_ENV", root.path()), ("CONDA_PREFIX", root.path())]);
    if nowhere.starts_with("opened") {
        return eprintln!("skipped: this machine has an NCCL of its own");
    }
    for words in [
        "on the loader's path",
        "packages/nvidia/nccl/lib/libnccl.so.2: not there",
        "MESHPLAN_NCCL_LIBRARY",
    ] {
        assert!(nowhere.contains(words), "{nowhere}");
    }
    for (variable, folder) in [
        ("LD_LIBRARY_PATH", ""),
        ("VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/nccl/lib"),
        ("PYTHONPATH", "nvidia/nccl/lib"),
        ("CONDA_PREFIX", "lib"),
    ] {
        let prefix = root.path().join(format!("[{variable}]"));
        fs::create_dir_all(prefix.join(folder)).unwrap();
        symlink(double::path(), prefix.join(folder).join("libnccl.so.2")).unwrap();
        assert_eq!(open_with(&[(variable, &prefix)]), "opened NCCL (2, 18, 1)\n", "{variable}");
        let explicit = open_with(&[
            (variable, &prefix),
            ("MESHPLAN_NCCL_LIBRARY", Path::new("/no/libnccl.so")),
        ]);
        assert!(explicit.contains("/no/libnccl.so (given explicitly): not there"), "{explicit}");
    }
}

#[test]
fn a_setting_that_defeats_deadlines_is_refused() {
    let printed = open_with(&[
        ("MESHPLAN_NCCL_LIBRARY", &double::path()),
        ("NCCL_COMM_BLOCKING", Path::new("1")),
    ]);
    assert!(printed.contains("NCCL_COMM_BLOCKING makes NCCL wait without a deadline"), "{printed}");

    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join(".nccl.conf"), "# ours\r\nNCCL_COMM_BLOCKING=1\r\n").unwrap();
    let in_file = [("MESHPLAN_NCCL_LIBRARY", &*double::path()), ("HOME", home.path())];
    assert_eq!(open_with(&in_file), printed);
    let overridden = [in_file[0], in_file[1], ("NCCL_COMM_BLOCKING", Path::new("0"))];
    assert!(open_with(&overridden).starts_with("opened"));
}

#[test]
fn a_runtime_too_new_for_the_driver_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("runtime.c");
    fs::write(&source, "int cudaGetDeviceCount(int *count) { return 35; }").unwrap();
    // Its other functions are the double's.
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o"]).arg(folder.path().join("libcudart.so.13")).arg(source);
    assert!(cc.arg("-Wl,--no-as-needed").arg(double::path()).status().unwrap().success());
    let search = [
        ("MESHPLAN_NCCL_LIBRARY", &*double::path()),
        ("MESHPLAN_CUDART_LIBRARY", Path::new("")),
        ("LD_LIBRARY_PATH", folder.path()),
    ];
    symlink(double::path(), folder.path().join("libcudart.so.12")).unwrap();
    assert!(open_with(&search).starts_with("opened"));

    let newer = folder.path().join("libcudart.so.13");
    let alone = open_with(&[search[0], ("MESHPLAN_CUDART_LIBRARY", &newer)]);
    assert!(alone.contains("GPU and driver") && alone.contains("CUDA error 35"), "{alone}");
}

#[test]
fn an_old_or_foreign_library_is_refused() {
    let open = |backend| {
        OpenMesh::open(backend, &plan("hosts=a"), Rank(0), MemoryStore::new(), &options())
    };
    failed(open(Nccl::on_device(0).library("libc.so.6")), Unavailable, "ncclGetVersion");
    let devices = Devices::reserve(1).with_version(21701);
    failed(open(devices.backend(Rank(0))), Unavailable, "version 2.17.1 is too old");
}
