//! What each rank reports of its machine, and the cluster that rank 0 makes of it.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
};

use launch::{DeviceId, Launch};
use mesh::{Finding, Rank, Severity, text::shown};
use serde::{Deserialize, Serialize};
use topo::Settings;

use super::layout::{Layout, by_first_appearance};
use crate::{
    CommError, CommErrorKind,
    error::Result,
    meeting::{Camp, Card, camps, nonce, placed},
    store::Board,
};

/// The key of the nodes' names.
pub(super) const HOSTS: &str = "hosts";
const MOST_DEVICES: usize = 64;
const MOST_DEVICE_ORDERS: usize = 4;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Machine {
    pub name: String,
    /// The kernel's, which containers share. Empty where there is none.
    boot_id: String,
    host_id: Option<String>,
    /// NVML's cluster UUID and clique id.
    fabric: Option<String>,
    /// The indices in `CUDA_VISIBLE_DEVICES`; `None` where it is not set.
    visible: Option<Vec<u32>>,
    /// This rank's CUDA ordinal, if its launcher or its back end tells.
    ordinal: Option<u32>,
}

impl Machine {
    pub fn this(launch: &Launch, chosen_device: Option<u32>) -> Self {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let visible = launch.visible_devices().map(|visible| {
            visible.devices().iter().map_while(DeviceId::index).take(MOST_DEVICES).collect()
        });
        let settings = Settings::of_this_process();
        Self {
            visible,
            ordinal: chosen_device.or(launch.device().ok()),
            name: gethostname::gethostname().to_string_lossy().into_owned(),
            boot_id: boot_id.trim().to_owned(),
            host_id: launch.contact().host_id.clone(),
            fabric: fabric(&settings),
        }
    }

    pub fn label(&self) -> &str {
        self.host_id.as_deref().unwrap_or(&self.name)
    }

    /// What NCCL takes for one node.
    fn node(&self) -> (&str, Option<&str>) {
        (self.label(), self.host_id.is_none().then_some(&self.boot_id))
    }
}

/// Names the NVLink domain that NCCL will put this machine in. Its variables can replace what NVML says.
#[cfg(all(feature = "nccl", unix))]
fn fabric(settings: &Settings) -> Option<String> {
    const UNSET: &str = "-1";
    const BY_RACK: &str = "-2";
    let variable = |name| settings.get(name).map(str::trim).filter(|&value| value != UNSET);
    if variable("NCCL_MNNVL_ENABLE") == Some("0") {
        return None;
    }
    static FABRIC: std::sync::OnceLock<Option<nccl_sys::Fabric>> = std::sync::OnceLock::new();
    let fabric = (*FABRIC.get_or_init(nccl_sys::nvlink_fabric))?;
    let hex = |bytes| format!("{:032x}", u128::from_be_bytes(bytes));
    let cluster = match variable("NCCL_MNNVL_UUID") {
        Some("0") => return None,
        Some(uuid) => uuid.to_owned(),
        None if fabric.cluster == [0; 16] => return None,
        None => hex(fabric.cluster),
    };
    let clique = match variable("NCCL_MNNVL_CLIQUE_ID") {
        Some(BY_RACK) => hex(fabric.rack?),
        Some(clique) => clique.to_owned(),
        None => fabric.clique.to_string(),
    };
    Some(format!("{cluster}/{clique}"))
}

#[cfg(not(all(feature = "nccl", unix)))]
fn fabric(_: &Settings) -> Option<String> {
    None
}

/// What every rank is told. For a regular placement, its size does not grow with the world.
#[derive(Serialize, Deserialize)]
pub(super) struct Census {
    pub nodes: Layout,
    /// By node; `None` unless some nodes share NVLink.
    pub domains: Option<Layout>,
    pub oddities: Vec<Oddity>,
    /// Nodes whose ranks do not have their GPUs in ascending order, one for each such order.
    pub device_orders: Vec<(u32, Vec<u32>)>,
    /// What the job's keys live under from now on, where no later process finds them.
    pub name: String,
}

