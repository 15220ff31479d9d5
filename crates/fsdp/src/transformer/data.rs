//! The text to learn, and the sequences that each step takes from it.

use std::{
    fmt,
    fs::{File, Metadata},
    io::{ErrorKind, Read},
    ops::Range,
    path::Path,
    sync::Arc,
};

use twox_hash::XxHash64;

use crate::{
    TrainError,
    error::{Result, require},
    model::draw,
    text,
};

const MOST_BYTES: u64 = 1 << 30;
/// A stream tells no size ahead, so this much is held before it can be refused.
const MOST_STREAMED_BYTES: u64 = 64 << 20;

/// Text to learn, as bytes. It is cheap to clone.
#[derive(Clone)]
pub struct Text {
    bytes: Arc<Vec<u8>>,
    hash: u64,
}

/// A micro-batch: equally long runs of bytes, in which each byte is to be told from those before it.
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
        let words = slots.map(|(at, words)| words[(draw(0, at) % words.len() as u64) as usize]);
        Self::new(words.flat_map(str::bytes).collect())
    }

    /// A file of up to 1 GiB. UTF-16 becomes UTF-8, CRLF becomes LF, and a byte-order mark is dropped.
    ///
    /// # Errors
    /// It cannot be read, is too large, or is broken UTF-16.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let name = format!("{:?}", path.as_ref());
        let file = File::open(path).map_err(|error| unreadable(&name, &error))?;
        match file.metadata().ok().filter(Metadata::is_file).map(|file| file.len()) {
            None => Self::read(&name, file),
            Some(bytes) if bytes > MOST_BYTES => {
                Err(unreadable(&name, &"it is over the limit of 1 GiB; use a part of it"))
            }
            Some(_) => {
                text::read(file, MOST_BYTES).map(Self::new).map_err(|it| unreadable(&name, &it))
            }
        }
    }

    /// [`load`](Self::load) from any reader or pipe, of up to 64 MiB. Errors call it `name`.
    ///
    /// # Errors
    /// As [`load`](Self::load).
    pub fn read(name: &str, reader: impl Read) -> Result<Self> {
        let refusal = |error: std::io::Error| match error.kind() {
            ErrorKind::FileTooLarge => {
                unreadable(name, &format_args!("{error} for a pipe; give a file, of up to 1 GiB"))
            }
            _ => unreadable(name, &error),
        };
        text::read(reader, MOST_STREAMED_BYTES).map(Self::new).map_err(refusal)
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
    ) -> Result<Sequences> {
        self.check(seq_len)?;
        let (seed, seq_len) = (draw(seed, step), seq_len as usize);
        let starts = (self.bytes.len() - seq_len) as u64;
        let starts = places.map(|place| (draw(seed, place.into()) % starts) as usize);
        let bytes = starts.flat_map(|start| &self.bytes[start..=start + seq_len]);
        Ok(Sequences { bytes: bytes.copied().collect(), seq_len })
    }

    pub(super) fn check(&self, seq_len: u32) -> Result<()> {
        require(seq_len > 0, || "`seq_len` is 0; use 1 or more".to_owned())?;
        require(self.bytes.len() > seq_len as usize, || {
            format!(
                "the text has {} bytes, and one sequence needs {}; use a longer text or a lower `seq_len`",
                self.bytes.len(),
                u64::from(seq_len) + 1
            )
        })
    }

    /// Tells this text from others, in checkpoints and between ranks.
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
