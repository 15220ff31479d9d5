//! A store on the network. If its connection to our own store breaks, it makes another.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use mesh::Rank;
use parking_lot::{Mutex, MutexGuard};
use util::text;

use super::{
    channel::Channel,
    wire::{self, Hello, Host, Welcome},
};
use crate::Store;

/// A request fails with `ConnectionRefused` if the store is gone for good, and with `TimedOut` if
/// it may yet answer.
pub(crate) struct TcpStore {
    link: Mutex<Link>,
    /// Where it was first reached.
    pub address: SocketAddr,
    pub server: ServerKind,
}

pub(crate) enum ServerKind {
    Torchrun,
    PyTorch,
    Ours(Host),
}

struct Link {
    channel: Option<Channel>,
    /// `None` if there will be no other connection.
    redial: Option<Redial>,
}

struct Redial {
    address: SocketAddr,
    hello: Hello,
    timeout: Duration,
}

impl TcpStore {
    /// PyTorch's store, which has answered the hello on `channel`.
    pub(super) fn of_pytorch(channel: Channel, address: SocketAddr, server: ServerKind) -> Self {
        Self { link: Mutex::new(Link { channel: Some(channel), redial: None }), address, server }
    }

    /// Our own store. Without a `channel`, the first request connects.
    pub(super) fn of_rank(
        channel: Option<Channel>,
        address: SocketAddr,
        hello: Hello,
        welcome: Welcome,
        timeout: Duration,
    ) -> Self {
        let mut lasting_address = address;
        lasting_address.set_port(welcome.port);
        let redial = Some(Redial { address: lasting_address, hello, timeout });
        let host = Host { rank: Rank(welcome.rank), name: welcome.name };
        Self { link: Mutex::new(Link { channel, redial }), address, server: ServerKind::Ours(host) }
    }

    /// This end of the connection, unless that is on loopback.
    pub fn outward_address(&self) -> Option<IpAddr> {
        let local = self.link.lock().channel.as_ref()?.socket.local_addr().ok()?;
        Some(local.ip().to_canonical()).filter(|ip| !ip.is_loopback())
    }

    pub(super) fn is_served_by(&self, server: &super::Server) -> bool {
        let link = self.link.lock();
        link.redial.as_ref().is_some_and(|redial| redial.address.port() == server.port())
            && matches!(&self.server, ServerKind::Ours(host) if host.rank == Rank(0))
    }

    /// Has our own store give up the port at which the job met, and returns when it has.
    pub fn release_port(&self) -> io::Result<()> {
        match self.server {
            ServerKind::Ours(_) => self.set(wire::RELEASE_KEY, b"1"),
            _ => Ok(()),
        }
    }

    /// Closes the connection for good, whichever threads still hold this store.
    pub fn disconnect(&self) {
        *self.link.lock() = Link { channel: None, redial: None };
    }

    fn check_size(&self, value: &[u8]) -> io::Result<()> {
        let limit = match self.server {
            ServerKind::Ours(_) => wire::MAX_VALUE_BYTES,
            _ => wire::MAX_PYTORCH_VALUE_BYTES,
        };
        if value.len() <= limit {
            return Ok(());
        }
        let problem = format!("{} takes no value over {} MiB", self.description(), limit >> 20);
        Err(io::Error::new(ErrorKind::InvalidInput, problem))
    }

    fn call<T>(&self, requests: impl Fn(&mut Channel) -> io::Result<T>) -> io::Result<T> {
        let mut link = self.link.lock();
        let mut outcome = link.call(&requests);
        if link.channel.is_none() && outcome.as_ref().is_err_and(is_broken) {
            // Every request can safely be made twice.
            outcome = link.call(&requests);
        }
        // A loop of calls must not starve the heartbeat.
        MutexGuard::unlock_fair(link);
        outcome.map_err(|error| {
            let (kind, what) = match error.kind() {
                ErrorKind::ConnectionRefused => (ErrorKind::ConnectionRefused, "is gone".into()),
                ErrorKind::InvalidData => (ErrorKind::InvalidData, error.to_string()),
                _ => (ErrorKind::TimedOut, "does not answer".to_owned()),
            };
            io::Error::new(kind, format!("{} {what}", self.description()))
        })
    }

    fn description(&self) -> String {
        let who = match &self.server {
            ServerKind::Ours(Host { rank, name }) => {
                format!("rank {rank} on {}", text::shown(name))
            }
            ServerKind::Torchrun => "torchrun".to_owned(),
            ServerKind::PyTorch => "PyTorch".to_owned(),
        };
        format!("{who}, which hosts it at {},", self.address)
    }
}

impl Link {
    fn call<T>(&mut self, requests: impl Fn(&mut Channel) -> io::Result<T>) -> io::Result<T> {
        let channel = match (&mut self.channel, &self.redial) {
            (Some(channel), _) => channel,
            (empty, Some(Redial { address, hello, timeout })) => {
                let channel = empty.insert(Channel::connect(*address, *timeout)?);
                channel.greet(hello);
                channel
            }
            (None, None) => return Err(ErrorKind::ConnectionRefused.into()),
        };
        let outcome = channel.call(requests);
        if outcome.as_ref().is_err_and(is_broken) {
            self.channel = None;
        }
        outcome
    }
}

fn is_broken(error: &io::Error) -> bool {
    !matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::InvalidData)
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.check_size(value)?;
        self.call(|channel| channel.set(key, value))
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<bool> {
        self.check_size(value)?;
        self.call(|channel| channel.set_if_absent(key, value))
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        self.call(|channel| {
            // On PyTorch's store, a peek at a missing key wakes every rank that waits for it.
            let at_once = match self.server {
                ServerKind::Ours(_) => channel.peek(key)?,
                _ if channel.has(key)? => channel.peek(key)?,
                _ => None,
            };
            match at_once {
                None if !wait.is_zero() && channel.wait_for_key(key, wait)? => channel.peek(key),
                value => Ok(value),
            }
        })
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        self.call(|channel| channel.remove(key))
    }
}
