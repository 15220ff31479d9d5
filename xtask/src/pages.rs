//! Opens the pages in headless Chromium, works them with its mouse and keyboard, and compares what
//! they show with the command's JSON.

mod browser;
mod diagnosis;
mod plan;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use browser::Browser;
use serde_json::Value;

use crate::{shell, tools};

#[derive(clap::Args)]
pub struct Args {
    /// Chromium or Chrome [default: the one on the PATH, else Debian's is installed]
    #[arg(long, value_name = "PROGRAM")]
    chromium: Option<PathBuf>,
}

/// Markup that would run or load something, if a page took it for more than text.
const MARKUP: &str = "</script></title><img src=x onerror=alert(1)><!--&amp;\"'`${1}";

pub fn run(args: &Args) -> Result<bool> {
    let chromium = args.chromium.clone().map_or_else(tools::chromium, Ok)?;
    let folder = shell::target().join("pages");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder)?;
    let mut browser = Browser::start(&chromium, &folder)?;
    type Test = fn(&mut Browser, &Path) -> Result<()>;
    let tests: [(&str, Test); 9] = [
        ("small", plan::small),
        ("uneven", plan::uneven),
        ("single", plan::single),
        ("large", plan::large),
        ("names", plan::names),
        ("picture", plan::picture),
        ("picture-names", plan::picture_names),
        ("doctor", diagnosis::bottleneck),
        ("doctor-names", diagnosis::names),
    ];
    let mut passed = true;
    for (name, test) in tests {
        match test(&mut browser, &folder.join(name)).and(browser.check_no_problems()) {
            Ok(()) => println!("{name}: ok"),
            Err(error) => {
                println!("{name}: FAILED: {error:#}");
                passed = false;
            }
        }
    }
    println!("The pages and their screenshots are in {}", folder.display());
    Ok(passed)
}

/// Runs the command with `--html` or `--svg` and opens what it wrote. Returns its JSON.
fn open(browser: &mut Browser, file: &Path, kind: &str, args: &[&str]) -> Result<Value> {
    let file = file.with_extension(kind);
    let mut meshplan = Command::new(env::current_exe()?);
    meshplan.args(args).args(["--format", "json", &format!("--{kind}")]).arg(&file);
    let report = serde_json::from_str(&shell::read(meshplan.current_dir(shell::root()))?)?;
    browser.open(&file)?;
    Ok(report)
}

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

/// Clicks the picker's entry for `name`.
fn pick(browser: &mut Browser, name: &str) -> Result<()> {
    let at = browser.texts("#picker bdi")?.iter().position(|shown| shown == name);
    let at = at.with_context(|| format!("the picker lacks {name}"))?;
    browser.click_on(&format!("#picker label:nth-of-type({})", at + 1))
}

/// That `selector` shows [`MARKUP`] as it is, and that it made no element.
fn check_markup_is_text(browser: &mut Browser, selector: &str) -> Result<()> {
    let shown = browser.texts(selector)?;
    ensure!(shown.iter().any(|text| text.contains(MARKUP)), "{selector} shows {shown:?}");
    ensure!(browser.texts("img, parsererror")?.is_empty(), "a name was taken for markup");
    Ok(())
}
