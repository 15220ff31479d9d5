//! A job's estimate, its search, and `shard = "auto"`.

use cost::{Candidate, Estimate, Ranking, Search, Workload};
use mesh::{Cluster, Finding, Plan, Request, Severity, Strategy};

use super::{
    Job, JobError, Problem, save,
    schema::{JobFile, MeshTable, with_counts},
    values::{Count, Scalar, ShardSize},
    work::{TrainingTable, with},
};

impl Job {
    /// What `[model]`, `[training]` and the hardware keys of `[cluster]` state, on the nodes of
    /// `cluster`. It reads the files that they name.
    ///
    /// # Errors
    /// No model, GPU or sequence length; a value that is not modelled; or a named file that is
    /// unreadable or foreign.
    pub fn workload(&self, cluster: &Cluster) -> Result<Workload, JobError> {
        self.workload_with(&self.training(), cluster).map_err(|problem| self.blame(problem))
    }

    fn training(&self) -> TrainingTable {
        self.file.training.clone().unwrap_or_default()
    }

    fn workload_with(
        &self,
        training: &TrainingTable,
        cluster: &Cluster,
    ) -> Result<Workload, Problem> {
        let model = self.file.model.clone().unwrap_or_default().model(&self.folder)?;
        Ok(Workload::new(model, training.training()?, self.hardware(cluster)?)?)
    }

    /// The memory, traffic and step time of this job on `plan`.
    ///
    /// # Errors
    /// As [`workload`](Self::workload) and [`Workload::estimate`], with the line.
    pub fn estimate(&self, plan: &Plan) -> Result<Estimate, JobError> {
        let estimate = self.workload(plan.cluster())?.estimate(plan);
        let mut estimate = estimate.map_err(|error| self.blame(error.into()))?;
        self.complete_advice(&mut estimate.findings);
        Ok(estimate)
    }

    /// A new layout contradicts the sizes that were stated for the old one, so those must go.
    fn complete_advice(&self, findings: &mut [Finding]) {
        let mesh = &self.file.mesh;
        for found in findings.iter_mut().filter(|found| found.severity() == Severity::Error) {
            let sets = |key: &&str| found.fix().contains(&format!("`{key} = "));
            let stated = [("shard", mesh.stated_shard()), ("replicate", mesh.replicate)];
            let stale = stated.iter().filter(|(key, size)| size.is_some() && !sets(key));
            let stale: Vec<String> = stale.map(|(key, _)| format!("`{key}`")).collect();
            if !stale.is_empty() && ["strategy", "shard", "pp", "cp", "tp"].iter().any(sets) {
                let fix = format!("{}; leave out {}", found.fix(), stale.join(" and "));
                *found = Finding::new(found.severity(), found.code(), found.message(), fix);
            }
        }
    }

    /// The `top` best layouts of the file's cluster that keep what `[mesh]` and `[training]` state.
    ///
    /// # Errors
    /// As [`workload`](Self::workload) and [`Workload::search`], with the line; or axes of your own.
    pub fn search(&self, top: usize) -> Result<Ranking, JobError> {
        let cluster = self.own_cluster()?;
        let search = pins(&self.file.mesh).map_err(|problem| self.blame(problem))?.top(top);
        let ranking = self.workload(&cluster)?.search(&cluster, &search);
        let mut ranking = ranking.map_err(|error| self.blame(error.into()))?;
        self.complete_advice(&mut ranking.findings);
        Ok(ranking)
    }

    /// This job with the degrees, the batch and the recompute mode of `candidate`.
    #[must_use]
    pub fn with_candidate(&self, candidate: &Candidate) -> Self {
        let Candidate { plan, estimate, .. } = candidate;
        let mut file = JobFile { fingerprint: None, ..self.file.clone() };
        save::pin_degrees(&mut file.mesh, plan.strategy().unwrap_or_default(), plan);
        file.cluster.assumed_devices_per_node.take_if(|_| !plan.cluster().devices_assumed());
        let training = file.training.get_or_insert_default();
        training.micro_batch = Some(Count(estimate.micro_batch));
        training.grad_accum = Some(Count(estimate.grad_accum));
        training.recompute = Some(Scalar::Text(estimate.recompute.to_string()));
        self.rewritten(file)
    }

