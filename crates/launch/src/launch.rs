//! The facts that a launcher gave this process.

use mesh::{Finding, Rank, Severity};

use crate::{
    Contact, HostList, LaunchError, Launcher, VisibleDevices, detect, device::DeviceHints,
    slurm::Step, vars::Vars,
};

/// This process's place in its job. What its launcher does not say stays `None`, never a guess.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    pub(crate) launcher: Launcher,
    pub(crate) ignored: Vec<Launcher>,
    pub(crate) place: Place,
    /// `LOCAL_WORLD_SIZE` beside a plain `RANK`. No known launcher set it, so it is used only
    /// for the assumed placement.
    pub(crate) stated_local_world: Option<u32>,
    pub(crate) step: Step,
    /// The host of each rank, as SageMaker or the job lists them.
    pub(crate) listed_hosts: Vec<String>,
    /// Whether this process runs in a Kubernetes pod.
    pub(crate) is_in_pod: bool,
    pub(crate) devices: DeviceHints,
    pub(crate) contact: Contact,
}

/// This process's index and count in the job, on its node, and among the nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub rank: u32,
    pub world: u32,
    pub local_rank: Option<u32>,
    pub local_world: Option<u32>,
    pub node_rank: Option<u32>,
    pub nodes: Option<u32>,
}

impl Launch {
    /// Reads a map of variables. The first [`Launcher`] whose marker is set supplies every fact,
    /// unless `MESHPLAN_LAUNCHER` names one.
    ///
    /// # Errors
    /// A value that is missing, malformed or out of range; `RANK` or `WORLD_SIZE` at odds with
    /// the launcher; or a shell or pod in which the ranks have not been started yet.
    pub fn detect<K: Into<String>, V: Into<String>>(
        vars: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, LaunchError> {
        detect::detect(&Vars::new(vars))
    }

    /// [`detect`](Self::detect) on this process's environment.
    ///
    /// # Errors
    /// As [`detect`](Self::detect).
    pub fn from_env() -> Result<Self, LaunchError> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self::detect(std::env::vars_os().map(|(name, value)| (text(name), text(value))))
    }

    /// The launcher that won.
    pub fn launcher(&self) -> Launcher {
        self.launcher
    }

    /// Other launchers whose variables are set, such as the `srun` around a `torchrun`.
    pub fn ignored(&self) -> &[Launcher] {
        &self.ignored
    }

    /// This process's rank.
    pub fn rank(&self) -> Rank {
        Rank(self.place.rank)
    }

    /// How many ranks the job has.
    pub fn world(&self) -> u32 {
        self.place.world
    }

    /// This process's position among the ranks on its node. For the GPU, use
    /// [`device`](Self::device).
    pub fn local_rank(&self) -> Option<u32> {
        self.place.local_rank
    }

    /// How many ranks this node runs.
    pub fn local_world(&self) -> Option<u32> {
        self.place.local_world
    }

    /// This node's position among the job's nodes.
    pub fn node_rank(&self) -> Option<u32> {
        self.place.node_rank
    }

    /// How many nodes the job has.
    pub fn nodes(&self) -> Option<u32> {
        self.place.nodes
    }

    /// The nodes of a Slurm step, in the order of their node ranks.
    pub fn node_names(&self) -> Option<&HostList> {
        self.step.hosts.as_ref()
    }

    /// Slurm's name for this node.
    pub(crate) fn host(&self) -> Option<String> {
        self.node_names()?.iter().nth(self.node_rank()? as usize)
    }

    /// `CUDA_VISIBLE_DEVICES`, or `None` if it is unset and every device is visible.
    pub fn visible_devices(&self) -> Option<&VisibleDevices> {
        self.devices.visible.as_ref()
    }

    /// How to reach the other ranks, for the rendezvous.
    #[doc(hidden)]
    pub fn contact(&self) -> &Contact {
        &self.contact
    }

    /// Ray's workers and `torchrun --virtual-local-rank` give each rank one GPU and call it local rank 0.
    pub(crate) fn has_virtual_local_rank(&self) -> bool {
        self.local_rank() == Some(0)
            && matches!(self.launcher, Launcher::Torchrun | Launcher::Env)
            && self.devices.visible_count() == Some(1)
    }

    /// Older Kubeflow operators start one process in each pod, and leave the rest to torchrun.
    pub(crate) fn may_count_pods(&self) -> bool {
        self.launcher == Launcher::Env
            && self.is_in_pod
            && self.local_rank().is_none()
            && self.stated_local_world.is_none()
            && self.devices.per_node().is_some()
    }

    fn pod_finding(&self) -> Option<Finding> {
        let gpus = self.devices.per_node().filter(|_| self.may_count_pods())?;
        let message = format!(
            "this is a pod with {gpus} GPUs and no LOCAL_RANK, so RANK and WORLD_SIZE may count pods, \
             and torchrun may be missing"
        );
        let fix =
            "start the program with torchrun, or export LOCAL_RANK if they do count processes";
        Some(Finding::new(Severity::Warning, "rank-may-count-pods", message, fix))
    }

    /// What was ignored, and what is doubtful or wrong about the devices.
    pub fn findings(&self) -> Vec<Finding> {
        let ignored = self.ignored.iter().map(|other| {
            Finding::new(
                Severity::Note,
                "ignored-launcher",
                format!("the variables of {other} are set too, and those of {} won", self.launcher),
                format!("if {other} started this very process, set MESHPLAN_LAUNCHER={other}"),
            )
        });
        self.device_findings().into_iter().chain(self.pod_finding()).chain(ignored).collect()
    }
}
