//! The store that one rank hosts: a single thread, with a bound on everything a client can ask for.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io::{self, ErrorKind, Read, Write},
    net,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use mio::{
    Events, Interest, Poll, Waker,
    net::{TcpListener, TcpStream},
};
use parking_lot::Mutex;

use super::wire::{self, Host, MAX_KEY_BYTES, MAX_VALUE_BYTES, ParseError, Reader, Token};
use crate::store::timeout_scale;

const LISTENER: mio::Token = mio::Token(0);
const WAKER: mio::Token = mio::Token(1);
/// Connections beyond one for each rank, so that surplus ranks can be told what is wrong.
const SPARE_CONNECTIONS: usize = 128;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(5);
const BASE_BYTES: usize = 256 << 20;
const BYTES_PER_RANK: usize = 64 << 10;
/// A closing store serves its clients until none has written for this long, so that the last values
/// reach them all, and at most for twice as long.
const LINGER: Duration = Duration::from_millis(500);

/// A handle on the store's thread.
pub struct Server {
    flags: Arc<Flags>,
    waker: Waker,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Flags {
    sealed: AtomicBool,
    closing: AtomicBool,
}

impl Server {
    /// Serves the ranks that know `token` on `listener`.
    pub fn start(
        listener: net::TcpListener,
        token: Token,
        host: &Host,
        world: u32,
    ) -> io::Result<Self> {
        // The usual soft limit of 1,024 files is less than a large world needs.
        let max_clients = world as usize + SPARE_CONNECTIONS;
        let _ = rlimit::increase_nofile_limit(2 * max_clients as u64 + 1024);
        listener.set_nonblocking(true)?;
        let poll = Poll::new()?;
        let mut listener = TcpListener::from_std(listener);
        poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        let waker = Waker::new(poll.registry(), WAKER)?;
        let flags = Arc::<Flags>::default();
        let event_loop = EventLoop {
            poll,
            flags: Arc::clone(&flags),
            handshake: wire::handshake(token),
            handshake_reply: wire::handshake_reply(host),
            clients: HashMap::new(),
            unverified: BTreeMap::new(),
            next_id: WAKER.0,
            max_clients,
            table: Table {
                values: HashMap::new(),
                waiters: HashMap::new(),
                woken: Vec::new(),
                free_bytes: BASE_BYTES
                    .saturating_add(BYTES_PER_RANK.saturating_mul(world as usize)),
                last_write: Instant::now(),
            },
        };
        let linger = LINGER * timeout_scale(world);
        let thread = thread::Builder::new()
            .name("meshplan-store".to_owned())
            .spawn(move || event_loop.run(listener, linger))?;
        Ok(Self { flags, waker, thread: Mutex::new(Some(thread)) })
    }

    /// Keeps the port, but drops every new connection.
    pub fn seal(&self) {
        self.flags.sealed.store(true, Ordering::Release);
    }

    /// Frees the port at once, and returns when the clients have left or had their time.
    pub fn close(&self) {
        self.flags.closing.store(true, Ordering::Release);
        let _ = self.waker.wake();
        let _ = self.thread.lock().take().map(JoinHandle::join);
    }
}

struct EventLoop {
    poll: Poll,
    flags: Arc<Flags>,
    handshake: Vec<u8>,
    handshake_reply: Vec<u8>,
    clients: HashMap<usize, Client>,
    /// The clients that have not finished the handshake, oldest first, with when they connected.
    unverified: BTreeMap<usize, Instant>,
    next_id: usize,
    max_clients: usize,
    table: Table,
}

struct Client {
    socket: TcpStream,
    received: Vec<u8>,
    unsent: Vec<u8>,
    awaited: Option<Vec<u8>>,
}

struct Table {
    values: HashMap<Vec<u8>, Vec<u8>>,
    waiters: HashMap<Vec<u8>, HashSet<usize>>,
    /// Waiters whose key has appeared.
    woken: Vec<usize>,
    free_bytes: usize,
    last_write: Instant,
}

impl EventLoop {
    fn run(mut self, listener: TcpListener, linger: Duration) {
        let mut events = Events::with_capacity(1024);
        let mut listener = Some(listener);
        let mut closing_since = None;
        loop {
            let tick = Duration::from_millis(if listener.is_some() { 250 } else { 10 });
            if self
                .poll
                .poll(&mut events, Some(tick))
                .is_err_and(|error| error.kind() != ErrorKind::Interrupted)
            {
                return;
            }
            events.iter().for_each(|event| self.serve(event.token().0));
            if self.flags.closing.load(Ordering::Acquire) {
                listener = None;
                let since: Instant = *closing_since.get_or_insert_with(Instant::now);
                let everyone_left = self.clients.len() == self.unverified.len();
                if everyone_left
                    || self.table.last_write.elapsed() > linger
                    || since.elapsed() > 2 * linger
                {
                    return;
                }
            }
            // Also on a tick, since a lack of file descriptors raises no new event when it ends.
            if events.is_empty() || events.iter().any(|event| event.token() == LISTENER) {
                listener.iter().for_each(|listener| self.accept_all(listener));
            }
            while let Some(id) = self.oldest_unverified(HANDSHAKE_DEADLINE) {
                self.disconnect(id);
            }
        }
    }

    fn oldest_unverified(&self, age: Duration) -> Option<usize> {
        let (&id, since) = self.unverified.first_key_value()?;
        (since.elapsed() >= age).then_some(id)
    }

