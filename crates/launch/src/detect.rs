//! Finds out which launcher started this process, and reads that launcher's variables.

use crate::{
    Contact, Launch, LaunchError, Launcher,
    device::DeviceHints,
    launch::Place,
    launcher::{PLAIN, ROWS, Row},
    slurm::{self, Step},
    vars::Vars,
};

pub(crate) fn detect(vars: &Vars) -> Result<Launch, LaunchError> {
    let forced = vars.get("MESHPLAN_LAUNCHER").filter(|name| !name.is_empty());
    let forced: Option<Launcher> = forced.map(str::parse).transpose()?;
    let present: Vec<Launcher> =
        ROWS.iter().filter(|row| is_present(row, vars)).map(|row| row.launcher).collect();
    let launcher = match forced.or(present.first().copied()) {
        Some(launcher) => launcher,
        None if vars.has("SLURM_JOB_ID") => return Err(LaunchError::AllocationShell),
        None => {
            refuse_pod_of_a_group(vars)?;
            Launcher::Single
        }
    };

    let mut step = Step::default();
    let mut listed_hosts = Vec::new();
    let mut place = match launcher {
        Launcher::Single => one_on_each_node(0, 1),
        Launcher::SageMaker => {
            let place;
            (place, listed_hosts) = sagemaker(vars)?;
            place
        }
        Launcher::Kubeflow => kubeflow(vars)?,
        Launcher::Slurm => {
            let mut place = read_row(launcher, vars)?;
            step = slurm::read_step(vars, &mut place)?;
            place
        }
        _ => read_row(launcher, vars)?,
    };
    reconcile_node_count(launcher, vars, &mut place)?;
    if forced.is_none() {
        check_plain_variables(launcher, vars, &place)?;
    }

    // RANK belongs to several launchers, and where it agrees nothing was lost by ignoring it.
    let ignored = present.into_iter().filter(|&other| other != launcher);
    let ignored = ignored.filter(|&other| {
        other != Launcher::Env || check_plain_variables(launcher, vars, &place).is_err()
    });
    let stated_local_world = match launcher {
        Launcher::Env => vars.number("LOCAL_WORLD_SIZE", 1..=place.world).ok().flatten(),
        _ => None,
    };
    let one_node = place.nodes == Some(1) || stated_local_world == Some(place.world);
    Ok(Launch {
        contact: Contact::read(vars, launcher, one_node),
        launcher,
        ignored: ignored.collect(),
        place,
        stated_local_world,
        step,
        listed_hosts,
        is_in_pod: vars.has("KUBERNETES_SERVICE_HOST"),
        devices: DeviceHints::read(vars)?,
    })
}

fn is_present(row: &Row, vars: &Vars) -> bool {
    match row.launcher {
        Launcher::Single => false,
        Launcher::Slurm => slurm::in_step(vars),
        Launcher::Kubeflow if vars.has("PET_NNODES") && !vars.has("RANK") => true,
        _ => row.markers.iter().all(|marker| vars.has(marker)),
    }
}

