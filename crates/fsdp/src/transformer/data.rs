//! The text to learn, and the sequences that each step takes from it.

use std::{
    fmt,
    fs::{File, Metadata},
    io::{self, ErrorKind, Read},
    ops::Range,
    path::Path,
    sync::Arc,
};

use twox_hash::XxHash64;

use util::{file, key, message};

use crate::{
    TrainError,
    error::{Result, bad_setting, invalid},
    model::random_u64,
};

const MAX_BYTES: u64 = 1 << 30;
/// The size of a stream is unknown until it ends, so this much memory is used before it is refused.
const MAX_STREAMED_BYTES: u64 = 64 << 20;

/// Text to learn, as bytes. It is cheap to clone.
#[derive(Clone)]
pub struct Text {
    bytes: Arc<Vec<u8>>,
    hash: u64,
}

/// A micro-batch: equally long runs of bytes, in which each byte is to be predicted from those before it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sequences {
    /// `seq_len + 1` for each sequence.
    bytes: Vec<u8>,
    seq_len: usize,
}

impl Text {
    /// The built-in text: 2,000 generated sentences about a cluster. It never changes.
    pub fn generated() -> Self {
        const CHOICES: [&[&str]; 6] = [
            &["The first ", "The last ", "Each ", "A slow ", "One spare ", "Every other "],
            &["rank ", "node ", "replica ", "worker ", "device ", "stage ", "group "],
            &["gathers ", "scatters ", "reduces ", "saves ", "sends ", "keeps ", "frees "],
            &["its shard ", "the weights ", "a gradient ", "two blocks ", "the next layer "],
            &["before ", "after ", "during ", "without "],
            &["the step.\n", "a checkpoint.\n", "the barrier.\n", "the backward pass.\n"],
        ];
        let slots = (0..).zip(CHOICES.iter().cycle().take(2000 * CHOICES.len()));
        let words =
            slots.map(|(at, words)| words[(random_u64(0, at) % words.len() as u64) as usize]);
        Self::new(words.flat_map(str::bytes).collect())
    }

    /// A file of up to 1 GiB. A byte-order mark is dropped, UTF-16 that has one becomes UTF-8, and CRLF
    /// becomes LF. All other bytes stay as they are.
    ///
    /// # Errors
    /// It cannot be read, is too large, or is broken UTF-16.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, TrainError> {
        let name = format!("{:?}", path.as_ref());
        let file = File::open(path).map_err(|error| unreadable(&name, &error))?;
        match file.metadata().ok().filter(Metadata::is_file).map(|file| file.len()) {
            None => Self::read(&name, file),
            Some(bytes) if bytes > MAX_BYTES => {
                Err(unreadable(&name, &"it is over the limit of 1 GiB; use a part of it"))
            }
            Some(_) => Self::decode(file, MAX_BYTES).map_err(|error| unreadable(&name, &error)),
        }
    }

    /// [`load`](Self::load) from any reader or pipe, of up to 64 MiB. Errors call it `name`.
    ///
    /// # Errors
    /// As [`load`](Self::load).
    pub fn read(name: &str, reader: impl Read) -> Result<Self, TrainError> {
        Self::decode(reader, MAX_STREAMED_BYTES).map_err(|error| match error.kind() {
            ErrorKind::FileTooLarge => {
                unreadable(name, &format_args!("{error} for a pipe; give a file, of up to 1 GiB"))
            }
            _ => unreadable(name, &error),
        })
    }

    /// Checkpoints hold the hash of the result, so these rules never change.
    fn decode(reader: impl Read, limit: u64) -> io::Result<Self> {
        let mut bytes = file::to_utf8(file::read_bytes(reader, limit)?)?;
        bytes.dedup_by(|next, previous| {
            let is_crlf = (*previous, *next) == (b'\r', b'\n');
            if is_crlf {
                *previous = b'\n';
            }
            is_crlf
        });
        Ok(Self::new(bytes))
    }

    /// The sequences at `places` in the batch of a `step`. Each starts at a random byte that follows
    /// from `seed`, the step and its place alone, so a batch is the same however ranks share it.
    ///
    /// # Errors
    /// `seq_len` is 0, or the text is no longer than it.
    pub fn sequences(
        &self,
        seed: u64,
        step: u64,
        places: Range<u32>,
        seq_len: u32,
    ) -> Result<Sequences, TrainError> {
        self.check(seq_len)?;
        let seed = random_u64(seed, step);
        let seq_len = seq_len as usize;
        let starts = (self.bytes.len() - seq_len) as u64;
        let starts = places.map(|place| (random_u64(seed, place.into()) % starts) as usize);
        let bytes = starts.flat_map(|start| &self.bytes[start..=start + seq_len]);
        Ok(Sequences { bytes: bytes.copied().collect(), seq_len })
    }

    pub(super) fn check(&self, seq_len: u32) -> Result<()> {
        if seq_len == 0 {
            return Err(bad_setting("seq_len", seq_len, "use 1 or more"));
        }
        let bytes = self.bytes.len();
        if bytes <= seq_len as usize {
            let needed = u64::from(seq_len) + 1;
            let cause = format!("the text has {bytes} bytes, and one sequence needs {needed}");
            return Err(invalid(
                cause,
                message!("use a longer text or a lower {}", key("seq_len")),
            ));
        }
        Ok(())
    }

    /// Identifies this text, in checkpoints and between ranks.
    pub(super) fn digest(&self) -> String {
        format!("{} bytes with xxh64 {:016x}", self.bytes.len(), self.hash)
    }

    fn new(bytes: Vec<u8>) -> Self {
        Self { hash: XxHash64::oneshot(0, &bytes), bytes: Arc::new(bytes) }
    }
}

fn unreadable(name: &str, error: &dyn fmt::Display) -> TrainError {
    TrainError::Invalid(format!("cannot read {name}: {error}"))
}

impl Sequences {
    pub(super) fn seq_len(&self) -> usize {
        self.seq_len
    }

    pub(super) fn tokens(&self) -> usize {
        self.each().len() * self.seq_len
    }

    pub(super) fn inputs(&self) -> impl Iterator<Item = usize> {
        self.each().flat_map(|sequence| &sequence[..self.seq_len]).map(|&byte| byte.into())
    }

    pub(super) fn targets(&self) -> impl Iterator<Item = usize> {
        self.each().flat_map(|sequence| &sequence[1..]).map(|&byte| byte.into())
    }

    fn each(&self) -> std::slice::ChunksExact<'_, u8> {
        self.bytes.chunks_exact(self.seq_len + 1)
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Text({})", self.digest())
    }
}
