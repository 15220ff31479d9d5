//! The pieces of a layer, each with its derivative. A matrix has one row for each token.

use std::slice::{ChunksExact, ChunksExactMut};

use meshplan::ndarray::{Array2, ArrayRef2, ArrayView1, linalg::general_mat_mul};

const NORM_EPSILON: f32 = 1e-6;
const ROW_MAJOR: &str = "every matrix here is row-major";

/// `weight` has a row for each output, as in PyTorch.
pub(super) fn linear(input: &ArrayRef2<f32>, weight: &ArrayRef2<f32>) -> Array2<f32> {
    let mut output = Array2::zeros((input.nrows(), weight.nrows()));
    general_mat_mul(1.0, input, &weight.t(), 0.0, &mut output);
    output
}

/// A parameter's weights, and the gradient to add to.
type WeightAndGrad<'a> = (&'a ArrayRef2<f32>, &'a mut ArrayRef2<f32>);

/// Takes each [`linear`] of one `input` with its output's gradient, and returns the input's.
pub(super) fn linear_backward<const N: usize>(
    input: &ArrayRef2<f32>,
    uses: [(WeightAndGrad<'_>, &Array2<f32>); N],
) -> Array2<f32> {
    let mut grad_input = Array2::zeros(input.dim());
    for ((weight, grad_weight), upstream) in uses {
        general_mat_mul(1.0, &upstream.t(), input, 1.0, grad_weight);
        general_mat_mul(1.0, upstream, weight, 1.0, &mut grad_input);
    }
    grad_input
}

/// The output of an RMS norm, and what its backward pass needs.
#[derive(Default)]
pub(super) struct Norm {
    pub output: Array2<f32>,
    /// The output before the gain.
    scaled: Array2<f32>,
    inverse_rms: Vec<f32>,
}

impl Norm {
    pub fn forward(input: &Array2<f32>, gain: &ArrayRef2<f32>) -> Self {
        let mut scaled = input.clone();
        let scale = |row: &mut [f32]| {
            let inverse_rms = (dot(row, row) / row.len() as f32 + NORM_EPSILON).sqrt().recip();
            row.iter_mut().for_each(|value| *value *= inverse_rms);
            inverse_rms
        };
        let inverse_rms = rows_mut(&mut scaled).map(scale).collect();
        let mut output = scaled.clone();
        rows_mut(&mut output).for_each(|row| multiply(row, flat(gain)));
        Self { output, scaled, inverse_rms }
    }

    /// Adds to the gain's gradient, and turns the output's gradient into the input's.
    pub fn backward(
        &self,
        (gain, grad_gain): WeightAndGrad<'_>,
        mut gradient: Array2<f32>,
    ) -> Array2<f32> {
        let gain = flat(gain);
        let grad_gain = flat_mut(grad_gain);
        let saved = rows(&self.scaled).zip(&self.inverse_rms);
        for (row, (scaled, inverse_rms)) in rows_mut(&mut gradient).zip(saved) {
            for ((grad_gain, gradient), scaled) in grad_gain.iter_mut().zip(&*row).zip(scaled) {
                *grad_gain += gradient * scaled;
            }
            multiply(row, gain);
            let along = dot(row, scaled) / row.len() as f32;
            for (gradient, scaled) in row.iter_mut().zip(scaled) {
                *gradient = (*gradient - along * scaled) * inverse_rms;
            }
        }
        gradient
    }
}

/// The output of SwiGLU, `silu(gate) × up`, and what its backward pass needs.
#[derive(Default)]
pub(super) struct SwiGlu {
    pub output: Array2<f32>,
    /// The output's derivatives by the gate and by `up`.
    slopes: [Array2<f32>; 2],
}

impl SwiGlu {
    pub fn forward(mut gate: Array2<f32>, mut up: Array2<f32>) -> Self {
        // A loop of its own for the exponentials lets the compiler vectorise the other.
        let mut output = gate.mapv(|gate| (-gate).exp());
        let inputs = flat_mut(&mut gate).iter_mut().zip(flat_mut(&mut up));
        for (output, (gate, up)) in flat_mut(&mut output).iter_mut().zip(inputs) {
            let sigmoid = (1.0 + *output).recip();
            let silu = *gate * sigmoid;
            *output = silu * *up;
            // The inputs' memory is reused for the derivatives.
            *gate = *up * (sigmoid + silu * (1.0 - sigmoid));
            *up = silu;
        }
        Self { output, slopes: [gate, up] }
    }

    /// The gradients of the gate and of `up`.
    pub fn backward(self, upstream: &Array2<f32>) -> [Array2<f32>; 2] {
        self.slopes.map(|slope| slope * upstream)
    }
}

/// Turns scores into probabilities, and returns the log of the sum of their exponentials.
pub(super) fn softmax(scores: &mut [f32]) -> f32 {
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let mut sum = 0.0;
    for score in scores.iter_mut() {
        *score = (*score - max).exp();
        sum += *score;
    }
    let scale = sum.recip();
    scores.iter_mut().for_each(|score| *score *= scale);
    max + sum.ln()
}

/// Turns the gradient of a [`softmax`]'s `probabilities` into that of its scores.
pub(super) fn softmax_backward(probabilities: &[f32], gradient: &mut [f32]) {
    let mean = dot(gradient, probabilities);
    gradient.iter_mut().zip(probabilities).for_each(|(grad, share)| *grad = share * (*grad - mean));
}

fn dot(first: &[f32], second: &[f32]) -> f32 {
    ArrayView1::from(first).dot(&ArrayView1::from(second))
}

fn multiply(values: &mut [f32], factors: &[f32]) {
    values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
}

/// As slices, since loops over those vectorise whatever the build's settings.
pub(super) fn rows(matrix: &ArrayRef2<f32>) -> ChunksExact<'_, f32> {
    flat(matrix).chunks_exact(matrix.ncols())
}

pub(super) fn rows_mut(matrix: &mut ArrayRef2<f32>) -> ChunksExactMut<'_, f32> {
    let width = matrix.ncols();
    flat_mut(matrix).chunks_exact_mut(width)
}

fn flat(matrix: &ArrayRef2<f32>) -> &[f32] {
    matrix.as_slice().expect(ROW_MAJOR)
}

fn flat_mut(matrix: &mut ArrayRef2<f32>) -> &mut [f32] {
    matrix.as_slice_mut().expect(ROW_MAJOR)
}
