//! The page and the picture of a plan.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{
    MARKUP,
    browser::{Browser, Point},
    check_markup_is_text, open, pick, words,
};

/// Red, green, blue and opacity.
type Pixel = [u8; 4];

/// The groups of each axis and view, as the command's JSON lists them.
struct Groups(BTreeMap<String, Vec<Vec<u32>>>);

impl Groups {
    fn of_page(browser: &mut Browser, file: &Path, flags: &str) -> Result<Self> {
        let report = open(browser, file, "html", &words(&format!("plan --groups {flags}")))?;
        let axes =
            ["axes", "views"].into_iter().filter_map(|kind| report[kind].as_array()).flatten();
        let entry = |axis: &Value| serde_json::from_value(json!([axis["name"], axis["groups"]]));
        Ok(Self(axes.map(entry).collect::<Result<_, _>>()?))
    }

    /// The number of `rank`'s group, and its members.
    fn find(&self, axis: &str, rank: u32) -> Result<(usize, &[u32])> {
        let groups = self.0.get(axis).with_context(|| format!("the plan has no axis {axis}"))?;
        let at = groups.iter().position(|group| group.contains(&rank));
        at.map(|at| (at, &groups[at][..])).with_context(|| format!("the plan has no rank {rank}"))
    }
}

pub fn small(browser: &mut Browser, file: &Path) -> Result<()> {
    let groups = Groups::of_page(browser, file, "--nodes 4 --devices-per-node 8 --pp 2 --tp 2")?;
    let offered = browser.texts("#picker bdi")?;
    ensure!(
        offered == ["pp", "dp_replicate", "dp_shard", "tp", "dp"],
        "the picker has {offered:?}"
    );
    let cells = explore(browser, file, &groups, 32, 32)?;

    browser.click(cells[&11])?;
    browser.hover((0.0, 0.0))?;
    check_shown(browser, Some(11))?;
    for (key, rank) in [("ArrowRight", Some(12)), ("ArrowDown", Some(20)), ("Escape", None)] {
        browser.press(key)?;
        check_shown(browser, rank)?;
    }
    Ok(())
}

/// Interleaved hosts, one of them with idle devices.
pub fn uneven(browser: &mut Browser, file: &Path) -> Result<()> {
    let flags = "--hosts a,b,a,b,a,b,a,b,a,a,a,a --devices-per-node 8 --nodes-per-domain 1";
    let groups = Groups::of_page(browser, file, flags)?;
    let cells = explore(browser, file, &groups, 12, 12)?;
    browser.hover(cells[&5])?;
    let place = browser.texts("#place")?;
    ensure!(place == ["b, local rank 2, domain 1"], "rank 5 is said to be on {place:?}");
    Ok(())
}

pub fn single(browser: &mut Browser, file: &Path) -> Result<()> {
    let groups = Groups::of_page(browser, file, "--world 1")?;
    explore(browser, file, &groups, 1, 1).map(drop)
}

pub fn large(browser: &mut Browser, file: &Path) -> Result<()> {
    let flags = "--nodes 2048 --devices-per-node 8 --pp 16 --shard 32 --tp 8";
    let groups = Groups::of_page(browser, file, flags)?;
    let load: f64 = browser.eval("performance.getEntriesByType('navigation')[0].domComplete")?;
    explore(browser, file, &groups, 16_384, 40)?;
    let repaint: f64 = browser.eval(
        "(() => { const inputs = document.querySelectorAll('#picker input');
            const times = Array.from({length: 21}, (_, at) => {
                const start = performance.now();
                inputs[at % 2].click();
                document.querySelector('canvas').getContext('2d').getImageData(0, 0, 1, 1);
                return performance.now() - start;
            });
            return times.sort((a, b) => a - b)[10]; })()",
    )?;
    let size = fs::metadata(file.with_extension("html"))?.len() >> 10;
    println!("large: {size} KiB, loaded in {load:.0} ms, repainted in {repaint:.0} ms");

    pick(browser, "dp_shard")?;
    browser.click_on("#find")?;
    browser.write("12345")?;
    browser.click_on("#zoom label:nth-of-type(2)")?;
    check_shown(browser, Some(12_345))?;
    browser.screenshot(file, "numbers")?;
    browser.press("Escape")?;
    let cells = hover_over(browser, &groups, None, 20)?;
    let first = cells.keys().next();
    let last = cells.keys().next_back();
    ensure!(first < Some(&12_345) && last > Some(&12_345), "the map shows {first:?} to {last:?}");
    Ok(())
}

