//! Meeting through MPI: rank 0 opens a store on a free port, and broadcasts where it is. All else
//! goes through that store, which keeps working when a rank dies and MPI does not.

use std::{
    net::Ipv4Addr,
    sync::mpsc,
    time::{Duration, Instant},
};

use launch::Launch;
use mesh::Rank;
use mpi::traits::{Communicator, Root};
use rendezvous::{
    spawn,
    tcp::{Connection, Endpoint, Host, Server, Token, any_address},
};

use super::runtime::{self, MpiGuard};
use crate::{CommError, CommErrorKind, error::BuildError, error::Result};
use util::{key, message};

/// The store's host, port and token.
type StoreAddress = (String, u16, Token);

pub(crate) fn bootstrap(launch: &Launch, own: &Host, deadline: Duration) -> Result<Connection> {
    let start = Instant::now();
    let (sender, receiver) = mpsc::channel();
    let host = own.clone();
    let world = launch.world();
    let one_node = launch.contact().one_node;
    spawn("meshplan-mpi-join", move || _ = sender.send(announce(&host, world, one_node)))?;
    let announced = runtime::receive(&receiver, deadline, || Ok(()))?.ok_or_else(|| {
        let cause = format!(
            "not all {world} ranks initialised MPI within {deadline:?}, and MPI does not say which"
        );
        let fix =
            message!("export MASTER_ADDR to have them named, or raise {}", key("join_deadline"));
        CommError::new(CommErrorKind::Timeout, cause).with_fix(fix)
    });
    let ((address, port, token), server) = announced??;
    let endpoint =
        Endpoint { address, ports: vec![port], token: Some(token), interrupt: Default::default() };
    let mut connection = endpoint.find(own, world, deadline.saturating_sub(start.elapsed()));
    match (&mut connection, server) {
        (Ok(connection), Some(server)) => connection.server = Some(server),
        (Err(_), Some(server)) => server.close(),
        (_, None) => {}
    }
    connection
}

fn announce(own: &Host, world: u32, one_node: bool) -> Result<(StoreAddress, Option<Server>)> {
    let guard = MpiGuard::take(own.rank, world)?;
    let mut bytes = [b' '; 2048];
    let mut server = None;
    if own.rank == Rank(0) {
        let store_address = host(own, world, one_node).map(|(store_address, started)| {
            server = Some(started);
            store_address
        });
        let _ = serde_json::to_writer(&mut bytes[..], &store_address);
    }
    guard.world().process_at_rank(0).broadcast_into(&mut bytes[..]);
    let store_address: Result<StoreAddress> = serde_json::from_slice(&bytes).map_err(|error| {
        CommError::new(CommErrorKind::Store, format!("rank 0 sent no address: {error}"))
    })?;
    Ok((store_address?, server))
}

fn host(own: &Host, world: u32, one_node: bool) -> Result<(StoreAddress, Server)> {
    let started = || {
        let (ip, name) = if one_node {
            (Ipv4Addr::LOCALHOST.into(), "localhost")
        } else {
            (any_address(), &*own.name)
        };
        let token = getrandom::u64().map_err(std::io::Error::other)?;
        let server = Server::start(ip, None, token, own, world)?;
        Ok::<_, std::io::Error>(((name.to_owned(), server.port(), token), server))
    };
    started().map_err(|error| {
        let cause = format!("rank 0 cannot open a store: {error}");
        let fix = "name a shared folder in MESHPLAN_STORE";
        CommError::new(CommErrorKind::Store, cause).with_fix(fix)
    })
}
