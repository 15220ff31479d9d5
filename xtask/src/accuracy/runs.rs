//! Published training runs, as workloads. Only a run's own fields decide its settings.

use std::path::Path;

use anyhow::{Context, Result, bail};
use meshplan::{
    Cluster, Plan, Request, Strategy,
    cost::{
        Gpu, Hardware, Memory, Model, Recompute, Schedule, Training, Workload,
        calibration::{Constants, PreparedJob},
    },
};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Row {
    pub id: String,
    pub group: String,
    /// The scores call this the run's source.
    pub framework: String,
    params: Option<f64>,
    layers: Option<u32>,
    hidden: Option<u32>,
    ffn: Option<u32>,
    heads: Option<u32>,
    kv_heads: Option<u32>,
    vocab: Option<u32>,
    gated_mlp: Option<bool>,
    tied_embeddings: Option<bool>,
    gpu: String,
    gpu_mem_gb: Option<u64>,
    pub gpus: u32,
    gpus_per_node: Option<u32>,
    node_net_gbps: Option<f64>,
    pub sharding: String,
    dp: u32,
    dp_shard: Option<u32>,
    tp: u32,
    pp: u32,
    cp: u32,
    vpp: Option<u32>,
    pub seq_len: u32,
    pub micro_batch: Option<u32>,
    grad_accum: Option<u32>,
    pub global_batch: Option<u32>,
    pub ac: Option<String>,
    precision: Option<String>,
    compile: Option<bool>,
    tokens_per_s_per_gpu: Option<f64>,
    step_time_s: Option<f64>,
    pub peak_mem_gib: Option<f64>,
    note: Option<String>,
}

pub struct Run {
    pub row: Row,
    /// Tokens a second on each GPU, where the source gives that or what it follows from.
    pub throughput: Option<f64>,
    /// The run with defaults for what the source leaves out.
    pub trial: PreparedJob,
    /// The run with whatever the source leaves out set to need the least memory.
    leanest: PreparedJob,
}

pub fn read(folder: &Path) -> Result<Vec<Run>> {
    let run = |row: Row| {
        let id = row.id.clone();
        Run::new(row).with_context(|| format!("cannot estimate {id}"))
    };
    crate::json_lines::read(&folder.join("published_runs.jsonl"))?.into_iter().map(run).collect()
}

impl Run {
    fn new(row: Row) -> Result<Self> {
        let plan = row.plan()?;
        let training = row.training()?;
        let trial = |training| {
            let workload = Workload::new(row.model()?, training, row.hardware()?)?;
            anyhow::Ok(PreparedJob::new(&workload, &plan)?)
        };
        let lean = training.compile(row.compile.unwrap_or(true)).fused_loss(true);
        let lean = if row.ac.is_none() { lean.recompute(Recompute::Full) } else { lean };
        let tokens = row.global_batch.map(|batch| f64::from(batch) * f64::from(row.seq_len));
        let timed = tokens.zip(row.step_time_s).map(|(all, time)| all / time / f64::from(row.gpus));
        Ok(Self {
            throughput: row.tokens_per_s_per_gpu.or(timed),
            trial: trial(training)?,
            leanest: trial(lean)?,
            row,
        })
    }

    pub fn is_sharded(&self) -> bool {
        matches!(self.row.sharding.as_str(), "fsdp" | "hsdp")
    }

    /// Estimated over measured throughput.
    pub fn speed_ratio(&self, constants: &Constants) -> Option<f64> {
        Some(self.trial.step(constants).tokens_per_s_per_gpu / self.throughput?)
    }

    /// The same for the guess that every run reaches 40% of the 16-bit peak.
    pub fn flat_ratio(&self, constants: &Constants) -> Option<f64> {
        Some(self.speed_ratio(constants)? * 0.4 / self.trial.step(constants).mfu)
    }

