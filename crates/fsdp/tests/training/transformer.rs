//! The transformer's derivatives, and its text.

use meshplan::ndarray::Array2;
use meshplan::{Cluster, OpenOptions, Rank, Request, Threads};
use meshplan_fsdp::TrainError;
use meshplan_fsdp::transformer::{Text, Transformer};

use crate::{
    plain::{Plain, mean},
    refused, train, training,
};

fn small() -> Transformer {
    Transformer::new().layers(2).hidden(16).ffn(5).heads(4).kv_heads(2)
}

#[test]
fn gradients_match_finite_differences() {
    let batch = Text::generated().sequences(0, 1, 0..2, 4).unwrap();
    for sizes in [small(), small().layers(1).tied_embeddings(true)] {
        let mut plain = Plain::new(sizes.model(3).unwrap());
        // Larger weights make attention sharp, and take the gains away from 1.
        for tensor in &mut plain.tensors {
            let factors = [1.0, 2.0, 1.5].into_iter().cycle();
            tensor.weights.iter_mut().zip(factors).for_each(|(weight, factor)| *weight *= factor);
        }
        plain.differentiate(&batch);
        for at in 0..plain.tensors.len() {
            let (start, gradient) =
                (plain.tensors[at].weights.clone(), plain.tensors[at].gradient.clone());
            let norm = |array: &Array2<f32>| array.iter().map(|x| x * x).sum::<f32>().sqrt();
            // The gradient's own direction, and two that owe it nothing.
            let wave = |pitch: f32| {
                Array2::from_shape_fn(start.dim(), |(i, j)| ((i * 31 + j + 1) as f32 * pitch).sin())
            };
            for direction in [gradient.clone(), wave(1.7), wave(2.9)] {
                let (direction, stride) = (&direction / norm(&direction), 0.01);
                let mut loss_at = |offset: f32| {
                    plain.tensors[at].weights = &start + &direction * offset;
                    mean(&plain.forward(&batch))
                };
                let slope = (loss_at(stride) - loss_at(-stride)) as f32 / (2.0 * stride);
                let (claimed, name) =
                    ((&gradient * &direction).sum(), &plain.tensors[at].parameter);
                let allowed = 2e-3 * norm(&gradient) + 3e-5;
                assert!(norm(&gradient) > 100.0 * 3e-5, "{name:?} is lost in the rounding");
                assert!((slope - claimed).abs() < allowed, "{name:?}: {claimed}, not {slope}");
            }
            plain.tensors[at].weights = start;
        }
    }
}

#[test]
fn a_loss_depends_on_no_later_byte() {
    let losses = |text: &str| {
        let batch = Text::read("it", text.as_bytes()).unwrap().sequences(0, 1, 0..1, 5).unwrap();
        Plain::new(small().model(0).unwrap()).forward(&batch).into_raw_vec_and_offset().0
    };
    let (first, second) = (losses("shards"), losses("shaXds"));
    assert_eq!(first[..2], second[..2]);
    assert!((2..5).all(|at| first[at] != second[at]));
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    let clean = "größer\nals\r eins\n";
    let windows = clean.replace('\n', "\r\n");
    let marked = format!("\u{feff}{windows}");
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
        text.encode_utf16().flat_map(bytes).collect()
    };
    let read = |bytes: &[u8]| Text::read("it", bytes).map(|text| format!("{text:?}"));
    assert!(read(clean.as_bytes()).unwrap().contains(&format!("({} bytes", clean.len())));
    for bytes in [
        windows.clone().into_bytes(),
        marked.clone().into_bytes(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
    ] {
        assert_eq!(read(&bytes), read(clean.as_bytes()), "{bytes:?}");
    }
    assert!(read(b"gr\xf6\xdfer").unwrap().contains("(6 bytes"));
    refused(read(b"\xff\xfea\0b"), "cannot read it: it is cut or broken UTF-16");
}

#[test]
fn a_file_of_16_bit_tokens_is_not_taken_for_utf_16() {
    // The second is no valid UTF-16, and both have zeros in every second byte at the start.
    let small_ids: Vec<u16> = (100..120).collect();
    let with_a_surrogate = [vec![7, 9, 0xd800], vec![50_256; 17]].concat();
    for ids in [small_ids, with_a_surrogate] {
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes: Vec<u8> = ids.iter().copied().flat_map(unit).collect();
            let text = format!("{:?}", Text::read("tokens", &bytes[..]).unwrap());
            assert!(text.contains("(40 bytes"), "{text}");
        }
    }
}

#[test]
fn every_rank_gets_the_parts_of_the_first_error() {
    let plan = Request::default().resolve(&Cluster::from_hosts(["a"; 3]).unwrap()).unwrap();
    let errors = Threads::run(&plan, &OpenOptions::new(), |mesh| {
        let seed = if mesh.rank() == Rank(2) { 1 } else { 0 };
        Ok::<_, TrainError>(training().seed(seed).run_detailed(mesh, |_| {}).unwrap_err())
    });
    for error in errors.unwrap() {
        assert!(matches!(error.error(), TrainError::Invalid(_)), "{error}");
        let diagnostic = error.diagnostic();
        assert_eq!(diagnostic.ranks(), [Rank(0), Rank(2)]);
        assert_eq!(diagnostic.settings()[0].key(), "seed");
        assert_eq!(diagnostic.fix().unwrap().as_str(), "give every rank the same");
    }
}

#[test]
fn settings_out_of_range_are_refused_with_their_fix() {
    let model = |sizes: Transformer| sizes.model(0);
    refused(model(small().heads(0)), "`heads` is 0");
    refused(model(small().hidden(12)), "use a multiple of 8");
    refused(model(small().kv_heads(3)), "use a divisor of `heads`, which is 4");
    refused(model(small().layers(u32::MAX)), "use at most 1024");
    refused(model(small().hidden(1 << 31).ffn(u32::MAX)), "the limit is 268435456");
    for (training, words) in [
        (training().global_batch(0), "`global_batch` is 0; use 1 to 1048576"),
        (training().grad_accum(0), "`grad_accum` is 0"),
        (training().seq_len(0), "`seq_len` is 0"),
        (training().seq_len(u32::MAX), "one sequence needs 4294967296"),
        (training().seq_len(50_000), "GiB of activations"),
        (training().learning_rate(f64::NAN), "`learning_rate` is NaN"),
    ] {
        refused(train("world=2", &training), words);
    }
}
