//! From the evidence to what NCCL does, what is wrong, and what would help.

mod hardware;
mod links;
mod network;
mod remedies;
mod software;
mod speed;

use std::cmp::Reverse;

use mesh::{Axis, Cluster, Finding, Scope, Severity};
pub use remedies::Remedy;
use util::text::{commas, some_of};

use crate::{
    Evidence, Gpu, NcclVersion, Paths, Rings, Settings, Source, TopoError, Topology,
    run::Recorded,
    settings::{NOTED, VISIBLE_DEVICES, modelled},
    source::excerpt,
    topology::Basis,
};

/// What the evidence says about a job.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    settings: Settings,
    nodes: Option<u32>,
    /// The whole node, and the part of it that the job sees.
    hardware: Option<Topology>,
    node: Option<Topology>,
    paths: Option<Paths>,
    predicted: Option<Rings>,
    observed: Option<Recorded>,
    observed_rings: Option<Rings>,
    /// The rings of a communicator within a node, whatever the job spans.
    observed_within: Option<Recorded>,
    remedies: Vec<Remedy>,
    findings: Vec<Finding>,
    unknowns: Vec<String>,
}

impl Evidence {
    /// Diagnoses a job on `nodes` such nodes. What `settings` and `nodes` leave open is taken from
    /// the files.
    ///
    /// # Errors
    /// [`TopoError::BadSetting`] for no nodes at all, or a visible device that the node lacks.
    pub fn diagnose(
        &self,
        settings: &Settings,
        nodes: Option<u32>,
    ) -> Result<Diagnosis, TopoError> {
        nodes.map(crate::rings::check_nodes).transpose()?;
        let (hardware, given) = (self.topology(), (settings, nodes));
        let settings = settings.over(&self.found_settings(hardware.as_ref()));
        let mut diagnosis = Diagnosis {
            nodes: nodes.or_else(|| self.found_nodes(hardware.as_ref())),
            node: hardware.as_ref().map(|node| node.under(&settings)).transpose()?,
            paths: hardware.as_ref().map(|node| node.paths(&settings)).transpose()?,
            hardware,
            settings,
            predicted: None,
            observed: None,
            observed_rings: None,
            observed_within: self.run.rings[0].clone(),
            remedies: Vec::new(),
            findings: Vec::new(),
            unknowns: Vec::new(),
        };
        diagnosis.predicted = diagnosis
            .node
            .as_ref()
            .and_then(|node| node.rings(&diagnosis.settings, diagnosis.nodes()).ok()?);
        // A log that is cut after a `Pattern` line records rings with no GPUs and no NICs.
        let possible = self.run.rings.iter().flatten().filter(|rings| diagnosis.could_have(rings));
        diagnosis.observed = possible.min_by_key(|rings| rings.gpus == 0).cloned();
        diagnosis.observed_rings = diagnosis.observed.as_ref().map(Recorded::rings);
        diagnosis.remedies = remedies::ranked(&diagnosis);

        let case = Case { evidence: self, diagnosis: &diagnosis };
        let checks = [
            speed::findings,
            network::findings,
            links::findings,
            hardware::findings,
            software::findings,
        ];
        let mut findings: Vec<Finding> =
            checks.into_iter().flat_map(|check| check(&case)).flatten().collect();
        findings.sort_by_key(|finding| Reverse(finding.severity()));
        (diagnosis.unknowns, diagnosis.findings) = (case.unknowns(given), findings);
        Ok(diagnosis)
    }

    /// The variables in the logs, and the GPUs that they show a whole node's ranks to use.
    fn found_settings(&self, node: Option<&Topology>) -> Settings {
        let mut settings = self.run.settings.clone();
        let Some(node) = node.filter(|node| node.basis != Basis::Log) else { return settings };
        let fits =
            |devices: &[u32]| devices.iter().all(|&dev| node.gpus.iter().any(|gpu| gpu.dev == dev));
        let mut orders = self
            .run
            .device_orders()
            .filter(|(host, devices)| host.local_ranks.is_some() && fits(devices));
        if let Some((host, devices)) = orders.next()
            && let Some(first) = host.ranks.values().next()
            && !node.gpus.iter().map(Gpu::dev).eq(devices.iter().copied())
        {
            settings.note(VISIBLE_DEVICES, &commas(&devices), &first.at);
        }
        settings
    }

