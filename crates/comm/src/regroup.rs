//! From a failed mesh to a smaller one that is open.

use std::{fmt, sync::Arc, time::Duration};

use mesh::Rank;
use rendezvous::Generation;
use util::{key, message};

use crate::{
    Backend, CommError, CommErrorKind, OpenMesh, OpenOptions,
    backend::Engine,
    context,
    error::{BuildError, Result, require},
    health::{Background, Health},
    nvls, route,
};

/// A mesh that fails to open this often, though it loses no rank, will not open the next time either.
const MAX_ATTEMPTS_WITH_THE_SAME_RANKS: u32 = 3;

/// How to [regroup](OpenMesh::regroup). Where ranks differ, the strictest value counts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct RegroupOptions {
    min_replicas: u32,
    deadline: Duration,
}

impl RegroupOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self { min_replicas: 1, deadline: Duration::from_secs(120) }
    }

    /// The fewest replicas with which the job is still worth running. The default is 1.
    pub fn min_replicas(self, replicas: u32) -> Self {
        Self { min_replicas: replicas, ..self }
    }

    /// How long to wait for a living rank to call `regroup` too. After that its replica is dropped.
    /// The default is 2 minutes.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }
}

impl Default for RegroupOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// The mesh that [`OpenMesh::regroup`] has opened, and which ranks of the failed mesh it has.
pub struct Regrouped<B: Backend> {
    mesh: OpenMesh<B>,
    old_ranks: Vec<Rank>,
}

impl<B: Backend> Regrouped<B> {
    /// The rank that each rank of the new mesh had in the failed one, in the order of the new ranks.
    pub fn old_ranks(&self) -> &[Rank] {
        &self.old_ranks
    }

    /// The new rank of a rank of the failed mesh; `None` if it was dropped.
    pub fn new_rank(&self, old: Rank) -> Option<Rank> {
        (0..).map(Rank).zip(&self.old_ranks).find(|(_, rank)| **rank == old).map(|(new, _)| new)
    }

    /// The new mesh.
    pub fn into_mesh(self) -> OpenMesh<B> {
        self.mesh
    }
}

impl<B: Backend> fmt::Debug for Regrouped<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Regrouped({:?})", self.mesh)
    }
}

/// What a mesh keeps so that it can open its successor in the same way.
pub(crate) struct Reopening<B: Backend> {
    prepared: B::Prepared,
    options: OpenOptions,
}

impl<B: Backend> Reopening<B> {
    pub fn new(prepared: &B::Prepared, options: &OpenOptions) -> Self {
        Self { prepared: B::prepare_again(prepared), options: options.clone() }
    }

    /// After an error in opening, the ranks can regroup once more through the background thread.
    fn open(&self, generation: Generation) -> Result<(Background, Result<OpenMesh<B>>)> {
        let routes = route::routes(generation.plan(), generation.participant().rank)?;
        let configs = context::configs_after_regrouping(generation.plan(), &routes, &self.options);
        let health = Health::new(generation, Arc::clone(&routes));
        let background = health.watch_in_background().map_err(|error| health.fail(error))?;
        let prepared = B::prepare_again(&self.prepared);
        let opened = OpenMesh::open_generation(&health, prepared, routes, configs, &self.options);
        Ok((background, opened))
    }
}

impl<B: Backend> OpenMesh<B> {
    /// How often the job has regrouped on its way to this mesh. A mesh has at most one successor, so
    /// among those that follow from one opened mesh, each number has one set of ranks.
    pub fn generation(&self) -> u64 {
        self.shared.context.health.generation().number()
    }

