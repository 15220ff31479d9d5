//! From a plan to an open mesh: agree, split, prove.

use std::{sync::Arc, time::Duration};

use mesh::{Plan, Rank};
use rendezvous::{
    CheckIn, Heartbeat, JsonStore, Participant, Phase,
    agree::{self, Field, Proposal},
};
use tracing::info_span;

use crate::{
    Backend, CommError, OpenMesh, OpenOptions, Store,
    backend::{Engine, Identity},
    context::{self, Context},
    error::BuildError,
    error::Result,
    health::Health,
    proof, route,
};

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
        let store = JsonStore::new(Arc::new(store), None);
        let participant = Participant { store, rank, world: plan.cluster().world(), host: None };
        Self::open_as(&participant, backend, plan, check_placement(plan), options)
    }

    /// `placement` says whether the plan fits the ranks' real places. If not, all ranks are told.
    pub(crate) fn open_as(
        participant: &Participant,
        backend: B,
        plan: &Plan,
        placement: Result<()>,
        options: &OpenOptions,
    ) -> Result<Self> {
        let rank = participant.rank;
        let _span = info_span!("open", rank = rank.0, backend = B::NAME).entered();
        let withdraw = |problem: &CommError| participant.withdraw(problem, options.join_deadline);
        placement.inspect_err(withdraw)?;
        let routes = route::routes(plan, rank).inspect_err(withdraw)?;
        let configs = context::configs(plan, &routes, options).inspect_err(withdraw)?;
        let (prepared, identity) = backend.prepare().inspect_err(withdraw)?;

        let proof_bytes = options.proof_bytes.unwrap_or(B::PROOF_BYTES);
        let mut fields = agree::plan_fields(plan);
        fields.extend([
            (Field::Backend, B::NAME.to_owned()),
            (Field::property("proof_bytes"), proof_bytes.to_string()),
            (Field::property("overlap"), options.overlap.to_string()),
            (Field::property("communicator options"), format!("{configs:?}")),
        ]);
        let Identity { fields: of_backend, device } = identity;
        fields.extend(of_backend);
        let proposal = Proposal { fields, device, problem: None };
        let (session, unique_ids) = info_span!("agree").in_scope(|| {
            agree_and_share_ids::<B>(participant, proposal, &prepared, plan, options.join_deadline)
        })?;

        let store = participant.store.scoped(&session);
        let health = Health::new(store.clone(), rank, Arc::clone(&routes));
        let fail = |error| health.fail(error);
        health.set_deadline(options.open_deadline);
        let shortest_deadline = options.open_deadline.min(options.collective_deadline);
        health
            .listen(Heartbeat::new(store.clone(), participant, shortest_deadline))
            .map_err(fail)?;
        let context = Arc::new(Context {
            plan: plan.clone(),
            rank,
            session,
            routes,
            configs,
            overlap: options.overlap,
            open_deadline: options.open_deadline,
            health: Arc::clone(&health),
        });
        let engine = info_span!("split")
            .in_scope(|| B::open(prepared, &unique_ids, Arc::clone(&context)))
            .map_err(fail)?;
        let mut mesh = Self::new(engine, context, options.collective_deadline);
        mesh.proof =
            info_span!("prove").in_scope(|| proof::prove(&mesh, proof_bytes)).map_err(fail)?;

        let world = plan.cluster().world();
        rendezvous::wait_until_all_ready(&store, rank, world, options.open_deadline, || {
            health.check()
        })
        .map_err(|error| fail(error).during("open", "world"))?;
        health.set_deadline(options.collective_deadline);
        mesh.add_findings(mesh.shared.engine.findings());
        Ok(mesh)
    }
}

/// Returns the session's name, and the unique id of each root, one after another. Making an id may
/// start a listener, so none is made until all ranks have agreed.
fn agree_and_share_ids<B: Backend>(
    participant: &Participant,
    proposal: Proposal,
    prepared: &B::Prepared,
    plan: &Plan,
    deadline: Duration,
) -> Result<(String, Vec<u8>)> {
    let exchange = participant.exchange(Phase::Agree, deadline);
    let roots = B::roots(prepared, plan);
    if roots <= 1 {
        return exchange.run(proposal, agree::validate, |_| B::unique_id(prepared, plan));
    }
    exchange.run(proposal, agree::validate, |_| Ok(()))?;
    let rank_of_root =
        |root: u32| u64::from(root) * u64::from(participant.world) / u64::from(roots);
    let is_root = (0..roots).any(|root| rank_of_root(root) == u64::from(participant.rank.0));
    let own_id = if is_root { B::unique_id(prepared, plan) } else { Ok(Vec::new()) };
    let all_ids = |check_ins: &[CheckIn<Result<Vec<u8>>>]| {
        let ids = check_ins.iter().map(|check_in| check_in.body.clone());
        Ok(ids.collect::<Result<Vec<_>>>()?.concat())
    };
    exchange.run(own_id, |_| Ok(()), all_ids)
}

fn check_placement(plan: &Plan) -> Result<()> {
    if plan.cluster().placement_assumed() {
        return Err(CommError::invalid("the plan's placement was assumed from one process's variables, so its groups may cross nodes").with_fix("use `OpenMesh::join`, which asks every rank"));
    }
    Ok(())
}
