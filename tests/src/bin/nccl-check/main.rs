//! Checks that need processes of their own. It starts its ranks itself, so the one binary can be
//! carried to a machine with GPUs. `cargo xtask test-nccl` and `test-gpu` run it.

mod bench;
mod on_double;
mod ranks;
mod scenarios;

use anyhow::{Result, bail};
use ranks::by_local_rank;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["rig"] => scenarios::on_rig(),
        ["rig-values"] => scenarios::report("values", "hosts=a,a", by_local_rank),
        ["gpu"] => scenarios::on_gpus(),
        ["bench-open"] => ranks::launch("bench-open", "hosts=a,a,b,b", by_local_rank),
        ["bench-call"] => ranks::launch("bench-call", "hosts=a,a", by_local_rank),
        ["bench-proof"] => bench::proof(),
        ["open"] => on_double::open_alone(),
        ["fork"] => on_double::fork(),
        ["rank", "bench-open", ref place @ ..] => bench::open(&ranks::Place::parse(place)?),
        ["rank", "bench-call", ref place @ ..] => bench::call(&ranks::Place::parse(place)?),
        ["rank", scenario, ref place @ ..] => {
            scenarios::as_rank(scenario, &ranks::Place::parse(place)?)
        }
        _ => bail!(
            "usage: nccl-check rig|rig-values|gpu|bench-open|bench-call|bench-proof|open|fork"
        ),
    }
}
