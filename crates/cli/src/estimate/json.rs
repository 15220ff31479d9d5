//! The JSON of one estimate, which is also that of each candidate of a search.

use meshplan::{
    Plan,
    cost::{Band, Estimate, Memory, Step, Traffic},
};
use serde::Serialize;

#[derive(Serialize)]
pub struct EstimateJson<'a> {
    mesh: MeshJson,
    training: TrainingJson,
    params: u64,
    fits: bool,
    memory: &'a Memory,
    step: &'a Step,
    traffic: &'a [Traffic],
    bands: BandsJson,
}

/// As `[mesh]` in a job file.
#[derive(Serialize)]
pub struct MeshJson {
    strategy: Option<&'static str>,
    pp: u32,
    replicate: u32,
    shard: u32,
    cp: u32,
    tp: u32,
    ep: u32,
}

/// As `[training]` in a job file.
#[derive(Serialize)]
struct TrainingJson {
    micro_batch: u32,
    grad_accum: u32,
    global_batch: u64,
    recompute: String,
}

#[derive(Serialize)]
struct BandsJson {
    seconds: Band,
    memory: Band,
}

impl MeshJson {
    pub fn new(plan: &Plan) -> Self {
        let size = |name| plan.axis(name).map_or(1, |axis| axis.size());
        let [pp, replicate, shard, cp, tp, ep] =
            ["pp", "dp_replicate", "dp_shard", "cp", "tp", "ep"].map(size);
        let strategy = plan.strategy().map(|strategy| strategy.name());
        Self { strategy, pp, replicate, shard, cp, tp, ep }
    }
}

impl<'a> EstimateJson<'a> {
    pub fn new(plan: &Plan, estimate: &'a Estimate) -> Self {
        Self {
            mesh: MeshJson::new(plan),
            training: TrainingJson {
                micro_batch: estimate.micro_batch,
                grad_accum: estimate.grad_accum,
                global_batch: estimate.global_batch,
                recompute: estimate.recompute.to_string(),
            },
            params: estimate.params,
            fits: estimate.fits,
            memory: &estimate.memory,
            step: &estimate.step,
            traffic: &estimate.traffic,
            bands: BandsJson { seconds: estimate.seconds_band, memory: estimate.memory_band },
        }
    }
}
