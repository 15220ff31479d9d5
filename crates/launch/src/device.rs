//! Which CUDA ordinal this process should use.

use mesh::{
    Finding, MAX_RANKS,
    Severity::{self, Error, Warning},
};
use util::text::{counted, quoted, shown};

use crate::{
    DeviceId, Launch, LaunchError, Launcher, VisibleDevices, vars::Vars, visible::Truncation,
};

/// What the variables say about this node's GPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DeviceHints {
    pub visible: Option<VisibleDevices>,
    /// The GPUs that Slurm gave the job on this node.
    slurm_gpus: Option<u32>,
    /// `MESHPLAN_DEVICE`.
    device_override: Option<u32>,
}

impl DeviceHints {
    pub fn read(vars: &Vars) -> Result<Self, LaunchError> {
        let visible = vars.get("CUDA_VISIBLE_DEVICES").map(VisibleDevices::parse);
        let ordinal_limit =
            visible.as_ref().map_or(MAX_RANKS, |visible| visible.devices().len().max(1) as u32);
        Ok(Self {
            // Slurm may not be the launcher, so an invalid value is ignored.
            slurm_gpus: vars.count(Some("SLURM_GPUS_ON_NODE"), None).ok().flatten(),
            device_override: vars.index(Some("MESHPLAN_DEVICE"), ordinal_limit)?,
            visible,
        })
    }

    pub fn visible_count(&self) -> Option<u32> {
        self.visible.as_ref().map(|visible| visible.devices().len() as u32)
    }

    /// The devices of this node, where the variables tell. One visible device tells nothing, since
    /// the launcher may have bound this rank to it.
    pub fn per_node(&self) -> Option<u32> {
        self.slurm_gpus
            .or(self.visible_count().filter(|&count| count > 1 && self.device_override.is_none()))
    }
}

enum Choice {
    Ordinal(u32),
    /// Ordinal 0, on the unproven belief that each rank was given a GPU of its own.
    AssumedBound,
}

impl Launch {
    /// The CUDA ordinal for this process: its local rank when it sees the node's devices, and 0
    /// when it was bound to its own. `MESHPLAN_DEVICE` overrides it.
    ///
    /// Where no variable limits the devices, only the driver can say whether the ordinal exists.
    ///
    /// # Errors
    /// [`LaunchError::NoDevice`] when no device is visible, the node has more ranks than devices,
    /// or the local rank is unknown. It never wraps around.
    pub fn device(&self) -> Result<u32, LaunchError> {
        match self.choose_device() {
            Ok(Choice::Ordinal(ordinal)) => Ok(ordinal),
            Ok(Choice::AssumedBound) => Ok(0),
            Err(finding) => Err(LaunchError::NoDevice { finding: self.about_this_rank(finding) }),
        }
    }

    fn choose_device(&self) -> Result<Choice, Finding> {
        let hints = &self.devices;
        if let Some(visible) = hints.visible.as_ref().filter(|visible| visible.devices().is_empty())
        {
            return Err(none_visible(visible));
        }
        if let Some(ordinal) = hints.device_override {
            return Ok(Choice::Ordinal(ordinal));
        }
        let ranks = self.fewest_local_ranks();
        let visible = hints.visible_count();
        if let Some(slurm_gpus) = hints.slurm_gpus
            && slurm_gpus < ranks
            && visible.is_none_or(|visible| visible < ranks)
        {
            return Err(too_few(ranks, slurm_gpus, "SLURM_GPUS_ON_NODE"));
        }
        let local_rank = self.local_rank().or((self.world() == 1).then_some(0));
        match (visible, local_rank) {
            (Some(visible), _) if visible < ranks => self.bound_device(visible, ranks),
            (_, Some(local_rank)) => Ok(Choice::Ordinal(local_rank)),
            (Some(1), None) if self.nodes() == Some(self.world()) => Ok(Choice::Ordinal(0)),
            (Some(1), None) => Ok(Choice::AssumedBound),
            (_, None) => Err(Finding::new(
                Warning,
                "unknown-device",
                format!(
                    "{} gives no local rank, so this process's device is unknown",
                    self.launcher
                ),
                "export LOCAL_RANK, or the ordinal in MESHPLAN_DEVICE",
            )),
        }
    }

    /// Gives `finding` this process's rank, and its host if the launcher names it.
    fn about_this_rank(&self, finding: Finding) -> Finding {
        finding.with_ranks([self.rank()]).with_hosts(self.host())
    }

    /// A lower bound on the ranks of this node.
    fn fewest_local_ranks(&self) -> u32 {
        let world_if_one_node = (self.nodes() == Some(1)).then_some(self.world());
        self.local_world()
            .or(world_if_one_node)
            .or(self.local_rank().map(|rank| rank + 1))
            .unwrap_or(1)
    }

