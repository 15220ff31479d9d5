use std::{fs, io::Write, process::Stdio};

use serde_json::json;

use crate::{axis, codes, json, meshplan, refused, stdout, text};

#[test]
fn the_readme_shows_the_real_output() {
    let shown = text("plan --world 2 --strategy hybrid");
    assert!(shown.starts_with("1 × 2 mesh"), "{shown}");
    let readme =
        fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../README.md")).unwrap();
    assert!(readme.replace('\r', "").contains(&shown), "{shown}");
}

#[test]
fn json_has_the_documented_fields() {
    let report = json("plan --hosts a,b,a,b --strategy HSDP", 0);
    assert_eq!((&report["format"], &report["findings"]), (&json!(1), &json!([])));
    assert_eq!((&report["cluster"]["world"], &report["cluster"]["nodes"]), (&json!(4), &json!(2)));
    let shard = axis(&report, "dp_shard");
    assert_eq!(shard["groups"], json!([[0, 2], [1, 3]]));
    assert_eq!(shard["group_name"], axis(&report, "dp_shard_cp")["group_name"]);
    let scopes = ["tp", "dp_shard", "dp_replicate"]
        .map(|name| axis(&report, name)["scope"].as_str().unwrap());
    assert_eq!(scopes, ["none", "intra_node", "inter_node"]);
}

#[test]
fn large_worlds_list_groups_only_when_asked() {
    let groups = |flags: &str| {
        axis(&json(&format!("plan --devices-per-node 8 {flags}"), 0), "dp_shard")["groups"].clone()
    };
    assert_eq!(groups("--world 4096").as_array().unwrap().len(), 512);
    assert_eq!(groups("--world 4104"), json!(null));
    assert_eq!(groups("--world 4104 --groups").as_array().unwrap().len(), 513);
    assert_eq!(groups("--world 4104 --rank 9"), json!([[8, 9, 10, 11, 12, 13, 14, 15]]));
}

#[test]
fn eight_devices_are_assumed_only_where_nothing_else_serves() {
    let assumed =
        |flags: &str| codes(&json(&format!("plan {flags}"), 0)).contains(&"assumed-devices");
    assert!(assumed("--world 16") && assumed("--nodes 2"));
    assert!(
        !assumed("--world 32 --nodes 2")
            && !assumed("--world 16 --ranks-per-node 16")
            && !assumed("--hosts a*16")
    );
}

#[test]
fn text_stays_small_at_any_size() {
    for flags in [
        "--world 100000 --tp 2 --rank 777",
        "--world 16777216 --nodes 1",
        "--world 100000 --ranks-per-node 1",
    ] {
        let shown = text(&format!("plan {flags}"));
        assert!(shown.lines().count() < 30 && shown.len() < 2500, "{shown}");
    }
}

#[test]
fn names_cannot_steer_the_terminal() {
    let mut command =
        meshplan("CLICOLOR_FORCE=1 plan --hosts a\x1b]0;x\x07b --mesh x\x1b]0;y\x07=1");
    let output = command.output().unwrap();
    assert!(!output.stderr.contains(&7) && !output.stdout.contains(&7), "{output:?}");
    assert!(!text("plan --world 2").contains('\x1b'));
}

#[test]
fn bad_flags_exit_2_with_a_fix() {
    refused("plan --world 0", "`--world` is \"0\"; use a whole number from 1 to 16777216");
    refused("plan --world -8", "from 1 to 16777216");
    refused("plan --world 8 --tp 99999999999999999999", "from 1 to 16777216");
    refused("plan --world 12", "for 6 + 6 set `--ranks-per-node 6`");
    refused("plan --world 8 --rank 8", "use ranks from 0 to 7");
    refused("plan --world 8 --mesh a=2,a=4", "named twice");
    refused("plan --world 8 --mesh a=-1", "or _ to infer it");
    refused("plan --world 8 --mesh a=8 --strategy full", "`--strategy` and `--mesh`");
    refused("plan no-such-file.toml", "cannot read \"no-such-file.toml\"");
}

#[test]
fn a_saved_plan_reads_back_from_a_file_or_standard_input() {
    let folder = tempfile::tempdir().unwrap();
    let run =
        |line: &str, code| stdout(meshplan(line).current_dir(&folder).output().unwrap(), code);
    let shown = run("plan --world 32 --tp 2 --ep 4 --save plan.toml", 0);
    let groups = shown.split("warning").next().unwrap();
    assert!(run("plan plan.toml", 0).starts_with(groups));
    run("plan plan.toml --save ./plan.toml", 2);

    let mut child =
        meshplan("plan -").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let saved = run("plan plan.toml --save - --format json", 0);
    child.stdin.take().unwrap().write_all(saved.as_bytes()).unwrap();
    assert!(stdout(child.wait_with_output().unwrap(), 0).starts_with(groups));
}

#[test]
fn a_closed_pipe_is_no_failure() {
    for format in ["text", "json"] {
        let mut command = meshplan(&format!("plan --world 65536 --groups --format {format}"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        drop(child.stdout.take());
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn the_text_has_hashes_only_when_asked() {
    let report = json("plan --world 2", 0);
    let hashes = [&report["fingerprint"], &axis(&report, "dp_shard")["group_name"]];
    let plain = text("plan --world 2");
    let with_hashes = text("plan --world 2 --hashes");
    for hash in hashes.map(|hash| hash.as_str().unwrap()) {
        assert!(!plain.contains(hash) && with_hashes.contains(hash), "{plain}{with_hashes}");
    }
    assert!(!plain.contains("none needed"), "{plain}");
}

#[test]
fn a_setting_is_a_flag_unless_it_comes_from_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let job = folder.path().join("job.toml");
    fs::write(&job, "format = 1\ncluster.world = 8\nmesh.shard = 3\n").unwrap();
    refused(&format!("plan {}", job.display()), "`shard = 3`");
    refused(&format!("plan {} --shard 5", job.display()), "`--shard 5`");
    // Text of the user's that looks like a setting is left as it is.
    refused("plan --world 8 --strategy `tp`", "\"`tp`\"");
}
