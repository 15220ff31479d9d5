//! The text of a job file: parsing it, and pointing into it.

use std::sync::Arc;

use mesh::Diagnostic;
use serde::{Deserialize, de::DeserializeOwned};
use serde_path_to_error::{Path, Segment};
use util::text::{excerpt, quoted};

use super::{JobError, error::Location, keys, limits, locate, tables::JobFile, values::Version};

/// The two ways to write a job file or saved plan. Their keys are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Syntax {
    /// TOML.
    Toml,
    /// JSON.
    Json,
}

/// A file's name and text, with LF for every line end.
#[derive(Clone, Debug)]
pub(super) struct Source {
    name: String,
    text: Arc<String>,
}

/// An error of the parser.
struct ParseError {
    /// The parser's own words, which are only ever shown.
    message: String,
    /// The byte of the text at which it stopped.
    offset: usize,
    /// The key that was being read, or `None` if the text is no TOML or JSON at all.
    path: Option<Path>,
}

/// Reads the version alone, since a newer format may have keys that this one refuses.
#[derive(Deserialize)]
struct VersionOnly {
    format: Option<Version>,
}

impl Source {
    pub fn new(name: &str, text: String) -> Self {
        Self { name: excerpt(name, 400), text: text.into() }
    }

    pub fn parse(&self) -> Result<JobFile, JobError> {
        if let Err(excess) = limits::check(&self.text, self.syntax()) {
            return Err(self.error_at(excess.offset, excess.diagnostic));
        }
        let mut file: JobFile = self.deserialize().map_err(|error| self.explain(&error))?;
        // "C:\temp\new" parses, but to a tab and a line end.
        for (key, path) in file.paths() {
            let path = path.to_string_lossy();
            if path.contains(char::is_control) {
                let cause = format!("the path {} has a control character", quoted(&path));
                let fix = "between double quotes a backslash starts an escape, so write a path \
                           with / or with \\\\";
                let diagnostic = Diagnostic::new(cause).with_fix(fix).about(key);
                return Err(JobError::at(diagnostic, self.locate([key])));
            }
        }
        Ok(file)
    }

    /// The line of the first of `keys` that the file has.
    pub fn locate<'a>(&self, keys: impl IntoIterator<Item = &'a str>) -> Option<Location> {
        let offsets = locate::key_offsets(&self.text, self.syntax());
        keys.into_iter().find_map(|key| offsets.get(key)).map(|&offset| self.location(offset))
    }

    fn syntax(&self) -> Syntax {
        if self.text.trim_start().starts_with('{') { Syntax::Json } else { Syntax::Toml }
    }

    fn deserialize<T: DeserializeOwned>(&self) -> Result<T, ParseError> {
        match self.syntax() {
            Syntax::Toml => {
                let failed = |error: &toml::de::Error, path: Option<&Path>| ParseError {
                    message: error.message().to_owned(),
                    offset: error.span().map_or(0, |span| span.start),
                    path: path.cloned(),
                };
                let toml = toml::Deserializer::parse(&self.text).map_err(|e| failed(&e, None))?;
                serde_path_to_error::deserialize(toml)
                    .map_err(|error| failed(error.inner(), Some(error.path())))
            }
            Syntax::Json => {
                let failed = |error: &serde_json::Error, path: Option<&Path>| ParseError {
                    message: error.to_string(),
                    offset: self.offset_of(error.line(), error.column()),
                    path: path.filter(|_| error.is_data()).cloned(),
                };
                let mut json = serde_json::Deserializer::from_str(&self.text);
                let value = serde_path_to_error::deserialize(&mut json)
                    .map_err(|error| failed(error.inner(), Some(error.path())))?;
                json.end().map_err(|error| failed(&error, None))?;
                Ok(value)
            }
        }
    }

    /// Reports a parser's error, or the version if that is newer or missing.
    fn explain(&self, error: &ParseError) -> JobError {
        let Some(path) = &error.path else { return self.syntax_error(error) };
        match self.deserialize::<VersionOnly>() {
            Ok(VersionOnly { format: None }) if path.iter().next().is_none() => {
                self.missing_version()
            }
            Err(ParseError { message, offset, path: Some(path) }) => {
                self.error_at(offset, bad_key(&path, &message))
            }
            _ => self.error_at(error.offset, bad_key(path, &error.message)),
        }
    }

    fn syntax_error(&self, error: &ParseError) -> JobError {
        let syntax = if self.syntax() == Syntax::Json { "JSON" } else { "TOML" };
        // Quoting shows the invisible characters that pasting can leave, such as a no-break space.
        let rest = &self.text[self.text.floor_char_boundary(error.offset)..];
        let found: String = rest.chars().take_while(|&c| c != '\n').take(20).collect();
        let place =
            if found.is_empty() { "the end of the line".to_owned() } else { quoted(&found) };
        let cause =
            format!("this is not valid {syntax} at {place}: {}", excerpt(&error.message, 300));
        self.error_at(error.offset, Diagnostic::new(cause))
    }

    fn missing_version(&self) -> JobError {
        let is_empty = self.text.trim().is_empty();
        let cause = if is_empty { "the file is empty" } else { "the format version is missing" };
        let fix = match self.syntax() {
            Syntax::Toml => "start the file with format = 1",
            Syntax::Json => "add \"format\": 1",
        };
        self.error_at(0, Diagnostic::new(cause).with_fix(fix).about("format"))
    }

    /// The offset of a line and a byte in it, both counted from 1.
    fn offset_of(&self, line: usize, column: usize) -> usize {
        let earlier_lines = self.text.split_inclusive('\n').take(line.saturating_sub(1));
        earlier_lines.map(str::len).sum::<usize>() + column.saturating_sub(1)
    }

    fn error_at(&self, offset: usize, diagnostic: Diagnostic) -> JobError {
        JobError::at(diagnostic, Some(self.location(offset)))
    }

    fn location(&self, offset: usize) -> Location {
        // An error at the very end belongs to the last line that has text.
        let offset = self.text.floor_char_boundary(offset.min(self.text.trim_ascii_end().len()));
        let line = 1 + self.text[..offset].matches('\n').count();
        let text = self.text.lines().nth(line - 1).unwrap_or_default();
        Location { file: self.name.clone(), line, excerpt: excerpt(text, 100) }
    }
}

/// The error for the key at `path`, which is unknown or has a value that the parser refused.
fn bad_key(path: &Path, parser_message: &str) -> Diagnostic {
    let names: Vec<&str> = path
        .iter()
        .filter_map(|segment| match segment {
            Segment::Map { key } => Some(key.as_str()),
            _ => None,
        })
        .collect();
    if let Some((name, table)) = names.split_last()
        && let Some(known) = keys::keys_at(table)
        && !known.contains(name)
    {
        return keys::unknown(name, table, known);
    }
    let place =
        if names.is_empty() { "the job".to_owned() } else { excerpt(&path.to_string(), 200) };
    let diagnostic =
        Diagnostic::new(format!("{place} is not valid")).with_fix(excerpt(parser_message, 400));
    match keys::all().find(|&(table, key)| names.starts_with(&[table, key])) {
        Some((_, key)) => diagnostic.about(key),
        None => diagnostic,
    }
}