    /// When full it drops the oldest unverified client, so that idle connections cannot keep ranks out.
    fn accept_all(&mut self, listener: &TcpListener) {
        while let Ok((mut socket, _)) = listener.accept() {
            if self.flags.sealed.load(Ordering::Acquire) {
                continue;
            }
            if self.clients.len() >= self.max_clients {
                let Some(oldest) = self.oldest_unverified(Duration::ZERO) else { continue };
                self.disconnect(oldest);
            }
            self.next_id += 1;
            let id = self.next_id;
            let both = Interest::READABLE | Interest::WRITABLE;
            if socket
                .set_nodelay(true)
                .and(self.poll.registry().register(&mut socket, mio::Token(id), both))
                .is_ok()
            {
                let client =
                    Client { socket, received: Vec::new(), unsent: Vec::new(), awaited: None };
                self.clients.insert(id, client);
                self.unverified.insert(id, Instant::now());
                self.serve(id);
            }
        }
    }

    fn disconnect(&mut self, id: usize) {
        self.unverified.remove(&id);
        if let Some(mut client) = self.clients.remove(&id) {
            self.table.stop_waiting(id, &mut client.awaited);
        }
    }

    /// Serves the client `first`, and then each client whose wait that has ended.
    fn serve(&mut self, first: usize) {
        let mut next = Some(first);
        while let Some(id) = next {
            if self.read_and_reply(id).is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
                self.disconnect(id);
            }
            next = self.table.woken.pop();
            if let Some(client) = next.and_then(|id| self.clients.get_mut(&id)) {
                client.unsent.extend(client.awaited.take().map(|_| wire::READY));
            }
        }
    }

    /// Goes on until the socket would block. A client's next request is not looked at until it has
    /// taken the last reply, which bounds both buffers.
    fn read_and_reply(&mut self, id: usize) -> io::Result<()> {
        let Some(client) = self.clients.get_mut(&id) else { return Ok(()) };
        let mut chunk = [0; 16 << 10];
        loop {
            while !client.unsent.is_empty() {
                let sent = client.socket.write(&client.unsent)?;
                client.unsent.drain(..sent);
            }
            let mut reader = Reader(&client.received);
            let handled = if self.unverified.contains_key(&id) {
                reader.literal(&self.handshake).map(|()| {
                    self.unverified.remove(&id);
                    client.unsent.extend(&self.handshake_reply);
                })
            } else {
                self.table.handle(id, &mut reader, &mut client.awaited, &mut client.unsent)
            };
            match handled {
                Ok(()) => {
                    let used = client.received.len() - reader.0.len();
                    client.received.drain(..used);
                }
                Err(ParseError::Partial) => match client.socket.read(&mut chunk)? {
                    0 => return Err(ErrorKind::UnexpectedEof.into()),
                    len => client.received.extend(&chunk[..len]),
                },
                Err(malformed) => return Err(malformed.into()),
            }
        }
    }
}

impl Table {
    /// Changes nothing unless the whole request is there.
    fn handle(
        &mut self,
        id: usize,
        request: &mut Reader<'_>,
        awaited: &mut Option<Vec<u8>>,
        reply: &mut Vec<u8>,
    ) -> Result<(), ParseError> {
        match request.byte()? {
            wire::SET => {
                let key = request.string(MAX_KEY_BYTES)?;
                self.put(key, request.string(MAX_VALUE_BYTES)?)?;
            }
            wire::COMPARE_SET => {
                let key = request.string(MAX_KEY_BYTES)?;
                let expected = request.string(MAX_KEY_BYTES)?;
                let desired = request.string(MAX_VALUE_BYTES)?;
                if self.values.get(key).map_or(&[][..], Vec::as_slice) == expected {
                    self.put(key, desired)?;
                }
                wire::put(reply, self.values.get(key).map_or(expected, Vec::as_slice));
            }
            wire::WAIT => {
                request.literal(&1_u64.to_ne_bytes())?;
                let key = request.string(MAX_KEY_BYTES)?;
                self.stop_waiting(id, awaited);
                if self.values.contains_key(key) {
                    reply.push(wire::READY);
                } else {
                    self.waiters.entry(key.to_vec()).or_default().insert(id);
                    *awaited = Some(key.to_vec());
                }
            }
            wire::CANCEL_WAIT => {
                self.stop_waiting(id, awaited);
                reply.push(wire::CANCELLED);
            }
            wire::DELETE => {
                let removed = self.remove(request.string(MAX_KEY_BYTES)?);
                reply.extend(u64::from(removed).to_ne_bytes());
            }
            _ => return Err(ParseError::Malformed),
        }
        Ok(())
    }

    fn put(&mut self, key: &[u8], value: &[u8]) -> Result<(), ParseError> {
        let free_bytes =
            self.free_bytes + self.values.get(key).map_or(0, |old| footprint(key, old));
        self.free_bytes =
            free_bytes.checked_sub(footprint(key, value)).ok_or(ParseError::Malformed)?;
        self.values.insert(key.to_vec(), value.to_vec());
        self.woken.extend(self.waiters.remove(key).into_iter().flatten());
        self.last_write = Instant::now();
        Ok(())
    }

    fn remove(&mut self, key: &[u8]) -> bool {
        self.values.remove(key).inspect(|old| self.free_bytes += footprint(key, old)).is_some()
    }

    fn stop_waiting(&mut self, id: usize, awaited: &mut Option<Vec<u8>>) {
        let Some(key) = awaited.take() else { return };
        if self.waiters.get_mut(&key).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
            self.waiters.remove(&key);
        }
    }
}

fn footprint(key: &[u8], value: &[u8]) -> usize {
    key.len() + value.len() + 64
}
