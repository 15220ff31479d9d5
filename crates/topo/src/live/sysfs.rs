//! The PCI tree and the NICs, from Linux's sysfs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::DriverGpu;
use crate::{
    Gpu, Nic, Part, PartKind, Source, Topology,
    source::excerpt,
    topology::{Basis, CpuVendor, Nvlink, Peer, UNLIMITED, Uplink},
};

const NVIDIA: u16 = 0x10de;
const GRACE: &str = "jep106:036b:0241";
/// A Grace CPU's link to its GPU, in GB/s. The driver's figure is not asked for; any this high
/// leaves the NICs as the limit.
const C2C_GB_S: f64 = 223.0;

/// The machine whose file system starts at `root`, if it has an NVIDIA GPU.
pub(super) fn read(root: &Path, gpus: &[DriverGpu], at: &Source) -> Option<Topology> {
    let basis = if gpus.is_empty() { Basis::Template } else { Basis::Full };
    let mut tree =
        TreeBuilder { root, node: Topology::new(basis, at.clone()), cpu_vendor: cpu_vendor(root) };
    let devices = root.join("sys/bus/pci/devices");
    if gpus.is_empty() {
        let is_gpu = |device: &PathBuf| {
            id(device, "vendor") == NVIDIA && text(device, "class").starts_with("0x03")
        };
        for device in entries(&devices).into_iter().filter(is_gpu) {
            tree.device(&device, PartKind::Gpu);
        }
    }
    let is_grace = text(root, "sys/devices/soc0/soc_id").starts_with(GRACE);
    for gpu in gpus {
        let part = tree
            .device(&devices.join(&gpu.bus_id), PartKind::Gpu)
            .or_else(|| tree.unplaced_device(PartKind::Gpu, &gpu.bus_id))?;
        let mut added = Gpu::new(gpu.dev, part, at.clone());
        added.sm = Some(gpu.sm);
        added.sm_is_stated = true;
        added.gpudirect = !gpu.is_geforce;
        added.c2c_gb_s = (is_grace && gpu.sm >= 90).then_some(C2C_GB_S);
        tree.node.add_gpu(added).ok()?;
    }
    let parts: Vec<usize> = tree.node.gpus.iter().map(Gpu::part).collect();
    for (added, gpu) in tree.node.gpus.iter_mut().zip(gpus) {
        let peer = |far: &String| match gpus.iter().position(|other| other.bus_id == *far) {
            Some(other) => Peer::Gpu(parts[other]),
            None if !far.is_empty() && text(&devices.join(far), "class").starts_with("0x03") => {
                Peer::Absent
            }
            None => Peer::Switch,
        };
        added.nvlinks =
            gpu.nvlinks.iter().map(|far| Nvlink { peer: peer(far), count: 1 }).collect();
    }
    tree.nics();
    (tree.node.devices_per_node() > 0).then_some(tree.node)
}

/// The trimmed contents of a file, or nothing if it cannot be read.
fn text(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap_or_default().trim().to_owned()
}

fn id(device: &Path, file: &str) -> u16 {
    u16::from_str_radix(text(device, file).trim_start_matches("0x"), 16).unwrap_or(0)
}

/// A folder's entries, with `mlx5_2` before `mlx5_10`.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    paths
}

fn name(path: &Path) -> String {
    excerpt(&path.file_name().unwrap_or_default().to_string_lossy())
}

/// Whether a folder is named like a bus id, as in `0000:3b:00.0`.
fn is_pci(path: &Path) -> bool {
    matches!(name(path).as_bytes(), [first, .., b':', _, _, b':', _, _, b'.', _] if first.is_ascii_hexdigit())
}

fn cpu_vendor(root: &Path) -> CpuVendor {
    let info = text(root, "proc/cpuinfo");
    let pairs = || info.lines().filter_map(|line| line.split_once(':'));
    let field =
        |name| pairs().find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim());
    let number = |name| field(name).parse().unwrap_or(0);
    CpuVendor::new(
        std::env::consts::ARCH,
        field("vendor_id"),
        number("cpu family"),
        number("model"),
    )
}

