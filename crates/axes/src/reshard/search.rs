//! Finds the moves between two layouts.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
};

use super::{StepKind, cost::Move};
use crate::{
    Placement::{Partial, Replicate, Shard},
    Sharding,
    spec::Layout,
};

/// The layouts grow faster than exponentially with the axes, so the search stops at this many.
const MAX_LAYOUTS: usize = 50_000;

/// The cost of a list of moves. The fields are compared in order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct PathCost {
    elements_sent: u128,
    collectives: u32,
    steps: u32,
}

/// Dijkstra's search, or `None` if it grows too large.
pub(super) fn cheapest(tensor: &Sharding, start: Layout, goal: Layout) -> Option<Vec<Move>> {
    // Borrowing an axis that neither end shards could save bytes, but on links that may be slower.
    let in_motion = |&axis: &u8| {
        !matches!(
            (start.placement(axis), goal.placement(axis)),
            (Replicate, Replicate) | (Partial, Partial)
        )
    };
    let axes: Vec<u8> = (0..tensor.spec().mesh().axes().len() as u8).filter(in_motion).collect();
    // To reorder a dim's axes, one may have to shard another dim for a while. One such dim is enough.
    let is_split = |&dim: &usize| start.axes_of(dim).chain(goal.axes_of(dim)).next().is_some();
    let (split, whole): (Vec<usize>, Vec<usize>) = (0..tensor.shape().len()).partition(is_split);
    let dims = split.into_iter().chain(whole.into_iter().max_by_key(|&dim| tensor.shape()[dim]));
    let placements: Vec<_> = [Replicate, Partial].into_iter().chain(dims.map(Shard)).collect();

    // For each layout reached: the least cost so far, and the last move on that path.
    let mut best: HashMap<Layout, (PathCost, Option<Move>)> =
        HashMap::from([(start, (PathCost::default(), None))]);
    let mut frontier = BinaryHeap::from([Reverse((PathCost::default(), start))]);
    while best.len() <= MAX_LAYOUTS {
        let Reverse((cost, layout)) = frontier.pop()?;
        if layout == goal {
            let mut moves: Vec<Move> =
                std::iter::successors(best[&goal].1, |later| best[&later.before].1).collect();
            moves.reverse();
            return Some(moves);
        }
        if best[&layout].0 < cost {
            continue;
        }
        for &axis in &axes {
            let allowed =
                placements.iter().filter(|&&to| to != Partial || goal.placement(axis) == Partial);
            for step in allowed.filter_map(|&to| Move::new(layout, axis, to)) {
                let sent = step.cost(tensor).sent;
                let cost = PathCost {
                    elements_sent: cost.elements_sent + sent,
                    collectives: cost.collectives + u32::from(sent > 0),
                    steps: cost.steps + 1,
                };
                if best.get(&step.after).is_none_or(|&(known, _)| cost < known) {
                    best.insert(step.after, (cost, Some(step)));
                    frontier.push(Reverse((cost, step.after)));
                }
            }
        }
    }
    None
}

/// The fallback where [`cheapest`] gives up. It prefers a move that puts an axis in its final place,
/// and only otherwise gathers an axis that is in the way, so that shards grow no more than they must.
pub(super) fn greedy(tensor: &Sharding, start: Layout, goal: Layout) -> Vec<Move> {
    let axes = || 0..tensor.spec().mesh().axes().len() as u8;
    // Whether `axis` and all the axes outside it on its dim are where the goal has them.
    let is_settled = |layout: &Layout, axis: u8| match layout.placement(axis) {
        Shard(dim) => layout
            .axes_of(dim)
            .zip(goal.axes_of(dim))
            .take_while(|(ours, theirs)| ours == theirs)
            .any(|(ours, _)| ours == axis),
        placement => placement == goal.placement(axis),
    };
    let mut moves = Vec::new();
    let mut layout = start;
    loop {
        let unsettled = || axes().filter(|&axis| !is_settled(&layout, axis));
        let settling = unsettled()
            .filter_map(|axis| Move::new(layout, axis, goal.placement(axis)))
            .filter(|step| is_settled(&step.after, step.axis));
        let in_the_way = unsettled()
            .filter_map(|axis| Move::new(layout, axis, Replicate))
            .filter(|step| step.kind == StepKind::AllGather);
        let cost = |step: &Move| step.cost(tensor).sent;
        let Some(step) = settling.min_by_key(cost).or_else(|| in_the_way.min_by_key(cost)) else {
            return moves;
        };
        layout = step.after;
        moves.push(step);
    }
}
