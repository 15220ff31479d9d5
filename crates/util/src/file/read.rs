//! From bytes to text. Text is UTF-8 unless a byte-order mark says UTF-16; nothing is guessed.

use std::{
    fs::File,
    io::{self, ErrorKind, Read},
    path::Path,
};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// Refuses a size over `limit`.
///
/// # Errors
/// [`ErrorKind::FileTooLarge`].
pub fn check_size(bytes: u64, limit: u64) -> io::Result<()> {
    if bytes > limit {
        let message = format!("it is larger than the limit of {} MiB", limit >> 20);
        return Err(io::Error::new(ErrorKind::FileTooLarge, message));
    }
    Ok(())
}

/// All the bytes of `reader`, if there are at most `limit`.
///
/// # Errors
/// As [`check_size`], or the reader's.
pub fn read_bytes(reader: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(limit.saturating_add(1)).read_to_end(&mut bytes)?;
    check_size(bytes.len() as u64, limit)?;
    Ok(bytes)
}

/// Drops a byte-order mark, and turns UTF-16 that has one into UTF-8. Other bytes stay as they are.
///
/// # Errors
/// [`ErrorKind::InvalidData`] for broken UTF-16.
pub fn to_utf8(mut bytes: Vec<u8>) -> io::Result<Vec<u8>> {
    let (encoding, mark_len) = Encoding::for_bom(&bytes).unwrap_or((UTF_8, 0));
    if encoding == UTF_8 {
        bytes.drain(..mark_len);
        return Ok(bytes);
    }
    match encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark_len..]) {
        Some(text) => Ok(text.into_owned().into_bytes()),
        None => Err(io::Error::new(ErrorKind::InvalidData, "it is cut or broken UTF-16")),
    }
}

/// [`to_utf8`] for a stream of any length. Broken UTF-16 becomes U+FFFD.
pub fn utf8_reader(reader: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader)
}

/// The text in `reader`, with LF for every line end.
///
/// # Errors
/// As [`read_bytes`]; or [`ErrorKind::InvalidData`] if it is no text. That includes UTF-16 without a
/// byte-order mark, because text has no NUL bytes.
pub fn read_text(reader: impl Read, limit: u64) -> io::Result<String> {
    let bytes = to_utf8(read_bytes(reader, limit)?)?;
    let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let text_len = valid.find('\0').unwrap_or(valid.len());
    if text_len < bytes.len() {
        let line = 1 + valid[..text_len].matches('\n').count();
        let message = format!("line {line} is not UTF-8 text");
        return Err(io::Error::new(ErrorKind::InvalidData, message));
    }
    let mut text = String::from_utf8(bytes).map_err(io::Error::other)?;
    if text.contains('\r') {
        text = text.replace("\r\n", "\n");
        text = text.replace('\r', "\n");
    }
    Ok(text)
}

/// [`read_text`] on a file, which is not read at all if it is too large.
///
/// # Errors
/// As [`read_text`].
pub fn load_text(path: &Path, limit: u64) -> io::Result<String> {
    let file = File::open(path)?;
    check_size(file.metadata()?.len(), limit)?;
    read_text(file, limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(unit).collect()
    }

    #[test]
    fn a_byte_order_mark_gives_the_encoding() {
        let marked = "\u{feff}é\r\nb\rc";
        for bytes in
            [marked.into(), utf16(marked, u16::to_le_bytes), utf16(marked, u16::to_be_bytes)]
        {
            assert_eq!(read_text(&bytes[..], 100).unwrap(), "é\nb\nc");
            assert_eq!(io::read_to_string(utf8_reader(&bytes[..])).unwrap(), "é\r\nb\rc");
        }
    }

    #[test]
    fn without_a_mark_nothing_is_guessed() {
        let unmarked = utf16("ab", u16::to_le_bytes);
        assert_eq!(to_utf8(unmarked.clone()).unwrap(), unmarked);
        assert_eq!(read_text(&unmarked[..], 100).unwrap_err().kind(), ErrorKind::InvalidData);
        let latin1 = read_text(&b"a\n\xe9"[..], 100).unwrap_err();
        assert_eq!(latin1.to_string(), "line 2 is not UTF-8 text");
    }

    #[test]
    fn an_endless_stream_is_refused() {
        assert_eq!(read_text(io::repeat(b'a'), 100).unwrap_err().kind(), ErrorKind::FileTooLarge);
    }
}