/// The slower of a device and the port above it. An idle GPU lowers its speed but not its width, so
/// only the width is read as it is now.
fn uplink(device: &Path) -> Uplink {
    let port = device.parent().filter(|port| is_pci(port)).unwrap_or(device);
    let width = |end| {
        Some(text(end, "current_link_width"))
            .filter(|lanes| lanes.parse::<u32>().is_ok_and(|lanes| lanes > 0))
    };
    let link = |end| {
        Uplink::parse(
            &text(end, "max_link_speed"),
            &width(device).unwrap_or_else(|| text(end, "max_link_width")),
        )
    };
    let known = [link(device), link(port)].into_iter().filter(|link| !link.is_unknown());
    known.min_by(|a, b| a.gb_s().total_cmp(&b.gb_s())).unwrap_or(Uplink::UNKNOWN)
}

struct TreeBuilder<'a> {
    root: &'a Path,
    node: Topology,
    cpu_vendor: CpuVendor,
}

impl TreeBuilder<'_> {
    fn find_or_add(&mut self, part: Part) -> Option<usize> {
        let known = self
            .node
            .parts
            .iter()
            .position(|known| (known.kind, &known.id) == (part.kind, &part.id));
        known.or_else(|| self.node.add(part).ok())
    }

    fn cpu(&mut self, numa: String) -> Option<usize> {
        let numa = if numa.is_empty() { "-1".to_owned() } else { numa };
        let mut cpu = Part::new(PartKind::Cpu, numa, None, self.node.at.clone());
        cpu.cpu.vendor = self.cpu_vendor;
        self.find_or_add(cpu)
    }

    /// Adds a PCI device with the switches above it. A switch is two folders: its upstream port,
    /// and the downstream port that leads on.
    fn device(&mut self, link: &Path, kind: PartKind) -> Option<usize> {
        let real = fs::canonicalize(link).ok()?;
        let device = real.ancestors().find(|folder| is_pci(folder))?;
        let chain: Vec<&Path> =
            device.ancestors().take_while(|folder| is_pci(folder)).step_by(2).collect();
        let mut parent = self.cpu(text(device, "numa_node"))?;
        for &folder in chain.iter().rev() {
            let kind = if folder == device { kind } else { PartKind::Switch };
            let mut part = Part::new(kind, name(folder), Some(parent), self.node.at.clone());
            part.uplink = uplink(folder);
            part.ids = ["vendor", "device", "subsystem_vendor", "subsystem_device"]
                .map(|file| id(folder, file));
            parent = self.find_or_add(part)?;
        }
        Some(parent)
    }

    /// Adds a device that sysfs does not place.
    fn unplaced_device(&mut self, kind: PartKind, id: &str) -> Option<usize> {
        let cpu = self
            .node
            .parts
            .iter()
            .position(|part| part.kind == PartKind::Cpu)
            .or_else(|| self.cpu(String::new()))?;
        let uplink = if kind == PartKind::Card { Uplink::Unlimited } else { Uplink::UNKNOWN };
        self.find_or_add(Part {
            uplink,
            ..Part::new(kind, id.into(), Some(cpu), self.node.at.clone())
        })
    }

    fn add_nic(
        &mut self,
        interface: &Path,
        port: u32,
        gb_s: Option<f64>,
        gpudirect: bool,
    ) -> Option<()> {
        let card = self
            .device(&interface.join("device"), PartKind::Card)
            .or_else(|| self.unplaced_device(PartKind::Card, ""))?;
        let nic =
            Nic::new(self.node.nics.len() as u32, name(interface), card, self.node.at.clone());
        self.node.add_nic(Nic { port, gb_s, gpudirect, ..nic }).ok()
    }

    /// Like NCCL, takes the active RDMA ports, and other interfaces only where there are none.
    fn nics(&mut self) {
        let root = self.root;
        // The open kernel modules bring DMA-BUF.
        let gpudirect = ["nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"]
            .iter()
            .any(|module| root.join("sys/module").join(module).exists())
            || text(root, "proc/driver/nvidia/version").contains("Open Kernel Module");
        let rate = |text: String, per_gb_s: f64| {
            let number: f64 = text.split(' ').next()?.parse().ok()?;
            Some(number / per_gb_s).filter(|gb_s| (0.001..UNLIMITED).contains(gb_s))
        };
        for device in entries(&root.join("sys/class/infiniband")) {
            for port in entries(&device.join("ports"))
                .iter()
                .filter(|port| text(port, "state").ends_with("ACTIVE"))
            {
                self.add_nic(
                    &device,
                    name(port).parse().unwrap_or(1),
                    rate(text(port, "rate"), 8.0),
                    gpudirect,
                );
            }
        }
        if self.node.nics.is_empty() {
            let is_used = |interface: &PathBuf| {
                text(interface, "operstate") == "up" && !name(interface).starts_with("docker")
            };
            for interface in entries(&root.join("sys/class/net")).into_iter().filter(is_used) {
                self.add_nic(&interface, 0, rate(text(&interface, "speed"), 8000.0), false);
            }
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::{PathType, Settings};

    /// Two GPUs and a NIC behind one switch. GPU 1 has trained to half its lanes.
    fn machine() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let write = |folder: &Path, files: &[(&str, &str)]| {
            fs::create_dir_all(folder).unwrap();
            files.iter().for_each(|(file, text)| {
                fs::write(folder.join(file), format!("{text}\n")).unwrap()
            });
        };
        let [listed, rdma] = ["sys/bus/pci/devices", "sys/class/infiniband/mlx5_0"]
            .map(|folder| root.path().join(folder));
        write(&listed, &[]);
        write(&rdma.join("ports/1"), &[("state", "4: ACTIVE"), ("rate", "200 Gb/sec (4X HDR)")]);
        write(&rdma.join("ports/2"), &[("state", "1: DOWN"), ("rate", "10 Gb/sec (4X SDR)")]);
        write(&root.path().join("sys/module/nvidia_peermem"), &[]);
        let switch = root.path().join("sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0");
        write(&switch, &[("max_link_speed", "16.0 GT/s PCIe"), ("max_link_width", "16")]);
        for (slot, class, vendor, lanes) in [
            (3, "0x030200", "0x10de", "16"),
            (4, "0x030200", "0x10de", "8"),
            (5, "0x020700", "0x15b3", "16"),
        ] {
            let port = switch.join(format!("0000:02:0{slot}.0"));
            let bus_id = format!("0000:0{slot}:00.0");
            write(&port, &[("max_link_speed", "16.0 GT/s PCIe")]);
            let link = [("max_link_speed", "32.0 GT/s PCIe"), ("current_link_width", lanes)];
            write(
                &port.join(&bus_id),
                &[("class", class), ("vendor", vendor), ("numa_node", "0"), link[0], link[1]],
            );
            symlink(port.join(&bus_id), listed.join(&bus_id)).unwrap();
        }
        symlink(listed.join("0000:05:00.0"), rdma.join("device")).unwrap();
        root
    }

    #[test]
    fn sysfs_and_the_driver_make_a_whole_topology() {
        let gpu = |dev: u32| DriverGpu {
            dev,
            bus_id: format!("0000:0{}:00.0", 3 + dev),
            sm: 80,
            is_geforce: false,
            nvlinks: vec![format!("0000:0{}:00.0", 4 - dev); 12],
        };
        let node = read(machine().path(), &[gpu(0), gpu(1)], &Source::new("test")).unwrap();
        let paths = node.paths(&Settings::default()).unwrap();
        let facts = |path: &crate::DevicePath| (path.kind, path.gb_s, path.direct);
        assert_eq!(facts(&paths.gpu_gpu[0][1]), (PathType::Nvl, Some(240.0), Some(true)));
        assert_eq!(facts(&paths.nic_gpu[0][0]), (PathType::Pix, Some(24.0), Some(true)));
        assert_eq!(facts(&paths.nic_gpu[1][0]), (PathType::Pix, Some(12.0), Some(true)));
        assert_eq!(
            node.nics.iter().map(|nic| (nic.name(), nic.gb_s)).collect::<Vec<_>>(),
            [("mlx5_0", Some(25.0))]
        );
    }

    #[test]
    fn a_list_of_devices_ends_at_one_that_is_not_there() {
        let seen = |list| {
            let settings = Settings::from_vars([("CUDA_VISIBLE_DEVICES", list)]);
            let gpus = ["0000:03:00.0", "0000:04:00.0"];
            let evidence = crate::Evidence::made_up_machine(machine().path(), &gpus, settings);
            Some(evidence.diagnose(&Settings::default(), None).ok()?.topology()?.gpus.len())
        };
        assert_eq!([seen("1,9,0"), seen("9")], [Some(1), None]);
    }

    #[test]
    fn without_the_driver_it_is_partial_and_without_gpus_there_is_none() {
        let at = Source::new("test");
        let node = read(machine().path(), &[], &at).unwrap();
        assert_eq!((node.devices_per_node(), node.gpus.len(), node.basis), (2, 0, Basis::Template));
        assert_eq!(read(tempfile::tempdir().unwrap().path(), &[], &at), None);
    }
}
