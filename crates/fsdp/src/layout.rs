//! Where each element of each parameter lies: in a whole bucket, and in each rank's block of it.

use std::{collections::HashMap, ops::Range};

use meshplan::{
    AxisMap, Plan, Rank, Rules, Sharding, Spec, Strategy, TrainingState,
    ndarray::{ArrayView2, ArrayViewMut2},
};

use util::{key, message};

use crate::{
    Model, Parameter,
    error::{Kind, Result, invalid},
};

/// The parameters that one collective carries: one unit's, or those of all the root's units.
///
/// When gathered, they lie one after another in one buffer of `whole_len` elements. A rank's *block*
/// has its shard of each, padded to the largest rank's, so that all blocks have `block_len`.
#[derive(Default)]
pub(crate) struct Bucket {
    pub entries: Vec<Entry>,
    pub whole_len: usize,
    pub block_len: usize,
    pub is_root: bool,
}

/// One parameter in a bucket.
pub(crate) struct Entry {
    pub parameter: Parameter,
    pub sharding: Sharding,
    /// The one dim that the sharding cuts.
    pub dim: usize,
    /// Its elements in the gathered bucket.
    whole: Range<usize>,
    block_start: usize,
}

/// Where a unit's parameters are: their bucket, and their positions among its entries.
pub(crate) struct UnitEntries {
    pub bucket: usize,
    entries: Vec<usize>,
}

/// A model's parameters, in buckets.
pub(crate) struct Layout {
    pub strategy: Strategy,
    pub buckets: Vec<Bucket>,
    /// One for each unit; `None` if it has no parameters.
    pub unit_entries: Vec<Option<UnitEntries>>,
}

impl Layout {
    pub fn new<Batch>(model: &Model<Batch>, plan: &Plan) -> Result<Self> {
        let strategy = data_parallel_strategy(plan)?;
        let map = AxisMap::new(plan.mesh(), &Rules::for_state(strategy, TrainingState::Optimizer))?;
        let mut buckets: Vec<Bucket> = Vec::new();
        let mut unit_entries = Vec::new();
        // The bucket and the entry of each parameter so far.
        let mut known: HashMap<String, (usize, usize)> = HashMap::new();
        for unit in &model.units {
            let parameters = unit.parameters();
            if parameters.is_empty() {
                unit_entries.push(None);
                continue;
            }
            let is_root = unit.is_root();
            let root_bucket = buckets.iter().position(|bucket| is_root && bucket.is_root);
            let at = root_bucket.unwrap_or_else(|| {
                buckets.push(Bucket { is_root, ..Bucket::default() });
                buckets.len() - 1
            });
            let bucket = &mut buckets[at];
            let mut entries = Vec::new();
            for parameter in parameters {
                let name = parameter.name().to_owned();
                match known.get(&name) {
                    None => {
                        known.insert(name.clone(), (at, bucket.entries.len()));
                        entries.push(bucket.entries.len());
                        bucket.push(parameter, &map).map_err(|error| {
                            let diagnostic = error.diagnostic();
                            let cause = message!("parameter {name:?}: {}", diagnostic.cause());
                            Kind::Invalid.with(diagnostic.with_cause(cause))
                        })?;
                    }
                    Some(&(first_bucket, entry))
                        if first_bucket == at && !entries.contains(&entry) =>
                    {
                        check_tied(&bucket.entries[entry].parameter, &parameter)?;
                        entries.push(entry);
                    }
                    Some(_) => {
                        let fix = "rename one, or to tie them, put them in two root units";
                        return Err(invalid(format!("two parameters are named {name:?}"), fix));
                    }
                }
            }
            unit_entries.push(Some(UnitEntries { bucket: at, entries }));
        }
        if buckets.is_empty() {
            return Err(invalid("the model has no parameters", "add a unit that has some"));
        }
        Ok(Self { strategy, buckets, unit_entries })
    }

    /// The bucket of a unit, unless it has no parameters.
    pub fn bucket_of(&self, unit: usize) -> Option<usize> {
        self.unit_entries[unit].as_ref().map(|entries| entries.bucket)
    }

    /// Every parameter, with the number of its bucket.
    pub fn entries(&self) -> impl Iterator<Item = (usize, &Entry)> {
        let buckets = self.buckets.iter().enumerate();
        buckets.flat_map(|(at, bucket)| bucket.entries.iter().map(move |entry| (at, entry)))
    }
}

fn check_tied(first: &Parameter, second: &Parameter) -> Result<()> {
    let shapes = [first.shape(), second.shape()];
    if shapes[0] == shapes[1] {
        return Ok(());
    }
    let cause = format!("the tied parameter {:?} has the shapes {shapes:?}", first.name());
    Err(invalid(cause, "make them equal"))
}

