//! What a GPU holds.

use meshplan_cost::{Memory, Optimizer, Precision, Recompute, Schedule, Training};

use crate::{estimate, finding, llama, nodes, refused, request, workload};

const PARAMS: u64 = 8_030_261_248;

fn state(memory: Memory) -> [u64; 3] {
    [memory.parameters, memory.gradients, memory.optimizer]
}

#[test]
fn each_strategy_shards_what_it_says() {
    let of = |strategy| state(llama(Training::new(512), 2, request(strategy)).memory);
    assert_eq!(of("replicate"), [2, 4, 12].map(|bytes| bytes * PARAMS));
    assert_eq!(of("zero1"), [2 * PARAMS, 4 * PARAMS, 12 * PARAMS / 16]);
    assert_eq!(of("hybrid"), [4, 4, 8].map(|bytes| bytes * PARAMS / 8));
    assert_eq!(of("full"), [4, 4, 8].map(|bytes| bytes * PARAMS / 16));
    let gathered = |strategy| llama(Training::new(512), 2, request(strategy)).memory.gathered;
    assert_eq!(
        gathered("zero2") - gathered("full"),
        2 * 30 * 218_112_000,
        "30 more layers are whole"
    );
}

#[test]
fn the_optimizer_and_frozen_weights_change_the_state() {
    let of = |training| state(llama(training, 1, request("full")).memory);
    let (plain, shard) = (Training::new(512), PARAMS / 8);
    assert_eq!(of(plain.optimizer(Optimizer::Momentum))[2], 4 * shard);
    assert_eq!(of(plain.optimizer(Optimizer::Sgd))[2], 0);
    assert_eq!(of(plain.trainable(0.25)), [shard + shard * 3 / 2, shard, 2 * shard]);
    let wide = llama(plain.precision(Precision::Fp32), 1, request("replicate"));
    assert_eq!(state(wide.memory), [4, 4, 8].map(|bytes| bytes * PARAMS));
}

#[test]
fn activations_follow_the_formula_and_fall_with_recompute() {
    let of =
        |mode| llama(Training::new(4096).recompute(mode), 1, request("full")).memory.activations;
    let for_a_token = 4 * 4096 + 2 * 4096 + 2 * 1024 + 4 * 14336;
    assert_eq!(of(Recompute::None), 32 * 4096 * 2 * for_a_token);
    assert_eq!(of(Recompute::Full), 32 * 4096 * 2 * 4096);
    assert_eq!(of(Recompute::Layers(16)), of(Recompute::Alternate));
    assert!(
        [Recompute::Full, Recompute::Selective, Recompute::Alternate, Recompute::None]
            .map(of)
            .is_sorted()
    );
    let fused = llama(Training::new(4096).fused_loss(true), 1, request("full"));
    assert_eq!(fused.memory.logits, 4 * 4096 * 128_256);
}

#[test]
fn the_schedule_decides_what_is_in_flight() {
    let in_flight = |training: Training| {
        let workload = workload("llama2-7b", training.grad_accum(8));
        let memory = estimate(&workload, 1, request("zero1").pp(4)).memory;
        (memory.stage, 1.0 + memory.pipeline as f64 / memory.activations as f64)
    };
    let plain = Training::new(4096);
    assert_eq!(in_flight(plain), (0, 4.0));
    assert_eq!(in_flight(plain.schedule(Schedule::Interleaved)), (0, 5.5));
    assert_eq!(in_flight(plain.schedule(Schedule::GPipe)).1, 8.0);
}

#[test]
fn experts_are_stored_once_however_they_are_spread() {
    let mixtral = workload("mixtral-8x7b", Training::new(512));
    let stored = |request| estimate(&mixtral, 2, request).memory.parameters;
    assert_eq!(stored(request("full").ep(8)), stored(request("full")));
    let experts = 32 * 8 * 3 * 4096 * 14336;
    assert_eq!(stored(request("zero1")) - stored(request("zero1").ep(8)), 2 * experts * 7 / 8);
}

#[test]
fn a_job_that_is_too_big_gets_the_excess_and_a_small_change() {
    let too_big = llama(Training::new(8192).micro_batch(4), 1, request("full"));
    let found = finding(&too_big.findings, "does-not-fit").unwrap();
    let excess = util::text::bytes(too_big.memory.total - (80 << 30));
    assert!(!too_big.fits && found.message().contains(&excess), "{found}");
    assert!(found.fix().starts_with("set `micro_batch = 1`, `grad_accum = 4`, which"), "{found}");

    let huge = estimate(&workload("llama3-405b", Training::new(4096)), 1, request("full"));
    assert!(huge.findings[0].fix().contains("on 16 nodes"), "{}", huge.findings[0]);
}

#[test]
fn uneven_stages_are_kept_when_a_smaller_change_will_do() {
    let workload = workload("llama3-405b", Training::new(8192).grad_accum(32));
    let fix = estimate(&workload, 64, request("full").tp(8).pp(16)).findings.remove(0);
    assert!(fix.fix().starts_with("set `recompute = "), "{fix}");
}

#[test]
fn the_unusual_is_named() {
    let usual = llama(Training::new(4096), 1, request("full"));
    assert_eq!(usual.findings, []);
    let mixtral = estimate(&workload("mixtral-8x7b", Training::new(128)), 4, request("full"));
    let words = finding(&mixtral.findings, "not-validated").unwrap().message();
    assert!(words.contains("sequences of 128 tokens, or experts"), "{words}");
    assert!(finding(&mixtral.findings, "assumed-network").is_some());
    assert!(
        finding(&llama(Training::new(8192), 1, request("full")).findings, "tight-fit").is_some()
    );
}

#[test]
fn degrees_that_do_not_divide_are_refused() {
    let on = |training, count, request: mesh::Request| {
        workload("llama3-8b", training).estimate(&request.resolve(&nodes(count)).unwrap())
    };
    let plain = Training::new(4096);
    refused(on(plain, 3, request("full").tp(3)), "`tp = 3` does not divide the 32 heads");
    refused(on(plain, 3, request("full").cp(3)), "4096 tokens");
    refused(on(plain, 8, request("full").pp(64)), "32 layers cannot fill 64");
    refused(on(plain, 1, request("full").ep(2)), "needs a model with experts");
    refused(on(plain.global_batch(12), 1, request("full")), "use a multiple of 8");
    refused(on(plain.global_batch(16).micro_batch(1).grad_accum(1), 1, request("full")), "leave");
    refused(on(plain.micro_batch(1 << 24).grad_accum(1 << 24), 1, request("full")), "2^48 tokens");
    refused(on(plain, 1, mesh::Request::from_axes([("a", None)])), "use `strategy`");
}
