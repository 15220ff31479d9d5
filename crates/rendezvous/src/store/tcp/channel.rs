//! Requests and replies on one socket.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use super::wire::{self, Hello, ParseError, Reader};
use crate::DEFAULT_HEARTBEAT_LIMIT;

/// No value that meshplan stores, so comparing with it reads a key and changes nothing. Unlike
/// GET, that is safe on a key that is missing or has just been removed.
const ABSENT: &[u8] = b"\0";
/// How long a call waits for earlier replies once the store has stalled.
const STALLED_WAIT: Duration = Duration::from_millis(20);

/// A late reply leaves the connection usable: it stays pending, and the next call skips it.
pub(super) struct Channel {
    pub socket: TcpStream,
    unsent: VecDeque<u8>,
    received: Vec<u8>,
    pending: VecDeque<Reply>,
    /// When the call began whose replies are overdue.
    stalled_since: Option<Instant>,
    usual_timeout: Duration,
    /// Longer than the usual one while the store is slow, or no repeated request would ever end.
    reply_timeout: Duration,
}

#[derive(Clone, Copy)]
enum Reply {
    Welcome,
    Value,
    Status,
    Count,
    Cancelled,
}

impl Reply {
    fn read(self, reader: &mut Reader<'_>) -> Result<Vec<u8>, ParseError> {
        let bytes = match self {
            Self::Welcome => reader.string(wire::MAX_WELCOME_BYTES)?,
            Self::Value => reader.string(wire::MAX_VALUE_BYTES)?,
            Self::Status => reader.bytes(1)?,
            Self::Count => reader.bytes(8)?,
            Self::Cancelled => {
                while reader.byte()? != wire::CANCELLED {}
                &[]
            }
        };
        Ok(bytes.to_vec())
    }
}

impl Channel {
    /// `timeout` limits the connecting, and each reply.
    pub fn connect(address: SocketAddr, timeout: Duration) -> io::Result<Self> {
        let socket = TcpStream::connect_timeout(&address, timeout)?;
        // With nobody listening, the kernel can connect a socket to itself.
        if socket.local_addr()? == address {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(timeout))?;
        Ok(Self {
            socket,
            unsent: VecDeque::new(),
            received: Vec::new(),
            pending: VecDeque::new(),
            stalled_since: None,
            usual_timeout: timeout,
            reply_timeout: timeout,
        })
    }

    /// Requests may follow at once. They are sent together with it.
    pub fn greet(&mut self, hello: &Hello) {
        self.unsent.extend(hello.to_bytes());
        self.pending.push_back(Reply::Welcome);
    }

    /// The answer to the hello, if it comes within `wait`.
    pub fn welcome(&mut self, wait: Duration) -> io::Result<Vec<u8>> {
        self.read_pending(wait)
    }

    /// Who hosts this store, if it is this job's and of the first release.
    pub fn greet_first_release(&mut self, token: wire::Token) -> io::Result<wire::Host> {
        self.unsent.extend(wire::first_release_hello(token));
        self.flush()?;
        self.receive(self.reply_timeout, |reader| reader.first_release_welcome())
    }

    /// Our own store takes that handshake too, but only the first release's hangs up on a CHECK.
    pub fn answers_as_first_release(&mut self) -> bool {
        self.has("").is_err_and(|error| error.kind() != ErrorKind::TimedOut)
    }

    /// Makes `requests`, unless the store still owes replies to earlier ones.
    pub fn call<T>(&mut self, requests: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        if let Some(since) = self.stalled_since {
            self.read_pending(STALLED_WAIT)?;
            self.allow_for(since.elapsed());
        }
        let start = Instant::now();
        let outcome = requests(self);
        self.stalled_since = outcome.is_err().then_some(start);
        outcome
    }

    /// Makes the next timeout long enough for a reply that takes as long as the last.
    fn allow_for(&mut self, last: Duration) {
        self.reply_timeout = (2 * last).min(DEFAULT_HEARTBEAT_LIMIT).max(self.usual_timeout);
    }

    /// A store does not answer SET, so a CHECK follows it.
    pub fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.send(wire::SET, key, &[value]);
        self.has(key).map(drop)
    }

    pub fn set_if_absent(&mut self, key: &str, value: &[u8]) -> io::Result<bool> {
        self.send(wire::COMPARE_SET, key, &[b"", value]);
        Ok(self.reply(Reply::Value)? == value)
    }

    pub fn has(&mut self, key: &str) -> io::Result<bool> {
        self.send(wire::CHECK, key, &[]);
        Ok(self.reply(Reply::Status)? == [wire::READY])
    }

    pub fn peek(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.send(wire::COMPARE_SET, key, &[ABSENT, ABSENT]);
        Ok(Some(self.reply(Reply::Value)?).filter(|value| value != ABSENT))
    }

    /// Whether `key` appears within `wait`. No reply may be pending.
    pub fn wait_for_key(&mut self, key: &str, wait: Duration) -> io::Result<bool> {
        self.send(wire::WAIT, key, &[]);
        let ready = |reader: &mut Reader<'_>| reader.literal(&[wire::READY]);
        match self.flush().and_then(|()| self.receive(wait, ready)) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                self.unsent.push_back(wire::CANCEL_WAIT);
                self.reply(Reply::Cancelled).map(|_| false)
            }
            Err(error) => Err(error),
        }
    }

    pub fn remove(&mut self, key: &str) -> io::Result<()> {
        self.send(wire::DELETE, key, &[]);
        self.reply(Reply::Count).map(drop)
    }

    fn send(&mut self, opcode: u8, key: &str, values: &[&[u8]]) {
        let mut request = vec![opcode];
        if matches!(opcode, wire::WAIT | wire::CHECK) {
            request.extend(1_u64.to_ne_bytes());
        }
        wire::put(&mut request, format!("/{key}").as_bytes());
        values.iter().for_each(|value| wire::put(&mut request, value));
        self.unsent.extend(request);
    }

    fn reply(&mut self, reply: Reply) -> io::Result<Vec<u8>> {
        self.pending.push_back(reply);
        let start = Instant::now();
        let reply = self.read_pending(self.reply_timeout)?;
        self.allow_for(start.elapsed());
        Ok(reply)
    }

    /// Sends what is unsent, and returns the last of the replies that are pending.
    fn read_pending(&mut self, wait: Duration) -> io::Result<Vec<u8>> {
        self.flush()?;
        let mut last = Vec::new();
        while let Some(&reply) = self.pending.front() {
            last = self.receive(wait, |reader| reply.read(reader))?;
            self.pending.pop_front();
        }
        Ok(last)
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            let written = self.socket.write(self.unsent.make_contiguous());
            self.unsent.drain(..transferred(written)?);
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
            let len = transferred(self.socket.read(&mut chunk))?;
            self.received.extend(&chunk[..len]);
        }
    }
}

/// The bytes that a read or a write has moved. A socket's timeout gives `WouldBlock`.
fn transferred(outcome: io::Result<usize>) -> io::Result<usize> {
    match outcome {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::Interrupted => Ok(0),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Err(ErrorKind::TimedOut.into()),
        other => other,
    }
}
