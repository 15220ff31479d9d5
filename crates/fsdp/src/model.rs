//! What the engine knows of a model.

use std::{fmt, sync::Arc};

use meshplan::ndarray::{Array2, ArrayView2, ArrayViewMut2};
use twox_hash::XxHash64;

/// A part of a model whose weights are gathered together, such as one layer. `Batch` is your type
/// for one micro-batch.
///
/// `weights` and `gradients` have one entry for each of [`parameters`](Self::parameters), whole and
/// in that order. Each is a matrix with the parameter's last dim as its columns, so a vector is one
/// row.
///
/// A pass cannot fail, since other ranks are waiting in its collectives. Check a batch before the
/// step; a panic aborts the mesh on every rank.
pub trait Unit<Batch> {
    /// Its parameters. It is called once.
    fn parameters(&self) -> Vec<Parameter>;

    /// Whether it belongs to the root: the units that are gathered as one, kept for the whole step,
    /// and reduced once. That suits an embedding and an output layer. Root units may name the same
    /// parameter, which ties it.
    fn is_root(&self) -> bool {
        false
    }

    /// Computes the output, and keeps in `self` what the backward pass needs.
    ///
    /// The first unit's `input` is empty. The last unit's output holds one loss for each example,
    /// and may be empty.
    fn forward(
        &mut self,
        weights: &[ArrayView2<'_, f32>],
        batch: &Batch,
        input: Array2<f32>,
    ) -> Array2<f32>;

    /// Takes the gradient of the latest output, **adds** to `gradients`, and returns the gradient of
    /// the input. The last unit's `upstream` is all ones.
    fn backward(
        &mut self,
        weights: &[ArrayView2<'_, f32>],
        gradients: &mut [ArrayViewMut2<'_, f32>],
        batch: &Batch,
        upstream: Array2<f32>,
    ) -> Array2<f32>;
}

/// Units that run one after another. It holds no weights.
pub struct Model<Batch> {
    pub(crate) name: String,
    pub(crate) units: Vec<Box<dyn Unit<Batch>>>,
}

impl<Batch> Model<Batch> {
    /// A model with no units yet. It resumes only checkpoints with the same `name` and parameters,
    /// so let the name tell whatever the shapes do not, such as the number of heads.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), units: Vec::new() }
    }

    /// Appends a unit.
    #[must_use]
    pub fn unit(mut self, unit: impl Unit<Batch> + 'static) -> Self {
        self.units.push(Box::new(unit));
        self
    }

    /// For tests and benchmarks, which run the units without an engine.
    #[doc(hidden)]
    pub fn into_units(self) -> Vec<Box<dyn Unit<Batch>>> {
        self.units
    }
}

/// A named tensor of `f32` weights, with a logical axis for each dim.
#[derive(Clone)]
#[must_use]
pub struct Parameter {
    name: String,
    axes: Vec<String>,
    shape: Vec<usize>,
    initial: Arc<dyn Fn(usize) -> f32 + Send + Sync>,
}

impl Parameter {
    /// A parameter with each dim's logical axis and size. It starts as zeros.
    pub fn new<A: Into<String>>(
        name: impl Into<String>,
        dims: impl IntoIterator<Item = (A, usize)>,
    ) -> Self {
        let (axes, shape) = dims.into_iter().map(|(axis, size)| (axis.into(), size)).unzip();
        Self { name: name.into(), axes, shape, initial: Arc::new(|_| 0.0) }
    }

    /// Starts as `value` of each element's row-major index. A rank asks only for its own shard, so
    /// the answer must depend on the index alone, and be the same on every rank.
    pub fn starting_as(self, value: impl Fn(usize) -> f32 + Send + Sync + 'static) -> Self {
        Self { initial: Arc::new(value), ..self }
    }

    /// Starts uniformly between `-bound` and `bound`. The values follow from `seed` and the name, and
    /// are the same on every mesh.
    pub fn uniform(self, bound: f32, seed: u64) -> Self {
        let seed = XxHash64::oneshot(seed, self.name.as_bytes());
        self.starting_as(move |index| {
            // An f32 holds 24 bits exactly.
            let fraction = (random_u64(seed, index as u64) >> 40) as f32 / (1 << 24) as f32;
            bound * (2.0 * fraction - 1.0)
        })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its size on each dim.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// What the element at a row-major `index` starts as.
    pub fn initial(&self, index: usize) -> f32 {
        (self.initial)(index)
    }

    pub(crate) fn axes(&self) -> impl Iterator<Item = &str> {
        self.axes.iter().map(String::as_str)
    }
}

/// The `index`th random number of a sequence. Any rank can compute any part of it.
pub(crate) fn random_u64(seed: u64, index: u64) -> u64 {
    XxHash64::oneshot(seed, &index.to_le_bytes())
}

impl<Batch> fmt::Debug for Model<Batch> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Model({:?}, {} units)", self.name, self.units.len())
    }
}

impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Parameter({:?}, {:?} = {:?})", self.name, self.axes, self.shape)
    }
}
