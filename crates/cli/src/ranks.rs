//! Runs a program on every rank: as threads where there is no launcher, and else as this process.

use std::{cmp::Reverse, process::ExitCode, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use meshplan::{
    Backend, CommError, CommErrorKind, Finding, Job, Joined, Launch, Launcher, OpenMesh,
    OpenOptions, Plan, Rank, Rendezvous, Severity, Threads, topo::NcclVersion,
};

use crate::{
    job_args::JobArgs,
    nvls,
    output::{self, Format, Report},
};

#[derive(clap::Args)]
pub struct RankArgs {
    /// What moves the data; auto is threads with no launcher, and else NCCL or MPI if usable
    #[arg(long, value_enum, default_value_t, help_heading = "Ranks")]
    backend: Choice,
    /// How long to wait for the other ranks: to arrive, to open, and in each collective
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds, help_heading = "Ranks")]
    timeout: Duration,
    /// Where the ranks meet: HOST:PORT, file:FOLDER or mpi [default: from the launcher]
    #[arg(long, value_name = "PLACE", help_heading = "Ranks")]
    store: Option<String>,
}

impl RankArgs {
    pub fn wants_no_backend(&self) -> bool {
        self.backend == Choice::None
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Choice {
    #[default]
    Auto,
    Threads,
    Nccl,
    Mpi,
    None,
}

impl Choice {
    pub fn name(self) -> &'static str {
        ["auto", "threads", "nccl", "mpi", "none"][self as usize]
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e7).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("use a number of seconds from 0.001 to 10000000")
}

pub trait Program: Sync {
    type Output: Send;
    /// Whether it warns of the real job's GPUs and model, even where it does not use them itself.
    const JUDGES_THE_JOB: bool = false;

    /// May refuse the plan or put another in its place, before anything opens.
    fn plan(&self, _job: &Job, plan: Plan, _run: &Run) -> Result<Plan> {
        Ok(plan)
    }

    /// One rank's work. A [`CommError`] becomes a finding, and any other error is bad input.
    fn work<B: Backend>(&self, mesh: &OpenMesh<B>, run: &Run) -> Result<Self::Output>;

    /// Every process calls it, and rank 0 prints it. `output` is `None` after a failure, or where
    /// there was no back end.
    fn report(&self, output: Option<Self::Output>, run: &Run) -> (impl Report, Vec<Finding>);
}

/// What is known of the run so far.
pub struct Run {
    /// Never `Auto`.
    pub backend: Choice,
    pub launch: Launch,
    pub plan: Option<Plan>,
    /// The name of each node. In a joined job, only rank 0 has them.
    pub hosts: Vec<String>,
    pub nccl_version: Option<NcclVersion>,
    findings: Vec<Finding>,
    job: Option<Joined>,
}

pub fn run(
    args: &RankArgs,
    job_args: &JobArgs,
    program: &impl Program,
    format: Format,
) -> Result<ExitCode> {
    let mut run = Run::new(args, Launch::from_env()?)?;
    let outcome = run.execute(args, job_args, program);
    let succeeded = outcome.is_ok();
    let output = match outcome.map_err(anyhow::Error::downcast::<CommError>) {
        Ok(output) => output,
        Err(Ok(failure)) if failure.kind() != CommErrorKind::Invalid => {
            run.findings.retain(|finding| finding.code() != NO_DATA);
            run.findings.push(finding_of(&failure));
            None
        }
        Err(Ok(refusal)) => bail!(job_args.reword(&refusal.to_string())),
        Err(Err(refusal)) => return Err(refusal),
    };
    let (report, mut findings) = program.report(output, &run);
    findings.extend(run.findings.iter().cloned());
    findings.sort_by_key(|finding| Reverse(finding.severity()));
    if run.launch.rank() == Rank(0) {
        output::print(&report, &findings, format)?;
    } else if !succeeded {
        findings.retain(|finding| finding.severity() == Severity::Error);
        output::print_aside(&findings);
    }
    // A launcher kills all ranks when one exits with an error, so none goes before rank 0 has printed.
    let _ = run.job.as_ref().filter(|_| succeeded).map(Joined::barrier);
    Ok(output::exit_code(&findings))
}

const NO_DATA: &str = "no-data-moved";

impl Run {
    fn new(args: &RankArgs, launch: Launch) -> Result<Self> {
        let (world, launcher) = (launch.world(), launch.launcher());
        let (plan, job, hosts, findings) = Default::default();
        let mut run =
            Self { backend: args.backend, launch, plan, hosts, nccl_version: None, findings, job };
        let candidates: &[_] = match args.backend {
            Choice::Threads if world > 1 => bail!(
                "`--backend threads` runs all ranks in one process, but {launcher} started {world}; leave out the launcher, or the flag"
            ),
            Choice::Auto if launcher == Launcher::Single => &[Choice::Threads],
            Choice::Auto => &[Choice::Nccl, Choice::Mpi],
            _ => &[args.backend],
        };
        let mut reasons = Vec::new();
        let usable = candidates
            .iter()
            .find(|&&choice| run.probe(choice).map_err(|reason| reasons.push(reason)).is_ok());
        run.backend = usable.copied().unwrap_or(Choice::None);
        if usable.is_none() {
            let message =
                format!("no data moved, since no back end is usable: {}", reasons.join("\n  "));
            let fix = "give every rank a GPU and NCCL, or start a build with MPI under mpirun; `meshplan check --backend none` checks only that the ranks meet and agree";
            run.findings.push(Finding::new(Severity::Error, NO_DATA, message, fix));
        }
        Ok(run)
    }

