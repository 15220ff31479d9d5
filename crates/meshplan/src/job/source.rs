//! The text of a job file: parsing it, and pointing into it.

use std::{marker::PhantomData, sync::Arc};

use mesh::text::{garbles, quoted, saving_fault, suggest};
use serde::{Deserialize, de::DeserializeSeed};

use super::{
    JobError, bounds,
    error::Location,
    locate::{FOUND, FailAt},
    schema::JobFile,
    values::Version,
};

/// The two ways to write a job file or saved plan. Their keys are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Syntax {
    /// TOML.
    Toml,
    /// JSON.
    Json,
}

const BACKSLASH: &str =
    "between double quotes a backslash starts an escape; write a path with / or with \\\\";

#[derive(Clone, Debug)]
pub(super) struct Source {
    name: String,
    text: Arc<String>,
}

/// What a parser said, and where.
struct Failure {
    message: String,
    /// The dotted path of the key being read, or empty.
    path: String,
    line: usize,
    /// Whether the text is no TOML or JSON at all, whatever its keys.
    is_syntax: bool,
}

/// Reads the version alone, since a newer format may have keys that this one refuses.
#[derive(Deserialize)]
struct Versioned {
    #[expect(dead_code, reason = "reading it is the check")]
    format: Version,
}

impl Source {
    pub fn new(name: &str, mut text: String) -> Self {
        text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
        if text.contains('\r') {
            text = text.replace("\r\n", "\n");
            text = text.replace('\r', "\n");
        }
        Self { name: name.to_owned(), text: text.into() }
    }

    pub fn parse(&self) -> Result<JobFile, JobError> {
        bounds::check(&self.text, self.syntax())
            .map_err(|excess| JobError::new(excess.message).at(Some(self.location(excess.line))))?;
        let mut file = self.deserialize(PhantomData::<JobFile>).map_err(|failure| {
            let version = self.deserialize(PhantomData::<Versioned>).err();
            let failure = version.filter(|version| version.path == "format").unwrap_or(failure);
            JobError::new(printable(&self.explain(&failure), 600))
                .at(Some(self.location(failure.line)))
        })?;
        // "C:\temp\new" parses, but to a tab and a line end.
        if let Some(path) = file.paths().find(|it| it.to_string_lossy().contains(char::is_control))
        {
            let path = quoted(&path.to_string_lossy());
            return Err(JobError::new(format!(
                "{}: the path {path} has a control character: {BACKSLASH}",
                printable(&self.name, 400)
            )));
        }
        Ok(file)
    }

    /// The line of `key`, in whichever table holds it.
    pub fn find(&self, key: &str) -> Option<Location> {
        let failure = self.deserialize(FailAt::new(key)).err()?;
        failure.message.contains(FOUND).then(|| self.location(failure.line))
    }

    fn syntax(&self) -> Syntax {
        if self.text.trim_start().starts_with('{') { Syntax::Json } else { Syntax::Toml }
    }

    fn deserialize<'a, S: DeserializeSeed<'a>>(&'a self, seed: S) -> Result<S::Value, Failure> {
        let mut track = serde_path_to_error::Track::new();
        let mut is_syntax = true;
        let outcome = match self.syntax() {
            Syntax::Toml => toml::Deserializer::parse(&self.text)
                .and_then(|toml| {
                    is_syntax = false;
                    seed.deserialize(serde_path_to_error::Deserializer::new(toml, &mut track))
                })
                .map_err(|error| {
                    let before = self.text.bytes().take(error.span().map_or(0, |span| span.start));
                    (error.message().to_owned(), 1 + before.filter(|&byte| byte == b'\n').count())
                }),
            Syntax::Json => {
                let mut json = serde_json::Deserializer::from_str(&self.text);
                seed.deserialize(serde_path_to_error::Deserializer::new(&mut json, &mut track))
                    .and_then(|value| json.end().map(|()| value))
                    .map_err(|error| {
                        is_syntax = !error.is_data();
                        let message = error.to_string();
                        let words =
                            message.rsplit_once(" at line ").map_or(&*message, |split| split.0);
                        (words.to_owned(), error.line())
                    })
            }
        };
        outcome.map_err(|(message, line)| {
            let path = track.path().to_string().trim_end_matches(['.', '?']).to_owned();
            Failure { message, path, line, is_syntax }
        })
    }

