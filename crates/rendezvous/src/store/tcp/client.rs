//! One connection to a store on the network.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use util::text;

use super::wire::{self, Host, ParseError, Reader, Token};
use crate::Store;

/// No value that meshplan stores, so comparing with it reads a key and changes nothing. Unlike
/// GET, that is safe on a key that is missing or has just been removed.
const ABSENT: &[u8] = b"\0";
/// How long a call waits for earlier replies once the store has stalled.
const STALLED_WAIT: Duration = Duration::from_millis(20);
/// Removals do not wait for their replies, up to this many.
const MAX_PENDING_REPLIES: usize = 256;

pub(crate) struct TcpStore {
    channel: Mutex<Channel>,
    /// For disconnecting while another thread uses the channel.
    socket: TcpStream,
    description: String,
    pub address: SocketAddr,
    pub host: Option<Host>,
}

/// A late reply leaves the connection usable: it stays pending, and the next call skips it.
struct Channel {
    socket: TcpStream,
    unsent: VecDeque<u8>,
    received: Vec<u8>,
    /// Replies that nobody waits for.
    pending: VecDeque<Reply>,
    stalled: bool,
    reply_timeout: Duration,
}

#[derive(Clone, Copy)]
enum Reply {
    Value,
    Count,
    Cancelled,
}

impl Reply {
    fn read(self, reader: &mut Reader<'_>) -> Result<Vec<u8>, ParseError> {
        match self {
            Self::Value => return reader.string(wire::MAX_VALUE_BYTES).map(<[u8]>::to_vec),
            Self::Count => _ = reader.number()?,
            Self::Cancelled => while reader.byte()? != wire::CANCELLED {},
        }
        Ok(Vec::new())
    }
}

impl TcpStore {
    /// Shakes hands with our own store using `token`, or with PyTorch's if there is none.
    /// `reply_timeout` limits each reply.
    pub fn over(
        socket: TcpStream,
        token: Option<Token>,
        reply_timeout: Duration,
    ) -> io::Result<Self> {
        let address = socket.peer_addr()?;
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(reply_timeout))?;
        let mut channel = Channel {
            socket: socket.try_clone()?,
            unsent: token.map_or_else(wire::torch_handshake, wire::handshake).into(),
            received: Vec::new(),
            pending: VecDeque::new(),
            stalled: false,
            reply_timeout,
        };
        channel.flush()?;
        let host = token
            .map(|_| channel.receive(2 * reply_timeout, |reader| reader.handshake_reply()))
            .transpose()?;
        let description = match &host {
            Some(Host { rank, name }) => {
                format!("rank {rank} on {}, which hosts it at {address},", text::shown(name))
            }
            None => format!("torchrun, which hosts it at {address},"),
        };
        Ok(Self { channel: Mutex::new(channel), socket, description, address, host })
    }

    pub fn disconnect(&self) {
        // Only the sending half, so that what was posted still arrives.
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    fn call<T>(&self, call: impl FnOnce(&mut Channel) -> io::Result<T>) -> io::Result<T> {
        let mut channel = self.channel.lock();
        let outcome = channel.catch_up().and_then(|()| call(&mut channel));
        channel.stalled = outcome.is_err();
        // A loop of calls must not starve the heartbeat.
        parking_lot::MutexGuard::unlock_fair(channel);
        outcome.map_err(|error| {
            let (kind, what) = match error.kind() {
                ErrorKind::TimedOut | ErrorKind::WouldBlock => {
                    (ErrorKind::TimedOut, "does not answer".to_owned())
                }
                kind @ (ErrorKind::InvalidData | ErrorKind::InvalidInput) => {
                    (kind, error.to_string())
                }
                kind => (kind, "is gone".to_owned()),
            };
            io::Error::new(kind, format!("{} {what}", self.description))
        })
    }
}