    /// This process sees fewer devices than its node has ranks. Either the launcher bound each rank
    /// to its own devices, or ranks would share one.
    fn bound_device(&self, visible: u32, ranks: u32) -> Result<Choice, Finding> {
        let enough_for_each =
            self.devices.slurm_gpus.is_some_and(|slurm_gpus| slurm_gpus / visible >= ranks);
        let local_rank = self.local_rank().unwrap_or(0);
        let devices = self.visible_devices().map(VisibleDevices::devices);
        let may_be_bound = match self.launcher {
            Launcher::Slurm if enough_for_each => return Ok(Choice::Ordinal(0)),
            // These give every worker the same list, unless a wrapper narrowed it by local rank.
            Launcher::Torchrun | Launcher::DeepSpeed => {
                local_rank == 0 || devices == Some(&[DeviceId::Index(local_rank)])
            }
            _ => true,
        };
        if visible == 1 && may_be_bound {
            return Ok(Choice::AssumedBound);
        }
        let has_enough = self.devices.slurm_gpus.is_some_and(|slurm_gpus| slurm_gpus >= ranks);
        if self.launcher == Launcher::Slurm && has_enough {
            let message = format!(
                "Slurm has bound this rank to {} that it may share with others of the node's {ranks} ranks",
                counted(visible, "GPU")
            );
            let fix = "add --gpu-bind=none to srun, so that each rank sees all and takes its own";
            return Err(Finding::new(Error, "too-few-devices", message, fix));
        }
        Err(too_few(ranks, visible, "CUDA_VISIBLE_DEVICES"))
    }

    pub(crate) fn device_findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        match self.choose_device() {
            Ok(Choice::Ordinal(_)) => {}
            Ok(Choice::AssumedBound) => findings.push(Finding::new(
                Warning,
                "assumed-binding",
                "this rank sees one GPU, so any other rank on its node is assumed to see a different one",
                "if they all see the same GPU, list one for each rank in CUDA_VISIBLE_DEVICES",
            )),
            Err(finding) => findings.push(finding),
        }
        findings.extend(self.isolated_gpus());
        findings.extend(self.shared_first_device());
        if let Some(visible) = self.visible_devices() {
            findings.extend(hidden_devices(visible));
            findings.extend(mig_device(visible));
        }
        findings.into_iter().map(|finding| self.about_this_rank(finding)).collect()
    }

    /// Slurm numbers a task's GPUs from 0 where a cgroup hides the others. NCCL still takes those
    /// for reachable.
    fn isolated_gpus(&self) -> Option<Finding> {
        let devices = self.visible_devices()?.devices();
        let ranks = self.fewest_local_ranks();
        let is_bound = self.launcher == Launcher::Slurm && (devices.len() as u32) < ranks;
        // Local rank 0 has device 0 either way, so it is warned too.
        let may_be_hidden = devices.first() == Some(&DeviceId::Index(0));
        (is_bound && may_be_hidden && self.device().is_ok()).then(|| {
            Finding::new(
                Warning,
                "isolated-gpus",
                "Slurm has bound this rank to its own GPUs. Where a cgroup hides the other ranks' \
                 GPUs, NCCL fails with \"invalid device ordinal\"",
                "use --gpus-per-node in place of --gpus-per-task, or add --gres-flags=allow-task-sharing",
            )
        })
    }

    /// Ray's workers all have local rank 0, which is right only if each sees one GPU.
    fn shared_first_device(&self) -> Option<Finding> {
        let visible = self.devices.visible_count().filter(|&count| count > 1)?;
        let is_doubtful = self.launcher == Launcher::Env
            && self.local_rank() == Some(0)
            && self.devices.device_override.is_none()
            && self.stated_local_world.is_none_or(|ranks| !self.rank().0.is_multiple_of(ranks))
            && !self.rank().0.is_multiple_of(visible);
        is_doubtful.then(|| {
            let message = format!(
                "rank {} has local rank 0 yet sees {visible} GPUs, so either its node runs fewer ranks \
                 than that, or all its ranks use GPU 0, as Ray's workers do when they see the whole list",
                self.rank()
            );
            let fix = "give each rank its own LOCAL_RANK, or only its own GPU in CUDA_VISIBLE_DEVICES";
            Finding::new(Warning, "local-rank-zero", message, fix)
        })
    }
}

fn hidden_devices(visible: &VisibleDevices) -> Option<Finding> {
    let Some(Truncation::Invalid(entry)) = &visible.truncation else { return None };
    let count = visible.devices().len();
    if count == 0 {
        return None;
    }
    let message = format!(
        "CUDA stops reading CUDA_VISIBLE_DEVICES at {}, and sees {}",
        quoted(entry),
        counted(count as u64, "device")
    );
    let fix = "list only indices, or only UUIDs, separated by commas";
    Some(Finding::new(Warning, "hidden-devices", message, fix))
}

fn mig_device(visible: &VisibleDevices) -> Option<Finding> {
    let [DeviceId::Mig(id)] = visible.devices() else { return None };
    let message =
        format!("this process uses the MIG instance {}, and NCCL does not support MIG", shown(id));
    Some(Finding::new(Warning, "mig-device", message, "use whole GPUs for a job of several ranks"))
}

fn none_visible(visible: &VisibleDevices) -> Finding {
    // People hide every GPU on purpose to run on the CPU, but never by repeating one.
    let (severity, cause): (Severity, _) = match &visible.truncation {
        Some(Truncation::Repeated(id)) => (Error, format!("repeats {}", shown(&id.to_string()))),
        Some(Truncation::Invalid(entry)) if !entry.is_empty() => {
            (Warning, format!("starts with {}", quoted(entry)))
        }
        _ => (Warning, "has no first entry".to_owned()),
    };
    let message = format!("CUDA_VISIBLE_DEVICES {cause}, so CUDA sees no device");
    Finding::new(severity, "no-visible-devices", message, "to use GPUs, list each once or unset it")
}

fn too_few(ranks: u32, devices: u32, source: &str) -> Finding {
    Finding::new(
        Error,
        "too-few-devices",
        format!(
            "at least {ranks} ranks on this node would share {} ({source})",
            counted(devices, "GPU")
        ),
        format!("give the node {ranks} GPUs or start fewer ranks"),
    )
}
