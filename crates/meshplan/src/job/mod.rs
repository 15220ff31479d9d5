//! Job files and saved plans. A saved plan is a job file with nothing left open, plus its
//! fingerprint, so loading one runs every check that building one does.

mod bounds;
mod error;
mod estimates;
mod hardware;
mod locate;
mod measured;
mod overrides;
mod save;
mod schema;
mod source;
mod table;
mod values;
mod work;

use std::{
    io::Read,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use axes::{AxisMap, Rules};
use cost::CostError;
pub use error::JobError;
use launch::{Launch, LaunchError};
use mesh::{Cluster, ClusterBuilder, MeshError, Plan, Request, text::quoted};
use schema::JobFile;
use source::Source;
pub use source::Syntax;
use topo::Topology;

use crate::io;

/// A job file or a saved plan, in TOML or JSON.
///
/// ```
/// use meshplan::{Job, Syntax};
///
/// let plan = Job::parse(
///     r#"
///     format = 1
///     [cluster]
///     nodes = 2
///     devices_per_node = 8
///     [mesh]
///     strategy = "hybrid"
///     tp = 2
///     "#,
/// )?
/// .plan()?;
/// assert_eq!(plan.axis("dp_shard")?.size(), 4);
///
/// let saved = Job::from_plan(&plan).to_text(Syntax::Json)?;
/// assert_eq!(Job::parse(&saved)?.plan()?, plan);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Job {
    file: JobFile,
    source: Option<Source>,
    /// Where the paths in the file start from.
    folder: PathBuf,
    /// What the key `topology` names, once it has been read.
    topology: OnceLock<Result<Topology, String>>,
    /// Keys whose values no longer come from the source.
    overridden: Vec<String>,
}

impl Job {
    /// Reads TOML or JSON, told apart by content.
    ///
    /// # Errors
    /// Bad syntax, an unknown key, a value out of range or a newer format, each with its line.
    pub fn parse(text: &str) -> Result<Self, JobError> {
        Self::read("job", text.as_bytes())
    }

    /// Reads a file in UTF-8 or UTF-16.
    ///
    /// # Errors
    /// As [`parse`](Self::parse), and a file that is unreadable or over
    /// [`MAX_FILE_BYTES`](crate::MAX_FILE_BYTES).
    pub fn load(path: impl AsRef<Path>) -> Result<Self, JobError> {
        let path = path.as_ref();
        let job = Self::from_text(&path.to_string_lossy(), io::read_file(path))?;
        Ok(Self { folder: path.parent().unwrap_or(path).to_owned(), ..job })
    }

    /// Reads a stream, which errors will call `name`.
    ///
    /// # Errors
    /// As [`load`](Self::load).
    pub fn read(name: &str, reader: impl Read) -> Result<Self, JobError> {
        Self::from_text(name, io::read_text(reader))
    }

    fn from_text(name: &str, text: std::io::Result<String>) -> Result<Self, JobError> {
        let text = text.map_err(|error| {
            JobError::new(format!("cannot read {}: {}", quoted(name), advised(&error)))
        })?;
        let source = Source::new(name, text);
        Ok(Self { file: source.parse()?, source: Some(source), ..Self::default() })
    }

    /// The saved form of `plan`.
    pub fn from_plan(plan: &Plan) -> Self {
        Self { file: save::pinned(plan), ..Self::default() }
    }

    /// The saved form of `plan`, which keeps this job's hardware, `[model]`, `[training]` and `[sharding]`.
    ///
    /// # Errors
    /// As [`rules`](Self::rules).
    pub fn pinned_to(&self, plan: &Plan) -> Result<Self, JobError> {
        let _ = self.rules(plan)?;
        let JobFile { fingerprint, cluster, mesh, .. } = save::pinned(plan);
        let cluster = cluster.with_hardware_of(&self.file.cluster);
        Ok(self.rewritten(JobFile { fingerprint, cluster, mesh, ..self.file.clone() }))
    }

    /// Another job, whose paths start from the same folder.
    fn rewritten(&self, file: JobFile) -> Self {
        Self { file, folder: self.folder.clone(), ..Self::default() }
    }

    /// Whether it carries a fingerprint, which the plan must match.
    pub fn is_saved_plan(&self) -> bool {
        self.file.fingerprint.is_some()
    }

