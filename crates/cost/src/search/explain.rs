//! Why the winner of a search wins.

use mesh::Strategy;

use super::{TIE, complexity, space::Point};
use crate::{Recompute, Step, text};

/// `hybrid 4 × 8, tp 2, micro-batch 1, full recompute`.
pub(super) fn describe(point: &Point) -> String {
    let layout = &point.cut.layout;
    let mut parts = vec![match layout.strategy.is_hybrid() {
        true => format!("{} {} × {}", layout.strategy, layout.replicate, layout.shard),
        false => format!("{} over {}", layout.strategy, layout.dp()),
    }];
    let degrees = ["pp", "cp", "tp", "ep"].into_iter().zip(layout.degrees());
    parts
        .extend(degrees.filter(|&(_, size)| size > 1).map(|(name, size)| format!("{name} {size}")));
    parts.push(format!("micro-batch {}", point.batch.micro));
    if point.recompute != Recompute::None {
        parts.push(format!("{} recompute", point.recompute));
    }
    parts.join(", ")
}

/// Sets the winner beside the runner-up, the best that it clearly beats, plain full sharding, and the
/// fastest layout with memory to spare.
pub(super) fn why(ranked: &[&Point], by_time: &[Point], others_are_cramped: bool) -> String {
    let (winner, second) = match ranked {
        [] => return String::new(),
        [_] if others_are_cramped => {
            return "It is the only mesh that leaves room for the allocator's cache.".to_owned();
        }
        [_] => return "It is the only mesh that fits and keeps what the job states.".to_owned(),
        [winner, second, ..] => (*winner, *second),
    };
    let mut sentences = vec![compare(winner, second, "the runner-up")];
    let is_plain = |point: &&Point| {
        point.cut.layout.strategy == Strategy::Full && point.cut.layout.degrees() == [1; 4]
    };
    let is_beaten = |point: &&Point| point.step.seconds > winner.step.seconds * (1.0 + TIE);
    let beaten = by_time.iter().find(is_beaten).filter(|_| !is_beaten(&second));
    let mut named = vec![&winner.plan, &second.plan];
    for (other, role) in [
        (by_time.iter().find(is_plain), "plain full sharding"),
        (beaten, "the best outside the tie"),
    ] {
        if let Some(other) = other.filter(|other| !named.contains(&&other.plan)) {
            named.push(&other.plan);
            sentences.push(compare(winner, other, role));
        }
    }

    let is_roomy = |point: &&Point| point.memory.fits_surely();
    if let Some(roomy) = by_time.iter().find(is_roomy).filter(|_| !is_roomy(&winner)) {
        sentences.push(format!(
            "Its memory is tight. The fastest with room to spare ({}) takes {} a step.",
            describe(roomy),
            text::seconds(roomy.step.seconds)
        ));
    }
    sentences.join(" ")
}

fn compare(winner: &Point, other: &Point, role: &str) -> String {
    let lead = other.step.seconds / winner.step.seconds - 1.0;
    if lead <= TIE {
        let mut measures = complexity(winner).into_iter().zip(complexity(other));
        let edge = measures.find(|(own, other)| own != other);
        let edge = edge.filter(|(own, other)| own < other).map_or("is no slower", |(own, _)| own.1);
        return format!("It ties with {role} ({}), and {edge}.", describe(other));
    }
    let parts = |step: &Step| [step.compute, step.launch, step.communication, step.bubble];
    let causes = [
        "computing",
        "waiting for kernel launches",
        "waiting for collectives",
        "in the pipeline bubble",
    ];
    let gaps = parts(&other.step).into_iter().zip(parts(&winner.step)).map(|(a, b)| a - b);
    let (gap, cause) = gaps.zip(causes).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
    let is_offset = gap > 1.25 * (other.step.seconds - winner.step.seconds);
    let rest = if is_offset { " and less elsewhere" } else { "" };
    format!(
        "It is {:.0}% faster than {role} ({}), which spends {} more {cause}{rest}.",
        100.0 * lead,
        describe(other),
        text::seconds(gap)
    )
}
