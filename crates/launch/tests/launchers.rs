//! The `launch` crate through its public interface.

use mesh::{Cluster, Severity};
use meshplan_launch::{DeviceId, HostList, Launch, LaunchError, Launcher, VisibleDevices};

/// Variables as a shell would write them. A later one replaces an earlier one.
fn detect(vars: &str) -> Result<Launch, LaunchError> {
    Launch::detect(vars.split_whitespace().map(|pair| pair.split_once('=').unwrap()))
}

fn torchrun(rank: u32, world: u32, local: [u32; 2], node: [u32; 2]) -> String {
    format!(
        "TORCHELASTIC_RUN_ID=none RANK={rank} WORLD_SIZE={world} LOCAL_RANK={} LOCAL_WORLD_SIZE={} \
         GROUP_RANK={} GROUP_WORLD_SIZE={} ",
        local[0], local[1], node[0], node[1]
    )
}

/// Rank 4 of six, in blocks of three.
const SRUN: &str = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=6 SLURM_LOCALID=1 \
    SLURM_NODEID=1 SLURM_STEP_NUM_NODES=2 SLURM_STEP_TASKS_PER_NODE=3(x2) SLURM_GTIDS=3,4,5 \
    SLURM_STEP_NODELIST=n[09-10] ";

const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=2 \
    OMPI_COMM_WORLD_LOCAL_SIZE=4 ";

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T, LaunchError>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn every_launcher_is_told_by_its_own_variables() {
    for (name, vars) in [
        ("torchrun", "TORCHELASTIC_RUN_ID=x RANK=1 WORLD_SIZE=3"),
        ("deepspeed", "CROSS_RANK=0 LOCAL_SIZE=2 RANK=1 WORLD_SIZE=3"),
        ("jsrun", "JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=3 OMPI_COMM_WORLD_RANK=1"),
        ("openmpi", "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3"),
        ("mvapich", "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=3"),
        ("pals", "PALS_RANKID=1 PMI_SIZE=3"),
        ("hydra", "PMI_RANK=1 PMI_SIZE=3 MPI_LOCALNRANKS=1"),
        ("flux", "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=3 PMI_RANK=1"),
        ("slurm", "SLURM_STEP_ID=2 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=3 SLURM_NTASKS=64"),
        ("kubeflow", "PET_NPROC_PER_NODE=1 RANK=1 WORLD_SIZE=3"),
        ("env", "RANK=1 WORLD_SIZE=3 SLURM_JOB_ID=5"),
        ("sagemaker", r#"SM_HOSTS=["x","y","z"] SM_CURRENT_HOST=y"#),
    ] {
        let launch = detect(vars).unwrap();
        assert_eq!((launch.launcher().name(), launch.rank().0, launch.world()), (name, 1, 3));
        assert_eq!(name.parse(), Ok(launch.launcher()));
    }
    assert_eq!(detect("").unwrap().launcher(), Launcher::Single);
}

#[test]
fn the_inner_launcher_wins_and_the_outer_is_reported() {
    let both = format!("{SRUN}{}", torchrun(1, 2, [1, 2], [0, 1]));
    let launch = detect(&both).unwrap();
    assert_eq!((launch.launcher(), launch.ignored()), (Launcher::Torchrun, &[Launcher::Slurm][..]));
    assert_eq!(launch.findings()[0].code(), "ignored-launcher");
    assert_eq!(launch.node_names(), None);

    let forced = detect(&format!("{both} MESHPLAN_LAUNCHER=slurm")).unwrap();
    assert_eq!((forced.rank().0, forced.local_world()), (4, Some(3)));
    assert!(forced.node_names().unwrap().iter().eq(["n09", "n10"]));
}

#[test]
fn what_a_launcher_does_not_say_stays_unknown() {
    let launch = detect("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALNRANKS=4 MPI_LOCALRANKID=1").unwrap();
    assert_eq!((launch.nodes(), launch.node_rank()), (None, None));
    let spare_nodes = detect(&format!("{MPIRUN} OMPI_MCA_orte_num_nodes=2")).unwrap();
    assert_eq!(spare_nodes.nodes(), Some(1));
}

#[test]
fn bad_variables_are_named() {
    for (vars, words) in [
        ("RANK=-1 WORLD_SIZE=2", "RANK is \"-1\", but must be a whole number from 0 to 1"),
        ("RANK=0 WORLD_SIZE=99999999999", "from 1 to 16777216"),
        ("RANK=0", "WORLD_SIZE is not set"),
        (
            "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=2",
            "SLURM_NODEID is \"1\"",
        ),
        ("WORLD_SIZE=4", "RANK is not set"),
        ("SLURM_JOB_ID=1 SLURM_STEP_ID=4294967290", "no job step"),
        ("PET_NPROC_PER_NODE=auto RANK=0 WORLD_SIZE=2", "start the program with torchrun"),
        (r#"SM_HOSTS=["x"] SM_CURRENT_HOST=y"#, "one of SM_HOSTS"),
        ("MESHPLAN_LAUNCHER=slrum", "did you mean \"slurm\"?"),
        (&torchrun(0, 4, [2, 2], [0, 2]), "LOCAL_RANK is \"2\""),
        (&torchrun(0, 4, [0, 4], [0, 2]), "GROUP_WORLD_SIZE is \"2\", but must be 1"),
        (&format!("{SRUN} RANK=0"), "RANK is \"0\", but slurm says 4"),
        (&format!("{SRUN} SLURM_LOCALID=3"), "SLURM_LOCALID"),
        (&format!("{SRUN} SLURM_STEP_TASKS_PER_NODE=3(x3)"), "add up to 6"),
        (&format!("{SRUN} SLURM_STEP_TASKS_PER_NODE=2(x3)"), "counts for 2 nodes"),
        (&format!("{SRUN} SLURM_STEP_TASKS_PER_NODE=3(x"), "such as 8(x2),4"),
        (&format!("{SRUN} SLURM_STEP_NODELIST=n[1-3]"), "a list of 2 hosts"),
    ] {
        refused(detect(vars), words);
    }
}

#[test]
fn one_node_is_certain_and_several_are_assumed() {
    let cluster = |vars: &str| detect(vars).unwrap().cluster(Cluster::builder()).unwrap();
    assert!(!cluster(MPIRUN).placement_assumed());
    let two = cluster(&format!("{SRUN} SLURM_GPUS_ON_NODE=4"));
    assert_eq!((two.nodes(), two.devices_per_node(), two.placement_assumed()), (2, Some(4), true));
}

#[test]
fn any_sign_of_another_placement_is_refused() {
    let uneven_elsewhere = "SLURM_STEP_NUM_TASKS=9 \
        SLURM_STEP_TASKS_PER_NODE=3(x2),2,1 SLURM_STEP_NUM_NODES=4 SLURM_STEP_NODELIST=n[1-4]";
    for vars in [
        torchrun(6, 8, [1, 3], [1, 2]),
        torchrun(1, 8, [1, 2], [0, 2]),
        torchrun(1, 4, [0, 2], [1, 2]),
        torchrun(2, 4, [0, 2], [0, 2]),
        format!("{SRUN} SLURM_GTIDS=0,4,5"),
        format!("{SRUN} {uneven_elsewhere}"),
        format!(
            "{SRUN} SLURM_STEP_NUM_TASKS=12 SLURM_STEP_NUM_NODES=4 SLURM_STEP_NODELIST=n[1-4] SLURM_STEP_TASKS_PER_NODE=3(x2),4,2"
        ),
    ] {
        refused(
            detect(&vars).unwrap().cluster(Cluster::builder()),
            "do not fill the nodes in even blocks",
        );
    }
}

#[test]
fn stated_facts_are_checked_against_the_launch() {
    let launch = detect(&torchrun(1, 4, [0, 2], [1, 2])).unwrap();
    let hosts = |names: &str| launch.cluster(Cluster::builder().hosts(names.split(',')));
    assert!(!hosts("a,b,a,b").unwrap().placement_assumed());
    refused(hosts("a,a,b,b"), "the local rank 0, not 1");
    refused(hosts("a,b"), "the world size 4, not 2");
    refused(launch.cluster(Cluster::builder().world(8)), "`world` is 8, but torchrun says 4");
}

#[test]
fn a_plain_rank_uses_what_else_is_set() {
    let plain = |vars: &str| detect(&format!("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 {vars}")).unwrap();
    assert_eq!(plain("LOCAL_WORLD_SIZE=4").cluster(Cluster::builder()).unwrap().nodes(), 2);
    refused(
        plain("CUDA_VISIBLE_DEVICES=0,1").cluster(Cluster::builder().nodes(2)),
        "4 ranks on 2 devices",
    );
}

#[test]
fn hosts_that_swap_two_slurm_nodes_are_refused() {
    let hosts = |names: [&str; 2]| {
        detect(SRUN)
            .unwrap()
            .cluster(Cluster::builder().hosts(names.into_iter().flat_map(|name| [name; 3])))
    };
    assert!(hosts(["n09", "n10"]).is_ok() && hosts(["x", "y"]).is_ok());
    refused(hosts(["n10", "n09"]), "rank 4 runs on n10, not n09");
}

#[test]
fn the_ordinal_is_not_always_the_local_rank() {
    let on_torchrun = torchrun(2, 4, [2, 4], [0, 1]);
    let warning = |code| Some((code, Severity::Warning));
    let too_few = Some(("too-few-devices", Severity::Error));
    for (launcher, vars, ordinal, finding) in [
        (MPIRUN, "", Some(2), None),
        (MPIRUN, "CUDA_VISIBLE_DEVICES=7,6,5,4", Some(2), None),
        (MPIRUN, "CUDA_VISIBLE_DEVICES=5", Some(0), warning("assumed-binding")),
        (MPIRUN, "CUDA_VISIBLE_DEVICES=0,1,2", None, too_few),
        (MPIRUN, "CUDA_VISIBLE_DEVICES=0,1 MESHPLAN_DEVICE=1", Some(1), None),
        (MPIRUN, "CUDA_VISIBLE_DEVICES=", None, warning("no-visible-devices")),
        (
            MPIRUN,
            "CUDA_VISIBLE_DEVICES=0,1,2,2",
            None,
            Some(("no-visible-devices", Severity::Error)),
        ),
        (MPIRUN, "CUDA_VISIBLE_DEVICES=0,1,2,3,x,5", Some(2), warning("hidden-devices")),
        (SRUN, "CUDA_VISIBLE_DEVICES=1 SLURM_GPUS_ON_NODE=3", Some(0), None),
        (SRUN, "CUDA_VISIBLE_DEVICES=2,3 SLURM_GPUS_ON_NODE=6", Some(0), None),
        (SRUN, "CUDA_VISIBLE_DEVICES=0 SLURM_GPUS_ON_NODE=1", None, too_few),
        (&on_torchrun, "CUDA_VISIBLE_DEVICES=0", None, too_few),
        (&on_torchrun, "CUDA_VISIBLE_DEVICES=2", Some(0), warning("assumed-binding")),
        ("RANK=1 WORLD_SIZE=2 ", "", None, warning("unknown-device")),
        ("", "CUDA_VISIBLE_DEVICES=MIG-1a", Some(0), warning("mig-device")),
    ] {
        let launch = detect(&format!("{launcher}{vars}")).unwrap();
        let found = launch.findings().first().map(|finding| (finding.code(), finding.severity()));
        assert_eq!((launch.device().ok(), found), (ordinal, finding), "{launcher}{vars}");
    }
}

#[test]
fn visible_devices_follow_the_driver() {
    for (value, seen) in [
        ("3, 1,", "3 1"),
        ("1gpu2,+2x", "1 2"),
        ("0,,1", "0"),
        ("0,GPU-ab,1", "0"),
        ("GPU-ab,GPU-cd,1", "GPU-ab GPU-cd"),
        ("GPU-ab,GPU-ab", ""),
        ("0,-1,0", "0"),
        ("MIG-GPU-ab/1/0,MIG-cd", "MIG-GPU-ab/1/0"),
        ("NoDevFiles", ""),
    ] {
        let devices: Vec<_> =
            VisibleDevices::parse(value).devices().iter().map(DeviceId::to_string).collect();
        assert_eq!(devices.join(" "), seen, "{value}");
    }
}

#[test]
fn host_lists_expand_or_say_why_not() {
    let expand = |list: &str| {
        list.parse::<HostList>().map(|hosts| hosts.iter().collect::<Vec<_>>().join(" "))
    };
    assert_eq!(expand("n[8-10,007]-ib, b\nc").unwrap(), "n8-ib n9-ib n10-ib n007-ib b c");
    assert_eq!(expand("n[1-2]*2").unwrap(), "n1 n1 n2 n2");
    for (list, words) in [
        ("", "entry 1 is empty"),
        ("a,,b", "entry 2 is empty"),
        ("a,,", "entry 2 is empty"),
        ("n[3-1]", "runs backwards"),
        ("n[1-2", "do not pair up"),
        ("n1]", "do not pair up"),
        ("n[a]", "not a number"),
        ("n*0", "names no host"),
        ("a:4,b:4", "slot count"),
        ("a slots=4", "slot count"),
        ("./hosts", "or a file"),
        ("a[0-4000000000]b[0-4000000000]c[0-4000000000]", "more than the limit"),
    ] {
        refused(expand(list), words);
    }
}

#[test]
fn one_visible_device_with_no_local_rank_is_an_assumed_binding() {
    let launch = detect("RANK=3 WORLD_SIZE=8 CUDA_VISIBLE_DEVICES=0").unwrap();
    assert_eq!((launch.device(), launch.findings()[0].code()), (Ok(0), "assumed-binding"));
    assert_eq!(launch.findings()[0].ranks(), [launch.rank()]);
}

fn codes(vars: &str) -> Vec<String> {
    detect(vars).unwrap().findings().iter().map(|finding| finding.code().to_owned()).collect()
}

#[test]
fn no_pod_of_a_group_becomes_a_world_of_one() {
    for vars in ["LWS_GROUP_SIZE=4", "LWS_WORKER_INDEX=0", "JOB_COMPLETION_INDEX=0"] {
        refused(detect(vars), "this pod is one of a group");
        assert_eq!(detect(&format!("{vars} MESHPLAN_LAUNCHER=single")).unwrap().world(), 1);
        assert_eq!(detect(&format!("{vars} RANK=1 WORLD_SIZE=4")).unwrap().world(), 4);
    }
    assert_eq!(detect("LWS_GROUP_SIZE=1 LWS_WORKER_INDEX=0").unwrap().world(), 1);
    refused(detect("PET_NNODES=2"), "PET_NODE_RANK is not set");
    refused(detect("PET_NNODES=1:4 PET_NODE_RANK=0"), "PET_NNODES is \"1:4\"");
    refused(detect("PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=8"), "with torchrun");
}

#[test]
fn a_pod_with_only_torchruns_settings_is_one_rank() {
    for processes in ["", "PET_NPROC_PER_NODE=1"] {
        let vars = "PET_NNODES=3 PET_NODE_RANK=2 PET_MASTER_ADDR=job-0 PET_MASTER_PORT=29400";
        let launch = detect(&format!("{vars} JOB_COMPLETION_INDEX=2 {processes}")).unwrap();
        assert_eq!((launch.rank().0, launch.world(), launch.nodes()), (2, 3, Some(3)));
        let contact = launch.contact();
        assert_eq!(
            (contact.address.as_deref(), contact.port.as_deref()),
            (Some("job-0"), Some("29400"))
        );
    }
}

#[test]
fn a_pod_with_several_gpus_and_no_local_rank_is_a_node_of_its_own() {
    let pod = "RANK=1 WORLD_SIZE=2 CUDA_VISIBLE_DEVICES=0,1,2,3 KUBERNETES_SERVICE_HOST=10.0.0.1";
    assert_eq!(detect(pod).unwrap().cluster(Cluster::builder()).unwrap().nodes(), 2);
    assert_eq!(codes(pod), ["unknown-device", "rank-may-count-pods"]);
    assert_eq!(codes(&format!("{pod} LOCAL_RANK=1")), [""; 0]);
}

#[test]
fn local_rank_0_is_no_position_where_each_rank_sees_one_gpu() {
    let ray = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=0";
    for launcher in [ray, &torchrun(5, 8, [0, 4], [1, 2])] {
        let hosts = || Cluster::builder().hosts(["a", "a", "a", "a", "b", "b", "b", "b"]);
        let bound = detect(&format!("{launcher} CUDA_VISIBLE_DEVICES=1")).unwrap();
        assert_eq!((bound.cluster(hosts()).unwrap().nodes(), bound.device()), (2, Ok(0)));
        assert_eq!(bound.cluster(Cluster::builder().nodes(2)).unwrap().nodes(), 2);
        refused(detect(launcher).unwrap().cluster(hosts()), "the local rank 0, not 1");
    }
    let unbound = format!("{ray} CUDA_VISIBLE_DEVICES=0,1,2,3");
    assert_eq!(codes(&unbound), ["local-rank-zero"]);
    for first_on_its_node in ["RANK=4", "LOCAL_WORLD_SIZE=1"] {
        assert_eq!(codes(&format!("{unbound} {first_on_its_node}")), [""; 0]);
    }
}

#[test]
fn slurms_bindings_come_with_the_flag_that_mends_them() {
    let fix =
        |vars: &str| detect(&format!("{SRUN} {vars}")).unwrap().findings()[0].fix().to_owned();
    assert!(fix("CUDA_VISIBLE_DEVICES=0 SLURM_GPUS_ON_NODE=3").contains("allow-task-sharing"));
    assert!(fix("CUDA_VISIBLE_DEVICES=0,1 SLURM_GPUS_ON_NODE=4").contains("--gpu-bind=none"));
}

#[test]
fn other_ranks_hosts_are_named_only_where_they_are_certain() {
    let hosts = |vars: &str| detect(vars).unwrap().hosts_of(&[1, 2, 5].map(mesh::Rank)).join(" ");
    assert_eq!(hosts(SRUN), "n09 n09 n10");
    assert_eq!(hosts(&format!("{SRUN} SLURM_PROCID=3 SLURM_GTIDS=1,3,5")), "n10 n09 n10");
    assert_eq!(hosts(&format!("{SRUN} SLURM_GTIDS=0,4,5")), "");
    assert_eq!(hosts(&format!("{SRUN} SLURM_DISTRIBUTION=arbitrary")), "");
    assert_eq!(hosts(r#"SM_HOSTS=["a","b","c","d","e","f"] SM_CURRENT_HOST=a"#), "b c f");
    assert_eq!(hosts(MPIRUN), "");
}