    /// What the job's other keys say about its `plan`, beyond [`Plan::findings`]: what
    /// `shard = "auto"` chose, and whether that fits.
    pub fn findings(&self, plan: &Plan) -> Vec<Finding> {
        let mut findings = Vec::new();
        if let Some(Ok(estimate)) = self.is_shard_auto().then(|| self.estimate(plan)) {
            let message = format!(
                "the estimate chose a shard size of {}, at {} and {} a step",
                plan.axis("dp_shard").map_or(1, |axis| axis.size()),
                cost::text::bytes(estimate.memory.total),
                cost::text::seconds(estimate.step.seconds),
            );
            let fix = match estimate.fits {
                true => "none is needed; `meshplan search` shows the others",
                false => {
                    "no shard size fits, so this is the largest; `meshplan search` also changes other settings"
                }
            };
            findings
                .extend(estimate.findings.into_iter().filter(|it| it.severity() > Severity::Note));
            findings.push(Finding::new(Severity::Note, "auto-shard", message, fix));
        }
        findings
    }

    pub(super) fn is_shard_auto(&self) -> bool {
        matches!(self.file.mesh.shard, Some(ShardSize::Auto))
    }

    /// Searches the shard size alone, with every other setting as stated or at its default. If none
    /// fits, it takes the largest.
    pub(super) fn with_best_shard(
        &self,
        request: Request,
        cluster: &Cluster,
    ) -> Result<Request, Problem> {
        let mut mesh = self.file.mesh.clone();
        mesh.strategy.get_or_insert_with(|| Strategy::default().name().to_owned());
        for degree in [&mut mesh.pp, &mut mesh.cp, &mut mesh.tp, &mut mesh.ep] {
            degree.get_or_insert(Count(1));
        }
        let search = pins(&self.file.mesh).and(pins(&mesh))?.top(1);
        if mesh.replicate.is_some() || !mesh.strategy()?.is_some_and(Strategy::is_hybrid) {
            return Ok(request);
        }
        let mut training = self.training();
        training.recompute.get_or_insert(Scalar::Flag(false));
        if training.global_batch.and(training.grad_accum).is_none() {
            training.micro_batch.get_or_insert(Count(1));
        }
        let workload =
            self.workload_with(&training, cluster).map_err(|Problem { mut keys, message }| {
                keys.push("shard");
                Problem {
                    keys,
                    message: format!(
                        "`shard = \"auto\"` needs a job file to estimate, but {message}"
                    ),
                }
            })?;
        // The estimate says best why a degree or the batch is wrong.
        let widest = request.clone().replicate(1);
        let _ = workload.estimate(&widest.resolve(cluster)?)?;
        Ok(match workload.search(cluster, &search)?.candidates.first() {
            Some(best) => request.shard(best.plan.axis("dp_shard")?.size()),
            None => widest,
        })
    }
}

fn pins(mesh: &MeshTable) -> Result<Search, Problem> {
    if mesh.axes.is_some() {
        let message = "only a strategy's axes can be searched; remove `axes`";
        return Err(Problem::at("axes", message));
    }
    let _ = mesh.request()?;
    let search = with_counts(
        with(Search::new(), mesh.strategy()?, Search::strategy),
        [
            (mesh.stated_shard(), Search::shard),
            (mesh.replicate, Search::replicate),
            (mesh.pp, Search::pp),
            (mesh.cp, Search::cp),
            (mesh.tp, Search::tp),
            (mesh.ep, Search::ep),
        ],
    );
    Ok(search.starting_from(|strategy| {
        let table = MeshTable { strategy: Some(strategy.name().to_owned()), ..mesh.clone() };
        table.request().unwrap_or_else(|_| Request::new(strategy))
    }))
}
