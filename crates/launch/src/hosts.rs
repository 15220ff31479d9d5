//! The hosts of other ranks, where the launcher's variables tell.

use mesh::{Cluster, Rank};

use crate::{Launch, Launcher};

impl Launch {
    /// The host of each of `ranks`, or nothing unless all are known.
    #[doc(hidden)]
    pub fn hosts_of(&self, ranks: &[Rank]) -> Vec<String> {
        let (names, node_of_rank): (Vec<String>, _) = match self
            .node_names()
            .zip(self.slurm_nodes())
        {
            Some((names, nodes)) => (names.iter().collect(), nodes),
            None => (self.listed_hosts.clone(), Vec::from_iter(0..self.listed_hosts.len() as u32)),
        };
        let host = |rank: &Rank| names.get(*node_of_rank.get(rank.0 as usize)? as usize).cloned();
        ranks.iter().map(host).collect::<Option<_>>().unwrap_or_default()
    }

    /// Takes the hosts that `stated` lists for those of the ranks, where the launcher names none.
    #[doc(hidden)]
    pub fn expecting(mut self, stated: &Cluster) -> Self {
        if self.listed_hosts.is_empty() && stated.world() == self.world() {
            let host = |rank| Some(stated.host(stated.node_of(Rank(rank)).ok()?)?.to_owned());
            self.listed_hosts = (0..stated.world()).map_while(host).collect();
        }
        self
    }

    /// The first and the last rank that this process's agent started. They all run on this host.
    #[doc(hidden)]
    pub fn ranks_of_agent(&self) -> Option<(u32, u32)> {
        let numbers_in_blocks = matches!(self.launcher, Launcher::Torchrun | Launcher::DeepSpeed);
        let local_world = self.local_world().filter(|_| numbers_in_blocks)?;
        let first = match self.has_virtual_local_rank() {
            // All agents of such a job have as many ranks, if the counts say so.
            true if self.nodes()?.checked_mul(local_world) == Some(self.world()) => {
                self.node_rank()? * local_world
            }
            true => return None,
            false => self.rank().0.checked_sub(self.local_rank()?)?,
        };
        Some((first, first + local_world - 1))
    }

    /// The node of each rank, if Slurm dealt them in blocks or in turn, and this node's ranks show which.
    fn slurm_nodes(&self) -> Option<Vec<u32>> {
        let step = &self.step;
        if !step.has_usual_distribution {
            return None;
        }
        let repeated = |&(tasks, nodes): &(u32, u32)| std::iter::repeat_n(tasks, nodes as usize);
        let tasks = Vec::from_iter(step.tasks_per_node.iter().flat_map(repeated));
        // Each task as its node and its position there. Blocks go by node, and turns by position.
        let of_node = |(node, &count)| (0..count).map(move |position| (node, position));
        let blocks = Vec::from_iter((0..).zip(&tasks).flat_map(of_node));
        let mut in_turn = blocks.clone();
        in_turn.sort_by_key(|&(_, position)| position);

        let (own_node, neighbours) = (self.node_rank()?, step.neighbours.as_ref()?);
        let mut fitting = [blocks, in_turn]
            .map(|tasks| Vec::from_iter(tasks.into_iter().map(|(node, _)| node)))
            .into_iter()
            .filter(|nodes| {
                let here = (0..).zip(nodes).filter(|&(_, &node)| node == own_node);
                here.map(|(rank, _)| rank).eq(neighbours.iter().copied())
            });
        let first = fitting.next()?;
        fitting.all(|other| other == first).then_some(first)
    }
}
