//! XML as a tree of elements that know their lines.

use memchr::memmem;
use quick_xml::{
    Reader,
    events::{BytesStart, Event},
};
use util::text::quoted;

use crate::{Source, TopoError, source::excerpt};

const ONE_NODE: &str = "the file of one node";

const MAX_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 64;
/// Keeps the tree of a file within the size limit to a few times that size.
const MAX_ELEMENTS: usize = 100_000;
const MAX_ATTRIBUTES: usize = 64;
const MAX_ALL_ATTRIBUTES: usize = 500_000;

/// The text of a document, collected from its first tag to its last.
pub(super) struct Document {
    text: Vec<u8>,
    end_tag: &'static str,
    start: Source,
    /// The line that the text has reached.
    line: u64,
}

impl Document {
    /// A document, if `text` starts with the root of one. Chat prompts in a log have a `<system>`
    /// too, so a root without its version counts only where it stands `alone`.
    pub fn starting(text: &[u8], alone: bool, at: impl Fn() -> Source) -> Option<Self> {
        let roots = [("<system", "</system"), ("<graphs", "</graphs")];
        let (root, end_tag) =
            roots.into_iter().find(|(root, _)| text.starts_with(root.as_bytes()))?;
        let rest = &text[root.len()..];
        let spaced = rest.trim_ascii_start();
        let is_root =
            spaced.starts_with(b"version") || alone && matches!(spaced, [] | [b'>' | b'/', ..]);
        let start = is_root.then(at)?;
        Some(Self { text: Vec::new(), end_tag, line: start.line()?, start })
    }

    /// Adds a piece of a line, and says whether it ends the document.
    pub fn push(&mut self, bytes: &[u8], line: u64) -> Result<bool, TopoError> {
        let searched = self.text.len().saturating_sub(self.end_tag.len());
        self.text.push(if line > self.line { b'\n' } else { b'\r' });
        if line == self.line && self.text.len() > super::MAX_LINE_BYTES {
            // A line over the limit comes in pieces, which may end in the middle of a word.
            self.text.pop();
        }
        self.line = line;
        self.text.extend(bytes);
        if self.text.len() > MAX_BYTES {
            let problem = format!("the XML is larger than the limit of {} MiB", MAX_BYTES >> 20);
            return Err(TopoError::malformed(self.start.on_line(line), problem, ONE_NODE));
        }
        Ok(memmem::find(&self.text[searched..], self.end_tag.as_bytes()).is_some())
    }

    pub fn parse(self) -> Result<Element, TopoError> {
        // Web pages and word processors change spaces and quotes.
        let text =
            String::from_utf8_lossy(&self.text).replace('\u{a0}', " ").replace(['“', '”'], "\"");
        let mut reader = Reader::from_str(&text);
        reader.config_mut().allow_dangling_amp = true;
        let mut line = self.start.line().unwrap_or(1);
        // The bytes whose line ends are counted in `line`.
        let mut counted = 0;
        let mut open: Vec<Element> = Vec::new();
        let mut elements = 0;
        let mut attributes = 0;
        loop {
            let position = (reader.buffer_position() as usize).min(text.len());
            line += memchr::memchr_iter(b'\n', &text.as_bytes()[counted..position]).count() as u64;
            counted = position;
            let at = self.start.on_line(line);
            let expected = || match open.last() {
                Some(Element { name, at, .. }) => {
                    format!("</{}> to close line {}", excerpt(name), at.line().unwrap_or(1))
                }
                None => "a whole tag".to_owned(),
            };
            let (tag, closes) = match reader.read_event() {
                Ok(Event::Start(tag)) => (Some(tag), false),
                Ok(Event::Empty(tag)) => (Some(tag), true),
                Ok(Event::End(_)) => (None, true),
                Ok(Event::DocType(_)) => return Err(no_entities(at)),
                Ok(Event::GeneralRef(name)) if !is_predefined(&name) => {
                    return Err(no_entities(at));
                }
                Ok(Event::Eof) | Err(quick_xml::Error::Syntax(_)) => {
                    return Err(TopoError::malformed(
                        at,
                        "the XML is cut or broken here",
                        expected(),
                    ));
                }
                Err(error) => {
                    return Err(TopoError::malformed(at, excerpt(&error.to_string()), expected()));
                }
                Ok(_) => continue,
            };
            if let Some(tag) = tag {
                elements += 1;
                if open.len() == MAX_DEPTH || elements > MAX_ELEMENTS {
                    let problem = format!(
                        "the XML is over the limit of {MAX_DEPTH} levels or {MAX_ELEMENTS} elements"
                    );
                    return Err(TopoError::malformed(at, problem, ONE_NODE));
                }
                let element = Element::new(&tag, at)?;
                attributes += element.attributes.len();
                if attributes > MAX_ALL_ATTRIBUTES {
                    let problem =
                        format!("the XML is over the limit of {MAX_ALL_ATTRIBUTES} attributes");
                    return Err(TopoError::malformed(element.at, problem, ONE_NODE));
                }
                open.push(element);
            }
            if let Some(done) = open.pop_if(|_| closes) {
                match open.last_mut() {
                    Some(parent) => parent.children.push(done),
                    None => return Ok(done),
                }
            }
        }
    }
}

