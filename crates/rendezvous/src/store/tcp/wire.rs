//! The bytes on the wire. A request is an opcode and its arguments; each string has a 64-bit
//! length in the machine's own byte order.

use std::io;

use mesh::Rank;
use serde::{Deserialize, Serialize};

pub(super) const SET: u8 = 1;
/// Key, expected, desired. It answers with the key's value, or `expected` if there is none. An
/// empty `expected` matches a missing key.
pub(super) const COMPARE_SET: u8 = 2;
/// A count of keys, then the keys. It answers [`READY`] or [`NOT_READY`] at once.
pub(super) const CHECK: u8 = 5;
/// A count of keys, then the keys. It answers [`READY`] once they exist.
pub(super) const WAIT: u8 = 6;
pub(super) const DELETE: u8 = 8;
/// It answers [`CANCELLED`], which a [`READY`] may still precede.
pub(super) const CANCEL_WAIT: u8 = 12;

pub(super) const READY: u8 = 0;
pub(super) const NOT_READY: u8 = 1;
pub(super) const CANCELLED: u8 = 1;

pub(super) const MAX_KEY_BYTES: usize = 256;
pub(super) const MAX_VALUE_BYTES: usize = 16 << 20;

/// PyTorch's store drops a connection that sends more.
pub(super) const MAX_PYTORCH_VALUE_BYTES: usize = 8 << 20;
pub(super) const MAX_WELCOME_BYTES: usize = 1024;

/// Setting it tells our store that the job has met.
pub(super) const RELEASE_KEY: &str = "release";
const HELLO_KEY: &[u8] = b"/meshplan-hello";
/// What started both sides of the handshake in the first release.
const FIRST_MAGIC: &[u8; 9] = b"meshplan\x01";

/// A digest of the job's identity.
pub type Token = u64;

/// Who runs a store.
#[derive(Clone, Debug)]
pub struct Host {
    /// The rank whose process it is in.
    pub rank: Rank,
    /// That rank's host name.
    pub name: String,
}

/// How a client introduces itself. This and [`Welcome`] keep their fields in every release, so that
/// two releases can tell each other apart.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Hello {
    pub token: Token,
    pub rank: u32,
    /// Random, and the same when the client connects again.
    pub client: u64,
}

/// Our store's answer to a [`Hello`] of its own job.
#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    pub release: String,
    pub rank: u32,
    pub name: String,
    /// Where the store can be reached for as long as it lives.
    pub port: u16,
}

impl Hello {
    /// PyTorch's VALIDATE, and a comparison with a key that nobody sets. PyTorch's store answers
    /// with the [`text`](Self::text), and ours with a [`Welcome`].
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Self::prefix();
        put(&mut bytes, &self.text());
        put(&mut bytes, b"");
        bytes
    }

    /// It ends in an empty line, at which a web server gives up waiting for more.
    pub fn text(&self) -> Vec<u8> {
        [serde_json::json!(self).to_string().as_bytes(), b"\r\n\r\n"].concat()
    }

    pub fn read(reader: &mut Reader<'_>) -> Result<Self, ParseError> {
        reader.literal(&Self::prefix())?;
        let text = reader.string(MAX_KEY_BYTES)?;
        reader.string(0)?;
        serde_json::from_slice(text).map_err(|_| ParseError::Malformed)
    }

    fn prefix() -> Vec<u8> {
        let mut bytes = [&[0][..], &0x3C85_F7CE_u32.to_ne_bytes(), &[COMPARE_SET]].concat();
        put(&mut bytes, HELLO_KEY);
        bytes
    }
}

/// The first release's handshake, which is known here only so that such a rank can be refused.
pub(super) fn first_release_hello(token: Token) -> Vec<u8> {
    [&FIRST_MAGIC[..], &token.to_le_bytes()].concat()
}

pub(super) fn first_release_welcome(host: &Host) -> Vec<u8> {
    let mut bytes = [&FIRST_MAGIC[..], &u64::from(host.rank.0).to_ne_bytes()].concat();
    put(&mut bytes, host.name.as_bytes());
    bytes
}

pub(super) fn is_first_release(bytes: &[u8]) -> bool {
    bytes.starts_with(&FIRST_MAGIC[..1])
}

pub(super) fn put(bytes: &mut Vec<u8>, string: &[u8]) {
    bytes.extend((string.len() as u64).to_ne_bytes());
    bytes.extend(string);
}

pub(super) enum ParseError {
    /// More bytes have to come.
    Partial,
    Malformed,
}

impl From<ParseError> for io::Error {
    fn from(_: ParseError) -> Self {
        Self::new(io::ErrorKind::InvalidData, "sent something that no store would")
    }
}

/// What is left of the bytes received so far.
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8], ParseError> {
        self.0.split_off(..len).ok_or(ParseError::Partial)
    }

    /// Fails at the first wrong byte, without waiting for the rest.
    pub fn literal(&mut self, expected: &[u8]) -> Result<(), ParseError> {
        if self.0.iter().zip(expected).any(|(got, expected)| got != expected) {
            return Err(ParseError::Malformed);
        }
        self.bytes(expected.len()).map(drop)
    }

    pub fn byte(&mut self) -> Result<u8, ParseError> {
        self.bytes(1).map(|bytes| bytes[0])
    }

    pub fn number(&mut self) -> Result<u64, ParseError> {
        self.bytes(8).map(bytemuck::pod_read_unaligned)
    }

    pub fn string(&mut self, most: usize) -> Result<&'a [u8], ParseError> {
        let len = usize::try_from(self.number()?).ok().filter(|&len| len <= most);
        self.bytes(len.ok_or(ParseError::Malformed)?)
    }

    pub fn first_release_welcome(&mut self) -> Result<Host, ParseError> {
        self.literal(FIRST_MAGIC)?;
        let rank = Rank(self.number()?.try_into().map_err(|_| ParseError::Malformed)?);
        Ok(Host { rank, name: String::from_utf8_lossy(self.string(MAX_KEY_BYTES)?).into_owned() })
    }
}