    fn found_nodes(&self, node: Option<&Topology>) -> Option<u32> {
        let run = &self.run;
        if let Some(nodes) = &run.nodes {
            return Some(nodes.value);
        }
        let ranks = self.benchmarks.iter().map(|table| table.devices.ranks).max().unwrap_or(0);
        let by_ranks =
            node.and_then(|node| ranks.checked_div(node.devices_per_node())).unwrap_or(0);
        let hosts = run.hosts.iter().filter(|host| !host.name.is_empty()).count() as u32;
        let networked = run.rings[1].is_some() || !run.nics_connected.is_empty();
        let least = if networked {
            2
        } else {
            u32::from(run.rings[0].as_ref().is_some_and(|rings| rings.gpus > 0))
        };
        [run.hosts_listed, by_ranks, hosts, least].into_iter().max().filter(|&nodes| nodes > 0)
    }
}

impl Diagnosis {
    /// The version of NCCL that was given or found. Without one, the rules of
    /// [`NcclVersion::NEWEST`] were applied.
    pub fn nccl(&self) -> Option<NcclVersion> {
        self.settings.nccl
    }

    /// The number of nodes that was given, else the least that the files show, else 1.
    pub fn nodes(&self) -> u32 {
        self.nodes.unwrap_or(1)
    }

    /// The variables that were given or found, by name.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.settings
            .vars
            .keys()
            .filter_map(|name| Some((name.as_str(), self.settings.text(name)?)))
    }

    /// The node [as the job sees it](Topology::under), if a file shows one.
    pub fn topology(&self) -> Option<&Topology> {
        self.node.as_ref()
    }

    /// The paths in that node.
    pub fn paths(&self) -> Option<&Paths> {
        self.paths.as_ref()
    }

    /// The rings of the whole job: those that NCCL recorded, else the predicted ones.
    pub fn rings(&self) -> Option<&Rings> {
        self.observed().or(self.predicted())
    }

    /// The rings that NCCL recorded for the whole job.
    pub fn observed(&self) -> Option<&Rings> {
        self.observed_rings.as_ref()
    }

    /// The model's rings for the whole job, whatever NCCL recorded.
    pub fn predicted(&self) -> Option<&Rings> {
        self.predicted.as_ref()
    }

    /// Like [`Topology::axis_rings`], but what NCCL recorded wins for an axis that is the whole
    /// job or a whole node.
    pub fn axis_rings(&self, cluster: &Cluster, axis: &Axis) -> Option<Rings> {
        let node = self.node.as_ref()?;
        let fills_node = cluster.ranks_on(0).len() == node.gpus.len();
        if fills_node && axis.size() == cluster.world() && cluster.nodes() == self.nodes() {
            return self.rings().cloned();
        }
        let is_this_axis = |rings: &&Recorded| {
            [rings.gpus, node.gpus.len()] == [axis.size() as usize; 2]
                && cluster.scope(axis) == Scope::IntraNode
        };
        let observed = self.observed_within.as_ref().filter(is_this_axis).map(Recorded::rings);
        observed.or_else(|| node.axis_rings(&self.settings, cluster, axis).ok()?)
    }

    /// The changes that would raise the job's ring bandwidth, best first.
    pub fn remedies(&self) -> &[Remedy] {
        &self.remedies
    }

    /// What is wrong or worth knowing, worst first. A message ends with its evidence in brackets.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// What the files cannot tell, and what would.
    pub fn unknowns(&self) -> &[String] {
        &self.unknowns
    }

    /// Whether recorded rings can be those of the job that is asked about.
    fn could_have(&self, rings: &Recorded) -> bool {
        let split = self.predicted.as_ref().is_none_or(|own| !own.nics.is_empty());
        let spans_alike = match self.nodes() {
            1 => rings.nics.is_empty() || split,
            _ => !rings.nics.is_empty() || rings.gpus == 0,
        };
        let fits = |node: &Topology| {
            // Where the network joins parts of a node, NCCL records the rings of one part.
            let parted = self
                .paths
                .iter()
                .flat_map(|paths| paths.gpu_gpu.iter().flatten())
                .any(|path| path.kind >= crate::PathType::Net);
            let gpus = [0, node.gpus.len()].contains(&rings.gpus)
                || parted && rings.gpus < node.gpus.len();
            gpus && rings.nics.iter().all(|&dev| node.nics.iter().any(|nic| nic.dev == dev))
        };
        spans_alike && self.node.as_ref().filter(|node| node.has_speeds()).is_none_or(fits)
    }
}

/// A diagnosis whose findings are being drawn up.
struct Case<'a> {
    evidence: &'a Evidence,
    diagnosis: &'a Diagnosis,
}

