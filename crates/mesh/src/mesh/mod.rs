//! The mesh and the questions it answers.

mod build;
mod reshape;

use std::{fmt, sync::Arc};

use ndarray::{ArrayD, IxDyn};
use util::text;

use crate::{
    Axis, Coord, MAX_AXES, MeshError, Rank,
    layout::{self, StridedRun},
    order::RankOrder,
};

/// Ranks arranged on named axes. Immutable, cheap to clone and valid by construction.
///
/// Unless the ranks are permuted, building a mesh and every question about one rank cost the same
/// at any world size.
///
/// ```
/// # use meshplan_mesh::*;
/// let mesh = Mesh::infer(16, [("pp", Some(2)), ("dp", None), ("tp", Some(2))])?;
/// assert_eq!(mesh.shape(), [2, 4, 2]);
/// assert_eq!(*mesh.coord_of(Rank(13))?, [1, 2, 1]);
/// assert_eq!(mesh.rank_of(&[1, 2, 1])?, Rank(13));
/// # Ok::<(), MeshError>(())
/// ```
#[derive(Clone)]
pub struct Mesh(Arc<Inner>);

struct Inner {
    axes: Vec<Axis>,
    order: Arc<RankOrder>,
    /// The slot at coord zero; above 0 only in a sub-mesh.
    origin: u32,
    /// The axes of the mesh that this one was derived from, whose names stay taken.
    root_axes: Arc<[Axis]>,
    shape: [u32; MAX_AXES],
    linear: Linear,
}

/// A shortcut for the usual mesh, whose rank is a dot product of the coord.
#[derive(Default)]
struct Linear {
    /// 0 where the shortcut does not apply.
    axes: usize,
    first_rank: u32,
    strides: [u32; MAX_AXES],
}

impl Mesh {
    /// The caller has checked the names, and that there are at most `MAX_AXES` axes.
    fn assemble(axes: Vec<Axis>, order: Arc<RankOrder>, origin: u32, root: Option<&Mesh>) -> Self {
        let mut shape = [0; MAX_AXES];
        let mut strides = [0; MAX_AXES];
        for (at, axis) in axes.iter().enumerate() {
            shape[at] = axis.size();
            strides[at] = axis.runs().first().map_or(0, |run| run.stride);
        }
        let linear = order
            .consecutive_from()
            .filter(|_| axes.iter().all(|axis| axis.runs().len() <= 1))
            .map(|lowest| Linear { axes: axes.len(), first_rank: lowest + origin, strides })
            .unwrap_or_default();
        let root_axes = root.map_or_else(|| axes[..].into(), |root| Arc::clone(&root.0.root_axes));
        Self(Arc::new(Inner { axes, order, origin, root_axes, shape, linear }))
    }

    /// The axes, outermost first.
    pub fn axes(&self) -> &[Axis] {
        &self.0.axes
    }

    /// The axis called `name`.
    ///
    /// # Errors
    /// [`MeshError::UnknownAxis`], which suggests the nearest name.
    pub fn axis(&self, name: &str) -> Result<&Axis, MeshError> {
        find_axis("axes", name, self.axes().iter())
    }

    /// The size of each axis, outermost first.
    #[inline]
    pub fn shape(&self) -> &[u32] {
        &self.0.shape[..self.0.axes.len()]
    }

    /// How many ranks the mesh has.
    pub fn size(&self) -> u32 {
        self.shape().iter().product()
    }

    /// Whether `rank` is in the mesh.
    pub fn contains(&self, rank: Rank) -> bool {
        self.coord_of(rank).is_ok()
    }

    /// The index of `rank` on every axis.
    ///
    /// # Errors
    /// [`MeshError::RankNotInMesh`].
    #[inline]
    pub fn coord_of(&self, rank: Rank) -> Result<Coord, MeshError> {
        let outside = || MeshError::RankNotInMesh { rank, size: self.size() };
        let slot = self.0.order.slot(rank).ok_or_else(outside)?;
        let mut coord = Coord { indices: [0; MAX_AXES], len: self.0.axes.len() };
        let mut origin = slot;
        for (index, axis) in coord.indices.iter_mut().zip(&self.0.axes) {
            let (position, offset) = layout::locate(axis.runs(), slot);
            *index = position;
            origin -= offset;
        }
        // A rank of a sibling sub-mesh has a coord too, but another origin.
        if origin == self.0.origin { Ok(coord) } else { Err(outside()) }
    }

