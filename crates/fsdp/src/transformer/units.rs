//! The transformer as units. None of them knows of a mesh.

use std::mem::take;

use meshplan::ndarray::{Array2, ArrayView2, ArrayViewMut2};

use super::{
    Sequences, Transformer, VOCAB,
    attention::Attention,
    ops::{Norm, SwiGlu, linear, linear_backward, rows_mut, softmax},
};
use crate::{Parameter, Unit};

const EMBEDDING: &str = "model.embed_tokens";
const DECLARED: &str = "there is one matrix for each parameter";

fn matrix(name: &str, dims: [(&str, usize); 2], seed: u64) -> Parameter {
    Parameter::new(format!("{name}.weight"), dims).uniform((dims[1].1 as f32).sqrt().recip(), seed)
}

fn gain(name: &str, sizes: &Transformer) -> Parameter {
    Parameter::new(format!("{name}.weight"), [embed(sizes)]).starting_as(|_| 1.0)
}

fn embed(sizes: &Transformer) -> (&'static str, usize) {
    ("embed", sizes.hidden as usize)
}

pub(super) struct Embedding {
    pub sizes: Transformer,
    pub seed: u64,
}

impl Unit<Sequences> for Embedding {
    fn parameters(&self) -> Vec<Parameter> {
        vec![matrix(EMBEDDING, [("vocab", VOCAB), embed(&self.sizes)], self.seed)]
    }

    fn is_root(&self) -> bool {
        true
    }

