//! The report of `meshplan plan`.

use launch::{DeviceId, Launch};
use mesh::{Finding, Plan, Rank, Severity};
use schemars::JsonSchema;
use serde::Serialize;
use topo::{NcclVersion, Settings, Topology, nvls_rank_order};
use util::{key, message};

use super::{
    Report, ReportError,
    plan_fields::{Listed, PlanFields},
    resolve, with_usual_devices,
};
use crate::{Job, JobError};

/// [`GroupListing::Auto`] lists no groups above this many ranks.
const MAX_RANKS_LISTED: u32 = 4096;

/// Which groups the JSON of a plan lists. The plan itself always has them all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupListing {
    /// Those of the [chosen rank](PlanOptions::rank). Without one, all groups of up to 4,096 ranks.
    #[default]
    Auto,
    /// Every group, however many ranks there are.
    All,
    /// No groups.
    None,
}

/// The options of [`plan`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PlanOptions {
    launch: Option<Launch>,
    nccl: Option<NcclVersion>,
    rank: Option<Rank>,
    groups: GroupListing,
}

impl PlanOptions {
    /// The job's own cluster, seen from no rank in particular.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the cluster and the rank from a launcher.
    pub fn launch(self, launch: impl Into<Option<Launch>>) -> Self {
        Self { launch: launch.into(), ..self }
    }

    /// The version of NCCL, for the check of the launch's device order. The default is the newest.
    pub fn nccl(self, version: impl Into<Option<NcclVersion>>) -> Self {
        Self { nccl: version.into(), ..self }
    }

    /// The rank whose groups to show, in place of the launch's.
    pub fn rank(self, rank: impl Into<Option<Rank>>) -> Self {
        Self { rank: rank.into(), ..self }
    }

    /// Which groups the JSON lists.
    pub fn groups(self, groups: GroupListing) -> Self {
        Self { groups, ..self }
    }
}

/// Which ranks form which groups. A saved plan is not this, but a job file.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct PlanSummary {
    #[serde(skip)]
    job: Job,
    #[serde(skip)]
    plan: Plan,
    #[serde(skip)]
    rank: Option<Rank>,
    #[serde(flatten)]
    fields: PlanFields,
}

impl PlanSummary {
    /// The plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The rank that was chosen, or else the launch's.
    pub fn rank(&self) -> Option<Rank> {
        self.rank
    }

    /// The plan in the form that is saved, with the job's other tables.
    ///
    /// # Errors
    /// As [`Job::pinned_to`].
    pub fn saved_plan(&self) -> Result<Job, JobError> {
        self.job.pinned_to(&self.plan)
    }
}

/// Lays out the mesh of `job`. Where nothing gives the ranks per node, it assumes 8 devices on each
/// node and says so in a finding.
///
/// # Errors
/// The job cannot be planned, or has no such rank.
pub fn plan(job: &Job, options: &PlanOptions) -> Result<Report<PlanSummary>, ReportError> {
    let job = with_usual_devices(job);
    let launch = options.launch.as_ref();
    let (plan, mut findings) = resolve(&job, launch)?;
    if let Some(launch) = launch {
        findings.extend(nvls_finding(launch, &plan, options.nccl, job.topology()));
    }
    let listed = match (options.groups, options.rank) {
        (GroupListing::All, _) => Listed::All,
        (GroupListing::None, _) => Listed::Nothing,
        (GroupListing::Auto, Some(rank)) => Listed::OfRank(rank),
        (GroupListing::Auto, None) if plan.cluster().world() <= MAX_RANKS_LISTED => Listed::All,
        (GroupListing::Auto, None) => {
            findings.push(groups_omitted());
            Listed::Nothing
        }
    };
    let rank = options.rank.or(launch.map(Launch::rank));
    let fields = PlanFields::new(&plan, rank, launch, listed)?;
    Ok(Report::new(PlanSummary { job, plan, rank, fields }, findings))
}

fn groups_omitted() -> Finding {
    Finding::new(
        Severity::Note,
        "groups-omitted",
        format!("the JSON lists no groups above {MAX_RANKS_LISTED} ranks"),
        message!("add {} for one rank's groups, or {} for all", key("rank"), key("groups")),
    )
}

/// `nvls-rank-order` for the GPUs of the launch's node. Their order is known only where
/// `CUDA_VISIBLE_DEVICES` lists them by index.
pub(crate) fn nvls_finding(
    launch: &Launch,
    plan: &Plan,
    nccl: Option<NcclVersion>,
    topology: Option<&Topology>,
) -> Option<Finding> {
    let node = plan.cluster().node_of(launch.rank()).ok()?;
    let local_world = plan.cluster().ranks_on(node).len();
    let in_use = launch.visible_devices()?.devices().get(..local_world)?;
    let indices: Vec<u32> = in_use.iter().map(DeviceId::index).collect::<Option<_>>()?;
    let mut settings = Settings::from_env();
    if let Some(version) = nccl {
        settings = settings.nccl(version);
    }
    nvls_rank_order(&settings, &indices, topology)
}
