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
use store::{client::TcpStore, server::Server, wire::Host};

#[path = "../../../../crates/rendezvous/src/store/tcp"]
#[expect(dead_code, reason = "only joining a job calls the rest")]
mod store {
    pub mod client;
    pub mod server;
    pub mod wire;

    pub fn timeout_scale(_world: u32) -> u32 {
        1
    }
}

const TOKEN: u64 = u64::from_le_bytes(*b"job-name");
const GREETING: &[u8] = b"meshplan\x01job-name";
const WELCOME: &[u8] = b"meshplan\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match bytes {
        [b'S', requests @ ..] => ask_the_server(requests),
        [b'C', replies @ ..] => answer_the_client(replies, Some(TOKEN)),
        [b'T', replies @ ..] => answer_the_client(replies, None),
        _ => {}
    }
});

fn connected() -> (TcpListener, TcpStream) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    // Closing with a reset frees the port at once. Otherwise a run would use them all up.
    socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO)).unwrap();
    (listener, socket)
}

fn ask_the_server(requests: &[u8]) {
    let (listener, mut socket) = connected();
    let host = Host { rank: Rank(0), name: String::new() };
    let server = Server::start(listener, TOKEN, &host, 2).unwrap();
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

fn answer_the_client(replies: &[u8], token: Option<u64>) {
    let (listener, socket) = connected();
    let (mut host, _) = listener.accept().unwrap();
    host.write_all(replies).and_then(|()| host.shutdown(Shutdown::Write)).unwrap();
    let wait = Duration::from_secs(1);
    let Some(client) = accepted(TcpStore::over(socket, token, wait)) else { return };
    for _ in 0..2 {
        accepted(client.get("key", wait));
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