    fn forward(
        &mut self,
        weights: &[ArrayView2<'_, f32>],
        batch: &Sequences,
        _: Array2<f32>,
    ) -> Array2<f32> {
        let mut output = Array2::zeros((batch.tokens(), weights[0].ncols()));
        for (mut row, token) in output.rows_mut().into_iter().zip(batch.inputs()) {
            row.assign(&weights[0].row(token));
        }
        output
    }

    fn backward(
        &mut self,
        _: &[ArrayView2<'_, f32>],
        gradients: &mut [ArrayViewMut2<'_, f32>],
        batch: &Sequences,
        upstream: Array2<f32>,
    ) -> Array2<f32> {
        for (row, token) in upstream.rows().into_iter().zip(batch.inputs()) {
            gradients[0].row_mut(token).scaled_add(1.0, &row);
        }
        Array2::default((0, 0))
    }
}

/// Attention, then an MLP. Each reads the normed input, and adds its result to it.
pub(super) struct Layer {
    sizes: Transformer,
    seed: u64,
    index: u32,
    saved_attention: (Norm, Attention),
    saved_mlp: (Norm, SwiGlu),
}

impl Layer {
    pub fn new(sizes: Transformer, seed: u64, index: u32) -> Self {
        Self {
            sizes,
            seed,
            index,
            saved_attention: Default::default(),
            saved_mlp: Default::default(),
        }
    }
}

impl Unit<Sequences> for Layer {
    fn parameters(&self) -> Vec<Parameter> {
        let sizes = &self.sizes;
        let name = |part| format!("model.layers.{}.{part}", self.index);
        let embed = embed(sizes);
        let mlp = ("mlp", sizes.ffn as usize);
        let heads = ("heads", sizes.hidden as usize);
        let kv_heads = ("kv_heads", sizes.kv_heads as usize * sizes.head_dim());
        let matrix = |part, dims| matrix(&name(part), dims, self.seed);
        vec![
            gain(&name("input_layernorm"), sizes),
            matrix("self_attn.q_proj", [heads, embed]),
            matrix("self_attn.k_proj", [kv_heads, embed]),
            matrix("self_attn.v_proj", [kv_heads, embed]),
            matrix("self_attn.o_proj", [embed, heads]),
            gain(&name("post_attention_layernorm"), sizes),
            matrix("mlp.gate_proj", [mlp, embed]),
            matrix("mlp.up_proj", [mlp, embed]),
            matrix("mlp.down_proj", [embed, mlp]),
        ]
    }

    fn forward(
        &mut self,
        weights: &[ArrayView2<'_, f32>],
        batch: &Sequences,
        mut state: Array2<f32>,
    ) -> Array2<f32> {
        let [first_gain, query, key, value, out, second_gain, gate, up, down] =
            weights.as_array().expect(DECLARED);
        let norm = Norm::forward(&state, first_gain);
        let inputs = [query, key, value].map(|weight| linear(&norm.output, weight));
        let attention = Attention::forward(inputs, batch.seq_len(), self.sizes.head_dim());
        state += &linear(&attention.output, out);
        self.saved_attention = (norm, attention);

        let norm = Norm::forward(&state, second_gain);
        let gated = SwiGlu::forward(linear(&norm.output, gate), linear(&norm.output, up));
        state += &linear(&gated.output, down);
        self.saved_mlp = (norm, gated);
        state
    }

    fn backward(
        &mut self,
        weights: &[ArrayView2<'_, f32>],
        gradients: &mut [ArrayViewMut2<'_, f32>],
        _: &Sequences,
        mut grad_state: Array2<f32>,
    ) -> Array2<f32> {
        let mut pairs =
            weights.iter().zip(gradients).map(|(weight, grad)| (&**weight, &mut **grad));
        let [first_gain, query, key, value, out, second_gain, gate, up, down] =
            std::array::from_fn(|_| pairs.next().expect(DECLARED));

        let (norm, gated) = take(&mut self.saved_mlp);
        let grad_gated = linear_backward(&gated.output, [(down, &grad_state)]);
        let [grad_gate, grad_up] = gated.backward(&grad_gated);
        let grad_norm = linear_backward(&norm.output, [(gate, &grad_gate), (up, &grad_up)]);
        grad_state += &norm.backward(second_gain, grad_norm);

        let (norm, attention) = take(&mut self.saved_attention);
        let grad_attention = linear_backward(&attention.output, [(out, &grad_state)]);
        let [grad_query, grad_key, grad_value] = attention.backward(&grad_attention);
        let uses = [(query, &grad_query), (key, &grad_key), (value, &grad_value)];
        grad_state + &norm.backward(first_gain, linear_backward(&norm.output, uses))
    }
}

/// The last norm, the scores for the next byte, and their cross-entropy.
pub(super) struct Output {
    sizes: Transformer,
    seed: u64,
    norm: Norm,
    probabilities: Array2<f32>,
}

impl Output {
    pub fn new(sizes: Transformer, seed: u64) -> Self {
        Self { sizes, seed, norm: Norm::default(), probabilities: Array2::default((0, 0)) }
    }
}

impl Unit<Sequences> for Output {
    fn parameters(&self) -> Vec<Parameter> {
        let table = if self.sizes.tied_embeddings { EMBEDDING } else { "lm_head" };
        let dims = [("vocab", VOCAB), embed(&self.sizes)];
        vec![gain("model.norm", &self.sizes), matrix(table, dims, self.seed)]
    }

    fn is_root(&self) -> bool {
        true
    }

    fn forward(
        &mut self,
        weights: &[ArrayView2<'_, f32>],
        batch: &Sequences,
        state: Array2<f32>,
    ) -> Array2<f32> {
        self.norm = Norm::forward(&state, &weights[0]);
        self.probabilities = linear(&self.norm.output, &weights[1]);
        let mut losses = Array2::zeros((batch.tokens(), 1));
        let rows = rows_mut(&mut self.probabilities).zip(batch.targets());
        for (loss, (scores, target)) in losses.iter_mut().zip(rows) {
            let score = scores[target];
            *loss = softmax(scores) - score;
        }
        losses
    }

    fn backward(
        &mut self,
        weights: &[ArrayView2<'_, f32>],
        gradients: &mut [ArrayViewMut2<'_, f32>],
        batch: &Sequences,
        grad_losses: Array2<f32>,
    ) -> Array2<f32> {
        let norm = take(&mut self.norm);
        // The gradient of cross-entropy is the probabilities, less 1 at the target.
        let mut grad_scores = take(&mut self.probabilities);
        rows_mut(&mut grad_scores)
            .zip(batch.targets())
            .for_each(|(row, target)| row[target] -= 1.0);
        grad_scores *= &grad_losses;
        let table = (&*weights[1], &mut *gradients[1]);
        let grad_norm = linear_backward(&norm.output, [(table, &grad_scores)]);
        norm.backward((&weights[0], &mut gradients[0]), grad_norm)
    }
}
