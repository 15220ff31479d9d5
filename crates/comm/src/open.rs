//! From a plan to an open mesh: agree, split, prove.

use std::{sync::Arc, time::Duration};

use mesh::{Plan, Rank};
use rendezvous::{
    CheckIn, Generation, JsonStore, Participant, Phase, StoreGuard,
    agree::{self, Field, Proposal},
    block_on,
    tcp::StandbyAddress,
};
use serde::{Deserialize, Serialize};
use tracing::info_span;

use crate::{
    Backend, CommError, CommunicatorOptions, OpenMesh, OpenOptions, Store,
    backend::{Engine, Identity},
    context::{self, Context},
    error::BuildError,
    error::Result,
    health::{Background, Health},
    proof,
    regroup::Reopening,
    route::{self, Route},
};

/// What rank 0 tells all ranks once they agree.
#[derive(Serialize, Deserialize)]
struct Agreement {
    /// Tells this opening of a mesh from every other.
    session: String,
    /// In the order of the [candidates](rendezvous::candidates), with their ranks.
    standbys: Vec<(u32, StandbyAddress)>,
}

impl<B: Backend> OpenMesh<B> {
    /// Opens `plan` as `rank`, taking its cluster on trust. Every rank must call it, with the same
    /// store. A process that a launcher started should use [`join`](Self::join) instead.
    ///
    /// The ranks first compare their plans and options. They then open the world's communicator,
    /// split one from it for each distinct axis, and prove the order of each. It returns only when
    /// all of them have got that far.
    ///
    /// # Errors
    /// Bad options, a plan whose placement was assumed, a library or device that is not there, a
    /// rank that disagrees or misses a deadline, or a failed proof.
    ///
    /// # Examples
    /// ```
    /// # use {mesh::*, meshplan_comm::*};
    /// let plan = Request::default().resolve(&Cluster::from_hosts(["a", "a"])?)?;
    /// let store: std::sync::Arc<dyn Store> = std::sync::Arc::new(MemoryStore::new());
    /// let one_rank = |rank| {
    ///     let mesh = OpenMesh::open(Threads, &plan, Rank(rank), store.clone(), &OpenOptions::new())?;
    ///     assert_eq!(mesh.communicator("dp_shard")?.index(), GroupRank(rank));
    ///     mesh.close()
    /// };
    /// std::thread::scope(|scope| {
    ///     let other = scope.spawn(|| one_rank(1));
    ///     one_rank(0).and(other.join().unwrap())
    /// })?;
    /// # Ok::<(), CommError>(())
    /// ```
    pub fn open(
        backend: B,
        plan: &Plan,
        rank: Rank,
        store: impl Store,
        options: &OpenOptions,
    ) -> Result<Self> {
        plan.cluster().node_of(rank)?;
        let store = JsonStore::new(Arc::new(store));
        let participant = Participant::new(store, rank, plan.cluster().world());
        Self::open_as(&participant, None, backend, plan, check_placement(plan), options)
    }

    /// `placement` says whether the plan fits the ranks' real places. If not, all ranks are told.
    pub(crate) fn open_as(
        participant: &Participant,
        store_guard: Option<Arc<StoreGuard>>,
        backend: B,
        plan: &Plan,
        placement: Result<()>,
        options: &OpenOptions,
    ) -> Result<Self> {
        let rank = participant.rank;
        let _span = info_span!("open", rank = rank.0, backend = B::NAME).entered();
        let withdraw =
            |problem: &CommError| block_on(participant.withdraw(problem, options.join_deadline));
        placement.inspect_err(withdraw)?;
        rendezvous::check_heartbeat_limit(options.heartbeat_limit).inspect_err(withdraw)?;
        let routes = route::routes(plan, rank).inspect_err(withdraw)?;
        let configs = context::configs(plan, &routes, options).inspect_err(withdraw)?;
        let (prepared, identity) = backend.prepare().inspect_err(withdraw)?;
        let standby = store_guard.as_ref().map_or(Ok(None), |guard| guard.standby_for(plan));
        let standby = standby.inspect_err(withdraw)?;

        let mut fields = agree::plan_fields(plan);
        fields.extend([
            (Field::Backend, B::NAME.to_owned()),
            (Field::property("proof_bytes"), Self::proof_bytes(options).to_string()),
            (Field::property("overlap"), options.overlap.to_string()),
            (Field::Setting("heartbeat_limit".into()), format!("{:?}", options.heartbeat_limit)),
            (Field::property("communicator options"), format!("{configs:?}")),
        ]);
        let Identity { fields: of_backend, device } = identity;
        fields.extend(of_backend);
        let proposal = Proposal { fields, device, standby, problem: None };
        let Agreement { session, standbys } = info_span!("agree")
            .in_scope(|| agree_on(participant, proposal, plan, options.join_deadline))?;

        let standbys = store_guard.as_ref().map_or(Vec::new(), |guard| guard.standbys(standbys));
        let generation = Generation::first(
            participant,
            session,
            plan.clone(),
            standbys,
            options.heartbeat_limit,
        );
        let health = Health::new(generation, Arc::clone(&routes));
        let background = health.watch_in_background().map_err(|error| health.fail(error))?;
        let reopening = Reopening::new(&prepared, options);
        let mesh = Self::open_generation(&health, prepared, routes, configs, options)?;
        Ok(mesh.owning(background, reopening, store_guard))
    }

