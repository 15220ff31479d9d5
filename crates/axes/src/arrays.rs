//! Cutting ndarrays into shards, and putting them together again.

use mesh::Rank;
use ndarray::{
    ArrayD, ArrayRef, ArrayView, ArrayViewMut, AxisDescription, Dimension, IxDyn, Slice,
};

use crate::{AxesError, Shard, Sharding};

/// The indices of `shard` on one dim.
fn slice_of(shard: &Shard, dim: AxisDescription) -> Slice {
    let start = shard.offset()[dim.axis.index()];
    Slice::from(start..start + shard.shape()[dim.axis.index()])
}

pub(crate) fn check_shape(
    what: impl FnOnce() -> String,
    actual: &[usize],
    expected: &[usize],
) -> Result<(), AxesError> {
    if actual == expected {
        return Ok(());
    }
    Err(AxesError::WrongShape {
        what: what(),
        actual: actual.to_vec(),
        expected: expected.to_vec(),
    })
}

impl Sharding {
    /// The part of the `whole` tensor that `rank` holds, without copying.
    ///
    /// # Errors
    /// The array has another shape, or the rank is not in the mesh.
    ///
    /// # Examples
    /// ```
    /// # use {mesh::*, meshplan_axes::*};
    /// let mesh = Mesh::new([("x", 2)])?;
    /// let whole = ndarray::array![[1, 2, 3], [4, 5, 6]];
    /// let sharding = Sharding::new(&Spec::new(&mesh, [&[][..], &["x"]])?, whole.shape())?;
    /// assert_eq!(sharding.view(&whole, Rank(1))?, ndarray::array![[3], [6]]);
    ///
    /// let shards = mesh.ranks().map(|rank| sharding.view(&whole, rank).unwrap());
    /// assert_eq!(sharding.assemble(shards)?, whole.clone().into_dyn());
    /// # Ok::<(), AxesError>(())
    /// ```
    pub fn view<'a, T, D: Dimension>(
        &self,
        whole: &'a ArrayRef<T, D>,
        rank: Rank,
    ) -> Result<ArrayView<'a, T, D>, AxesError> {
        let shard = self.shard_of(whole.shape(), rank)?;
        Ok(whole.slice_each_axis(|dim| slice_of(&shard, dim)))
    }

    /// [`view`](Self::view), for writing.
    ///
    /// # Errors
    /// As [`view`](Self::view).
    pub fn view_mut<'a, T, D: Dimension>(
        &self,
        whole: &'a mut ArrayRef<T, D>,
        rank: Rank,
    ) -> Result<ArrayViewMut<'a, T, D>, AxesError> {
        let shard = self.shard_of(whole.shape(), rank)?;
        Ok(whole.slice_each_axis_mut(|dim| slice_of(&shard, dim)))
    }

    /// The whole tensor, from the shards of every rank, or of the [owners](Self::owner) alone, in mesh
    /// order. Of replicas, it reads the owner's.
    ///
    /// # Errors
    /// A shard is missing or has another shape, or the spec is partial.
    pub fn assemble<'a, T: Clone + Default + 'a, D: Dimension>(
        &self,
        shards: impl IntoIterator<Item = ArrayView<'a, T, D>>,
    ) -> Result<ArrayD<T>, AxesError> {
        if let Some(axis) = self.spec().partial_axes().find(|axis| axis.size() > 1) {
            return Err(AxesError::StillPartial { axis: axis.name().to_owned() });
        }
        let mesh = self.spec().mesh();
        let shards = Vec::from_iter(shards);
        let owners: Vec<Rank> = mesh.ranks().filter(|&rank| self.owner(rank) == Ok(rank)).collect();
        let holders = match shards.len() {
            given if given == mesh.size() as usize => mesh.ranks().collect(),
            given if given == owners.len() => owners,
            given => {
                return Err(AxesError::ShardCount {
                    given,
                    ranks: mesh.size(),
                    owners: owners.len(),
                });
            }
        };
        for (&rank, shard) in holders.iter().zip(&shards) {
            self.check_local(shard.shape(), rank)?;
        }
        let mut whole = ArrayD::default(IxDyn(self.shape()));
        for (rank, shard) in holders.into_iter().zip(shards) {
            if self.owner(rank)? == rank {
                self.view_mut(&mut whole, rank)?.assign(&shard);
            }
        }
        Ok(whole)
    }

    /// Checks that an array of this `shape` can be the shard of `rank`.
    ///
    /// # Errors
    /// It cannot, or the rank is not in the mesh.
    pub fn check_local(&self, shape: &[usize], rank: Rank) -> Result<(), AxesError> {
        check_shape(|| format!("the shard of rank {rank}"), shape, self.shard(rank)?.shape())
    }

    fn shard_of(&self, whole: &[usize], rank: Rank) -> Result<Shard, AxesError> {
        check_shape(|| "the array".to_owned(), whole, self.shape())?;
        self.shard(rank)
    }
}
