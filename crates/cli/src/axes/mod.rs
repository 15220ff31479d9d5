//! `meshplan axes`.

mod text;

use meshplan::{
    Diagnostic, MAX_RANKS, Mesh, Rank, Rules,
    report::{self, AxesOptions},
};
use util::{parse, text::quoted};

use crate::{
    job_args::JobArgs,
    output::{Output, Result, bad_input},
    values::{self, list},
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
    #[arg(long, value_name = "AXES")]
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
    #[arg(long, value_name = "R", value_parser = values::rank, requires = "shape")]
    rank: Option<Rank>,
    /// Mesh axes over which the tensor is a partial sum
    #[arg(long, value_name = "AXES")]
    partial: Vec<String>,
    /// Show the steps to this spec: each dim's mesh axes, such as a+b,_
    #[arg(long, value_name = "SPEC", requires = "shape")]
    to: Option<String>,
    /// The size of an element, for the bytes of those steps
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = values::element_bytes)]
    element_bytes: u8,
    #[command(flatten)]
    pub job: JobArgs,
}

const EXAMPLES: &str = "\
--mesh alone gives a mesh with no cluster. With a job file or a cluster, the mesh is that of
`meshplan plan`, and the file's or the strategy's rules follow those of --rule.

Examples:
  meshplan axes --mesh data=2,model=4 --rule batch=data --rule embed=model --names batch,_,embed --shape 8,128,10
  meshplan axes --nodes 2 --devices-per-node 8 --tp 2 --names embed,mlp --shape 4096,14336 --to _,tp";

pub fn run(args: &Args, output: &Output) -> Result<u8> {
    let mut options = AxesOptions::new(rules(&args.rules)?)
        .default_rules(!args.no_default_rules)
        .manual(axis_names(&args.manual))
        .strict(args.strict)
        .names(dim_names(args.names.as_deref().unwrap_or_default())?)
        .partial(axis_names(&args.partial))
        .shape(args.shape.as_deref().map(shape).transpose()?)
        .exact(args.exact)
        .rank(args.rank)
        .reshard_to(args.to.as_deref().map(spec))
        .element_bytes(args.element_bytes.into());
    if args.job.has_more_than_mesh() {
        options = options.job(args.job.job()?);
    } else if let Some(axes) = &args.job.mesh {
        options = options.mesh(mesh_without_cluster(axes)?);
    }
    output.print(&report::axes(&options)?, |summary| text::render(summary, args))
}

fn rules(texts: &[String]) -> Result<Rules> {
    let mut rules = Rules::new();
    for text in texts {
        match text.split_once('=').map(|(logical, axes)| (logical.trim(), axes)) {
            Some((logical, axes)) if !["", "_"].contains(&logical) => {
                rules = rules.rule(logical, summands(axes));
            }
            _ => {
                let cause = format!("the rule {} is not LOGICAL=AXIS", quoted(text));
                return Err(bad_input(cause, "write it like embed=a+b, or embed= to replicate"));
            }
        }
    }
    Ok(rules)
}

/// The axes of `a+b`, or none of an empty text.
fn summands(text: &str) -> impl Iterator<Item = &str> {
    text.split('+').map(str::trim).filter(move |_| !text.trim().is_empty())
}

fn axis_names(lists: &[String]) -> Vec<String> {
    lists.iter().flat_map(|text| list(text)).map(str::to_owned).collect()
}

fn dim_names(text: &str) -> Result<Vec<Option<String>>> {
    let name = |(dim, name)| match name {
        "" => Err(bad_input(
            format!("the name of dim {dim} is empty"),
            "write _ for a dim with no name",
        )),
        "_" => Ok(None),
        name => Ok(Some(name.to_owned())),
    };
    list(text).enumerate().map(name).collect()
}

fn shape(text: &str) -> Result<Vec<usize>> {
    values::no_thousands_comma(text)
        .map_err(|fix| bad_input(format!("`--shape` is {}", quoted(text)), fix))?;
    let size = |(dim, text)| {
        let size = parse::size(text).ok().and_then(|size| usize::try_from(size).ok());
        size.ok_or_else(|| {
            let cause = format!("dim {dim} of `--shape` is {}", quoted(text));
            bad_input(cause, "use whole numbers from 0, separated by commas")
        })
    };
    list(text).enumerate().map(size).collect()
}

/// Each dim's mesh axes, from `a+b,_`.
fn spec(text: &str) -> Vec<Vec<String>> {
    let axes = |dim| summands(dim).filter(|&axis| axis != "_").map(str::to_owned).collect();
    list(text).map(axes).collect()
}

fn mesh_without_cluster(text: &str) -> Result<Mesh> {
    let mut axes = Vec::new();
    if !text.trim().is_empty() {
        let invalid = |fix: parse::Invalid| {
            Diagnostic::new(format!("`--mesh` is {}", quoted(text))).with_fix(fix.to_string())
        };
        for (name, size) in parse::axis_sizes(text, MAX_RANKS).map_err(invalid)? {
            let Some(size) = size else {
                let cause = format!("nothing gives the size of axis {}", quoted(&name));
                return Err(bad_input(cause, "give it one, or describe the cluster too"));
            };
            axes.push((name, size));
        }
    }
    Ok(Mesh::new(axes)?)
}
