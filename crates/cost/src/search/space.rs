//! The layouts and batches that a search goes through.

use std::{ops::ControlFlow, sync::Arc};

use mesh::{Cluster, Plan, Strategy};

use super::Search;
use crate::{
    CostError, Memory, Recompute, Step, Workload,
    calibration::FITTED,
    case::{Batch, Case, Cut},
    layout::{Layout, Site},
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
const LEAST_TOKENS: u32 = 1024;
/// Nor is a larger `cp` than this.
const MOST_CP: u32 = 64;
/// The most estimates in one walk, which only sizes with a great many divisors reach.
const MOST_POINTS: usize = 500_000;

/// A layout with a batch and a recompute mode.
#[derive(Clone, Debug)]
pub(crate) struct Point {
    pub plan: Plan,
    pub cut: Arc<Cut>,
    pub batch: Batch,
    pub recompute: Recompute,
    pub memory: Memory,
    /// Left at zero if it does not fit.
    pub step: Step,
}

impl Point {
    pub fn case<'a>(&'a self, workload: &'a Workload) -> Case<'a> {
        Case { workload, cut: &self.cut, batch: self.batch, recompute: self.recompute }
    }
}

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
        let (mut spent, mut latest) = (0, None);
        let outcome = self.layouts(|Degrees { data, shard, pp, cp, tp, ep, .. }| {
            latest = latest.filter(|&(key, _)| key == (data, pp));
            let (_, batches) =
                *latest.get_or_insert_with(|| ((data, pp), self.batches(data, pp).len()));
            let has_experts_room = (shard * cp * tp).is_multiple_of(ep);
            spent += 1 + usize::from(has_experts_room) * batches * self.recomputes().len();
            if spent > MOST_POINTS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        if outcome.is_continue() {
            return Ok(());
        }
        let message = format!(
            "there are over {MOST_POINTS} layouts to estimate; pin some of `strategy`, `tp`, `cp`, `pp` and `micro_batch`"
        );
        Err(CostError::at("mesh", message))
    }

    /// Calls `visit` with the points of each valid layout, up to [`MOST_POINTS`].
    ///
    /// # Errors
    /// If there is no point at all, the first reason why.
    pub fn walk(&self, mut visit: impl FnMut(&[Point])) -> Result<(), CostError> {
        let site = Site::new(self.cluster);
        let network = self.workload.network(&site, &FITTED);
        let (mut refusal, mut found, mut points) = (None, false, Vec::new());
        let mut spent = 0;
        let _ = self.layouts(|Degrees { strategy, data, shard, pp, cp, tp, ep }| {
            spent += 1;
            if spent > MOST_POINTS {
                return ControlFlow::Break(());
            }
            let request = self.search.request_for(strategy).shard(shard).replicate(data / shard);
            let request = request.pp(pp).cp(cp).tp(tp).ep(ep);
            let outcome = request.resolve(self.cluster).map_err(CostError::from).and_then(|plan| {
                let cut = Cut::new(self.workload, Layout::of(&plan, site)?)?;
                Ok((plan, Arc::new(cut)))
            });
            let (plan, cut) = match outcome {
                Ok(valid) => valid,
                Err(error) => {
                    refusal.get_or_insert(error);
                    return ControlFlow::Continue(());
                }
            };
            points.clear();
            let batches = self.batches(data, pp);
            for &recompute in self.recomputes() {
                for &batch in &batches {
                    let case = Case { workload: self.workload, cut: &cut, batch, recompute };
                    let memory = case.memory(&FITTED);
                    let step = memory.fits().then(|| case.step(&network, &FITTED));
                    let (plan, cut, step) =
                        (plan.clone(), Arc::clone(&cut), step.unwrap_or_default());
                    points.push(Point { plan, cut, batch, recompute, memory, step });
                }
            }
            if !points.is_empty() {
                found = true;
                spent += points.len();
                visit(&points);
            }
            ControlFlow::Continue(())
        });
        if found { Ok(()) } else { Err(refusal.unwrap_or_else(|| self.no_layout())) }
    }

    fn no_layout(&self) -> CostError {
        let message = format!(
            "no layout of {} ranks divides a global batch of {}, the heads and the layers, and keeps what the job pins; \
             change `global_batch`, or pin less",
            self.cluster.world(),
            self.global_batch
        );
        CostError::at("global_batch", message).or_at("mesh")
    }

    fn recomputes(&self) -> &[Recompute] {
        let pinned = &self.workload.training.recompute;
        if pinned.is_some() { pinned.as_slice() } else { &RECOMPUTES }
    }

    fn layouts(&self, mut each: impl FnMut(Degrees) -> ControlFlow<()>) -> ControlFlow<()> {
        let Search { pp, cp, tp, ep, .. } = *self.search;
        let (shape, training) = (&self.workload.model.shape, &self.workload.training);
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
            cp <= MOST_CP
                && training.seq_len.is_multiple_of(2 * cp)
                && training.seq_len / cp >= LEAST_TOKENS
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

    /// Each strategy with each shard size, leaving out those that are another under a longer name.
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

/// Ascending.
fn divisors(number: u32) -> Vec<u32> {
    let mut all: Vec<u32> = (1..=number.isqrt()).filter(|&d| number.is_multiple_of(d)).collect();
    let large: Vec<u32> = all.iter().rev().map(|small| number / small).collect();
    all.extend(large);
    all.dedup();
    all
}
