//! The ranks, hosts and settings that a plan's findings are about.

use meshplan_mesh::{Finding, Mesh, Plan, Rank, Request};

use crate::{hybrid, on_eights, plan, uneven};

fn found(plan: &Plan, code: &str) -> Finding {
    let finding = plan.findings().into_iter().find(|finding| finding.code() == code);
    finding.unwrap_or_else(|| panic!("no {code} in {:?}", plan.findings()))
}

#[test]
fn the_smaller_nodes_are_named() {
    let plan = plan(uneven(&[4, 2, 4]).devices_per_node(4), hybrid());
    assert_eq!(found(&plan, "uneven-nodes").ranks(), [Rank(4), Rank(5)]);
    assert_eq!(found(&plan, "uneven-nodes").hosts(), ["n1"]);
    assert_eq!(found(&plan, "idle-devices").hosts(), ["n1"]);
}

#[test]
fn the_smaller_domain_is_named_whatever_its_id() {
    for ids in [[0, 0, 1], [70, 70, 3], [5, 5, 900]] {
        let plan = plan(uneven(&[2, 2, 2]).domain_of_node(ids), hybrid());
        assert_eq!(found(&plan, "uneven-domains").ranks(), [Rank(4), Rank(5)]);
        assert_eq!(found(&plan, "uneven-domains").hosts(), ["n2"]);
    }
}

#[test]
fn ranks_outside_the_mesh_are_named() {
    let mesh = Mesh::from_ranks([("dp", 2)], [0, 2].map(Rank)).unwrap();
    let plan = plan(uneven(&[2, 2]), Request::from_mesh(mesh));
    let finding = found(&plan, "idle-ranks");
    assert_eq!(finding.ranks(), [Rank(1), Rank(3)]);
    assert_eq!(finding.hosts(), ["n0", "n1"]);
    assert_eq!(finding.settings()[0].key(), "ranks");
    assert!(finding.needs_fix());
}

#[test]
fn a_harmless_note_needs_no_fix() {
    assert!(!found(&plan(on_eights(8), hybrid()), "hybrid-is-full").needs_fix());
}
