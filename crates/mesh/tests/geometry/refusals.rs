//! Bad input is refused with its numbers and a fix.

use std::fmt::Debug;

use meshplan_mesh::{Cluster, MAX_RANKS, Mesh, MeshError, Rank, Request, Strategy};

use crate::{hybrid, on_eights, uneven};

#[track_caller]
fn refused<T: Debug>(result: Result<T, MeshError>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn clusters() {
    let counts = Cluster::builder;
    refused(counts().build(), "number of ranks is unknown");
    refused(counts().world(4).build(), "how the 4 ranks are spread");
    refused(on_eights(0).build(), "`world` comes to 0");
    refused(on_eights(MAX_RANKS + 8).build(), "from 1 to 16777216");
    refused(counts().nodes(MAX_RANKS).devices_per_node(MAX_RANKS).build(), "281474976710656");
    refused(on_eights(12).nodes(5).build(), "set `nodes` to one of 1, 2, 3, 4, 6, 12");
    refused(on_eights(2).nodes(4).build(), "set `nodes` to one of 1, 2");
    refused(on_eights(2).ranks_per_node(8).build(), "set `ranks_per_node = 2`");
    refused(on_eights(16).nodes(4).ranks_per_node(8).build(), "`nodes` is 4, but");
    refused(uneven(&[2, 2]).world(5).build(), "`world` is 5, but `hosts`");
    refused(uneven(&[2, 9]).devices_per_node(8).build(), "host \"n1\" would run 9 ranks");
    refused(Cluster::from_hosts(["a", ""]), "has 0 bytes");
    refused(Cluster::from_hosts([""; 0]), "`hosts` comes to 0");
    refused(on_eights(16).domain_of_node([0]).build(), "1 ids for 2 nodes");
}

#[test]
fn meshes() {
    refused(Mesh::new([("a", 2), ("a", 2)]), "\"a\" is named twice");
    refused(Mesh::new([("a", 0)]), "has size 0");
    refused(Mesh::new((0..17).map(|at| (format!("a{at}"), 1))), "at most 16 axes, and this has 17");
    refused(Mesh::new((0..16).map(|at| (format!("a{at}"), MAX_RANKS))), "more than the limit");
    refused(Mesh::infer(8, [("a", None), ("b", None)]), "only one can be inferred");
    refused(Mesh::infer(8, [("a", None), ("b", Some(3))]), "b 3 does not divide the world of 8");
    refused(Mesh::infer(8, [("a", Some(2)), ("b", Some(3))]), "is 6, not the world of 8");
    refused(Mesh::from_ranks([("a", 3)], [4, 1, 4].map(Rank)), "rank 4 is at positions 0 and 2");
    refused(Mesh::from_ranks([("a", 1)], [Rank(u32::MAX)]), "past the limit");
    refused(Mesh::by_node(&uneven(&[8, 4]).build().unwrap()), "8 + 4");
    refused(Mesh::megatron("tp-dp", [("tp", 2), ("dp", 2), ("pp", 2)]), "leaves out \"pp\"");
}

#[test]
fn questions_and_reshapes() {
    let mesh = Mesh::new([("data", 2), ("model", 4)]).unwrap();
    refused(mesh.axis("modle"), "did you mean \"model\"?");
    refused(mesh.coord_of(Rank(8)), "rank 8 is not among the 8 ranks");
    for coord in [&[0, 4][..], &[1], &[0, 0, 0], &[u32::MAX, u32::MAX]] {
        refused(mesh.rank_of(coord), "outside a mesh of shape [2, 4]");
    }
    refused(mesh.submesh(["model", "data"], Rank(0)), "\"data\" comes before \"model\"");
    refused(mesh.flatten("data", ["data", "model"]), "already names other groups");
    refused(mesh.unflatten("model", [("a", 2), ("b", 3)]), "is 6, not model's size of 4");
    refused(mesh.shifted(u32::MAX), "past the limit");
}

#[test]
fn requests() {
    let cluster = on_eights(16).build().unwrap();
    let refuse = |request: Request, words| refused(request.resolve(&cluster), words);
    refuse(hybrid().tp(0), "`tp` comes to 0");
    refuse(hybrid().tp(MAX_RANKS).pp(MAX_RANKS).cp(MAX_RANKS), "does not divide the world of 16");
    refuse(hybrid().shard(3), "a divisor of 16, such as 1, 2, 4, 8, 16");
    refuse(hybrid().shard(4).replicate(2).tp(4), "is 32, not the world of 16");
    refuse(Request::new(Strategy::Full).shard(8), "set `strategy = \"hybrid\"`");
    refuse(hybrid().ep(16), "or set `shard = 16`");
    refuse(hybrid().pp(2).order(["dp"]), "leaves out \"pp\"");
    refuse(hybrid().order(["dp", "dp_shard"]), "named twice");
    refuse(hybrid().ep(2).megatron_order("tp-dp-ep"), "where a strategy cannot");
    refuse(hybrid().ep(2).tp(2).megatron_order("tp-cp-ep-dp-pp"), "where a strategy cannot");
    refuse(hybrid().communicator("los"), "did you mean \"loss\"?");
    refuse(hybrid().view("dp", ["pp", "tp"]), "already names other groups");
    refuse(hybrid().dedicated("x", "tp").dedicated("x", "dp"), "named twice");
    refuse(Request::from_axes([("a", None)]).tp(2), "`axes` and `tp`");
    refuse(Request::from_mesh(Mesh::new([("a", 17)]).unwrap()), "no rank 16 in a world of 16");
    refused("hybird".parse::<Strategy>(), "did you mean \"hybrid\"?");
}

#[test]
fn only_the_world_is_called_world() {
    let cluster = on_eights(16).build().unwrap();
    let taken = "\"world\" already names other groups";
    refused(hybrid().view("world", ["dp_shard"]).resolve(&cluster), taken);
    refused(Request::from_axes([("world", Some(8)), ("b", None)]).resolve(&cluster), taken);
    Request::from_axes([("world", None)]).resolve(&cluster).unwrap();
}

#[test]
fn an_old_name_returns_only_for_its_old_groups() {
    let mesh = Mesh::new([("pp", 2), ("tp", 2)]).unwrap();
    let flat = mesh.flatten("model", ["pp", "tp"]).unwrap();
    assert_eq!(flat.unflatten("model", [("pp", 2), ("tp", 2)]).unwrap(), mesh);
    refused(flat.unflatten("model", [("tp", 2), ("pp", 2)]), "already names other groups");
}