    fn probe(&mut self, choice: Choice) -> Result<(), String> {
        match choice {
            #[cfg(unix)]
            Choice::Nccl => {
                let version = meshplan::Nccl::new().probe().map_err(|error| error.to_string())?;
                self.nccl_version = Some(version.into());
                self.findings.extend(self.launch.findings());
            }
            #[cfg(not(unix))]
            Choice::Nccl => return Err("NCCL needs Linux".to_owned()),
            Choice::Mpi if !cfg!(feature = "mpi") => {
                return Err("this build has no MPI (the feature `mpi`)".to_owned());
            }
            Choice::Mpi if !self.launch.contact().mpi_can_start => {
                let launcher = self.launch.launcher();
                return Err(format!(
                    "MPI needs mpirun or srun --mpi=pmix, but the launcher is {launcher}"
                ));
            }
            _ => {}
        }
        Ok(())
    }

    fn execute<P: Program>(
        &mut self,
        args: &RankArgs,
        job_args: &JobArgs,
        program: &P,
    ) -> Result<Option<P::Output>> {
        let pretend = self.backend == Choice::Threads
            || self.backend == Choice::None && self.launch.launcher() == Launcher::Single;
        ensure!(
            !pretend || args.store.is_none(),
            "`--store` is for ranks that a launcher started, and these are threads; leave it out, or export RANK and WORLD_SIZE"
        );
        if !pretend {
            let mut rendezvous = Rendezvous::new(self.launch.clone());
            if let Some(place) = &args.store {
                rendezvous = rendezvous.at(place)?;
            }
            self.job = Some(rendezvous.join(args.timeout)?);
        }
        let plan = self.make_plan(job_args, program);
        let plan = plan.inspect_err(|error| {
            self.job.iter().for_each(|job| job.abort(&format!("{error:#}")))
        })?;
        // An estimate of the file's model says nothing of what runs here.
        let applies = |found: &Finding| P::JUDGES_THE_JOB || found.code() == "auto-shard";
        self.findings.extend(job_args.findings_with(&plan, applies));
        self.plan = Some(plan.clone());

        let options = OpenOptions::new()
            .join_deadline(args.timeout)
            .open_deadline(args.timeout)
            .collective_deadline(args.timeout);
        match (self.backend, &self.job) {
            (Choice::Threads, _) => {
                Ok(Threads::run(&plan, &options, |mesh| program.work(mesh, self))?
                    .into_iter()
                    .next())
            }
            #[cfg(unix)]
            (Choice::Nccl, Some(job)) => {
                self.work(job.open(meshplan::Nccl::new(), &plan, &options)?, program)
            }
            #[cfg(feature = "mpi")]
            (Choice::Mpi, Some(job)) => {
                self.work(job.open(meshplan::Mpi::new(), &plan, &options)?, program)
            }
            (_, job) => {
                let agreed = job.iter().try_for_each(|job| job.agree(&plan));
                // Only this rank knows why it is the one without a back end.
                if agreed.as_ref().is_err_and(|error| error.disputed() == Some("backend")) {
                    output::print_aside(&Vec::from_iter(
                        self.findings.iter().find(|it| it.code() == NO_DATA).cloned(),
                    ));
                }
                Ok(agreed.map(|()| None)?)
            }
        }
    }

