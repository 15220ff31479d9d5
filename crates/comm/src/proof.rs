//! Proves that each communicator has the planned members in the planned order, by moving known
//! values through it.

use std::fmt;

use mesh::{Rank, Scope};
use util::text;

use crate::{
    Backend, Buffer, CommError, CommErrorKind, Communicator, OpenMesh, ReduceOp, Stream,
    backend::Engine, error::BuildError, error::Result,
};

/// What was proven when a mesh opened. NCCL picks its algorithm by message size, so a pass covers
/// only the sizes that were tried.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Proof {
    sizes: Vec<(String, Vec<usize>)>,
}

impl Proof {
    /// Each proven communicator's name, with the bytes of the whole buffer in each all-gather and
    /// reduce-scatter tried on it.
    pub fn sizes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.sizes.iter().map(|(name, sizes)| (name.as_str(), sizes.as_slice()))
    }
}

impl fmt::Display for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.sizes.is_empty() {
            return f.write_str("no data was moved, so no order is proven");
        }
        let tried: Vec<_> = self
            .sizes()
            .map(|(name, sizes)| format!("{} at {sizes:?} bytes", text::shown(name)))
            .collect();
        write!(
            f,
            "all_gather and reduce_scatter kept the planned order on {}; this covers only those sizes",
            tried.join(", ")
        )
    }
}

pub(crate) fn prove<B: Backend>(mesh: &OpenMesh<B>, cap_bytes: usize) -> Result<Proof> {
    let mut proof = Proof::default();
    if cap_bytes == 0 {
        return Ok(proof);
    }
    let (routes, stream) = (&mesh.shared.context.routes, mesh.stream()?);
    for (position, planned) in mesh.plan().communicators().iter().enumerate() {
        let name = planned.name();
        let serves = |route: &crate::route::Route| {
            route.communicator == Some(position) && route.name == name && route.index.is_some()
        };
        let Some(route) = routes.iter().position(serves) else { continue };
        let _span = tracing::debug_span!("communicator", name).entered();
        let group = Communicator::new(mesh, route)?;
        let members: Vec<u32> =
            group.axis().group(mesh.rank())?.iter().map(|rank| rank.0).collect();
        let mut blocks = vec![1, (cap_bytes / size_of::<u32>() / members.len()).max(1)];
        blocks.dedup();
        for &block in &blocks {
            let buffer = mesh.allocate(block * members.len())?;
            let trial = Trial { mesh, group, stream: &stream, members: &members, block, buffer };
            trial.gather().map_err(|error| error.during("all_gather", name))?;
            trial.scatter().map_err(|error| error.during("reduce_scatter", name))?;
        }
        proof.sizes.push((
            name.to_owned(),
            blocks.iter().map(|block| block * members.len() * size_of::<u32>()).collect(),
        ));
    }
    Ok(proof)
}

/// One communicator at one size.
struct Trial<'a, B: Backend> {
    mesh: &'a OpenMesh<B>,
    group: Communicator<'a, B>,
    stream: &'a Stream<B>,
    members: &'a [u32],
    block: usize,
    buffer: Buffer<B, u32>,
}

/// The block that belongs to `rank`, with `added` on each element. Without that it never starts
/// with 0, as untouched memory does.
fn pattern(rank: u32, added: u32, len: usize) -> Vec<u32> {
    let mut block = vec![0; len];
    let mut next = (rank + 1).wrapping_add(added);
    for element in &mut block {
        *element = next;
        next = next.wrapping_add(0x9e37_79b1);
    }
    block
}

