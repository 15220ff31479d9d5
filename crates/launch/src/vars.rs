//! The key-value map, read with errors that name the variable.

use std::{collections::BTreeMap, ops::RangeInclusive};

use mesh::MAX_RANKS;

use crate::LaunchError;

pub(crate) struct Vars(BTreeMap<String, String>);

impl Vars {
    pub fn new<K: Into<String>, V: Into<String>>(vars: impl IntoIterator<Item = (K, V)>) -> Self {
        Self(vars.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn number(
        &self,
        name: &'static str,
        range: RangeInclusive<u32>,
    ) -> Result<Option<u32>, LaunchError> {
        self.parsed(name, |text| {
            let number = text.trim().parse().ok().filter(|number| range.contains(number));
            number
                .ok_or_else(|| format!("a whole number from {} to {}", range.start(), range.end()))
        })
    }

    /// A number from 1 to `most`, or to the limit on ranks.
    pub fn count(
        &self,
        name: Option<&'static str>,
        most: Option<u32>,
    ) -> Result<Option<u32>, LaunchError> {
        name.map_or(Ok(None), |name| self.number(name, 1..=most.unwrap_or(MAX_RANKS)))
    }

    /// A number from 0 to just under `count`.
    pub fn index(
        &self,
        name: Option<&'static str>,
        count: u32,
    ) -> Result<Option<u32>, LaunchError> {
        name.map_or(Ok(None), |name| self.number(name, 0..=count - 1))
    }

    /// The value of `name`, if it is set. `parse` fails with a description of a good value.
    pub fn parsed<T>(
        &self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, LaunchError> {
        self.get(name)
            .map(|text| parse(text).map_err(|expected| self.bad_value(name, expected)))
            .transpose()
    }

    pub fn bad_value(&self, variable: &'static str, expected: String) -> LaunchError {
        let value = self.get(variable).unwrap_or_default().to_owned();
        LaunchError::BadValue { variable, value, expected }
    }
}
