//! The report of `meshplan check`.

use comm::{Backend, OpenMesh};
use mesh::{Finding, Plan};
use schemars::JsonSchema;
use serde::Serialize;
use util::{key, message, setting, text::bytes};

use super::{
    FORMAT, ReportError,
    check_fields::{AxisFields, CheckFields, ClusterFields, GroupFields, TimingFields},
    fields::Name,
};
use crate::{
    AxisCheck, Check, CheckReport, GroupCheck, Job, JobError, Timing,
    driver::{BackendChoice, Driver, Outcome, Program, RunInfo},
    shown,
};

/// What the buffers of all ranks may take where they share one process.
const MAX_BYTES_ON_THREADS: u64 = 8 << 30;
/// A rank holds an input, an output and a copy on the host.
const BUFFERS_PER_RANK: u64 = 3;

/// The options of [`check`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CheckOptions {
    sizes: Vec<u64>,
    min_busbw_gb_s: Option<f64>,
}

impl CheckOptions {
    /// With sizes that suit the back end, and no least bandwidth.
    pub fn new() -> Self {
        Self::default()
    }

    /// As [`Check::sizes`]. With none, they are 1 MiB and 128 MiB on NCCL, 64 KiB and 4 MiB on MPI,
    /// and 16 KiB and 256 KiB on threads.
    pub fn sizes(self, bytes: impl IntoIterator<Item = u64>) -> Self {
        Self { sizes: bytes.into_iter().collect(), ..self }
    }

    /// As [`Check::min_busbw_gb_s`].
    pub fn min_busbw_gb_s(self, gb_s: impl Into<Option<f64>>) -> Self {
        Self { min_busbw_gb_s: gb_s.into(), ..self }
    }

    fn sizes_on(&self, backend: BackendChoice) -> Vec<u64> {
        match backend {
            _ if !self.sizes.is_empty() => self.sizes.clone(),
            BackendChoice::Threads => vec![16 << 10, 256 << 10],
            BackendChoice::Mpi => vec![64 << 10, 4 << 20],
            _ => vec![1 << 20, 128 << 20],
        }
    }

    fn check_memory_of_threads(&self, world: u32) -> Result<(), ReportError> {
        let Some(&largest) = self.sizes.iter().max() else { return Ok(()) };
        let needed = BUFFERS_PER_RANK * largest * u64::from(world);
        if needed <= MAX_BYTES_ON_THREADS {
            return Ok(());
        }
        let cause = format!(
            "{world} threads would need {} for a size of {}, and may take {}",
            bytes(needed),
            bytes(largest),
            bytes(MAX_BYTES_ON_THREADS)
        );
        Err(ReportError::invalid(cause, message!("lower {}", key("sizes"))))
    }
}

/// Whether each group moves the right data, and how fast.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct CheckSummary {
    #[serde(skip)]
    run: RunInfo,
    #[serde(skip)]
    results: Option<CheckReport>,
    #[serde(flatten)]
    fields: CheckFields,
}

impl CheckSummary {
    /// The back end, the plan and the hosts.
    pub fn run(&self) -> &RunInfo {
        &self.run
    }

    /// The mesh's axes, then the views that were checked. There are none if the run had no plan.
    pub fn axes(&self) -> &[AxisCheck] {
        self.results.as_ref().map_or(&[], CheckReport::axes)
    }
}

/// Joins the job, and runs a [`Check`] on its mesh. Every process of the job must call it.
///
/// # Errors
/// As [`Driver::run`]; or the options do not suit the back end.
pub fn check(
    driver: &Driver,
    load_job: impl FnOnce() -> Result<Job, JobError>,
    options: &CheckOptions,
) -> Result<Outcome<CheckSummary>, ReportError> {
    driver.run(load_job, Preflight { driver, options, check: Check::new() })
}

struct Preflight<'a> {
    driver: &'a Driver,
    options: &'a CheckOptions,
    /// Set up in `prepare`, once the back end is known.
    check: Check,
}

impl Program for Preflight<'_> {
    type Output = CheckReport;
    type Summary = CheckSummary;
    const IS_PREFLIGHT: bool = true;

    fn prepare(&mut self, _: &Job, plan: Plan, run: &RunInfo) -> Result<Plan, ReportError> {
        let mut check = Check::new().sizes(self.options.sizes_on(run.backend()))?;
        if let Some(gb_s) = self.options.min_busbw_gb_s {
            if self.driver.moves_no_data() {
                let cause = message!(
                    "{} cannot be checked with {}, which moves no data",
                    key("min_busbw_gb_s"),
                    setting("backend", BackendChoice::None)
                );
                return Err(ReportError::invalid(cause, "leave one out"));
            }
            check = check.min_busbw_gb_s(gb_s);
        }
        if run.backend() == BackendChoice::Threads {
            self.options.check_memory_of_threads(plan.cluster().world())?;
            // Groups of threads differ in speed only by the luck of the scheduler.
            check = check.slow_below(0.0);
        }
        self.check = check;
        Ok(plan)
    }

    fn work<B: Backend>(&self, mesh: &OpenMesh<B>) -> Result<CheckReport, ReportError> {
        Ok(self.check.run(mesh)?)
    }

    fn summarize(self, output: Option<CheckReport>, run: RunInfo) -> (CheckSummary, Vec<Finding>) {
        let results = output.or_else(|| run.plan().map(|plan| self.check.not_run(plan)));
        let findings = results.iter().flat_map(|it| it.findings(run.hosts())).collect();
        let fields = fields(&run, results.as_ref().map_or(&[], CheckReport::axes));
        (CheckSummary { run, results, fields }, findings)
    }
}

fn fields(run: &RunInfo, axes: &[AxisCheck]) -> CheckFields {
    let timing = |timing: &Timing| TimingFields {
        collective: timing.collective(),
        bytes: timing.bytes(),
        seconds: timing.seconds(),
        busbw_gb_s: timing.busbw_gb_s(),
    };
    let group = |group: &GroupCheck| GroupFields {
        ranks: group.ranks().iter().map(|rank| rank.0).collect(),
        hosts: group.hosts(run.hosts()).map(str::to_owned).collect(),
        verified: group.verified(),
        busbw_gb_s: group.busbw_gb_s(),
        timings: group.timings().iter().map(timing).collect(),
    };
    let axis = |axis: &AxisCheck| AxisFields {
        name: axis.name().to_owned(),
        size: axis.size(),
        scope: Name(axis.scope()),
        is_view: run.plan().is_some_and(|plan| shown::is_view(plan, axis.name())),
        verified: axis.verified(),
        busbw_gb_s: axis.busbw_gb_s(),
        groups: axis.groups().iter().map(group).collect(),
    };
    CheckFields {
        format: FORMAT,
        backend: Name(run.backend()),
        launcher: Name(run.launch().launcher()),
        nccl_version: run.nccl_version().map(|version| version.to_string()),
        fingerprint: run.plan().map(|plan| plan.fingerprint().to_string()),
        cluster: run.plan().map(|plan| ClusterFields {
            world: plan.cluster().world(),
            nodes: plan.cluster().nodes(),
            hosts: run.hosts().to_vec(),
        }),
        axes: axes.iter().map(axis).collect(),
    }
}