    /// Sets one key from text, as the command's flag of that name does.
    ///
    /// # Errors
    /// A key that no flag sets, a bad value, or a change to the layout of a saved plan.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), JobError> {
        if self.is_saved_plan() && overrides::sets_the_layout(key) {
            return Err(JobError::new(format!(
                "`{key}` cannot change a saved plan; delete its fingerprint to use it as a job file"
            )));
        }
        overrides::set(&mut self.file, key, value).map_err(JobError::new)?;
        // Either one states the batch, so it replaces the other in the file.
        let from_file = |key| !self.overridden.iter().any(|set| set == key);
        match (key, &mut self.file.training) {
            ("global_batch", Some(training)) if from_file("grad_accum") => {
                training.grad_accum = None
            }
            ("grad_accum", Some(training)) if from_file("global_batch") => {
                training.global_batch = None
            }
            _ => {}
        }
        self.topology.take();
        self.overridden.push(key.to_owned());
        Ok(())
    }

    /// See [`ClusterBuilder::assume_devices_per_node`].
    pub fn assume_devices_per_node(&mut self, devices: u32) {
        self.file.cluster.assumed_devices_per_node.get_or_insert(values::Count(devices));
    }

    /// What `[cluster]` states.
    ///
    /// # Errors
    /// Keys that exclude each other, or a topology that is unreadable or has other devices.
    pub fn cluster(&self) -> Result<ClusterBuilder, JobError> {
        self.file
            .cluster
            .builder()
            .and_then(|builder| self.described(builder))
            .map_err(|problem| self.blame(problem))
    }

    /// What `[mesh]` asks for. With `shard = "auto"`, the size is chosen for the file's own cluster.
    ///
    /// # Errors
    /// Keys that exclude each other, an unknown strategy, or `ranks` that do not fill the axes.
    pub fn request(&self) -> Result<Request, JobError> {
        if self.is_shard_auto() {
            return self.request_on(&self.own_cluster()?);
        }
        self.file.mesh.request().map_err(|problem| self.blame(problem))
    }

    /// What `[mesh]` asks for on `cluster`, which decides the size for `shard = "auto"`.
    ///
    /// # Errors
    /// As [`request`](Self::request), and for `"auto"` as [`estimate`](Self::estimate).
    pub fn request_on(&self, cluster: &Cluster) -> Result<Request, JobError> {
        let request = self.file.mesh.request().map_err(|problem| self.blame(problem))?;
        if self.is_shard_auto() {
            return self.with_best_shard(request, cluster).map_err(|problem| self.blame(problem));
        }
        Ok(request)
    }

    fn own_cluster(&self) -> Result<Cluster, JobError> {
        self.cluster()?.build().map_err(|error| self.blame(error.into()))
    }

    /// The rules of `[sharding]`, or without that table those of the plan's strategy, if it has one.
    ///
    /// # Errors
    /// A rule repeats an axis, or names one that the plan's mesh lacks.
    pub fn rules(&self, plan: &Plan) -> Result<Rules, JobError> {
        let Some(table) = &self.file.sharding else {
            return Ok(plan.strategy().map(Rules::for_strategy).unwrap_or_default());
        };
        let rules = table
            .rules
            .iter()
            .fold(Rules::new(), |rules, rule| rules.rule(&rule.logical, &rule.axes));
        AxisMap::new(plan.mesh(), &rules)
            .map_err(|error| self.blame(Problem::at("rules", error.to_string())))?;
        Ok(rules)
    }

    /// Resolves `[mesh]` against `[cluster]`.
    ///
    /// # Errors
    /// Whatever refuses the cluster or the request, with its line; or a fingerprint that differs.
    pub fn plan(&self) -> Result<Plan, JobError> {
        self.plan_on(&self.own_cluster()?)
    }

    /// Resolves `[mesh]` against [`Launch::cluster`], given what `[cluster]` states.
    ///
    /// # Errors
    /// As [`plan`](Self::plan), and when the launch contradicts the file.
    pub fn plan_under(&self, launch: &Launch) -> Result<Plan, JobError> {
        let cluster = launch.cluster(self.cluster()?).map_err(|error| {
            let keys = match &error {
                LaunchError::Mesh(error) => error.keys(),
                LaunchError::StatedOtherwise { key, .. } => vec![*key],
                LaunchError::WrongHosts { .. } => vec!["hosts", "node_of_rank"],
                _ => Vec::new(),
            };
            self.blame(Problem { keys, message: error.to_string() })
        })?;
        self.plan_on(&cluster)
    }

    /// Resolves `[mesh]` against another cluster than the file's, such as the real one. If that knows
    /// no NVLink islands, it is given the job's.
    ///
    /// # Errors
    /// As [`plan`](Self::plan). A saved plan is refused where its groups would differ.
    pub fn plan_on(&self, cluster: &Cluster) -> Result<Plan, JobError> {
        let cluster = &self.with_islands(cluster).map_err(|problem| self.blame(problem))?;
        let plan =
            self.request_on(cluster)?.resolve(cluster).map_err(|error| self.blame(error.into()))?;
        let actual = plan.fingerprint().to_string();
        match self.file.fingerprint.as_ref().filter(|saved| **saved != actual) {
            None => Ok(plan),
            Some(saved) => Err(self.blame(Problem::at(
                "fingerprint",
                format!(
                    "the plan was saved with fingerprint {}, but now gives {actual}: the file was edited or the ranks \
                     are placed otherwise; plan again, or delete the fingerprint to use it as a job file",
                    quoted(saved)
                ),
            ))),
        }
    }

    /// The keys that meshplan reads, as the text of a file.
    ///
    /// # Errors
    /// Text over [`MAX_FILE_BYTES`](crate::MAX_FILE_BYTES) or with too many entries, which could
    /// not be read back.
    pub fn to_text(&self, syntax: Syntax) -> Result<String, JobError> {
        let failed =
            |error: &dyn std::fmt::Display| JobError::new(format!("cannot save the plan: {error}"));
        let text = match syntax {
            Syntax::Toml => toml::to_string(&self.file).map_err(|error| failed(&error))?,
            Syntax::Json => {
                serde_json::to_string_pretty(&self.file).map_err(|error| failed(&error))? + "\n"
            }
        };
        io::check_size(text.len() as u64).map_err(|error| failed(&advised(&error)))?;
        bounds::check(&text, syntax).map_err(|excess| failed(&excess.message))?;
        Ok(text)
    }

    /// Writes [`to_text`](Self::to_text) atomically: JSON if the name ends in `.json`, else TOML.
    /// In another folder than the job's, the paths that it names are made absolute.
    ///
    /// # Errors
    /// As [`to_text`](Self::to_text), and a failed write, which leaves any old file whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), JobError> {
        let path = path.as_ref();
        let json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        let mut moved = self.rewritten(self.file.clone());
        if !io::is_in(path, &self.folder) {
            for named in moved.file.paths() {
                let joined = self.folder.join(&named);
                *named = std::path::absolute(&joined).unwrap_or(joined);
            }
        }
        let text = moved.to_text(if json { Syntax::Json } else { Syntax::Toml })?;
        io::write_atomically(path, text.as_bytes()).map_err(|error| {
            JobError::new(format!("cannot write {}: {error}", quoted(&path.to_string_lossy())))
        })
    }

    /// Points at the line of the likeliest key, unless that key was overridden.
    fn blame(&self, problem: Problem) -> JobError {
        let from_source =
            problem.keys.iter().take_while(|key| !self.overridden.iter().any(|set| set == *key));
        let location = self
            .source
            .as_ref()
            .and_then(|source| from_source.filter_map(|key| source.find(key)).next());
        JobError::new(problem.message).at(location)
    }
}

/// Only a placement makes a job file large.
fn advised(error: &std::io::Error) -> String {
    if error.kind() != std::io::ErrorKind::FileTooLarge {
        return error.to_string();
    }
    format!("{error}; give the placement as counts or as a host list such as \"n[1-64]*8\"")
}

/// A refusal, and the keys that it is about.
struct Problem {
    keys: Vec<&'static str>,
    message: String,
}

impl Problem {
    fn at(key: &'static str, message: impl Into<String>) -> Self {
        Self { keys: vec![key], message: message.into() }
    }
}

impl From<CostError> for Problem {
    fn from(error: CostError) -> Self {
        Self { keys: error.keys(), message: error.to_string() }
    }
}

impl From<MeshError> for Problem {
    fn from(error: MeshError) -> Self {
        Self { keys: error.keys(), message: error.to_string() }
    }
}