pub fn names(browser: &mut Browser, file: &Path) -> Result<()> {
    open_with_names(browser, file, "html")?;
    for selector in ["#picker bdi", "#groups dt", "#place", "#axes td"] {
        check_markup_is_text(browser, selector)?;
    }
    browser.screenshot(file, "pinned")
}

pub fn picture_names(browser: &mut Browser, file: &Path) -> Result<()> {
    open_with_names(browser, file, "svg")?;
    check_markup_is_text(browser, "text title")?;
    check_picture_fits(browser)?;
    browser.screenshot(file, "light")
}

pub fn picture(browser: &mut Browser, file: &Path) -> Result<()> {
    let flags = "plan --nodes 2048 --devices-per-node 8 --pp 16 --shard 32 --tp 8 --rank 12345";
    open(browser, file, "svg", &words(flags))?;
    check_picture_fits(browser)?;
    browser.screenshot(file, "large")?;

    let page = file.with_extension("html");
    fs::copy(crate::shell::root().join("docs/mesh.svg"), file.with_file_name("mesh.svg"))?;
    let on =
        |colour| format!("<p style='padding: 20px; background: {colour}'><img src='mesh.svg'>");
    fs::write(&page, on("#fff") + &on("#0d1117"))?;
    browser.check_no_problems()?;
    browser.open(&page)?;
    browser.screenshot(file, "readme")?;
    // This page does ask for another file, so the check has to notice.
    ensure!(browser.check_no_problems().is_err(), "the request for the picture went unseen");
    Ok(())
}

fn open_with_names(browser: &mut Browser, file: &Path, kind: &str) -> Result<()> {
    let other = "ノード\u{1}\u{ffff}\u{202e}b";
    let job = file.with_extension("json");
    fs::write(
        &job,
        json!({"format": 1, "cluster": {"hosts": [MARKUP, MARKUP, other, other]}}).to_string(),
    )?;
    let mesh = format!("{MARKUP}=2,]]>=2");
    open(browser, file, kind, &["plan", &job.to_string_lossy(), "--mesh", &mesh, "--rank", "1"])
        .map(drop)
}

fn check_picture_fits(browser: &mut Browser) -> Result<()> {
    let cut: Vec<String> = browser.eval(
        "[...document.querySelectorAll('text')].filter(text => {
            const [own, all] = [text, document.documentElement].map(e => e.getBoundingClientRect());
            return own.left < all.left || own.right > all.right || own.bottom > all.bottom;
        }).map(text => text.textContent)",
    )?;
    ensure!(cut.is_empty(), "the picture's edge cuts {cut:?}");
    Ok(())
}

/// Checks the hover on `probes` ranks, then the colours and the highlight of every axis in the picker.
fn explore(
    browser: &mut Browser,
    file: &Path,
    groups: &Groups,
    world: usize,
    probes: usize,
) -> Result<BTreeMap<u32, Point>> {
    browser.screenshot(file, "opened")?;
    let cells = hover_over(browser, groups, Some(world), probes)?;
    let (&rank, &point) = cells.iter().nth(cells.len() / 3).context("no rank is drawn")?;
    for axis in browser.texts("#picker bdi")? {
        pick(browser, &axis)?;
        check_shown(browser, None)?;
        let plain = pixels(browser, &cells)?;
        let colours = 13;
        browser.hover(point)?;
        let lit = pixels(browser, &cells)?;
        let own = groups.find(&axis, rank)?.0;
        let mut pairs = BTreeSet::new();
        for ((&other, plain), lit) in cells.keys().zip(plain).zip(lit) {
            let group = groups.find(&axis, other)?.0;
            pairs.insert((group % colours, plain));
            ensure!(
                (lit == plain) == (group == own),
                "{axis}: {other} is wrongly lit beside {rank}"
            );
        }
        let (numbers, painted): (BTreeSet<_>, BTreeSet<_>) = pairs.iter().copied().unzip();
        let is_one_to_one = numbers.len() == pairs.len() && painted.len() == pairs.len();
        ensure!(is_one_to_one, "{axis}: groups and colours pair as {pairs:?}");
        if axis == "dp_shard" {
            browser.screenshot(file, "hover")?;
            browser.set_dark(true)?;
            browser.screenshot(file, "dark")?;
            browser.set_dark(false)?;
        }
    }
    Ok(cells)
}

