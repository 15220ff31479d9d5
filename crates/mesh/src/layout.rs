//! Stride algebra over *slots*, the positions `0..n` of a row-major array.
//!
//! An axis is a list of [`StridedRun`]s, outermost first. All runs over one array are digits of one
//! mixed-radix number, so a slot's digit on a run is `slot / stride % size`.

/// `size` slots, `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StridedRun {
    pub size: u32,
    pub stride: u32,
}

impl StridedRun {
    /// A single slot.
    pub const POINT: StridedRun = StridedRun { size: 1, stride: 0 };

    /// The length of the aligned block of slots that this run moves within.
    pub fn span(self) -> u32 {
        self.size * self.stride
    }
}

/// One run for each of `sizes`, in a row-major array of that shape.
pub(crate) fn row_major(sizes: &[u32]) -> impl Iterator<Item = StridedRun> {
    let mut stride: u32 = sizes.iter().product();
    sizes.iter().map(move |&size| {
        stride /= size;
        StridedRun { size, stride }
    })
}

/// The one shortest list of runs that visits the same slots in the same order.
pub(crate) fn coalesce(runs: impl IntoIterator<Item = StridedRun>) -> Vec<StridedRun> {
    let mut merged: Vec<StridedRun> = Vec::new();
    for run in runs.into_iter().filter(|run| run.size > 1) {
        match merged.last_mut() {
            Some(outer) if outer.stride == run.span() => {
                *outer = StridedRun { size: outer.size * run.size, stride: run.stride };
            }
            _ => merged.push(run),
        }
    }
    merged
}

/// The runs that visit, in ascending order, every slot whose digits on `runs` are all zero.
pub(crate) fn complement(runs: &[StridedRun], slots: u32) -> Vec<StridedRun> {
    let mut sorted = runs.to_vec();
    sorted.sort_unstable_by_key(|run| std::cmp::Reverse(run.stride));
    sorted.push(StridedRun { size: 1, stride: 1 });
    let mut above = slots;
    coalesce(sorted.into_iter().map(|run| {
        let gap = StridedRun { size: above / run.span(), stride: run.span() };
        above = run.stride;
        gap
    }))
}

/// How far position `index` of `runs` lies from position 0.
#[inline]
pub(crate) fn offset(runs: &[StridedRun], mut index: u32) -> u32 {
    let Some((outermost, inner)) = runs.split_first() else {
        return 0;
    };
    let mut offset = 0;
    for run in inner.iter().rev() {
        offset += index % run.size * run.stride;
        index /= run.size;
    }
    offset + index * outermost.stride
}

/// The position of `slot` along `runs`, and its distance from position 0.
#[inline]
pub(crate) fn locate(runs: &[StridedRun], slot: u32) -> (u32, u32) {
    runs.iter().fold((0, 0), |(index, offset), run| {
        let digit = slot / run.stride % run.size;
        (index * run.size + digit, offset + digit * run.stride)
    })
}

/// Cuts `runs` into axes of `sizes`, or `None` where a cut falls inside a run unevenly.
pub(crate) fn unflatten(runs: &[StridedRun], sizes: &[u32]) -> Option<Vec<Vec<StridedRun>>> {
    let mut left = runs.to_vec();
    let mut parts = vec![Vec::new(); sizes.len()];
    for (part, &size) in parts.iter_mut().zip(sizes).rev() {
        let mut wanted = size;
        while wanted > 1 {
            let run = left.pop()?;
            let taken = StridedRun { size: wanted.min(run.size), stride: run.stride };
            if !wanted.max(run.size).is_multiple_of(taken.size) {
                return None;
            }
            if taken.size < run.size {
                left.push(StridedRun { size: run.size / taken.size, stride: taken.span() });
            }
            part.insert(0, taken);
            wanted /= taken.size;
        }
    }
    Some(parts)
}

/// The inverse of [`offset`]: the coalesced runs that lead from `values[0]` through all of `values`,
/// if there are any.
pub(crate) fn fit(values: &[u32]) -> Option<Vec<StridedRun>> {
    let mut runs = Vec::new();
    let mut block = 1;
    while block < values.len() {
        let stride = values[block].checked_sub(values[0])?;
        let follows = |at: usize| values[at].checked_sub(values[at - block]) == Some(stride);
        let end = (block..values.len()).find(|&at| !follows(at)).unwrap_or(values.len());
        let size = end / block;
        if size < 2 || !values.len().is_multiple_of(size * block) {
            return None;
        }
        runs.insert(0, StridedRun { size: size as u32, stride });
        block *= size;
    }
    Some(runs)
}