    /// Splits and proves the communicators of ranks that have agreed. An error has failed `health`.
    pub(crate) fn open_generation(
        health: &Arc<Health>,
        prepared: B::Prepared,
        routes: Arc<[Route]>,
        configs: Vec<CommunicatorOptions>,
        options: &OpenOptions,
    ) -> Result<Self> {
        let (generation, deadline) = (health.generation(), options.open_deadline);
        let participant = generation.participant();
        let fail = |error| health.fail(error);
        health.set_deadline(deadline);
        let unique_ids = share_ids::<B>(generation, &prepared, deadline).map_err(fail)?;
        let context = Arc::new(Context {
            plan: generation.plan().clone(),
            rank: participant.rank,
            session: generation.name().to_owned(),
            routes,
            configs,
            overlap: options.overlap,
            open_deadline: deadline,
            health: Arc::clone(health),
            is_worker_abandoned: false.into(),
        });
        let engine = info_span!("split")
            .in_scope(|| B::open(prepared, &unique_ids, Arc::clone(&context)))
            .map_err(fail)?;
        let mut mesh = Self::new(engine, context, options.collective_deadline);
        mesh.proof = info_span!("prove")
            .in_scope(|| proof::prove(&mesh, Self::proof_bytes(options)))
            .map_err(fail)?;

        // No rank starts work on a mesh that another could not open.
        block_on(participant.compare(Phase::Open, Proposal::default(), deadline))
            .map_err(|error| fail(error).during("open", "world"))?;
        health.set_deadline(options.collective_deadline);
        mesh.add_findings(mesh.shared.engine.findings());
        Ok(mesh)
    }

    pub(crate) fn owning(
        mut self,
        background: Background,
        reopening: Reopening<B>,
        store_guard: Option<Arc<StoreGuard>>,
    ) -> Self {
        self.background = Some(background);
        *self.reopening.get_mut() = Some(reopening);
        self.store_guard = store_guard;
        self
    }

    fn proof_bytes(options: &OpenOptions) -> usize {
        options.proof_bytes.unwrap_or(B::PROOF_BYTES)
    }
}

fn agree_on(
    participant: &Participant,
    proposal: Proposal,
    plan: &Plan,
    deadline: Duration,
) -> Result<Agreement> {
    let agreement = async |check_ins: &[CheckIn<Proposal>], keys: &JsonStore| {
        let standby =
            |rank: Rank| Some((rank.0, check_ins.get(rank.0 as usize)?.body.standby.clone()?));
        let standbys = rendezvous::candidates(plan).into_iter().filter_map(standby).collect();
        Ok(Agreement { session: keys.nonce()?, standbys })
    };
    block_on(participant.exchange(Phase::Agree, deadline).run(proposal, agree::validate, agreement))
}

/// The unique id of each root, one after another. Making an id may start a listener, so none is made
/// until all ranks have agreed.
fn share_ids<B: Backend>(
    generation: &Generation,
    prepared: &B::Prepared,
    deadline: Duration,
) -> Result<Vec<u8>> {
    let (participant, plan) = (generation.participant(), generation.plan());
    let roots = B::roots(prepared, plan);
    let rank_of_root =
        |root: u32| u64::from(root) * u64::from(participant.world) / u64::from(roots);
    let is_root = (0..roots).any(|root| rank_of_root(root) == u64::from(participant.rank.0));
    let own_id = if is_root { B::unique_id(prepared, plan)? } else { Vec::new() };
    let all_ids = async |check_ins: &[CheckIn<Vec<u8>>], _: &JsonStore| {
        Ok(check_ins.iter().flat_map(|check_in| check_in.body.clone()).collect())
    };
    block_on(participant.exchange(Phase::Open, deadline).run(own_id, |_| Ok(()), all_ids))
}

fn check_placement(plan: &Plan) -> Result<()> {
    if plan.cluster().placement_assumed() {
        return Err(CommError::invalid("the plan's placement was assumed from one process's variables, so its groups may cross nodes").with_fix("use `OpenMesh::join`, which asks every rank"));
    }
    Ok(())
}
