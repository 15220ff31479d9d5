//! This machine, as sysfs, NVML and the environment show it.

#[cfg(feature = "nvml")]
mod nvml;
mod sysfs;

use std::path::Path;

use util::text::commas;

use crate::{Evidence, FileKind, Settings, Source, settings::VISIBLE_DEVICES};

/// What the driver knows of a GPU and sysfs does not.
struct DriverGpu {
    dev: u32,
    bus_id: String,
    sm: u32,
    is_geforce: bool,
    /// The bus id at the far end of each active NVLink; empty where the driver hides it.
    nvlinks: Vec<String>,
}

impl Evidence {
    /// Looks at this machine: its PCI tree and NICs in sysfs, its GPUs through NVML (feature
    /// `nvml`), and NCCL's variables in the environment and in `nccl.conf`. Without NVML the
    /// topology is partial, and without an NVIDIA GPU there is none.
    pub fn this_machine() -> Self {
        #[cfg(feature = "nvml")]
        let gpus = nvml::gpus();
        #[cfg(not(feature = "nvml"))]
        let gpus = Vec::new();
        Self::machine("/".as_ref(), &gpus, Settings::of_this_process())
    }

    /// For tests: the machine whose files are under `root`, with Hopper GPUs at these bus ids.
    #[doc(hidden)]
    pub fn made_up_machine(root: &Path, bus_ids: &[&str], mut settings: Settings) -> Self {
        settings.note_conf_file(&root.join("etc/nccl.conf"));
        let gpu = |(dev, &bus_id): (u32, &&str)| DriverGpu {
            dev,
            bus_id: bus_id.to_owned(),
            sm: 90,
            is_geforce: false,
            nvlinks: Vec::new(),
        };
        Self::machine(root, &Vec::from_iter((0..).zip(bus_ids).map(gpu)), settings)
    }

    fn machine(root: &Path, gpus: &[DriverGpu], mut settings: Settings) -> Self {
        let at = Source::new("this machine");
        let mut evidence = Self::default();
        evidence.topologies.extend(sysfs::read(root, gpus, &at));
        evidence.files.push((at, vec![FileKind::Machine]));

        // CUDA stops reading the list at a device that it does not have.
        if let Some(mut devices) = settings.visible_devices().filter(|_| !gpus.is_empty()) {
            let exists = |dev: &&u32| gpus.iter().any(|gpu| gpu.dev == **dev);
            // An empty list would mean all of them. The diagnosis refuses the first one instead.
            devices.truncate(devices.iter().take_while(exists).count().max(1));
            settings
                .vars
                .entry(VISIBLE_DEVICES.into())
                .and_modify(|seen| seen.value = commas(&devices));
        }
        evidence.run.settings = settings;
        evidence
    }
}
