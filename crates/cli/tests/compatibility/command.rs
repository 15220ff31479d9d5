//! The flags, JSON fields, finding codes and exit codes of release 0.1.0, as `release-0.1.toml`
//! records them. A later release may add to each.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    process::{Command, Output},
};

use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Release {
    finding_codes: Vec<String>,
    /// Input files by name, besides the samples.
    files: BTreeMap<String, String>,
    subcommands: BTreeMap<String, Subcommand>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Subcommand {
    flags: Vec<String>,
    /// Each field that the runs showed, as `path: type`.
    #[serde(default)]
    fields: BTreeSet<String>,
    runs: Vec<Run>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Run {
    /// Variables, then arguments.
    line: String,
    exit: i32,
    /// Each finding, as `severity code`.
    #[serde(default)]
    findings: BTreeSet<String>,
}

fn release() -> Release {
    toml::from_str(include_str!("release-0.1.toml")).unwrap()
}

fn meshplan(line: &str, folder: &Path) -> Output {
    let is_variable = |word: &&str| word.starts_with(|c: char| c.is_ascii_uppercase());
    let variables = line.split_whitespace().take_while(is_variable);
    Command::new(env!("CARGO_BIN_EXE_meshplan"))
        .env_clear()
        .envs(variables.filter_map(|word| word.split_once('=')))
        .args(line.split_whitespace().skip_while(is_variable))
        .current_dir(folder)
        .output()
        .unwrap()
}

fn write_inputs(release: &Release, folder: &Path) {
    for samples in ["../topo/tests/samples", "../meshplan/tests/samples"] {
        for file in fs::read_dir(samples).unwrap() {
            let file = file.unwrap();
            fs::copy(file.path(), folder.join(file.file_name())).unwrap();
        }
    }
    for (name, text) in &release.files {
        fs::write(folder.join(name), text).unwrap();
    }
}

fn collect_fields(path: &str, value: &Value, fields: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(items) => {
            for item in items {
                collect_fields(&format!("{path}[]"), item, fields);
            }
            "array"
        }
        Value::Object(entries) => {
            for (key, entry) in entries {
                collect_fields(&format!("{path}.{key}"), entry, fields);
            }
            "object"
        }
    };
    fields.insert(format!("{path}: {kind}"));
}

fn findings_of(report: &Value) -> BTreeSet<String> {
    let label = |finding: &Value| {
        format!("{} {}", finding["severity"].as_str().unwrap(), finding["code"].as_str().unwrap())
    };
    report["findings"].as_array().unwrap().iter().map(label).collect()
}

#[test]
fn every_flag_is_still_there() {
    for (name, subcommand) in release().subcommands {
        let help = meshplan(&format!("{name} --help"), Path::new(".")).stdout;
        let help = String::from_utf8(help).unwrap();
        let options = help.split("Examples:").next().unwrap();
        let words: BTreeSet<&str> = options.split([' ', ',', '\n', '[', ']']).collect();
        for flag in subcommand.flags {
            assert!(words.contains(&*flag), "`meshplan {name}` has lost {flag}");
        }
    }
}

#[test]
fn runs_keep_their_exit_codes_findings_and_fields() {
    let release = release();
    let folder = tempfile::tempdir().unwrap();
    write_inputs(&release, folder.path());
    for (name, subcommand) in &release.subcommands {
        let mut fields = BTreeSet::new();
        for run in &subcommand.runs {
            let output = meshplan(&format!("{} --format json", run.line), folder.path());
            assert_eq!(output.status.code(), Some(run.exit), "`{}`: {output:?}", run.line);
            if run.exit == 2 {
                assert!(output.stdout.is_empty() && !output.stderr.is_empty(), "`{}`", run.line);
            } else if !subcommand.fields.is_empty() {
                let report: Value = serde_json::from_slice(&output.stdout).unwrap();
                assert_eq!(report["format"], 1, "`{}`", run.line);
                let found = findings_of(&report);
                assert!(run.findings.is_subset(&found), "`{}` finds only {found:?}", run.line);
                collect_fields("", &report, &mut fields);
            }
        }
        let lost: Vec<_> = subcommand.fields.difference(&fields).collect();
        assert!(lost.is_empty(), "the JSON of `meshplan {name}` has lost {lost:#?}");
    }
}

fn collect_sources(folder: &Path, sources: &mut String) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() && !path.ends_with("tests") {
            collect_sources(&path, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            *sources += &fs::read_to_string(path).unwrap();
        }
    }
}

/// Many findings need a GPU or a launcher, so the runs cannot show them all.
#[test]
fn every_finding_code_is_still_in_the_source_and_the_docs() {
    let mut sources = String::new();
    collect_sources(Path::new(".."), &mut sources);
    let page = fs::read_to_string("../../docs/findings.md").unwrap();
    for code in release().finding_codes {
        assert!(sources.contains(&format!("\"{code}\"")), "no crate has the code {code}");
        assert!(page.contains(&format!("| `{code}` |")), "docs/findings.md has lost {code}");
    }
}
