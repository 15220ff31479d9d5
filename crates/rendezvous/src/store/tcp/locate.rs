//! Finds the job's store, and hosts it if this rank is the first on the machine that should.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind},
    net::{
        IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket,
    },
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use mesh::Rank;
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use util::text;

use super::{Host, Server, TcpStore, Token};
use crate::{BuildError, CommError, CommErrorKind, Result, spawn, store::timeout_scale};

/// How long one connection, lookup or reply may take.
const TIMEOUT: Duration = Duration::from_secs(1);
/// How long every port may be another's before that is an error. A job that has just ended may
/// still hold one.
const PORT_IN_USE_GRACE: Duration = Duration::from_secs(2);

/// Each address and its ports where a rank of this process has found a store.
static USED_BEFORE: Mutex<BTreeSet<(String, Vec<u16>, Rank)>> = Mutex::new(BTreeSet::new());

/// Where a store is, or is to be.
#[derive(Debug)]
pub struct Endpoint {
    /// A host name or an IP address.
    pub address: String,
    /// In order of preference.
    pub ports: Vec<u16>,
    /// `None` for torchrun's store, which no rank hosts.
    pub token: Option<Token>,
}

/// A connection to a store.
pub struct Connection {
    pub(crate) store: TcpStore,
    /// The store itself, on the rank that hosts it.
    pub server: Option<Server>,
}

/// Why a port gave no store.
enum NoStore {
    Unreachable(io::Error),
    /// Another program, or another job's store, is there.
    PortInUse,
}

impl Endpoint {
    /// Connects within `deadline`. If this rank has to start the store, it does so as `own`.
    pub fn find(&self, own: &Host, world: u32, deadline: Duration) -> Result<Connection> {
        let start = Instant::now();
        let endpoint = (self.address.clone(), self.ports.clone(), own.rank);
        // On a second join, the job's own earlier store holds the port until its host leaves it.
        let is_second_join = USED_BEFORE.lock().contains(&endpoint);
        let grace = if is_second_join { deadline } else { PORT_IN_USE_GRACE.min(deadline) };
        loop {
            let no_store = match resolve(&self.address)
                .map_err(NoStore::Unreachable)
                .and_then(|ips| self.try_at(&ips, own, world))
            {
                Ok(found) => {
                    USED_BEFORE.lock().insert(endpoint);
                    return Ok(found);
                }
                Err(no_store) => no_store,
            };
            match no_store {
                NoStore::PortInUse if start.elapsed() >= grace => {
                    return Err(self.port_in_use());
                }
                NoStore::Unreachable(error) if start.elapsed() >= deadline => {
                    return Err(self.unreachable(&error, deadline));
                }
                _ => thread::sleep((start.elapsed() / 4).clamp(TIMEOUT / 200, TIMEOUT / 5)),
            }
        }
    }

    /// Every port is tried for a running store before any is bound, so that ranks end at one store
    /// even if a better port has come free since.
    fn try_at(
        &self,
        ips: &[IpAddr],
        own: &Host,
        world: u32,
    ) -> std::result::Result<Connection, NoStore> {
        let mut free_ports = Vec::new();
        let mut no_store = NoStore::PortInUse;
        for &port in &self.ports {
            match self.connect(ips, port, world) {
                Ok(store) => return Ok(Connection { store, server: None }),
                Err(NoStore::PortInUse) => {}
                // The host is out of reach, whatever the port.
                Err(NoStore::Unreachable(error)) if error.kind() == ErrorKind::TimedOut => {
                    return Err(NoStore::Unreachable(error));
                }
                Err(unreachable) => {
                    no_store = unreachable;
                    free_ports.push(port);
                }
            }
        }
        let local = ips.iter().copied().find(|&ip| UdpSocket::bind((ip, 0)).is_ok());
        let (Some(token), Some(local)) = (self.token, local) else { return Err(no_store) };
        for port in free_ports {
            let server = match listen(SocketAddr::new(self.bound_to(local), port)) {
                Ok(listener) => {
                    Some(Server::start(listener, token, own, world).map_err(NoStore::Unreachable)?)
                }
                // Most likely a neighbour was quicker.
                Err(error) if error.kind() == ErrorKind::AddrInUse => None,
                Err(error) => return Err(NoStore::Unreachable(error)),
            };
            match (self.connect(ips, port, world), server) {
                (Ok(store), server) => return Ok(Connection { store, server }),
                (Err(_), server) => server.inspect(Server::close),
            };
        }
        Err(NoStore::PortInUse)
    }

