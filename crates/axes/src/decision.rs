//! Why a dim got its mesh axes.

use std::fmt;

use util::text::shown;

use crate::Rule;

/// What became of each rule for one dim, from [`AxisMap::explain`](crate::AxisMap::explain).
/// It prints as a sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    pub(crate) logical: Option<String>,
    pub(crate) verdicts: Vec<(Rule, Verdict)>,
    pub(crate) map_is_empty: bool,
}

/// What became of one rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It settled the dim.
    Won,
    /// Another dim had one of its mesh axes.
    #[non_exhaustive]
    Taken {
        /// That axis.
        axis: String,
        /// That dim.
        dim: usize,
    },
    /// An earlier rule had settled the dim.
    NotNeeded,
}

impl Decision {
    /// The dim's logical name, if it has one.
    pub fn logical(&self) -> Option<&str> {
        self.logical.as_deref()
    }

    /// The rule that settled the dim. Without one, the dim is replicated.
    pub fn winner(&self) -> Option<&Rule> {
        self.verdicts.iter().find(|(_, verdict)| *verdict == Verdict::Won).map(|(rule, _)| rule)
    }

    /// Every rule for the dim's name, in order.
    pub fn verdicts(&self) -> &[(Rule, Verdict)] {
        &self.verdicts
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.verdicts.is_empty() {
            return f.write_str(match self.logical {
                None => "it has no name",
                Some(_) if self.map_is_empty => "the map is empty",
                Some(_) => "no rule has this name",
            });
        }
        let clause = |(rule, verdict): &(Rule, Verdict)| match verdict {
            Verdict::Won => format!("{rule} won"),
            Verdict::Taken { axis, dim } => format!("{rule} lost {} to dim {dim}", shown(axis)),
            Verdict::NotNeeded => format!("{rule} was not needed"),
        };
        f.write_str(&self.verdicts.iter().map(clause).collect::<Vec<_>>().join("; "))
    }
}
