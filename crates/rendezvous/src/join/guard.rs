//! Connects to the job's stores, and keeps those of this rank up while any rank needs them.

use std::{
    collections::HashMap,
    io::ErrorKind,
    process,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use launch::Launch;
use mesh::{Plan, Rank};
use parking_lot::Mutex;
use twox_hash::XxHash64;
use util::text::quoted;

use crate::{
    BuildError, CommError, CommErrorKind, FolderStore, Interrupt, JsonStore, Result, StoreLocation,
    block_on, candidates,
    receipts::Receipts,
    store::StoreHost,
    tcp::{Connection, Endpoint, Host, Server, ServerKind, StandbyAddress, TcpStore, Token},
};

/// Connects this rank, within a deadline, to a store whose address goes through MPI.
pub type MpiBootstrap = fn(&Launch, &Host, Duration) -> Result<Connection>;

/// Ends this rank's use of the stores when dropped, though background threads may still hold them.
pub struct StoreGuard {
    held: Held,
    own: Host,
    world: u32,
    receipts: Arc<Receipts>,
    process: u32,
}

enum Held {
    Tcp(Box<OnTcp>),
    Folder(FolderStore),
    /// The user's own store is left to the user.
    Nothing,
}

struct OnTcp {
    store: Arc<TcpStore>,
    /// On the rank that hosts it.
    server: Option<Server>,
    is_on_loopback: bool,
    /// This rank's standby store. It serves every mesh that the job opens.
    standby: Mutex<Option<(Server, StandbyAddress)>>,
    standby_clients: Mutex<HashMap<StandbyAddress, Arc<TcpStore>>>,
}

impl StoreGuard {
    /// The store that it returns holds only this job's keys.
    pub(super) fn connect(
        location: StoreLocation,
        launch: &Launch,
        host_name: &str,
        mpi: Option<MpiBootstrap>,
        deadline: Duration,
        interrupt: &Interrupt,
    ) -> Result<(Self, JsonStore)> {
        let job = launch.contact().job_id.as_deref().unwrap_or_default();
        let token: Token = XxHash64::oneshot(0, job.as_bytes());
        let own = Host { rank: launch.rank(), name: host_name.to_owned() };
        let find = |address, ports, token| {
            let endpoint = Endpoint { address, ports, token, interrupt: interrupt.clone() };
            let connection = endpoint.find(&own, launch.world(), deadline)?;
            Result::Ok(on_tcp(connection, endpoint.is_loopback()))
        };
        let (held, store) = match location {
            StoreLocation::Hosted { address, ports } => find(address, ports, Some(token))?,
            StoreLocation::Torchrun { address, port } => find(address, vec![port], None)?,
            StoreLocation::Mpi => {
                let bootstrap = mpi.ok_or_else(|| {
                    CommError::invalid("this build cannot meet through MPI")
                        .with_fix("build it with the feature `mpi`, or name another store")
                })?;
                on_tcp(bootstrap(launch, &own, deadline)?, launch.contact().one_node)
            }
            StoreLocation::Folder(folder) => {
                let store = FolderStore::new(folder).map_err(|error| {
                    CommError::new(CommErrorKind::Store, error.to_string())
                        .with_fix("name a folder that every rank can write")
                })?;
                (Held::Folder(store.clone()), JsonStore::new(Arc::new(store)))
            }
            StoreLocation::Given(store) => (Held::Nothing, JsonStore::new(store)),
        };
        let (world, process) = (launch.world(), process::id());
        let guard = Self { held, own, world, receipts: Arc::default(), process };
        Ok((guard, store.scoped(&format!("{token:016x}"))))
    }

    pub(super) fn receipts(&self) -> Arc<Receipts> {
        Arc::clone(&self.receipts)
    }

    /// Adds to a timeout where this rank waited, which shows a typing error in one rank's address.
    pub(super) fn add_location(&self, error: CommError) -> CommError {
        let location = match &self.held {
            _ if error.kind() != CommErrorKind::Timeout => return error,
            Held::Tcp(tcp) => tcp.store.address.to_string(),
            Held::Folder(store) => quoted(&store.folder().to_string_lossy()),
            Held::Nothing => return error,
        };
        error.with_facts(format!("this rank waited at {location}"))
    }

    /// Every rank does this before its join returns. So whatever it starts next, PyTorch or another
    /// job, finds the port free, and never this job's store.
    pub(super) fn release_port(&self, patience: Duration) {
        let Held::Tcp(tcp) = &self.held else { return };
        let start = Instant::now();
        while tcp.store.release_port().is_err_and(|error| error.kind() == ErrorKind::TimedOut)
            && start.elapsed() < patience
        {
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// How other ranks reach this one: by the address from which it reaches the store, else by its host
    /// name. `None` on the store's own host, which each rank knows by an address of its own.
    pub(super) fn own_address(&self) -> Option<String> {
        let Held::Tcp(tcp) = &self.held else { return Some(self.own.name.clone()) };
        tcp.store.outward_address().map(|ip| ip.to_string())
    }

    /// What another rank's [`own_address`](Self::own_address) is from here.
    pub(super) fn resolve_address(&self, theirs: Option<String>) -> String {
        match (theirs, &self.held) {
            (None, Held::Tcp(tcp)) => tcp.store.address.ip().to_canonical().to_string(),
            (Some(other), _) if other != self.own.name => other,
            _ => "localhost".to_owned(),
        }
    }

    /// Starts this rank's standby store, if a regrouping of `plan` may need it.
    pub fn standby_for(&self, plan: &Plan) -> Result<Option<StandbyAddress>> {
        let Held::Tcp(tcp) = &self.held else { return Ok(None) };
        if !candidates(plan).contains(&self.own.rank) {
            return Ok(None);
        }
        let mut standby = tcp.standby.lock();
        if standby.is_none() {
            let started =
                StandbyAddress::start(&tcp.store, tcp.is_on_loopback, &self.own, self.world);
            *standby = Some(started.map_err(|error| {
                CommError::unavailable(format!("cannot open a standby store: {error}"))
                    .with_fix("raise the limit on open files, or name a folder in MESHPLAN_STORE")
            })?);
        }
        Ok(standby.as_ref().map(|(_, address)| address.clone()))
    }

    /// The standby store of each rank. None is connected to before it is used.
    pub fn standbys(&self, addresses: Vec<(u32, StandbyAddress)>) -> Vec<JsonStore> {
        let Held::Tcp(tcp) = &self.held else { return Vec::new() };
        let mut clients = tcp.standby_clients.lock();
        let store = |(rank, address): (u32, StandbyAddress)| {
            let client = clients.entry(address).or_insert_with_key(|address| {
                Arc::new(address.client(&tcp.store, self.own.rank, self.world))
            });
            JsonStore::hosted(Arc::clone(client) as _, StoreHost::Rank(Rank(rank)))
        };
        addresses.into_iter().map(store).collect()
    }
}

fn on_tcp(Connection { store, server }: Connection, is_on_loopback: bool) -> (Held, JsonStore) {
    let host = match &store.server {
        ServerKind::Ours(host) => StoreHost::Rank(host.rank),
        ServerKind::Torchrun => StoreHost::Torchrun,
        ServerKind::PyTorch => StoreHost::PyTorch,
    };
    let store = Arc::new(store);
    let keys = JsonStore::hosted(Arc::clone(&store) as _, host);
    let (standby, standby_clients) = Default::default();
    (Held::Tcp(Box::new(OnTcp { store, server, is_on_loopback, standby, standby_clients })), keys)
}

impl Drop for StoreGuard {
    fn drop(&mut self) {
        if self.process != process::id() {
            // In a forked child, the connections and the servers' threads are the parent's.
            return std::mem::forget(std::mem::replace(&mut self.held, Held::Nothing));
        }
        match &mut self.held {
            Held::Tcp(tcp) => {
                block_on(self.receipts.wait());
                tcp.store.disconnect();
                tcp.standby_clients.get_mut().values().for_each(|client| client.disconnect());
                let standby = tcp.standby.get_mut().iter().map(|(server, _)| server);
                tcp.server.iter().chain(standby).for_each(Server::close);
            }
            Held::Folder(store) => store.release(),
            Held::Nothing => {}
        }
    }
}
