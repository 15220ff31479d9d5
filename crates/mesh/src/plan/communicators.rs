//! Which communicators a plan opens.

use crate::{
    Axis, MeshError, Request,
    limits::{self, MAX_ADDED},
    mesh::find_axis,
};

/// One entry in a plan's list of communicators.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlannedCommunicator {
    axis: Axis,
    label: Option<String>,
}

impl PlannedCommunicator {
    /// The first axis or view that asked for these groups.
    pub fn axis(&self) -> &Axis {
        &self.axis
    }

    /// The label of a [dedicated](Request::dedicated) communicator.
    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }

    /// The name that an open mesh knows it by: its label, or else its axis's.
    pub fn name(&self) -> &str {
        self.label().unwrap_or(self.axis().name())
    }

    pub(super) fn serves(&self, axis: &Axis) -> bool {
        self.label.is_none()
            && self.axis.size() == axis.size()
            && self.axis.group_name() == axis.group_name()
    }
}

/// Each communicator costs GPU memory, so axes with the same groups share one, and groups of one
/// rank get none. The `required` axes are required listed, and the request may name any of `known`.
pub(super) fn list<'a>(
    request: &Request,
    required: impl Iterator<Item = &'a Axis>,
    known: impl Iterator<Item = &'a Axis> + Clone,
) -> Result<Vec<PlannedCommunicator>, MeshError> {
    if request.dedicated.len() > MAX_ADDED {
        return Err(MeshError::TooManyEntries { key: "dedicated", limit: MAX_ADDED });
    }
    let mut list: Vec<PlannedCommunicator> = Vec::new();
    let asked =
        request.communicators.iter().map(|name| find_axis("communicators", name, known.clone()));
    for axis in required.map(Ok).chain(asked) {
        let axis = axis?;
        if axis.size() > 1 && !list.iter().any(|planned| planned.serves(axis)) {
            list.push(PlannedCommunicator { axis: axis.clone(), label: None });
        }
    }
    for (at, (label, axis)) in request.dedicated.iter().enumerate() {
        let key = "dedicated";
        limits::name(key, label)?;
        if known.clone().any(|axis| axis.name() == label) {
            return Err(MeshError::NameTaken { key, name: label.clone() });
        }
        if request.dedicated[..at].iter().any(|(earlier, _)| earlier == label) {
            return Err(MeshError::RepeatedName { key, name: label.clone() });
        }
        let axis = find_axis(key, axis, known.clone())?;
        if axis.size() > 1 {
            list.push(PlannedCommunicator { axis: axis.clone(), label: Some(label.clone()) });
        }
    }
    Ok(list)
}
