//! `meshplan axes`.

mod report;

use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use meshplan::{
    AxisMap, Finding, Mesh, Rank, Reshard, Rules, Severity, Sharding, Spec,
    text::{axis_sizes, quoted},
};
use report::AxesReport;

use crate::{
    job_args::JobArgs,
    output::{self, Format},
    plan::rank,
};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, after_help = EXAMPLES)]
pub struct Args {
    /// A rule; repeat it in order of priority. An empty right side replicates
    #[arg(long = "rule", value_name = "LOGICAL=AXIS[+AXIS]")]
    rules: Vec<String>,
    /// Leave out the rules of the job file or strategy, which otherwise follow those of --rule
    #[arg(long)]
    no_default_rules: bool,
    /// Mesh axes that the code already handles by hand
    #[arg(long, value_name = "AXES", value_delimiter = ',')]
    manual: Vec<String>,
    /// The logical name of each dim of a tensor, with _ for none
    #[arg(long, value_name = "NAMES")]
    names: Option<String>,
    /// The tensor's shape, to show each rank's shard
    #[arg(long, value_name = "SIZES")]
    shape: Option<String>,
    /// Refuse a name that no rule settles
    #[arg(long)]
    strict: bool,
    /// Refuse sizes that do not divide evenly
    #[arg(long, requires = "shape")]
    exact: bool,
    /// Show only this rank's shard
    #[arg(long, value_name = "R", value_parser = rank, requires = "shape")]
    rank: Option<Rank>,
    /// Mesh axes over which the tensor is a partial sum
    #[arg(long, value_name = "AXES", value_delimiter = ',')]
    partial: Vec<String>,
    /// Show the steps to this spec: each dim's mesh axes, such as a+b,_
    #[arg(long, value_name = "SPEC", requires = "shape")]
    to: Option<String>,
    /// The size of an element, for the bytes of those steps
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..))]
    element_bytes: u8,
    #[command(flatten)]
    job: JobArgs,
}

const EXAMPLES: &str = "\
--mesh alone gives a mesh with no cluster. With a job file or a cluster, the mesh is that of
`meshplan plan`, and the file's or the strategy's rules follow those of --rule.

Examples:
  meshplan axes --mesh data=2,model=4 --rule batch=data --rule embed=model --names batch,_,embed --shape 8,128,10
  meshplan axes --nodes 2 --devices-per-node 8 --tp 2 --names embed,mlp --shape 4096,14336 --to _,tp";

/// The entries of a list, none if it is empty.
fn entries(list: &str, separator: char) -> impl Iterator<Item = &str> {
    list.split(separator).map(str::trim).filter(move |_| !list.trim().is_empty())
}

pub fn run(args: &Args, format: Format) -> Result<ExitCode> {
    let (mesh, rules, mut found) = mesh_and_rules(args)?;
    // Of a plan's findings, only the warnings bear on the mesh that is shown here.
    found.retain(|finding| finding.severity() > Severity::Note);
    let manual = args.manual.iter().map(|axis| axis.trim());
    let map = AxisMap::builder()
        .mesh(mesh.as_ref())
        .manual(manual)
        .rules(&rules)
        .strict(args.strict)
        .build()?;

    let shape = args.shape.as_deref().map(parse_shape).transpose()?;
    let mut names: Vec<Option<&str>> = entries(args.names.as_deref().unwrap_or(""), ',')
        .map(|name| Some(name).filter(|&name| name != "_"))
        .collect();
    if let Some(dim) = names.iter().position(|&name| name == Some("")) {
        bail!("the name of dim {dim} is empty; write _ for a dim with no name");
    }
    names.resize(names.len().max(shape.as_ref().map_or(0, Vec::len)), None);
    let spec = map.spec(names.iter().copied())?.with_partial(&args.partial)?;

    let lay_out = |spec: &Spec, shape: &[usize]| {
        if args.exact { Sharding::exact(spec, shape) } else { Sharding::new(spec, shape) }
    };
    let sharding = shape.map(|shape| lay_out(&spec, &shape)).transpose()?;
    let reshard = sharding.as_ref().zip(args.to.as_deref()).map(|(source, target)| {
        let dims = entries(target, ',').map(|axes| entries(axes, '+').filter(|&axis| axis != "_"));
        Reshard::new(source, &lay_out(&Spec::new(spec.mesh(), dims)?, source.shape())?)
    });
    let report = AxesReport {
        decisions: map.explain(names.iter().copied())?,
        constraint: map.constraint(names.iter().copied())?,
        has_manual_axes: !args.manual.is_empty(),
        reshard: reshard.transpose().context("`--to`")?,
        element_bytes: args.element_bytes.into(),
        rank: args.rank.map(|rank| spec.mesh().coord_of(rank).map(|_| rank)).transpose()?,
        sharding,
        spec,
        map,
    };
    found.extend(findings(&report));
    output::print(&report, &found, format)
}

