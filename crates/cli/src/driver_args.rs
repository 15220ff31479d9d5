//! The flags that say how the ranks meet and move data, shared by `check` and `train`.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use meshplan::{
    Launch,
    driver::{BackendChoice, Driver},
};

use crate::values;

#[derive(clap::Args)]
pub struct DriverArgs {
    /// What moves the data; auto is threads with no launcher, and else NCCL or MPI if usable
    #[arg(long, value_parser = backend(), default_value_t, ignore_case = true, help_heading = "Ranks")]
    backend: BackendChoice,
    /// How long to wait for the other ranks to arrive, to open, and in each collective; also 30s or 5min
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = values::timeout)]
    #[arg(help_heading = "Ranks")]
    timeout: Duration,
    /// How long a rank may send no heartbeat before it is taken for dead, at least 1 [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = values::timeout, help_heading = "Ranks")]
    heartbeat_limit: Option<Duration>,
    /// Where the ranks meet: HOST:PORT, file:FOLDER or mpi [default: from the launcher]
    #[arg(long, value_name = "PLACE", help_heading = "Ranks")]
    store: Option<String>,
}

fn backend() -> impl TypedValueParser<Value = BackendChoice> {
    let names = BackendChoice::ALL.iter().map(|choice| choice.name());
    PossibleValuesParser::new(names).try_map(|name| name.parse::<BackendChoice>())
}

impl DriverArgs {
    pub fn driver(&self, launch: Launch) -> Driver {
        Driver::new(launch)
            .backend(self.backend)
            .timeout(self.timeout)
            .heartbeat_limit(self.heartbeat_limit)
            .store(self.store.clone())
    }
}
