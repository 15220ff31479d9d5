//! The order of NVLS collectives.

use mesh::Severity::{self, Error, Note, Warning};
use meshplan_topo::nvls_rank_order;

use crate::{diagnose, faults, finds, machines::*, node, settings};

const ROTATED: [u32; 8] = [1, 2, 3, 4, 5, 6, 7, 0];

fn severity(line: &str, devices: &[u32], xml: Option<&str>) -> Option<Severity> {
    nvls_rank_order(&settings(line), devices, xml.map(node).as_ref()).map(|found| found.severity())
}

#[test]
fn a_rotated_order_is_an_error_that_gives_the_order_and_the_workaround() {
    let diagnosis = diagnose(&[&eight_gpus()], "2.26.2 CUDA_VISIBLE_DEVICES=1,2,3,4,5,6,7,0", 2);
    finds(
        &diagnosis,
        Error,
        "nvls-rank-order",
        &[
            "the order 0,7,1,2,3,4,5,6",
            r#"NCCL_ALGO="allgather:^NVLS;reducescatter:^NVLS""#,
            "[a:5]",
        ],
    );
    let before_2_24 = nvls_rank_order(&settings("2.23.4"), &ROTATED, None).unwrap();
    assert!(before_2_24.fix().starts_with("set NCCL_ALGO=^NVLS;"), "{before_2_24:?}");
    let old = node(&eight_gpus()).nvls_order("2.21.5".parse().unwrap(), &ROTATED);
    assert_eq!(old.unwrap(), [7, 0, 1, 2, 3, 4, 5, 6]);
}

#[test]
fn orders_that_follow_the_tree_are_safe() {
    let xml = eight_gpus();
    for devices in
        [&[0, 1, 2, 3, 4, 5, 6, 7][..], &[4, 5, 6, 7, 0, 1, 2, 3], &[1, 0, 3, 2], &[7, 0]]
    {
        assert_eq!(severity("", devices, Some(&xml)), None, "{devices:?}");
    }
    let few_nics = [0, 1, 4, 5].into_iter().fold(xml, |xml, dev| xml.replace(&nic(dev), ""));
    assert_eq!(severity("", &[0, 1, 2, 3, 4, 5, 6, 7], Some(&few_nics)), None);
}

#[test]
fn it_needs_nvls_in_a_release_that_gathers_with_it() {
    let xml = eight_gpus();
    let safe = [
        "2.21.5",
        "NCCL_ALGO=^NVLS",
        "NCCL_ALGO=allgather:^NVLS;reducescatter:^NVLS",
        "NCCL_ALGO=Ring,NVLSTree",
        "NCCL_ALGO=nvls;allgather:ring",
        "NCCL_NVLS_ENABLE=0",
        "NCCL_PROTO=LL",
    ];
    safe.iter().for_each(|line| assert_eq!(severity(line, &ROTATED, Some(&xml)), None, "{line}"));
    let exposed = [
        "2.22.3",
        "2.31.0",
        "NCCL_ALGO=^NVLSTree",
        "NCCL_ALGO=allreduce:^nvls",
        "NCCL_NVLS_ENABLE=2",
    ];
    exposed
        .iter()
        .for_each(|line| assert_eq!(severity(line, &ROTATED, Some(&xml)), Some(Error), "{line}"));
    assert_eq!(severity("", &ROTATED, Some(&xml.replace("sm=\"90\"", "sm=\"80\""))), None);
    assert_eq!(severity("", &ROTATED, Some(&xml.replace(SWITCHED, ""))), None);

    let old = diagnose(&[&xml], "2.21.5 CUDA_VISIBLE_DEVICES=1,2,3,4,5,6,7,0", 1);
    assert_eq!(faults(&old), [""; 0]);
    finds(&old, Note, "nvls-scatter-order", &["7,0,1"]);
}

#[test]
fn a_matrix_proves_only_what_its_nics_show() {
    let matrix = "GPU0 GPU1 GPU2 GPU3 NIC0 NIC1
        GPU0 X NV18 NV18 NV18 PXB NODE
        GPU1 NV18 X NV18 NV18 PXB NODE
        GPU2 NV18 NV18 X NV18 NODE PXB
        GPU3 NV18 NV18 NV18 X NODE PXB";
    let orders = [[0, 1, 2, 3], [1, 0, 2, 3], [1, 2, 3, 0]];
    assert_eq!(
        orders.map(|order| severity("", &order, Some(matrix))),
        [None, Some(Warning), Some(Error)]
    );
}

#[test]
fn without_the_topology_it_is_a_warning() {
    assert_eq!(severity("", &ROTATED, None), Some(Warning));
    assert_eq!(severity("", &[0, 2, 5], None), None);
    let template = system(INTEL, &[pci(1, "0x030200", "")]);
    assert_eq!(severity("", &ROTATED, Some(&template)), Some(Warning));
}