fn mesh_and_rules(args: &Args) -> Result<(Option<Mesh>, Rules, Vec<Finding>)> {
    let given = args.rules.iter().try_fold(Rules::new(), |rules, rule| {
        let (logical, axes) = rule.split_once('=').filter(|(logical, _)| !["", "_"].contains(&logical.trim())).ok_or_else(|| {
            anyhow!("the rule {} is not LOGICAL=AXIS; write it like embed=a+b, or embed= to replicate", quoted(rule))
        })?;
        anyhow::Ok(rules.rule(logical.trim(), entries(axes, '+')))
    })?;
    if args.job.describes_a_job() {
        let job = args.job.job()?;
        let plan = args.job.resolve(&job, None)?;
        return Ok((
            Some(plan.mesh().clone()),
            if args.no_default_rules { given } else { given.then(&job.rules(&plan)?) },
            args.job.findings(&plan),
        ));
    }
    let Some(axes) = args.job.mesh.as_deref() else { return Ok((None, given, Vec::new())) };
    let sized = |(name, size): (String, Option<u32>)| match size {
        Some(size) => Ok((name, size)),
        None => Err(anyhow!(
            "nothing gives the size of axis {}; give it one, or describe the cluster too",
            quoted(&name)
        )),
    };
    let axes = if axes.trim().is_empty() {
        Vec::new()
    } else {
        axis_sizes(axes).map_err(|problem| anyhow!(problem))?
    };
    Ok((
        Some(Mesh::new(axes.into_iter().map(sized).collect::<Result<Vec<_>>>()?)?),
        given,
        Vec::new(),
    ))
}

fn parse_shape(shape: &str) -> Result<Vec<usize>> {
    let size = |(dim, size): (usize, &str)| {
        size.parse().map_err(|_| {
            anyhow!(
                "dim {dim} of `--shape` is {}; use whole numbers from 0, separated by commas",
                quoted(size)
            )
        })
    };
    entries(shape, ',').enumerate().map(size).collect()
}

fn findings(report: &AxesReport) -> Vec<Finding> {
    let unsettled = report
        .decisions
        .iter()
        .enumerate()
        .filter(|(_, decision)| decision.winner().is_none() && !report.map.is_empty());
    let mut findings = Vec::from_iter(unsettled.filter_map(|(dim, decision)| {
        let message =
            format!("dim {dim} ({}) is replicated: {decision}", quoted(decision.logical()?));
        let (code, fix) = match decision.verdicts() {
            [] => ("unknown-logical-axis", "add a rule for it, even one that replicates"),
            _ => ("lost-claim", "add a rule with other axes, or one that replicates"),
        };
        Some(Finding::new(Severity::Note, code, message, fix))
    }));
    if report.reshard.as_ref().is_some_and(|reshard| !reshard.is_cheapest()) {
        let message = "too many axes move to search every way, so these steps may send more than needed, through larger shards";
        findings.push(Finding::new(
            Severity::Note,
            "reshard-not-searched",
            message,
            "reshard a few axes at a time",
        ));
    }
    findings
}
