//! Each kind of file, in the forms that people, Windows and editors save it in. A form gives the
//! clean file's result, or a message that names the cause.
#![cfg(feature = "files")]

use std::{error::Error, fs, path::PathBuf};

use meshplan::{
    Job,
    topo::{Evidence, Settings},
};

type Outcome = Result<String, Box<dyn Error>>;
type Reader = fn(&[u8]) -> Outcome;

const PLANS: [&str; 4] = ["job-v1.toml", "rules-v1.toml", "plan-v1.toml", "plan-v1.json"];
const EVIDENCE: [&str; 4] = ["node.xml", "pairs.txt", "all-gather.txt", "nccl.log"];

fn sample(name: &str) -> String {
    let path: PathBuf = [env!("CARGO_MANIFEST_DIR"), "tests/samples", name].iter().collect();
    fs::read_to_string(path).unwrap().replace("\r\n", "\n")
}

fn planned(bytes: &[u8]) -> Outcome {
    let job = Job::read("job", bytes)?;
    let plan = job.plan()?;
    Ok(format!("{} {:?} {:?}", plan.fingerprint(), plan.findings(), job.rules(&plan)?))
}

fn estimated(key: &str, bytes: &[u8]) -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("Копия (2).TXT");
    fs::write(&path, bytes)?;
    let mut job = Job::parse(
        "format = 1
         cluster = { nodes = 2, devices_per_node = 2, gpu = 'H100' }
         model = { params = '1B' }
         training = { seq_len = 2048 }",
    )?;
    job.set(key, path.to_str().unwrap())?;
    Ok(format!("{:?}", job.estimate(&job.plan()?)?))
}

fn configured(bytes: &[u8]) -> Outcome {
    estimated("config", bytes)
}

fn measured(bytes: &[u8]) -> Outcome {
    estimated("measured", bytes)
}

/// With the line of each fact.
fn diagnosed(bytes: &[u8]) -> Outcome {
    let mut evidence = Evidence::default();
    evidence.read("file", bytes)?;
    let diagnosis = evidence.diagnose(&Settings::default(), None)?;
    let node = diagnosis.topology().map(|node| node.parts());
    let said = (diagnosis.findings(), diagnosis.unknowns());
    Ok(format!("{node:?} {:?} {said:?} {:?}", diagnosis.rings(), evidence.benchmarks()))
}

fn every_kind() -> impl Iterator<Item = (&'static str, Reader)> {
    let named: [(_, Reader); 3] =
        [("config.json", configured), ("check-v1.json", measured), ("all-gather.txt", measured)];
    let plans = PLANS.map(|name| (name, planned as Reader));
    plans.into_iter().chain(named).chain(EVIDENCE.map(|name| (name, diagnosed as Reader)))
}

#[track_caller]
fn refused(outcome: Outcome, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "no {words:?} in {message}");
}

