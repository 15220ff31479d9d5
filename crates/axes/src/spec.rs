//! Which mesh axes split which dims.

use std::fmt;

use mesh::{Axis, MAX_AXES, Mesh};
use util::text;

use crate::{AxesError, error::axis_names};

/// The most dims of a tensor.
pub const MAX_DIMS: usize = 16;

/// What one mesh axis does to a tensor, as in PyTorch's DTensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// It splits this dim.
    Shard(usize),
    /// Its ranks hold the same values.
    Replicate,
    /// Its ranks hold terms that have yet to be summed.
    Partial,
}

/// For each dim of a tensor, the mesh axes that split it, outermost first, as in JAX's
/// `PartitionSpec`. Dims past its end are whole. It prints as `[data, _, x+y]`.
///
/// ```
/// # use {mesh::*, meshplan_axes::*};
/// let mesh = Mesh::new([("x", 2), ("y", 2), ("z", 2)])?;
/// let spec = Spec::new(&mesh, [&[][..], &["x", "z"]])?.with_partial(["y"])?;
/// let placements = [Placement::Shard(1), Placement::Partial, Placement::Shard(1)];
/// assert_eq!(spec.placements()?, placements);
/// assert_eq!(Spec::from_placements(&mesh, &placements)?, spec);
/// # Ok::<(), AxesError>(())
/// ```
#[derive(Clone)]
pub struct Spec {
    mesh: Mesh,
    layout: Layout,
    dims: usize,
}

/// A spec in a few bytes, with axes as positions in the mesh.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Layout {
    /// `(dim, axis)`, by dim and then outermost first. Unused entries are zero.
    splits: [(u8, u8); MAX_AXES],
    len: u8,
    /// One bit for each partial axis.
    pub partial: u16,
}

impl Layout {
    pub fn splits(&self) -> &[(u8, u8)] {
        &self.splits[..self.len.into()]
    }

    pub fn axes_of(&self, dim: usize) -> impl DoubleEndedIterator<Item = u8> {
        self.splits().iter().filter(move |split| usize::from(split.0) == dim).map(|split| split.1)
    }

    pub fn dim_of(&self, axis: u8) -> Option<usize> {
        self.splits().iter().find(|split| split.1 == axis).map(|split| split.0.into())
    }

    pub fn placement(&self, axis: u8) -> Placement {
        match self.dim_of(axis) {
            Some(dim) => Placement::Shard(dim),
            None if self.partial & (1 << axis) != 0 => Placement::Partial,
            None => Placement::Replicate,
        }
    }

    /// Makes an unused `axis` the innermost of `dim`.
    pub fn push(&mut self, dim: usize, axis: u8) {
        let mut at = usize::from(self.len);
        while at > 0 && usize::from(self.splits[at - 1].0) > dim {
            self.splits[at] = self.splits[at - 1];
            at -= 1;
        }
        self.splits[at] = (dim as u8, axis);
        self.len += 1;
    }

    /// With the axes in `bits` replicated.
    pub fn without(&self, bits: u16) -> Self {
        let mut kept = Self { partial: self.partial & !bits, ..Self::default() };
        for &(dim, axis) in self.splits() {
            if bits & (1 << axis) == 0 {
                kept.push(dim.into(), axis);
            }
        }
        kept
    }

    /// With `axis` placed anew, as the innermost of its dim if it shards.
    pub fn with(&self, axis: u8, placement: Placement) -> Self {
        let mut layout = self.without(1 << axis);
        match placement {
            Placement::Shard(dim) => layout.push(dim, axis),
            Placement::Partial => layout.partial |= 1 << axis,
            Placement::Replicate => {}
        }
        layout
    }
}

/// The position in `mesh` of the axis called `name`.
pub(crate) fn position_of(mesh: &Mesh, name: &str) -> Option<u8> {
    mesh.axes().iter().position(|axis| axis.name() == name).map(|position| position as u8)
}

impl Spec {
    /// A spec from the names of each dim's axes.
    ///
    /// # Errors
    /// An axis that is unknown or used twice, or more than [`MAX_DIMS`] dims.
    pub fn new<N: AsRef<str>>(
        mesh: &Mesh,
        dims: impl IntoIterator<Item = impl IntoIterator<Item = N>>,
    ) -> Result<Self, AxesError> {
        let mut spec = Self::replicated(mesh);
        for (dim, axes) in dims.into_iter().enumerate() {
            spec.extend_to(dim)?;
            for axis in axes {
                spec.place(axis.as_ref(), Placement::Shard(dim))?;
            }
        }
        Ok(spec)
    }

    /// Every rank holds the whole tensor.
    pub fn replicated(mesh: &Mesh) -> Self {
        Self::from_layout(mesh, Layout::default(), 0)
    }

