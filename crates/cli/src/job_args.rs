//! The flags that describe a job, shared by the subcommands that need a plan.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use anyhow::{Result, anyhow, ensure};
use meshplan::{Finding, Job, Launch, Plan};

/// The one assumption that the command makes and the library does not.
const USUAL_DEVICES_PER_NODE: u32 = 8;

// Values stay text here, so that a flag and its key in a file are checked by the same code.
#[derive(Default, clap::Args)]
pub struct JobArgs {
    /// A job file or saved plan in TOML or JSON, or - for standard input; flags override its keys
    #[arg(value_name = "FILE")]
    pub file: Option<PathBuf>,

    /// The number of ranks
    #[arg(long, value_name = "N", help_heading = "Cluster")]
    world: Option<String>,
    /// The number of nodes
    #[arg(long, value_name = "N", help_heading = "Cluster")]
    nodes: Option<String>,
    /// The GPUs in each node [assumed to be 8 if nothing else gives the ranks per node]
    #[arg(long, value_name = "N", help_heading = "Cluster", visible_alias = "gpus-per-node")]
    devices_per_node: Option<String>,
    /// The ranks on each node
    #[arg(long, value_name = "N", help_heading = "Cluster")]
    ranks_per_node: Option<String>,
    /// One host for each rank, such as a,b,a,b or 'gpu[1-4]*8'
    #[arg(long, value_name = "LIST", help_heading = "Cluster")]
    hosts: Option<String>,
    /// How many nodes share one NVLink domain
    #[arg(long, value_name = "N", help_heading = "Cluster")]
    nodes_per_domain: Option<String>,
    /// NCCL's topology XML or the output of `nvidia-smi topo -m`, for the devices and NVLink islands of a node
    #[arg(long, value_name = "FILE", help_heading = "Cluster")]
    topology: Option<String>,

    #[command(flatten)]
    degrees: DegreeArgs,
    /// The order of the standard axes, outermost first, such as dp,pp,tp
    #[arg(long, value_name = "AXES", help_heading = "Mesh")]
    order: Option<String>,
    /// The order as Megatron writes it, fastest first, such as tp-pp-dp
    #[arg(long, value_name = "STRING", help_heading = "Mesh", conflicts_with = "order")]
    megatron_order: Option<String>,
    /// Axes of your own in place of a strategy, such as data=_,model=4 (_ infers a size)
    #[arg(long, value_name = "NAME=SIZE,…", help_heading = "Mesh")]
    pub mesh: Option<String>,
    /// Views that need a communicator of their own, such as loss
    #[arg(long, value_name = "VIEWS", help_heading = "Mesh")]
    communicators: Option<String>,

    /// The job that [`job`](Self::job) read, which has findings of its own about a plan.
    #[arg(skip)]
    read: OnceLock<Job>,
}

// The strategy and its degrees, which `doctor` takes too.
#[derive(Default, clap::Args)]
pub struct DegreeArgs {
    /// hybrid (the default), full, zero2, hybrid-zero2, zero1 or replicate; also hsdp, fsdp, ddp, …
    #[arg(long, value_name = "NAME", help_heading = "Mesh")]
    strategy: Option<String>,
    /// The ranks that share one copy of the state, or auto to estimate the best [hybrid default: what cp and tp leave of a node]
    #[arg(long, value_name = "N", help_heading = "Mesh")]
    shard: Option<String>,
    /// The number of copies of the state
    #[arg(long, value_name = "N", help_heading = "Mesh")]
    replicate: Option<String>,
    /// Pipeline stages
    #[arg(long, value_name = "N", help_heading = "Mesh")]
    pp: Option<String>,
    /// Context-parallel degree
    #[arg(long, value_name = "N", help_heading = "Mesh")]
    cp: Option<String>,
    /// Tensor-parallel degree
    #[arg(long, value_name = "N", help_heading = "Mesh")]
    tp: Option<String>,
    /// Expert-parallel degree, carved from shard × cp × tp
    #[arg(long, value_name = "N", help_heading = "Mesh")]
    ep: Option<String>,
}

impl DegreeArgs {
    /// Each job-file key, and its flag's value.
    pub fn settings(&self) -> [(&'static str, &Option<String>); 7] {
        [
            ("strategy", &self.strategy),
            ("shard", &self.shard),
            ("replicate", &self.replicate),
            ("pp", &self.pp),
            ("cp", &self.cp),
            ("tp", &self.tp),
            ("ep", &self.ep),
        ]
    }
}

impl JobArgs {
    pub fn one_rank() -> Self {
        Self { world: Some("1".to_owned()), nodes: Some("1".to_owned()), ..Self::default() }
    }

