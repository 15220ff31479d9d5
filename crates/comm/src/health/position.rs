//! How far a rank has got, which its heartbeats carry.

use serde::{Deserialize, Serialize};

use crate::call::Tag;

/// A batch counts as its first collective.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    /// The collectives that have ended, by route.
    pub ended: Vec<u64>,
    pub latest_ended: Option<Tag>,
    pub running: Option<Tag>,
}

impl rendezvous::Progress for Position {
    fn is_in_a_call(&self) -> bool {
        self.running.is_some()
    }
}

impl Position {
    #[inline]
    pub fn end(&mut self, tag: Tag) {
        if tag.kind.is_collective() {
            if self.ended.len() <= tag.route {
                self.ended.resize(tag.route + 1, 0);
            }
            self.ended[tag.route] += 1;
        }
        self.latest_ended = Some(tag);
    }

    /// Allocates nothing once warm.
    pub fn copy_from(&mut self, other: &Self, running: Option<Tag>) {
        self.ended.clone_from(&other.ended);
        self.latest_ended = other.latest_ended;
        self.running = running;
    }
}