fn is_predefined(entity: &str) -> bool {
    entity.starts_with('#') || ["amp", "lt", "gt", "quot", "apos"].contains(&entity)
}

pub(super) fn no_entities(at: Source) -> TopoError {
    TopoError::malformed(at, "entities and DOCTYPE are not read", "plain XML, as NCCL writes it")
}

pub(super) struct Element {
    pub name: String,
    pub at: Source,
    pub children: Vec<Element>,
    attributes: Vec<(String, String)>,
}

impl Element {
    fn new(tag: &BytesStart, at: Source) -> Result<Self, TopoError> {
        let mut element = Self {
            name: tag.name().0.to_owned(),
            at,
            children: Vec::new(),
            attributes: Vec::new(),
        };
        for attribute in tag.attributes().take(MAX_ATTRIBUTES) {
            let attribute = attribute.ok().filter(|attribute| !attribute.value.contains('<'));
            let attribute = attribute.ok_or_else(|| {
                element.refuse("is cut or malformed", "distinct attributes, as name=\"value\"")
            })?;
            let mut entities =
                attribute.value.split('&').skip(1).filter_map(|rest| rest.split_once(';'));
            if entities.any(|(name, _)| !is_predefined(name)) {
                return Err(no_entities(element.at));
            }
            element.attributes.push((attribute.key.0.to_owned(), attribute.value.into_owned()));
        }
        Ok(element)
    }

    /// An error at this element. `problem` follows its name, as in `<gpu> lacks sm`.
    pub fn refuse(&self, problem: &str, expected: &str) -> TopoError {
        let problem = format!("<{}> {problem}", excerpt(&self.name));
        TopoError::malformed(self.at.clone(), problem, expected)
    }

    /// Its children with this tag.
    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Self> {
        self.children.iter().filter(move |child| child.name == name)
    }

    /// An attribute, empty if it is missing.
    pub fn text(&self, name: &str) -> &str {
        self.attributes.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value.trim())
    }

    fn parsed<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, TopoError> {
        let text = self.text(name);
        if text.is_empty() {
            return Ok(None);
        }
        let value = parse(text);
        value
            .map(Some)
            .ok_or_else(|| self.refuse(&format!("has {name}={}", quoted(text)), expected))
    }

    pub fn integer<T: TryFrom<i128>>(&self, name: &str) -> Result<Option<T>, TopoError> {
        self.parsed(name, "a whole number in range", |text| super::integer(text)?.try_into().ok())
    }

    pub fn speed(&self, name: &str) -> Result<Option<f64>, TopoError> {
        let speed = |text: &str| text.parse().ok().filter(|speed| (0.0..=1e6).contains(speed));
        self.parsed(name, "a speed in GB/s", speed)
    }

    pub fn required<T>(&self, name: &str, value: Option<T>) -> Result<T, TopoError> {
        value.ok_or_else(|| self.refuse(&format!("lacks {name}"), "it as NCCL writes it"))
    }
}
