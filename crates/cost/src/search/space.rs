//! The layouts and batches that a search goes through.

use std::{collections::HashMap, ops::ControlFlow, sync::Arc};

use mesh::{Cluster, Message, Plan, Strategy};
use util::{key, message};

use super::Search;
use crate::{
    CostError, Memory, Recompute, Step, Workload,
    batch::Batch,
    calibration::FITTED,
    layout::{ClusterSizes, Layout},
    partition::Partition,
    scenario::Scenario,
};

/// Simplest first.
pub(super) const STRATEGIES: [Strategy; 6] = [
    Strategy::Replicate,
    Strategy::Full,
    Strategy::Hybrid,
    Strategy::Zero1,
    Strategy::Zero2,
    Strategy::HybridZero2,
];
const RECOMPUTES: [Recompute; 4] =
    [Recompute::None, Recompute::Selective, Recompute::Alternate, Recompute::Full];
/// Context parallelism that leaves a rank fewer tokens of a sequence than this is not tried.
const MIN_TOKENS_PER_RANK: u32 = 1024;
/// The largest `cp` that is tried.
const MAX_CP: u32 = 64;
/// The most estimates in one walk, which only sizes with a great many divisors reach.
const MAX_POINTS: usize = 500_000;

/// A layout with a batch and a recompute mode.
#[derive(Clone, Debug)]
pub(crate) struct Point {
    pub plan: Plan,
    pub partition: Arc<Partition>,
    pub batch: Batch,
    pub recompute: Recompute,
    pub memory: Memory,
    /// Left at zero if it does not fit.
    pub step: Step,
}

impl Point {
    pub fn case<'a>(&'a self, workload: &'a Workload) -> Scenario<'a> {
        Scenario {
            workload,
            partition: &self.partition,
            batch: self.batch,
            recompute: self.recompute,
        }
    }
}

/// All the points that keep the pins of `search` and have this global batch.
pub(crate) struct Space<'a> {
    pub workload: &'a Workload,
    pub cluster: &'a Cluster,
    pub search: &'a Search,
    pub global_batch: u64,
}

/// A layout that has not been resolved yet.
#[derive(Clone, Copy)]
struct Degrees {
    strategy: Strategy,
    /// `shard` × `replicate`.
    data: u32,
    shard: u32,
    pp: u32,
    cp: u32,
    tp: u32,
    ep: u32,
}

