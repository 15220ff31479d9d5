//! Typed values in any store.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use mesh::Rank;
use serde::{Serialize, de::DeserializeOwned};

use crate::{BuildError, CommError, CommErrorKind, Result, Store};

/// A store that holds JSON, under a prefix.
#[derive(Clone)]
pub struct JsonStore {
    store: Arc<dyn Store>,
    prefix: String,
    /// The rank that the store lives and dies with.
    host: Option<Rank>,
    /// From when, and for how long, calls that time out are repeated.
    retries: Option<(Instant, Duration)>,
}

impl JsonStore {
    /// A failure of `store` is blamed on the rank that is its `host`.
    pub fn new(store: Arc<dyn Store>, host: Option<Rank>) -> Self {
        Self { store, prefix: "meshplan".to_owned(), host, retries: None }
    }

    /// The keys under `name`.
    pub fn scoped(&self, name: &str) -> Self {
        Self { prefix: self.key(name), ..self.clone() }
    }

    /// The same keys, but calls that time out are repeated for `duration` from now.
    pub fn retry_for(&self, duration: Duration) -> Self {
        Self { retries: Some((Instant::now(), duration)), ..self.clone() }
    }

    /// As [`Store::set`].
    pub fn set(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.attempt(|| self.store.set(&self.key(name), &serde_json::to_vec(value)?))
    }

    /// As [`Store::set_if_absent`].
    pub fn set_if_absent(&self, name: &str, value: &impl Serialize) -> Result<bool> {
        self.attempt(|| self.store.set_if_absent(&self.key(name), &serde_json::to_vec(value)?))
    }

    /// As [`Store::get`].
    pub fn get<T: DeserializeOwned>(&self, name: &str, wait: Duration) -> Result<Option<T>> {
        let key = self.key(name);
        self.attempt(|| {
            let Some(json) = self.store.get(&key, wait)? else { return Ok(None) };
            serde_json::from_slice(&json).map(Some).map_err(|error| {
                io::Error::other(format!("{key} is not what this meshplan writes: {error}"))
            })
        })
    }

    /// A key left behind is only untidy, so a failure is not reported.
    pub fn remove(&self, name: &str) {
        let _ = self.store.remove(&self.key(name));
    }

    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix)
    }

    fn attempt<T>(&self, call: impl Fn() -> io::Result<T>) -> Result<T> {
        let has_time = || self.retries.is_some_and(|(since, duration)| since.elapsed() < duration);
        loop {
            match call() {
                Ok(value) => return Ok(value),
                Err(error) if error.kind() == io::ErrorKind::TimedOut && has_time() => {}
                Err(error) => {
                    return Err(CommError::new(
                        CommErrorKind::Store,
                        format!("the store failed: {error}"),
                    )
                    .with_fix("check that every rank reaches it and runs one meshplan version")
                    .with_ranks(self.host));
                }
            }
        }
    }
}