    /// The allocator's estimated peak over the measured one.
    pub fn memory_ratio(&self, constants: &Constants) -> Option<f64> {
        let measured = self.row.peak_mem_gib? * f64::from(1 << 30);
        Some(self.trial.memory(constants).reserved() as f64 / measured)
    }

    /// Estimated memory over the GPU's capacity.
    pub fn memory_use(&self, constants: &Constants) -> f64 {
        share_of_capacity(self.trial.memory(constants))
    }

    /// The same, with whatever the source leaves out set to need the least memory.
    pub fn least_memory_use(&self, constants: &Constants) -> f64 {
        share_of_capacity(self.leanest.memory(constants))
    }
}

fn share_of_capacity(memory: Memory) -> f64 {
    memory.total as f64 / memory.capacity as f64
}

impl Row {
    fn note_says(&self, words: &str) -> bool {
        self.note.as_ref().is_some_and(|note| note.contains(words))
    }

    fn model(&self) -> Result<Model> {
        let sizes = [self.layers, self.hidden, self.ffn, self.heads];
        let [Some(layers), Some(hidden), Some(ffn), Some(heads)] = sizes else {
            return Ok(Model::from_params(self.params.context("it has no size")?)?);
        };
        let builder = Model::builder().layers(layers).hidden(hidden).ffn(ffn).heads(heads);
        let builder = builder.kv_heads(self.kv_heads.unwrap_or(heads));
        // The vocabulary that a bare parameter count gets.
        let builder = builder.vocab(self.vocab.unwrap_or(50_304));
        let builder = builder.gated_mlp(self.gated_mlp.unwrap_or(true));
        Ok(builder.tied_embeddings(self.tied_embeddings.unwrap_or(false)).build()?)
    }

    fn hardware(&self) -> Result<Hardware> {
        let mut hardware = Hardware::new(Gpu::named(&self.gpu)?);
        if let Some(gib) = self.gpu_mem_gb {
            hardware = hardware.gpu_memory(gib << 30);
        }
        if let Some(gbps) = self.node_net_gbps {
            hardware = hardware.network_gbps(gbps);
        }
        Ok(hardware)
    }

    fn plan(&self) -> Result<Plan> {
        // Grace Blackwell comes in racks, of which jobs use 16 trays of 4.
        let (devices, domain) = if self.gpu.starts_with("GB") { (4, 16) } else { (8, 1) };
        let cluster = Cluster::builder().world(self.gpus).nodes_per_domain(domain);
        let cluster = cluster.devices_per_node(self.gpus_per_node.unwrap_or(devices)).build()?;
        let request = match (self.sharding.parse()?, self.dp_shard) {
            (Strategy::Replicate, _) if self.note_says("optimizer sharding not given") => {
                Request::new(Strategy::Zero1)
            }
            (Strategy::Hybrid, Some(shard)) => Request::new(Strategy::Hybrid).shard(shard),
            (strategy, _) => Request::new(strategy),
        };
        let plan = request.pp(self.pp).cp(self.cp).tp(self.tp).resolve(&cluster)?;
        if plan.axis("dp")?.size() != self.dp {
            bail!("its degrees do not multiply to its GPUs");
        }
        Ok(plan)
    }

    fn training(&self) -> Result<Training> {
        let mut training = Training::new(self.seq_len)
            .micro_batch(self.micro_batch.unwrap_or(1))
            .compile(self.compile.unwrap_or(false))
            .overlap_tp(self.note_says("async TP"))
            .recompute(self.ac.as_deref().unwrap_or("none").parse()?);
        training = match self.global_batch {
            Some(sequences) => training.global_batch(sequences),
            None => training.grad_accum(self.grad_accum.unwrap_or(1)),
        };
        if let Some(precision) = self.precision.as_deref().filter(|name| !name.is_empty()) {
            training = training.precision(precision.parse()?);
        }
        if self.note_says("Interleaved") {
            training = training.schedule(Schedule::Interleaved);
        }
        if let Some(stages) = self.vpp {
            training = training.virtual_stages(stages);
        }
        Ok(training)
    }
}
