//! A job as Python states it.

use std::path::PathBuf;

use meshplan::{Job, JobError};
use pyo3::prelude::*;

/// It is read only when it is used, so that a rank can join first and then tell the others what is
/// wrong with it.
#[pyclass(frozen, module = "meshplan._native")]
pub struct JobSource {
    file: Option<PathBuf>,
    settings: Vec<(String, String)>,
    model_config: Option<String>,
}

#[pymethods]
impl JobSource {
    #[new]
    fn new(
        file: Option<PathBuf>,
        settings: Vec<(String, String)>,
        model_config: Option<String>,
    ) -> Self {
        Self { file, settings, model_config }
    }
}

impl JobSource {
    pub fn load(&self) -> Result<Job, JobError> {
        let mut job = self.file.as_ref().map_or_else(|| Ok(Job::default()), Job::load)?;
        if let Some(config) = &self.model_config {
            job.set_model_config(config.clone());
        }
        self.settings.iter().try_for_each(|(key, value)| job.set(key, value))?;
        Ok(job)
    }
}
