//! What one rank's back end knows of the plan.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use mesh::{Axis, GroupRank, Plan, Rank, text};

use crate::{
    CommError, CommunicatorOptions, OpenOptions, call::Kind, error::Result, health::Health,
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
}

/// A name that collectives can be issued under: an axis, a view or a label.
#[derive(Debug)]
pub(crate) struct Route {
    pub name: String,
    pub axis: Axis,
    pub dedicated: bool,
    /// The position in the plan's list; `None` at size 1, and for a view that is not listed.
    pub communicator: Option<usize>,
    /// `None` on a rank outside the mesh.
    pub index: Option<GroupRank>,
}

pub(crate) fn routes(plan: &Plan, rank: Rank) -> Result<Arc<[Route]>> {
    let route = |name: &str, axis: &Axis, dedicated, communicator| Route {
        name: name.to_owned(),
        axis: axis.clone(),
        dedicated,
        communicator,
        index: axis.index(rank).ok(),
    };
    let world = plan.communicators().first().map_or(plan.axis("world")?, |world| world.axis());
    let shared = plan.mesh().axes().iter().chain(plan.views()).chain([world]);
    let mut routes: Vec<_> =
        shared.map(|axis| route(axis.name(), axis, false, plan.communicator_of(axis))).collect();
    for (label, axis) in plan.dedicated() {
        let position =
            plan.communicators().iter().position(|planned| planned.label() == Some(label));
        routes.push(route(label, plan.axis(axis)?, true, position));
    }
    Ok(routes.into())
}

pub(crate) fn find_route(routes: &[Route], name: &str) -> Result<usize> {
    routes.iter().position(|route| route.name == name).ok_or_else(|| {
        let hint = text::suggest(name, routes.iter().map(|route| route.name.as_str()));
        CommError::invalid(format!(
            "there is no axis, view or label {}; {hint}",
            text::quoted(name)
        ))
    })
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
                "{} and {} share one communicator but have different options; make them equal, or add a dedicated communicator",
                text::quoted(other),
                text::quoted(name)
            )));
        }
    }
    let config = |at| given.get(&at).map(|(_, config)| (*config).clone()).unwrap_or_default();
    Ok((0..plan.communicators().len()).map(config).collect())
}

impl Route {
    pub fn check_listed(&self) -> Result<()> {
        if self.communicator.is_none() && self.axis.size() > 1 {
            let name = text::quoted(&self.name);
            return Err(CommError::invalid(format!(
                "the plan lists no communicator for the view {name}; add one with `Request::communicator({name})`"
            )));
        }
        Ok(())
    }

    /// The world rank of the member at `index`, as seen from `rank`.
    pub fn member(&self, rank: Rank, index: u32) -> Rank {
        self.axis.group(rank).ok().and_then(|group| group.get(GroupRank(index))).unwrap_or(rank)
    }
}

/// Which call a piece of work is, small enough to keep with it.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Tag {
    pub(crate) route: usize,
    pub(crate) kind: Kind,
}

impl Context {
    pub(crate) fn name(&self, tag: Tag, error: CommError) -> CommError {
        error.during(tag.kind.name(), &self.routes[tag.route].name)
    }

    /// Fails the mesh because the call `tag` is overdue. The inquest adds who holds it up.
    pub(crate) fn time_out(&self, tag: Tag, deadline: Duration) -> CommError {
        self.health.position.lock().running = Some(tag);
        let message = format!(
            "it did not end within {deadline:?}; raise `collective_deadline` if a rank is only slow"
        );
        self.fail(tag, CommError::new(crate::CommErrorKind::Timeout, message))
    }

    /// Fails the mesh because of the call `tag`.
    pub(crate) fn fail(&self, tag: Tag, error: CommError) -> CommError {
        self.name(tag, self.health.fail(self.name(tag, error)))
    }
}
