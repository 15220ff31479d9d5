//! A step's collectives, beside those of PyTorch's FSDP2.

use meshplan_fsdp::{Engine, Options, Precision, Traffic, Volume, transformer::Transformer};
use serde_json::Value;

use crate::{RATE, on_all, toy};

/// The transformer's parameters, in units that compute next to nothing.
fn step(settings: &str, sizes: Transformer, micro_batches: usize, precision: Precision) -> Traffic {
    on_all(settings, |mesh| {
        let units = sizes.model(0).unwrap().into_units();
        let model = toy::model(units.iter().map(|unit| (unit.is_root(), unit.parameters())));
        let mut engine = Engine::new(mesh, model, &Options::new().precision(precision)).unwrap();
        engine.step(&vec![vec![1.0]; micro_batches], RATE).unwrap().traffic
    })
}

fn figures(traffic: Traffic) -> [(u64, u64); 3] {
    let Traffic { all_gather, reduce_scatter, all_reduce, .. } = traffic;
    [all_gather, reduce_scatter, all_reduce].map(|volume| (volume.count, volume.bytes))
}

#[test]
fn each_strategy_makes_the_collectives_that_it_needs() {
    let sizes = Transformer::new().layers(3).hidden(8).ffn(12).heads(2).kv_heads(1);
    let (layer, root) = (4 * 8 * (2 * 8 + 2 * 4 + 3 * 12 + 2), 4 * 8 * (2 * 256 + 1));
    let with_root = |layers: u64| (1 + layers, root + layers * layer);
    let (all, none) = (with_root(3), (0, 0));
    let halves = (all.0, all.1 / 2);
    for (settings, micro_batches, expected) in [
        ("world=1", 3, [none, none, none]),
        // The layer where the passes turn round is not gathered again.
        ("world=4 strategy=full", 1, [with_root(5), all, none]),
        ("world=4 shard=2", 1, [with_root(5), all, halves]),
        ("world=4 shard=2", 3, [with_root(13), with_root(9), halves]),
        ("world=4 shard=1", 3, [none, none, all]),
        ("world=4 strategy=hybrid-zero2 shard=2", 3, [all, with_root(9), halves]),
        ("world=4 strategy=zero2", 3, [all, with_root(9), none]),
        ("world=4 strategy=zero1", 3, [all, all, none]),
        ("world=4 strategy=replicate", 3, [none, none, all]),
    ] {
        let traffic = step(settings, sizes, micro_batches, Precision::Fp32);
        assert_eq!(figures(traffic), expected, "{settings}");
        let Volume { count, bytes, .. } = traffic.scalars;
        assert_eq!((count, bytes), if settings == "world=1" { none } else { (1, 32) });
    }
    let gathered = (6, with_root(5).1 / 2);
    assert_eq!(figures(step("world=2", sizes, 1, Precision::Bf16)), [gathered, all, none]);
}

#[test]
fn padding_is_never_more_than_that_of_cutting_first_dims() {
    let sizes = Transformer::new().layers(1).hidden(10).ffn(27).heads(5).kv_heads(1);
    let units = sizes.model(0).unwrap().into_units();
    let parameters: Vec<_> = units.iter().flat_map(|unit| unit.parameters()).collect();
    for world in [3, 4, 7] {
        let padded = parameters.iter().map(|parameter| {
            let (first, rest) = parameter.shape().split_first().unwrap();
            4 * first.next_multiple_of(world) * rest.iter().product::<usize>()
        });
        let traffic = step(&format!("world={world}"), sizes, 1, Precision::Fp32);
        assert!(traffic.reduce_scatter.bytes <= padded.sum::<usize>() as u64, "{world}");
    }
}

/// Cases that reduce in bf16 are held to their gathers only, since gradients here are f32.
#[test]
#[ignore = "needs ../shared/reference"]
fn no_recorded_fsdp2_step_has_less_traffic() {
    let path =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/reference/fsdp2_traffic.jsonl");
    let cases = std::fs::read_to_string(path).unwrap();
    assert!(cases.lines().count() > 0);
    for case in cases.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let number = |value: &Value| value.as_u64().unwrap();
        let size = |key: &str| number(&case["config"][key]) as u32;
        let sizes = Transformer::new()
            .layers(size("num_hidden_layers"))
            .hidden(size("hidden_size"))
            .ffn(size("intermediate_size"))
            .heads(size("num_attention_heads"))
            .kv_heads(size("num_key_value_heads"))
            .tied_embeddings(case["config"]["tie_word_embeddings"] == true);
        let shape: Vec<_> = case["mesh_shape"].as_array().unwrap().iter().map(number).collect();
        let (world, shard) = (shape.iter().product::<u64>(), shape[shape.len() - 1]);
        let keeps_weights = case["reshard_after_forward"] == false;
        let strategy = if keeps_weights { "hybrid-zero2" } else { "hybrid" };
        let settings = format!("world={world} shard={shard} strategy={strategy}");
        let precision =
            if case["param_dtype"] == "bfloat16" { Precision::Bf16 } else { Precision::Fp32 };
        let micro_batches = number(&case["microbatches"]) as usize;
        let ours = figures(step(&settings, sizes, micro_batches, precision));

        // Reducing only once keeps whole gradients, which no sharding of them allows.
        let scatters_once = case["sync"] == "last" && micro_batches > 1;
        for (kind, (count, bytes)) in
            ["all_gather", "reduce_scatter", "all_reduce"].into_iter().zip(ours)
        {
            let theirs = case["expect"]["collectives"].as_array().unwrap().iter();
            let total = |key| {
                theirs.clone().filter(|one| one["kind"] == kind).map(|one| number(&one[key])).sum()
            };
            let (their_count, their_bytes): (u64, u64) = (total("count"), total("bytes"));
            let times =
                if scatters_once && kind == "reduce_scatter" { micro_batches as u64 } else { 1 };
            let wider =
                if kind != "all_gather" && case["reduce_dtype"] == "bfloat16" { 2 } else { 1 };
            println!(
                "{} {kind}: {count} of {bytes}, FSDP2 {their_count} of {their_bytes}",
                case["id"]
            );
            assert!(count <= times * their_count && bytes <= times * wider * their_bytes, "{case}");
        }
    }
}
