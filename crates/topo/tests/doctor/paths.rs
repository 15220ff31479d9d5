//! Path types, P2P and GPUDirect RDMA under settings and versions.

use meshplan_topo::{DevicePath, Paths};

use crate::{machines::*, node, settings};

fn paths(xml: &str, line: &str) -> Paths {
    node(xml).paths(&settings(line)).unwrap()
}

/// The types, with `*` on those through host memory.
fn row(paths: &[DevicePath]) -> String {
    let cell = |path: &DevicePath| {
        format!("{}{}", path.kind, if path.direct == Some(false) { "*" } else { "" })
    };
    paths.iter().map(cell).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_gpu_sends_through_the_gpu_beside_a_far_nic() {
    let usual = paths(&eight_gpus(), "");
    assert_eq!(row(&usual.gpu_gpu[1]), "NVL LOC NVL NVL NVL NVL NVL NVL");
    assert_eq!(row(&usual.gpu_nic[1]), "PIX PIX PXN PXN PXN PXN PXN PXN");
    assert_eq!(row(&usual.nic_gpu[1]), "PIX PIX PHB PHB SYS SYS SYS SYS");
    let unrelayed = paths(&eight_gpus(), "NCCL_PXN_DISABLE=1");
    assert_eq!(row(&unrelayed.gpu_nic[1]), "PIX PIX PHB* PHB* SYS* SYS* SYS* SYS*");
}

#[test]
fn without_gpudirect_traffic_detours_through_the_cpu() {
    let staged = "PHB* PHB* PHB* PHB* SYS* SYS* SYS* SYS*";
    assert_eq!(
        row(&paths(&without_gpudirect(&eight_gpus()), "NCCL_NET_GDR_LEVEL=SYS").gpu_nic[0]),
        staged
    );
    for line in ["NCCL_NET_GDR_LEVEL=LOC", "NCCL_NET_GDR_LEVEL=0", "NCCL_IB_DISABLE=1"] {
        assert_eq!(row(&paths(&eight_gpus(), line).nic_gpu[0]), staged, "{line}");
    }
    assert!(row(&paths(&eight_gpus(), "NCCL_NET_GDR_READ=0").gpu_nic[0]).starts_with("PIX* "));
}

#[test]
fn the_link_between_cpus_depends_on_the_version() {
    let across = |line| paths(&eight_gpus(), line).nic_gpu[0][7].gb_s;
    assert_eq!([across("2.25.1"), across("2.26.2")], [Some(10.0), Some(22.0)]);
}

#[test]
fn without_p2p_the_network_can_beat_the_cpus() {
    let first = |line| row(&paths(&eight_gpus(), line).gpu_gpu[0]);
    assert_eq!(first("NCCL_P2P_DISABLE=1"), "LOC PHB* PHB* PHB* NET* NET* NET* NET*");
    assert!(first("NCCL_P2P_DISABLE=1 2.20.5").ends_with("DIS*"));
    assert!(first("NCCL_P2P_DISABLE=1 NCCL_NET_DISABLE_INTRA=1").ends_with("SYS*"));
}

#[test]
fn amd_allows_p2p_across_cpus_for_two_gpus_or_in_old_releases() {
    let xml = system(AMD, &[0, 1, 2].map(|dev| gpu(dev, 80, "")));
    let first = |line| row(&paths(&xml, line).gpu_gpu[0]);
    assert_eq!(first(""), "LOC SYS* SYS*");
    assert_eq!(first("2.22.3"), "LOC SYS SYS");
    assert_eq!(first("CUDA_VISIBLE_DEVICES=0,2"), "LOC SYS");
}

#[test]
fn nvlink_reaches_through_one_other_gpu() {
    assert_eq!(row(&paths(&cube(), "").gpu_gpu[0]), "LOC NVL NVL NVL NVL NVB NVB NVB");
    assert!(row(&paths(&cube(), "NCCL_NVB_DISABLE=1").gpu_gpu[0]).ends_with("NVL SYS* SYS* SYS*"));
    assert!(row(&paths(&cube(), "NCCL_P2P_LEVEL=NVL").gpu_gpu[0]).ends_with("NVL PHB* PHB* PHB*"));
}

#[test]
fn grace_gained_gpudirect_and_then_relays() {
    let first = |version| row(&paths(&grace(), version).gpu_nic[0]);
    assert_eq!(["2.26.2", "2.27.7", "2.28.3"].map(first), ["PHB* SYS*", "P2C SYS*", "P2C PXN"]);
}

#[test]
fn two_levels_of_one_broadcom_chip_are_one_switch() {
    let xml = system(INTEL, &[switch(1, &[switch(2, &[gpu(0, 90, "")]), switch(3, &[nic(0)])])]);
    assert_eq!(row(&paths(&xml, "").gpu_nic[0]), "PXB");
    let chip = |xml: String, (bus, subsystem)| {
        let id = format!("\"0000:0{bus}:00.0\"");
        xml.replace(&id, &format!(r#"{id} vendor="0x1000" device="0xc030" subsystem_vendor="0x1000" subsystem_device="{subsystem}""#))
    };
    let merged = [(1, "0x0072"), (2, "0x1003"), (3, "0x1003")].into_iter().fold(xml, chip);
    assert_eq!(row(&paths(&merged, "").gpu_nic[0]), "PIX");
}

#[test]
fn variables_pick_devices() {
    let nics = |line| node(&eight_gpus()).under(&settings(line)).unwrap().nics().len();
    let lines =
        ["NCCL_IB_HCA==mlx5_1,mlx5_2:1,mlx5_3:2", "NCCL_IB_HCA=^mlx5_0", "NCCL_SOCKET_IFNAME=eth0"];
    assert_eq!(lines.map(nics), [2, 7, 8]);
    let refusal = node(&eight_gpus()).paths(&settings("CUDA_VISIBLE_DEVICES=0,8")).unwrap_err();
    assert!(refusal.to_string().contains("GPUs 0-7"), "{refusal}");
}
