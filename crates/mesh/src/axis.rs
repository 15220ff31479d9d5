//! An axis: a named, ordered partition of ranks.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use crate::{
    Group, GroupName, GroupRank, MeshError, Rank,
    layout::{self, StridedRun},
    order::RankOrder,
};

/// An axis of a mesh, or a view: a named way to cut ranks into ordered groups of one size.
///
/// The axis of a sub-mesh is still the axis of the mesh it was cut from, with all its groups, so
/// ranks that hold different sub-meshes agree on its group name and colours.
///
/// ```
/// # use meshplan_mesh::*;
/// let mesh = Mesh::new([("pp", 2), ("tp", 4)])?;
/// let pp = mesh.axis("pp")?;
/// assert_eq!(pp.group(Rank(5))?.to_vec(), [Rank(1), Rank(5)]);
/// assert_eq!(pp.index(Rank(5))?, GroupRank(1));
/// assert_eq!((pp.previous(Rank(5))?, pp.next(Rank(5))?), (Some(Rank(1)), None));
/// # Ok::<(), MeshError>(())
/// ```
#[derive(Clone)]
pub struct Axis(Arc<Inner>);

struct Inner {
    name: Box<str>,
    size: u32,
    runs: Vec<StridedRun>,
    order: Arc<RankOrder>,
    group_name: OnceLock<GroupName>,
}

/// One rank's arguments to `ncclCommSplit` or `MPI_Comm_split` on the world communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Split {
    /// The first rank of the group, so it is the same however the axis was described.
    pub colour: u32,
    /// The index in the group.
    pub key: u32,
}

impl Axis {
    pub(crate) fn new(
        name: &str,
        runs: impl IntoIterator<Item = StridedRun>,
        order: &Arc<RankOrder>,
    ) -> Self {
        let runs = layout::coalesce(runs);
        Self(Arc::new(Inner {
            name: name.into(),
            size: runs.iter().map(|run| run.size).product(),
            runs,
            order: Arc::clone(order),
            group_name: OnceLock::new(),
        }))
    }

    /// The name that the axis is looked up by.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// How many ranks each group has.
    #[inline]
    pub fn size(&self) -> u32 {
        self.0.size
    }

    /// Equal for two axes exactly when they have the same groups, each in the same order.
    ///
    /// Where the ranks are not in mesh order, the first call reads them all.
    pub fn group_name(&self) -> GroupName {
        *self.0.group_name.get_or_init(|| GroupName::of(self))
    }

    /// The group that `rank` is in.
    ///
    /// # Errors
    /// [`MeshError::RankNotInMesh`].
    #[inline]
    pub fn group(&self, rank: Rank) -> Result<Group<'_>, MeshError> {
        Ok(self.locate(rank)?.0)
    }

    /// Where `rank` stands in its group.
    ///
    /// # Errors
    /// [`MeshError::RankNotInMesh`].
    #[inline]
    pub fn index(&self, rank: Rank) -> Result<GroupRank, MeshError> {
        Ok(self.locate(rank)?.1)
    }

    /// The member before `rank`, such as the previous pipeline stage; `None` for the first.
    ///
    /// # Errors
    /// [`MeshError::RankNotInMesh`].
    pub fn previous(&self, rank: Rank) -> Result<Option<Rank>, MeshError> {
        let (group, index) = self.locate(rank)?;
        Ok(index.0.checked_sub(1).and_then(|index| group.get(GroupRank(index))))
    }

    /// The member after `rank`, such as the next pipeline stage; `None` for the last.
    ///
    /// # Errors
    /// [`MeshError::RankNotInMesh`].
    pub fn next(&self, rank: Rank) -> Result<Option<Rank>, MeshError> {
        let (group, index) = self.locate(rank)?;
        Ok(group.get(GroupRank(index.0 + 1)))
    }

    /// The colour and key that put `rank` in its group. A rank outside the mesh has none, and
    /// enters the split with no colour.
    pub fn split(&self, rank: Rank) -> Option<Split> {
        let (group, index) = self.locate(rank).ok()?;
        Some(Split { colour: group.first().0, key: index.0 })
    }

    /// Every group, in an order that is the same on every rank.
    pub fn groups(&self) -> impl ExactSizeIterator<Item = Group<'_>> {
        let slots = self.0.order.len();
        let across = layout::complement(self.runs(), slots);
        (0..slots / self.size()).map(move |nth| self.group_at(layout::offset(&across, nth)))
    }

    #[inline]
    fn locate(&self, rank: Rank) -> Result<(Group<'_>, GroupRank), MeshError> {
        let Some(slot) = self.0.order.slot(rank) else {
            return Err(MeshError::RankNotInMesh { rank, size: self.0.order.len() });
        };
        let (index, offset) = layout::locate(self.runs(), slot);
        Ok((self.group_at(slot - offset), GroupRank(index)))
    }

    #[inline]
    fn group_at(&self, first_slot: u32) -> Group<'_> {
        Group { order: &self.0.order, runs: self.runs(), first_slot, size: self.size() }
    }

    #[inline]
    pub(crate) fn runs(&self) -> &[StridedRun] {
        &self.0.runs
    }

    pub(crate) fn order(&self) -> &RankOrder {
        &self.0.order
    }
}

impl PartialEq for Axis {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name() && self.group_name() == other.group_name()
    }
}

impl Eq for Axis {}

impl fmt::Debug for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Axis({:?}, {})", self.name(), self.size())
    }
}
