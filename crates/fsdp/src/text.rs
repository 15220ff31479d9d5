//! Text as editors save it.

use std::io::{self, Read};

/// Reads up to `limit` bytes, turns UTF-16 into UTF-8 and CRLF into LF, and drops a byte-order mark.
/// Other bytes stay as they are.
pub(crate) fn read(reader: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        let message = format!("it is over the limit of {} MiB", limit >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    let mut bytes = match bytes[..] {
        // No other text has zeros in every second byte.
        [0xff, 0xfe, ..] | [1..=0xff, 0, 1..=0xff, 0, ..] => {
            from_utf16(&bytes, u16::from_le_bytes)?
        }
        [0xfe, 0xff, ..] | [0, 1..=0xff, 0, 1..=0xff, ..] => {
            from_utf16(&bytes, u16::from_be_bytes)?
        }
        _ => bytes,
    };
    if bytes.starts_with("\u{feff}".as_bytes()) {
        bytes.drain(..3);
    }
    bytes.dedup_by(|next, previous| {
        let is_line_end = (*previous, *next) == (b'\r', b'\n');
        if is_line_end {
            *previous = b'\n';
        }
        is_line_end
    });
    Ok(bytes)
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> io::Result<Vec<u8>> {
    let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    match String::from_utf16(&units) {
        Ok(text) if bytes.len().is_multiple_of(2) => Ok(text.into_bytes()),
        _ => Err(io::Error::other("it is cut or broken UTF-16; save it as UTF-8")),
    }
}
