//! What one rank's back end knows of the plan.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use mesh::{Plan, Rank};
use util::{key, message, text};

use crate::{
    CommError, CommErrorKind, CommunicatorOptions, OpenOptions,
    call::Tag,
    error::BuildError,
    error::Result,
    health::Health,
    route::{Route, find_route},
};

pub struct Context {
    pub(crate) plan: Plan,
    pub(crate) rank: Rank,
    /// Tells this opening of a mesh from every other.
    pub(crate) session: String,
    pub(crate) routes: Arc<[Route]>,
    /// One for each of the plan's communicators.
    pub(crate) configs: Vec<CommunicatorOptions>,
    pub(crate) overlap: bool,
    pub(crate) open_deadline: Duration,
    pub(crate) health: Arc<Health>,
    /// Set by a worker that a failure has caught inside MPI. It never returns, nor touches a buffer.
    pub(crate) is_worker_abandoned: AtomicBool,
}

/// Hands each named configuration to the communicator that serves the name.
pub(crate) fn configs(
    plan: &Plan,
    routes: &[Route],
    options: &OpenOptions,
) -> Result<Vec<CommunicatorOptions>> {
    let mut given: BTreeMap<usize, (&str, &CommunicatorOptions)> = BTreeMap::new();
    for (name, config) in &options.communicators {
        let route = &routes[find_route(routes, name)?];
        config.check().map_err(|error| error.during("configure", name))?;
        route.check_listed()?;
        let Some(communicator) = route.communicator else { continue };
        if let Some((other, _)) =
            given.insert(communicator, (name, config)).filter(|(_, other)| *other != config)
        {
            return Err(CommError::invalid(format!(
                "{} and {} share one communicator but have different options",
                text::quoted(other),
                text::quoted(name)
            ))
            .with_fix("make them equal, or add a dedicated communicator"));
        }
    }
    let config = |at| given.get(&at).map(|(_, config)| (*config).clone()).unwrap_or_default();
    Ok((0..plan.communicators().len()).map(config).collect())
}

/// As [`configs`], for options that were checked against a larger plan. Names can now share one
/// communicator that did not before, and the first of them in the alphabet decides.
pub(crate) fn configs_after_regrouping(
    plan: &Plan,
    routes: &[Route],
    options: &OpenOptions,
) -> Vec<CommunicatorOptions> {
    let config = |at| {
        let serves =
            |name| find_route(routes, name).is_ok_and(|it| routes[it].communicator == Some(at));
        let given = options.communicators.iter().find(|(name, _)| serves(name));
        given.map(|(_, config)| config.clone()).unwrap_or_default()
    };
    (0..plan.communicators().len()).map(config).collect()
}

impl Context {
    /// Names the call `tag` as the operation of `error`.
    pub(crate) fn name(&self, tag: Tag, error: CommError) -> CommError {
        error.during(tag.kind.name(), &self.routes[tag.route].name)
    }

    /// Fails the mesh because the call `tag` is overdue. The hang analysis adds who holds it up.
    pub(crate) fn time_out(&self, tag: Tag, deadline: Duration) -> CommError {
        self.health.position().lock().running = Some(tag);
        let error =
            CommError::new(CommErrorKind::Timeout, format!("it did not end within {deadline:?}"))
                .with_fix(message!("raise {} if a rank is only slow", key("collective_deadline")));
        self.fail(tag, error)
    }

    /// Fails the mesh because of the call `tag`.
    pub(crate) fn fail(&self, tag: Tag, error: CommError) -> CommError {
        self.name(tag, self.health.fail(self.name(tag, error)))
    }
}
