//! Splits a stream into lines, whatever their ends and however long they are.

use std::{
    borrow::Cow,
    io::{self, Read},
};

use util::file::utf8_reader;

/// The longest line outside XML: 1 MiB.
pub(super) const MAX_LINE_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 1 << 16;
const NO_BREAK_SPACE: [u8; 2] = [0xc2, 0xa0];

/// A line, or a piece of one that is over the limit.
pub(super) struct Line<'a> {
    pub bytes: &'a [u8],
    pub number: u64,
    /// Whether the line goes on in the next piece.
    pub continues: bool,
}

pub(super) struct Lines<'a> {
    reader: Box<dyn Read + 'a>,
    buffer: Vec<u8>,
    /// The part of the buffer that is read but not handed out.
    start: usize,
    end: usize,
    /// How many of each line end have been passed.
    lfs: u64,
    crs: u64,
    has_lf: bool,
    at_end: bool,
}

impl<'a> Lines<'a> {
    /// Reads UTF-8, or UTF-16 with a byte-order mark.
    pub fn new(reader: impl Read + 'a) -> Self {
        Self {
            reader: Box::new(utf8_reader(reader)),
            buffer: vec![0; CHUNK_BYTES],
            start: 0,
            end: 0,
            lfs: 0,
            crs: 0,
            has_lf: false,
            at_end: false,
        }
    }

    /// A lone CR ends a line too, since progress bars use it so. It counts towards line numbers only
    /// in a file that has no LF.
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
        let start = self.start;
        let number = 1 + if self.has_lf { self.lfs } else { self.crs };
        let continues = length > MAX_LINE_BYTES;
        self.start += length;
        if !continues && self.start < self.end {
            match self.buffer[self.start] {
                b'\r' => self.crs += 1,
                _ => self.lfs += 1,
            }
            self.start += 1;
        }
        Ok(Some(Line { bytes: &self.buffer[start..start + length], number, continues }))
    }

    fn fill(&mut self) -> io::Result<()> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        if self.end == self.buffer.len() {
            self.buffer.resize(self.end + CHUNK_BYTES, 0);
        }
        match self.reader.read(&mut self.buffer[self.end..]) {
            Ok(0) => self.at_end = true,
            Ok(count) => self.end += count,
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
    let mut stripped = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let end = piece.iter().position(u8::is_ascii_alphabetic).filter(|_| piece[0] == b'[');
        stripped.extend(&piece[end.map_or(0, |end| end + 1)..]);
    }
    stripped.dedup_by(|next, previous| {
        let is_space = [*previous, *next] == NO_BREAK_SPACE;
        if is_space {
            *previous = b' ';
        }
        is_space
    });
    Cow::Owned(stripped)
}
