//! Ordered rules from logical axes to mesh axes.

use std::fmt;

use util::text::shown;

/// Rules in order of priority, with Flax's meaning.
///
/// Each rule in turn claims its mesh axes for the dim with its logical name. It is passed over if
/// that dim is already settled, or if another dim has one of those axes. Later rules for the same
/// name are therefore fallbacks. A dim that no rule settles is replicated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Rules(Vec<Rule>);

/// One of a list of [`Rules`]. It prints as `rule 2 (embed=dp_shard+cp)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    number: usize,
    logical: String,
    axes: Vec<String>,
}

impl Rules {
    /// No rules.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a rule that shards the dim named `logical` over `axes`, outermost first.
    pub fn rule<N: Into<String>>(
        mut self,
        logical: impl Into<String>,
        axes: impl IntoIterator<Item = N>,
    ) -> Self {
        let axes = axes.into_iter().map(Into::into).collect();
        self.0.push(Rule { number: self.0.len() + 1, logical: logical.into(), axes });
        self
    }

    /// Adds a rule that keeps the dim named `logical` whole.
    pub fn replicate(self, logical: impl Into<String>) -> Self {
        self.rule(logical, [""; 0])
    }

    /// These rules, and then `fallbacks`.
    pub fn then(self, fallbacks: &Self) -> Self {
        fallbacks.iter().fold(self, |rules, rule| rules.rule(&rule.logical, &rule.axes))
    }

    /// The rules, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Rule> {
        self.0.iter()
    }

    pub(crate) fn at(&self, position: usize) -> &Rule {
        &self.0[position]
    }
}

impl Rule {
    /// Its place in the list, counted from 1.
    pub fn number(&self) -> usize {
        self.number
    }

    /// The logical axis.
    pub fn logical(&self) -> &str {
        &self.logical
    }

    /// The mesh axes, outermost first; none to replicate.
    pub fn axes(&self) -> &[String] {
        &self.axes
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes: Vec<_> = self.axes.iter().map(|axis| shown(axis)).collect();
        write!(f, "rule {} ({}={})", self.number, shown(&self.logical), axes.join("+"))
    }
}
