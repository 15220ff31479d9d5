//! A store in the memory of one process.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Condvar, Mutex, PoisonError},
    time::Duration,
};

use super::Store;

/// A store for ranks that are threads of one process. Clones share their contents.
#[derive(Clone, Debug, Default)]
pub struct MemoryStore(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    values: Mutex<HashMap<String, Vec<u8>>>,
    /// Waiters are spread by key, so that one write does not wake every rank.
    changed: [Condvar; 32],
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    fn changed(&self, key: &str) -> &Condvar {
        let hash =
            key.bytes().fold(0_usize, |hash, byte| hash.wrapping_mul(37).wrapping_add(byte.into()));
        &self.0.changed[hash % self.0.changed.len()]
    }
}

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0
            .values
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(key.to_owned(), value.to_vec());
        self.changed(key).notify_all();
        Ok(())
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<bool> {
        let mut values = self.0.values.lock().unwrap_or_else(PoisonError::into_inner);
        let stands = values.entry(key.to_owned()).or_insert_with(|| value.to_vec()) == value;
        self.changed(key).notify_all();
        Ok(stands)
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        let values = self.0.values.lock().unwrap_or_else(PoisonError::into_inner);
        let waited =
            self.changed(key).wait_timeout_while(values, wait, |values| !values.contains_key(key));
        Ok(waited.unwrap_or_else(PoisonError::into_inner).0.get(key).cloned())
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        self.0.values.lock().unwrap_or_else(PoisonError::into_inner).remove(key);
        Ok(())
    }
}