    /// Each job-file key that has a flag, and the flag's value.
    fn settings(&self) -> impl Iterator<Item = (&'static str, &Option<String>)> {
        [
            ("world", &self.world),
            ("nodes", &self.nodes),
            ("devices_per_node", &self.devices_per_node),
            ("ranks_per_node", &self.ranks_per_node),
            ("hosts", &self.hosts),
            ("nodes_per_domain", &self.nodes_per_domain),
            ("topology", &self.topology),
            ("order", &self.order),
            ("megatron_order", &self.megatron_order),
            ("axes", &self.mesh),
            ("communicators", &self.communicators),
        ]
        .into_iter()
        .chain(self.degrees.settings())
    }

    pub fn job(&self) -> Result<Job> {
        let mut job = match self.file.as_deref() {
            None => Job::default(),
            Some(path) if path == Path::new("-") => {
                Job::read("standard input", io::stdin().lock())?
            }
            Some(path) => Job::load(path)?,
        };
        for (key, value) in self.settings() {
            if let Some(value) = value {
                job.set(key, value).map_err(|error| anyhow!(self.reword(&error.to_string())))?;
            }
        }
        job.assume_devices_per_node(USUAL_DEVICES_PER_NODE);
        let _ = self.read.set(job.clone());
        Ok(job)
    }

    /// Refuses to let `flag` replace the file being read, or one that is no earlier `kind`. In
    /// `--save job.toml`, the output's name may have been left out.
    pub fn check_output(
        &self,
        flag: &str,
        path: &Path,
        kind: &str,
        is_of_kind: fn(&Path) -> bool,
    ) -> Result<()> {
        if path == Path::new("-") {
            return Ok(());
        }
        let real = |path: &Path| fs::canonicalize(path).ok();
        ensure!(
            self.file.as_deref().and_then(real).is_none_or(|input| Some(input) != real(path)),
            "`{flag}` would overwrite {}, the file being read; choose another name",
            path.display()
        );
        let has_content = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0);
        ensure!(
            !has_content || is_of_kind(path),
            "`{flag}` would overwrite {path:?}, which is no {kind}; choose another name, or remove it first"
        );
        Ok(())
    }

    /// Whether anything but `--mesh` was given.
    pub fn describes_a_job(&self) -> bool {
        self.file.is_some() || self.settings().any(|(key, value)| key != "axes" && value.is_some())
    }

    pub fn resolve(&self, job: &Job, launch: Option<&Launch>) -> Result<Plan> {
        let plan = launch.map_or_else(|| job.plan(), |launch| job.plan_under(launch));
        plan.map_err(|error| anyhow!(self.reword(&error.to_string())))
    }

    pub fn findings(&self, plan: &Plan) -> Vec<Finding> {
        self.findings_with(plan, |_| true)
    }

    /// The plan's findings, and those of the job's other keys that `apply`.
    pub fn findings_with(&self, plan: &Plan, apply: fn(&Finding) -> bool) -> Vec<Finding> {
        let reworded = |found: Finding| {
            Finding::new(found.severity(), found.code(), found.message(), self.reword(found.fix()))
        };
        let of_job = self.read.get().into_iter().flat_map(|job| job.findings(plan));
        plan.findings().into_iter().chain(of_job.filter(apply)).map(reworded).collect()
    }

    pub fn reword(&self, message: &str) -> String {
        let flags = self.settings().map(|(key, value)| (key, value.is_some()));
        as_flags(message, self.file.is_some(), flags)
    }
}

/// The library speaks of job-file keys. Those that no file can have set are spelt as flags instead.
/// `flags` has each key, and whether its flag was given.
pub fn as_flags<'a>(
    message: &str,
    has_file: bool,
    flags: impl IntoIterator<Item = (&'a str, bool)>,
) -> String {
    let keys = flags.into_iter().filter(|&(_, is_given)| is_given || !has_file).map(|(key, _)| key);
    keys.fold(message.to_owned(), |message, key| {
        let flag = if key == "axes" { "mesh".to_owned() } else { key.replace('_', "-") };
        let message = message.replace(&format!("`{key}`"), &format!("`--{flag}`"));
        let setting = format!("`{key} = ");
        let mut parts = message.split(&setting);
        let start = parts.next().unwrap_or_default().to_owned();
        parts.fold(start, |message, rest| {
            let (value, rest) = rest.split_once('`').unwrap_or((rest, ""));
            format!("{message}`--{flag} {}`{rest}", value.trim_matches('"'))
        })
    })
}
