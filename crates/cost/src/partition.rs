//! How a layout divides a model: among pipeline stages, tensor-parallel ranks and shards.

use mesh::Strategy;
use util::{key, message, setting, text::counted};

use crate::{
    CostError, GradSync, ReshardAfterForward, Training, Workload,
    layout::{DataGroups, Layout},
    model::{Shape, Split, Tensor},
};

/// The parameters of one kind in one FSDP unit, on one rank.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Part {
    /// After tensor and expert parallelism, before sharding.
    pub whole: f64,
    /// One shard, with its padding.
    pub shard: f64,
}

/// An FSDP unit: one layer, or the root, which is what a stage holds beside its layers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Unit {
    pub dense: Part,
    pub experts: Part,
}

impl Unit {
    fn of<'a>(tensors: impl Iterator<Item = &'a Tensor>, shape: &Shape, layout: &Layout) -> Self {
        let tp = u64::from(layout.tp.size);
        let ep = u64::from(layout.ep.size);
        let mut unit = Self::default();
        for tensor in tensors {
            let (mut rows, mut columns) = match *tensor.shape() {
                [experts, rows, columns] => (experts * rows, columns),
                [rows, columns] => (rows, columns),
                _ => (tensor.params(), 1),
            };
            let is_expert_parallel = tensor.is_expert && ep > 1;
            match tensor.split {
                _ if is_expert_parallel => rows /= ep,
                Split::Whole => {}
                Split::Rows => rows = rows.div_ceil(tp),
                Split::Columns => columns = columns.div_ceil(tp),
                Split::KeyRows => rows /= tp.min(shape.kv_heads.into()),
            }
            let (part, groups) = match is_expert_parallel {
                true => (&mut unit.experts, layout.experts),
                false => (&mut unit.dense, layout.dense),
            };
            let shards = groups.shards.size;
            part.whole += (rows * columns) as f64;
            // FSDP pads each tensor's rows; ZeRO-1 cuts one flat buffer.
            part.shard += match layout.shards_weights() {
                true => (rows.div_ceil(shards.into()) * columns) as f64,
                false => (rows * columns) as f64 / f64::from(shards),
            };
        }
        unit
    }

    pub fn whole(&self) -> f64 {
        self.dense.whole + self.experts.whole
    }

    pub fn shard(&self) -> f64 {
        self.dense.shard + self.experts.shard
    }

    pub fn parts(&self, layout: &Layout) -> impl Iterator<Item = (Part, DataGroups)> + use<> {
        let parts = [(self.dense, layout.dense), (self.experts, layout.experts)];
        parts.into_iter().filter(|(part, _)| part.whole > 0.0)
    }
}

/// `count` pipeline stages that are alike, from `index` on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stage {
    pub index: u32,
    pub count: u32,
    pub layers: u32,
    pub root: Unit,
    pub has_loss: bool,
}

/// The model as a layout divides it. It does not depend on the batch.
#[derive(Clone, Debug)]
pub(crate) struct Partition {
    pub layout: Layout,
    pub layer: Unit,
    pub stages: Vec<Stage>,
    pub regather: Regather,
    pub grad_sync: GradSync,
}

/// How weights are gathered again for the backward pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Regather {
    /// The ranks that gather them: 1 if they are kept, and `None` for the whole shard group.
    pub ranks: Option<u32>,
    /// Whether that applies to the root unit too, which is otherwise kept.
    pub root: bool,
}

impl Regather {
    const NEVER: Self = Self { ranks: Some(1), root: true };

    pub fn ranks(self, shards: u32, is_root: bool) -> u32 {
        if is_root && !self.root { 1 } else { self.ranks.unwrap_or(shards).min(shards) }
    }

    fn of(training: &Training, layout: &Layout) -> Result<Self, CostError> {
        const KEY: &str = "reshard_after_forward";
        let zero2 = matches!(layout.strategy, Strategy::Zero2 | Strategy::HybridZero2);
        let shards = layout.dense.shards.size;
        match training.reshard_after_forward {
            None if layout.shards_weights() && !zero2 && layout.pp.size == 1 => {
                Ok(Self { ranks: None, root: false })
            }
            None | Some(ReshardAfterForward::Never) => Ok(Self::NEVER),
            Some(_) if zero2 || !layout.shards_weights() => {
                let cause = format!("{} keeps its weights whole", layout.strategy);
                Err(CostError::new(
                    KEY,
                    cause,
                    message!("remove {}, or use hybrid or full", key(KEY)),
                ))
            }
            Some(ReshardAfterForward::Always) => Ok(Self { ranks: None, root: true }),
            Some(ReshardAfterForward::To(ranks)) if shards.is_multiple_of(ranks) => {
                Ok(Self { ranks: Some(ranks), root: true })
            }
            Some(ReshardAfterForward::To(ranks)) => {
                let cause = message!(
                    "{} does not divide the {shards} ranks of a shard group",
                    setting(KEY, ranks)
                );
                Err(CostError::new(KEY, cause, "use a divisor").with_size("shard", shards))
            }
        }
    }
}