/// A check's findings, with a gap for each fault that is absent.
type Findings = Vec<Option<Finding>>;

impl Case<'_> {
    fn run(&self) -> &crate::run::Run {
        &self.evidence.run
    }

    fn settings(&self) -> &Settings {
        &self.diagnosis.settings
    }

    fn node(&self) -> Option<&Topology> {
        self.diagnosis.topology()
    }

    /// The node, if its GPUs and link speeds are known.
    fn rated_node(&self) -> Option<&Topology> {
        self.node().filter(|node| node.has_speeds())
    }

    fn uses_network(&self) -> bool {
        self.diagnosis.nodes() > 1
            || self.diagnosis.rings().is_some_and(|rings| !rings.nics.is_empty())
    }

    /// A variable as `NAME=value`, and where it was found.
    fn setting(&self, name: &str) -> Option<(String, &Source)> {
        let seen = self.settings().seen(name)?;
        Some((format!("{name}={}", excerpt(&seen.value)), &seen.at))
    }

    fn unknowns(&self, (given, nodes_given): (&Settings, Option<u32>)) -> Vec<String> {
        const DUMP: &str = "NCCL_TOPO_DUMP_FILE=topo.xml writes a file that shows them";
        let diagnosis = self.diagnosis;
        let has_nics = self.node().is_some_and(|node| !node.nics.is_empty());
        let topology = match self.node().map(|node| node.basis) {
            None => Some(format!("the node's links, paths and possible bandwidth; {DUMP}")),
            Some(Basis::Template) => {
                Some(format!("NVLinks, GPUDirect, paths and bandwidth; {DUMP}"))
            }
            Some(Basis::Matrix) => {
                Some(format!("link speeds, P2P, GPUDirect and bandwidth; {DUMP}"))
            }
            Some(Basis::Log | Basis::Full) => None,
        };
        let network = (diagnosis.nodes.is_none() && has_nics && !self.uses_network())
            .then(|| "the number of nodes, so one is assumed and the network is not judged; give `--nodes`".to_owned());
        let version = (diagnosis.nccl().is_none() && self.rated_node().is_some()).then(|| {
            format!("the version of NCCL, so {} is assumed; give `--nccl`", NcclVersion::NEWEST)
        });
        let old_search = diagnosis.observed.is_none()
            && diagnosis.predicted.is_some()
            && self.uses_network()
            && !self.settings().version().since(21);
        let old_search = old_search.then(|| {
            "whether NCCL finds these rings, as before 2.21 it can miss some; NCCL_GRAPH_DUMP_FILE=graph.xml records them".to_owned()
        });
        let at_least = (nodes_given.is_none()
            && self.run().nodes.is_none()
            && diagnosis.nodes() > 1)
            .then(|| {
                format!("the exact number of nodes; the files show {} or more", diagnosis.nodes())
            });
        let unused = given.vars.keys().filter(|name| modelled().all(|known| known != *name));
        let unused = unused.filter(|name| *name != "CUDA_DEVICE_ORDER").map(|name| {
            let hint = util::text::suggest(name, modelled());
            let hint = hint
                .split_once('?')
                .filter(|_| !NOTED.contains(&name.as_str()))
                .map(|(question, _)| format!("; {question}?"));
            format!(
                "the effect of {}, which the model does not use{}",
                excerpt(name),
                hint.unwrap_or_default()
            )
        });
        let all = [topology, network, at_least, version, old_search, speed::too_small(self)];
        all.into_iter().flatten().chain(unused).collect()
    }
}

/// A finding whose message ends with where its evidence is.
fn finding<'a>(
    severity: Severity,
    code: &'static str,
    message: impl AsRef<str>,
    evidence: impl IntoIterator<Item = &'a Source>,
    fix: impl Into<String>,
) -> Finding {
    let mut sources: Vec<&Source> = Vec::new();
    for source in evidence {
        if !sources.contains(&source) {
            sources.push(source);
        }
    }
    // Lines of one file follow its name without repeating it.
    let cited = sources.iter().enumerate().map(|(at, source)| match source.line() {
        Some(line) if at > 0 && sources[at - 1].file() == source.file() => line.to_string(),
        _ => source.to_string(),
    });
    let message = match some_of(cited, 4) {
        cited if cited.is_empty() => message.as_ref().to_owned(),
        cited => format!("{} [{cited}]", message.as_ref()),
    };
    Finding::new(severity, code, message, fix)
}

fn warning_if(matters: bool) -> Severity {
    if matters { Severity::Warning } else { Severity::Note }
}
