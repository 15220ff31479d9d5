//! The bytes on the wire. A request is an opcode and its arguments; each string has a 64-bit
//! length in the machine's own byte order.

use std::io;

use mesh::Rank;

pub(super) const SET: u8 = 1;
/// Key, expected, desired. It answers with the key's value, or `expected` if there is none. An
/// empty `expected` matches a missing key.
pub(super) const COMPARE_SET: u8 = 2;
/// A count of keys, then the keys. It answers [`READY`] once they exist.
pub(super) const WAIT: u8 = 6;
pub(super) const DELETE: u8 = 8;
/// It answers [`CANCELLED`], which a [`READY`] may still precede.
pub(super) const CANCEL_WAIT: u8 = 12;

pub(super) const READY: u8 = 0;
pub(super) const CANCELLED: u8 = 1;

pub(super) const MAX_KEY_BYTES: usize = 256;
pub(super) const MAX_VALUE_BYTES: usize = 16 << 20;

/// What starts both sides of our handshake. The last byte is the protocol's version.
pub(super) const MAGIC: &[u8; 9] = b"meshplan\x01";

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

/// PyTorch's VALIDATE.
pub(super) fn torch_handshake() -> Vec<u8> {
    [&[0][..], &0x3C85_F7CE_u32.to_ne_bytes()].concat()
}

pub(super) fn handshake(token: Token) -> Vec<u8> {
    [&MAGIC[..], &token.to_le_bytes()].concat()
}

pub(super) fn handshake_reply(host: &Host) -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &u64::from(host.rank.0).to_ne_bytes()].concat();
    put(&mut bytes, host.name.as_bytes());
    bytes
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

    pub fn handshake_reply(&mut self) -> Result<Host, ParseError> {
        self.literal(MAGIC)?;
        let rank = Rank(self.number()?.try_into().map_err(|_| ParseError::Malformed)?);
        Ok(Host { rank, name: String::from_utf8_lossy(self.string(MAX_KEY_BYTES)?).into_owned() })
    }
}
