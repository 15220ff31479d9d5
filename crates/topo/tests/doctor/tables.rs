//! The tables of benchmarks.

use mesh::Severity::{Error, Warning};

use crate::{diagnose, evidence, finds, machines::*, refused};

/// An all-reduce over 16 ranks, pasted without its list of devices.
pub const TABLE: &str = "\
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
        1024           256     float     sum      -1    40.00    0.03    0.05      0    40.00    0.03    0.05      0
  1073741824     268435456     float     sum      -1    11185   96.00  180.00      0    11185   96.00  180.00      0
# Out of bounds values : 0 OK
";

fn peaks(text: &str) -> Vec<(Option<String>, f64)> {
    let evidence = evidence(&[text]);
    evidence.benchmarks().iter().map(|table| (table.collective.clone(), table.busbw_gb_s)).collect()
}

#[test]
fn columns_are_found_in_any_release_and_under_a_prefix() {
    let reduced = (Some("all_reduce".to_owned()), 180.0);
    let prefixed: String = TABLE.lines().map(|line| format!(" 0: {line}\n")).collect();
    assert_eq!(peaks(&(prefixed + TABLE)), [reduced.clone(), reduced]);
    let old_gather =
        "  134217728  4194304  float  13422  10.00  8.75  2e-07  13422  10.00  8.75  0e+00\n";
    assert_eq!(peaks(old_gather), [(None, 8.75)]);
    assert_eq!(diagnose(&[old_gather], "", None).findings(), []);
    let summary = "The average bandwidth of all_reduce with a 2.0GB payload (5 trials, 16 ranks):\n busbw: 80.0 Gbps\n";
    assert_eq!(peaks(summary), [(Some("all_reduce".to_owned()), 10.0)]);
    refused(TABLE.lines().next().unwrap(), &["a:1:", "expected rows"]);
}

#[test]
fn a_row_that_the_log_broke_into_is_joined_again() {
    let record = "7f3a:9:9 [0] NCCL INFO AllReduce: 1073741824 Bytes -> Algo RING proto SIMPLE\n";
    let broken = TABLE.replace(
        "-1    11185   96.00  180.00      0",
        &format!("-1{record}    11185   96.00  180.00      0{record}"),
    );
    assert_eq!(peaks(&broken), peaks(TABLE));
    assert_eq!(diagnose(&[&broken], "", None).findings(), []);
}

#[test]
fn a_table_is_held_to_the_rings_of_its_own_number_of_nodes() {
    let healthy = diagnose(&[TABLE, &eight_gpus()], "", None);
    assert_eq!((healthy.nodes(), healthy.findings()), (2, &[][..]));
    assert_eq!(diagnose(&[TABLE, &eight_gpus()], "", 1).findings(), []);
    let slow = TABLE.replace("11185   96.00  180.00", "44739   24.00   45.00");
    finds(
        &diagnose(&[&slow, &eight_gpus()], "", None),
        Warning,
        "slow-benchmark",
        &["45 GB/s", "carry 192", "[a:3]"],
    );
    let crawling = TABLE.replace("11185   96.00  180.00", "671089   1.60   3.00");
    finds(&diagnose(&[&crawling], "", None), Warning, "slow-benchmark", &["100 Gb/s"]);
}

#[test]
fn small_sizes_say_nothing_of_bandwidth() {
    let diagnosis = diagnose(&[&TABLE.lines().take(2).collect::<Vec<_>>().join("\n")], "", 2);
    assert_eq!(diagnosis.findings(), []);
    assert!(diagnosis.unknowns().iter().any(|unknown| unknown.contains("stops at 1024 bytes")));
}

#[test]
fn wrong_values_are_an_error() {
    let wrong = |from, to| diagnose(&[&TABLE.replace(from, to)], "", None);
    finds(
        &wrong("180.00      0\n", "180.00  1e+06\n"),
        Error,
        "wrong-results",
        &["1e+06", "[a:3]"],
    );
    finds(&wrong("0 OK", "2 FAILED"), Error, "wrong-results", &["[a:4]"]);
}

#[test]
fn a_summary_ends_the_list_of_devices_above_it() {
    let rank = |host| format!("#  Rank  0 Group  0 Pid  1 on {host} device  0 [0x07] H100\n");
    let summary = "The average bandwidth of all_reduce with a 2.0GB payload (5 trials):\n";
    let text = [&rank("a"), &rank("b"), summary, &rank("c"), TABLE].concat();
    assert_eq!(peaks(&text), peaks(TABLE));
}
