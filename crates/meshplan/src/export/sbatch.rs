//! A Slurm batch script that starts each rank on its planned node.

use mesh::{Cluster, Finding, Plan, Rank, Severity};
use util::{key, message};

use super::{Export, ExportError, source};

/// Slurm's default `max_script_size`.
const MAX_SCRIPT_BYTES: usize = 4 << 20;

pub(super) fn export(plan: &Plan) -> Result<Export, ExportError> {
    let cluster = plan.cluster();
    let nodes = 0..cluster.nodes();
    let ranks_per_node = nodes.clone().map(|node| cluster.ranks_on(node).len()).max().unwrap_or(1);
    // With islands, ask for every device: Slurm could pick fewer from any islands, unlike the plan.
    let devices = cluster.island_of_device().map_or(ranks_per_node, <[u32]>::len);
    let hosts: Vec<&str> = nodes.filter_map(|node| cluster.host(node)).collect();

    let text = source::fill(
        include_str!("templates/sbatch.sh.in"),
        &[
            ("@ORIGIN@", &source::origin(plan)),
            ("@NODES@", &cluster.nodes().to_string()),
            ("@WORLD@", &cluster.world().to_string()),
            ("@RANKS_PER_NODE@", &ranks_per_node.to_string()),
            ("@DEVICES@", &devices.to_string()),
            ("@PLACEMENT@", placement(cluster, &hosts).trim_end()),
        ],
    );
    if text.len() > MAX_SCRIPT_BYTES {
        return Err(ExportError::new(
            format!("the script has {} bytes, and Slurm takes {MAX_SCRIPT_BYTES}", text.len()),
            message!("give the cluster as counts in place of {}", key("hosts")),
        ));
    }
    let finding = (!hosts.is_empty()).then(|| {
        Finding::new(
            Severity::Note,
            "hosts-not-requested",
            "the script runs on whichever nodes Slurm gives it, and puts the ranks on the \
             plan's hosts only if it gets them all",
            "to ask for those hosts, submit with `sbatch --nodelist`",
        )
    });
    Ok(Export { text, findings: finding.into_iter().collect() })
}

/// Shell code that sets `first`, the node of rank 0, and `placement`, srun's flags.
fn placement(cluster: &Cluster, hosts: &[&str]) -> String {
    if let Some(ranks) =
        cluster.ranks_per_node().filter(|_| cluster.is_even_blocks() && hosts.is_empty())
    {
        return format!(
            "first=${{nodes[0]}}\nplacement=(--distribution=block --ntasks-per-node={ranks})"
        );
    }
    let nodes = (0..cluster.world()).filter_map(|rank| cluster.node_of(Rank(rank)).ok());
    source::fill(
        include_str!("templates/hostfile.sh.in"),
        &[
            ("@HOSTS@", &source::wrapped(hosts.iter().map(|host| source::shell_word(host)))),
            ("@NODE_OF_RANK@", &source::wrapped(nodes.map(|node| node.to_string()))),
        ],
    )
}
