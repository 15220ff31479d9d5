//! Finds out from its content what a file holds, and reads each part of it in one pass.
//!
//! A pasted terminal or issue can hold several kinds, with anything between them.

mod graph;
mod lines;
pub(crate) mod log;
mod smi;
mod system;
pub(crate) mod table;
mod xml;

use std::io::{self, Read};

use lines::{Line, Lines, MAX_LINE_BYTES, without_escapes};
use memchr::memmem::Finder;
use util::text::quoted;

use crate::{Evidence, FileKind, Source, TopoError, source::Seen};

const EXPECTED: &str = "plain text in UTF-8: NCCL's topology or graph XML, a log made with \
                        NCCL_DEBUG=INFO, the output of `nvidia-smi topo -m`, or a table of nccl-tests";

/// Adds what `reader` holds to `evidence`, and says what that was.
pub(crate) fn read(
    file: &Source,
    reader: impl Read,
    evidence: &mut Evidence,
) -> Result<Vec<FileKind>, TopoError> {
    let unreadable = |reason: io::Error| TopoError::Unreadable { file: file.to_string(), reason };
    let mut lines = Lines::new(reader);
    let mut scanner = Scanner {
        file,
        evidence,
        kinds: Vec::new(),
        first_words: None,
        doctype: None,
        xml: None,
        log: log::Reader::new(file),
        smi: smi::Reader::default(),
        tables: table::Reader::new(file),
        gpu_column: Finder::new("GPU0"),
    };
    while let Some(line) = lines.next().map_err(unreadable)? {
        scanner.line(&line)?;
    }
    scanner.finish()
}

/// Offers each line to the readers of the different kinds, in turn.
struct Scanner<'a> {
    file: &'a Source,
    evidence: &'a mut Evidence,
    kinds: Vec<FileKind>,
    /// The first line that is not blank, to show if the file holds nothing that is known.
    first_words: Option<Seen<String>>,
    /// The line of the first DOCTYPE or entity declaration.
    doctype: Option<u64>,
    /// The XML document that is being collected.
    xml: Option<xml::Document>,
    log: log::Reader,
    smi: smi::Reader,
    tables: table::Reader,
    gpu_column: Finder<'static>,
}

impl Scanner<'_> {
    fn line(&mut self, line: &Line) -> Result<(), TopoError> {
        let bytes = without_escapes(line.bytes);
        let at = || self.file.on_line(line.number);
        if self.first_words.is_none() && !bytes.trim_ascii().is_empty() {
            let words = String::from_utf8_lossy(&bytes[..bytes.len().min(400)]).trim().to_owned();
            self.first_words = Some(Seen { value: words, at: at() });
        }
        if self.xml.is_some() {
            return self.xml_line(&bytes, line);
        }
        if !line.continues
            && let Some(before) = self.log.line(&bytes, line.number, &mut self.evidence.run)
        {
            self.tables.interrupted(before, line.number);
            return Ok(());
        }
        for start in memchr::memchr_iter(b'<', &bytes) {
            if bytes[start..].starts_with(b"<!DOCTYPE") || bytes[start..].starts_with(b"<!ENTITY") {
                self.doctype.get_or_insert(line.number);
            }
            let alone = start == 0 && line.number < 100 && !self.log.is_log();
            if let Some(document) = xml::Document::starting(&bytes[start..], alone, at) {
                if let Some(line) = self.doctype {
                    return Err(xml::no_entities(self.file.on_line(line)));
                }
                self.xml = Some(document);
                return self.xml_line(&bytes[start..], line);
            }
        }
        if line.continues {
            let problem =
                format!("the line is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20);
            return Err(TopoError::malformed(at(), problem, EXPECTED));
        }
        if (self.smi.is_open() || self.gpu_column.find(&bytes).is_some())
            && self.smi.line(&String::from_utf8_lossy(&bytes), at())?
        {
            return Ok(());
        }
        self.tables.line(&bytes, line.number);
        Ok(())
    }

    fn xml_line(&mut self, bytes: &[u8], line: &Line) -> Result<(), TopoError> {
        let Some(document) = &mut self.xml else { return Ok(()) };
        if document.push(bytes, line.number)? { self.finish_xml() } else { Ok(()) }
    }

    fn finish_xml(&mut self) -> Result<(), TopoError> {
        let Some(document) = self.xml.take() else { return Ok(()) };
        let root = document.parse()?;
        if root.name == "system" {
            self.evidence.add_topology(system::read(&root)?);
            self.kinds.push(FileKind::Topology);
        } else {
            self.evidence.run.add_rings(graph::read(&root)?);
            self.kinds.push(FileKind::Graph);
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<FileKind>, TopoError> {
        self.finish_xml()?;
        let Self { file, evidence, mut kinds, first_words, log, smi, tables, .. } = self;
        kinds.extend(log.is_log().then_some(FileKind::Log));
        log.finish(&mut evidence.run);
        let near_miss = smi.near_miss();
        for topology in smi.finish()? {
            evidence.add_topology(topology);
            kinds.push(FileKind::Matrix);
        }
        let header_only = tables.header_only();
        kinds.extend(tables.finish(evidence).then_some(FileKind::Table));
        kinds.sort_unstable();
        kinds.dedup();
        if !kinds.is_empty() {
            return Ok(kinds);
        }
        if let Some(error) = near_miss.or(header_only) {
            return Err(error);
        }
        Err(match first_words {
            Some(Seen { value, at }) => TopoError::malformed(
                at,
                format!("the file starts with {}", quoted(&value)),
                EXPECTED,
            ),
            None => TopoError::malformed(file.on_line(1), "the file is empty", EXPECTED),
        })
    }
}

/// The words of a line, which may have been set as a table in Markdown.
fn cells(line: &str) -> impl Iterator<Item = &str> {
    line.split(|c: char| c.is_whitespace() || c == '|').filter(|word| !word.is_empty())
}

/// A whole number as NCCL writes them, in decimal or with `0x`.
fn integer(text: &str) -> Option<i128> {
    match text.trim().strip_prefix("0x") {
        Some(hex) => i128::from_str_radix(hex, 16).ok(),
        None => text.trim().parse().ok(),
    }
}