impl<B: Backend> Trial<'_, B> {
    /// The rank whose pattern `block` is, with `added` on each element.
    fn owner_of(block: &[u32], added: u32) -> Option<u32> {
        let rank = block[0].wrapping_sub(added).checked_sub(1)?;
        (rank < mesh::MAX_RANKS && pattern(rank, added, block.len()) == block).then_some(rank)
    }

    fn gather(&self) -> Result<()> {
        let own = self.group.own_block(&self.buffer)?;
        self.mesh.upload(&pattern(self.mesh.rank().0, 0, self.block), own, self.stream)?;
        self.group.all_gather(own, &self.buffer, self.stream)?;
        let gathered = self.mesh.download(&self.buffer, self.stream)?;
        self.judge(gathered.chunks(self.block).map(|block| Self::owner_of(block, 0)).collect())
    }

    /// The first member sends every block its pattern, and each other one adds its own rank.
    fn scatter(&self) -> Result<()> {
        let values: Vec<u32> = match self.group.index().0 {
            0 => Vec::from_iter(self.members.iter().map(|&rank| pattern(rank, 0, self.block)))
                .concat(),
            _ => vec![self.mesh.rank().0 + 1; self.buffer.len()],
        };
        self.mesh.upload(&values, &self.buffer, self.stream)?;
        let own = self.group.own_block(&self.buffer)?;
        self.group.reduce_scatter(&self.buffer, own, ReduceOp::Sum, self.stream)?;
        let added = self.members[1..].iter().fold(0_u32, |sum, rank| sum.wrapping_add(rank + 1));
        let owner = Self::owner_of(&self.mesh.download(own, self.stream)?, added);

        // Each member saw one block. A small all-gather, proven by now, shows all the whole order.
        let owners = self.buffer.slice(..self.members.len());
        self.mesh.upload(
            &[owner.map_or(0, |rank| rank + 1)],
            self.group.own_block(owners)?,
            self.stream,
        )?;
        self.group.all_gather(self.group.own_block(owners)?, owners, self.stream)?;
        self.judge(
            self.mesh
                .download(owners, self.stream)?
                .into_iter()
                .map(|owner| owner.checked_sub(1))
                .collect(),
        )
    }

    /// `seen` has the rank whose block is at each position, or `None` for data that is no rank's.
    fn judge(&self, seen: Vec<Option<u32>>) -> Result<()> {
        let expected: Vec<_> = self.members.iter().copied().map(Some).collect();
        let Some(first_wrong) =
            seen.iter().zip(&expected).position(|(seen, expected)| seen != expected)
        else {
            return Ok(());
        };
        let sorted = |order: &[Option<u32>]| {
            let mut sorted = order.to_vec();
            sorted.sort_unstable();
            sorted
        };
        let only_shuffled = sorted(&seen) == sorted(&expected);
        let on_nvlink = self.mesh.plan().cluster().scope(self.group.axis()) < Scope::InterNode;
        // Only from 2.24 can NCCL_ALGO name collectives, which leaves NVLS to all-reduce.
        let version = self.mesh.shared.engine.nccl_version();
        let algorithms = if version.is_some_and(|version| version < (2, 24, 0).into()) {
            "^NVLS"
        } else {
            "\"allgather:^NVLS;reducescatter:^NVLS\""
        };
        let advice = match (only_shuffled, on_nvlink) {
            (true, true) => &format!(
                "whole blocks in another order within NVLink fit NCCL issue 1906, a fault of its NVLS algorithm; \
                 set NCCL_ALGO={algorithms}, or list CUDA_VISIBLE_DEVICES in PCI order"
            ),
            (true, false) => {
                "the blocks are whole but misplaced; check that every rank runs the same NCCL with the same settings"
            }
            (false, _) => {
                "? marks data that was lost or damaged; run with NCCL_DEBUG=INFO, and test the devices and the network"
            }
        };
        let cause = format!(
            "the order proof failed at {} bytes: expected the blocks of ranks {}, but saw {}",
            self.buffer.len() * size_of::<u32>(),
            excerpt(&expected, first_wrong),
            excerpt(&seen, first_wrong)
        );
        let fix = advice;
        let misplaced =
            self.members.iter().zip(&seen).filter(|&(&member, &seen)| Some(member) != seen);
        Err(CommError::new(CommErrorKind::ProofFailed, cause)
            .with_fix(fix)
            .with_ranks(misplaced.map(|(&member, _)| Rank(member))))
    }
}

/// The 72 entries around `position`: a whole NVLink rack.
fn excerpt(order: &[Option<u32>], position: usize) -> String {
    let start = position / 72 * 72;
    let end = order.len().min(start + 72);
    let entries: Vec<_> = order[start..end]
        .iter()
        .map(|rank| rank.map_or("?".to_owned(), |rank| rank.to_string()))
        .collect();
    format!(
        "{}{}{}",
        if start > 0 { "…," } else { "" },
        entries.join(","),
        if end < order.len() { ",…" } else { "" }
    )
}
