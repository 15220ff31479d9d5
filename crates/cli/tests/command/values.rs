//! Flags take values as people type them.

use serde_json::json;

use crate::{axis, json, refused, text};

const WORK: &str = "estimate --nodes 2 --devices-per-node 8 --gpu H100 --preset llama3-1b";

#[test]
fn an_estimate_is_the_same_however_its_values_are_written() {
    let plain = "--seq-len 8192 --network-gbps 400 --precision bf16 --set compile=true --tp 2";
    let typed = "--seq-len 8k --network-gbps 400G --precision torch.bfloat16 --set compile=True";
    let expected = json(&format!("{WORK} {plain}"), 0);
    assert_eq!(json(&format!("{WORK} {typed} --tp 2"), 0), expected);
    assert_eq!(json(&format!("{WORK} {} --tp 2", typed.replace("8k", "8_192")), 0), expected);
}

#[test]
fn sizes_and_lists_of_plan_and_axes() {
    let plan = json("plan --world 4k --mesh a=_,b=2, --rank 1_000", 0);
    assert_eq!((&axis(&plan, "a")["size"], &plan["rank"]), (&json!(2048), &json!(1000)));

    let flags = "--names x,_, --shape 4k,4_096, --partial b, --to _,a, --rank 0";
    let axes = json(&format!("axes --mesh a=2,b=2, --rule x=a {flags}"), 0);
    assert_eq!(axes["shards"][0]["shape"], json!([2048, 4096]));
    assert_eq!(axes["placements"], json!(["S0", "P"]));
    refused("axes --mesh a=2 --shape 8,,8", "dim 1 of `--shape` is \"\"");
}

#[test]
fn sizes_times_and_bandwidths_of_check() {
    let flags = "--sizes 1Ki,4_096, --timeout 2min --min-busbw 8000Tb/s";
    let report = json(&format!("check --world 2 --nodes 1 {flags}"), 1);
    let timings = axis(&report, "dp_shard")["groups"][0]["timings"].as_array().unwrap();
    assert_eq!((&timings[0]["bytes"], &timings[3]["bytes"]), (&json!(1024), &json!(4096)));
    let message = report["findings"][0]["message"].as_str().unwrap();
    assert!(message.contains("under 1000000 GB/s"), "{message}");
    refused("check --world 2 --timeout 3days", "such as 30s or 5min");
}

#[test]
fn sizes_and_types_of_train() {
    let small = "train --layers 1 --hidden 8 --global-batch 1 --seq-len 4 --steps 1";
    let losses = |flags: &str| json(&format!("{small} {flags}"), 0)["losses"].clone();
    let plain = losses("--ffn 1024 --precision bf16 --seed 1000");
    assert_eq!(losses("--ffn 1k --precision torch.bfloat16 --seed 1_000"), plain);
    assert_ne!(losses("--ffn 1k --precision float32 --seed 1_000"), plain);
    refused("train --precision half", "use fp32 or bf16");
    assert!(text("train --help").contains("[possible values: fp32, bf16]"));
}
