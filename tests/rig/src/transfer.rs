//! One member's part in a collective. Each message is a file in `$RIG_FOLDER`, which its receiver
//! deletes. Calls that do not match never find each other's files, and so hang as they do on GPUs.

use std::{
    env, fs,
    ops::Range,
    path::PathBuf,
    sync::{Arc, LazyLock, atomic::Ordering},
    thread,
    time::Duration,
};

use nccl_model::{Call, Kind, read, reduce, write};

use crate::communicators::{Communicator, hash};

/// A message up to this size fits NCCL's buffer, so its sender does not wait for the receiver.
const BUFFERED_BYTES: usize = 4096;

static FOLDER: LazyLock<PathBuf> =
    LazyLock::new(|| env::var_os("RIG_FOLDER").expect("RIG_FOLDER is not set").into());

/// A sequence of messages that keep their order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Channel {
    peer: usize,
    is_sent: bool,
    is_collective: bool,
}

pub struct Transfer {
    communicator: Arc<Communicator>,
    kind: Kind,
    dtype: i32,
    output: usize,
    unsent: Vec<(PathBuf, Range<usize>)>,
    /// Sent, but too large to be left in a buffer.
    untaken: Vec<PathBuf>,
    /// In the order of the members.
    expected: Vec<PathBuf>,
    received: Vec<Vec<u8>>,
}

impl Transfer {
    /// `None` for an unknown type, which NCCL will refuse.
    pub fn new(
        call: &Call,
        communicator: Arc<Communicator>,
        rank: usize,
        size: usize,
    ) -> Option<Self> {
        let bytes = call.bytes()?;
        let [input, output] = call.ranges(rank, size)?;
        let only = |member: i32| member as usize..member as usize + 1;
        let all_if_root = |root: i32| if root as usize == rank { 0..size } else { 0..0 };
        let (receivers, senders) = match call.kind {
            Kind::Reduce(_, root) => (only(root), all_if_root(root)),
            Kind::Broadcast(root) => (all_if_root(root), only(root)),
            Kind::Send(peer) => (only(peer), 0..0),
            Kind::Receive(peer) => (0..0, only(peer)),
            _ => (0..size, 0..size),
        };

        let collective = match call.kind {
            Kind::Send(_) | Kind::Receive(_) => None,
            kind => Some(kind),
        };
        let shape = hash((collective, call.dtype, bytes));
        let next_file = |peer: usize, is_sent: bool| {
            let mut messages = communicator.messages.lock().unwrap();
            let channel = Channel { peer, is_sent, is_collective: collective.is_some() };
            let number = messages.entry(channel).or_default();
            *number += 1;
            let (from, to) = if is_sent { (rank, peer) } else { (peer, rank) };
            FOLDER.join(format!("{}{to}-{number}-{shape:x}", prefix(communicator.id, from)))
        };
        let part_for = |member: usize| match call.kind {
            Kind::ReduceScatter(_) => {
                input.start + member * bytes..input.start + (member + 1) * bytes
            }
            _ => input.clone(),
        };
        Some(Self {
            kind: call.kind,
            dtype: call.dtype,
            output: output.start,
            unsent: receivers.map(|to| (next_file(to, true), part_for(to))).collect(),
            untaken: Vec::new(),
            expected: senders.map(|from| next_file(from, false)).collect(),
            received: Vec::new(),
            communicator,
        })
    }

    pub fn is_aborted(&self) -> bool {
        self.communicator.is_aborted.load(Ordering::Acquire)
    }

    /// Does what it can without waiting, and says whether the transfer has ended.
    pub fn progress(&mut self) -> bool {
        if self.is_aborted() {
            return true;
        }
        for (file, addresses) in self.unsent.drain(..) {
            // Renamed once whole. It has no prefix until then, so an abort leaves it alone.
            let draft = FOLDER.join(format!("draft-{}", std::process::id()));
            // SAFETY: NCCL's caller keeps the buffer valid until the kernel has ended.
            fs::write(&draft, unsafe { read(&addresses) }).unwrap();
            fs::rename(draft, &file).unwrap();
            if addresses.len() > BUFFERED_BYTES {
                self.untaken.push(file);
            }
        }
        while let Some(file) = self.expected.get(self.received.len()) {
            let Ok(message) = fs::read(file) else { return false };
            let _ = fs::remove_file(file);
            self.received.push(message);
        }
        self.untaken.retain(|file| file.exists());
        if !self.untaken.is_empty() {
            return false;
        }
        let result = match self.kind {
            _ if self.received.is_empty() => return true,
            Kind::AllReduce(op) | Kind::Reduce(op, _) | Kind::ReduceScatter(op) => {
                reduce(self.dtype, op, &self.received)
            }
            _ => self.received.concat(),
        };
        // SAFETY: as above.
        unsafe { write(self.output, &result) };
        true
    }
}

/// How the name of each message from this member starts.
fn prefix(communicator: u64, sender: usize) -> String {
    format!("{communicator:x}-{sender}-")
}

fn undelivered(communicator: u64, sender: usize) -> impl Iterator<Item = PathBuf> {
    let prefix = prefix(communicator, sender);
    let files = fs::read_dir(&*FOLDER).into_iter().flatten().flatten();
    files
        .filter(move |file| file.file_name().to_string_lossy().starts_with(&prefix))
        .map(|file| file.path())
}

pub fn wait_for_delivery(communicator: u64, sender: usize) {
    while undelivered(communicator, sender).next().is_some() {
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn lose_undelivered(communicator: u64, sender: usize) {
    for file in undelivered(communicator, sender) {
        let _ = fs::remove_file(file);
    }
}
