//! Connects to the job's store, and keeps it up while this rank needs it.

use std::{process, sync::Arc, time::Duration};

use launch::Launch;
use twox_hash::XxHash64;
use util::text::quoted;

use crate::{
    BuildError, CommError, CommErrorKind, FolderStore, JsonStore, Result, StoreLocation,
    tcp::{Connection, Endpoint, Host, Server, TcpStore, Token},
};

/// Connects this rank, within a deadline, to a store whose address goes through MPI.
pub type MpiBootstrap = fn(&Launch, &Host, Duration) -> Result<Connection>;

/// Ends this rank's use of the store when dropped, though background threads may still hold it.
pub struct StoreGuard {
    held: Held,
    process: u32,
}

enum Held {
    /// With the server, on the rank that hosts it.
    Tcp(Arc<TcpStore>, Option<Server>),
    Folder(FolderStore),
    /// The user's own store is left to the user.
    Nothing,
}

impl StoreGuard {
    /// The store that it returns holds only this job's keys.
    pub(super) fn connect(
        location: StoreLocation,
        launch: &Launch,
        host_name: &str,
        mpi: Option<MpiBootstrap>,
        deadline: Duration,
    ) -> Result<(Self, JsonStore)> {
        let job = launch.contact().job_id.as_deref().unwrap_or_default();
        let token: Token = XxHash64::oneshot(0, job.as_bytes());
        let own = Host { rank: launch.rank(), name: host_name.to_owned() };
        let find = |address, ports, token| {
            Endpoint { address, ports, token }.find(&own, launch.world(), deadline)
        };
        let (held, store) = match location {
            StoreLocation::Hosted { address, ports } => on_tcp(find(address, ports, Some(token))?),
            StoreLocation::Torchrun { address, port } => on_tcp(find(address, vec![port], None)?),
            StoreLocation::Mpi => {
                let bootstrap = mpi.ok_or_else(|| {
                    CommError::invalid("this build cannot meet through MPI")
                        .with_fix("build it with the feature `mpi`, or name another store")
                })?;
                on_tcp(bootstrap(launch, &own, deadline)?)
            }
            StoreLocation::Folder(folder) => {
                let store = FolderStore::new(folder).map_err(|error| {
                    CommError::new(CommErrorKind::Store, error.to_string())
                        .with_fix("name a folder that every rank can write")
                })?;
                (Held::Folder(store.clone()), JsonStore::new(Arc::new(store), None))
            }
            StoreLocation::Given(store) => (Held::Nothing, JsonStore::new(store, None)),
        };
        Ok((Self { held, process: process::id() }, store.scoped(&format!("{token:016x}"))))
    }

    /// Adds to a timeout where this rank waited, which shows a typing error in one rank's address.
    pub(super) fn add_location(&self, error: CommError) -> CommError {
        let location = match &self.held {
            _ if error.kind() != CommErrorKind::Timeout => return error,
            Held::Tcp(store, _) => store.address.to_string(),
            Held::Folder(store) => quoted(&store.folder().to_string_lossy()),
            Held::Nothing => return error,
        };
        error.with_facts(format!("this rank waited at {location}"))
    }

    /// Refuses new connections: once all ranks have come, whoever else connects is of another job.
    pub(super) fn seal(&self) {
        if let Held::Tcp(_, Some(server)) = &self.held {
            server.seal();
        }
    }
}

fn on_tcp(Connection { store, server }: Connection) -> (Held, JsonStore) {
    let hosting_rank = store.host.as_ref().map(|host| host.rank);
    let store = Arc::new(store);
    (Held::Tcp(Arc::clone(&store), server), JsonStore::new(store, hosting_rank))
}

impl Drop for StoreGuard {
    fn drop(&mut self) {
        if self.process != process::id() {
            // In a forked child, the connection and the server's thread are the parent's.
            return std::mem::forget(std::mem::replace(&mut self.held, Held::Nothing));
        }
        match &self.held {
            Held::Tcp(store, server) => {
                store.disconnect();
                if let Some(server) = server {
                    server.close();
                }
            }
            Held::Folder(store) => store.release(),
            Held::Nothing => {}
        }
    }
}