impl Channel {
    fn send(&mut self, opcode: u8, key: &str, values: &[&[u8]]) -> io::Result<()> {
        if values.iter().any(|value| value.len() > wire::MAX_VALUE_BYTES) {
            return Err(io::Error::new(ErrorKind::InvalidInput, "takes no value over 16 MiB"));
        }
        let mut request = vec![opcode];
        if opcode == wire::WAIT {
            request.extend(1_u64.to_ne_bytes());
        }
        wire::put(&mut request, format!("/{key}").as_bytes());
        values.iter().for_each(|value| wire::put(&mut request, value));
        self.unsent.extend(request);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            match self.socket.write(self.unsent.make_contiguous()) {
                Ok(sent) => _ = self.unsent.drain(..sent),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn receive<T>(
        &mut self,
        wait: Duration,
        parse: impl Fn(&mut Reader<'_>) -> Result<T, ParseError>,
    ) -> io::Result<T> {
        let start = Instant::now();
        let mut chunk = [0; 8192];
        loop {
            let mut reader = Reader(&self.received);
            match parse(&mut reader) {
                Ok(value) => {
                    let used = self.received.len() - reader.0.len();
                    self.received.drain(..used);
                    return Ok(value);
                }
                Err(ParseError::Partial) => {}
                Err(malformed) => return Err(malformed.into()),
            }
            // A process that was itself held up still looks once at what has arrived.
            let left = wait.saturating_sub(start.elapsed()).max(Duration::from_millis(1));
            self.socket.set_read_timeout(Some(left))?;
            match self.socket.read(&mut chunk) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(len) => self.received.extend(&chunk[..len]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Err(ErrorKind::TimedOut.into());
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Sends what is unsent, and returns the last of the replies that are pending.
    fn read_pending(&mut self) -> io::Result<Vec<u8>> {
        self.flush()?;
        let wait = if self.stalled { STALLED_WAIT } else { self.reply_timeout };
        let mut last = Vec::new();
        while let Some(&reply) = self.pending.front() {
            last = self.receive(wait, |reader| reply.read(reader))?;
            self.pending.pop_front();
        }
        self.stalled = false;
        Ok(last)
    }

    /// Reads the pending replies if the store has stalled, or if there are too many.
    fn catch_up(&mut self) -> io::Result<()> {
        if self.stalled || self.pending.len() >= MAX_PENDING_REPLIES {
            self.read_pending()?;
        }
        Ok(())
    }

    fn request(&mut self, reply: Reply) -> io::Result<Vec<u8>> {
        self.pending.push_back(reply);
        self.read_pending()
    }

    fn peek(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.send(wire::COMPARE_SET, key, &[ABSENT, ABSENT])?;
        Ok(Some(self.request(Reply::Value)?).filter(|value| value != ABSENT))
    }

    /// Whether `key` appears within `wait`. No reply may be pending.
    fn wait_for_key(&mut self, key: &str, wait: Duration) -> io::Result<bool> {
        self.send(wire::WAIT, key, &[])?;
        match self
            .flush()
            .and_then(|()| self.receive(wait, |reader| reader.literal(&[wire::READY])))
        {
            Ok(()) => Ok(true),
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock) => {
                self.unsent.push_back(wire::CANCEL_WAIT);
                self.request(Reply::Cancelled).map(|_| false)
            }
            Err(error) => Err(error),
        }
    }
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.call(|channel| channel.send(wire::SET, key, &[value]).and_then(|()| channel.flush()))
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<bool> {
        self.call(|channel| {
            channel.send(wire::COMPARE_SET, key, &[b"", value])?;
            Ok(channel.request(Reply::Value)? == value)
        })
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        self.call(|channel| match channel.peek(key)? {
            None if !wait.is_zero() && channel.wait_for_key(key, wait)? => channel.peek(key),
            value => Ok(value),
        })
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        self.call(|channel| {
            channel.send(wire::DELETE, key, &[])?;
            channel.pending.push_back(Reply::Count);
            channel.flush()
        })
    }
}
