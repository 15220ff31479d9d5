//! Which link holds the rings back.

use std::fmt;

use util::text::figure;

use super::{Filled, Model};
use crate::{Gpu, LinkKind, Source, fabric::Link, topology::UNLIMITED};

/// The link that limits a communicator. It prints as a phrase for a person.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    kind: LinkKind,
    part: usize,
    far_end: Option<usize>,
    gb_s: f64,
    alike: u32,
    /// Its load over the rate of the rings, which may cross it several times.
    crossings: f64,
    name: String,
    at: Source,
}

impl Limit {
    /// What kind of link it is.
    pub fn kind(&self) -> LinkKind {
        self.kind
    }

    /// The position in [`Topology::parts`](crate::Topology::parts) of its lower end: the switch,
    /// card or GPU whose link it is, or the first of two CPUs.
    pub fn part(&self) -> usize {
        self.part
    }

    /// For `meshplan::draw`: the part at its other end, or for a wire the position of its NIC.
    #[doc(hidden)]
    pub fn far_end(&self) -> Option<usize> {
        self.far_end
    }

    /// Its capacity in GB/s, each way.
    pub fn gb_s(&self) -> f64 {
        self.gb_s
    }

    /// Where it was read.
    pub fn source(&self) -> &Source {
        &self.at
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} GB/s", self.name, figure(self.gb_s))?;
        if self.crossings >= 2.0 {
            write!(f, ", which carries {} times the rings' rate", figure(self.crossings))?;
        }
        if self.alike > 0 { write!(f, ", and {} more like it", self.alike) } else { Ok(()) }
    }
}

impl Model<'_> {
    /// Of the kinds of link that have no room for another ring, the one whose widening would bring
    /// the most; where none would alone, the fullest.
    pub(super) fn limit(&self, gpus: &[&Gpu], filled: &Filled) -> Option<Limit> {
        let links = &self.fabric.links;
        let load = |link: usize| filled.load[2 * link].max(filled.load[2 * link + 1]);
        let is_tight = |&link: &usize| {
            load(link) > 1e-6 && load(link) + 1.2 * filled.slowest.speed > links[link].gb_s
        };
        let mut kinds: Vec<_> =
            (0..links.len()).filter(is_tight).map(|link| links[link].kind).collect();
        kinds.sort_unstable();
        kinds.dedup();
        let widened = |kind| {
            let wide = |link: &Link| [if link.kind == kind { UNLIMITED } else { link.gb_s }; 2];
            let capacity: Vec<f64> = links.iter().flat_map(wide).collect();
            let filled = self.fill_within(gpus, &capacity, &vec![0.0; capacity.len()]);
            filled.map_or(0.0, |filled| filled.gb_s())
        };
        if kinds.len() > 1 {
            let gains = kinds.iter().map(|&kind| (kind, widened(kind)));
            let gains = gains.filter(|&(_, gb_s)| gb_s > 1.15 * filled.gb_s());
            if let Some((kind, _)) = gains.min_by(|a, b| b.1.total_cmp(&a.1)) {
                kinds = vec![kind];
            }
        }
        let eligible = |link: &Link| kinds.is_empty() || kinds.contains(&link.kind);
        self.fullest(&filled.load, Some(filled.gb_s()), eligible)
    }

    /// The fullest loaded link among those `eligible`. `rings_gb_s` is the rate of the rings that
    /// make the `load`, if they are one communicator's.
    pub(super) fn fullest(
        &self,
        load: &[f64],
        rings_gb_s: Option<f64>,
        eligible: impl Fn(&Link) -> bool,
    ) -> Option<Limit> {
        let fill = |(link, load): (_, &[f64])| {
            let (gb_s, carried) = (|link: &Link| link.gb_s, load[0].max(load[1]));
            (link, (1000.0 * carried / gb_s(link)).round() as u64, carried)
        };
        let loaded = self.fabric.links.iter().zip(load.chunks(2)).map(fill);
        let loaded: Vec<(&Link, u64, f64)> =
            loaded.filter(|&(link, fill, _)| fill > 0 && eligible(link)).collect();
        let &(link, most, carried) =
            loaded.iter().min_by_key(|(link, fill, _)| (std::cmp::Reverse(*fill), link.kind))?;
        let is_alike = |&&(other, fill, _): &&(&Link, u64, f64)| {
            other.kind == link.kind && other.gb_s == link.gb_s && 4 * fill >= 3 * most
        };
        let (name, at) = self.describe(link);
        let alike = loaded.iter().filter(is_alike).count() as u32 - 1;
        Some(Limit {
            kind: link.kind,
            part: link.part,
            far_end: link.other,
            gb_s: link.gb_s,
            alike,
            crossings: rings_gb_s.map_or(1.0, |rate| carried / rate),
            name,
            at,
        })
    }

    fn describe(&self, link: &Link) -> (String, Source) {
        let node = self.fabric.node;
        let near = node.name_of(link.part);
        let far =
            || link.other.map_or_else(|| "the NVSwitches".to_owned(), |far| node.name_of(far));
        let name = match link.kind {
            LinkKind::Wire => {
                let nic = &node.nics[link.other.unwrap_or_default()];
                let name =
                    if nic.name.is_empty() { String::new() } else { format!(" ({})", nic.name) };
                return (format!("the line rate of NIC {}{name}", nic.dev), nic.at.clone());
            }
            LinkKind::SwitchUplink => format!("the uplink of {near} to {}", far()),
            LinkKind::CardPci | LinkKind::GpuPci => format!("the PCI link of {near}"),
            LinkKind::Socket | LinkKind::GpuToCpu => {
                format!("the link between {near} and {}", far())
            }
            LinkKind::Nvlink => format!("the NVLinks from {near} to {}", far()),
        };
        (name, node.parts[link.part].at.clone())
    }
}
