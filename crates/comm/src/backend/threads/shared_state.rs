//! What the ranks of one mesh share.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::{Arc, Weak},
};

use mesh::Rank;

use crate::{
    CommError,
    backend::host::{
        sync::{Monitor, Mutex, RwLock, held},
        task::Task,
    },
    context::Context,
    error::Result,
};

/// A position in the plan's list of communicators, and a colour.
type GroupId = (usize, u32);

pub(super) struct SharedState {
    groups: Mutex<HashMap<GroupId, Arc<Monitor<GroupState>>>>,
    /// By rank.
    states: Vec<Mutex<RankState>>,
    /// Why a rank has taken its buffers back, in the middle of a call.
    failure: RwLock<Option<CommError>>,
}

/// What a rank is doing, to tell those who wait for it in vain.
#[derive(Clone, Default)]
pub(super) enum RankState {
    #[default]
    Busy,
    /// In this call, for these ranks.
    Waiting(Arc<Task>, Vec<Rank>),
    Gone,
}

/// The calls that the members of one group have made.
#[derive(Default)]
pub(super) struct GroupState {
    /// The members' calls in the round that is filling, by index.
    pub arrived: BTreeMap<u32, Arc<Task>>,
    pub rounds_done: u64,
    /// The calls of the latest full round, until every member has taken them.
    pub latest: Option<Arc<[Arc<Task>]>>,
    pub yet_to_take: u32,
    /// Sends by sender and receiver. One stays here until its data has been copied.
    pub sends: HashMap<(u32, u32), VecDeque<Arc<Task>>>,
}

impl SharedState {
    pub fn new(world: u32) -> Arc<Self> {
        Arc::new(Self {
            groups: Mutex::default(),
            failure: RwLock::default(),
            states: (0..world).map(|_| Mutex::default()).collect(),
        })
    }

    /// The first rank of a session makes the state, and the others find it.
    pub fn of_session(context: &Context) -> Arc<Self> {
        static SESSIONS: std::sync::Mutex<BTreeMap<String, Weak<SharedState>>> =
            std::sync::Mutex::new(BTreeMap::new());
        let mut sessions = held(SESSIONS.lock());
        sessions.retain(|_, shared| shared.strong_count() > 0);
        let shared = sessions.get(&context.session).and_then(Weak::upgrade);
        let shared = shared.unwrap_or_else(|| Self::new(context.plan.cluster().world()));
        sessions.insert(context.session.clone(), Arc::downgrade(&shared));
        shared
    }

    pub fn group(&self, communicator: usize, colour: u32) -> Arc<Monitor<GroupState>> {
        Arc::clone(held(self.groups.lock()).entry((communicator, colour)).or_default())
    }

    /// Runs `movement`, which writes into other ranks' buffers, unless one has taken its own back.
    pub fn unless_failed(&self, movement: impl FnOnce()) -> Result<()> {
        let failure = held(self.failure.read());
        failure.clone().map_or(Ok(()), Err).map(|()| movement())
    }

    /// When it returns, no other rank is writing into this one's buffers, or will.
    pub fn fail(&self, error: &CommError) {
        held(self.failure.write()).get_or_insert_with(|| error.clone());
    }

    pub fn state(&self, rank: Rank) -> RankState {
        held(self.states[rank.0 as usize].lock()).clone()
    }

    /// The ranks at the end of the chains of waits from `awaited`; none if they all run in circles.
    pub fn holding_up(&self, awaited: &[Rank]) -> Vec<Rank> {
        let (mut seen, mut next, mut culprits) = (BTreeSet::new(), awaited.to_vec(), Vec::new());
        while let Some(rank) = next.pop() {
            match seen.insert(rank).then(|| self.state(rank)) {
                Some(RankState::Waiting(_, others)) => next.extend(others),
                Some(_) => culprits.push(rank),
                None => {}
            }
        }
        culprits
    }

    pub fn set_state(&self, rank: Rank, state: RankState) {
        *held(self.states[rank.0 as usize].lock()) = state;
    }
}
