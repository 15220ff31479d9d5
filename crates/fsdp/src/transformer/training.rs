//! The training loop: resume, step, save.

use std::{ops::Range, path::PathBuf};

use meshplan::{Backend, Finding, OpenMesh, Plan, Severity};

use super::{Sequences, Text, Transformer};
use crate::{
    Checkpoint, Engine, Options, Step, TrainError, checkpoint,
    error::{Result, require},
    layout::data_parallel_strategy,
    options::check_amount,
    together,
};

const MOST_SEQUENCES: u32 = 1 << 20;
const MOST_MICRO_BATCHES: u32 = 1024;
const MOST_ACTIVATION_BYTES: u128 = 4 << 30;

/// A run of the transformer on a text. Its losses depend on these settings, and, but for rounding,
/// not on the mesh.
#[derive(Clone, Debug)]
#[must_use]
pub struct Training {
    model: Transformer,
    text: Text,
    steps: u64,
    seed: u64,
    batch: u32,
    seq_len: u32,
    grad_accum: u32,
    learning_rate: f64,
    options: Options,
    checkpoint: Option<PathBuf>,
    save_every: u64,
}

/// What came of a [`Training`]. It is the same on every rank.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Run {
    /// How many parameters the model has.
    pub params: u64,
    /// The step of the checkpoint that was resumed.
    pub resumed: Option<u64>,
    /// The steps that this run finished.
    pub steps: Vec<Step>,
    /// The step of the last checkpoint that this run saved.
    pub saved: Option<u64>,
    /// `non-finite-loss` if it stopped early, and anything worth knowing of the checkpoint or batch.
    pub findings: Vec<Finding>,
}

impl Training {
    /// 100 steps of 24 sequences of 32 bytes, from seed 0, at a rate of 0.003, clipped to a norm of 1.
    pub fn new(model: Transformer, text: Text) -> Self {
        Self {
            model,
            text,
            steps: 100,
            seed: 0,
            batch: 24,
            seq_len: 32,
            grad_accum: 1,
            learning_rate: 3e-3,
            options: Options::new().clip(1.0),
            checkpoint: None,
            save_every: 0,
        }
    }

    /// The step to stop at. It changes nothing else.
    pub fn steps(self, steps: u64) -> Self {
        Self { steps, ..self }
    }

    /// What the initial weights and the choice of sequences follow from.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The sequences in a step, over all ranks: up to 2^20. They need not divide evenly.
    pub fn global_batch(self, batch: u32) -> Self {
        Self { batch, ..self }
    }

    /// The bytes in a sequence.
    pub fn seq_len(self, seq_len: u32) -> Self {
        Self { seq_len, ..self }
    }

    /// The micro-batches that each rank cuts its part of the batch into: up to 1,024.
    pub fn grad_accum(self, grad_accum: u32) -> Self {
        Self { grad_accum, ..self }
    }

    /// The learning rate, which is constant.
    pub fn learning_rate(self, learning_rate: f64) -> Self {
        Self { learning_rate, ..self }
    }

    /// The engine's options, in place of the defaults with clipping.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Resumes the checkpoint in `dir` if there is one. Saves there after the last step, and after
    /// each whose number is a multiple of `save_every`, unless that is 0.
    pub fn checkpoint(self, dir: impl Into<PathBuf>, save_every: u64) -> Self {
        Self { checkpoint: Some(dir.into()), save_every, ..self }
    }

    /// Runs as one rank of `mesh`, and calls `progress` after each step. Every rank must call it.
    ///
    /// # Errors
    /// Settings out of range or unlike another rank's, and whatever the [`Engine`] refuses. A loss
    /// that is not finite is a finding instead, beside the steps before it.
    pub fn run<B: Backend>(
        &self,
        mesh: &OpenMesh<B>,
        mut progress: impl FnMut(&Step),
    ) -> Result<Run> {
        together::all_succeed(mesh, self.check(mesh.plan()))?;
        let notes = self.notes();
        let Self { steps, grad_accum, save_every, .. } = self;
        let pacing = format!("{steps} {grad_accum} {save_every} {}", self.checkpoint.is_some());
        together::check_alike(mesh, "`steps`, `grad_accum` or their checkpoints", &pacing)?;
        for (key, value) in &notes {
            together::check_alike(mesh, &format!("`{key}`"), value)?;
        }
        let notes = notes.each_ref().map(|(key, value)| (*key, value.as_str()));

        let (mut engine, checkpoint) = self.start(mesh)?;
        let mut run = Run {
            params: self.model.parameter_count() as u64,
            resumed: checkpoint.as_ref().map(Checkpoint::steps),
            steps: Vec::new(),
            saved: None,
            findings: self.findings(mesh.plan(), checkpoint.as_ref())?,
        };
        while engine.steps() < self.steps {
            let batches = self.micro_batches(mesh, engine.steps() + 1)?;
            let step = match engine.step(&batches, self.learning_rate) {
                Err(error @ TrainError::NotFinite { .. }) => {
                    let message = format!("{error}, so every rank stopped before its update");
                    let fix = match run.saved.or(run.resumed) == Some(engine.steps()) {
                        true => {
                            "the checkpoint has these very weights, so start from an older copy or afresh, with a lower `learning_rate`"
                        }
                        false => "lower `learning_rate`",
                    };
                    run.findings.push(Finding::new(
                        Severity::Error,
                        "non-finite-loss",
                        message,
                        fix,
                    ));
                    break;
                }
                step => step?,
            };
            progress(&step);
            run.steps.push(step);
            let is_due = step.number == self.steps || step.number.is_multiple_of(self.save_every);
            if let Some(dir) = self.checkpoint.as_ref().filter(|_| is_due) {
                engine.save(dir, &notes)?;
                run.saved = Some(step.number);
            }
        }
        Ok(run)
    }

