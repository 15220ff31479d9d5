//! The work in flight, and the memory it holds. Once warm, it allocates nothing.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use super::{
    device::Device,
    memory::{DeviceMemory, Origin},
    queue::Event,
    registration::Registrations,
};
use crate::{call::Tag, error::Result, health::Position};

/// With this much in flight, a submission looks for ended work itself instead of growing the lists.
const USUAL_DEPTH: usize = 64;

pub(super) struct Entry {
    pub event: Event,
    pub tag: Tag,
    pub deadline: Duration,
}

/// A piece of work that launched NCCL kernels.
#[derive(Clone, Copy)]
pub(super) struct Launched {
    pub work: u64,
    pub stream_id: u64,
}

pub(super) struct InFlight {
    /// The work numbered from `retired + 1`.
    entries: VecDeque<Entry>,
    retired: u64,
    /// All work up to this number has ended.
    ended: u64,
    held: VecDeque<(u64, Arc<DeviceMemory>)>,
    spare_events: Vec<Event>,
    pub latest_launch: Option<Launched>,
    pub position: Position,
    pub registrations: Registrations,
}

impl InFlight {
    pub fn new() -> Self {
        Self {
            entries: VecDeque::with_capacity(USUAL_DEPTH),
            retired: 0,
            ended: 0,
            held: VecDeque::with_capacity(2 * USUAL_DEPTH),
            spare_events: Vec::with_capacity(USUAL_DEPTH),
            latest_launch: None,
            position: Position::default(),
            registrations: Registrations::default(),
        }
    }

    #[inline]
    pub fn next_number(&self) -> u64 {
        self.retired + self.entries.len() as u64 + 1
    }

    /// Makes room for the next work, and gives it an event. `release` is as in
    /// [`retire`](Self::retire).
    #[inline]
    pub fn begin(
        &mut self,
        device: &Arc<Device>,
        release: impl FnMut(DeviceMemory),
    ) -> Result<Event> {
        if self.entries.len() >= USUAL_DEPTH {
            let _relaxed = device.relax_capture_mode();
            self.advance()?;
        }
        self.retire(release);
        self.spare_events.pop().map_or_else(|| Event::create(device), Ok)
    }

    /// Keeps `memory` alive until the next work has ended.
    #[inline]
    pub fn hold(&mut self, memory: &Arc<DeviceMemory>) {
        self.held.push_back((self.next_number(), Arc::clone(memory)));
    }

    #[inline]
    pub fn commit(&mut self, entry: Entry) {
        self.entries.push_back(entry);
    }

    /// `None` once the work is known to have ended.
    #[inline]
    pub fn running(&self, work: u64) -> Option<&Entry> {
        (work > self.ended).then(|| self.entries.get((work - self.retired - 1) as usize))?
    }

    pub fn ended(&self) -> u64 {
        self.ended
    }

    pub fn oldest_running(&self) -> Option<(u64, &Entry)> {
        self.running(self.ended + 1).map(|entry| (self.ended + 1, entry))
    }

    pub fn all_running(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().skip((self.ended - self.retired) as usize)
    }

    /// Notes which work has ended. The caller has relaxed the capture mode.
    pub fn advance(&mut self) -> Result<()> {
        while let Some((_, entry)) = self.oldest_running() {
            if !entry.event.has_passed()? {
                break;
            }
            let tag = entry.tag;
            self.position.end(tag);
            self.ended += 1;
        }
        Ok(())
    }

    /// After an abort, once the kernels have left: hands over all memory of our own. The owners of
    /// borrowed memory stay, for a thread of the user's to drop.
    pub fn take_own_memory(&mut self) -> Vec<Arc<DeviceMemory>> {
        let held = std::mem::take(&mut self.held).into_iter().map(|(_, memory)| memory);
        let (borrowed, own): (Vec<_>, _) = held
            .chain(self.registrations.forget_all())
            .partition(|memory| matches!(memory.origin, Origin::Borrowed(_)));
        self.held.extend(borrowed.into_iter().map(|memory| (u64::MAX, memory)));
        own
    }

    /// Lets go of what ended work held. Memory that nothing else holds goes to `release`, which
    /// must not free it under the lock.
    #[inline]
    pub fn retire(&mut self, mut release: impl FnMut(DeviceMemory)) {
        while self.retired < self.ended {
            self.spare_events.extend(self.entries.pop_front().map(|entry| entry.event));
            self.retired += 1;
        }
        while let Some((_, memory)) = self.held.pop_front_if(|(work, _)| *work <= self.ended) {
            if let Some(memory) = Arc::into_inner(memory) {
                release(memory);
            }
        }
    }
}