fn non_empty(variable: &'static str) -> Option<&'static str> {
    (!variable.is_empty()).then_some(variable)
}

fn read_row(launcher: Launcher, vars: &Vars) -> Result<Place, LaunchError> {
    let row = launcher.row();
    let [rank, world] = row.rank_and_world;
    let missing = |variable, meaning| LaunchError::Missing { launcher, variable, meaning };
    let world = vars.count(Some(world), None)?.ok_or(missing(world, "the world size"))?;
    let rank = vars.index(Some(rank), world)?.ok_or(missing(rank, "the rank"))?;

    let [local_rank, local_world] = row.local_rank_and_world.map(non_empty);
    let local_world = vars.count(local_world, Some(world))?;
    let local_rank = vars.index(local_rank, local_world.unwrap_or(world))?;

    let [node_rank, nodes] = row.node_rank_and_nodes.map(non_empty);
    // Open MPI can count nodes of the allocation that run no rank.
    let most_nodes = (launcher != Launcher::OpenMpi).then_some(world);
    let nodes = vars.count(nodes, most_nodes)?.filter(|&nodes| nodes <= world);
    let node_rank = vars.index(node_rank, nodes.unwrap_or(world))?;
    Ok(Place { rank, world, local_rank, local_world, node_rank, nodes })
}

/// Checks the node count against the ranks on this node, and infers it if this node runs them all.
fn reconcile_node_count(
    launcher: Launcher,
    vars: &Vars,
    place: &mut Place,
) -> Result<(), LaunchError> {
    let Some(local_world) = place.local_world else { return Ok(()) };
    let alone = local_world == place.world;
    if let Some(nodes) = place.nodes {
        let possible = if alone { 1..=1 } else { 2..=place.world - local_world + 1 };
        if !possible.contains(&nodes) {
            if launcher != Launcher::OpenMpi {
                let (least, most) = possible.into_inner();
                let count =
                    if least == most { least.to_string() } else { format!("{least} to {most}") };
                let expected = format!(
                    "{count}, since this node runs {local_world} of the {} ranks",
                    place.world
                );
                let [_, variable] = launcher.row().node_rank_and_nodes;
                return Err(vars.bad_value(variable, expected));
            }
            // Open MPI's count can include nodes that run no rank.
            place.nodes = None;
        }
    }
    if alone {
        place.nodes = Some(1);
        place.node_rank = Some(0);
    }
    Ok(())
}

/// Other libraries in the process read `RANK` and `WORLD_SIZE`, so stale ones would split the job.
fn check_plain_variables(
    launcher: Launcher,
    vars: &Vars,
    place: &Place,
) -> Result<(), LaunchError> {
    for (variable, actual) in PLAIN.into_iter().zip([place.rank, place.world]) {
        let Some(value) = vars.get(variable).filter(|value| value.trim().parse() != Ok(actual))
        else {
            continue;
        };
        return Err(match launcher {
            Launcher::Single if vars.count(Some(variable), None)?.is_some() => {
                LaunchError::Missing {
                    launcher: Launcher::Env,
                    variable: PLAIN[0],
                    meaning: "the rank",
                }
            }
            _ => LaunchError::Contradiction { launcher, variable, value: value.to_owned(), actual },
        });
    }
    Ok(())
}

fn one_on_each_node(rank: u32, world: u32) -> Place {
    Place {
        rank,
        world,
        local_rank: Some(0),
        local_world: Some(1),
        node_rank: Some(rank),
        nodes: Some(world),
    }
}

fn kubeflow(vars: &Vars) -> Result<Place, LaunchError> {
    if let Some(value) = vars.get("PET_NPROC_PER_NODE").filter(|value| value.trim() != "1") {
        return Err(LaunchError::PodWithoutTorchrun { value: value.to_owned() });
    }
    if vars.has("RANK") {
        let place = read_row(Launcher::Kubeflow, vars)?;
        return Ok(Place { local_rank: Some(0), local_world: Some(1), ..place });
    }
    // Newer operators set only what torchrun reads.
    let missing = |variable, meaning| LaunchError::Missing {
        launcher: Launcher::Kubeflow,
        variable,
        meaning,
    };
    let world =
        vars.count(Some("PET_NNODES"), None)?.ok_or(missing("PET_NNODES", "the world size"))?;
    let rank = vars.index(Some("PET_NODE_RANK"), world)?.or((world == 1).then_some(0));
    Ok(one_on_each_node(rank.ok_or(missing("PET_NODE_RANK", "the rank"))?, world))
}

/// Each pod of a LeaderWorkerSet, a JobSet or an indexed Job would otherwise train alone.
fn refuse_pod_of_a_group(vars: &Vars) -> Result<(), LaunchError> {
    let is_alone = vars.get("LWS_GROUP_SIZE").is_some_and(|size| size.trim() == "1");
    let markers = ["LWS_GROUP_SIZE", "LWS_WORKER_INDEX", "JOB_COMPLETION_INDEX", "PET_NODE_RANK"];
    match markers.into_iter().find(|marker| vars.has(marker)) {
        Some(variable) if !is_alone => Err(LaunchError::PodOfGroup { variable }),
        _ => Ok(()),
    }
}

fn sagemaker(vars: &Vars) -> Result<(Place, Vec<String>), LaunchError> {
    let missing = |variable, meaning| LaunchError::Missing {
        launcher: Launcher::SageMaker,
        variable,
        meaning,
    };
    let hosts = vars.parsed("SM_HOSTS", |text| {
        let distinct =
            |hosts: &Vec<String>| std::collections::BTreeSet::from_iter(hosts).len() == hosts.len();
        serde_json::from_str(text)
            .ok()
            .filter(distinct)
            .ok_or("a JSON list of different host names".to_owned())
    })?;
    let hosts = hosts.ok_or(missing("SM_HOSTS", "the world size"))?;
    let rank = vars.parsed("SM_CURRENT_HOST", |text| {
        hosts.iter().position(|host| host == text).ok_or("one of SM_HOSTS".to_owned())
    })?;
    let rank = rank.ok_or(missing("SM_CURRENT_HOST", "the rank"))?;
    Ok((one_on_each_node(rank as u32, hosts.len() as u32), hosts))
}
