//! Anything that `doctor` reads, then `---` and its settings as `NAME=VALUE` lines.
#![no_main]

use meshplan::{
    Cluster, Request, Strategy,
    topo::{Evidence, Settings},
};
use meshplan_fuzz::{accepted, assignments, halves, sound};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    run(bytes);
});

fn run(bytes: &[u8]) -> Option<()> {
    let (file, variables) = halves(bytes);
    let mut evidence = Evidence::default();
    accepted(evidence.read("file", file))?;
    let (mut settings, mut nodes) = (Settings::default(), None);
    for (name, value) in assignments(&String::from_utf8_lossy(variables)) {
        match name {
            "nodes" => nodes = value.parse().ok(),
            "nccl" => settings = settings.nccl(accepted(value.parse())?),
            _ => settings = accepted(settings.set(name, value))?,
        }
    }
    let diagnosis = accepted(evidence.diagnose(&settings, nodes))?;
    sound(&diagnosis);
    let cluster = accepted(diagnosis.topology()?.describe(Cluster::builder().nodes(2)).build())?;
    let plan = accepted(Request::new(Strategy::Hybrid).resolve(&cluster))?;
    diagnosis.axis_rings(&cluster, plan.axis("dp_replicate").ok()?).map(drop)
}
