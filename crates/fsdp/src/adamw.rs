//! AdamW on one rank's shards.

use std::ops::Range;

use meshplan::ndarray::ArrayView1;

use crate::{
    Options,
    error::{Result, zeros},
};

/// The master weights and AdamW's two moments, for one rank's block of a bucket. Padding stays zero.
pub(crate) struct State {
    pub master: Vec<f32>,
    pub mean: Vec<f32>,
    pub mean_square: Vec<f32>,
}

impl State {
    pub fn zeros(len: usize) -> Result<Self> {
        Ok(Self { master: zeros(len)?, mean: zeros(len)?, mean_square: zeros(len)? })
    }

    pub fn parts(&self) -> [&[f32]; 3] {
        [&self.master, &self.mean, &self.mean_square]
    }

    pub fn parts_mut(&mut self) -> [&mut [f32]; 3] {
        [&mut self.master, &mut self.mean, &mut self.mean_square]
    }
}

/// The factors of one step.
pub(crate) struct Update {
    gradient_scale: f32,
    /// Subtracted in `f64`, since 0.999 is not exact in `f32`.
    one_minus_beta: [f32; 2],
    step_size: f32,
    root_correction: f32,
    epsilon: f32,
    decay: f32,
}

impl Update {
    /// `step` counts from 1. Gradients are first multiplied by `gradient_scale`.
    pub fn new(options: &Options, step: u64, learning_rate: f64, gradient_scale: f64) -> Self {
        let corrections = options.betas.map(|beta| 1.0 - beta.powf(step as f64));
        Self {
            gradient_scale: gradient_scale as f32,
            one_minus_beta: options.betas.map(|beta| (1.0 - beta) as f32),
            step_size: (learning_rate / corrections[0]) as f32,
            root_correction: corrections[1].sqrt().recip() as f32,
            epsilon: options.epsilon as f32,
            decay: (1.0 - learning_rate * options.weight_decay) as f32,
        }
    }

    pub fn apply(&self, state: &mut State, gradient: &[f32], range: Range<usize>, decays: bool) {
        let decay = if decays { self.decay } else { 1.0 };
        let [master, mean, mean_square] = state.parts_mut().map(|part| &mut part[range.clone()]);
        let moments = mean.iter_mut().zip(mean_square);
        for ((weight, gradient), (mean, mean_square)) in
            master.iter_mut().zip(&gradient[range]).zip(moments)
        {
            let gradient = gradient * self.gradient_scale;
            *mean += self.one_minus_beta[0] * (gradient - *mean);
            *mean_square += self.one_minus_beta[1] * (gradient * gradient - *mean_square);
            let divisor = mean_square.sqrt() * self.root_correction + self.epsilon;
            *weight = *weight * decay - self.step_size * *mean / divisor;
        }
    }
}

/// Short runs are summed in `f32`, for speed, and their sums in `f64`, for accuracy.
pub(crate) fn sum_of_squares(values: &[f32]) -> f64 {
    values.chunks(1024).map(ArrayView1::from).map(|run| f64::from(run.dot(&run))).sum()
}
