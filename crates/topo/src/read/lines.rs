//! Text as editors and terminals save it, a line at a time.

use std::{
    borrow::Cow,
    io::{self, Cursor, Read},
};

use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// The longest line outside XML: 1 MiB.
pub(super) const MAX_LINE_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 1 << 16;
const NO_BREAK_SPACE: [u8; 2] = [0xc2, 0xa0];

/// A line, or a piece of one that is over the limit.
pub(super) struct Line<'a> {
    pub bytes: &'a [u8],
    pub number: u64,
    /// Whether the line goes on in the next piece.
    pub goes_on: bool,
}

pub(super) struct Lines<'a> {
    reader: Box<dyn Read + 'a>,
    buffer: Vec<u8>,
    /// The part of the buffer that is read but not handed out.
    start: usize,
    end: usize,
    /// The LFs and the CRs that have been passed.
    ends: [u64; 2],
    has_lf: bool,
    at_end: bool,
}

impl<'a> Lines<'a> {
    /// Reads UTF-8 or UTF-16, with or without a byte-order mark.
    pub fn new(mut reader: impl Read + 'a) -> io::Result<Self> {
        let mut head = Vec::new();
        reader.by_ref().take(4).read_to_end(&mut head)?;
        // Our formats start with an ASCII character, so a zero byte beside it means UTF-16.
        let encoding = match head[..] {
            [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd] | [0xfd, b'7', ..] | [b'P', b'K', 3, 4] => {
                return Err(io::Error::other("it is compressed; unpack it, or pipe it in as `-`"));
            }
            [0xff, 0xfe, 0, 0] | [0, 0, 0xfe, 0xff] => {
                return Err(io::Error::other("it is UTF-32; save the file as UTF-8"));
            }
            [1..=0x7f, 0, _, 0] => Some(UTF_16LE),
            [0, 1..=0x7f, 0, _] => Some(UTF_16BE),
            _ => None,
        };
        let decoded = DecodeReaderBytesBuilder::new()
            .encoding(encoding)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(Cursor::new(head).chain(reader));
        let buffer = vec![0; CHUNK_BYTES];
        let reader = Box::new(decoded);
        Ok(Self { reader, buffer, start: 0, end: 0, ends: [0; 2], has_lf: false, at_end: false })
    }

    /// A lone CR ends a line too, as a progress bar means it to, but is counted only in a file
    /// that shows no LF.
    pub fn next(&mut self) -> io::Result<Option<Line<'_>>> {
        let mut searched = 0;
        let length = loop {
            let unread = &self.buffer[self.start..self.end];
            match memchr::memchr2(b'\n', b'\r', &unread[searched..]) {
                Some(found) => break searched + found,
                None if unread.is_empty() && self.at_end => return Ok(None),
                None if self.at_end || unread.len() > MAX_LINE_BYTES => break unread.len(),
                None => searched = unread.len(),
            }
            self.fill()?;
        };
        let (start, number) = (self.start, 1 + self.ends[usize::from(!self.has_lf)]);
        let goes_on = length > MAX_LINE_BYTES;
        self.start += length;
        if !goes_on && self.start < self.end {
            self.ends[usize::from(self.buffer[self.start] == b'\r')] += 1;
            self.start += 1;
        }
        Ok(Some(Line { bytes: &self.buffer[start..start + length], number, goes_on }))
    }

    fn fill(&mut self) -> io::Result<()> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == self.buffer.len() {
            self.buffer.resize(self.end + CHUNK_BYTES, 0);
        }
        match self.reader.read(&mut self.buffer[self.end..]) {
            Ok(count) => (self.end, self.at_end) = (self.end + count, count == 0),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        self.has_lf = self.has_lf || memchr::memchr(b'\n', &self.buffer[..self.end]).is_some();
        Ok(())
    }
}

/// A line without the escape sequences that colour it, or the no-break spaces of a web page.
pub(super) fn without_escapes(line: &[u8]) -> Cow<'_, [u8]> {
    if memchr::memchr2(0x1b, NO_BREAK_SPACE[0], line).is_none() {
        return Cow::Borrowed(line);
    }
    let mut pieces = line.split(|&byte| byte == 0x1b);
    let mut plain = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let end = piece.iter().position(u8::is_ascii_alphabetic).filter(|_| piece[0] == b'[');
        plain.extend(&piece[end.map_or(0, |end| end + 1)..]);
    }
    plain.dedup_by(|next, previous| {
        let is_space = [*previous, *next] == NO_BREAK_SPACE;
        if is_space {
            *previous = b' ';
        }
        is_space
    });
    Cow::Owned(plain)
}
