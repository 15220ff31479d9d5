//! XML and matrices: pasted, partial, cut and foreign.

use mesh::Severity::{Note, Warning};
use meshplan_topo::{Evidence, FileKind, PathType, Settings, Topology};
use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

use crate::{diagnose, evidence, finds, logs, machines::*, node, refused, tables};

const GRAPH: &str = include_str!("../samples/graph-v1.xml");

const MATRIX: &str = "\
\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV4\tSYS\tPXB\tSYS\t0-15\t0\t\tN/A
GPU1\tNV4\t X \tSYS\tPIX\tSYS\t0-15\t0\t\tN/A
GPU2\tSYS\tSYS\t X \tSYS\tNODE\t16-31\t1\t\tN/A
NIC0\tPXB\tPIX\tSYS\t X \tSYS
NIC1\tSYS\tSYS\tNODE\tSYS\t X

NIC Legend:

  NIC0: mlx5_4
  NIC1: mlx5_9
";

#[test]
fn any_encoding_and_line_ending_reads_alike() {
    for text in [eight_gpus(), MATRIX.to_owned()] {
        let windows = text.replace('\n', "\r\n");
        let marked = format!("\u{feff}{windows}");
        let wide =
            |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
        let forms: [Vec<u8>; 4] = [
            marked.clone().into(),
            text.replace(' ', "\u{a0}").into(),
            wide(&marked, u16::to_le_bytes),
            wide(&marked, u16::to_be_bytes),
        ];
        for bytes in forms {
            assert_eq!(Topology::read("node", &bytes[..]).unwrap(), node(&text));
        }
    }
}

#[test]
fn a_pasted_issue_can_hold_every_kind() {
    let quoted: String =
        MATRIX.lines().map(|line| format!("> {}\n", line.replace('\t', "  "))).collect();
    let pasted = format!(
        "It is slow!\n```xml\n$ cat topo.xml\n{}```\n{quoted}\n{GRAPH}{}{}",
        eight_gpus(),
        logs::tree(),
        tables::TABLE
    );
    let evidence = evidence(&[&pasted]);
    use FileKind::{Graph, Log, Matrix, Table};
    assert_eq!(evidence.files().next().unwrap().1, [FileKind::Topology, Graph, Log, Matrix, Table]);
    let node = evidence.topology().unwrap();
    assert_eq!((node.devices_per_node(), node.source().line()), (8, Some(4)));
}

#[test]
fn xml_on_one_long_line_is_read() {
    let padded = eight_gpus().replace("</cpu>", &format!("<!--{}--></cpu>", "é".repeat(700_000)));
    assert_eq!(node(&padded.replace('\n', "")).nics().len(), 8);
}

#[test]
fn what_nccl_recorded_wins_if_it_is_of_this_job() {
    let xml = without_gpudirect(&eight_gpus());
    let diagnosis = diagnose(&[GRAPH, &xml], "2.20.5", None);
    let rings = diagnosis.rings().unwrap();
    assert_eq!(
        (diagnosis.nodes(), rings.channels(), rings.gb_s(), rings.nics()),
        (2, 1, 20.0, &[0, 2][..])
    );
    assert_eq!(rings.observed().unwrap().to_string(), "a:2");
    assert_eq!(
        diagnosis.predicted().map(|rings| (rings.gb_s(), rings.observed())),
        Some((40.0, None))
    );
    finds(&diagnosis, Warning, "idle-nics", &["NCCL built put 20 GB/s on NICs 0, 2", "allow 40"]);

    let one_node = diagnose(&[GRAPH, &xml], "", 1);
    assert_eq!(one_node.rings().unwrap().gb_s(), 360.0);
    finds(&one_node, Note, "unmatched-rings", &["20 GB/s"]);
    finds(&diagnose(&[GRAPH], "", None), Warning, "idle-nics", &["5 NICs or more"]);
}

#[test]
fn a_matrix_gives_paths_and_islands_but_no_speeds() {
    let diagnosis = diagnose(&[MATRIX], "", 2);
    let (node, paths) = (diagnosis.topology().unwrap(), diagnosis.paths().unwrap());
    assert_eq!((node.islands(), node.nics()[1].name()), (vec![vec![0, 1], vec![2]], "mlx5_9"));
    assert_eq!(
        [paths.gpu_gpu[0][1].kind, paths.gpu_nic[0][0].kind, paths.gpu_nic[2][1].kind],
        [PathType::Nvl, PathType::Pxb, PathType::Phb]
    );
    assert_eq!((paths.gpu_nic[0][0].gb_s, diagnosis.rings()), (None, None));
    assert!(diagnosis.unknowns()[0].starts_with("link speeds"));
    finds(&diagnosis, Note, "far-nics", &["GPU 2;", "[a:4]"]);
}

#[test]
fn a_matrix_betrays_nvswitch_and_a_gpu_that_fell_off_it() {
    let matrix = "GPU0 GPU1 GPU2 GPU3
        GPU0 X NV18 NV18 SYS
        GPU1 NV18 X NV18 SYS
        GPU2 NV18 NV18 X SYS
        GPU3 SYS SYS SYS X";
    finds(&diagnose(&[matrix], "", 1), Warning, "nvlink-down", &["GPU 3", "[a:5]"]);
    let reversed = diagnose(&[matrix], "CUDA_VISIBLE_DEVICES=2,1,0", 1);
    finds(&reversed, Warning, "nvls-rank-order", &["The full topology would tell"]);
}

