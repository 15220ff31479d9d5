//! The parts of an error or finding, as data.

use std::{borrow::Cow, fmt};

use util::{Message, Setting};

use crate::{MAX_RANKS, Rank};

/// What an error or [`Finding`](crate::Finding) says, in parts: the cause, the fix, the settings
/// that it names, and the ranks, hosts and sizes that it is about.
///
/// Each of meshplan's errors gives one from its `diagnostic` method. It prints as `cause; fix`.
///
/// ```
/// # use meshplan_mesh::*;
/// let cluster = Cluster::builder().nodes(1).devices_per_node(8).build()?;
/// let diagnostic = Request::default().shard(3).resolve(&cluster).unwrap_err().diagnostic();
/// assert_eq!(diagnostic.settings()[0].key(), "shard");
/// assert!(diagnostic.sizes().any(|size| size == ("world", 8)));
///
/// let as_flags = diagnostic.spelt(|setting| Some(setting.as_flag(&format!("--{}", setting.key()))));
/// assert!(as_flags.cause().as_str().starts_with("`--shard 3` does not divide"));
/// # Ok::<(), MeshError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[must_use]
pub struct Diagnostic(Box<Parts>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
struct Parts {
    cause: Message,
    fix: Option<Message>,
    /// The settings at fault, which the text need not name.
    about: Vec<Setting>,
    /// The first and last rank of each range, since a list can hold half the world.
    rank_ranges: Vec<(u32, u32)>,
    hosts: Vec<String>,
    sizes: Vec<(Cow<'static, str>, u64)>,
}

impl Diagnostic {
    /// A cause alone.
    pub fn new(cause: impl Into<Message>) -> Self {
        Self(Box::new(Parts { cause: cause.into(), ..Parts::default() }))
    }

    /// Replaces the cause, for example to say where it arose.
    pub fn with_cause(mut self, cause: impl Into<Message>) -> Self {
        self.0.cause = cause.into();
        self
    }

    /// Sets the fix.
    pub fn with_fix(mut self, fix: impl Into<Message>) -> Self {
        self.0.fix = Some(fix.into());
        self
    }

    /// Adds a setting that is at fault. Add the likeliest first.
    pub fn about(mut self, key: &'static str) -> Self {
        self.0.about.push(util::key(key));
        self
    }

    /// Sets the ranks that it is about, given in any order.
    pub fn with_ranks(mut self, ranks: impl IntoIterator<Item = Rank>) -> Self {
        let mut ranks: Vec<u32> = ranks.into_iter().map(u32::from).collect();
        ranks.sort_unstable();
        let ranges = ranks.chunk_by(|rank, next| next - rank <= 1);
        self.0.rank_ranges = ranges.map(|range| (range[0], range[range.len() - 1])).collect();
        self
    }

    /// Sets the hosts that it is about, given in any order.
    pub fn with_hosts(mut self, hosts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.hosts = hosts.into_iter().map(Into::into).collect();
        self.0.hosts.sort_unstable();
        self.0.hosts.dedup();
        self
    }

    /// Adds a number that the cause mentions.
    pub fn with_size(mut self, name: &'static str, size: impl Into<u64>) -> Self {
        self.0.sizes.push((name.into(), size.into()));
        self
    }

    /// What is wrong.
    pub fn cause(&self) -> &Message {
        &self.0.cause
    }

    /// What to do about it, if anything is known.
    pub fn fix(&self) -> Option<&Message> {
        self.0.fix.as_ref()
    }

    /// The settings at fault, likeliest first, and then the others that the cause and the fix name.
    /// Each key comes once, with the first value that the text gives it.
    pub fn settings(&self) -> Vec<&Setting> {
        let Parts { about, cause, fix, .. } = &*self.0;
        let named = cause.settings().chain(fix.iter().flat_map(Message::settings));
        let mut settings: Vec<&Setting> = Vec::new();
        for setting in about.iter().chain(named) {
            match settings.iter_mut().find(|earlier| earlier.key() == setting.key()) {
                Some(earlier) if earlier.value().is_none() => *earlier = setting,
                Some(_) => {}
                None => settings.push(setting),
            }
        }
        settings
    }

    /// The ranks that it is about, ascending. None if it is about the whole job, or they are unknown.
    pub fn ranks(&self) -> Vec<Rank> {
        let ranks = self.0.rank_ranges.iter().flat_map(|&(first, last)| first..=last);
        // The ranges may come from another process.
        ranks.take(MAX_RANKS as usize).map(Rank).collect()
    }

    /// The hosts that it is about, sorted. None if it is about the whole job, or they are unknown.
    pub fn hosts(&self) -> &[String] {
        &self.0.hosts
    }

    /// The numbers that the cause mentions, each with a name such as `world`.
    pub fn sizes(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.sizes.iter().map(|(name, size)| (name.as_ref(), *size))
    }

    /// The same diagnostic with its settings written as [`Message::spelt`] writes them.
    pub fn spelt(&self, spelling: impl Fn(&Setting) -> Option<String>) -> Self {
        let mut spelt = self.clone();
        spelt.0.cause = self.cause().spelt(&spelling);
        spelt.0.fix = self.fix().map(|fix| fix.spelt(&spelling));
        spelt
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.fix() {
            Some(fix) => write!(f, "{}; {fix}", self.cause()),
            None => write!(f, "{}", self.cause()),
        }
    }
}

impl std::error::Error for Diagnostic {}
