//! The constructors of a mesh.

use std::sync::Arc;

use ndarray::{ArrayRef, Dimension};

use super::Mesh;
use crate::{
    Axis, Cluster, MAX_AXES, MAX_RANKS, MeshError, Rank, error, layout, limits, order::RankOrder,
};

impl Mesh {
    /// Ranks `0..n` on the given axes, outermost first.
    ///
    /// # Errors
    /// An empty or repeated name, a size of 0, or a mesh past [`MAX_AXES`] or [`MAX_RANKS`].
    pub fn new<N: AsRef<str>>(axes: impl IntoIterator<Item = (N, u32)>) -> Result<Self, MeshError> {
        let axes: Vec<_> = axes.into_iter().collect();
        let size = check_axes(&axes)?;
        Ok(Self::row_major(&axes, Arc::new(RankOrder::consecutive(0, size))))
    }

    /// Ranks `0..world` on the given axes. One size may be `None`, and takes what the others leave.
    ///
    /// # Errors
    /// As [`new`](Self::new), and when the sizes miss `world` or two are `None`.
    pub fn infer<N: AsRef<str>>(
        world: u32,
        axes: impl IntoIterator<Item = (N, Option<u32>)>,
    ) -> Result<Self, MeshError> {
        let world = limits::count("world", world.into())?;
        Self::inferred(Arc::new(RankOrder::consecutive(0, world)), axes)
    }

    /// The given ranks on the given axes, with the last axis moving fastest. They may be any part
    /// of a world, in any order.
    ///
    /// # Errors
    /// As [`new`](Self::new), and when a rank repeats or their number does not fill the axes.
    pub fn from_ranks<N: AsRef<str>>(
        axes: impl IntoIterator<Item = (N, u32)>,
        ranks: impl IntoIterator<Item = Rank>,
    ) -> Result<Self, MeshError> {
        let axes: Vec<_> = axes.into_iter().collect();
        let size = check_axes(&axes)?;
        let ranks = ranks.into_iter().take(MAX_RANKS as usize + 1);
        let ranks: Vec<u32> = ranks.map(|rank| rank.0).collect();
        if ranks.len() != size as usize {
            return Err(wrong_product("ranks", &axes, "the list's length", ranks.len() as u32));
        }
        Ok(Self::row_major(&axes, Arc::new(RankOrder::listed(ranks)?)))
    }

    /// The ranks of an array, with one name for each of its dims.
    ///
    /// # Errors
    /// As [`from_ranks`](Self::from_ranks), and [`MeshError::NameCount`].
    ///
    /// # Examples
    /// ```
    /// # use meshplan_mesh::*;
    /// let ranks = ndarray::array![[3, 1], [2, 0]];
    /// let mesh = Mesh::from_array(["dp", "tp"], &ranks)?;
    /// assert_eq!(mesh.axis("tp")?.group(Rank(1))?.to_vec(), [Rank(3), Rank(1)]);
    /// assert_eq!(mesh.to_array(), ranks.into_dyn());
    /// # Ok::<(), MeshError>(())
    /// ```
    pub fn from_array<N: AsRef<str>, D: Dimension>(
        names: impl IntoIterator<Item = N>,
        ranks: &ArrayRef<u32, D>,
    ) -> Result<Self, MeshError> {
        let names: Vec<N> = names.into_iter().collect();
        if names.len() != ranks.ndim() {
            return Err(MeshError::NameCount { names: names.len(), dims: ranks.ndim() });
        }
        let sizes = ranks.shape().iter().map(|&size| u32::try_from(size).unwrap_or(u32::MAX));
        Self::from_ranks(names.into_iter().zip(sizes), ranks.iter().copied().map(Rank))
    }

