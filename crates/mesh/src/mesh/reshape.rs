//! Meshes and views made from another mesh.

use std::sync::Arc;

use util::text;

use super::{
    Mesh,
    build::{check_axes, wrong_product},
    find_axis,
};
use crate::{Axis, MAX_AXES, MeshError, Rank, layout, limits, order::RankOrder};

impl Mesh {
    /// The sub-mesh through `rank` that keeps only the named axes, given in mesh order.
    ///
    /// # Errors
    /// A name that is unknown, repeated or out of mesh order, or a rank outside the mesh.
    ///
    /// # Examples
    /// ```
    /// # use meshplan_mesh::*;
    /// let stage = Mesh::new([("pp", 2), ("dp", 2), ("tp", 2)])?.submesh(["dp", "tp"], Rank(5))?;
    /// assert!(stage.ranks().eq([4, 5, 6, 7].map(Rank)));
    /// # Ok::<(), MeshError>(())
    /// ```
    pub fn submesh<N: AsRef<str>>(
        &self,
        names: impl IntoIterator<Item = N>,
        rank: Rank,
    ) -> Result<Self, MeshError> {
        let kept = self.positions("axes", names)?;
        if let Some(pair) = kept.windows(2).find(|pair| pair[0] > pair[1]) {
            let [inner, outer] = [pair[0], pair[1]].map(|at| self.axes()[at].name().to_owned());
            return Err(MeshError::OutOfMeshOrder { outer, inner });
        }
        let coord = self.coord_of(rank)?;
        let fixed = (0..coord.len()).filter(|at| !kept.contains(at));
        let moved: u32 = fixed.map(|at| layout::offset(self.axes()[at].runs(), coord[at])).sum();
        let axes = kept.iter().map(|&at| self.axes()[at].clone()).collect();
        Ok(Self::assemble(axes, Arc::clone(&self.0.order), self.0.origin + moved, Some(self)))
    }

    /// The same groups with the axes in another order, like a transposed array. Axes of size 1
    /// may be left out, and go first.
    ///
    /// # Errors
    /// A name that is unknown or repeated, or a larger axis left out.
    pub fn permute<N: AsRef<str>>(
        &self,
        names: impl IntoIterator<Item = N>,
    ) -> Result<Self, MeshError> {
        let listed = self.positions("order", names)?;
        let omitted = (0..self.axes().len()).filter(|at| !listed.contains(at));
        let mut axes: Vec<Axis> = omitted.map(|at| self.axes()[at].clone()).collect();
        if let Some(axis) = axes.iter().find(|axis| axis.size() > 1) {
            return Err(MeshError::OrderOmits { name: axis.name().to_owned(), size: axis.size() });
        }
        axes.extend(listed.iter().map(|&at| self.axes()[at].clone()));
        Ok(self.with_axes(axes))
    }

    /// The named axes taken as one, without changing the mesh. Members follow mesh order, in
    /// whatever order the parts are listed.
    ///
    /// # Errors
    /// A part that is unknown or repeated, or a `name` that already stands for other groups.
    pub fn view<N: AsRef<str>>(
        &self,
        name: &str,
        parts: impl IntoIterator<Item = N>,
    ) -> Result<Axis, MeshError> {
        self.merge(name, &self.positions("views", parts)?)
    }

    /// The mesh with the named axes merged into one [view](Self::view), which takes the place of
    /// the outermost. They need not be neighbours.
    ///
    /// # Errors
    /// As [`view`](Self::view).
    ///
    /// # Examples
    /// ```
    /// # use meshplan_mesh::*;
    /// let mesh = Mesh::new([("pp", 2), ("dp", 3), ("tp", 2)])?.flatten("model", ["pp", "tp"])?;
    /// assert_eq!(mesh.to_string(), "model 4 × dp 3");
    /// let mesh = mesh.unflatten("model", [("stage", 2), ("slice", 2)])?;
    /// assert_eq!(mesh.shape(), [2, 2, 3]);
    /// # Ok::<(), MeshError>(())
    /// ```
    pub fn flatten<N: AsRef<str>>(
        &self,
        name: &str,
        parts: impl IntoIterator<Item = N>,
    ) -> Result<Self, MeshError> {
        let parts = self.positions("views", parts)?;
        let kept = (0..self.axes().len()).filter(|at| !parts.contains(at));
        let mut axes: Vec<Axis> = kept.map(|at| self.axes()[at].clone()).collect();
        axes.insert(parts.iter().copied().min().unwrap_or(0), self.merge(name, &parts)?);
        check_axis_count(axes.len())?;
        Ok(self.with_axes(axes))
    }

