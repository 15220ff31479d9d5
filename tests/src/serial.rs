//! Runs one collective on known values, and compares it with the result worked out serially.

use meshplan::{
    Backend, CommError, CommErrorKind, Element, F8E4M3, F8E5M2, GroupRank, OpenMesh, ReduceOp,
    bf16, f16,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    AllToAll,
    UnevenAllToAll,
    /// Each member sends to the one `root` places on, in one batch.
    Shift,
}

pub const COLLECTIVES: [Collective; 8] = {
    use Collective::*;
    [AllReduce, Reduce, ReduceScatter, AllGather, Broadcast, AllToAll, UnevenAllToAll, Shift]
};
pub const OPS: [ReduceOp; 5] =
    [ReduceOp::Sum, ReduceOp::Average, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max];
pub const TYPES: usize = 12;
const FIRST_FP8: usize = 10;

#[derive(Clone, Debug)]
pub struct Case {
    pub axis: String,
    pub collective: Collective,
    pub op: ReduceOp,
    /// Below [`TYPES`].
    pub element: usize,
    /// The elements in one member's block.
    pub block: usize,
    /// Taken modulo the group's size.
    pub root: u32,
    pub in_place: bool,
}

/// Every collective with every type, and every reduction with every type, on `axis`.
pub fn sweep(axis: &str) -> impl Iterator<Item = Case> {
    let reductions = OPS.map(|op| (Collective::AllReduce, op));
    let calls =
        COLLECTIVES.map(|collective| (collective, ReduceOp::Sum)).into_iter().chain(reductions);
    calls.flat_map(move |(collective, op)| {
        (0..TYPES).map(move |element| Case {
            axis: axis.to_owned(),
            collective,
            op,
            element,
            block: 5,
            root: 1,
            in_place: element % 2 == 0,
        })
    })
}

/// Panics on a wrong result.
pub fn check<B: Backend>(mesh: &OpenMesh<B>, case: &Case) -> Result<(), CommError> {
    let checked = match case.element {
        0 => check_as(mesh, case, |value| value as i64 as i8, 0.0),
        1 => check_as(mesh, case, |value| value as i64 as u8, 0.0),
        2 => check_as(mesh, case, |value| value as i32, 0.0),
        3 => check_as(mesh, case, |value| value as u32, 0.0),
        4 => check_as(mesh, case, |value| value as i64, 0.0),
        5 => check_as(mesh, case, |value| value as u64, 0.0),
        6 => check_as(mesh, case, f16::from_f64, 0.02),
        7 => check_as(mesh, case, |value| value as f32, 1e-5),
        8 => check_as(mesh, case, |value| value, 1e-12),
        9 => check_as(mesh, case, bf16::from_f64, 0.15),
        10 => check_as(mesh, case, F8E4M3::from_f64, 0.0),
        _ => check_as(mesh, case, F8E5M2::from_f64, 0.0),
    };
    // Other tests say exactly which reductions of 8-bit floats are refused.
    let may_be_refused = case.element >= FIRST_FP8
        && case.reduces()
        && (case.op == ReduceOp::Average || mesh_is_nccl::<B>());
    match checked {
        Err(error) if may_be_refused && error.kind() == CommErrorKind::Invalid => Ok(()),
        checked => checked,
    }
}

fn mesh_is_nccl<B: Backend>() -> bool {
    std::any::TypeId::of::<B>() == std::any::TypeId::of::<meshplan::Nccl>()
}

impl Case {
    fn reduces(&self) -> bool {
        use Collective::*;
        matches!(self.collective, AllReduce | Reduce | ReduceScatter)
    }
}

