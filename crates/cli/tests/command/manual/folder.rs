//! The folder that a page's commands run in. A file that a command names and that is not there yet
//! is made by [`sample`].

use std::{
    fs::{self, File},
    io::{Read, Seek, Write},
    path::{Component, Path},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use super::{
    line::{Call, Pipeline},
    repository,
};
use crate::MESHPLAN;

const DEADLINE: Duration = Duration::from_secs(120);

/// The flags whose file the command writes.
const WRITERS: [&str; 7] = ["--save", "--merge", "--html", "--svg", "--output", "--out", "-o"];

const JOB: &str = r#"format = 1
cluster = { nodes = 4, devices_per_node = 8, gpu = "H100" }
model = { preset = "llama3-8b" }
training = { seq_len = 2048 }
"#;

const LOG: &str = "a:1:1 [0] NCCL INFO NCCL version 2.26.2+cuda12.4\n";

/// The usual node: eight GPUs on NVLink, each on a PCI switch with its NIC.
fn node() -> String {
    let link = r#"link_speed="32.0 GT/s PCIe" link_width="16""#;
    let switch = |n| {
        format!(
            r#"<pci busid="0000:{n}0:00.0" class="0x060400" {link}>
<pci busid="0000:{n}1:00.0" class="0x030200" {link}><gpu dev="{n}" sm="90" rank="{n}" gdr="1">
<nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/></gpu></pci>
<pci busid="0000:{n}2:00.0" class="0x020700" {link}>
<nic><net name="mlx5_{n}" dev="{n}" speed="400000" port="1" guid="0x1{n}" gdr="1"/></nic></pci></pci>"#
        )
    };
    let cpu = r#"<cpu numaid="0" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">"#;
    format!(r#"<system version="1">{cpu}{}</cpu></system>"#, String::from_iter((0..8).map(switch)))
}

/// The repository's file of that name, or else a small one of the kind that the name suggests.
fn sample(name: &str, subcommand: &str) -> Option<Vec<u8>> {
    let read = |path: &str| fs::read(repository().join(path)).ok();
    let (stem, extension) = name.rsplit_once('.')?;
    let is = |word: &str| stem.contains(word);
    read(name).or_else(|| match extension {
        "toml" | "json" if is("plan") => {
            // Its nodes are those of `node`, so that `doctor --plan` takes it too.
            let syntax = if extension == "json" { "json" } else { "text" };
            let line = format!("plan --nodes 2 --devices-per-node 8 --save - --format {syntax}");
            Some(crate::text(&line).into())
        }
        "toml" => Some(JOB.into()),
        "json" if is("config") => read("crates/meshplan/tests/samples/config.json"),
        "json" if is("check") => read("crates/meshplan/tests/samples/check-v1.json"),
        "json" => Some(toml::from_str::<serde_json::Value>(JOB).unwrap().to_string().into()),
        "xml" if is("graph") => read("crates/topo/tests/samples/graph-v1.xml"),
        "xml" => Some(node().into()),
        "log" | "out" => Some(LOG.into()),
        "txt" if subcommand == "train" => read("LICENSE-MIT"),
        "txt" if is("topo") || is("smi") => read("crates/meshplan/tests/samples/pairs.txt"),
        "txt" => read("crates/meshplan/tests/samples/all-gather.txt"),
        _ => None,
    })
}

fn stays_inside(name: &str) -> bool {
    let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    Path::new(name).components().all(is_plain)
}

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Drops what would land outside the folder.
    pub fn write(&self, name: &str, bytes: &[u8]) {
        if stays_inside(name) {
            let path = self.0.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
    }

    fn provide(&self, name: &str, subcommand: &str) {
        if !self.0.path().join(name).exists() {
            sample(name, subcommand).inspect(|bytes| self.write(name, bytes));
        }
    }

    /// What reaches the terminal, unless a file or another program takes it.
    pub fn run(&self, pipeline: &Pipeline) -> Result<Option<String>, String> {
        let mut piped = Vec::new();
        if let Some(name) = &pipeline.from {
            self.provide(name, pipeline.calls[0].args.first().map_or("", String::as_str));
            piped =
                fs::read(self.0.path().join(name)).map_err(|error| format!("{name}: {error}"))?;
        }
        for call in &pipeline.calls {
            piped = self.call(call, &piped)?;
        }
        pipeline.to.iter().for_each(|name| self.write(name, &piped));
        let is_seen = pipeline.to.is_none() && !pipeline.is_filtered;
        Ok(is_seen.then(|| String::from_utf8_lossy(&piped).into_owned()))
    }

    fn call(&self, Call { variables, args }: &Call, input: &[u8]) -> Result<Vec<u8>, String> {
        let words = Vec::from_iter(args.iter().flat_map(|word| word.split('=')));
        for pair in words.windows(2) {
            if !stays_inside(pair[1]) {
                return Err(format!(
                    "names {}, which is outside its folder; use a relative path",
                    pair[1]
                ));
            } else if !WRITERS.contains(&pair[0]) {
                self.provide(pair[1], words[0]);
            }
        }
        // Files in place of pipes, which would fill while we watch the clock.
        let [mut stdin, stdout, stderr] = [(); 3].map(|()| tempfile::tempfile().unwrap());
        stdin.write_all(input).and_then(|()| stdin.rewind()).unwrap();
        let mut command = Command::new(MESHPLAN);
        command.args(args).env_clear().envs(variables.clone()).current_dir(&self.0).stdin(stdin);
        command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let mut child = command.spawn().unwrap();
        let start = Instant::now();
        while child.try_wait().unwrap().is_none() && start.elapsed() < DEADLINE {
            thread::sleep(Duration::from_millis(5));
        }
        child.kill().unwrap();
        match child.wait().unwrap().code() {
            Some(0 | 1) => Ok(contents(stdout)),
            Some(code) => {
                Err(format!("exits with {code}:\n{}", String::from_utf8_lossy(&contents(stderr))))
            }
            None => Err(format!("was killed after {:.0?}", start.elapsed())),
        }
    }
}

fn contents(mut file: File) -> Vec<u8> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    bytes
}