/// The plan's strategy, if the engine can follow it. The engine splits the batch and the state, and
/// never the computation of one example.
pub(crate) fn data_parallel_strategy(plan: &Plan) -> Result<Strategy> {
    let strategy = plan.strategy().ok_or_else(|| {
        let cause =
            message!("the trainer needs a {}, not {} of your own", key("strategy"), key("axes"));
        invalid(cause, message!("leave {} out", key("axes")))
    })?;
    for axis in ["pp", "cp", "tp", "ep"] {
        let size = plan.axis(axis)?.size();
        if size > 1 {
            let cause = message!("{} is {size}, but the trainer is only data-parallel", key(axis));
            return Err(invalid(cause, message!("leave {} out", key(axis))));
        }
    }
    Ok(strategy)
}

impl Bucket {
    fn push(&mut self, parameter: Parameter, map: &AxisMap) -> Result<()> {
        let shape = parameter.shape();
        if shape.is_empty() || shape.contains(&0) {
            let fix = "give it at least one dim, and no size of 0";
            return Err(invalid(format!("its shape is {shape:?}"), fix));
        }
        let (sharding, dim) = choose_sharding(&parameter, map)?;
        let end = self.whole_len.checked_add(shape.iter().product());
        let end = end.ok_or_else(|| invalid("its unit is too large", "split the unit"))?;
        let whole = self.whole_len..end;
        let block_start = self.block_len;
        self.whole_len = end;
        self.block_len += sharding.padded_len();
        self.entries.push(Entry { parameter, sharding, dim, whole, block_start });
        Ok(())
    }

    /// Calls `copy` with each run of elements that `rank` holds: its range in the whole bucket, and
    /// in that rank's block.
    pub fn for_each_run(
        &self,
        rank: Rank,
        mut copy: impl FnMut(Range<usize>, Range<usize>),
    ) -> Result<()> {
        for entry in &self.entries {
            for (run, in_block) in entry.runs(rank)? {
                copy(entry.whole.start + run.start..entry.whole.start + run.end, in_block);
            }
        }
        Ok(())
    }

    /// The parameters of `unit` as matrices in `whole`, the gathered bucket.
    pub fn views<'a>(&self, unit: &UnitEntries, whole: &'a [f32]) -> Vec<ArrayView2<'a, f32>> {
        let view = |&at: &usize| {
            let entry = &self.entries[at];
            ArrayView2::from_shape(entry.matrix(), &whole[entry.whole.clone()]).expect(FITS)
        };
        unit.entries.iter().map(view).collect()
    }

    pub fn views_mut<'a>(
        &self,
        unit: &UnitEntries,
        mut whole: &'a mut [f32],
    ) -> Vec<ArrayViewMut2<'a, f32>> {
        let mut parts: Vec<_> =
            self.entries.iter().map(|entry| whole.split_off_mut(..entry.whole.len())).collect();
        let view = |&at: &usize| {
            let part = parts[at].take().expect("a unit names a parameter once");
            ArrayViewMut2::from_shape(self.entries[at].matrix(), part).expect(FITS)
        };
        unit.entries.iter().map(view).collect()
    }
}

/// Why a view of a parameter's elements cannot fail.
pub(crate) const FITS: &str = "the range is as long as the shape";

/// Cuts the dim that the rules shard. Where they shard none, as for a bias, or where it needs more
/// padding, it cuts the first dim, as PyTorch's FSDP2 always does.
fn choose_sharding(parameter: &Parameter, map: &AxisMap) -> Result<(Sharding, usize)> {
    let spec = map.spec(parameter.axes())?;
    let shape = parameter.shape();
    let first = Sharding::new(&Spec::new(spec.mesh(), [["dp_shard"]])?, shape)?;
    let by_rules = Sharding::new(&spec, shape)?;
    let dim = (0..shape.len()).find(|&dim| spec.axes_of(dim).any(|axis| axis.name() == "dp_shard"));
    Ok(match dim {
        Some(dim) if by_rules.padded_len() <= first.padded_len() => (by_rules, dim),
        _ => (first, 0),
    })
}

impl Entry {
    /// Where `rank` keeps its shard in its block, without the padding.
    pub fn in_block(&self, rank: Rank) -> Result<Range<usize>> {
        Ok(self.block_start..self.block_start + self.sharding.shard(rank)?.len())
    }

    /// Each run of neighbouring elements that `rank` holds: its range in the tensor, and in the block.
    pub fn runs(
        &self,
        rank: Rank,
    ) -> Result<impl Iterator<Item = (Range<usize>, Range<usize>)> + use<>> {
        let shard = self.sharding.shard(rank)?;
        let shape = self.parameter.shape();
        let inner: usize = shape[self.dim + 1..].iter().product();
        let start = shard.offset()[self.dim] * inner;
        let stride = shape[self.dim] * inner;
        let is_whole = shard.len() == self.whole.len();
        let len = if is_whole { shard.len() } else { shard.shape()[self.dim] * inner };
        let block_start = self.block_start;
        Ok((0..shard.len().checked_div(len).unwrap_or(0)).map(move |run| {
            let from = start + run * stride;
            let to = block_start + run * len;
            (from..from + len, to..to + len)
        }))
    }

    /// Its shape as a matrix with the last dim as the columns.
    fn matrix(&self) -> (usize, usize) {
        let columns = self.parameter.shape().last().copied().unwrap_or(1);
        (self.whole.len() / columns, columns)
    }
}
