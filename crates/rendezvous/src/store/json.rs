//! Typed values in any store.

use std::{
    io::{self, ErrorKind},
    sync::{Arc, OnceLock},
    time::Duration,
};

use mesh::Rank;
use serde::{Serialize, de::DeserializeOwned};

use super::{CLOSED_KEY, StoreHost};
use crate::{
    BuildError, CommError, CommErrorKind, Result, Store,
    runtime::{Pending, Runtime, System},
};

const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// A store that holds JSON, under a prefix.
#[derive(Clone)]
pub struct JsonStore {
    runtime: Arc<dyn Runtime>,
    prefix: String,
    host: StoreHost,
    /// After a regrouping, the rank with which each process joined, which is how our store knows it.
    process_ranks: Option<Arc<[Rank]>>,
    /// Requests that time out are repeated until then.
    retry_until: Duration,
    /// The failure of the mesh, which ends those repeats and is the better error.
    failure: Option<Arc<OnceLock<CommError>>>,
}

impl JsonStore {
    /// On a store that does not depend on any rank.
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self::hosted(store, StoreHost::Outside)
    }

    pub(crate) fn hosted(store: Arc<dyn Store>, host: StoreHost) -> Self {
        Self::on(Arc::new(System(store)), host)
    }

    pub(crate) fn on(runtime: Arc<dyn Runtime>, host: StoreHost) -> Self {
        Self {
            runtime,
            prefix: "meshplan".to_owned(),
            host,
            process_ranks: None,
            retry_until: Duration::ZERO,
            failure: None,
        }
    }

    /// The keys under `name`.
    pub(crate) fn scoped(&self, name: &str) -> Self {
        Self { prefix: self.key(name), ..self.clone() }
    }

    /// The same keys, but requests that time out are repeated for `duration` from now.
    pub(crate) fn retry_for(&self, duration: Duration) -> Self {
        Self { retry_until: self.now().saturating_add(duration), ..self.clone() }
    }

    /// The same keys, but no request is repeated once there is a `failure`.
    pub(crate) fn until(&self, failure: &Arc<OnceLock<CommError>>) -> Self {
        Self { failure: Some(Arc::clone(failure)), ..self.clone() }
    }

    /// The same keys, for ranks that have new numbers.
    pub(crate) fn renumbered(&self, host: StoreHost, process_ranks: &Arc<[Rank]>) -> Self {
        Self { host, process_ranks: Some(Arc::clone(process_ranks)), ..self.clone() }
    }

    pub(crate) fn host(&self) -> StoreHost {
        self.host
    }

    pub(crate) fn prefix(&self) -> &str {
        &self.prefix
    }

    pub(crate) fn failure(&self) -> Option<CommError> {
        self.failure.as_ref()?.get().cloned()
    }

    pub(crate) fn now(&self) -> Duration {
        self.runtime.now()
    }

    pub(crate) fn since(&self, start: Duration) -> Duration {
        self.now().saturating_sub(start)
    }

    pub(crate) async fn sleep(&self, duration: Duration) {
        self.runtime.sleep(duration).await;
    }

    /// A random name that no earlier job has used, in hexadecimal digits.
    pub fn nonce(&self) -> Result<String> {
        match self.runtime.random() {
            Ok(number) => Ok(format!("{number:016x}")),
            Err(error) => Err(CommError::unavailable(format!("no random numbers: {error}"))),
        }
    }

    pub(crate) async fn set(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let (key, json) = (self.key(name), self.encode(value)?);
        self.attempt(|| self.runtime.set(&key, &json)).await
    }

    /// Returns whether the key now holds `value`.
    pub(crate) async fn set_if_absent(&self, name: &str, value: &impl Serialize) -> Result<bool> {
        let (key, json) = (self.key(name), self.encode(value)?);
        self.attempt(|| self.runtime.set_if_absent(&key, &json)).await
    }

    /// Returns the first value that any rank proposed for this key.
    pub(crate) async fn decide<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        proposal: T,
    ) -> Result<T> {
        if self.set_if_absent(name, &proposal).await? {
            return Ok(proposal);
        }
        let lost = || self.error(&io::Error::other(format!("it has lost {}", self.key(name))));
        self.peek(name).await?.ok_or_else(lost)
    }

    /// The value, waiting up to `wait` for it to appear.
    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        name: &str,
        wait: Duration,
    ) -> Result<Option<T>> {
        self.get_key(&self.key(name), wait).await
    }

    pub(crate) async fn peek<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.get(name, Duration::ZERO).await
    }

    pub(crate) async fn has(&self, name: &str) -> Result<bool> {
        Ok(self.peek::<serde::de::IgnoredAny>(name).await?.is_some())
    }

    pub(crate) async fn remove(&self, name: &str) -> Result<()> {
        let key = self.key(name);
        self.attempt(|| self.runtime.remove(&key)).await
    }

    /// For a key that is only untidy if it stays.
    pub(crate) async fn discard(&self, name: &str) {
        let _ = self.runtime.remove(&self.key(name)).await;
    }

    /// The ranks whose connection has closed, and has stayed so. Only our own store tells.
    pub(crate) async fn closed_ranks(&self) -> Result<Vec<Rank>> {
        if self.host.rank().is_none() {
            return Ok(Vec::new());
        }
        let closed: Vec<u32> = self.get_key(CLOSED_KEY, Duration::ZERO).await?.unwrap_or_default();
        let Some(process_ranks) = &self.process_ranks else {
            return Ok(closed.into_iter().map(Rank).collect());
        };
        let members = (0..).map(Rank).zip(process_ranks.iter());
        let closed = members.filter(|(_, process)| closed.binary_search(&process.0).is_ok());
        Ok(closed.map(|(rank, _)| rank).collect())
    }

    async fn get_key<T: DeserializeOwned>(&self, key: &str, wait: Duration) -> Result<Option<T>> {
        let json = self.attempt(|| self.runtime.get(key, wait)).await?;
        json.map(|json| serde_json::from_slice(&json)).transpose().map_err(|error| {
            self.error(&io::Error::other(format!(
                "{key} is not what this meshplan writes: {error}"
            )))
        })
    }

    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix)
    }

    fn encode(&self, value: &impl Serialize) -> Result<Vec<u8>> {
        serde_json::to_vec(value).map_err(|error| self.error(&error.into()))
    }

    async fn attempt<'a, T>(&self, request: impl Fn() -> Pending<'a, io::Result<T>>) -> Result<T> {
        loop {
            let error = match request().await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            if let Some(failure) = self.failure() {
                return Err(failure);
            }
            if error.kind() != ErrorKind::TimedOut || self.now() >= self.retry_until {
                return Err(self.error(&error));
            }
            self.sleep(RETRY_PAUSE).await;
        }
    }

    fn error(&self, error: &io::Error) -> CommError {
        let host = self.host.rank();
        // Our store keeps its port for as long as its process has any use for it.
        let is_dead = error.kind() == ErrorKind::ConnectionRefused;
        CommError::new(CommErrorKind::Store, format!("the store failed: {error}"))
            .with_fix("check that every rank reaches it and runs one meshplan version")
            .with_ranks(host)
            .with_dead(host.filter(|_| is_dead))
    }
}