/// Finds the cells by their paint, points at `probes` of them, and checks the groups shown for each.
fn hover_over(
    browser: &mut Browser,
    groups: &Groups,
    expected_cells: Option<usize>,
    probes: usize,
) -> Result<BTreeMap<u32, Point>> {
    let corners: Vec<Point> = browser.eval(
        "(() => { const canvas = document.querySelector('canvas'), {width, height} = canvas;
            const {data} = canvas.getContext('2d').getImageData(0, 0, width, height);
            const pixels = new Uint32Array(data.buffer), {x, y} = canvas.getBoundingClientRect();
            const vivid = at => { const rgb = data.subarray(4 * at, 4 * at + 3);
                return Math.max(...rgb) - Math.min(...rgb) > 40; };
            const empty = at => pixels[at] === 0 || data[4 * at] > 210 && !vivid(at);
            const corners = [];
            for (let at = width + 1; at < pixels.length - 3 * width; at++) {
                if (pixels[at] !== pixels[at - 1] && pixels[at] === pixels[at + 2 * width + 2] && vivid(at)
                    && [1, width, width + 1, width - 2].every(back => empty(at - back)))
                    corners.push([x + at % width + 2, y + Math.floor(at / width) + 2]);
            }
            return corners; })()",
    )?;
    let found = corners.len();
    ensure!(expected_cells.is_none_or(|cells| cells == found), "{found} cells are in view");
    let mut cells = BTreeMap::new();
    for probe in 0..probes.min(found) {
        let point = corners[probe * (found - 1) / (probes.min(found) - 1).max(1)];
        browser.hover(point)?;
        let rank = shown(browser)?.with_context(|| format!("no rank shows at {point:?}"))?;
        ensure!(cells.insert(rank, point).is_none(), "two cells show rank {rank}");
        check_groups(browser, groups, rank)?;
    }
    Ok(cells)
}

fn check_groups(browser: &mut Browser, groups: &Groups, rank: u32) -> Result<()> {
    let names = browser.texts("#picker bdi")?;
    let terms = browser.texts("#groups dt")?;
    let lists = browser.texts("#groups dd")?;
    ensure!(terms.len() == names.len(), "rank {rank} shows {terms:?}");
    for ((axis, term), list) in names.iter().zip(terms).zip(lists) {
        let members = groups.find(axis, rank)?.1;
        let index = members.iter().position(|&member| member == rank).unwrap_or_default();
        let start = format!("{axis} index {index} of {},", members.len());
        ensure!(term.starts_with(&start), "rank {rank} shows {term:?}, not {start:?}");
        let spaced = |text: String| format!(" {text} ");
        let whole = spaced(members.iter().map(u32::to_string).collect::<Vec<_>>().join(" "));
        let list = spaced(list);
        let pieces: Vec<&str> = list.split('…').collect();
        let agrees = whole.starts_with(pieces[0])
            && whole.ends_with(pieces[pieces.len() - 1])
            && pieces.iter().all(|piece| whole.contains(piece))
            && list.contains(&spaced(rank.to_string()));
        ensure!(agrees, "{axis}: rank {rank} shows{list}for{whole}");
    }
    Ok(())
}

fn pixels(browser: &mut Browser, cells: &BTreeMap<u32, Point>) -> Result<Vec<Pixel>> {
    let [left, top, ..] = browser.bounds("canvas")?;
    let points: Vec<Point> = cells.values().map(|(x, y)| (x - left, y - top)).collect();
    browser.eval(&format!(
        "{}.map(([x, y]) => [...document.querySelector('canvas').getContext('2d')
            .getImageData(Math.round(x), Math.round(y), 1, 1).data])",
        json!(points)
    ))
}

fn shown(browser: &mut Browser) -> Result<Option<u32>> {
    Ok(browser.texts("#rank")?.first().and_then(|text| text.split(' ').nth(1)?.parse().ok()))
}

fn check_shown(browser: &mut Browser, rank: Option<u32>) -> Result<()> {
    let shown = shown(browser)?;
    ensure!(shown == rank, "the panel shows rank {shown:?}, not {rank:?}");
    Ok(())
}