/// Names that disagree with their machines, with the message for each.
#[derive(Serialize, Deserialize)]
pub(super) enum Oddity {
    SplitMachine(String),
    SharedName(String),
}

impl Oddity {
    pub fn finding(&self) -> Finding {
        let (code, message, fix) = match self {
            Self::SplitMachine(message) => (
                "split-machine",
                message,
                "unless that is meant, give the machine's containers one host name or one NCCL_HOSTID, and let them share IPC",
            ),
            Self::SharedName(message) => (
                "shared-host-name",
                message,
                "give each machine's container a host name of its own",
            ),
        };
        Finding::new(Severity::Warning, code, message, fix)
    }
}

/// `cards` has one for each rank, in order.
pub(super) fn take(cards: &[Card<Machine>], board: &Board) -> Result<Census> {
    let boot_id = |machine: &Machine| Some(machine.boot_id.clone()).filter(|id| !id.is_empty());
    let own_name = |machine: &Machine| machine.host_id.is_none().then(|| machine.name.clone());
    if let Some((id, machines, _)) = first_split(cards, |machine| machine.host_id.clone(), boot_id)
    {
        let message = format!(
            "NCCL_HOSTID is {} on different machines, which NCCL would take for one: {}; unset it, or give each machine its own",
            shown(&id),
            apart(&machines, |card| format!(" on {}", shown(&card.body.name)))
        );
        let ranks =
            machines.iter().skip(1).flat_map(|(_, cards)| cards).map(|card| Rank(card.rank));
        return Err(CommError::new(CommErrorKind::Disagreement, message).blaming(ranks));
    }
    let others = |count: usize| {
        if count > 1 { format!(" (and {} more such)", count - 1) } else { String::new() }
    };
    let split = first_split(cards, boot_id, own_name).map(|(_, names, count)| {
        Oddity::SplitMachine(format!(
            "one machine has several host names, so NCCL and the mesh take each for a node, with no NVLink between them: {}{}",
            apart(&names, |_| String::new()),
            others(count)
        ))
    });
    let shared = first_split(cards, own_name, boot_id).map(|(name, machines, count)| {
        Oddity::SharedName(format!(
            "different machines have the host name {}, and count as different nodes: {}{}",
            shown(&name),
            apart(&machines, |_| String::new()),
            others(count)
        ))
    });

    let nodes = by_first_appearance(cards.iter().map(|card| card.body.node()));
    let mut machines: Vec<&Machine> = Vec::new();
    for (card, &node) in cards.iter().zip(&nodes) {
        machines.extend((node as usize == machines.len()).then_some(&card.body));
    }
    let domains = by_first_appearance(
        machines.iter().enumerate().map(|(node, machine)| machine.fabric.as_ref().ok_or(node)),
    );
    let some_share = domains.iter().zip(0..).any(|(&domain, node)| domain != node);

    let name = nonce()?;
    board
        .within(&name)
        .post(HOSTS, &machines.iter().map(|machine| machine.label()).collect::<Vec<_>>())?;
    Ok(Census {
        nodes: Layout::of(&nodes),
        domains: some_share.then(|| Layout::of(&domains)),
        oddities: split.into_iter().chain(shared).collect(),
        device_orders: device_orders(cards, &nodes),
        name,
    })
}

fn device_orders(cards: &[Card<Machine>], nodes: &[u32]) -> Vec<(u32, Vec<u32>)> {
    let mut by_node: BTreeMap<u32, Vec<Option<u32>>> = BTreeMap::new();
    for (Card { body, .. }, &node) in cards.iter().zip(nodes) {
        let devices = by_node.entry(node).or_default();
        let ordinal = body.ordinal.unwrap_or(devices.len() as u32);
        devices.push(match &body.visible {
            Some(visible) => visible.get(ordinal as usize).copied(),
            None => Some(ordinal),
        });
    }
    let known = by_node.into_iter().filter_map(|(node, devices)| {
        Some((node, devices.into_iter().collect::<Option<Vec<_>>>()?))
    });
    // Ranks that seem to share a GPU see different ones, as in containers, or will fail to open.
    let is_distinct = |order: &[u32]| HashSet::<&u32>::from_iter(order).len() == order.len();
    let mut seen = HashSet::new();
    known
        .filter(|(_, order)| order.len() <= MOST_DEVICES && is_distinct(order))
        .filter(|(_, order)| !order.is_sorted() && seen.insert(order.clone()))
        .take(MOST_DEVICE_ORDERS)
        .collect()
}

