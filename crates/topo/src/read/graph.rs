//! NCCL's graph XML: the channels that its search found.

use std::collections::BTreeSet;

use super::xml::Element;
use crate::{TopoError, run::RecordedRings};

const RING_PATTERN: u32 = 4;
/// Later releases put the host's number in the top byte of a `dev`.
const LOCAL_BITS: u64 = u32::MAX as u64;

pub(super) fn read(root: &Element) -> Result<RecordedRings, TopoError> {
    let is_ring =
        |graph: &&Element| graph.integer("pattern").is_ok_and(|p| p == Some(RING_PATTERN));
    let Some(ring) = root.named("graph").find(is_ring) else {
        return Err(root.refuse("holds no ring", "a <graph> with pattern=\"4\""));
    };
    let channels: u16 = ring.required("nchannels", ring.integer("nchannels")?)?;
    let listed = ring.named("channel").count();
    if listed != usize::from(channels) || listed == 0 {
        return Err(ring.refuse(&format!("lists {listed} channels"), &channels.max(1).to_string()));
    }
    let speed = |name| ring.required(name, ring.speed(name)?);
    let mut recorded = RecordedRings::new(
        channels.into(),
        speed("speedintra")?,
        speed("speedinter")?,
        ring.at.clone(),
    );
    recorded.nics = nics(ring)?;
    recorded.gpus =
        ring.named("channel").map(|channel| channel.named("gpu").count()).max().unwrap_or(0);
    for graph in root.named("graph") {
        recorded.nics_named.extend(nics(graph)?);
    }
    Ok(recorded)
}

fn nics(graph: &Element) -> Result<BTreeSet<u32>, TopoError> {
    let dev =
        |net: &Element| Ok((net.required("dev", net.integer::<u64>("dev")?)? & LOCAL_BITS) as u32);
    graph.named("channel").flat_map(|channel| channel.named("net")).map(dev).collect()
}
