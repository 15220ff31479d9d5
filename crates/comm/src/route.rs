//! The names that collectives can be issued under, and the communicator behind each.

use std::sync::Arc;

use mesh::{Axis, GroupRank, Plan, Rank};
use util::text;

use crate::{CommError, error::BuildError, error::Result};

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
        CommError::invalid(format!("there is no axis, view or label {}", text::quoted(name)))
            .with_fix(hint)
    })
}

impl Route {
    pub fn check_listed(&self) -> Result<()> {
        if self.communicator.is_none() && self.axis.size() > 1 {
            let name = text::quoted(&self.name);
            return Err(CommError::invalid(format!(
                "the plan lists no communicator for the view {name}"
            ))
            .with_fix(format!("add one with `Request::communicator({name})`")));
        }
        Ok(())
    }

    /// The world rank of the member at `index`, as seen from `rank`.
    pub fn member(&self, rank: Rank, index: u32) -> Rank {
        self.axis.group(rank).ok().and_then(|group| group.get(GroupRank(index))).unwrap_or(rank)
    }
}
