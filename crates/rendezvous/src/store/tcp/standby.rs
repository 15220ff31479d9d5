//! A store that a rank keeps ready for a regrouping, and how the other ranks reach it.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use mesh::Rank;
use serde::{Deserialize, Serialize};

use super::{
    Host, Server, TcpStore, Token, any_address,
    wire::{Hello, Welcome},
};
use crate::{RELEASE, timing::timeout_scale};

/// Short, since a regrouping should not dwell on a store that is frozen. A request that times out
/// is only repeated.
const TIMEOUT: Duration = Duration::from_millis(250);

/// Where a standby store is.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StandbyAddress {
    /// `None` on the host of the job's first store, which each rank knows by an address of its own.
    ip: Option<IpAddr>,
    port: u16,
    token: Token,
    rank: u32,
    name: String,
}

impl StandbyAddress {
    /// Starts a store at the address from which this rank reaches the job's `first` store.
    /// `is_on_loopback` says that all ranks reach that one there.
    pub(crate) fn start(
        first: &TcpStore,
        is_on_loopback: bool,
        own: &Host,
        world: u32,
    ) -> io::Result<(Server, Self)> {
        let ip = first.outward_address();
        let fallback = if is_on_loopback { first.address.ip() } else { any_address() };
        let token = getrandom::u64().map_err(io::Error::other)?;
        let server = Server::start(ip.unwrap_or(fallback), None, token, own, world)?;
        let (port, rank, name) = (server.port(), own.rank.0, own.name.clone());
        Ok((server, Self { ip, port, token, rank, name }))
    }

    /// A client that connects at its first request.
    pub(crate) fn client(&self, first: &TcpStore, own: Rank, world: u32) -> TcpStore {
        let Self { ip, port, token, rank, name } = self.clone();
        let address = SocketAddr::new(ip.unwrap_or(first.address.ip()), port);
        // The job has met, so each rank is one process.
        let hello = Hello { token, rank: own.0, client: own.0.into() };
        let welcome = Welcome { release: RELEASE.to_owned(), rank, name, port };
        TcpStore::of_rank(None, address, hello, welcome, TIMEOUT * timeout_scale(world))
    }
}