impl Partition {
    pub fn new(workload: &Workload, layout: Layout) -> Result<Self, CostError> {
        let Workload { model, training, .. } = workload;
        check_degrees(&model.shape, training, &layout)?;
        let pp = layout.pp.size;
        let stage = |StageRun { index, count, layers }| {
            let has_loss = index == pp - 1;
            let root = Unit::of(model.end_tensors(index == 0, has_loss), &model.shape, &layout);
            Stage { index, count, layers, root, has_loss }
        };
        let stages = balance(&model.shape, pp).into_iter().filter(|run| run.count > 0);
        let grad_sync = match (training.grad_sync, layout.shards_weights()) {
            (Some(GradSync::Every), _) => GradSync::Every,
            (Some(sync), true) => sync,
            (None, true) if pp == 1 => GradSync::AllReduceLast,
            _ => GradSync::Last,
        };
        Ok(Self {
            layout,
            layer: Unit::of(model.layer_tensors(), &model.shape, &layout),
            stages: stages.map(stage).collect(),
            regather: Regather::of(training, &layout)?,
            grad_sync,
        })
    }
}

fn check_degrees(shape: &Shape, training: &Training, layout: &Layout) -> Result<(), CostError> {
    let [pp, cp, tp, ep] = layout.degrees();
    let uneven = |name, degree: u32, whole: u32, what: &str| {
        let cause = message!("{} does not divide the {whole} {what}", setting(name, degree));
        let error = CostError::new(name, cause, format!("use a divisor of {whole}"));
        Err(error.with_size(name, degree).with_size("divided", whole))
    };
    if !shape.heads.is_multiple_of(tp) {
        return uneven("tp", tp, shape.heads, "heads");
    }
    if !shape.kv_heads.is_multiple_of(tp) && !tp.is_multiple_of(shape.kv_heads) {
        return uneven("tp", tp, shape.kv_heads, "key-value heads");
    }
    if !training.seq_len.is_multiple_of(cp) {
        return uneven("cp", cp, training.seq_len, "tokens of a sequence");
    }
    let chunks = training.chunks();
    let layers = shape.layers;
    // The embedding and the loss can each stand for a layer.
    if pp > 1 && (pp > layers || u64::from(pp) * u64::from(chunks) > (layers + 2).into()) {
        let stages = counted(chunks, "stage");
        let cause = format!("{layers} layers cannot fill {pp} pipeline ranks with {stages} each");
        let fix = message!("lower {} or {}", key("pp"), key("virtual_stages"));
        return Err(CostError::new("pp", cause, fix)
            .with_size("pp", pp)
            .with_size("layers", layers));
    }
    match shape.experts {
        Some(experts) if !experts.count.is_multiple_of(ep) => {
            uneven("ep", ep, experts.count, "experts")
        }
        None if ep > 1 => {
            let cause = message!("{} needs a model with experts", setting("ep", ep));
            Err(CostError::new("ep", cause, message!("remove it, or give {}", key("experts"))))
        }
        _ => Ok(()),
    }
}

/// `count` stages from `index` on, each with `layers` layers.
struct StageRun {
    index: u32,
    count: u32,
    layers: u32,
}

/// Divides the layers among `pp` stages. The last stage also has the output projection, so it gets
/// fewer layers where that shortens the slowest stage. Spare layers go to the earliest stages.
fn balance(shape: &Shape, pp: u32) -> Vec<StageRun> {
    let layers = shape.layers;
    if pp == 1 {
        return vec![StageRun { index: 0, count: 1, layers }];
    }
    // The cost of the output projection, in layers.
    let head = f64::from(shape.vocab) * f64::from(shape.hidden) / shape.active_weights(1);
    let slowest = |last: u32| (f64::from(last) + head).max((layers - last).div_ceil(pp - 1).into());
    let ideal = ((f64::from(layers) + head) / f64::from(pp) - head).max(0.0) as u32;
    let choices = [layers / pp, (ideal + 1).min(layers / pp), ideal];
    let last = choices.into_iter().min_by(|&a, &b| slowest(a).total_cmp(&slowest(b))).unwrap_or(0);
    let each = (layers - last) / (pp - 1);
    let spare = (layers - last) % (pp - 1);
    let first = each + spare.min(1);
    let like_first = spare.max(1);
    // Stage 0 has the embedding, so it is a run of its own.
    vec![
        StageRun { index: 0, count: 1, layers: first },
        StageRun { index: 1, count: like_first - 1, layers: first },
        StageRun { index: like_first, count: pp - 1 - like_first, layers: each },
        StageRun { index: pp - 1, count: 1, layers: last },
    ]
}
