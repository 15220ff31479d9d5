//! The store that one rank hosts: a single thread, with a bound on everything a client can ask for.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, ErrorKind, Read, Write},
    net::{self, IpAddr, Ipv6Addr, SocketAddr},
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
use socket2::{Domain, Socket, Type};

use super::{
    presence::Presence,
    table::Table,
    wire::{self, Hello, Host, ParseError, Reader, Token, Welcome},
};
use crate::{RELEASE, store::CLOSED_KEY, timing::timeout_scale};

const LISTENER: mio::Token = mio::Token(0);
const WAKER: mio::Token = mio::Token(1);
/// Connections beyond one for each rank, so that surplus ranks can be told what is wrong.
const SPARE_CONNECTIONS: usize = 128;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(100);
/// A closing store serves its clients until none has written for this long, and at most for twice
/// as long.
const LINGER: Duration = Duration::from_millis(500);

/// A handle on the store's thread.
pub struct Server {
    port: u16,
    is_closing: Arc<AtomicBool>,
    waker: Waker,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Server {
    /// Serves the ranks that know `token`, on a free port of `ip`. Until the job has met, it also
    /// listens on the `meeting_port`, which PyTorch or the next job may want after that.
    pub fn start(
        ip: IpAddr,
        meeting_port: Option<u16>,
        token: Token,
        host: &Host,
        world: u32,
    ) -> io::Result<Self> {
        // The usual soft limit of 1,024 files is less than a large world needs. A rank may host two
        // stores.
        let max_clients = world as usize + SPARE_CONNECTIONS;
        let _ = rlimit::increase_nofile_limit(3 * max_clients as u64 + 1024);
        let poll = Poll::new()?;
        let listen_on = |port| {
            let mut listener = listen(SocketAddr::new(ip, port))?;
            poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
            io::Result::Ok(listener)
        };
        let meeting_listener = meeting_port.map(listen_on).transpose()?;
        let listener = listen_on(0)?;
        let port = listener.local_addr()?.port();
        let waker = Waker::new(poll.registry(), WAKER)?;
        let is_closing = Arc::<AtomicBool>::default();
        let event_loop = EventLoop {
            poll,
            listener: Some(listener),
            meeting_listener,
            has_met: false,
            token,
            host: host.clone(),
            port,
            clients: HashMap::new(),
            unverified: BTreeMap::new(),
            next_id: WAKER.0,
            max_clients,
            presence: Presence::default(),
            table: Table::new(world),
        };
        let (closing, linger) = (Arc::clone(&is_closing), LINGER * timeout_scale(world));
        let thread = thread::Builder::new()
            .name("meshplan-store".to_owned())
            .spawn(move || event_loop.run(&closing, linger))?;
        Ok(Self { port, is_closing, waker, thread: Mutex::new(Some(thread)) })
    }

    /// The port that it keeps for as long as it lives.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Frees its ports at once, and returns when the clients have left or had their time.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::Release);
        let _ = self.waker.wake();
        let _ = self.thread.lock().take().map(JoinHandle::join);
    }
}

/// A listener with room for every rank to connect at once.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.ip() == Ipv6Addr::UNSPECIFIED {
        socket.set_only_v6(false)?;
    }
    // Windows would let this take over a live listener.
    socket.set_reuse_address(cfg!(unix))?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    // The kernel lowers this to its own limit.
    socket.listen(i32::from(u16::MAX))?;
    Ok(TcpListener::from_std(net::TcpListener::from(socket)))
}

struct EventLoop {
    poll: Poll,
    listener: Option<TcpListener>,
    meeting_listener: Option<TcpListener>,
    /// From then on, only clients that it knows may connect.
    has_met: bool,
    token: Token,
    host: Host,
    port: u16,
    clients: HashMap<usize, Client>,
    /// The clients that have not finished the handshake, oldest first, with when they connected.
    unverified: BTreeMap<usize, Instant>,
    next_id: usize,
    max_clients: usize,
    presence: Presence,
    table: Table,
}

struct Client {
    socket: TcpStream,
    rank: Option<u32>,
    received: Vec<u8>,
    unsent: Vec<u8>,
    awaited: Option<Vec<u8>>,
}

impl EventLoop {
    fn run(mut self, is_closing: &AtomicBool, linger: Duration) {
        let mut events = Events::with_capacity(1024);
        let mut closing_since = None;
        let mut last_tick = Instant::now();
        loop {
            let wait = if closing_since.is_none() { TICK } else { TICK / 10 };
            let polled = self.poll.poll(&mut events, Some(wait));
            if polled.is_err_and(|error| error.kind() != ErrorKind::Interrupted) {
                return;
            }
            let now = Instant::now();
            events.iter().for_each(|event| self.serve(event.token().0));
            if is_closing.load(Ordering::Acquire) {
                (self.listener, self.meeting_listener) = (None, None);
                let since: Instant = *closing_since.get_or_insert(now);
                let everyone_left = self.clients.len() == self.unverified.len();
                if everyone_left
                    || self.table.last_write.elapsed() > linger
                    || since.elapsed() > 2 * linger
                {
                    return;
                }
            }
            let is_tick = now.duration_since(last_tick) >= TICK;
            // Also on a tick, since a lack of file descriptors raises no new event when it ends.
            if is_tick || events.iter().any(|event| event.token() == LISTENER) {
                self.accept_all();
            }
            if is_tick {
                last_tick = now;
                self.expire(now);
            }
        }
    }

