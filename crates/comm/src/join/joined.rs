//! A job whose ranks have met.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use launch::Launch;
use mesh::{Cluster, ClusterBuilder, Finding, Plan, Rank, Severity, text::counted};
use topo::{Evidence, NcclVersion, Settings, Topology, nvls_rank_order};

use super::{
    Venue,
    census::{Census, HOSTS, Oddity},
    layout::Layout,
};
use crate::{
    Backend, CommError, CommErrorKind, OpenMesh, OpenOptions,
    agree::{self, Hello},
    backend::Engine,
    error::Result,
    open::Seat,
};

/// This rank's membership of a job, from [`Rendezvous::join`](crate::Rendezvous::join).
///
/// All ranks must call [`agree`](Self::agree), [`barrier`](Self::barrier) and [`open`](Self::open)
/// in one order. The store stays up until this and the meshes that it opened are dropped; on the
/// rank that hosts it, that waits up to a second for the others to leave.
///
/// ```
/// # use {mesh::*, meshplan_comm::*};
/// # let launch = launch::Launch::detect([("RANK", "0"), ("WORLD_SIZE", "1")])?;
/// let job = Rendezvous::new(launch).join(std::time::Duration::from_secs(60))?;
/// let cluster = job.confirm(Cluster::builder().devices_per_node(8))?;
/// job.agree(&Request::default().resolve(&cluster)?)?;
/// assert!(job.confirm(Cluster::builder().nodes(2)).is_err());
/// # Ok::<(), CommError>(())
/// ```
pub struct Joined {
    launch: Launch,
    seat: Seat,
    venue: Arc<Venue>,
    census: Census,
    cluster: Cluster,
    deadline: Duration,
}

impl Joined {
    pub(super) fn new(
        launch: Launch,
        seat: Seat,
        venue: Venue,
        census: Census,
        deadline: Duration,
    ) -> Result<Self> {
        // The tables come from the store, and a few bytes there can stand for billions of entries.
        let most = seat.world as usize + 1;
        let mut cluster =
            Cluster::builder().world(seat.world).node_of_rank(census.nodes.ids().take(most));
        if let Some(domains) = &census.domains {
            cluster = cluster.domain_of_node(domains.ids().take(most));
        }
        Ok(Self {
            cluster: cluster.build()?,
            launch,
            seat,
            venue: Arc::new(venue),
            census,
            deadline,
        })
    }

    /// This rank.
    pub fn rank(&self) -> Rank {
        self.seat.rank
    }

    /// The nodes and domains that the ranks reported. Nodes are numbered in the order of their
    /// first ranks, and [`hosts`](Self::hosts) has their names.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The real cluster, with what else `stated` knows of it, such as the devices in a node.
    ///
    /// # Errors
    /// `stated` has other counts, places the ranks otherwise, or joins nodes that report different
    /// NVLink domains.
    pub fn confirm(&self, stated: ClusterBuilder) -> Result<Cluster> {
        let real = &self.cluster;
        let counts = [
            ("world", Some(real.world())),
            ("nodes", Some(real.nodes())),
            ("ranks_per_node", real.ranks_per_node()),
        ];
        for (key, actual) in counts {
            if let Some(stated) = stated.stated(key).filter(|&stated| Some(stated) != actual) {
                return Err(CommError::invalid(format!(
                    "`{key}` is {stated}, but the job has {} on {}; launch it as stated, or leave `{key}` out",
                    counted(real.world(), "rank"),
                    counted(real.nodes(), "node"),
                )));
            }
        }
        let mut builder = stated;
        if builder.has_table() {
            self.check_placement(&builder.clone().build()?)?;
        } else {
            builder = builder.node_of_rank(self.census.nodes.ids());
        }
        let cluster = builder.clone().build()?;
        // The domains were reported for the nodes as this job numbers them.
        let reported = |node| real.domain_of(real.node_of(cluster.ranks_on(node).next()?).ok()?);
        let Some(domains) = (0..cluster.nodes()).map(reported).collect::<Option<Vec<_>>>() else {
            return Ok(cluster);
        };
        if cluster.domain_of(0).is_none() {
            return Ok(builder.domain_of_node(domains).build()?);
        }
        let mut firsts = HashMap::new();
        for node in 0..cluster.nodes() {
            let first = *firsts.entry(cluster.domain_of(node)).or_insert(node);
            if domains[first as usize] != domains[node as usize] {
                return Err(CommError::invalid(format!(
                    "nodes {first} and {node} are stated to share NVLink, but report different domains; leave out `nodes_per_domain` and `domain_of_node`"
                )));
            }
        }
        Ok(cluster)
    }

    /// The name of each node. It reads a list as long as the job from the store, so a large job
    /// should call it on few ranks.
    ///
    /// # Errors
    /// The store cannot be read.
    pub fn hosts(&self) -> Result<Vec<String>> {
        self.seat.board.patient(self.deadline).read(HOSTS, Duration::ZERO)?.ok_or_else(|| {
            CommError::new(
                CommErrorKind::Store,
                "the store has lost the job's host names; give each job a store of its own",
            )
        })
    }

