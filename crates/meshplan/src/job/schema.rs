//! Format 1 of job files and saved plans, and what its tables mean.

use std::path::PathBuf;

use mesh::{Cluster, ClusterBuilder, Mesh, Rank, Request, Strategy};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Problem,
    table::tables,
    values::{Count, Hosts, Id, Paths, Scalar, ShardSize, Version},
    work::{ModelTable, TrainingTable},
};

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub(super) struct JobFile {
    /// For editors. It is not saved, since it may be a path from another folder.
    #[serde(rename = "$schema", skip_serializing)]
    pub _schema: Option<String>,
    pub format: Version,
    pub fingerprint: Option<String>,
    #[serde(default)]
    pub cluster: ClusterTable,
    #[serde(default)]
    pub mesh: MeshTable,
    pub sharding: Option<ShardingTable>,
    pub model: Option<ModelTable>,
    pub training: Option<TrainingTable>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub(super) struct ClusterTable {
    pub world: Option<Count>,
    pub nodes: Option<Count>,
    pub ranks_per_node: Option<Count>,
    pub devices_per_node: Option<Count>,
    pub hosts: Option<Hosts>,
    pub node_of_rank: Option<Vec<Id>>,
    pub nodes_per_domain: Option<Count>,
    pub domain_of_node: Option<Vec<Id>>,
    pub island_of_device: Option<Vec<Id>>,
    pub assumed_devices_per_node: Option<Count>,
    pub assumed_placement: Option<bool>,
    pub gpu: Option<String>,
    pub gpu_memory: Option<Scalar>,
    pub gpu_memory_gb_s: Option<f64>,
    pub gpu_tflops: Option<f64>,
    pub link_gb_s: Option<f64>,
    pub network_gbps: Option<f64>,
    pub topology: Option<PathBuf>,
    pub measured: Option<Paths>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub(super) struct MeshTable {
    pub strategy: Option<String>,
    pub pp: Option<Count>,
    pub replicate: Option<Count>,
    pub shard: Option<ShardSize>,
    pub cp: Option<Count>,
    pub tp: Option<Count>,
    pub ep: Option<Count>,
    pub order: Option<Vec<String>>,
    pub megatron_order: Option<String>,
    pub axes: Option<Vec<AxisEntry>>,
    pub ranks: Option<Vec<Id>>,
    pub views: Option<Vec<ViewEntry>>,
    pub communicators: Option<Vec<String>>,
    pub dedicated: Option<Vec<DedicatedEntry>>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub(super) struct AxisEntry {
    pub name: String,
    pub size: Option<Count>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub(super) struct ViewEntry {
    pub name: String,
    pub axes: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub(super) struct DedicatedEntry {
    pub label: String,
    pub axis: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub(super) struct ShardingTable {
    pub rules: Vec<RuleEntry>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub(super) struct RuleEntry {
    pub logical: String,
    pub axes: Vec<String>,
}

tables! {
    JobFile: "a job with format, cluster and mesh",
    ClusterTable: "a table",
    MeshTable: "a table",
    AxisEntry: "a table with name and size",
    ViewEntry: "a table with name and axes",
    DedicatedEntry: "a table with label and axis",
    ShardingTable: "a table",
    RuleEntry: "a table with logical and axes",
}

pub(super) fn exclusive(first: &'static str, second: &'static str) -> Problem {
    Problem::at(second, format!("`{first}` and `{second}` cannot be used together; keep one"))
}

type Setter<T> = fn(T, u32) -> T;

/// Calls each setter whose count is given.
pub(super) fn with_counts<T, const N: usize>(
    start: T,
    setters: [(Option<Count>, Setter<T>); N],
) -> T {
    let given = setters.into_iter().filter_map(|(count, set)| Some((count?, set)));
    given.fold(start, |value, (Count(count), set)| set(value, count))
}

fn numbers(ids: &[Id]) -> impl Iterator<Item = u32> {
    ids.iter().map(|id| id.0)
}

impl JobFile {
    /// Every other file that this one names.
    pub fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let measured = self.cluster.measured.iter_mut().flat_map(|paths| &mut paths.0);
        let config = self.model.iter_mut().flat_map(|model| &mut model.config);
        self.cluster.topology.iter_mut().chain(measured).chain(config)
    }
}

impl ClusterTable {
    /// This placement with the hardware of `other`.
    pub fn with_hardware_of(self, other: &Self) -> Self {
        Self {
            gpu: other.gpu.clone(),
            gpu_memory: other.gpu_memory.clone(),
            gpu_memory_gb_s: other.gpu_memory_gb_s,
            gpu_tflops: other.gpu_tflops,
            link_gb_s: other.link_gb_s,
            network_gbps: other.network_gbps,
            topology: other.topology.clone(),
            measured: other.measured.clone(),
            ..self
        }
    }

    pub fn builder(&self) -> Result<ClusterBuilder, Problem> {
        let mut builder = with_counts(
            Cluster::builder(),
            [
                (self.world, ClusterBuilder::world),
                (self.nodes, ClusterBuilder::nodes),
                (self.ranks_per_node, ClusterBuilder::ranks_per_node),
                (self.devices_per_node, ClusterBuilder::devices_per_node),
                (self.nodes_per_domain, ClusterBuilder::nodes_per_domain),
                (self.assumed_devices_per_node, ClusterBuilder::assume_devices_per_node),
            ],
        );
        if let Some(domains) = &self.domain_of_node {
            builder = builder.domain_of_node(numbers(domains));
        }
        if let Some(islands) = &self.island_of_device {
            builder = builder.island_of_device(numbers(islands));
        }
        if self.assumed_placement == Some(true) {
            builder = builder.assume_placement();
        }
        Ok(match (&self.hosts, &self.node_of_rank) {
            (Some(_), Some(_)) => return Err(exclusive("hosts", "node_of_rank")),
            (Some(Hosts::Names(names)), None) => builder.hosts(names),
            (Some(Hosts::Folded { list, .. }), None) => builder.hosts(list.iter()),
            (None, Some(nodes)) => builder.node_of_rank(numbers(nodes)),
            (None, None) => builder,
        })
    }
}

impl MeshTable {
    /// The shard size, unless it is absent or left to the search.
    pub fn stated_shard(&self) -> Option<Count> {
        match self.shard? {
            ShardSize::Ranks(count) => Some(count),
            ShardSize::Auto => None,
        }
    }

    pub fn strategy(&self) -> Result<Option<Strategy>, Problem> {
        Ok(self.strategy.as_deref().map(str::parse).transpose()?)
    }

    pub fn request(&self) -> Result<Request, Problem> {
        let mut request = with_counts(
            self.shape()?,
            [
                (self.pp, Request::pp),
                (self.replicate, Request::replicate),
                (self.stated_shard(), Request::shard),
                (self.cp, Request::cp),
                (self.tp, Request::tp),
                (self.ep, Request::ep),
            ],
        );
        request = match (&self.order, &self.megatron_order) {
            (Some(_), Some(_)) => return Err(exclusive("order", "megatron_order")),
            (Some(order), None) => request.order(order),
            (None, Some(order)) => request.megatron_order(order),
            (None, None) => request,
        };
        request = self
            .views
            .iter()
            .flatten()
            .fold(request, |request, view| request.view(&view.name, &view.axes));
        request = self.communicators.iter().flatten().fold(request, Request::communicator);
        let dedicated = self.dedicated.iter().flatten();
        Ok(dedicated.fold(request, |request, entry| request.dedicated(&entry.label, &entry.axis)))
    }

    fn shape(&self) -> Result<Request, Problem> {
        let sizes_needed =
            || Problem::at("ranks", "`ranks` needs `axes`, each with its size; add them");
        match (&self.strategy, &self.axes, &self.ranks) {
            (Some(_), Some(_), _) => Err(exclusive("strategy", "axes")),
            (_, None, Some(_)) => Err(sizes_needed()),
            (Some(name), None, None) => Ok(Request::new(name.parse::<Strategy>()?)),
            (None, None, None) => Ok(Request::default()),
            (None, Some(axes), None) => Ok(Request::from_axes(
                axes.iter().map(|axis| (&axis.name, axis.size.map(|size| size.0))),
            )),
            (None, Some(axes), Some(ranks)) => {
                let axes: Option<Vec<_>> =
                    axes.iter().map(|axis| Some((&axis.name, axis.size?.0))).collect();
                Ok(Request::from_mesh(Mesh::from_ranks(
                    axes.ok_or_else(sizes_needed)?,
                    numbers(ranks).map(Rank),
                )?))
            }
        }
    }
}
