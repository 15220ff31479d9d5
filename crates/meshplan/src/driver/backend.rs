//! Which back end moves the data.

use std::{borrow::Cow, fmt, str::FromStr};

use mesh::Diagnostic;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Serialize, Serializer};
use util::text::{quoted, suggest};

use crate::report::fields::{Name, NameSet};

/// What moves a job's data. It parses from its [name](Self::name), in any letter case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendChoice {
    /// Threads with no launcher. Under one, NCCL if it is usable, and else MPI.
    #[default]
    Auto,
    /// Every rank is a thread of this process.
    Threads,
    /// NCCL, on GPUs.
    Nccl,
    /// MPI, in host memory.
    Mpi,
    /// Nothing: the ranks only join, and agree on the plan.
    None,
}

impl BackendChoice {
    /// Every choice.
    pub const ALL: &[Self] = &[Self::Auto, Self::Threads, Self::Nccl, Self::Mpi, Self::None];

    /// The name that `--backend` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Threads => "threads",
            Self::Nccl => "nccl",
            Self::Mpi => "mpi",
            Self::None => "none",
        }
    }
}

impl fmt::Display for BackendChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for BackendChoice {
    type Err = Diagnostic;

    fn from_str(name: &str) -> Result<Self, Diagnostic> {
        let found = Self::ALL.iter().find(|choice| choice.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| {
            Diagnostic::new(format!("there is no back end {}", quoted(name)))
                .with_fix(suggest(name, Self::ALL.iter().map(|choice| choice.name())))
        })
    }
}

impl NameSet for BackendChoice {
    const DESCRIPTION: &str = "What moved the data.";
    const KNOWN: &[Self] = Self::ALL;
}

impl Serialize for BackendChoice {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Name(*self).serialize(serializer)
    }
}

impl JsonSchema for BackendChoice {
    fn schema_name() -> Cow<'static, str> {
        "BackendChoice".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Name::<Self>::json_schema(generator)
    }
}