    /// The rank at `coord`.
    ///
    /// # Errors
    /// [`MeshError::CoordOutside`] unless each axis has one index, below its size.
    #[inline(always)]
    pub fn rank_of(&self, coord: &[u32]) -> Result<Rank, MeshError> {
        // Unrolling the usual lengths halves the time of a call.
        let quick = match coord.len() {
            2 => self.linear_rank::<2>(coord),
            3 => self.linear_rank::<3>(coord),
            4 => self.linear_rank::<4>(coord),
            5 => self.linear_rank::<5>(coord),
            _ => None,
        };
        quick.or_else(|| self.rank_of_any_layout(coord)).ok_or_else(|| self.outside(coord))
    }

    #[inline]
    fn linear_rank<const AXES: usize>(&self, coord: &[u32]) -> Option<Rank> {
        let Inner { shape, linear, .. } = &*self.0;
        if linear.axes != AXES {
            return None;
        }
        let mut rank = linear.first_rank;
        for at in 0..AXES {
            if coord[at] >= shape[at] {
                return None;
            }
            rank += coord[at] * linear.strides[at];
        }
        Some(Rank(rank))
    }

    #[inline(never)]
    fn rank_of_any_layout(&self, coord: &[u32]) -> Option<Rank> {
        if coord.len() != self.axes().len() {
            return None;
        }
        let mut slot = self.0.origin;
        for (&index, axis) in coord.iter().zip(self.axes()) {
            if index >= axis.size() {
                return None;
            }
            slot += layout::offset(axis.runs(), index);
        }
        Some(self.0.order.rank(slot))
    }

    #[cold]
    fn outside(&self, coord: &[u32]) -> MeshError {
        MeshError::CoordOutside { coord: coord.to_vec(), shape: self.shape().to_vec() }
    }

    /// Every rank, with the last axis moving fastest.
    pub fn ranks(&self) -> impl ExactSizeIterator<Item = Rank> {
        let runs = self.runs();
        (0..self.size())
            .map(move |nth| self.0.order.rank(self.0.origin + layout::offset(&runs, nth)))
    }

    /// The ranks as an array with one dim for each axis.
    pub fn to_array(&self) -> ArrayD<u32> {
        let shape: Vec<usize> = self.shape().iter().map(|&size| size as usize).collect();
        let mut array = ArrayD::zeros(IxDyn(&shape));
        for (cell, rank) in array.iter_mut().zip(self.ranks()) {
            *cell = rank.0;
        }
        array
    }

    pub(crate) fn first_rank(&self) -> Rank {
        self.0.order.rank(self.0.origin)
    }

    pub(crate) fn order(&self) -> &RankOrder {
        &self.0.order
    }

    fn runs(&self) -> Vec<StridedRun> {
        layout::coalesce(self.axes().iter().flat_map(|axis| axis.runs()).copied())
    }

    fn named_sizes(&self) -> impl Iterator<Item = (&str, u32)> {
        self.axes().iter().map(|axis| (axis.name(), axis.size()))
    }
}

/// Looks `name` up for the setting `key`.
pub(crate) fn find_axis<'a>(
    key: &'static str,
    name: &str,
    axes: impl Iterator<Item = &'a Axis> + Clone,
) -> Result<&'a Axis, MeshError> {
    axes.clone().find(|axis| axis.name() == name).ok_or_else(|| MeshError::UnknownAxis {
        key,
        name: name.to_owned(),
        known: axes.map(|axis| axis.name().to_owned()).collect(),
    })
}

/// Meshes are equal when they have the same axes, and the same rank at every coord.
impl PartialEq for Mesh {
    fn eq(&self, other: &Self) -> bool {
        // Sub-meshes of different parents can hold the same ranks under different group names.
        self.named_sizes().eq(other.named_sizes())
            && self.first_rank() == other.first_rank()
            && (self.axes() == other.axes() || self.ranks().eq(other.ranks()))
    }
}

impl Eq for Mesh {}

/// Prints as `pp 2 × tp 4`.
impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::factors(self.named_sizes()))
    }
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mesh({self}, from rank {})", self.first_rank())
    }
}