    fn check(&self, plan: &Plan) -> Result<()> {
        let Self { batch, seq_len, grad_accum, .. } = *self;
        data_parallel_strategy(plan)?;
        self.model.check()?;
        self.text.check(seq_len)?;
        self.options.check()?;
        check_amount("learning_rate", self.learning_rate)?;
        for (name, value, most) in [
            ("global_batch", batch, MOST_SEQUENCES),
            ("grad_accum", grad_accum, MOST_MICRO_BATCHES),
        ] {
            require((1..=most).contains(&value), || {
                format!("`{name}` is {value}; use 1 to {most}")
            })?;
        }
        let sequences = batch.div_ceil(plan.axis("dp")?.size()).div_ceil(grad_accum);
        let bytes = self.model.activation_bytes(seq_len) * u128::from(sequences);
        require(bytes <= MOST_ACTIVATION_BYTES, || {
            format!(
                "a micro-batch of {sequences} × {seq_len} bytes needs {} GiB of activations, and the limit is 4; lower `global_batch` or `seq_len`, or raise `grad_accum`",
                bytes.div_ceil(1 << 30)
            )
        })
    }

    /// The settings beside the model that decide the losses.
    fn notes(&self) -> [(&'static str, String); 9] {
        let Options { betas, epsilon, weight_decay, clip, precision } = self.options;
        [
            ("data", self.text.digest()),
            ("seed", self.seed.to_string()),
            ("global_batch", self.batch.to_string()),
            ("seq_len", self.seq_len.to_string()),
            ("learning_rate", format!("{:?}", self.learning_rate)),
            ("weight_decay", format!("{weight_decay:?}")),
            ("clip", clip.map_or("none".to_owned(), |clip| format!("{clip:?}"))),
            ("precision", format!("{precision:?}").to_lowercase()),
            ("adamw", format!("betas {betas:?} and epsilon {epsilon:?}")),
        ]
    }

    fn start<'m, B: Backend>(
        &self,
        mesh: &'m OpenMesh<B>,
    ) -> Result<(Engine<'m, B, Sequences>, Option<Checkpoint>)> {
        let (model, dir) = (self.model.model(self.seed)?, self.checkpoint.as_deref());
        let found = dir.map(|dir| Checkpoint::find(mesh, dir)).transpose()?.flatten();
        let engine = match &found {
            Some(checkpoint) => Engine::resume(mesh, model, &self.options, checkpoint)?,
            None => Engine::new(mesh, model, &self.options)?,
        };
        let will_save = dir.filter(|_| mesh.rank().0 == 0 && engine.steps() < self.steps);
        together::all_succeed(mesh, will_save.map_or(Ok(()), checkpoint::check_writable))?;
        Ok((engine, found))
    }

    /// This rank's part of a step's batch.
    fn micro_batches<B: Backend>(&self, mesh: &OpenMesh<B>, step: u64) -> Result<Vec<Sequences>> {
        let data = mesh.plan().axis("dp")?;
        let own = part(0..self.batch, data.index(mesh.rank())?.0, data.size());
        let places = (0..self.grad_accum).map(|index| part(own.clone(), index, self.grad_accum));
        places.map(|places| self.text.sequences(self.seed, step, places, self.seq_len)).collect()
    }

    fn findings(&self, plan: &Plan, resumed: Option<&Checkpoint>) -> Result<Vec<Finding>> {
        let (batch, ranks, mut findings) = (self.batch, plan.axis("dp")?.size(), Vec::new());
        if !batch.is_multiple_of(ranks) {
            let (fewest, even) = (batch / ranks, batch.next_multiple_of(ranks));
            findings.push(Finding::new(
                Severity::Note,
                "uneven-batch",
                format!(
                    "of {batch} sequences, some ranks get {fewest} and wait for those with one more"
                ),
                format!(
                    "none needed: the losses are right; `global_batch = {even}` would keep all busy"
                ),
            ));
        }
        let Some(checkpoint) = resumed else { return Ok(findings) };
        if checkpoint.steps() >= self.steps {
            let (saved, steps) = (checkpoint.steps(), self.steps);
            findings.push(Finding::new(
                Severity::Note,
                "already-trained",
                format!("the checkpoint is at step {saved}, so no step is left before {steps}"),
                "raise `steps`, or use another folder",
            ));
            return Ok(findings);
        }
        for (key, now) in self.notes() {
            if let Some(then) = checkpoint.note(key).filter(|&then| then != now) {
                findings.push(Finding::new(
                    Severity::Warning,
                    "settings-changed",
                    format!(
                        "the checkpoint was trained with `{key}` {then:?}, and this run has {now:?}"
                    ),
                    format!("to continue as the unbroken run would, keep `{key}` as it was"),
                ));
            }
        }
        Ok(findings)
    }
}

/// The `index`th of `count` parts of `range`, whose lengths differ by one at most.
fn part(range: Range<u32>, index: u32, count: u32) -> Range<u32> {
    let edge =
        |at: u32| range.start + (range.len() as u64 * u64::from(at) / u64::from(count)) as u32;
    edge(index)..edge(index + 1)
}
