//! Runs the commands that README.md and docs/ show, and compares the output that they show.
//!
//! - Each `meshplan …` or `cargo xtask <meshplan's subcommand>` in a `sh` block is run, and so is
//!   each after a `$ ` in any block. It must exit with 0 or 1. A page's commands share a folder.
//! - Not run are those that need a launcher or a GPU, sketches with `…` or a `$VARIABLE`, and lines
//!   that end in `# not run`.
//! - Output is what follows a `$ ` line, or a `text` block that follows a `sh` block or a paragraph
//!   ending in a command and a colon. One paragraph may come between. Use `txt` for other listings.
//! - Output may start and stop at any line, and leave out whole paragraphs. A line of `…` stands for
//!   any lines, a `…` within a line for any text, and a run of spaces for any other.
//! - `train` stops at step 2, unless the page shows its output.
//! - A `toml` block that starts with `format =` is `job.toml` from there on, and one that starts
//!   with `# NAME.toml` is that file. Other files come from [`folder`].

mod folder;
mod line;
mod matching;
mod page;

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
};

use folder::Folder;
use page::Step;

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

#[derive(Debug, Default)]
struct Outcome {
    commands: usize,
    compared: usize,
    /// Each starts with the page and the line.
    faults: Vec<String>,
}

fn check(name: &str, markdown: &str) -> Outcome {
    let folder = Folder::new();
    let mut outcome = Outcome::default();
    let steps = page::steps(markdown);
    let shows_training = steps.iter().any(|step| {
        matches!(step, Step::Run { lines, shown }
            if !shown.is_empty() && lines.iter().any(|line| line.text.contains(" train")))
    });
    for step in steps {
        let (lines, shown) = match step {
            Step::File { name, text } => {
                folder.write(&name, text.as_bytes());
                continue;
            }
            Step::Run { lines, shown } => (lines, shown),
        };
        let mut printed = None::<String>;
        let faults_before = outcome.faults.len();
        for line in &lines {
            let run = |mut pipeline: line::Pipeline| {
                if !shows_training {
                    pipeline.calls.iter_mut().for_each(line::Call::shorten_training);
                }
                outcome.commands += 1;
                folder.run(&pipeline)
            };
            let outputs = line::pipelines(&line.text)
                .and_then(|all| all.into_iter().map(run).collect::<Result<Vec<_>, _>>());
            match outputs {
                Ok(all) => {
                    all.iter().flatten().for_each(|it| *printed.get_or_insert_default() += it)
                }
                Err(why) => {
                    outcome.faults.push(format!("{name}:{}: `{}` {why}", line.number, line.text))
                }
            }
        }
        let is_comparable = !shown.is_empty() && outcome.faults.len() == faults_before;
        let Some(printed) = printed.filter(|_| is_comparable) else { continue };
        outcome.compared += 1;
        if let Some(line) = matching::first_missing(&shown, &printed) {
            outcome.faults.push(format!(
                "{name}:{}: this line is not at its place in the output:\n{}\n--- the real output:\n{printed}",
                line.number, line.text
            ));
        }
    }
    outcome
}

fn pages_in(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(repository().join(folder)).unwrap().map(Result::unwrap);
    let pages = entries.flat_map(|entry| {
        let name = format!("{folder}/{}", entry.file_name().to_string_lossy());
        if entry.path().is_dir() { pages_in(&name) } else { vec![name] }
    });
    pages.filter(|name| name.ends_with(".md")).collect()
}

#[test]
fn the_docs_show_what_the_command_does() {
    let pages = [vec!["README.md".to_owned()], pages_in("docs")].concat();
    let check_page =
        |name: &str| check(name, &fs::read_to_string(repository().join(name)).unwrap());
    let outcomes = thread::scope(|scope| {
        let running =
            Vec::from_iter(pages.iter().map(|name| scope.spawn(move || check_page(name))));
        Vec::from_iter(running.into_iter().map(|page| page.join().unwrap()))
    });
    for (name, Outcome { commands, compared, .. }) in pages.iter().zip(&outcomes) {
        println!("{name}: {commands} run, {compared} compared");
    }
    let faults = Vec::from_iter(outcomes.iter().flat_map(|page| page.faults.clone()));
    assert!(
        faults.is_empty(),
        "\n{}\n\nThe rules are at the top of {}.",
        faults.join("\n\n"),
        file!()
    );
    assert!(outcomes[0].compared > 0, "the README's example was not found");
}

#[test]
fn stale_pages_fail_at_their_line() {
    let plan = "```sh\nmeshplan plan --world 2\n```\n";
    for (page, fault) in [
        ("```sh\n# one\nmeshplan plan \\\n  --wrld 2\n```", "p:3: `meshplan plan --wrld 2` exits"),
        ("1. Run:\n\n   ```sh\n   cd x && meshplan plan --world 3 --tp 2\n   ```", "p:4: "),
        ("```sh\nmeshplan train --world 2 --steps many\n```", "p:2: "),
        ("```sh\ncargo xtask plna\n```", "p:2: "),
        ("```sh\nmeshplan plan --hosts 'a\n```", "p:2: "),
        ("```sh\nsource <(meshplan completions csh)\n```", "p:2: "),
        ("```sh\nmeshplan plan --world 2 | meshplan plan -\n```", "p:2: "),
        ("```toml\nformat = 1\nnode = 2\n```\n```sh\nmeshplan plan job.toml\n```", "p:6: "),
        (&format!("{plan}```text\n1 × 2 mesh …\naxis 0\n```"), "p:6: this line"),
        (&format!("{plan}\nIt prints:\n\n```text\n1 × 2 mesh …\nnode …\n```"), "p:9: this line"),
        ("```text\n$ meshplan plan --world 2\naxis …\n…\n1 × 2 mesh …\n```", "p:5: this line"),
        ("From `meshplan plan --world 2`:\n\n```text\n1 × 3 mesh …\n```", "p:4: this line"),
    ] {
        let faults = check("p", page).faults;
        assert!(faults.len() == 1 && faults[0].starts_with(fault), "{page}\n{faults:#?}");
    }
}

#[test]
fn a_true_page_passes_and_only_what_can_run_is_run() {
    let page = "\
```toml
# pair.toml
format = 1
cluster.world = 2
```
```sh
srun meshplan check
meshplan plan --from-env
meshplan check --backend nccl
meshplan doctor --nodes 2
nvidia-smi topo -m | meshplan doctor -
meshplan plan … --rank $RANK
meshplan nothing   # not run
cargo xtask test-gpu
meshplan plan pair.toml --save - > saved.toml
cat saved.toml | meshplan plan - --format json | jq .fingerprint
meshplan doctor topo.xml job.log all_reduce.txt --plan=plan.json
RANK=0 WORLD_SIZE=2 cargo xtask plan saved.toml --from-env   # the one that prints
```
```text
1 × 2 mesh …: 2 ranks on … node, …
…
dp_shard 2 intra_node …
```
## Another subject
```text
no output
```";
    let Outcome { commands, compared, faults } = check("p", page);
    assert_eq!((commands, compared, faults), (4, 1, Vec::new()));
}
