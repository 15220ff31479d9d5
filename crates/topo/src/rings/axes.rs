//! The rings of a plan's axis, whose groups run side by side.

use std::collections::BTreeSet;

use mesh::{Axis, Cluster};

use super::{PackedRings, RingModel, Rings, add_load};
use crate::{Gpu, Settings, TopoError, Topology, topology::Peer};

impl Topology {
    /// The rings of the slowest group of `axis` on the cluster's first node, while all its groups
    /// there run at once and share the links. The NICs are those of all these groups. A node's
    /// ranks take its visible GPUs in order.
    ///
    /// `None` as for [`rings`](Self::rings), for an axis of size 1, and if the node has more ranks
    /// than visible GPUs.
    ///
    /// # Errors
    /// As [`under`](Self::under).
    pub fn axis_rings(
        &self,
        settings: &Settings,
        cluster: &Cluster,
        axis: &Axis,
    ) -> Result<Option<Rings>, TopoError> {
        let node = Some(self.under(settings)?).filter(|node| node.has_speeds() && axis.size() > 1);
        Ok(node.and_then(|node| slowest_group(&node, settings, cluster, axis)))
    }
}

fn slowest_group(
    node: &Topology,
    settings: &Settings,
    cluster: &Cluster,
    axis: &Axis,
) -> Option<Rings> {
    let local: Vec<_> = cluster.ranks_on(0).take(node.gpus.len() + 1).collect();
    let gpus = node.gpus.get(..local.len())?;
    let colours: Vec<_> = local.iter().map(|&rank| Some(axis.split(rank)?.colour)).collect();
    let group_of = |colour: &u32| -> Vec<&Gpu> {
        let members = gpus.iter().zip(&colours).filter(|(_, own)| **own == Some(*colour));
        members.map(|(gpu, _)| gpu).collect()
    };
    let groups: Vec<_> =
        colours.iter().flatten().collect::<BTreeSet<_>>().into_iter().map(group_of).collect();

    let switched = gpus.iter().all(|gpu| gpu.nvlinks_to(Peer::Switch) > 0);
    if switched && cluster.scope(axis) == mesh::Scope::IntraDomain {
        // The switches of a domain join GPUs of different nodes as they join those of one.
        return node.predict(settings, 1, |model, gpus| model.rings(gpus));
    }
    let intra_node = RingModel::new(node, settings, false);
    let inter_node = RingModel::new(node, settings, true);
    let model_of =
        |group: &[&Gpu]| if group.len() < axis.size() as usize { &inter_node } else { &intra_node };
    if let [group] = &groups[..] {
        return model_of(group).rings(group);
    }
    let capacity = &intra_node.capacity;
    let mut load = vec![0.0; capacity.len()];
    let mut all = Vec::new();
    for group in &groups {
        let packed = model_of(group).pack_within(group, capacity, &load)?;
        add_load(&mut load, &packed.load);
        all.push((group, packed));
    }
    // Each communicator plans as if it were alone, so an oversubscribed link slows all that use it.
    let oversubscription = |packed: &PackedRings| {
        let edges = (0..load.len()).filter(|&edge| packed.load[edge] > 1e-6);
        edges.map(|edge| load[edge] / capacity[edge]).fold(1.0, f64::max)
    };
    let shared_gb_s = |packed: &PackedRings| packed.gb_s() / oversubscription(packed);
    let nics = all.iter().flat_map(|(_, packed)| packed.nics.clone()).collect();
    let (group, slowest) =
        all.into_iter().min_by(|a, b| shared_gb_s(&a.1).total_cmp(&shared_gb_s(&b.1)))?;
    let model = model_of(group);
    let gb_s = shared_gb_s(&slowest);
    let limit = if oversubscription(&slowest) > 1.001 {
        let own = |(load, own): (&f64, &f64)| if *own > 1e-6 { *load } else { 0.0 };
        model.fullest(&load.iter().zip(&slowest.load).map(own).collect::<Vec<_>>(), None, |_| true)
    } else {
        model.limit(group, &slowest)
    };
    Some(model.report(&PackedRings { nics, ..slowest }, gb_s, limit))
}
