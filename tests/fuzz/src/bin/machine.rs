//! What `doctor` reads of the machine itself. Each line `FILE=TEXT` goes into a file of a made-up
//! machine, with a GPU and a NIC behind one switch.
#![no_main]

use std::{fs, os::unix::fs::symlink, path::PathBuf, sync::LazyLock};

use meshplan::topo::{Evidence, Settings};
use meshplan_fuzz::{SCRATCH, accepted, assignments, sound};

const GPU: &str = "0000:03:00.0";
const SWITCH: &str = "sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0";
const OF_A_DEVICE: [&str; 6] =
    ["class", "vendor", "numa_node", "max_link_speed", "max_link_width", "current_link_width"];

/// Each file, and what an input calls it.
static FILES: LazyLock<Vec<(String, PathBuf)>> = LazyLock::new(|| {
    let switch = SCRATCH.join(SWITCH);
    let (gpu, nic) =
        (switch.join("0000:02:03.0").join(GPU), switch.join("0000:02:04.0/0000:04:00.0"));
    let [listed, rdma, net] =
        ["sys/bus/pci/devices", "sys/class/infiniband/mlx5_0", "sys/class/net/eth0"]
            .map(|folder| SCRATCH.join(folder));
    let mut files = Vec::new();
    for (name, folder, leaves) in [
        ("switch", switch, &OF_A_DEVICE[3..]),
        ("gpu", gpu.clone(), &OF_A_DEVICE),
        ("nic", nic.clone(), &OF_A_DEVICE),
        ("port", rdma.join("ports/1"), &["state", "rate"]),
        ("net", net.clone(), &["operstate", "speed"]),
        ("proc", SCRATCH.join("proc"), &["cpuinfo"]),
        ("etc", SCRATCH.join("etc"), &["nccl.conf"]),
    ] {
        fs::create_dir_all(&folder).unwrap();
        files.extend(leaves.iter().map(|leaf| (format!("{name}/{leaf}"), folder.join(leaf))));
    }
    fs::create_dir_all(&listed).unwrap();
    for (target, link) in
        [(&gpu, listed.join(GPU)), (&nic, rdma.join("device")), (&nic, net.join("device"))]
    {
        symlink(target, link).unwrap();
    }
    files
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    for (name, path) in &*FILES {
        let lines = assignments(&text).filter(|(file, _)| file == name);
        let lines: String = lines.flat_map(|(_, line)| [line, "\n"]).collect();
        if fs::read_to_string(path).unwrap_or_default() != lines {
            fs::write(path, lines).unwrap();
        }
    }
    for known_to_the_driver in [&[GPU][..], &[]] {
        let evidence =
            Evidence::made_up_machine(&SCRATCH, known_to_the_driver, Settings::default());
        accepted(evidence.diagnose(&Settings::default(), Some(2))).inspect(sound);
    }
});