    /// The mesh with the axis `name` cut into `parts`, outermost first, like a reshaped array.
    ///
    /// A cut across the strides of a flattened axis works too, but has to list the ranks.
    ///
    /// # Errors
    /// An unknown axis, sizes that miss its size, or a new name that is already taken.
    pub fn unflatten<N: AsRef<str>>(
        &self,
        name: &str,
        parts: impl IntoIterator<Item = (N, u32)>,
    ) -> Result<Self, MeshError> {
        let at = self.positions("axes", [name])?[0];
        let whole = &self.axes()[at];
        let parts: Vec<_> = parts.into_iter().collect();
        if check_axes(&parts)? != whole.size() {
            let what = format!("{}'s size", text::shown(name));
            return Err(wrong_product("axes", &parts, &what, whole.size()));
        }
        check_axis_count(self.axes().len() - 1 + parts.len())?;
        let sizes: Vec<u32> = parts.iter().map(|&(_, size)| size).collect();
        let Some(carved) = layout::unflatten(whole.runs(), &sizes) else {
            return self.contiguous()?.unflatten(name, parts);
        };
        let carved = parts.iter().zip(carved);
        let carved = carved.map(|((name, _), runs)| {
            self.check_new_name(Axis::new(name.as_ref(), runs, &self.0.order))
        });
        let mut axes = self.axes().to_vec();
        axes.splice(at..=at, carved.collect::<Result<Vec<_>, _>>()?);
        Ok(self.with_axes(axes))
    }

    /// The same mesh with `offset` added to every rank, like Megatron's `rank_offset`.
    ///
    /// # Errors
    /// [`MeshError::RankTooHigh`].
    pub fn shifted(&self, offset: u32) -> Result<Self, MeshError> {
        let order = Arc::new(self.0.order.shifted(offset)?);
        let moved = |axis: &Axis| Axis::new(axis.name(), axis.runs().iter().copied(), &order);
        Ok(Self::assemble(
            self.axes().iter().map(moved).collect(),
            order,
            self.0.origin,
            Some(self),
        ))
    }

    /// The same ranks and axes, no longer part of any other mesh.
    pub(crate) fn detached(&self) -> Result<Self, MeshError> {
        if self.size() < self.0.order.len() {
            return Self::from_ranks(self.named_sizes(), self.ranks());
        }
        Ok(Self::assemble(self.axes().to_vec(), Arc::clone(&self.0.order), 0, None))
    }

    /// The same mesh over a rank table in which each axis is a single run, so any cut fits.
    /// The sibling sub-meshes stay in the table, since group names cover them.
    fn contiguous(&self) -> Result<Self, MeshError> {
        let slots = self.0.order.len();
        let within = self.runs();
        let across = layout::complement(&within, slots);
        let origin = layout::locate(&across, self.0.origin).0 * self.size();
        let all = [across, within].concat();
        let ranks = (0..slots).map(|nth| self.0.order.rank(layout::offset(&all, nth)).0);
        let order = Arc::new(RankOrder::listed(ranks.collect())?);
        let axes = self.axes().iter().zip(layout::row_major(self.shape()));
        let axes = axes.map(|(axis, run)| Axis::new(axis.name(), [run], &order)).collect();
        Ok(Self::assemble(axes, order, origin, Some(self)))
    }

    /// The axes at the positions `parts`, as one axis called `name`.
    fn merge(&self, name: &str, parts: &[usize]) -> Result<Axis, MeshError> {
        limits::name("views", name)?;
        let keeps_its_name = matches!(parts, [only] if self.axes()[*only].name() == name);
        let mut known = self.axes().iter().chain(&*self.0.root_axes);
        if !keeps_its_name && known.any(|axis| axis.name() == name) {
            return Err(MeshError::NameTaken { key: "views", name: name.to_owned() });
        }
        let in_mesh_order = (0..self.axes().len()).filter(|at| parts.contains(at));
        let runs = in_mesh_order.flat_map(|at| self.axes()[at].runs()).copied();
        Ok(Axis::new(name, runs, &self.0.order))
    }

    /// Communicators are found by name, so a derived mesh may not give an old name new groups.
    fn check_new_name(&self, new: Axis) -> Result<Axis, MeshError> {
        let has_that_name = |axis: &&Axis| axis.name() == new.name();
        let mut roots = self.0.root_axes.iter().filter(has_that_name);
        if self.axes().iter().any(|axis| has_that_name(&axis))
            || roots.any(|root| root.group_name() != new.group_name())
        {
            return Err(MeshError::NameTaken { key: "views", name: new.name().to_owned() });
        }
        Ok(new)
    }

    /// The position in the mesh of each named axis. `key` is the setting that lists the names.
    fn positions<N: AsRef<str>>(
        &self,
        key: &'static str,
        names: impl IntoIterator<Item = N>,
    ) -> Result<Vec<usize>, MeshError> {
        let mut positions = Vec::new();
        for name in names {
            let name = find_axis(key, name.as_ref(), self.axes().iter())?.name();
            let at = self.axes().iter().take_while(|axis| axis.name() != name).count();
            if positions.contains(&at) {
                return Err(MeshError::RepeatedName { key, name: name.to_owned() });
            }
            positions.push(at);
        }
        Ok(positions)
    }

    fn with_axes(&self, axes: Vec<Axis>) -> Self {
        Self::assemble(axes, Arc::clone(&self.0.order), self.0.origin, Some(self))
    }
}

fn check_axis_count(count: usize) -> Result<(), MeshError> {
    if count > MAX_AXES { Err(MeshError::TooManyAxes { count }) } else { Ok(()) }
}
