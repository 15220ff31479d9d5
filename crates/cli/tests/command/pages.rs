//! What can be told of the pages without a browser. `cargo xtask test-pages` tests the rest.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use serde_json::{Value, json};

use crate::{axis, json, meshplan, refused, stdout, text};

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    text.split_once(start).unwrap().1.split_once(end).unwrap().0
}

fn data(page: &str) -> Value {
    serde_json::from_str(between(page, r#"type="application/json">"#, "</script>")).unwrap()
}

fn groups(report: &Value, name: &str) -> Vec<Vec<u32>> {
    serde_json::from_value(axis(report, name)["groups"].clone()).unwrap()
}

/// The ranks of each colour but grey, in the picture's panel for `name`.
fn coloured<'a>(picture: &'a str, name: &str) -> BTreeMap<&'a str, BTreeSet<u32>> {
    let panel = between(picture, &format!("<title>{name}</title>"), "</g>\n</g>");
    let mut ranks: BTreeMap<_, BTreeSet<u32>> = BTreeMap::new();
    for cell in panel.lines().filter(|line| line.contains("/><text")) {
        let rank = between(cell, r#"y="20">"#, "<").parse().unwrap();
        ranks.entry(between(cell, "fill=\"", "\"")).or_default().insert(rank);
    }
    ranks.remove("#e1e5ea");
    ranks
}

#[test]
fn the_readmes_picture_is_the_commands() {
    let kept = include_str!("../../../../docs/mesh.svg").replace("\r\n", "\n");
    let line = "plan --nodes 4 --devices-per-node 8 --svg";
    assert!(text(line) == kept, "run `cargo xtask {line} docs/mesh.svg`");
}

#[test]
fn the_page_holds_the_plans_groups_and_hosts() {
    for (flags, names) in [
        ("--world 1", "dp_replicate dp_shard"),
        ("--hosts a,b,a,b", "dp_replicate dp_shard dp"),
        ("--world 16 --tp 2 --ep 4", "dp_replicate dp_shard tp dp ep edp_shard edp"),
        ("--world 12 --nodes 2 --mesh pp=1,x=3,y=_", "pp x y"),
    ] {
        let report = json(&format!("plan {flags}"), 0);
        let data = data(&text(&format!("plan {flags} --html -")));
        let choices = data["axes"].as_array().unwrap();
        let offered: Vec<_> = choices.iter().map(|one| one["name"].as_str().unwrap()).collect();
        assert_eq!(offered.join(" "), names);
        for (choice, name) in choices.iter().zip(offered) {
            assert_eq!(choice["members"], json!(groups(&report, name).concat()));
        }
    }
    let data = data(&text("plan --hosts a,b,a,b --rank 3 --html -"));
    let nodes = json!([{"name": "a", "ranks": [0, 2]}, {"name": "b", "ranks": [1, 3]}]);
    assert_eq!((&data["nodes"], &data["pinned"]), (&nodes, &json!(3)));
}

#[test]
fn a_colour_in_the_picture_is_one_group() {
    for flags in ["--hosts a,b,a,b,c,c,d,d --pp 2", "--world 64 --pp 2 --tp 2"] {
        let report = json(&format!("plan {flags}"), 0);
        let picture = text(&format!("plan {flags} --svg"));
        for name in ["pp", "dp_replicate", "dp_shard"] {
            let groups: Vec<_> =
                groups(&report, name).into_iter().map(BTreeSet::from_iter).collect();
            let coloured = coloured(&picture, name);
            assert_eq!(coloured.len(), groups.len().min(13));
            assert!(coloured.values().all(|ranks| groups.contains(ranks)), "{coloured:?}");
        }
    }
}

#[test]
fn a_picture_takes_any_size_and_a_page_has_a_limit() {
    let picture = text("plan --world 16777216 --pp 4 --rank 5000000 --svg -");
    assert!(picture.len() < 100_000 && picture.contains("more nodes"));
    assert!(coloured(&picture, "pp").values().any(|ranks| *ranks == [5_000_000, 9_194_304].into()));
    assert!(text("plan --world 16384 --nodes 1 --svg").len() < 10_000);
    refused(
        "plan --world 262152 --html -",
        "a page holds up to 262144 ranks, and this plan has 262152",
    );
}

#[test]
fn names_stay_text() {
    let dir = tempfile::tempdir().unwrap();
    let job = dir.path().join("job.json");
    let name = "</script><q>&\"\u{1}\u{ffff}\u{202e}";
    fs::write(&job, json!({"format": 1, "cluster": {"hosts": [name, "b"]}}).to_string()).unwrap();
    let draw = |flag| text(&format!("plan {} --mesh {name}=2 {flag} -", job.display()));
    let page = draw("--html");
    let picture = draw("--svg");
    for drawing in [&page, &picture] {
        assert!(!drawing.contains("<q>") && !drawing.contains(['\u{1}', '\u{ffff}', '\u{202e}']));
        assert!(drawing.contains("&#60;/script&#62;&#60;q&#62;&#38;&#34;"));
    }
    let (data, spelt) = (data(&page), json!(r#"</script><q>&"\u{1}\u{ffff}\u{202e}"#));
    assert_eq!([&data["nodes"][0]["name"], &data["axes"][0]["name"]], [&spelt; 2]);
}

#[test]
fn files_come_with_the_report_and_replace_only_their_like() {
    let dir = tempfile::tempdir().unwrap();
    let run = |line: &str, code| stdout(meshplan(line).current_dir(&dir).output().unwrap(), code);
    let read = |name: &str| fs::read_to_string(dir.path().join(name)).unwrap();
    for world in [2, 4] {
        let report =
            run(&format!("plan --world {world} --html page --svg a.svg --save job.toml"), 0);
        assert_eq!(report, text(&format!("plan --world {world}")));
        assert_eq!(read("page"), text(&format!("plan --world {world} --html -")));
        assert_eq!(read("a.svg"), text(&format!("plan --world {world} --svg")));
    }
    let job = read("job.toml");
    run("plan --world 2 --html new.html --svg job.toml", 2);
    run("plan --world 0 --html new.html", 2);
    assert_eq!((read("job.toml"), fs::read_dir(&dir).unwrap().count()), (job, 3));

    let job = dir.path().join("job.toml");
    refused(
        &format!("plan --world 2 --html {}", job.display()),
        "exists and is no page or picture",
    );
    refused("plan --world 2 --html - --svg", "`--html` and `--svg` both write to \"-\"");
    refused("plan --world 2 --html nowhere/a.html", "cannot write \"nowhere/a.html\"");
}

#[test]
fn findings_are_on_the_page_and_beside_a_printed_picture() {
    let flags = "plan --hosts a*8,b*4";
    assert!(text(&format!("{flags} --html -")).contains("<code>uneven-nodes</code>"));
    let output = meshplan(&format!("{flags} --svg")).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("warning[uneven-nodes]"));
    assert!(stdout(output, 0).ends_with("</svg>\n"));
}

const TOPOLOGY: &str = "../topo/tests/samples/topology-v1.xml";

/// The label of each box in the whole job's tree that has `mark`.
fn marked(page: &str, mark: &str) -> Vec<String> {
    let items = between(page, "<svg", "</svg>").split("<g class=\"").skip(1);
    let items = items.filter(|item| item.split('"').next().unwrap().contains(mark));
    items.map(|item| between(item.rsplit("<text").next().unwrap(), ">", "<").to_owned()).collect()
}

#[test]
fn the_tree_marks_the_limit_of_each_kind_and_the_idle_nics() {
    let page = text(&format!("doctor {TOPOLOGY} --nodes 2 --html -"));
    assert_eq!(marked(&page, "bottleneck"), ["switch · 0000:10:00.0"]);
    assert_eq!(marked(&page, "idle"), [1, 2, 3].map(|n| format!("NIC {n} · mlx5_{n}, idle")));
    assert!(page.contains("<code>no-gpudirect</code>") && page.contains("turn GPUDirect RDMA on"));

    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("topo.xml");
    let xml = fs::read_to_string(TOPOLOGY).unwrap();
    let direct = xml.replace("gdr=\"0\"", "gdr=\"1\"");
    let second_switch = r#"<pci busid="0000:20:00.0""#;
    let second_cpu = xml.lines().nth(1).unwrap().replace("numaid=\"0", "numaid=\"1");
    let two_cpus = xml.replace(second_switch, &format!("</cpu>{second_cpu}{second_switch}"));
    for (xml, flags, expected) in [
        (xml, "", "18 NVLinks, among GPUs 0-3"),
        (direct.clone(), "--nodes 2 --set NCCL_IB_HCA=mlx5_3", "card · 0000:24:00.0"),
        (direct.replace("200000", "10000"), "--nodes 2 --set NCCL_IB_HCA=mlx5_1", "NIC 1 · mlx5_1"),
        (
            direct,
            "--set NCCL_P2P_DISABLE=1 --set CUDA_VISIBLE_DEVICES=2,3",
            "switch · 0000:20:00.0",
        ),
        (
            two_cpus.replace("143", "79"),
            "--set NCCL_P2P_DISABLE=1 --set NCCL_NET_DISABLE_INTRA=1",
            "bottleneck",
        ),
    ] {
        fs::write(&file, xml).unwrap();
        let marked =
            marked(&text(&format!("doctor {} {flags} --html -", file.display())), "bottleneck");
        assert!(marked.len() == 1 && marked[0].contains(expected), "{flags}: {marked:?}");
    }
}

#[test]
fn doctor_writes_a_page_for_any_evidence_but_never_over_it() {
    let dir = tempfile::tempdir().unwrap();
    let page = dir.path().join("page.html");
    let dump = dir.path().join("topo.xml");
    let graph = "doctor ../topo/tests/samples/graph-v1.xml";
    assert_eq!(text(&format!("{graph} --html {}", page.display())), text(graph));
    let page = fs::read_to_string(page).unwrap();
    assert!(page.contains("Observed rings") && page.contains("no PCI tree"));

    fs::copy(TOPOLOGY, &dump).unwrap();
    refused(&format!("{graph} --html {}", dump.display()), "exists and is no page or picture");
    assert_eq!(fs::read(dump).unwrap(), fs::read(TOPOLOGY).unwrap());
}
