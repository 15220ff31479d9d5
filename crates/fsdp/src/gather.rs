//! Gathers one bucket's weights at a time, while the unit before it computes.

use meshplan::{Backend, Buffer, Communicator, Element, OpenMesh, Rank, Stream, Work, bf16};

use crate::{
    Precision, Volume,
    error::{Result, zeros},
    layout::Bucket,
};

/// A [`Gatherer`] of any element type.
pub(crate) trait Gather<B: Backend> {
    /// Queues the all-gather of this rank's `master` block. The one before must be finished.
    fn start(&mut self, master: &[f32], volume: &mut Volume) -> Result<()>;
    /// Waits for it, and lays the blocks out as `whole` tensors.
    fn finish(&mut self, bucket: &Bucket, whole: &mut [f32], compute: &Stream<B>) -> Result<()>;
}

/// A gatherer for blocks of up to `block_len` elements.
pub(crate) fn gatherer<'m, B: Backend>(
    mesh: &'m OpenMesh<B>,
    precision: Precision,
    block_len: usize,
) -> Result<Box<dyn Gather<B> + 'm>> {
    Ok(match precision {
        Precision::Fp32 => Box::new(Gatherer::<B, f32>::new(mesh, block_len)?),
        Precision::Bf16 => Box::new(Gatherer::<B, bf16>::new(mesh, block_len)?),
    })
}

struct Gatherer<'m, B: Backend, T: GatherType> {
    mesh: &'m OpenMesh<B>,
    group: Communicator<'m, B>,
    members: Vec<Rank>,
    stream: Stream<B>,
    /// Every member's block, in the back end's memory.
    blocks: Buffer<B, T>,
    /// One block in host memory, on its way to or from `blocks`.
    staged: Vec<T>,
    in_flight: Option<Work<B>>,
}

impl<'m, B: Backend, T: GatherType> Gatherer<'m, B, T> {
    fn new(mesh: &'m OpenMesh<B>, block_len: usize) -> Result<Self> {
        let group = mesh.dense_gradients()?.shard_group();
        let members = group.axis().group(mesh.rank())?.to_vec();
        let len = if members.len() > 1 { block_len.saturating_mul(members.len()) } else { 0 };
        Ok(Self {
            mesh,
            group,
            members,
            stream: mesh.stream()?,
            blocks: mesh.allocate(len)?,
            staged: zeros(block_len)?,
            in_flight: None,
        })
    }
}

impl<B: Backend, T: GatherType> Gather<B> for Gatherer<'_, B, T> {
    fn start(&mut self, master: &[f32], volume: &mut Volume) -> Result<()> {
        let staged = &mut self.staged[..master.len()];
        T::narrow_all(master, staged);
        if self.members.len() > 1 {
            let blocks = self.blocks.slice(..master.len() * self.members.len());
            let own = self.group.own_block(blocks)?;
            self.mesh.upload(staged, own, &self.stream)?;
            self.in_flight = Some(self.group.all_gather(own, blocks, &self.stream)?);
            volume.add::<T>(blocks.len());
        }
        Ok(())
    }

    fn finish(&mut self, bucket: &Bucket, whole: &mut [f32], compute: &Stream<B>) -> Result<()> {
        let len = bucket.block_len;
        let staged = &mut self.staged[..len];
        let Some(gathered) = self.in_flight.take() else {
            // A group of one: the staged block is the whole bucket.
            T::widen_all(staged, &mut whole[..len]);
            return Ok(());
        };
        gathered.before(compute)?;
        for (index, &member) in self.members.iter().enumerate() {
            let block = self.blocks.slice(index * len..(index + 1) * len);
            self.mesh.download_into(block, staged, compute)?;
            bucket.for_each_run(member, |to, from| T::widen_all(&staged[from], &mut whole[to]))?;
        }
        Ok(())
    }
}

/// A type that weights are gathered in.
trait GatherType: Element + bytemuck::Zeroable {
    fn narrow_all(from: &[f32], to: &mut [Self]);
    fn widen_all(from: &[Self], to: &mut [f32]);
}

impl GatherType for f32 {
    fn narrow_all(from: &[f32], to: &mut [f32]) {
        to.copy_from_slice(from);
    }

    fn widen_all(from: &[f32], to: &mut [f32]) {
        to.copy_from_slice(from);
    }
}

impl GatherType for bf16 {
    fn narrow_all(from: &[f32], to: &mut [bf16]) {
        to.iter_mut().zip(from).for_each(|(to, &from)| *to = bf16::from_f32(from));
    }

    fn widen_all(from: &[bf16], to: &mut [f32]) {
        to.iter_mut().zip(from).for_each(|(to, from)| *to = from.to_f32());
    }
}