#[test]
fn a_partial_file_gives_its_slots_and_says_what_it_lacks() {
    let slots = [pci(2, "0x030200", ""), pci(3, "0x020700", "")];
    let template = system(INTEL, &[switch(1, &slots) + &pci(4, "0x030200", "")]);
    assert_eq!((node(&template).devices_per_node(), node(&template).gpus()), (2, &[][..]));
    let diagnosis = diagnose(&[&template], "", 2);
    finds(
        &diagnosis,
        Note,
        "partial-topology",
        &["2 GPU slots", "1 of the GPUs", "NCCL_TOPO_DUMP_FILE"],
    );
    assert_eq!(diagnosis.rings(), None);
    let bare = r#"<system version="1"><cpu numaid="0"><pci busid="0000:00:16.0"/></cpu></system>"#;
    assert!(
        Topology::read("a", bare.as_bytes())
            .unwrap_err()
            .to_string()
            .contains("does not show a node's GPUs")
    );
}

#[test]
fn a_dump_of_a_whole_nvlink_domain_gives_one_host() {
    let host = |hash| grace().replace("<cpu ", &format!("<cpu host_hash=\"{hash}\" "));
    let both =
        host("0x1").replace("</system>", "") + &host("0x2").replace("<system version=\"1\">", "");
    assert_eq!(node(&both).devices_per_node(), 2);
    finds(&diagnose(&[&both], "", 1), Note, "nvlink-domain", &["2 hosts"]);
}

#[test]
fn cut_and_foreign_files_are_refused_with_their_line() {
    let xml = eight_gpus();
    refused(
        xml.lines().take(6).collect::<Vec<_>>().join("\n"),
        &["a:6:", "expected </pci> to close line 3"],
    );
    refused(&xml[..xml.find("sm=").unwrap() + 5], &["a:5:", "cut"]);
    refused(xml.replace("sm=\"90\"", "sm=\"hopper\""), &["a:5:", "sm=\"hopper\"", "whole number"]);
    refused(xml.replace("<gpu dev=\"1\"", "<gpu dev=\"0\""), &["repeats the GPU at a:5"]);
    refused(GRAPH.replace("nchannels=\"1\"", "nchannels=\"2\""), &["a:2:", "expected 2"]);
    refused(MATRIX.lines().take(3).collect::<Vec<_>>().join("\n"), &["a:3:", "the row of GPU2"]);
    refused(&MATRIX[..MATRIX.find("PIX").unwrap()], &["a:3:", "nothing under NIC0"]);
    refused("  GPU0 GPU1\nGPU0 X OK\nGPU1 OK X\n", &["a:2:", "topo -p2p"]);
    refused("\n<html>\n</html>", &["a:2:", "<html>", "NCCL's topology or graph XML"]);
    refused("", &["a:1:", "empty"]);
    refused([0x1f, 0x8b, 8, 0], &["plain text in UTF-8"]);
}

#[test]
fn limits_hold() {
    let wrapped = |inside: String| format!("<system version=\"1\"><cpu>{inside}</cpu></system>");
    refused(wrapped("<pci busid=\"0\">".repeat(50_000)), &["64 levels"]);
    refused(wrapped(format!("{}\n", " ".repeat(1 << 19)).repeat(33)), &["16 MiB"]);
    refused(wrapped((0..65).map(|dev| gpu(dev, 90, "")).collect()), &["64 GPUs"]);
    refused(
        format!("<!DOCTYPE system [<!ENTITY a \"b\">]>\n{}", eight_gpus()),
        &["a:1:", "entities"],
    );
    refused(eight_gpus().replace("mlx5_0", "&a;"), &["entities"]);
    refused(format!("\nx NCCL INFO {}\n", "x".repeat(1 << 20)), &["a:2:", "1 MiB"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_is_diagnosed_or_refused_with_a_line(
        file in 0..5usize,
        edits in prop::collection::vec((any::<Index>(), 0..12usize, "[0-9 \n\"<>/=é-]{0,4}|4294967295"), 1..4),
    ) {
        let mut bytes = [bridged([1, 0, 3, 2]), GRAPH.into(), MATRIX.into(), logs::tree(), tables::TABLE.into()][file].clone().into_bytes();
        for (at, length, text) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + length), text.bytes());
        }
        let mut evidence = Evidence::default();
        match evidence.read("a", &bytes[..]) {
            Ok(()) => prop_assert!(evidence.diagnose(&Settings::default(), Some(2)).is_ok()),
            Err(refusal) => prop_assert!(refusal.to_string().starts_with("a:"), "{refusal}"),
        }
    }
}

#[test]
fn without_its_legend_a_matrix_names_no_nic_and_loses_none() {
    let cut = MATRIX.split_once("NIC Legend").unwrap().0;
    let diagnosis = crate::diagnose(&[cut], "NCCL_IB_HCA=mlx5", 2);
    let names: Vec<_> = diagnosis.topology().unwrap().nics().iter().map(|nic| nic.name()).collect();
    assert_eq!(names, ["", ""]);
}
