//! The keys of `[cluster]` that describe the hardware.

use bytesize::ByteSize;
use cost::{Gpu, Hardware};
use mesh::{Cluster, ClusterBuilder, text::quoted};
use topo::Topology;

use super::{
    Job, Problem, measured, save,
    schema::exclusive,
    values::Scalar,
    work::{in_file, read_named, with},
};

impl Job {
    /// The node that the key `topology` describes. `None` without the key, and if the file cannot
    /// be read, which [`plan`](Self::plan) reports.
    pub fn topology(&self) -> Option<&Topology> {
        self.node().ok().flatten()
    }

    fn node(&self) -> Result<Option<&Topology>, Problem> {
        let Some(path) = &self.file.cluster.topology else { return Ok(None) };
        let load = || Topology::load(self.folder.join(path)).map_err(|error| error.to_string());
        let node = self.topology.get_or_init(load).as_ref();
        node.map(Some).map_err(|error| Problem::at("topology", format!("`topology`: {error}")))
    }

    /// `builder` with the devices and islands of the topology. A saved plan has them already, so it
    /// opens where the file is missing.
    pub(super) fn described(&self, builder: ClusterBuilder) -> Result<ClusterBuilder, Problem> {
        let node = if self.is_saved_plan() { None } else { self.node()? };
        let Some(node) = node else { return Ok(builder) };
        // A saved plan has both keys, and stays a job file once its fingerprint is deleted.
        if let Some(stated) = &self.file.cluster.island_of_device {
            let shown = node.describe(Cluster::builder().nodes(1)).build()?;
            if shown.island_of_device().is_none_or(|ids| !stated.iter().map(|id| &id.0).eq(ids)) {
                return Err(exclusive("topology", "island_of_device"));
            }
        }
        match builder.stated("devices_per_node").filter(|&stated| stated != node.devices_per_node())
        {
            None => Ok(node.describe(builder)),
            Some(stated) => Err(Problem::at(
                "devices_per_node",
                format!(
                    "`devices_per_node = {stated}` differs from the {} devices of the topology; remove it, \
                     or set `ranks_per_node` to use only some",
                    node.devices_per_node()
                ),
            )),
        }
    }

    /// `cluster` with this job's NVLink islands, which the ranks of a running job do not report.
    pub(super) fn with_islands(&self, cluster: &Cluster) -> Result<Cluster, Problem> {
        let stated = &self.file.cluster.island_of_device;
        let node = if stated.is_some() || self.is_saved_plan() { None } else { self.node()? };
        let is_split =
            |node: &Topology| (2..node.devices_per_node() as usize).contains(&node.islands().len());
        if cluster.island_of_device().is_some() || (stated.is_none() && !node.is_some_and(is_split))
        {
            return Ok(cluster.clone());
        }
        let mut table = save::cluster_table(cluster);
        table.island_of_device.clone_from(stated);
        let builder = table.builder()?;
        Ok(if node.is_some() { self.described(builder)? } else { builder }.build()?)
    }

    pub(super) fn hardware(&self, cluster: &Cluster) -> Result<Hardware, Problem> {
        let table = &self.file.cluster;
        let Some(name) = &table.gpu else {
            return Err(Problem::at("cluster", "the job names no GPU; set `gpu`, such as to H100"));
        };
        let mut it = Hardware::new(Gpu::named(name)?);
        it = with(it, table.gpu_memory.as_ref().map(bytes).transpose()?, Hardware::gpu_memory);
        it = with(it, table.gpu_memory_gb_s, Hardware::gpu_memory_gb_s);
        it = with(it, table.gpu_tflops, Hardware::gpu_tflops);
        it = with(it, table.link_gb_s, Hardware::link_gb_s);
        it = with(it, table.network_gbps, Hardware::network_gbps);
        it = with(it, self.node()?, Hardware::topology);
        for path in table.measured.iter().flat_map(|paths| &paths.0) {
            let path = self.folder.join(path);
            let found = measured::read(&read_named("measured", &path)?, cluster);
            let found = found.map_err(|problem| in_file("measured", &path, problem))?;
            it = found.into_iter().fold(it, Hardware::measured);
        }
        Ok(it)
    }
}

fn bytes(size: &Scalar) -> Result<u64, Problem> {
    let text = size.to_string();
    text.trim().parse().map(|size: ByteSize| size.as_u64()).map_err(|_| {
        let message = format!("`gpu_memory` is {}; write it as \"80 GiB\"", quoted(&text));
        Problem::at("gpu_memory", message)
    })
}
