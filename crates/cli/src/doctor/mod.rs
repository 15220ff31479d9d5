//! `meshplan doctor`.

mod json;
mod text;

use std::{
    io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow, ensure};
use meshplan::{
    Axis, Job, MAX_RANKS, Plan, Scope, draw,
    text::quoted,
    topo::{Diagnosis, Evidence, NcclVersion, Rings, Settings},
};
use serde::Serialize;

use crate::{
    job_args::{DegreeArgs, as_flags},
    output::{self, Format, Report},
    plan::{check_target, deliver},
};

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// NCCL's topology or graph XML, NCCL_DEBUG=INFO logs, `nvidia-smi topo -m` or nccl-tests'
    /// output, in any order; - is standard input [default: this machine]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// How many such nodes the job runs on [default: what the files show, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_RANKS)))]
    nodes: Option<u32>,
    /// The version of NCCL [default: what the files show, else the newest]
    #[arg(long, value_name = "VERSION")]
    nccl: Option<NcclVersion>,
    /// A variable of NCCL's, or CUDA_VISIBLE_DEVICES; repeats, and VAR= unsets one that a log shows
    #[arg(long, value_name = "VAR=VALUE")]
    set: Vec<String>,
    /// Whether the driver allows P2P [default: yes, except on GeForce cards]
    #[arg(long, value_name = "yes|no", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    driver_p2p: Option<bool>,
    /// Also print the PCI tree and the type of every path
    #[arg(long)]
    paths: bool,
    /// Write a page with the PCI tree and its bottleneck; - prints it instead of the report
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// A job file or saved plan whose axes to judge [default: hybrid sharding]
    #[arg(long, value_name = "FILE", help_heading = "Mesh")]
    plan: Option<PathBuf>,
    #[command(flatten)]
    degrees: DegreeArgs,
}

const EXAMPLES: &str = "\
To get the files, run the job with
  NCCL_TOPO_DUMP_FILE=topo.xml NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,ENV,GRAPH,NET

Examples:
  meshplan doctor topo.xml --nodes 2 --html node.html
  meshplan doctor topo.xml job.log all_reduce.txt --tp 4
  meshplan doctor topo.xml --nccl 2.26.2 --set CUDA_VISIBLE_DEVICES=1,2,3,4,5,6,7,0
  nvidia-smi topo -m | meshplan doctor -";

struct DoctorReport {
    evidence: Evidence,
    diagnosis: Diagnosis,
    axes: Vec<AxisRings>,
    shows_paths: bool,
}

struct AxisRings {
    axis: Axis,
    scope: Scope,
    rings: Option<Rings>,
}

pub fn run(args: &Args, format: Format) -> Result<ExitCode> {
    args.html.as_deref().map(check_target).transpose()?;
    let (settings, job) = (args.settings()?, args.job()?);
    let evidence = args.evidence()?;
    let mut diagnosis = evidence.diagnose(&settings, args.nodes)?;
    let plan = match job {
        Some(job) => Some(plan_for(&job, &diagnosis).map_err(|error| args.reword(&error))?),
        None => plan_for(&Job::default(), &diagnosis).ok(),
    };
    let planned_nodes = plan.as_ref().map(|plan| plan.cluster().nodes());
    if let Some(planned) = planned_nodes.filter(|&planned| planned != diagnosis.nodes()) {
        ensure!(args.nodes.is_none(), "`--nodes` differs from the plan's {planned}; leave it out");
        diagnosis = evidence.diagnose(&settings, planned_nodes)?;
    }
    if let Some(path) = &args.html
        && deliver(path, &draw::diagnosis_html(&evidence, &diagnosis, plan.as_ref()))?
    {
        output::print_aside(diagnosis.findings());
        return Ok(output::exit_code(diagnosis.findings()));
    }
    let axes = plan.map(|plan| axes(&plan, &diagnosis)).unwrap_or_default();
    let report = DoctorReport { evidence, diagnosis, axes, shows_paths: args.paths };
    output::print(&report, report.diagnosis.findings(), format)
}

impl Args {
    fn settings(&self) -> Result<Settings> {
        let mut settings = self.nccl.into_iter().fold(Settings::default(), Settings::nccl);
        settings = self.driver_p2p.into_iter().fold(settings, Settings::driver_p2p);
        self.set.iter().try_fold(settings, |settings, entry| {
            let missing = || format!("`--set` is {}; write VAR=VALUE", quoted(entry));
            let (name, value) = entry.split_once('=').with_context(missing)?;
            Ok(settings.set(name.trim(), value)?)
        })
    }

    fn evidence(&self) -> Result<Evidence> {
        if self.files.is_empty() {
            return Ok(Evidence::this_machine());
        }
        let mut evidence = Evidence::default();
        for file in &self.files {
            if file == Path::new("-") {
                evidence.read("standard input", io::stdin().lock())?;
            } else {
                evidence.load(file)?;
            }
        }
        Ok(evidence)
    }

    fn reword(&self, error: &anyhow::Error) -> anyhow::Error {
        let flags = self.degrees.settings().map(|(key, value)| (key, value.is_some()));
        anyhow!(as_flags(&format!("{error:#}"), self.plan.is_some(), flags))
    }

    /// The job that was asked for, if any was.
    fn job(&self) -> Result<Option<Job>> {
        let mut job = self.plan.as_ref().map(Job::load).transpose()?;
        for (key, value) in self.degrees.settings() {
            if let Some(value) = value {
                let set = job.get_or_insert_default().set(key, value);
                set.map_err(|error| self.reword(&error.into()))?;
            }
        }
        Ok(job)
    }
}

/// The job on the nodes that were diagnosed.
fn plan_for(job: &Job, diagnosis: &Diagnosis) -> Result<Plan> {
    let node = diagnosis.topology().filter(|node| node.devices_per_node() > 0);
    let node = node
        .context("a plan needs a file that shows the node's GPUs, such as NCCL's topology dump")?;
    let mut cluster = job.cluster()?;
    if cluster.stated("world").or(cluster.stated("nodes")).is_none() && !cluster.has_table() {
        cluster = cluster.nodes(diagnosis.nodes());
    }
    let plan = match cluster.stated("devices_per_node") {
        _ if job.is_saved_plan() => job.plan()?,
        Some(devices) if devices != node.devices_per_node() => job.plan_on(&cluster.build()?)?,
        _ => job.plan_on(&node.describe(cluster).build()?)?,
    };
    let (ranks, gpus) = (plan.cluster().ranks_on(0).len(), node.devices_per_node());
    ensure!(
        ranks <= gpus as usize,
        "the plan runs {ranks} ranks on a node, but {} shows {gpus} GPUs",
        node.source().file()
    );
    Ok(plan)
}

/// The axes that communicate, and the views with a communicator of their own.
fn axes(plan: &Plan, diagnosis: &Diagnosis) -> Vec<AxisRings> {
    let mut axes: Vec<&Axis> = plan.mesh().axes().iter().filter(|axis| axis.size() > 1).collect();
    for view in plan.views() {
        let is_new = axes.iter().all(|axis| axis.group_name() != view.group_name());
        if is_new && plan.communicator_of(view) > Some(0) {
            axes.push(view);
        }
    }
    let cluster = plan.cluster();
    let judge = |axis: &Axis| AxisRings {
        axis: axis.clone(),
        scope: cluster.scope(axis),
        rings: diagnosis.axis_rings(cluster, axis),
    };
    axes.into_iter().map(judge).collect()
}

impl Report for DoctorReport {
    fn text(&self) -> String {
        text::render(self)
    }

    fn json(&self) -> impl Serialize {
        json::report(self)
    }
}