    fn make_plan<P: Program>(&mut self, job_args: &JobArgs, program: &P) -> Result<Plan> {
        let described = job_args.job()?;
        let plan = match &self.job {
            None => job_args.resolve(&described, None)?,
            Some(job) => {
                let cluster = job.confirm(described.cluster()?)?;
                self.findings.extend(job.findings());
                if job.rank() == Rank(0) {
                    let names = job.hosts()?;
                    let real_node =
                        |node| job.cluster().node_of(cluster.ranks_on(node).next()?).ok();
                    self.hosts = (0..cluster.nodes())
                        .filter_map(|node| names.get(real_node(node)? as usize).cloned())
                        .collect();
                }
                described
                    .plan_on(&cluster)
                    .map_err(|error| anyhow!(job_args.reword(&error.to_string())))?
            }
        };
        if self.job.is_none() {
            let cluster = plan.cluster();
            let name =
                |node| cluster.host(node).map_or_else(|| format!("node{node}"), str::to_owned);
            self.hosts = (0..cluster.nodes().min(1024)).map(name).collect();
        }
        if P::JUDGES_THE_JOB || self.backend == Choice::Nccl {
            let (nccl, topology) = (self.nccl_version, described.topology());
            self.findings.extend(match &self.job {
                Some(job) => job.nvls_finding(nccl, topology),
                None => nvls::finding(&self.launch, &plan, nccl, topology),
            });
        }
        program.plan(&described, plan, self)
    }

    fn work<B: Backend, P: Program>(
        &self,
        mesh: OpenMesh<B>,
        program: &P,
    ) -> Result<Option<P::Output>> {
        let output =
            program.work(&mesh, self).inspect_err(|error| mesh.abort(&format!("{error:#}")))?;
        mesh.close()?;
        Ok(Some(output))
    }
}

fn finding_of(failure: &CommError) -> Finding {
    let at_a_meeting = matches!(failure.operation(), Some("join" | "agree"));
    let code = match failure.kind() {
        CommErrorKind::Timeout if at_a_meeting => "missing-rank",
        CommErrorKind::Timeout => "timeout",
        CommErrorKind::Disagreement | CommErrorKind::Mismatch => "ranks-disagree",
        CommErrorKind::RankFailed => "rank-failed",
        CommErrorKind::ProofFailed => "wrong-data",
        CommErrorKind::Store => "store-failed",
        _ => "backend-failed",
    };
    let deadlines = ["`join_deadline`", "`open_deadline`", "`collective_deadline`"];
    let as_flag = |text: &str| {
        deadlines.iter().fold(text.to_owned(), |text, option| text.replace(option, "`--timeout`"))
    };
    let (cause, fix) = failure.cause_and_fix();
    let (message, fix) =
        (as_flag(&cause), as_flag(fix.unwrap_or("see the output of the ranks named")));
    Finding::new(Severity::Error, code, message, fix)
}
