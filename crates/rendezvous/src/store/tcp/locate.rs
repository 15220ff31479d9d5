//! Finds the job's store, and hosts it if this rank is the first on the machine that should.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use mesh::Rank;
use util::text;

use super::{
    Host, Server, ServerKind, TcpStore, Token,
    channel::Channel,
    wire::{Hello, Welcome},
};
use crate::{
    BuildError, CommError, CommErrorKind, DEFAULT_HEARTBEAT_LIMIT, Interrupt, RELEASE, Result,
    exchange::other_release, spawn, timing::timeout_scale,
};

/// How long one connection, lookup or reply may take.
const TIMEOUT: Duration = Duration::from_secs(1);
/// How long every port may be another's before that is an error. A job that is just meeting may
/// hold one.
const PORT_IN_USE_GRACE: Duration = Duration::from_secs(2);
/// How long rank 0 waits for a store at an address that is not its own, before it tries whether
/// that address is forwarded to it.
const FORWARDING_GRACE: Duration = Duration::from_secs(2);

/// Where a store is, or is to be.
#[derive(Debug)]
pub struct Endpoint {
    /// A host name or an IP address.
    pub address: String,
    /// In order of preference.
    pub ports: Vec<u16>,
    /// `None` for torchrun's store, which no rank hosts.
    pub token: Option<Token>,
    /// It ends the search.
    pub interrupt: Interrupt,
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
    /// The port is in use, but the store may yet appear there.
    NotYet,
    /// This job's store is there, but this rank cannot use it.
    Refused(CommError),
}

type Found<T> = std::result::Result<T, NoStore>;

/// One rank's search for the store.
struct Search<'a> {
    endpoint: &'a Endpoint,
    own: &'a Host,
    world: u32,
    hello: Hello,
    start: Instant,
    deadline: Duration,
    /// A store that rank 0 has opened in case the address is forwarded to it.
    provisional: Option<Server>,
}

impl Endpoint {
    /// Connects within `deadline`. If this rank has to start the store, it does so as `own`.
    pub fn find(&self, own: &Host, world: u32, deadline: Duration) -> Result<Connection> {
        let client = getrandom::u64()
            .map_err(|error| CommError::unavailable(format!("no random numbers: {error}")))?;
        let hello = Hello { token: self.token.unwrap_or_default(), rank: own.rank.0, client };
        let start = Instant::now();
        let mut search =
            Search { endpoint: self, own, world, hello, start, deadline, provisional: None };
        let mut found = search.run();
        match (&mut found, search.provisional) {
            (Ok(Connection { store, server: slot @ None }), Some(server))
                if store.is_served_by(&server) =>
            {
                *slot = Some(server);
            }
            (_, Some(server)) => server.close(),
            (_, None) => {}
        }
        found
    }

