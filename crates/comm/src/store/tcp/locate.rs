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

use mesh::{Rank, text};
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};

use super::{Host, Server, TcpStore, Token};
use crate::{CommError, CommErrorKind, error::Result, health::spawn, store::tempo};

/// How long one connection, lookup or reply may take.
const BOUND: Duration = Duration::from_secs(1);
/// How long every port may be another's before that is an error. A job that has just ended may
/// still hold one.
const SQUATTER_GRACE: Duration = Duration::from_secs(2);

/// Each address and its ports where a rank of this process has found a store.
static VISITED: Mutex<BTreeSet<(String, Vec<u16>, Rank)>> = Mutex::new(BTreeSet::new());

/// Where a store is, or is to be.
#[derive(Debug)]
pub(crate) struct Site {
    pub address: String,
    /// In order of preference.
    pub ports: Vec<u16>,
    /// `None` for torchrun's store, which no rank hosts.
    pub token: Option<Token>,
}

pub(crate) struct Found {
    pub store: TcpStore,
    pub server: Option<Server>,
}

/// Why a port gave no store.
enum Miss {
    Vacant(io::Error),
    /// Another program, or another job's store, is there.
    Taken,
}

impl Site {
    pub fn find(&self, own: &Host, world: u32, deadline: Duration) -> Result<Found> {
        let (start, visit) = (Instant::now(), (self.address.clone(), self.ports.clone(), own.rank));
        // On a second join, the job's own earlier store holds the port until its host leaves it.
        let is_back = VISITED.lock().contains(&visit);
        let grace = if is_back { deadline } else { SQUATTER_GRACE.min(deadline) };
        loop {
            let miss = match resolve(&self.address)
                .map_err(Miss::Vacant)
                .and_then(|ips| self.try_at(&ips, own, world))
            {
                Ok(found) => {
                    VISITED.lock().insert(visit);
                    return Ok(found);
                }
                Err(miss) => miss,
            };
            match miss {
                Miss::Taken if start.elapsed() >= grace => {
                    return Err(self.taken());
                }
                Miss::Vacant(error) if start.elapsed() >= deadline => {
                    return Err(self.vacant(&error, deadline));
                }
                _ => thread::sleep((start.elapsed() / 4).clamp(BOUND / 200, BOUND / 5)),
            }
        }
    }

    /// Every port is tried for a running store before any is bound, so that ranks end at one store
    /// even if a better port has come free since.
    fn try_at(&self, ips: &[IpAddr], own: &Host, world: u32) -> std::result::Result<Found, Miss> {
        let (mut vacant, mut miss) = (Vec::new(), Miss::Taken);
        for &port in &self.ports {
            match self.connect(ips, port, world) {
                Ok(store) => return Ok(Found { store, server: None }),
                Err(Miss::Taken) => {}
                // The host is out of reach, whatever the port.
                Err(Miss::Vacant(error)) if error.kind() == ErrorKind::TimedOut => {
                    return Err(Miss::Vacant(error));
                }
                Err(vacancy) => {
                    miss = vacancy;
                    vacant.push(port);
                }
            }
        }
        let local = ips.iter().copied().find(|&ip| UdpSocket::bind((ip, 0)).is_ok());
        let (Some(token), Some(local)) = (self.token, local) else { return Err(miss) };
        for port in vacant {
            let server = match listen(SocketAddr::new(self.bound_to(local), port)) {
                Ok(listener) => {
                    Some(Server::start(listener, token, own, world).map_err(Miss::Vacant)?)
                }
                // Most likely a neighbour was quicker.
                Err(error) if error.kind() == ErrorKind::AddrInUse => None,
                Err(error) => return Err(Miss::Vacant(error)),
            };
            match (self.connect(ips, port, world), server) {
                (Ok(store), server) => return Ok(Found { store, server }),
                (Err(_), server) => server.inspect(Server::close),
            };
        }
        Err(Miss::Taken)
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
    ) -> std::result::Result<TcpStore, Miss> {
        let mut failure = io::Error::other("the name has no address");
        for &ip in ips {
            match TcpStream::connect_timeout(&SocketAddr::new(ip, port), BOUND) {
                // With nobody listening, the kernel can connect a socket to itself.
                Ok(socket) if socket.local_addr().ok() == socket.peer_addr().ok() => {}
                Ok(socket) => {
                    return TcpStore::over(socket, self.token, BOUND * tempo(world))
                        .map_err(|_| Miss::Taken);
                }
                Err(error) => failure = error,
            }
        }
        Err(Miss::Vacant(failure))
    }

    fn place(&self) -> String {
        let ports: Vec<_> = self.ports.iter().map(u16::to_string).collect();
        format!("port {} of {}", ports.join(" or "), text::shown(&self.address))
    }

    fn taken(&self) -> CommError {
        let message = format!(
            "{} belongs to another job or program, or to a store of this job that hangs or already has all its ranks; start each rank once, and give each job a port of its own",
            self.place()
        );
        CommError::new(CommErrorKind::Store, message)
    }

    fn vacant(&self, error: &io::Error, deadline: Duration) -> CommError {
        let fix = match self.token {
            Some(_) => {
                "the first rank on that host opens it, so check that one started there and that the port is open, or set MASTER_ADDR to a host that runs a rank"
            }
            None => {
                "torchrun should hold it there, so check that its agent runs and that the port is open"
            }
        };
        let message =
            format!("no store was at {} within {deadline:?} ({error}); {fix}", self.place());
        CommError::new(CommErrorKind::Store, message)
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
    let ((sender, receiver), name) = (mpsc::channel(), address.to_owned());
    spawn("meshplan-resolver", move || _ = sender.send((name, 0).to_socket_addrs()))
        .map_err(io::Error::other)?;
    let found = receiver
        .recv_timeout(2 * BOUND)
        .map_err(|_| io::Error::other("the name server is slow"))?;
    Ok(found?.map(|address| address.ip()).collect())
}

/// IPv6's wildcard, which takes IPv4 too, where the machine has IPv6.
pub(crate) fn any_address() -> IpAddr {
    let both = IpAddr::from(Ipv6Addr::UNSPECIFIED);
    if UdpSocket::bind((both, 0)).is_ok() { both } else { Ipv4Addr::UNSPECIFIED.into() }
}

pub(crate) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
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
