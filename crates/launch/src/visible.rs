//! `CUDA_VISIBLE_DEVICES`, as the CUDA driver reads it.

use std::{collections::HashSet, fmt};

/// One entry of `CUDA_VISIBLE_DEVICES`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceId {
    /// A position among all the devices of the node.
    Index(u32),
    /// A GPU's UUID or the start of one, with its `GPU-`.
    Gpu(String),
    /// A MIG instance, with its `MIG-`.
    Mig(String),
}

impl DeviceId {
    /// Its position among the devices of the node, unless it is given by UUID.
    pub fn index(&self) -> Option<u32> {
        if let Self::Index(index) = self { Some(*index) } else { None }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(f),
            Self::Gpu(id) | Self::Mig(id) => f.pad(id),
        }
    }
}

/// The devices that a value of `CUDA_VISIBLE_DEVICES` leaves, in the order of their ordinals.
///
/// The list ends at the first entry that is invalid or of another kind than the first. A repeated
/// entry hides every device. An index may have trailing text. A process uses one MIG instance.
/// Whether an entry names a device that exists, only the driver knows.
///
/// ```
/// # use meshplan_launch::{DeviceId::Index, VisibleDevices};
/// assert_eq!(VisibleDevices::parse("2,0,-1,3").devices(), [Index(2), Index(0)]);
/// assert_eq!(VisibleDevices::parse("0,1,0").devices(), []);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VisibleDevices {
    devices: Vec<DeviceId>,
    pub(crate) truncation: Option<Truncation>,
}

/// Why CUDA does not see every entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Truncation {
    Invalid(String),
    Repeated(DeviceId),
}

impl VisibleDevices {
    /// Reads a value. Like the driver, it refuses nothing.
    pub fn parse(value: &str) -> Self {
        let mut devices: Vec<DeviceId> = Vec::new();
        let mut seen = HashSet::new();
        let mut truncation = None;
        for entry in value.trim_end().trim_end_matches(',').split(',').map(str::trim) {
            let same_kind = |id: &DeviceId| {
                devices
                    .first()
                    .is_none_or(|first| std::mem::discriminant(first) == std::mem::discriminant(id))
            };
            let Some(id) = device_id(entry).filter(same_kind) else {
                truncation = Some(Truncation::Invalid(entry.to_owned()));
                break;
            };
            if !seen.insert(id.clone()) {
                return Self { devices: Vec::new(), truncation: Some(Truncation::Repeated(id)) };
            }
            devices.push(id);
        }
        if matches!(devices.first(), Some(DeviceId::Mig(_))) {
            devices.truncate(1);
        }
        Self { devices, truncation }
    }

    /// The device at each ordinal.
    pub fn devices(&self) -> &[DeviceId] {
        &self.devices
    }
}

fn device_id(entry: &str) -> Option<DeviceId> {
    match entry.split_once('-') {
        Some(("GPU", id)) if !id.is_empty() => Some(DeviceId::Gpu(entry.to_owned())),
        Some(("MIG", id)) if !id.is_empty() => Some(DeviceId::Mig(entry.to_owned())),
        _ => {
            let unsigned = entry.strip_prefix('+').unwrap_or(entry);
            unsigned.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok().map(DeviceId::Index)
        }
    }
}
