//! The variables of a Slurm step. The job's own variables describe the whole allocation, which can
//! be larger, so they are not read.

use crate::{HostList, LaunchError, launch::Place, vars::Vars};

/// Step ids from here up are Slurm's own: the interactive shell, the batch script and the like.
const FIRST_SPECIAL_STEP: u32 = 4_294_967_290;

/// What Slurm tells about the other ranks. Empty under any other launcher.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Step {
    pub hosts: Option<HostList>,
    /// `(tasks, how many nodes)`, in node order.
    pub tasks_per_node: Vec<(u32, u32)>,
    /// The ranks on this node, ascending.
    pub neighbours: Option<Vec<u32>>,
    /// Whether tasks go to nodes in blocks or in turn, and not in planes or by a host file.
    pub has_usual_distribution: bool,
}

/// A malformed id counts as a step, so that it is reported if Slurm wins.
pub(crate) fn in_step(vars: &Vars) -> bool {
    let special = |id: &str| id.trim().parse().is_ok_and(|id: u32| id >= FIRST_SPECIAL_STEP);
    vars.get("SLURM_STEP_ID").is_some_and(|id| !special(id))
}

/// Reads the step, and fills in the local world that its task counts give.
pub(crate) fn read_step(vars: &Vars, place: &mut Place) -> Result<Step, LaunchError> {
    vars.number("SLURM_STEP_ID", 0..=u32::MAX)?;
    let tasks_per_node =
        vars.parsed("SLURM_STEP_TASKS_PER_NODE", |text| checked_task_counts(text, place))?;
    let tasks_per_node = tasks_per_node.unwrap_or_default();
    if let Some(node) = place.node_rank {
        let mut nodes_so_far = 0;
        place.local_world = tasks_per_node.iter().find_map(|&(tasks, nodes)| {
            nodes_so_far += nodes;
            (node < nodes_so_far).then_some(tasks)
        });
        if nodes_so_far > 0 {
            vars.index(Some("SLURM_NODEID"), nodes_so_far)?;
        }
    }
    vars.index(Some("SLURM_LOCALID"), place.local_world.unwrap_or(place.world))?;

    let hosts = vars.parsed("SLURM_STEP_NODELIST", |text| {
        let hosts: HostList = text.parse().map_err(|_| "a host list such as gpu[08-11]")?;
        match place.nodes {
            Some(nodes) if nodes != hosts.count() => {
                Err(format!("a list of {nodes} hosts (SLURM_STEP_NUM_NODES)"))
            }
            _ => Ok(hosts),
        }
    })?;
    let neighbours = vars.parsed("SLURM_GTIDS", |text| {
        let ranks: Result<Vec<u32>, _> = text.split(',').map(|rank| rank.trim().parse()).collect();
        let mut ranks = ranks.map_err(|_| "a list of ranks such as 1,3,5")?;
        ranks.sort_unstable();
        Ok(ranks)
    })?;
    let distribution = vars.get("SLURM_DISTRIBUTION").unwrap_or("*");
    let has_usual_distribution =
        ["*", "block", "cyclic"].iter().any(|it| distribution.starts_with(it));
    Ok(Step { hosts, tasks_per_node, neighbours, has_usual_distribution })
}

fn checked_task_counts(text: &str, place: &Place) -> Result<Vec<(u32, u32)>, String> {
    let counts = task_counts(text).ok_or("task counts such as 8(x2),4")?;
    let mut tasks = 0_u64;
    let mut nodes = 0_u64;
    for &(each, repeats) in &counts {
        tasks = tasks.saturating_add(u64::from(each) * u64::from(repeats));
        nodes = nodes.saturating_add(repeats.into());
    }
    if tasks != u64::from(place.world) {
        return Err(format!(
            "counts that add up to {} (SLURM_STEP_NUM_TASKS), not {tasks}",
            place.world
        ));
    }
    match place.nodes {
        Some(stated) if nodes != u64::from(stated) => {
            Err(format!("counts for {stated} nodes (SLURM_STEP_NUM_NODES), not {nodes}"))
        }
        _ => Ok(counts),
    }
}

/// `8(x2),4` is 8 tasks on each of 2 nodes, then 4 on one.
fn task_counts(text: &str) -> Option<Vec<(u32, u32)>> {
    let positive = |text: &str| text.trim().parse().ok().filter(|&number: &u32| number > 0);
    let entry = |entry: &str| match entry.split_once("(x") {
        Some((tasks, nodes)) => {
            Some((positive(tasks)?, positive(nodes.trim().strip_suffix(')')?)?))
        }
        None => Some((positive(entry)?, 1)),
    };
    text.split(',').map(entry).collect()
}
