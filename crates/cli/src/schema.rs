//! `meshplan schema`. The sources are in `schemas/`, and tests hold them to the real output and to
//! the reader of job files.

use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::output;

/// The definitions that several schemas use.
const SHARED: &str = include_str!("../schemas/shared.json");

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What to describe
    #[arg(value_enum, ignore_case = true)]
    name: Name,
}

const EXAMPLES: &str = "\
The schema is JSON, whatever --format says.

Examples:
  meshplan schema job > job.schema.json
  meshplan schema estimate";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Name {
    /// Job files and saved plans, in TOML or JSON
    Job,
    /// The JSON of `meshplan plan`
    Plan,
    /// The JSON of `meshplan env`
    Env,
    /// The JSON of `meshplan axes`
    Axes,
    /// The JSON of `meshplan check`
    Check,
    /// The JSON of `meshplan train`
    Train,
    /// The JSON of `meshplan doctor`
    Doctor,
    /// The JSON of `meshplan estimate`
    Estimate,
    /// The JSON of `meshplan search`
    Search,
    /// The JSON of `meshplan export`
    Export,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    output::print_text(&format!("{:#}\n", args.name.schema()?))?;
    Ok(ExitCode::SUCCESS)
}

impl Name {
    fn source(self) -> &'static str {
        match self {
            Self::Job => unreachable!("the library derives it"),
            Self::Plan => include_str!("../schemas/plan.json"),
            Self::Env => include_str!("../schemas/env.json"),
            Self::Axes => include_str!("../schemas/axes.json"),
            Self::Check => include_str!("../schemas/check.json"),
            Self::Train => include_str!("../schemas/train.json"),
            Self::Doctor => include_str!("../schemas/doctor.json"),
            Self::Estimate => include_str!("../schemas/estimate.json"),
            Self::Search => include_str!("../schemas/search.json"),
            Self::Export => include_str!("../schemas/export.json"),
        }
    }

    /// One document that refers to no other and has only standard keywords.
    pub fn schema(self) -> Result<Value> {
        if let Self::Job = self {
            return Ok(meshplan::Job::json_schema());
        }
        let mut schema: Value = serde_json::from_str(self.source())?;
        let mut used = Map::new();
        expand(&mut schema, &serde_json::from_str(SHARED)?, &mut used)?;
        for (name, definition) in used {
            schema["$defs"][name] = definition;
        }
        Ok(schema)
    }
}

/// Points each reference to `shared.json` at a copy in `used`, and turns each `x-names` into a pattern.
fn expand(node: &mut Value, shared: &Value, used: &mut Map<String, Value>) -> Result<()> {
    let keywords = match node {
        Value::Array(items) => return items.iter_mut().try_for_each(|it| expand(it, shared, used)),
        Value::Object(keywords) => keywords,
        _ => return Ok(()),
    };
    let reference = keywords.get("$ref").and_then(Value::as_str);
    if let Some(name) = reference.and_then(|it| it.strip_prefix("shared.json#/$defs/")) {
        let name = name.to_owned();
        let found = shared["$defs"].get(&name);
        let mut definition = found.with_context(|| format!("shared.json lacks {name}"))?.clone();
        expand(&mut definition, shared, used)?;
        keywords["$ref"] = json!(format!("#/$defs/{name}"));
        used.insert(name, definition);
    }
    if let Some(names) = keywords.remove("x-names") {
        let names = serde_json::from_value::<Names>(names)?.pattern(&keywords["examples"]);
        keywords.insert("pattern".to_owned(), names.into());
    }
    keywords.values_mut().try_for_each(|it| expand(it, shared, used))
}

/// The spellings that a key takes besides its `examples`.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Names {
    aliases: Vec<String>,
    /// The punctuation that does not count, as the inside of a character class.
    ignoring: String,
    /// A pattern for values that are no names.
    or: Option<String>,
}

impl Names {
    /// JSON Schema has no flag for letter case, so each letter is a class.
    fn pattern(&self, examples: &Value) -> String {
        let gap = format!("[{}]*", self.ignoring);
        let spelling = |name: &str| -> String {
            let class = |c: char| match c {
                '0'..='9' => format!("{c}{gap}"),
                _ => format!("[{c}{}]{gap}", c.to_ascii_uppercase()),
            };
            gap.clone()
                + &String::from_iter(name.chars().filter(char::is_ascii_alphanumeric).map(class))
        };
        let names = examples.as_array().into_iter().flatten().filter_map(Value::as_str);
        let names = names.chain(self.aliases.iter().map(String::as_str));
        format!("^(?:{})$", Vec::from_iter(names.map(spelling).chain(self.or.clone())).join("|"))
    }
}
