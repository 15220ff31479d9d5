//! A spec applied to a shape: which elements each rank holds.

use std::fmt;

use mesh::Rank;

use crate::{AxesError, MAX_DIMS, Placement, Spec, spec::Layout};

/// A tensor of one shape, laid out on a mesh by a [`Spec`].
///
/// Sizes that do not divide are cut as PyTorch cuts them: each axis in turn makes chunks of the
/// size rounded up, so the last shards are smaller or empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sharding {
    spec: Spec,
    shape: Vec<usize>,
}

/// The box of a tensor that one rank holds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shard {
    shape: [usize; MAX_DIMS],
    offset: [usize; MAX_DIMS],
    dims: usize,
}

impl Shard {
    /// Its size on each dim.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.dims]
    }

    /// Where it starts on each dim. On a dim where it is empty, that is the tensor's size.
    pub fn offset(&self) -> &[usize] {
        &self.offset[..self.dims]
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The box that this and `other` both cover, or `None` if they share no element. They may come
    /// from two meshes, as when a checkpoint is read on another one than it was written on.
    pub fn overlap(&self, other: &Self) -> Option<Self> {
        if self.dims != other.dims {
            return None;
        }
        let mut shared = *self;
        for dim in 0..self.dims {
            let [own_end, other_end] =
                [self, other].map(|shard| shard.offset[dim] + shard.shape[dim]);
            shared.offset[dim] = self.offset[dim].max(other.offset[dim]);
            shared.shape[dim] = own_end.min(other_end).saturating_sub(shared.offset[dim]);
        }
        (!shared.is_empty()).then_some(shared)
    }
}

impl Sharding {
    /// `shape` laid out by `spec`, with uneven shards where the sizes do not divide.
    ///
    /// # Errors
    /// A spec longer than the shape, more than [`MAX_DIMS`] dims, or 2^63 elements or more.
    pub fn new(spec: &Spec, shape: &[usize]) -> Result<Self, AxesError> {
        if shape.len() > MAX_DIMS {
            return Err(AxesError::TooManyDims);
        }
        if spec.dims() > shape.len() {
            return Err(AxesError::SpecTooLong {
                spec: spec.clone(),
                dim: spec.dims() - 1,
                shape: shape.to_vec(),
            });
        }
        let elements = shape
            .iter()
            .try_fold(1_isize, |product, &size| product.checked_mul(size.max(1).try_into().ok()?));
        elements.ok_or_else(|| AxesError::TooManyElements { shape: shape.to_vec() })?;
        Ok(Self {
            spec: Spec::from_layout(spec.mesh(), *spec.layout(), shape.len()),
            shape: shape.to_vec(),
        })
    }

    /// Like [`new`](Self::new), but all shards must be equal, as in JAX.
    ///
    /// # Errors
    /// As [`new`](Self::new), and [`AxesError::Uneven`].
    pub fn exact(spec: &Spec, shape: &[usize]) -> Result<Self, AxesError> {
        let sharding = Self::new(spec, shape)?;
        for (dim, &size) in shape.iter().enumerate() {
            let shards = spec.axes_of(dim).map(|axis| axis.size() as usize).product();
            if !size.is_multiple_of(shards) {
                return Err(AxesError::Uneven {
                    dim,
                    size,
                    shards,
                    axes: spec.axes_of(dim).map(|axis| axis.name().to_owned()).collect(),
                });
            }
        }
        Ok(sharding)
    }

    /// The spec.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The shape of the whole tensor.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements of the largest shard, which the mesh's first rank holds. An all-gather or a
    /// reduce-scatter needs every shard padded to this length.
    pub fn padded_len(&self) -> usize {
        let cut = |(dim, &size): (usize, &usize)| {
            self.spec.axes_of(dim).fold(size, |size, axis| size.div_ceil(axis.size() as usize))
        };
        self.shape.iter().enumerate().map(cut).product()
    }

    /// What `rank` holds. It allocates nothing, and costs the same at any world size. The mesh's
    /// first rank holds the largest shard.
    ///
    /// # Errors
    /// The rank is not in the mesh.
    #[inline]
    pub fn shard(&self, rank: Rank) -> Result<Shard, AxesError> {
        let coord = self.spec.mesh().coord_of(rank)?;
        let sizes = self.spec.mesh().shape();
        let mut shard =
            Shard { shape: [0; MAX_DIMS], offset: [0; MAX_DIMS], dims: self.shape.len() };
        shard.shape[..shard.dims].copy_from_slice(&self.shape);
        for &(dim, axis) in self.spec.layout().splits() {
            let dim = usize::from(dim);
            let axis = usize::from(axis);
            let whole = shard.shape[dim];
            let chunk = whole.div_ceil(sizes[axis] as usize);
            let start = whole.min(chunk * coord[axis] as usize);
            shard.shape[dim] = chunk.min(whole - start);
            shard.offset[dim] =
                if start < whole { shard.offset[dim] + start } else { self.shape[dim] };
        }
        Ok(shard)
    }

    /// Of the ranks that hold the same values as `rank`, the one to write them to a checkpoint: the
    /// one at index 0 on every replicated axis.
    ///
    /// Pipeline stages hold different layers, which the mesh cannot know. Lay their tensors out on the
    /// stage's sub-mesh, or only the first stage will have owners.
    ///
    /// # Errors
    /// The rank is not in the mesh.
    pub fn owner(&self, rank: Rank) -> Result<Rank, AxesError> {
        let mesh = self.spec.mesh();
        let is_replicated = |axis| self.spec.layout().placement(axis) == Placement::Replicate;
        let coord: Vec<u32> = (0..)
            .zip(&*mesh.coord_of(rank)?)
            .map(|(axis, &index)| if is_replicated(axis) { 0 } else { index })
            .collect();
        Ok(mesh.rank_of(&coord)?)
    }

    /// The same tensor under another layout of its mesh.
    pub(crate) fn laid_out(&self, layout: Layout) -> Self {
        Self {
            spec: Spec::from_layout(self.spec.mesh(), layout, self.shape.len()),
            shape: self.shape.clone(),
        }
    }
}

impl fmt::Debug for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Shard({:?} at {:?})", self.shape(), self.offset())
    }
}