    /// After a failure, opens a mesh of the replicas that are still whole. Every rank that is left
    /// should call it, once. A replica is the ranks that share a position along `dp_replicate`.
    ///
    /// The new mesh has the same back end and options. Ranks get new numbers, but keep their
    /// coordinates on all other axes, and so their shards. Buffers stay valid, and hold garbage only
    /// where an unfinished call wrote them. Streams and communicators must be taken anew.
    /// The new mesh keeps this one's [findings](Self::findings), with the rank numbers they had.
    ///
    /// A collective may have ended on some ranks and failed on others. So ranks should first agree,
    /// on the new mesh, where to resume.
    ///
    /// # Errors
    /// [`Excluded`](CommErrorKind::Excluded) on a rank whose replica is dropped, which should then
    /// exit. [`TooFewReplicas`](CommErrorKind::TooFewReplicas) or
    /// [`NoMajority`](CommErrorKind::NoMajority) if the job cannot go on.
    /// [`Invalid`](CommErrorKind::Invalid) if this mesh has not failed, or has regrouped already.
    ///
    /// # Examples
    /// ```
    /// # use {mesh::*, meshplan_comm::*};
    /// let plan = Request::default().resolve(&Cluster::from_hosts(["a", "b", "c"])?)?;
    /// let store = MemoryStore::new();
    /// let open = |rank| OpenMesh::open(Threads, &plan, Rank(rank), store.clone(), &OpenOptions::new());
    /// let survive = |rank| {
    ///     let mesh = open(rank)?;
    ///     let value = mesh.allocate::<u32>(1)?;
    ///     let count_ranks = |mesh: &OpenMesh<Threads>| {
    ///         let stream = mesh.stream()?;
    ///         mesh.upload(&[1], &value, &stream)?;
    ///         mesh.communicator("world")?.all_reduce(&value, &value, ReduceOp::Sum, &stream)?;
    ///         mesh.download(&value, &stream)
    ///     };
    ///     assert_eq!(count_ranks(&mesh).unwrap_err().ranks(), [Rank(1)]);
    ///
    ///     let regrouped = mesh.regroup(&RegroupOptions::new().min_replicas(2))?;
    ///     assert_eq!(regrouped.old_ranks(), [Rank(0), Rank(2)]);
    ///     let mesh = regrouped.into_mesh();
    ///     assert_eq!(count_ranks(&mesh)?, [2]);
    ///     mesh.close()
    /// };
    /// std::thread::scope(|scope| {
    ///     let survivors = [0, 2].map(|rank| scope.spawn(move || survive(rank)));
    ///     open(1)?.abort("its GPU has fallen off the bus");
    ///     survivors.into_iter().try_for_each(|rank| rank.join().unwrap())
    /// })?;
    /// # Ok::<(), CommError>(())
    /// ```
    pub fn regroup(&self, options: &RegroupOptions) -> Result<Regrouped<B>> {
        let _span = tracing::info_span!("regroup", rank = self.rank().0).entered();
        let RegroupOptions { min_replicas, deadline } = *options;
        require(min_replicas > 0, || (message!("{} is 0", key("min_replicas")), "use 1 or more"))?;
        require(self.shared.context.health.check().is_err(), || {
            ("the mesh has not failed", "regroup only after an error, or call `abort` first")
        })?;
        let Some(background) = &self.background else {
            return Err(CommError::invalid("this is only a communicator's handle on its mesh")
                .with_fix("regroup the mesh that was opened"));
        };
        let Some(reopening) = self.reopening.lock().take() else {
            return Err(CommError::invalid("this mesh has regrouped already")
                .with_fix("regroup the mesh that it returned"));
        };
        self.stop_engine(deadline).inspect_err(|_| background.decline())?;

        let mut generation = background.regroup(min_replicas, deadline)?;
        let mut old_ranks = generation.old_ranks().to_vec();
        let mut attempts = 1;
        loop {
            let (background, opened) = reopening.open(generation)?;
            let failure = match opened {
                Ok(mesh) => {
                    let mut mesh = mesh.owning(background, reopening, self.store_guard.clone());
                    mesh.findings.clone_from(&self.findings);
                    let (generation, nccl) = (
                        mesh.shared.context.health.generation(),
                        mesh.shared.engine.nccl_version(),
                    );
                    let reordered = nccl.and_then(|nccl| nvls::after_regrouping(generation, nccl));
                    mesh.add_findings(reordered.filter(|it| !self.findings.contains(it)));
                    return Ok(Regrouped { mesh, old_ranks });
                }
                Err(failure) => failure,
            };
            tracing::warn!(%failure, "the regrouped mesh did not open");
            if attempts == MAX_ATTEMPTS_WITH_THE_SAME_RANKS {
                return Err(in_old_ranks(failure, &old_ranks));
            }
            generation = background
                .regroup(min_replicas, deadline)
                .map_err(|error| in_old_ranks(error, &old_ranks))?;
            let kept = generation.old_ranks();
            attempts = if kept.len() == old_ranks.len() { attempts + 1 } else { 1 };
            old_ranks = kept.iter().map(|rank| old_ranks[rank.0 as usize]).collect();
        }
    }

    /// Until then, aborted work could still write into buffers that the next mesh uses.
    fn stop_engine(&self, deadline: Duration) -> Result<()> {
        let bound = deadline.max(self.shared.context.open_deadline);
        self.shared.engine.abort();
        if self.shared.engine.wait_until_stopped(bound) {
            return Ok(());
        }
        let cause = format!("the failed mesh's work on this rank did not stop within {bound:?}");
        Err(CommError::new(CommErrorKind::Timeout, cause)
            .with_fix("end this process; the other replicas can go on without it")
            .with_ranks([self.rank()])
            .during("regroup", "world"))
    }
}

/// The caller never saw the mesh that `error` is about, so its ranks get the numbers it knows.
fn in_old_ranks(error: CommError, old_ranks: &[Rank]) -> CommError {
    let old = |ranks: Vec<Rank>| {
        Vec::from_iter(ranks.iter().filter_map(|it| old_ranks.get(it.0 as usize).copied()))
    };
    let note = format!(
        "ranks are counted among {}, which had regrouped",
        rendezvous::name_ranks(old_ranks)
    );
    let (at_fault, dead) = (old(error.ranks()), old(error.dead_ranks()));
    let (behind, unknown) = (old(error.behind_ranks()), old(error.unknown_ranks()));
    error
        .with_note(&note)
        .with_ranks(at_fault)
        .with_dead(dead)
        .with_behind(behind)
        .with_unknown(unknown)
}
