//! The page of a diagnosis.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{MARKUP, browser::Browser, check_markup_is_text, open, pick};
use crate::shell;

const SAMPLE: &str = "crates/topo/tests/samples/topology-v1.xml";

pub fn bottleneck(browser: &mut Browser, file: &Path) -> Result<()> {
    let report = open(browser, file, "html", &["doctor", SAMPLE, "--nodes", "2"])?;
    browser.screenshot(file, "opened")?;
    let axes = report["axes"].as_array().filter(|axes| axes.len() == 2).context("no two axes")?;
    for axis in axes {
        let name = axis["name"].as_str().unwrap_or_default();
        pick(browser, name)?;
        check_mark(browser, &axis["rings"]).context(name.to_owned())?;
        browser.screenshot(file, name)?;
    }
    pick(browser, "Whole job")?;
    check_mark(browser, &report["rings"])?;
    let count = |list: &Value| list.as_array().map_or(0, Vec::len);
    let idle = browser.texts(".tree .idle")?.len();
    let unused = count(&report["nics"]) - count(&report["rings"]["nics_used"]);
    ensure!(idle == unused, "{idle} NICs are drawn idle, not {unused}");
    browser.set_dark(true)?;
    browser.screenshot(file, "dark")
}

/// That one link is marked, and that it has the rate of the limit of `rings`.
fn check_mark(browser: &mut Browser, rings: &Value) -> Result<()> {
    let limit = rings["limit"]["link"].as_str().context("the rings have no limit")?;
    let said = browser.texts(".bottleneck-text")?;
    ensure!(said.len() == 1 && said[0].starts_with(limit), "it says {said:?}, not {limit}");
    let marks = browser.texts(".tree .bottleneck .rate")?;
    let agrees = match &marks[..] {
        [rate, word] => limit.contains(&format!(", {rate}")) && word == "bottleneck",
        _ => false,
    };
    ensure!(agrees, "it marks {marks:?} for {limit}");
    Ok(())
}

pub fn names(browser: &mut Browser, file: &Path) -> Result<()> {
    // The reader refuses a bare `<` and keeps entities as they are, so the page must too.
    let attribute = MARKUP.replace('<', "&lt;").replace('"', "");
    let xml = fs::read_to_string(shell::root().join(SAMPLE))?;
    let topology = file.with_file_name("<img src=x>.xml");
    fs::write(&topology, xml.replace("name=\"", &format!("name=\"{attribute}")))?;
    let variable = format!("NCCL_SOCKET_IFNAME={MARKUP}");
    let args = ["doctor", &topology.to_string_lossy(), "--nodes", "2", "--set", &variable];
    open(browser, file, "html", &args)?;
    check_markup_is_text(browser, ".facts code")?;
    let nics = browser.texts(".tree .nic")?;
    ensure!(nics.first().is_some_and(|nic| nic.contains(&attribute)), "the NICs are {nics:?}");
    browser.screenshot(file, "opened")
}