    /// Whether the address is one at which only this machine's processes meet.
    pub(crate) fn is_loopback(&self) -> bool {
        self.address == "localhost" || self.address.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// A host name can mean another address to other nodes (Debian gives its own as 127.0.1.1), so
    /// it is served on all of them.
    fn bound_to(&self, local: IpAddr) -> IpAddr {
        if self.address == "localhost" || self.address.parse::<IpAddr>().is_ok() {
            return local;
        }
        any_address()
    }

    fn description(&self) -> String {
        let ports: Vec<_> = self.ports.iter().map(u16::to_string).collect();
        format!("port {} of {}", ports.join(" or "), text::shown(&self.address))
    }

    fn port_in_use(&self) -> CommError {
        let cause = format!(
            "{} belongs to another job or program, or to a store of this job that hangs",
            self.description()
        );
        let fix = "give each job a port of its own";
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

impl Search<'_> {
    fn run(&mut self) -> Result<Connection> {
        let (endpoint, deadline) = (self.endpoint, self.deadline);
        let mut in_use_since = None;
        loop {
            if let Some(interrupted) = endpoint.interrupt.0.get() {
                return Err(interrupted.clone());
            }
            let ips = resolve(&endpoint.address).map_err(NoStore::Unreachable);
            let no_store = match ips.and_then(|ips| self.try_at(&ips)) {
                Ok(found) => return Ok(found),
                Err(no_store) => no_store,
            };
            let waited = self.start.elapsed();
            let is_in_use = matches!(no_store, NoStore::PortInUse);
            in_use_since = in_use_since.or(Some(waited)).filter(|_| is_in_use);
            let stays_in_use =
                in_use_since.is_some_and(|since| waited - since >= PORT_IN_USE_GRACE);
            match no_store {
                NoStore::Refused(error) => return Err(error),
                NoStore::Unreachable(error) if waited >= deadline => {
                    return Err(endpoint.unreachable(&error, deadline));
                }
                _ if stays_in_use || waited >= deadline => return Err(endpoint.port_in_use()),
                _ => thread::sleep((waited / 4).clamp(TIMEOUT / 200, TIMEOUT / 5)),
            }
        }
    }

    fn try_at(&mut self, ips: &[IpAddr]) -> Found<Connection> {
        let no_store = match self.scan(ips) {
            Ok(store) => return Ok(Connection { store, server: None }),
            Err(no_store) => no_store,
        };
        let local = ips.iter().copied().find(|&ip| UdpSocket::bind((ip, 0)).is_ok());
        let (token, local) = match (no_store, self.endpoint.token, local) {
            (NoStore::Unreachable(_), Some(token), Some(local)) => (token, local),
            (unreachable @ NoStore::Unreachable(_), Some(token), None) => {
                self.host_provisionally(token);
                return Err(unreachable);
            }
            // A proxy also takes connections and hangs up, until there is a store behind it.
            (NoStore::PortInUse, Some(token), None) => {
                self.host_provisionally(token);
                return Err(NoStore::NotYet);
            }
            (no_store, ..) => return Err(no_store),
        };
        // A port can come free at any time, so two ranks that chose at once could choose differently.
        let _lock = lock_choice_of_port(token, &self.endpoint.ports)?;
        match self.scan(ips) {
            Ok(store) => return Ok(Connection { store, server: None }),
            Err(refused @ NoStore::Refused(_)) => return Err(refused),
            Err(_) => {}
        }
        for &port in &self.endpoint.ports {
            let ip = self.endpoint.bound_to(local);
            let server = match Server::start(ip, Some(port), token, self.own, self.world) {
                Ok(server) => server,
                Err(error) if error.kind() == ErrorKind::AddrInUse => continue,
                Err(error) => return Err(NoStore::Unreachable(error)),
            };
            return match self.connect(ips, port) {
                Ok(store) => Ok(Connection { store, server: Some(server) }),
                Err(no_store) => {
                    server.close();
                    Err(no_store)
                }
            };
        }
        Err(NoStore::PortInUse)
    }

    /// No rank can bind a Kubernetes ClusterIP or the outer address of a NAT. PyTorch's rank 0
    /// listens whatever the address, so such an address leads to rank 0.
    fn host_provisionally(&mut self, token: Token) {
        let is_due = self.own.rank == Rank(0) && self.start.elapsed() >= FORWARDING_GRACE;
        if is_due && self.provisional.is_none() {
            let port = self.endpoint.ports.first().copied();
            self.provisional = Server::start(any_address(), port, token, self.own, self.world).ok();
        }
    }

    /// Looks for a running store at every port, since a better one may have come free since it opened.
    fn scan(&self, ips: &[IpAddr]) -> Found<TcpStore> {
        let mut no_store = NoStore::PortInUse;
        for &port in &self.endpoint.ports {
            match self.connect(ips, port) {
                Err(NoStore::PortInUse) => {}
                // After a timeout the host is out of reach, whatever the port.
                Err(NoStore::Unreachable(error)) if error.kind() != ErrorKind::TimedOut => {
                    no_store = NoStore::Unreachable(error);
                }
                other => return other,
            }
        }
        Err(no_store)
    }

    fn connect(&self, ips: &[IpAddr], port: u16) -> Found<TcpStore> {
        let mut failure = io::Error::other("the name has no address");
        for address in ips.iter().map(|&ip| SocketAddr::new(ip, port)) {
            match Channel::connect(address, self.reply_timeout()) {
                Ok(channel) => return self.greet(channel, address),
                Err(error) => failure = error,
            }
        }
        Err(NoStore::Unreachable(failure))
    }

    fn greet(&self, mut channel: Channel, address: SocketAddr) -> Found<TcpStore> {
        // A store that is only slow must not be taken for another program, or the job gets two.
        let left = self.deadline.saturating_sub(self.start.elapsed());
        channel.greet(&self.hello);
        let answer = match channel.welcome(left.clamp(TIMEOUT, DEFAULT_HEARTBEAT_LIMIT)) {
            Ok(answer) => answer,
            Err(error) if error.kind() == ErrorKind::TimedOut => return Err(NoStore::PortInUse),
            Err(_) => return Err(self.ask_for_first_release(address)),
        };
        if answer == self.hello.text() {
            return match self.endpoint {
                Endpoint { token: None, .. } => Ok(ServerKind::Torchrun),
                // It may be another job's, so it is used only where there is no other port.
                Endpoint { ports, .. } if ports.len() == 1 => Ok(ServerKind::PyTorch),
                _ => Err(NoStore::PortInUse),
            }
            .map(|server| TcpStore::of_pytorch(channel, address, server));
        }
        let welcome: Welcome = serde_json::from_slice(&answer).map_err(|_| NoStore::PortInUse)?;
        if welcome.release != RELEASE {
            let (rank, release) = (Rank(welcome.rank), Some(&*welcome.release));
            return Err(NoStore::Refused(other_release(rank, Some(&welcome.name), release)));
        }
        let (hello, timeout) = (self.hello.clone(), self.reply_timeout());
        Ok(TcpStore::of_rank(Some(channel), address, hello, welcome, timeout))
    }

    /// The first release's store hangs up on our hello, as any other program might.
    fn ask_for_first_release(&self, address: SocketAddr) -> NoStore {
        let channel = Channel::connect(address, self.reply_timeout());
        let Ok(mut channel) = channel else { return NoStore::PortInUse };
        match channel.greet_first_release(self.hello.token) {
            Ok(host) if channel.answers_as_first_release() => {
                NoStore::Refused(other_release(host.rank, Some(&host.name), None))
            }
            _ => NoStore::PortInUse,
        }
    }

    fn reply_timeout(&self) -> Duration {
        TIMEOUT * timeout_scale(self.world)
    }
}

/// A lock for all processes of this network namespace, which a killed one gives up too.
#[cfg(target_os = "linux")]
fn lock_choice_of_port(token: Token, ports: &[u16]) -> Found<Option<impl Sized + use<>>> {
    use std::os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    };
    let name = SocketAddr::from_abstract_name(format!("meshplan {token:016x} {ports:?}"));
    match name.and_then(|name| UnixDatagram::bind_addr(&name)) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => Err(NoStore::NotYet),
        lock => Ok(lock.ok()),
    }
}

#[cfg(not(target_os = "linux"))]
fn lock_choice_of_port(_: Token, _: &[u16]) -> Found<Option<()>> {
    Ok(None)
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
