//! From a plan to an open mesh: agree, split, prove.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use mesh::{Plan, Rank};
use tracing::info_span;

use crate::{
    Backend, CommError, OpenMesh, OpenOptions, Store,
    agree::{self, Hello},
    backend::{Credentials, Engine},
    context::{self, Context},
    error::Result,
    health::{Health, Heart},
    meeting::{self, Attendee, Card},
    proof,
    store::Board,
};

/// How long a rank that cannot go on stays to tell the others why.
const FAREWELL: Duration = Duration::from_secs(2);

/// One rank's place at a store.
pub(crate) struct Seat {
    pub board: Board,
    pub rank: Rank,
    pub world: u32,
    /// Known only in a joined job.
    pub host: Option<String>,
}

impl Seat {
    pub fn attendee(&self, purpose: &'static str, deadline: Duration) -> Attendee<'_> {
        let Self { board, rank, world, host } = self;
        let (rank, world, host) = (*rank, *world, host.as_deref());
        Attendee {
            board,
            purpose,
            rank,
            world,
            host,
            since: Instant::now(),
            deadline,
            settle: Duration::ZERO,
        }
    }

    /// Attends the agreement only to say why this rank cannot go on.
    pub fn withdraw(&self, problem: &CommError, deadline: Duration) {
        let hello = Hello { problem: Some(problem.clone()), ..Hello::default() };
        let _ =
            self.attendee("agree", deadline.min(FAREWELL)).meet(hello, agree::object, |_| Ok(()));
    }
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
        let (board, world) = (Board::new(Arc::new(store), None), plan.cluster().world());
        let seat = Seat { board, rank, world, host: None };
        Self::open_at(&seat, backend, plan, check_placement(plan), options)
    }

    pub(crate) fn open_at(
        seat: &Seat,
        backend: B,
        plan: &Plan,
        placement: Result<()>,
        options: &OpenOptions,
    ) -> Result<Self> {
        let rank = seat.rank;
        let _span = info_span!("open", rank = rank.0, backend = B::NAME).entered();
        let local = placement.and_then(|()| {
            let routes = context::routes(plan, rank)?;
            Ok((context::configs(plan, &routes, options)?, routes, backend.prepare()?))
        });
        let (configs, routes, (prepared, Credentials { fields, device })) =
            local.inspect_err(|problem| seat.withdraw(problem, options.join_deadline))?;

        let proof_bytes = options.proof_bytes.unwrap_or(B::PROOF_BYTES);
        let settings = [
            ("backend", B::NAME.to_owned()),
            ("proof_bytes", proof_bytes.to_string()),
            ("overlap", options.overlap.to_string()),
            ("communicator options", format!("{configs:?}")),
        ];
        let settings = settings.map(|(key, value)| (key.to_owned(), value));
        let fields = agree::plan_fields(plan).into_iter().chain(settings).chain(fields).collect();
        let hello = Hello { fields, device, problem: None };
        let (session, ticket) = info_span!("agree").in_scope(|| {
            agree_on_ticket::<B>(seat, hello, &prepared, plan, options.join_deadline)
        })?;

        let board = seat.board.within(&session);
        let health = Health::new(board.clone(), rank);
        let fail = |error| health.fail(error);
        health.set_deadline(options.open_deadline);
        let shortest = options.open_deadline.min(options.collective_deadline);
        health
            .listen(Heart::new(Arc::clone(&routes), seat.world, seat.host.clone(), shortest))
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
            .in_scope(|| B::open(prepared, &ticket, Arc::clone(&context)))
            .map_err(fail)?;
        let mut mesh = Self::new(engine, Arc::clone(&context), options.collective_deadline);
        mesh.proof =
            info_span!("prove").in_scope(|| proof::prove(&mesh, proof_bytes)).map_err(fail)?;
        meeting::all_ready(&board, &context)
            .map_err(|error| fail(error).during("open", "world"))?;
        health.set_deadline(options.collective_deadline);
        mesh.add_findings(mesh.shared.engine.findings());
        Ok(mesh)
    }
}

/// A ticket may start a listener, so none is issued until all have agreed.
fn agree_on_ticket<B: Backend>(
    seat: &Seat,
    hello: Hello,
    prepared: &B::Prepared,
    plan: &Plan,
    deadline: Duration,
) -> Result<(String, Vec<u8>)> {
    let (attendee, issuers) = (seat.attendee("agree", deadline), B::ticket_issuers(prepared, plan));
    let issue = || B::ticket(prepared, plan);
    if issuers <= 1 {
        return attendee.meet(hello, agree::object, |_| issue());
    }
    attendee.meet(hello, agree::object, |_| Ok(()))?;
    let issuer = |nth: u32| u64::from(nth) * u64::from(seat.world) / u64::from(issuers);
    let issues = (0..issuers).any(|nth| issuer(nth) == u64::from(seat.rank.0));
    let whole = |cards: &[Card<Result<Vec<u8>>>]| {
        Ok(cards.iter().map(|card| card.body.clone()).collect::<Result<Vec<_>>>()?.concat())
    };
    attendee.meet(if issues { issue() } else { Ok(Vec::new()) }, |_| Ok(()), whole)
}

fn check_placement(plan: &Plan) -> Result<()> {
    if plan.cluster().placement_assumed() {
        return Err(CommError::invalid(
            "the plan's placement was assumed from one process's variables, so its groups may cross nodes; use `OpenMesh::join`, which asks every rank",
        ));
    }
    Ok(())
}