    /// A spec from one placement for each mesh axis. Axes that split one dim do so in mesh order.
    ///
    /// # Errors
    /// Another number of placements than of axes, or a dim past [`MAX_DIMS`].
    pub fn from_placements(mesh: &Mesh, placements: &[Placement]) -> Result<Self, AxesError> {
        if placements.len() != mesh.axes().len() {
            return Err(AxesError::PlacementCount {
                placements: placements.len(),
                mesh: mesh.clone(),
            });
        }
        let mut spec = Self::replicated(mesh);
        for (axis, &placement) in (0..).zip(placements) {
            if let Placement::Shard(dim) = placement {
                spec.extend_to(dim)?;
            }
            spec.layout = spec.layout.with(axis, placement);
        }
        Ok(spec)
    }

    /// The same spec, where the ranks along `axes` hold terms of a sum.
    ///
    /// # Errors
    /// An axis that is unknown or already in use.
    pub fn with_partial<N: AsRef<str>>(
        mut self,
        axes: impl IntoIterator<Item = N>,
    ) -> Result<Self, AxesError> {
        for axis in axes {
            self.place(axis.as_ref(), Placement::Partial)?;
        }
        Ok(self)
    }

    /// The mesh. With no mesh, it is the one of rank 0 alone, which has no axes.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// How many dims it describes.
    pub fn dims(&self) -> usize {
        self.dims
    }

    /// The axes that split `dim`, outermost first.
    pub fn axes_of(&self, dim: usize) -> impl Iterator<Item = &Axis> {
        self.layout.axes_of(dim).map(|axis| self.axis(axis))
    }

    /// The axes whose ranks hold terms of a sum.
    pub fn partial_axes(&self) -> impl Iterator<Item = &Axis> {
        (0..)
            .zip(self.mesh.axes())
            .filter(|&(at, _)| self.layout.placement(at) == Placement::Partial)
            .map(|(_, axis)| axis)
    }

    /// One placement for each mesh axis.
    ///
    /// # Errors
    /// [`AxesError::NotInMeshOrder`] if a dim's axes are in another order than the mesh's. Axes of
    /// size 1 split nothing, and may stand anywhere.
    pub fn placements(&self) -> Result<Vec<Placement>, AxesError> {
        let effective = self.effective_layout();
        if let Some(pair) = effective.splits().windows(2).find(|pair| pair[0] > pair[1]) {
            let [first, second] =
                [pair[0].1, pair[1].1].map(|axis| self.axis(axis).name().to_owned());
            return Err(AxesError::NotInMeshOrder { dim: pair[0].0.into(), first, second });
        }
        Ok((0..self.mesh.axes().len() as u8).map(|axis| self.layout.placement(axis)).collect())
    }

    pub(crate) fn from_layout(mesh: &Mesh, layout: Layout, dims: usize) -> Self {
        Self { mesh: mesh.clone(), layout, dims }
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Without the axes of size 1.
    pub(crate) fn effective_layout(&self) -> Layout {
        let single = (0..).zip(self.mesh.shape()).filter(|&(_, &size)| size == 1);
        self.layout.without(single.fold(0, |bits, (axis, _): (u8, _)| bits | 1 << axis))
    }

    pub(crate) fn axis(&self, position: u8) -> &Axis {
        &self.mesh.axes()[usize::from(position)]
    }

    /// Makes the spec long enough to have `dim`.
    fn extend_to(&mut self, dim: usize) -> Result<(), AxesError> {
        if dim >= MAX_DIMS {
            return Err(AxesError::TooManyDims);
        }
        self.dims = self.dims.max(dim + 1);
        Ok(())
    }

    fn place(&mut self, name: &str, placement: Placement) -> Result<(), AxesError> {
        let axis = position_of(&self.mesh, name).ok_or_else(|| AxesError::SpecAxisUnknown {
            placement,
            axis: name.to_owned(),
            known: axis_names(&self.mesh),
        })?;
        match self.layout.placement(axis) {
            Placement::Replicate => self.layout = self.layout.with(axis, placement),
            earlier => {
                return Err(AxesError::SpecAxisRepeated {
                    axis: name.to_owned(),
                    first: earlier,
                    second: placement,
                });
            }
        }
        Ok(())
    }
}

/// Whole dims at the end make no difference.
impl PartialEq for Spec {
    fn eq(&self, other: &Self) -> bool {
        self.layout == other.layout && self.mesh == other.mesh
    }
}

impl Eq for Spec {}

/// `x+y`.
fn joined<'a>(axes: impl Iterator<Item = &'a Axis>) -> String {
    axes.map(|axis| text::shown(axis.name())).collect::<Vec<_>>().join("+")
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims = (0..self.dims).map(|dim| {
            let axes = joined(self.axes_of(dim));
            if axes.is_empty() { "_".to_owned() } else { axes }
        });
        write!(f, "[{}]", dims.collect::<Vec<_>>().join(", "))?;
        if self.layout.partial == 0 {
            Ok(())
        } else {
            write!(f, " partial over {}", joined(self.partial_axes()))
        }
    }
}

impl fmt::Debug for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Spec({self})")
    }
}