    /// Rewords serde's messages so that each names the key and a fix.
    fn explain(&self, Failure { message, path, line, is_syntax }: &Failure) -> String {
        if let Some((key, known)) =
            message.strip_prefix("unknown field `").and_then(|rest| rest.rsplit_once("`, expected"))
        {
            return unknown_key(key, known.split('`').skip(1).step_by(2).collect());
        }
        if (*is_syntax || self.text.trim().is_empty())
            && let Some(cause) = self.hidden_cause(*line, message)
        {
            return cause;
        }
        match (message.as_str(), self.syntax()) {
            ("missing field `format`", Syntax::Toml) => {
                "the format version is missing; start the file with format = 1".to_owned()
            }
            ("missing field `format`", Syntax::Json) => {
                "the format version is missing; add \"format\": 1".to_owned()
            }
            (_, syntax) if path.is_empty() => {
                let syntax = if syntax == Syntax::Json { "JSON" } else { "TOML" };
                format!("this is not valid {syntax}: {message}")
            }
            _ => format!("{path}: {message}"),
        }
    }

    /// Why `line` may not have parsed, where the parser's `message` would not tell.
    fn hidden_cause(&self, line: usize, message: &str) -> Option<String> {
        let text = self.text.lines().nth(line.saturating_sub(1)).unwrap_or_default().trim();
        let is_key = |key: &str| key.chars().all(|c| c.is_ascii_lowercase() || c == '_');
        saving_fault(&self.text, line).or_else(|| {
            if text.contains('\\') && ["escape", "unicode"].iter().any(|it| message.contains(it)) {
                return Some(BACKSLASH.to_owned());
            }
            let is_yaml = text == "---" || text.split_once(':').is_some_and(|(key, _)| is_key(key));
            (is_yaml && self.syntax() == Syntax::Toml)
                .then(|| "this looks like YAML; write TOML, as `key = value`, or JSON".to_owned())
        })
    }

    fn location(&self, line: usize) -> Location {
        let line = line.clamp(1, self.text.lines().count().max(1));
        let excerpt = printable(self.text.lines().nth(line - 1).unwrap_or("").trim(), 100);
        Location { file: printable(&self.name, 400), line, excerpt }
    }
}

pub(super) fn unknown_key(key: &str, known: Vec<&str>) -> String {
    let unmodelled = ["offload", "quantiz", "quantis", "qlora", "nvme", "paged"];
    if unmodelled.iter().any(|word| key.to_lowercase().contains(word)) {
        return format!(
            "{} is not modelled: estimates keep all state on the GPU, unquantised; remove the key",
            quoted(key)
        );
    }
    let top_level = known.contains(&"format");
    let table = super::overrides::table_of(key).filter(|_| {
        top_level
            || known
                .iter()
                .any(|key| super::overrides::table_of(key).is_some_and(|_| *key != "axes"))
    });
    let hint = match (key, table) {
        ("findings", _) if top_level => {
            "this looks like the report of --format json; write a plan that can be read back with --save".to_owned()
        }
        _ if key.starts_with("lora") => "give the share of the weights that train as `trainable`".to_owned(),
        (_, Some(table)) => format!("it belongs under [{table}]"),
        _ => suggest(key, known),
    };
    format!("unknown key {}; {hint}", quoted(key))
}

/// Text from a file, safe to print on one line of a terminal.
pub(super) fn printable(text: &str, most: usize) -> String {
    let mut shown = String::new();
    for (count, c) in text.chars().enumerate() {
        if count == most {
            return shown + "…";
        }
        if garbles(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}