/// Small enough that sums and products over 12 ranks are exact, or wrap exactly, in every type.
/// In 8-bit floats that holds for 4 ranks, and beyond them a sum must be rounded only once.
fn input(case: &Case, rank: u32, at: usize) -> f64 {
    let mixed =
        (u64::from(rank) * 1_000_003 + at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    let largest = match case.reduces() {
        false => 120,
        true if case.op == ReduceOp::Product || case.element >= FIRST_FP8 => 2,
        true => 9,
    };
    let magnitude = 1 + mixed % largest;
    let signed = ![1, 3, 5].contains(&case.element);
    if signed && mixed & 1024 != 0 { -(magnitude as f64) } else { magnitude as f64 }
}

/// How many elements member `from` sends to member `to`.
fn share(case: &Case, from: usize, to: usize) -> usize {
    if case.collective == Collective::AllToAll {
        case.block
    } else {
        (from * 2 + to + case.block) % 4
    }
}

/// The length of member `own`'s input, and its output unless it gets none.
fn serial(case: &Case, members: &[u32], own: usize) -> (usize, Option<Vec<f64>>) {
    let (size, block, root) = (members.len(), case.block, case.root as usize % members.len());
    let of = |member: usize, start: usize, len: usize| {
        (start..start + len).map(move |at| input(case, members[member], at))
    };
    let reduced = |start: usize| {
        let element = |at| {
            let values = members.iter().map(|&rank| input(case, rank, at));
            match case.op {
                ReduceOp::Product => values.product(),
                ReduceOp::Min => values.fold(f64::MAX, f64::min),
                ReduceOp::Max => values.fold(f64::MIN, f64::max),
                ReduceOp::Average => values.sum::<f64>() / size as f64,
                _ => values.sum(),
            }
        };
        (start..start + block).map(element).collect()
    };
    match case.collective {
        Collective::AllReduce => (block, Some(reduced(0))),
        Collective::Reduce => (block, (own == root).then(|| reduced(0))),
        Collective::ReduceScatter => (size * block, Some(reduced(own * block))),
        Collective::AllGather => {
            (block, Some((0..size).flat_map(|member| of(member, 0, block)).collect()))
        }
        Collective::Broadcast => (block, Some(of(root, 0, block).collect())),
        Collective::Shift => (block, Some(of((own + size - root) % size, 0, block).collect())),
        Collective::AllToAll | Collective::UnevenAllToAll => {
            let before = |from, to| (0..to).map(|earlier| share(case, from, earlier)).sum();
            (
                before(own, size),
                Some(
                    (0..size)
                        .flat_map(|from| of(from, before(from, own), share(case, from, own)))
                        .collect(),
                ),
            )
        }
    }
}

fn check_as<B: Backend, T: Element + PartialOrd>(
    mesh: &OpenMesh<B>,
    case: &Case,
    convert: fn(f64) -> T,
    rounding: f64,
) -> Result<(), CommError> {
    const MARGIN: usize = 3;
    let (group, stream) = (mesh.communicator(&case.axis)?, mesh.stream()?);
    let members: Vec<u32> =
        mesh.plan().axis(&case.axis)?.group(mesh.rank())?.iter().map(|rank| rank.0).collect();
    let (own, size) =
        (members.iter().position(|&rank| rank == mesh.rank().0).unwrap(), members.len());
    let (inputs, expected) = serial(case, &members, own);
    let outputs = expected.as_ref().map_or(0, Vec::len);

    // Both ranges lie inside one buffer of markers, so that a stray write shows.
    let [from, to] = match case.collective {
        Collective::Broadcast => [0, 0],
        Collective::AllReduce | Collective::Reduce if case.in_place => [0, 0],
        Collective::AllGather if case.in_place => [own * case.block, 0],
        Collective::ReduceScatter if case.in_place => [0, own * case.block],
        _ => [0, inputs + MARGIN],
    }
    .map(|start| start + MARGIN);
    let mut memory = vec![125.0; inputs + outputs + 3 * MARGIN];
    memory.splice(from..from + inputs, (0..inputs).map(|at| input(case, mesh.rank().0, at)));
    let buffer = mesh.allocate::<T>(memory.len())?;
    mesh.upload(&memory.iter().copied().map(convert).collect::<Vec<_>>(), &buffer, &stream)?;

    let (input, output) = (buffer.slice(from..from + inputs), buffer.slice(to..to + outputs));
    let member = |index: usize| GroupRank((index % size) as u32);
    let root = case.root as usize % size;
    match case.collective {
        Collective::AllReduce => group.all_reduce(input, output, case.op, &stream),
        Collective::Reduce => group.reduce(input, output, case.op, member(root), &stream),
        Collective::ReduceScatter => group.reduce_scatter(input, output, case.op, &stream),
        Collective::AllGather => group.all_gather(input, output, &stream),
        Collective::Broadcast => group.broadcast(input, member(root), &stream),
        Collective::AllToAll => group.all_to_all(input, output, &stream),
        Collective::UnevenAllToAll => {
            let (sent, received): (Vec<_>, Vec<_>) =
                (0..size).map(|peer| (share(case, own, peer), share(case, peer, own))).unzip();
            group.all_to_all_uneven(input, &sent, output, &received, &stream)
        }
        Collective::Shift => {
            let mut batch = mesh.batch();
            group.receive(output, member(own + size - root), &mut batch)?;
            group.send(input, member(own + root), &mut batch)?;
            batch.submit(&stream)
        }
    }?;

    memory.splice(to..to + outputs, expected.into_iter().flatten());
    let slack = if case.op == ReduceOp::Average { rounding } else { 0.0 };
    for (at, (got, wanted)) in mesh.download(&buffer, &stream)?.into_iter().zip(memory).enumerate()
    {
        let close = (convert(wanted - slack)..=convert(wanted + slack)).contains(&got);
        assert!(close, "rank {} has {got:?} at {at}, not {wanted}, after {case:?}", mesh.rank());
    }
    Ok(())
}
