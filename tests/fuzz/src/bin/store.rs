//! The TCP store's wire format: as requests to the server, and as replies to the client.
//!
//! Neither is public, so their source files are compiled in here. Both ends of every connection
//! are this process's own, on a loopback port that it has just opened.
#![no_main]

use std::{
    collections::HashMap,
    io::{Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    time::Duration,
};

use meshplan::{Rank, Store};
use meshplan_fuzz::accepted;
use store::{Server, wire::Host};

const RELEASE: &str = "fuzz";
const DEFAULT_HEARTBEAT_LIMIT: Duration = Duration::from_secs(30);

mod timing {
    pub fn timeout_scale(_world: u32) -> u32 {
        1
    }
}

#[path = "../../../../crates/rendezvous/src/store/tcp"]
#[expect(dead_code, reason = "only joining a job calls the rest")]
mod store {
    mod channel;
    mod client;
    mod presence;
    mod server;
    mod table;
    pub mod wire;

    use std::{io, net::SocketAddr, time::Duration};

    use client::{ServerKind, TcpStore};
    pub use server::Server;

    pub const CLOSED_KEY: &str = "closed";

    /// A client of PyTorch's store, which never connects a second time. `answer` plays the store.
    pub fn client(address: SocketAddr, answer: impl FnOnce()) -> io::Result<TcpStore> {
        let wait = Duration::from_secs(1);
        let mut channel = channel::Channel::connect(address, wait)?;
        super::close_with_a_reset(&channel.socket);
        answer();
        channel.greet(&wire::Hello { token: 0, rank: 0, client: 0 });
        let _ = serde_json::from_slice::<wire::Welcome>(&channel.welcome(wait)?);
        Ok(TcpStore::of_pytorch(channel, address, ServerKind::PyTorch))
    }
}

const TOKEN: u64 = u64::from_le_bytes(*b"job-name");
/// The first release's handshake, whose answer is always the same.
const GREETING: &[u8] = b"meshplan\x01job-name";
const WELCOME: &[u8] = b"meshplan\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match bytes {
        [b'S', requests @ ..] => ask_the_server(requests),
        [b'H', hello @ ..] => greet_the_server(hello),
        [b'C', replies @ ..] => answer_the_client(replies),
        _ => {}
    }
});

/// That frees the port at once. Otherwise a run would use them all up.
fn close_with_a_reset(socket: &TcpStream) {
    socket2::SockRef::from(socket).set_linger(Some(Duration::ZERO)).unwrap();
}

fn connected() -> (Server, TcpStream) {
    let host = Host { rank: Rank(0), name: String::new() };
    let server = Server::start(Ipv4Addr::LOCALHOST.into(), None, TOKEN, &host, 2).unwrap();
    let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, server.port())).unwrap();
    close_with_a_reset(&socket);
    (server, socket)
}

/// Whatever one client sends, the server still answers the next.
fn greet_the_server(hello: &[u8]) {
    let (server, mut socket) = connected();
    let mut other = TcpStream::connect(socket.peer_addr().unwrap()).unwrap();
    close_with_a_reset(&other);
    other.write_all(GREETING).and_then(|()| other.read_exact(&mut [0; WELCOME.len()])).unwrap();
    let _ = socket.write_all(hello).and_then(|()| socket.shutdown(Shutdown::Write));
    let _ = socket.read_to_end(&mut Vec::new());
    other.write_all(&[12]).and_then(|()| other.read_exact(&mut [0])).unwrap();
    drop((socket, other));
    server.close();
}

fn ask_the_server(requests: &[u8]) {
    let (server, mut socket) = connected();
    let mut expected = Vec::new();
    let Err(end) = model(requests, &mut expected);
    socket.write_all(requests).unwrap();
    let mut replies = vec![0; expected.len()];
    socket.read_exact(&mut replies).unwrap();
    assert_eq!(replies, expected);
    if end == End::Malformed {
        assert!(!matches!(socket.read(&mut [0]), Ok(1)), "the server answered a bad request");
    }
    drop(socket);
    server.close();
}

fn answer_the_client(replies: &[u8]) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut host = None;
    let answer = || {
        let host = host.insert(listener.accept().unwrap().0);
        host.write_all(replies).and_then(|()| host.shutdown(Shutdown::Write)).unwrap();
    };
    let Some(client) = accepted(store::client(listener.local_addr().unwrap(), answer)) else {
        return;
    };
    let wait = Duration::from_secs(1);
    for _ in 0..2 {
        accepted(client.get("key", wait));
        accepted(client.set("key", b"value"));
        accepted(client.remove("key"));
        accepted(client.set_if_absent("key", b"value"));
    }
    drop(client);
}

#[derive(PartialEq)]
enum End {
    Partial,
    Malformed,
}

/// What the protocol says that one client is sent, and why the conversation stops.
fn model(mut rest: &[u8], replies: &mut Vec<u8>) -> Result<std::convert::Infallible, End> {
    let (mut values, mut awaited) = (HashMap::<&[u8], &[u8]>::new(), None);
    let (key_bytes, value_bytes) = (256, 16 << 20);
    literal(&mut rest, GREETING)?;
    replies.extend(WELCOME);
    loop {
        match rest.split_off_first().ok_or(End::Partial)? {
            1 => _ = values.insert(string(&mut rest, key_bytes)?, string(&mut rest, value_bytes)?),
            2 => {
                let (key, old) = (string(&mut rest, key_bytes)?, string(&mut rest, key_bytes)?);
                let new = string(&mut rest, value_bytes)?;
                if values.get(key).copied().unwrap_or_default() == old {
                    values.insert(key, new);
                }
                let value = values.get(key).unwrap_or(&old);
                replies.extend([&(value.len() as u64).to_ne_bytes(), *value].concat());
            }
            5 => {
                literal(&mut rest, &1_u64.to_ne_bytes())?;
                replies.push(u8::from(!values.contains_key(string(&mut rest, key_bytes)?)));
            }
            6 => {
                literal(&mut rest, &1_u64.to_ne_bytes())?;
                awaited = Some(string(&mut rest, key_bytes)?);
                replies.extend(awaited.take_if(|key| values.contains_key(key)).map(|_| 0));
            }
            8 => {
                let removed = values.remove(string(&mut rest, key_bytes)?).is_some();
                replies.extend(u64::from(removed).to_ne_bytes());
            }
            12 => {
                awaited = None;
                replies.push(1);
            }
            _ => return Err(End::Malformed),
        }
        // A client that writes the key it awaits is woken after whatever else has arrived by then.
        if awaited.is_some_and(|key| values.contains_key(key)) {
            return Err(End::Partial);
        }
    }
}

fn literal(rest: &mut &[u8], expected: &[u8]) -> Result<(), End> {
    let cut = if expected.starts_with(rest) { End::Partial } else { End::Malformed };
    *rest = rest.strip_prefix(expected).ok_or(cut)?;
    Ok(())
}

fn string<'a>(rest: &mut &'a [u8], most: u64) -> Result<&'a [u8], End> {
    let len = u64::from_ne_bytes(rest.split_off(..8).ok_or(End::Partial)?.try_into().unwrap());
    if len > most {
        return Err(End::Malformed);
    }
    rest.split_off(..len as usize).ok_or(End::Partial)
}