    /// The 2-D mesh `inter_node` × `intra_node`, with one node in each row wherever its ranks are.
    ///
    /// # Errors
    /// [`MeshError::UnevenNodes`].
    ///
    /// # Examples
    /// ```
    /// # use meshplan_mesh::*;
    /// let cluster = Cluster::builder().world(2).devices_per_node(8).build()?;
    /// assert_eq!(Mesh::by_node(&cluster)?.shape(), [1, 2]);
    /// # Ok::<(), MeshError>(())
    /// ```
    pub fn by_node(cluster: &Cluster) -> Result<Self, MeshError> {
        let axes = [("inter_node", cluster.nodes()), ("intra_node", even_node_size(cluster)?)];
        Ok(Self::row_major(&axes, cluster.order()))
    }

    /// JAX's hybrid construction. Each axis is `(name, inner, outer)` and has size inner × outer:
    /// the inner sizes arrange the ranks of one node, and the outer sizes arrange the nodes.
    /// Where the inner sizes fill an NVLink domain instead, the outer ones arrange the domains.
    ///
    /// # Errors
    /// As [`new`](Self::new), and when the nodes are uneven or either shape misses its count.
    ///
    /// # Examples
    /// ```
    /// # use meshplan_mesh::*;
    /// let cluster = Cluster::builder().nodes(2).ranks_per_node(4).build()?;
    /// let mesh = Mesh::nested(&cluster, [("data", 2, 1), ("model", 2, 2)])?;
    /// assert_eq!(mesh.to_array(), ndarray::array![[0, 1, 4, 5], [2, 3, 6, 7]].into_dyn());
    /// # Ok::<(), MeshError>(())
    /// ```
    pub fn nested<N: AsRef<str>>(
        cluster: &Cluster,
        axes: impl IntoIterator<Item = (N, u32, u32)>,
    ) -> Result<Self, MeshError> {
        let axes: Vec<_> = axes.into_iter().collect();
        let inner: Vec<_> = axes.iter().map(|(name, inner, _)| (name.as_ref(), *inner)).collect();
        let outer: Vec<_> = axes.iter().map(|(name, _, outer)| (name.as_ref(), *outer)).collect();
        let block = check_axes(&inner)?;
        let blocks = check_axes(&outer)?;
        if cluster.domain_sizes().any(|(size, _)| size != block) {
            let node_size = even_node_size(cluster)?;
            if block != node_size {
                return Err(wrong_product("axes", &inner, "a node's rank count", node_size));
            }
        }
        if blocks != cluster.world() / block {
            return Err(wrong_product("axes", &outer, "the node count", cluster.world() / block));
        }
        let sizes: Vec<u32> = outer.iter().chain(&inner).map(|&(_, size)| size).collect();
        let runs: Vec<_> = layout::row_major(&sizes).collect();
        let (across, within) = runs.split_at(axes.len());
        let order = cluster.order();
        let axes = inner.iter().zip(across.iter().zip(within));
        let axes =
            axes.map(|((name, _), (across, within))| Axis::new(name, [*across, *within], &order));
        Ok(Self::assemble(axes.collect(), order, 0, None))
    }

    /// Ranks `0..n` in the order of a Megatron string such as `tp-cp-ep-dp-pp`, which names the
    /// **fastest** axis first. The string may leave out axes of size 1, but
    /// `sizes` must have every axis that it names.
    ///
    /// # Errors
    /// As [`new`](Self::new), and when the string names an axis that `sizes` lacks, names one
    /// twice, or leaves out one that is larger than 1.
    ///
    /// # Examples
    /// ```
    /// # use meshplan_mesh::*;
    /// let mesh = Mesh::megatron("tp-dp-pp", [("tp", 2), ("pp", 2), ("dp", 3)])?;
    /// let model = mesh.view("tp-pp", ["tp", "pp"])?;
    /// assert_eq!(model.group(Rank(0))?.to_vec(), [0, 1, 6, 7].map(Rank));
    /// # Ok::<(), MeshError>(())
    /// ```
    pub fn megatron<N: AsRef<str>>(
        order: &str,
        sizes: impl IntoIterator<Item = (N, u32)>,
    ) -> Result<Self, MeshError> {
        let arranged = Self::new(sizes)?.permute(order.rsplit('-').map(str::trim))?;
        Self::new(arranged.named_sizes())
    }

