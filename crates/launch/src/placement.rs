//! A cluster from one process's view, checked against all that it can see.

use mesh::{Cluster, ClusterBuilder, MeshError};
use util::text;

use crate::{Launch, LaunchError};

impl Launch {
    /// The cluster that these variables and the `stated` facts describe together.
    ///
    /// One node is certain. Several are taken as even blocks and marked as
    /// [assumed](Cluster::placement_assumed), unless `stated` has a host table.
    ///
    /// # Errors
    /// The variables contradict `stated`, or contradict even blocks where there is no table.
    ///
    /// # Examples
    /// ```
    /// # use mesh::Cluster;
    /// # use meshplan_launch::Launch;
    /// let launch = Launch::detect([("RANK", "2"), ("WORLD_SIZE", "4"), ("LOCAL_RANK", "1")])?;
    /// // In blocks of two, rank 2 would be first on its node.
    /// assert!(launch.cluster(Cluster::builder().nodes(2)).is_err());
    /// assert!(launch.cluster(Cluster::builder().hosts(["a", "b", "a", "b"])).is_ok());
    /// # Ok::<(), meshplan_launch::LaunchError>(())
    /// ```
    pub fn cluster(&self, stated: ClusterBuilder) -> Result<Cluster, LaunchError> {
        let known = [
            ("world", Some(self.world())),
            ("nodes", self.nodes()),
            ("ranks_per_node", self.local_world().or(self.stated_local_world)),
        ];
        for (key, actual) in known {
            if let (Some(stated), Some(actual)) = (stated.stated(key), actual)
                && stated != actual
            {
                return Err(LaunchError::StatedOtherwise {
                    launcher: self.launcher,
                    key,
                    stated,
                    actual,
                });
            }
        }
        if !stated.has_table() {
            return self.even_blocks(stated.world(self.world()));
        }
        let cluster = stated.build()?;
        match self.mismatch(&cluster) {
            Some(evidence) => Err(LaunchError::WrongHosts { evidence }),
            None => Ok(cluster),
        }
    }

    fn even_blocks(&self, mut builder: ClusterBuilder) -> Result<Cluster, LaunchError> {
        if let Some(nodes) = self.nodes() {
            builder = builder.nodes(nodes);
        }
        if let Some(ranks) = self.local_world().or(self.stated_local_world) {
            builder = builder.ranks_per_node(ranks);
        }
        if self.may_count_pods()
            && builder.stated("nodes").or(builder.stated("ranks_per_node")).is_none()
        {
            builder = builder.ranks_per_node(1);
        }
        let nodes = builder.stated("nodes");
        let per_node = builder.stated("ranks_per_node");
        let block = per_node.or(nodes.map(|nodes| self.world() / nodes.max(1)));
        // If the launcher itself shows too few devices, a finding of its own says so.
        let devices = self.devices.per_node().filter(|&devices| {
            Some(devices) >= block || (self.device().is_ok() && self.local_world().is_none())
        });
        if let (Some(devices), None) = (devices, builder.stated("devices_per_node")) {
            builder = builder.devices_per_node(devices);
        }
        if self.world() > 1 && nodes != Some(1) && per_node != Some(self.world()) {
            builder = builder.assume_placement();
        }

        let not_blocks =
            |evidence| LaunchError::NotEvenBlocks { evidence, local_world: self.local_world() };
        let cluster = builder.build().map_err(|error| match (error, self.local_world()) {
            (MeshError::UnevenBlocks { .. } | MeshError::Contradiction { .. }, Some(here)) => {
                let across = nodes.map_or(String::new(), |nodes| format!(" on {nodes} nodes"));
                not_blocks(format!("this node runs {here} of the {} ranks{across}", self.world()))
            }
            (error, _) => error.into(),
        })?;
        if self.nodes() == Some(1) {
            return Ok(cluster);
        }
        let node = cluster.node_of(self.rank())?;
        let misplaced = self.node_rank().filter(|&actual| actual != node).map(|actual| {
            format!("{} puts rank {} on node {actual}, not {node}", self.launcher, self.rank())
        });
        match self.mismatch(&cluster).or(misplaced) {
            Some(evidence) => Err(not_blocks(evidence)),
            None => Ok(cluster),
        }
    }

    /// The first thing that this process knows and `cluster` gets wrong. Node numbers are left
    /// out, since a host table numbers its nodes in its own way.
    fn mismatch(&self, cluster: &Cluster) -> Option<String> {
        let launcher = self.launcher;
        let rank = self.rank();
        let differs = |what: &str, actual: Option<u32>, planned: u32| {
            let actual = actual.filter(|&actual| actual != planned)?;
            Some(format!("{launcher} gives rank {rank} {what} {actual}, not {planned}"))
        };
        if let Some(evidence) = differs("the world size", Some(self.world()), cluster.world()) {
            return Some(evidence);
        }
        let node = cluster.node_of(rank).ok()?;
        let local_ranks = || cluster.ranks_on(node);
        if let Some(actual) = &self.step.neighbours
            && !local_ranks().map(u32::from).eq(actual.iter().copied())
        {
            let ranks = text::ranges(actual.iter().copied());
            return Some(format!("SLURM_GTIDS puts ranks {ranks} on this node"));
        }
        let local_world = local_ranks().len() as u32;
        let local_rank = local_ranks().take_while(|&other| other != rank).count() as u32;
        let real_local_rank = self.local_rank().filter(|_| !self.has_virtual_local_rank());
        differs("the node count", self.nodes(), cluster.nodes())
            .or_else(|| differs("the local world size", self.local_world(), local_world))
            .or_else(|| differs("the local rank", real_local_rank, local_rank))
            .or_else(|| self.other_node_sizes(cluster))
            .or_else(|| self.other_host(cluster.host(node)?))
    }

    /// A table may use labels of its own, but one that names another node of the step is a mistake.
    fn other_host(&self, listed: &str) -> Option<String> {
        let actual = self.host()?;
        if actual == listed || !self.node_names()?.iter().any(|host| host == listed) {
            return None;
        }
        let rank = self.rank();
        Some(format!("rank {rank} runs on {}, not {}", text::shown(&actual), text::shown(listed)))
    }

    fn other_node_sizes(&self, cluster: &Cluster) -> Option<String> {
        let counts = &self.step.tasks_per_node;
        let mut actual: Vec<usize> = counts
            .iter()
            .flat_map(|&(tasks, nodes)| std::iter::repeat_n(tasks as usize, nodes as usize))
            .collect();
        let mut planned: Vec<usize> =
            (0..cluster.nodes()).map(|node| cluster.ranks_on(node).len()).collect();
        actual.sort_unstable();
        planned.sort_unstable();
        (!counts.is_empty() && actual != planned).then(|| {
            format!("SLURM_STEP_TASKS_PER_NODE gives {} ranks", text::sum(counts.iter().copied()))
        })
    }
}
