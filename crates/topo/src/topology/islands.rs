//! Which GPUs share NVLink.

use super::{Gpu, Peer, Topology, components, members};

impl Topology {
    /// The sets of GPUs that NVLink joins, as `dev` numbers in rank order. A GPU without NVLink is
    /// a set of its own.
    pub fn islands(&self) -> Vec<Vec<u32>> {
        let devs = |island: Vec<usize>| island.into_iter().map(|gpu| self.gpus[gpu].dev).collect();
        members(&self.island_components()).into_iter().map(devs).collect()
    }

    pub(super) fn island_of_gpu(&self) -> impl Iterator<Item = u32> {
        self.island_components().into_iter().map(|first| first as u32)
    }

    /// Whether each GPU's NVLinks name the GPU itself, as some vendors' files for bridged cards do.
    pub(crate) fn nvlinks_loop_back(&self) -> bool {
        let loops =
            |gpu: &Gpu| gpu.nvlinks() > 0 && gpu.nvlinks_to(Peer::Gpu(gpu.part)) == gpu.nvlinks();
        self.gpus.len() > 1 && self.gpus.iter().all(loops)
    }

    fn island_components(&self) -> Vec<usize> {
        // Such a file does not say who the partner is, but a bridge joins neighbouring cards.
        let bridged = self.nvlinks_loop_back();
        components(self.gpus.len(), |a, b| {
            let (a, b) = (&self.gpus[a], &self.gpus[b]);
            a.nvlinks_to(Peer::Gpu(b.part)) > 0
                || a.nvlinks_to(Peer::Switch).min(b.nvlinks_to(Peer::Switch)) > 0
                || (bridged && a.dev / 2 == b.dev / 2)
        })
    }
}
