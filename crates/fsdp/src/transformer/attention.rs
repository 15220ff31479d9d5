//! Causal self-attention with rotary positions, where heads may share their keys and values.

use meshplan::ndarray::{
    Array2, ArrayView2, ArrayViewMut2, AxisDescription, Slice, linalg::general_mat_mul,
};

use super::ops::{rows, rows_mut, softmax, softmax_backward};

const ROTARY_BASE: f64 = 10_000.0;

/// The output of attention, and what its backward pass needs.
#[derive(Default)]
pub(super) struct Attention {
    pub output: Array2<f32>,
    /// Queries and keys, both rotated, and values.
    inputs: [Array2<f32>; 3],
    /// For each of [`heads`](Self::heads), how much each position takes from each other.
    probabilities: Vec<Array2<f32>>,
    seq_len: usize,
    head_dim: usize,
}

/// The rows of one sequence and the columns of one head.
#[derive(Clone, Copy)]
struct HeadSlice([Slice; 2]);

impl HeadSlice {
    fn of(self, matrix: &Array2<f32>) -> ArrayView2<'_, f32> {
        matrix.slice_each_axis(|dim| self.along(dim))
    }

    fn of_mut(self, matrix: &mut Array2<f32>) -> ArrayViewMut2<'_, f32> {
        matrix.slice_each_axis_mut(|dim| self.along(dim))
    }

    fn along(self, dim: AxisDescription) -> Slice {
        self.0[dim.axis.index()]
    }
}

impl Attention {
    /// The rows of the queries, keys and values are whole sequences, one after another.
    pub fn forward(inputs: [Array2<f32>; 3], seq_len: usize, head_dim: usize) -> Self {
        let mut this = Self { inputs, seq_len, head_dim, ..Self::default() };
        rotate(&mut this.inputs[..2], seq_len, head_dim, 1.0);
        let [queries, keys, values] = &this.inputs;
        let mut output = Array2::zeros(queries.dim());
        let attend = |(query_head, kv_head): (HeadSlice, HeadSlice)| {
            let mut scores = Array2::zeros((seq_len, seq_len));
            let queries = query_head.of(queries);
            let keys = kv_head.of(keys);
            general_mat_mul(this.scale(), &queries, &keys.t(), 0.0, &mut scores);
            for (position, row) in rows_mut(&mut scores).enumerate() {
                let (seen, ahead) = row.split_at_mut(position + 1);
                softmax(seen);
                ahead.fill(0.0);
            }
            general_mat_mul(
                1.0,
                &scores,
                &kv_head.of(values),
                0.0,
                &mut query_head.of_mut(&mut output),
            );
            scores
        };
        let probabilities = this.heads().map(attend).collect();
        Self { output, probabilities, ..this }
    }

    /// The gradients of the queries, keys and values.
    pub fn backward(&self, upstream: &Array2<f32>) -> [Array2<f32>; 3] {
        let [queries, keys, values] = &self.inputs;
        let mut gradients = self.inputs.each_ref().map(|input| Array2::zeros(input.dim()));
        let [grad_queries, grad_keys, grad_values] = &mut gradients;
        let mut grad_scores = Array2::zeros((self.seq_len, self.seq_len));
        let scale = self.scale();
        for ((query_head, kv_head), probabilities) in self.heads().zip(&self.probabilities) {
            let upstream = query_head.of(upstream);
            let mut grad_values = kv_head.of_mut(grad_values);
            general_mat_mul(1.0, &probabilities.t(), &upstream, 1.0, &mut grad_values);
            general_mat_mul(1.0, &upstream, &kv_head.of(values).t(), 0.0, &mut grad_scores);
            for (shares, row) in rows(probabilities).zip(rows_mut(&mut grad_scores)) {
                softmax_backward(shares, row);
            }
            let queries = query_head.of(queries);
            let keys = kv_head.of(keys);
            general_mat_mul(scale, &grad_scores, &keys, 0.0, &mut query_head.of_mut(grad_queries));
            general_mat_mul(scale, &grad_scores.t(), &queries, 1.0, &mut kv_head.of_mut(grad_keys));
        }
        rotate(&mut gradients[..2], self.seq_len, self.head_dim, -1.0);
        gradients
    }

    /// Each head of each sequence: its slice of the queries, and of the keys and values.
    fn heads(&self) -> impl Iterator<Item = (HeadSlice, HeadSlice)> + use<> {
        let Self { seq_len, head_dim, .. } = *self;
        let [queries, keys, _] = &self.inputs;
        let heads = queries.ncols() / head_dim;
        let heads_per_kv_head = queries.ncols() / keys.ncols();
        let slice = move |start: usize, head: usize| {
            HeadSlice(
                [start..start + seq_len, head * head_dim..(head + 1) * head_dim].map(Slice::from),
            )
        };
        (0..queries.nrows()).step_by(seq_len).flat_map(move |start| {
            (0..heads).map(move |head| (slice(start, head), slice(start, head / heads_per_kv_head)))
        })
    }

    fn scale(&self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }
}

/// Applies rotary positions: turns element `i` of each half of a head, as a point in a
/// plane, by an angle that grows with the position. A `direction` of -1 turns it back, which is
/// also the derivative.
fn rotate(matrices: &mut [Array2<f32>], seq_len: usize, head_dim: usize, direction: f64) {
    let half = head_dim / 2;
    let speeds: Vec<_> =
        (0..half).map(|pair| direction * ROTARY_BASE.powf(-(pair as f64) / half as f64)).collect();
    let angles =
        (0..seq_len).flat_map(|position| speeds.iter().map(move |speed| speed * position as f64));
    let turns: Vec<_> = angles.map(|angle| (angle.sin() as f32, angle.cos() as f32)).collect();
    for matrix in matrices {
        for (row, turns) in rows_mut(matrix).zip(turns.chunks(half).cycle()) {
            for head in row.chunks_exact_mut(head_dim) {
                let (xs, ys) = head.split_at_mut(half);
                for ((x, y), (sin, cos)) in xs.iter_mut().zip(ys).zip(turns) {
                    (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
                }
            }
        }
    }
}