    /// What is odd about the ranks' hosts.
    pub fn findings(&self) -> Vec<Finding> {
        let nodes = self.cluster.nodes();
        let miscounted = self.launch.nodes().filter(|&stated| stated != nodes).map(|stated| {
            let message = format!("{} counts {}, but the ranks are on {nodes}, and the mesh follows the ranks", self.launch.launcher(), counted(stated, "node"));
            let fix = "none needed; to have NCCL and the mesh take one machine for several nodes, give each its own NCCL_HOSTID";
            Finding::new(Severity::Note, "node-count-differs", message, fix)
        });
        self.census.oddities.iter().map(Oddity::finding).chain(miscounted).collect()
    }

    /// `nvls-rank-order`, for the first node whose ranks have their GPUs in an order in which an
    /// NVLS all-gather goes wrong. Without a `topology`, nodes are taken to be built like this
    /// machine. [`open`](Self::open) on NCCL makes this check by itself.
    pub fn nvls_finding(
        &self,
        nccl: Option<NcclVersion>,
        topology: Option<&Topology>,
    ) -> Option<Finding> {
        let orders = &self.census.device_orders;
        if orders.is_empty() {
            return None;
        }
        let mut settings = Settings::of_this_process();
        if let Some(version) = nccl {
            settings = settings.nccl(version);
        }
        let this_machine =
            topology.is_none().then(|| Evidence::this_machine().topology()).flatten();
        let topology = topology.or(this_machine.as_ref());
        orders.iter().find_map(|(node, devices)| {
            let found = nvls_rank_order(&settings, devices, topology)?;
            let ranks = mesh::text::ranges(self.cluster.ranks_on(*node));
            let message = format!("on the node of ranks {ranks}, {}", found.message());
            Some(Finding::new(found.severity(), found.code(), message, found.fix()))
        })
    }

    /// Checks that every rank has this plan, and opens nothing.
    ///
    /// # Errors
    /// The plan is for another placement, or a rank disagrees or does not come.
    pub fn agree(&self, plan: &Plan) -> Result<()> {
        self.check_placement(plan.cluster())
            .inspect_err(|problem| self.seat.withdraw(problem, self.deadline))?;
        let mut fields = agree::plan_fields(plan);
        fields.push(("backend".to_owned(), "none".to_owned()));
        let hello = Hello { fields, ..Hello::default() };
        self.seat.attendee("agree", self.deadline).meet(hello, agree::object, |_| Ok(())).map(drop)
    }

    /// Waits at the store until every rank has called it.
    ///
    /// # Errors
    /// A rank does not come within the deadline of the join.
    pub fn barrier(&self) -> Result<()> {
        let attendee = self.seat.attendee("barrier", self.deadline);
        attendee.meet(Hello::default(), agree::object, |_| Ok(())).map(drop)
    }

    /// Opens `plan`, as [`OpenMesh::open`] does. After a failure it can open another.
    ///
    /// # Errors
    /// As [`OpenMesh::open`], and a plan that places the ranks otherwise than they are.
    pub fn open<B: Backend>(
        &self,
        backend: B,
        plan: &Plan,
        options: &OpenOptions,
    ) -> Result<OpenMesh<B>> {
        let placement = self.check_placement(plan.cluster());
        let mut mesh = OpenMesh::open_at(&self.seat, backend, plan, placement, options)?;
        mesh.venue = Some(Arc::clone(&self.venue));
        mesh.add_findings(self.findings());
        if let Some(version) = mesh.shared.engine.nccl_version() {
            mesh.add_findings(self.nvls_finding(Some(version), None));
        }
        Ok(mesh)
    }

    /// In place of `agree`, `barrier` or `open`: gives the other ranks `reason` instead of a wait.
    /// It returns within about three seconds.
    pub fn abort(&self, reason: &str) {
        let problem =
            CommError::new(CommErrorKind::RankFailed, format!("a rank cannot go on: {reason}"));
        self.seat.withdraw(&problem, self.deadline);
    }

    fn check_placement(&self, planned: &Cluster) -> Result<()> {
        let real = &self.cluster;
        let node_of = |cluster: &Cluster, rank| cluster.node_of(Rank(rank)).ok();
        let renumbered = super::layout::by_first_appearance(
            (0..planned.world()).map(|rank| node_of(planned, rank)),
        );
        if Layout::of(&renumbered) == self.census.nodes {
            return Ok(());
        }
        let differs = (0..real.world())
            .find(|&rank| node_of(real, rank) != renumbered.get(rank as usize).copied());
        let beside = |cluster: &Cluster, rank| {
            mesh::text::ranges(cluster.ranks_on(node_of(cluster, rank).unwrap_or_default()))
        };
        let problem = match differs.filter(|_| planned.world() == real.world()) {
            Some(rank) => format!(
                "the plan puts ranks {} on the node of rank {rank}, which really has ranks {}",
                beside(planned, rank),
                beside(real, rank)
            ),
            None => format!(
                "the plan is for {}, but the job has {}",
                counted(planned.world(), "rank"),
                real.world()
            ),
        };
        Err(CommError::invalid(format!("{problem}; plan for the cluster that the ranks reported")))
    }
}

impl fmt::Debug for Joined {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Joined(rank {} of {:?})", self.rank(), self.cluster)
    }
}
