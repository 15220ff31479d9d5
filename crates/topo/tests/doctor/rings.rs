//! Ring bandwidth, for a job and for the axes of a plan.

use mesh::{Cluster, Request, Strategy};
use meshplan_topo::{LinkKind, Rings, Settings};
use proptest::{prelude::*, test_runner::RngSeed};

use crate::{machines::*, node, settings};

fn rings(xml: &str, nodes: u32) -> Rings {
    node(xml).rings(&Settings::default(), nodes).unwrap().unwrap()
}

fn summary(rings: &Rings) -> (u32, f64, usize, LinkKind) {
    (rings.channels(), rings.gb_s(), rings.nics().len(), rings.limit().unwrap().kind())
}

#[test]
fn nvlink_limits_a_node_and_the_cards_a_cluster() {
    assert_eq!(summary(&rings(&eight_gpus(), 1)), (12, 360.0, 0, LinkKind::Nvlink));
    assert_eq!(summary(&rings(&eight_gpus(), 2)), (8, 192.0, 8, LinkKind::CardPci));
    assert_eq!(summary(&rings(&cube(), 1)), (6, 120.0, 0, LinkKind::Nvlink));
}

#[test]
fn without_gpudirect_the_uplinks_leave_room_for_two_rings() {
    let xml = without_gpudirect(&eight_gpus());
    let staged = rings(&xml, 2);
    assert_eq!(summary(&staged), (2, 44.0, 2, LinkKind::SwitchUplink));
    let limit = staged.limit().unwrap();
    assert_eq!((node(&xml).parts()[limit.part()].id(), limit.gb_s()), ("0000:10:00.0", 24.0));
    assert_eq!(limit.source().line(), Some(3));
}

#[test]
fn ports_with_one_guid_share_a_wire() {
    let shared = (0..8).fold(eight_gpus(), |xml, dev| {
        xml.replace(&format!("guid=\"{dev:#x}\""), &format!("guid=\"{}\"", dev / 2))
    });
    assert_eq!(rings(&shared, 2).gb_s(), 96.0);
}

#[test]
fn some_jobs_have_no_rings_to_tell() {
    assert_eq!(node(&eight_gpus()).rings(&settings("CUDA_VISIBLE_DEVICES=3"), 1).unwrap(), None);
    assert!(node(&eight_gpus()).rings(&settings("CUDA_VISIBLE_DEVICES=0,8"), 1).is_err());
    assert!(node(&eight_gpus()).rings(&Settings::default(), 0).is_err());
    assert_eq!(node(&cube()).rings(&Settings::default(), 2).unwrap(), None);
}

#[test]
fn the_groups_of_an_axis_share_the_nics() {
    let axis = |xml: &str, name| {
        let node = node(xml);
        let cluster = node.describe(Cluster::builder().nodes(2)).build().unwrap();
        let plan = Request::new(Strategy::Hybrid).resolve(&cluster).unwrap();
        node.axis_rings(&Settings::default(), &cluster, plan.axis(name).unwrap())
            .unwrap()
            .map(|rings| (rings.gb_s(), rings.nics().len()))
    };
    assert_eq!(axis(&eight_gpus(), "dp_shard"), Some((360.0, 0)));
    assert_eq!(axis(&eight_gpus(), "dp_replicate"), Some((24.0, 8)));
    let halved = [1, 3, 5, 7].into_iter().fold(eight_gpus(), |xml, dev| xml.replace(&nic(dev), ""));
    assert_eq!(axis(&halved, "dp_replicate"), Some((12.0, 4)));
    assert_eq!(axis(&eight_gpus(), "tp"), None);
    // Shard groups stay on a bridge, whichever cards it joins.
    assert_eq!(axis(&bridged([2, 3, 0, 1]), "dp_shard"), Some((240.0, 0)));
}

#[test]
fn islands_follow_the_bridges() {
    assert_eq!(node(&bridged([3, 2, 1, 0])).islands(), [[0, 3], [1, 2]]);
    assert_eq!(node(&bridged([0, 1, 2, 3])).islands(), [[0, 1], [2, 3]]);
    assert_eq!(node(&cube()).islands().len(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn rings_fit_the_nics_that_they_name(
        switches in prop::collection::vec((0..2usize, 1..3u32, 0..3u32), 1..5),
        nvlink: bool,
        gpudirect: bool,
    ) {
        let (mut cpus, mut gpus, mut nics) = ([nic(99), String::new()], 0.., 0..);
        for (bus, (cpu, own_gpus, own_nics)) in (1..).zip(switches) {
            let links = if nvlink { SWITCHED } else { "" };
            let parts = gpus.by_ref().take(own_gpus as usize).map(|dev| gpu(dev, 90, links));
            let parts: Vec<_> = parts.chain(nics.by_ref().take(own_nics as usize).map(nic)).collect();
            cpus[cpu] += &switch(bus, &parts);
        }
        let xml = system(INTEL, &cpus);
        let rings = rings(&if gpudirect { xml } else { without_gpudirect(&xml) }, 2);
        let ends = rings.nics().len().min(gpus.start as usize);
        prop_assert!(rings.gb_s() >= 3.0 && rings.gb_s() <= 24.0 * ends as f64, "{rings:?}");
    }
}

#[test]
fn a_limit_says_when_the_rings_cross_it_several_times() {
    let gpus: Vec<_> = (0..4).map(|dev| gpu(dev, 80, "")).collect();
    let node = node(&system(AMD, &[switch(1, &gpus)]));
    let rings = node.rings(&Settings::default().driver_p2p(false), 1).unwrap().unwrap();
    let limit = rings.limit().unwrap().to_string();
    assert!(limit.ends_with("24 GB/s, which carries 4 times the rings' rate"), "{limit}");
}