fn layouts(clean: &str) -> [(&'static str, String); 8] {
    let ends = ["\n", "\r\n"].into_iter().cycle();
    [
        ("LF", clean.to_owned()),
        ("CRLF", clean.replace('\n', "\r\n")),
        ("CR", clean.replace('\n', "\r")),
        ("mixed line ends", clean.lines().zip(ends).flat_map(|(line, end)| [line, end]).collect()),
        ("no last line end", clean.trim_end().to_owned()),
        ("blank last lines", format!("{clean}\n  \n\n")),
        ("trailing spaces", clean.replace('\n', " \t\n")),
        ("tabs made spaces", clean.replace('\t', "    ")),
    ]
}

fn encodings(text: &str) -> [(&'static str, Vec<u8>); 4] {
    let marked = format!("\u{feff}{text}");
    [
        ("UTF-8", text.into()),
        ("marked UTF-16LE", utf16(&marked, u16::to_le_bytes)),
        ("marked UTF-16BE", utf16(&marked, u16::to_be_bytes)),
        ("marked UTF-8", marked.into()),
    ]
}

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

#[test]
fn encodings_line_ends_and_spacing_change_nothing() {
    for (name, read) in every_kind() {
        let clean = sample(name);
        let expected = read(clean.as_bytes()).unwrap();
        for (layout, text) in layouts(&clean) {
            for (encoding, bytes) in encodings(&text) {
                let outcome = read(&bytes).unwrap_or_else(|error| error.to_string());
                assert_eq!(outcome, expected, "{name} with {layout} in {encoding}");
            }
        }
    }
}

#[test]
fn json_may_be_sorted_and_on_one_line() {
    for (name, read) in every_kind().filter(|(name, _)| name.ends_with(".json")) {
        let clean = sample(name);
        let rewritten = clean.parse::<serde_json::Value>().unwrap().to_string();
        assert_eq!(read(rewritten.as_bytes()).unwrap(), read(clean.as_bytes()).unwrap());
    }
}

#[test]
fn what_is_not_plain_text_is_refused() {
    for (name, read) in every_kind() {
        let clean = sample(name);
        let marked = format!("\u{feff}{clean}");
        let utf32 =
            |unit: fn(u32) -> [u8; 4]| marked.chars().flat_map(|c| unit(c.into())).collect();
        for bytes in [
            utf16(&clean, u16::to_le_bytes),
            utf16(&clean, u16::to_be_bytes),
            utf32(u32::to_le_bytes),
            utf32(u32::to_be_bytes),
            b"\x1f\x8b\x08\0\0\0".to_vec(),
            b"PK\x03\x04\x14\0".to_vec(),
        ] {
            refused(read(&bytes), "plain text in UTF-8");
        }
        refused(read(b""), "the file is empty");
    }
}

#[test]
fn what_pasting_does_to_toml_and_json_is_shown() {
    let plans = PLANS.map(|name| (name, planned as Reader));
    for (name, read) in plans.into_iter().chain([("config.json", configured as Reader)]) {
        let clean = sample(name);
        for (text, shown) in [
            (format!("```\n{clean}```\n"), "```"),
            (format!("// from the wiki\n{clean}"), "// from the wiki"),
            (clean.replacen('\n', "\n<<<<<<< HEAD\n", 1), "<<<<<<< HEAD"),
            (clean.replacen('"', "“", 1).replacen('"', "”", 1), "“"),
            (clean.replace(' ', "\u{a0}"), "\\u{a0}"),
            (clean.replacen('\n', "\u{200b}\n", 1), "\\u{200b}"),
            (format!("{clean}\x1a"), "\\u{1a}"),
            (format!("{{\\rtf1\\ansi\n{clean}}}"), "rtf1"),
            (format!("<!DOCTYPE html>\n<pre>{clean}</pre>"), "<!DOCTYPE html>"),
            ("version https://git-lfs.github.com/spec/v1\nsize 9\n".to_owned(), "git-lfs"),
        ] {
            refused(read(text.as_bytes()), shown);
            refused(read(text.replace('\n', "\r").as_bytes()), shown);
        }
        refused(read(&[b"# caf\xe9\n", clean.as_bytes()].concat()), "line 1 is not UTF-8");
    }
    let trailing = |name| sample(name).replace("\n}", ",\n}");
    refused(planned(trailing("plan-v1.json").as_bytes()), "trailing comma");
    refused(configured(trailing("config.json").as_bytes()), "trailing comma");
    refused(planned(b"format: 1\ncluster:\n  world: 8\n"), "not valid TOML");
    let unset = sample("config.json").replace("2048", "NaN");
    refused(configured(unset.as_bytes()), "\"hidden_size\" is null or not finite");
}

#[test]
fn a_windows_path_in_double_quotes_is_refused() {
    // The first is no escape, and the second reads as a tab and a line end.
    for (path, words) in
        [(r"C:\Users\me\node.xml", r"C:\Users"), (r"C:\temp\node.xml", "backslash")]
    {
        let toml = format!("format = 1\n[cluster]\nworld = 2\ntopology = \"{path}\"\n");
        let json = format!(r#"{{"format": 1, "cluster": {{"world": 2, "topology": "{path}"}}}}"#);
        for job in [toml, json] {
            refused(planned(job.as_bytes()), words);
        }
    }
}

#[test]
fn evidence_may_be_pasted_from_a_page_or_a_terminal() {
    for name in EVIDENCE {
        let clean = sample(name);
        let expected = diagnosed(format!("\n{clean}").as_bytes()).unwrap();
        for text in [
            format!("```\n{clean}```\n"),
            format!("me@node:~$ cat {name}\n{clean}me@node:~$ "),
            format!("\n{}", clean.replace(' ', "\u{a0}")),
            format!("\n{}", clean.replace('"', "”")),
            format!("\n{}", clean.replace('\n', "\x1b[0m\n\x1b[32m")),
            format!("<?xml version=\"1.0\" encoding=\"UTF-16\"?>\n{clean}\x1a"),
        ] {
            assert_eq!(diagnosed(text.as_bytes()).unwrap(), expected, "{text}");
        }
        assert_eq!(diagnosed(&[b"caf\xe9\n", clean.as_bytes()].concat()).unwrap(), expected);
    }
}