    fn expire(&mut self, now: Instant) {
        while let Some((&id, &since)) = self.unverified.first_key_value()
            && now.saturating_duration_since(since) >= HANDSHAKE_DEADLINE
        {
            self.disconnect(id);
        }
        if let Some(closed) = self.presence.changed_closed_ranks(now) {
            self.table.publish(CLOSED_KEY, serde_json::json!(closed).to_string().as_bytes());
        }
    }

    fn accept(&self) -> Option<TcpStream> {
        let mut listeners = self.meeting_listener.iter().chain(&self.listener);
        listeners.find_map(|listener| listener.accept().ok()).map(|(socket, _)| socket)
    }

    /// When full it drops the oldest unverified client, so that idle connections cannot keep ranks out.
    fn accept_all(&mut self) {
        while let Some(mut socket) = self.accept() {
            if self.clients.len() >= self.max_clients {
                let Some((&oldest, _)) = self.unverified.first_key_value() else { continue };
                self.disconnect(oldest);
            }
            self.next_id += 1;
            let id = self.next_id;
            let both = Interest::READABLE | Interest::WRITABLE;
            let registered = self.poll.registry().register(&mut socket, mio::Token(id), both);
            if socket.set_nodelay(true).and(registered).is_ok() {
                let (received, unsent) = (Vec::new(), Vec::new());
                let client = Client { socket, rank: None, received, unsent, awaited: None };
                self.clients.insert(id, client);
                self.unverified.insert(id, Instant::now());
                self.serve(id);
            }
        }
    }

    fn disconnect(&mut self, id: usize) {
        self.unverified.remove(&id);
        let Some(mut client) = self.clients.remove(&id) else { return };
        self.table.stop_waiting(id, &mut client.awaited);
        if let Some(rank) = client.rank {
            self.presence.disconnect(rank, Instant::now());
        }
    }

    /// Serves the client `first`, and then each client whose wait that has ended.
    fn serve(&mut self, first: usize) {
        let mut next = Some(first);
        while let Some(id) = next {
            if let Some(mut client) = self.clients.remove(&id) {
                let served = self.read_and_reply(id, &mut client);
                self.clients.insert(id, client);
                if served.is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
                    self.disconnect(id);
                }
            }
            next = self.table.woken.pop();
            if let Some(client) = next.and_then(|id| self.clients.get_mut(&id)) {
                client.unsent.extend(client.awaited.take().map(|_| wire::READY));
            }
        }
    }

    /// Goes on until the socket would block. A client's next request is not looked at until it has
    /// taken the last reply, which bounds both buffers.
    fn read_and_reply(&mut self, id: usize, client: &mut Client) -> io::Result<()> {
        let mut chunk = [0; 16 << 10];
        loop {
            while !client.unsent.is_empty() {
                let sent = client.socket.write(&client.unsent)?;
                client.unsent.drain(..sent);
            }
            let mut reader = Reader(&client.received);
            let handled = if self.unverified.contains_key(&id) {
                self.shake_hands(id, &mut reader, &mut client.unsent).map(|rank| client.rank = rank)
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
            if !self.has_met && self.table.has(wire::RELEASE_KEY) {
                self.has_met = true;
                self.meeting_listener = None;
            }
        }
    }

    /// Returns the client's rank.
    fn shake_hands(
        &mut self,
        id: usize,
        request: &mut Reader<'_>,
        reply: &mut Vec<u8>,
    ) -> Result<Option<u32>, ParseError> {
        if wire::is_first_release(request.0) && !self.has_met {
            // Its first read of the job's keys fails with the advice to run one version.
            request.literal(&wire::first_release_hello(self.token))?;
            reply.extend(wire::first_release_welcome(&self.host));
            self.unverified.remove(&id);
            return Ok(None);
        }
        let hello = Hello::read(request)?;
        let admits_strangers = !self.has_met && self.presence.clients() < 2 * self.max_clients;
        if hello.token != self.token || !(admits_strangers || self.presence.knows(&hello)) {
            return Err(ParseError::Malformed);
        }
        self.unverified.remove(&id);
        if let Some(earlier) = self.presence.connect(&hello, id) {
            // What is left of its requests must not overtake those on the new connection.
            self.disconnect(earlier);
        }
        let Host { rank, name } = self.host.clone();
        let welcome = Welcome { release: RELEASE.to_owned(), rank: rank.0, name, port: self.port };
        wire::put(reply, serde_json::json!(welcome).to_string().as_bytes());
        Ok(Some(hello.rank))
    }
}