/// The first value of `same` whose ranks differ in `other`, their camps, and how many such there are.
fn first_split(
    cards: &[Card<Machine>],
    same: impl Fn(&Machine) -> Option<String>,
    other: impl Fn(&Machine) -> Option<String>,
) -> Option<(String, Vec<Camp<'_, Machine>>, usize)> {
    let alike = camps(cards, |card| same(&card.body)).into_iter();
    let parts = alike.map(|(value, cards)| (value, camps(cards, |card| other(&card.body))));
    let mut splits = parts.filter(|(_, parts)| parts.len() > 1);
    splits.next().map(|(value, parts)| (value, parts, 1 + splits.count()))
}

fn apart(camps: &[Camp<'_, Machine>], detail: impl Fn(&Card<Machine>) -> String) -> String {
    let listed: Vec<_> =
        camps.iter().take(4).map(|(_, cards)| placed(cards) + &detail(cards[0])).collect();
    listed.join(" against ") + if camps.len() > 4 { " against others" } else { "" }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::MemoryStore;

    /// Each rank is `NAME,BOOT_ID,NCCL_HOSTID,FABRIC`, and trailing fields may be left out.
    fn census(ranks: &str) -> Result<Census> {
        let card = |(rank, text): (u32, &str)| {
            let field = |at| text.split(',').nth(at).filter(|it| !it.is_empty()).map(str::to_owned);
            let body = Machine {
                name: field(0).unwrap(),
                boot_id: field(1).unwrap(),
                host_id: field(2),
                fabric: field(3),
                ..Machine::default()
            };
            Card { nonce: String::new(), rank, world: 0, host: Some(body.label().to_owned()), body }
        };
        let cards: Vec<_> = (0..).zip(ranks.split(' ')).map(card).collect();
        take(&cards, &Board::new(Arc::new(MemoryStore::new()), None))
    }

    #[test]
    fn a_node_is_what_nccl_takes_for_one() {
        for (ranks, nodes, finding) in [
            ("a,1 b,2 a,1 b,2", [0, 1, 0, 1], ""),
            ("a,1 a,1 b,1 b,1", [0, 0, 1, 1], "ranks 0-1 (a) against ranks 2-3 (b)"),
            ("a,1 a,1 a,2 a,2", [0, 0, 1, 1], "different machines have the host name a"),
            ("a,1,x b,1,x a,1,y c,2,z", [0, 0, 1, 2], ""),
        ] {
            let census = census(ranks).unwrap();
            assert!(census.nodes.ids().eq(nodes) && census.domains.is_none(), "{ranks}");
            let said: String =
                census.oddities.iter().map(|it| it.finding().message().to_owned()).collect();
            assert!(said.contains(finding) && said.is_empty() == finding.is_empty(), "{said}");
        }
    }

    #[test]
    fn one_host_id_on_two_machines_is_refused() {
        let error = census("a,1,x a,1,x b,2,x").err().unwrap();
        assert!(
            error.to_string().contains("ranks 0-1 (x) on a against rank 2 (x) on b"),
            "{error}"
        );
        assert_eq!(error.ranks(), [Rank(2)]);
    }

    #[test]
    fn nodes_of_one_fabric_form_a_domain() {
        let domains = census("a,1,,f b,2 c,3,,f d,4 e,5,,g").unwrap().domains.unwrap();
        assert!(domains.ids().eq([0, 1, 0, 2, 3]));
    }
}