impl Space<'_> {
    /// Refuses a space that [`walk`](Self::walk) would not finish. Counting takes far less time.
    pub fn check_size(&self) -> Result<(), CostError> {
        let mut spent = 0;
        let mut batch_counts = HashMap::new();
        let outcome = self.layouts(|Degrees { data, shard, pp, cp, tp, ep, .. }| {
            let batches =
                *batch_counts.entry((data, pp)).or_insert_with(|| self.batches(data, pp).len());
            spent += 1;
            if (shard * cp * tp).is_multiple_of(ep) {
                spent += batches * self.recomputes().len();
            }
            if spent > MAX_POINTS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        if outcome.is_continue() {
            return Ok(());
        }
        let degrees = Message::join(["strategy", "tp", "cp", "pp"].map(key), ", ");
        let fix = message!("pin some of {} and {}", degrees, key("micro_batch"));
        Err(CostError::new(
            "strategy",
            format!("there are over {MAX_POINTS} layouts to estimate"),
            fix,
        ))
    }

    /// Calls `visit` with the points of each valid layout, up to [`MAX_POINTS`].
    ///
    /// # Errors
    /// If there is no point at all, the first reason why.
    pub fn walk(&self, mut visit: impl FnMut(&[Point])) -> Result<(), CostError> {
        let cluster_sizes = ClusterSizes::new(self.cluster);
        let network = self.workload.network(&cluster_sizes, &FITTED);
        let mut first_error = None;
        let mut found = false;
        let mut points = Vec::new();
        let mut spent = 0;
        let _ = self.layouts(|Degrees { strategy, data, shard, pp, cp, tp, ep }| {
            spent += 1;
            if spent > MAX_POINTS {
                return ControlFlow::Break(());
            }
            let request = self.search.request_for(strategy).shard(shard).replicate(data / shard);
            let request = request.pp(pp).cp(cp).tp(tp).ep(ep);
            let outcome = request.resolve(self.cluster).map_err(CostError::from).and_then(|plan| {
                let partition = Partition::new(self.workload, Layout::of(&plan, cluster_sizes)?)?;
                Ok((plan, Arc::new(partition)))
            });
            let (plan, partition) = match outcome {
                Ok(valid) => valid,
                Err(error) => {
                    first_error.get_or_insert(error);
                    return ControlFlow::Continue(());
                }
            };
            points.clear();
            let batches = self.batches(data, pp);
            for &recompute in self.recomputes() {
                for &batch in &batches {
                    let scenario = Scenario {
                        workload: self.workload,
                        partition: &partition,
                        batch,
                        recompute,
                    };
                    let memory = scenario.memory(&FITTED);
                    let step = if memory.fits() {
                        scenario.step(&network, &FITTED)
                    } else {
                        Step::default()
                    };
                    points.push(Point {
                        plan: plan.clone(),
                        partition: Arc::clone(&partition),
                        batch,
                        recompute,
                        memory,
                        step,
                    });
                }
            }
            if !points.is_empty() {
                found = true;
                spent += points.len();
                visit(&points);
            }
            ControlFlow::Continue(())
        });
        if found { Ok(()) } else { Err(first_error.unwrap_or_else(|| self.no_layout())) }
    }

    fn no_layout(&self) -> CostError {
        let world = self.cluster.world();
        let global_batch = self.global_batch;
        let cause = format!(
            "no layout of {world} ranks divides a global batch of {global_batch}, the heads and the \
             layers, and keeps what the job pins"
        );
        let fix = message!("change {}, or pin less", key("global_batch"));
        CostError::new("global_batch", cause, fix)
            .with_size("world", world)
            .with_size("global_batch", global_batch)
    }

    fn recomputes(&self) -> &[Recompute] {
        let pinned = &self.workload.training.recompute;
        if pinned.is_some() { pinned.as_slice() } else { &RECOMPUTES }
    }

    /// Calls `each` with every combination of degrees that divides the world and the batch.
    fn layouts(&self, mut each: impl FnMut(Degrees) -> ControlFlow<()>) -> ControlFlow<()> {
        let Search { pp, cp, tp, ep, .. } = *self.search;
        let shape = &self.workload.model.shape;
        let training = &self.workload.training;
        let world = self.cluster.world();
        let sizes = |pinned: Option<u32>, left: u32, valid: &dyn Fn(u32) -> bool| match pinned {
            Some(size) => vec![size],
            None => divisors(left).into_iter().filter(|&size| size == 1 || valid(size)).collect(),
        };
        let even_stages = |pp: u32| {
            pp.checked_mul(training.chunks()).is_some_and(|all| shape.layers.is_multiple_of(all))
        };
        // Causal attention is balanced by giving each rank two chunks of the sequence.
        let even_tokens = |cp| {
            cp <= MAX_CP
                && training.seq_len.is_multiple_of(2 * cp)
                && training.seq_len / cp >= MIN_TOKENS_PER_RANK
        };
        let experts = sizes(ep, shape.experts.map_or(1, |experts| experts.count), &|_| true);
        let contexts = sizes(cp, world, &even_tokens);
        let stages = sizes(pp, world, &even_stages);
        for tp in sizes(tp, world, &|tp| shape.kv_heads.is_multiple_of(tp)) {
            for (&cp, &pp) in contexts.iter().flat_map(|cp| stages.iter().map(move |pp| (cp, pp))) {
                let model = [tp, cp, pp].into_iter().try_fold(1, u32::checked_mul);
                let Some(model) = model.filter(|&model| world.is_multiple_of(model)) else {
                    continue;
                };
                let data = world / model;
                if !self.global_batch.is_multiple_of(data.into()) {
                    continue;
                }
                for (strategy, shard) in self.shardings(data, cp, pp) {
                    for &ep in &experts {
                        each(Degrees { strategy, data, shard, pp, cp, tp, ep })?;
                    }
                }
            }
        }
        ControlFlow::Continue(())
    }

    /// Each strategy with each shard size, leaving out those that equal a simpler strategy.
    fn shardings(&self, data: u32, cp: u32, pp: u32) -> Vec<(Strategy, u32)> {
        let Search { strategy: pinned, shard, replicate, .. } = *self.search;
        let is_valid = |&(strategy, size): &(Strategy, u32)| {
            let allowed = match strategy {
                Strategy::Replicate => size == 1,
                Strategy::Hybrid | Strategy::HybridZero2 => true,
                _ => size == data,
            };
            let distinct = match strategy {
                Strategy::Replicate | Strategy::Full => true,
                Strategy::Hybrid => size < data && size * cp > 1,
                Strategy::Zero1 => size * cp > 1,
                // A pipeline keeps its weights gathered anyway.
                Strategy::Zero2 => size * cp > 1 && pp == 1,
                _ => size < data && size * cp > 1 && pp == 1,
            };
            allowed
                && pinned.map_or(distinct, |pinned| pinned == strategy)
                && shard.is_none_or(|shard| shard == size)
                && replicate.is_none_or(|replicate| replicate == data / size)
        };
        let sizes = divisors(data);
        let all = STRATEGIES.iter().flat_map(|&s| sizes.iter().map(move |&size| (s, size)));
        all.filter(is_valid).collect()
    }

    /// The ways to divide one data-parallel rank's sequences into micro-batches.
    fn batches(&self, data: u32, pp: u32) -> Vec<Batch> {
        let training = &self.workload.training;
        let Ok(each) = u32::try_from(self.global_batch / u64::from(data)) else {
            return Vec::new();
        };
        // Without `global_batch`, `grad_accum` is only how the batch was stated.
        let accum = training.global_batch.and(training.grad_accum);
        let is_forced = self.search.pp.is_some() && training.micro_batch.or(accum).is_some();
        let is_valid = |batch: &Batch| {
            training.micro_batch.is_none_or(|micro| micro == batch.micro)
                && accum.is_none_or(|accum| accum == batch.accum)
                && (self.search.pp.is_some() || batch.accum >= pp)
                && (is_forced || training.chunks() == 1 || batch.accum.is_multiple_of(pp))
        };
        let all = divisors(each).into_iter().map(|micro| Batch { micro, accum: each / micro });
        all.filter(is_valid).collect()
    }
}

/// The divisors of `number`, ascending.
fn divisors(number: u32) -> Vec<u32> {
    let mut all: Vec<u32> = (1..=number.isqrt()).filter(|&d| number.is_multiple_of(d)).collect();
    let large: Vec<u32> = all.iter().rev().map(|small| number / small).collect();
    all.extend(large);
    all.dedup();
    all
}
