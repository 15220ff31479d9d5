//! A job as Python states it.

use std::path::PathBuf;

use meshplan::{Diagnostic, Job, JobError};
use pyo3::prelude::*;

/// It is read only when it is used, so that a rank can join first and then tell the others what is
/// wrong with it.
#[pyclass(frozen, module = "meshplan._native")]
#[derive(Default)]
pub struct JobSource {
    file: Option<PathBuf>,
    settings: Vec<(String, String)>,
    model_config: Option<String>,
    problem: Option<Diagnostic>,
}

#[pymethods]
impl JobSource {
    #[new]
    fn new(
        file: Option<PathBuf>,
        settings: Vec<(String, String)>,
        model_config: Option<String>,
    ) -> Self {
        Self { file, settings, model_config, problem: None }
    }

    /// A job whose arguments Python has refused already.
    #[staticmethod]
    fn refused(cause: String, fix: Option<String>) -> Self {
        let problem = fix.into_iter().fold(Diagnostic::new(cause), Diagnostic::with_fix);
        Self { problem: Some(problem), ..Self::default() }
    }
}

impl JobSource {
    pub fn load(&self) -> Result<Job, JobError> {
        if let Some(problem) = &self.problem {
            return Err(problem.clone().into());
        }
        let mut job = self.file.as_ref().map_or_else(|| Ok(Job::default()), Job::load)?;
        if let Some(config) = &self.model_config {
            job.set_model_config(config.clone());
        }
        self.settings.iter().try_for_each(|(key, value)| job.set(key, value))?;
        Ok(job)
    }
}