    /// Fills the axes with every rank of `order`.
    pub(crate) fn inferred<N: AsRef<str>>(
        order: Arc<RankOrder>,
        axes: impl IntoIterator<Item = (N, Option<u32>)>,
    ) -> Result<Self, MeshError> {
        let world = order.len();
        let given: Vec<_> = axes.into_iter().collect();
        let mut axes: Vec<_> =
            given.iter().map(|(name, size)| (name.as_ref(), size.unwrap_or(1))).collect();
        let known = check_axes(&axes)?;
        let mut unsized_axes = (0..given.len()).filter(|&at| given[at].1.is_none());
        match (unsized_axes.next(), unsized_axes.next()) {
            (Some(first), Some(second)) => {
                return Err(MeshError::TwoInferred {
                    first: axes[first].0.to_owned(),
                    second: axes[second].0.to_owned(),
                });
            }
            (Some(at), None) if world.is_multiple_of(known) => axes[at].1 = world / known,
            (Some(at), None) => {
                axes.remove(at);
                let factors = error::factors(axes);
                return Err(MeshError::NotADivisor {
                    key: "axes",
                    factors,
                    product: known.into(),
                    world,
                });
            }
            (None, _) if known != world => {
                return Err(wrong_product("axes", &axes, "the world", world));
            }
            (None, _) => {}
        }
        Ok(Self::row_major(&axes, order))
    }

    /// The caller has checked the axes, and that they fill `order`.
    pub(crate) fn row_major<N: AsRef<str>>(axes: &[(N, u32)], order: Arc<RankOrder>) -> Self {
        let sizes: Vec<u32> = axes.iter().map(|&(_, size)| size).collect();
        let axes = axes.iter().zip(layout::row_major(&sizes));
        let axes = axes.map(|((name, _), run)| Axis::new(name.as_ref(), [run], &order)).collect();
        Self::assemble(axes, order, 0, None)
    }
}

/// Checks names and sizes, and returns the number of ranks.
pub(super) fn check_axes<N: AsRef<str>>(axes: &[(N, u32)]) -> Result<u32, MeshError> {
    if axes.len() > MAX_AXES {
        return Err(MeshError::TooManyAxes { count: axes.len() });
    }
    for (at, (name, size)) in axes.iter().enumerate() {
        let name = name.as_ref();
        limits::name("axes", name)?;
        if axes[..at].iter().any(|(earlier, _)| earlier.as_ref() == name) {
            return Err(MeshError::RepeatedName { key: "axes", name: name.to_owned() });
        }
        if !(1..=MAX_RANKS).contains(size) {
            return Err(MeshError::AxisSize { name: name.to_owned(), size: (*size).into() });
        }
    }
    limits::count("axes", limits::product(axes.iter().map(|&(_, size)| size)))
        .map_err(|_| MeshError::TooManyRanks { factors: factors(axes) })
}

pub(super) fn wrong_product<N: AsRef<str>>(
    key: &'static str,
    axes: &[(N, u32)],
    whole: &str,
    expected: u32,
) -> MeshError {
    let product = limits::product(axes.iter().map(|&(_, size)| size));
    MeshError::WrongProduct {
        key,
        factors: factors(axes),
        product,
        whole: whole.to_owned(),
        expected,
    }
}

fn factors<N: AsRef<str>>(axes: &[(N, u32)]) -> Vec<(String, u32)> {
    error::factors(axes.iter().map(|(name, size)| (name, *size)))
}

fn even_node_size(cluster: &Cluster) -> Result<u32, MeshError> {
    cluster
        .ranks_per_node()
        .ok_or_else(|| MeshError::UnevenNodes { node_sizes: cluster.node_sizes().collect() })
}
