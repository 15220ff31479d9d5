//! Files of one JSON value on each line.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let rows = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
    let rows: Vec<T> =
        rows.collect::<Result<_, _>>().with_context(|| path.display().to_string())?;
    ensure!(!rows.is_empty(), "{} holds no row", path.display());
    Ok(rows)
}