    /// A host name can mean another address to other nodes (Debian gives its own as 127.0.1.1), so
    /// it is served on all of them.
    fn bound_to(&self, local: IpAddr) -> IpAddr {
        if self.address == "localhost" || self.address.parse::<IpAddr>().is_ok() {
            return local;
        }
        any_address()
    }

    fn connect(
        &self,
        ips: &[IpAddr],
        port: u16,
        world: u32,
    ) -> std::result::Result<TcpStore, NoStore> {
        let mut failure = io::Error::other("the name has no address");
        for &ip in ips {
            match TcpStream::connect_timeout(&SocketAddr::new(ip, port), TIMEOUT) {
                // With nobody listening, the kernel can connect a socket to itself.
                Ok(socket) if socket.local_addr().ok() == socket.peer_addr().ok() => {}
                Ok(socket) => {
                    return TcpStore::over(socket, self.token, TIMEOUT * timeout_scale(world))
                        .map_err(|_| NoStore::PortInUse);
                }
                Err(error) => failure = error,
            }
        }
        Err(NoStore::Unreachable(failure))
    }

    fn description(&self) -> String {
        let ports: Vec<_> = self.ports.iter().map(u16::to_string).collect();
        format!("port {} of {}", ports.join(" or "), text::shown(&self.address))
    }

    fn port_in_use(&self) -> CommError {
        let cause = format!(
            "{} belongs to another job or program, or to a store of this job that hangs or already has all its ranks",
            self.description()
        );
        let fix = "start each rank once, and give each job a port of its own";
        CommError::new(CommErrorKind::Store, cause).with_fix(fix)
    }

    fn unreachable(&self, error: &io::Error, deadline: Duration) -> CommError {
        let fix = match self.token {
            Some(_) => {
                "the first rank on that host opens it, so check that one started there and that the port is open, or set MASTER_ADDR to a host that runs a rank"
            }
            None => {
                "torchrun should hold it there, so check that its agent runs and that the port is open"
            }
        };
        let cause = format!("no store was at {} within {deadline:?} ({error})", self.description());

        CommError::new(CommErrorKind::Store, cause).with_fix(fix)
    }
}

/// A name server that does not answer must not outlast the deadline, so a thread asks it.
pub(crate) fn resolve(address: &str) -> io::Result<Vec<IpAddr>> {
    if let Ok(ip) = address.parse() {
        return Ok(vec![ip]);
    }
    if address == "localhost" {
        return Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
    }
    let (sender, receiver) = mpsc::channel();
    let name = address.to_owned();
    spawn("meshplan-resolver", move || _ = sender.send((name, 0).to_socket_addrs()))
        .map_err(io::Error::other)?;
    let found = receiver
        .recv_timeout(2 * TIMEOUT)
        .map_err(|_| io::Error::other("the name server is slow"))?;
    Ok(found?.map(|address| address.ip()).collect())
}

/// IPv6's wildcard, which takes IPv4 too, where the machine has IPv6.
pub fn any_address() -> IpAddr {
    let both = IpAddr::from(Ipv6Addr::UNSPECIFIED);
    if UdpSocket::bind((both, 0)).is_ok() { both } else { Ipv4Addr::UNSPECIFIED.into() }
}

/// A listener with room for every rank to connect at once.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.ip() == Ipv6Addr::UNSPECIFIED {
        socket.set_only_v6(false)?;
    }
    // Windows would let this take over a live listener.
    socket.set_reuse_address(cfg!(unix))?;
    socket.bind(&address.into())?;
    // All ranks connect at once. The kernel lowers this to its own limit.
    socket.listen(i32::from(u16::MAX))?;
    Ok(socket.into())
}
