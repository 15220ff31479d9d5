//! The keys of our own store, and the requests on them.

use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

use super::wire::{self, MAX_KEY_BYTES, MAX_VALUE_BYTES, ParseError, Reader};

const BASE_BYTES: usize = 256 << 20;
const BYTES_PER_RANK: usize = 64 << 10;

pub(super) struct Table {
    values: HashMap<Vec<u8>, Vec<u8>>,
    waiters: HashMap<Vec<u8>, HashSet<usize>>,
    /// Waiters whose key has appeared.
    pub woken: Vec<usize>,
    free_bytes: usize,
    pub last_write: Instant,
}

impl Table {
    pub fn new(world: u32) -> Self {
        Self {
            values: HashMap::new(),
            waiters: HashMap::new(),
            woken: Vec::new(),
            free_bytes: BASE_BYTES.saturating_add(BYTES_PER_RANK.saturating_mul(world as usize)),
            last_write: Instant::now(),
        }
    }

    /// Whether a client has set `key`. Clients put a slash before every key.
    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(format!("/{key}").as_bytes())
    }

    /// Sets a key for the clients to read. It is lost if the table is full.
    pub fn publish(&mut self, key: &str, value: &[u8]) {
        let _ = self.put(format!("/{key}").as_bytes(), value);
    }

    /// Changes nothing unless the whole request is there.
    pub fn handle(
        &mut self,
        id: usize,
        request: &mut Reader<'_>,
        awaited: &mut Option<Vec<u8>>,
        reply: &mut Vec<u8>,
    ) -> Result<(), ParseError> {
        match request.byte()? {
            wire::SET => {
                let key = request.string(MAX_KEY_BYTES)?;
                self.put(key, request.string(MAX_VALUE_BYTES)?)?;
            }
            wire::COMPARE_SET => {
                let key = request.string(MAX_KEY_BYTES)?;
                let expected = request.string(MAX_KEY_BYTES)?;
                let desired = request.string(MAX_VALUE_BYTES)?;
                if self.values.get(key).map_or(&[][..], Vec::as_slice) == expected {
                    self.put(key, desired)?;
                }
                wire::put(reply, self.values.get(key).map_or(expected, Vec::as_slice));
            }
            wire::CHECK => {
                request.literal(&1_u64.to_ne_bytes())?;
                let is_set = self.values.contains_key(request.string(MAX_KEY_BYTES)?);
                reply.push(if is_set { wire::READY } else { wire::NOT_READY });
            }
            wire::WAIT => {
                request.literal(&1_u64.to_ne_bytes())?;
                let key = request.string(MAX_KEY_BYTES)?;
                self.stop_waiting(id, awaited);
                if self.values.contains_key(key) {
                    reply.push(wire::READY);
                } else {
                    self.waiters.entry(key.to_vec()).or_default().insert(id);
                    *awaited = Some(key.to_vec());
                }
            }
            wire::CANCEL_WAIT => {
                self.stop_waiting(id, awaited);
                reply.push(wire::CANCELLED);
            }
            wire::DELETE => {
                let removed = self.remove(request.string(MAX_KEY_BYTES)?);
                reply.extend(u64::from(removed).to_ne_bytes());
            }
            _ => return Err(ParseError::Malformed),
        }
        Ok(())
    }

    fn put(&mut self, key: &[u8], value: &[u8]) -> Result<(), ParseError> {
        let free_bytes =
            self.free_bytes + self.values.get(key).map_or(0, |old| footprint(key, old));
        self.free_bytes =
            free_bytes.checked_sub(footprint(key, value)).ok_or(ParseError::Malformed)?;
        self.values.insert(key.to_vec(), value.to_vec());
        self.woken.extend(self.waiters.remove(key).into_iter().flatten());
        self.last_write = Instant::now();
        Ok(())
    }

    fn remove(&mut self, key: &[u8]) -> bool {
        self.values.remove(key).inspect(|old| self.free_bytes += footprint(key, old)).is_some()
    }

    pub fn stop_waiting(&mut self, id: usize, awaited: &mut Option<Vec<u8>>) {
        let Some(key) = awaited.take() else { return };
        if self.waiters.get_mut(&key).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
            self.waiters.remove(&key);
        }
    }
}

fn footprint(key: &[u8], value: &[u8]) -> usize {
    key.len() + value.len() + 64
}
