//! From the library's errors to the package's exceptions.

use std::collections::BTreeMap;

use meshplan::{CommErrorKind, Rank, Setting, report::ReportError};
use pyo3::prelude::*;

pub type Result<T> = std::result::Result<T, Error>;

/// Any error of the library, on its way to Python.
pub struct Error(pub Box<ReportError>);

impl<E: Into<ReportError>> From<E> for Error {
    fn from(error: E) -> Self {
        Self(Box::new(error.into()))
    }
}

/// The one setting that Python calls otherwise than a job file does.
fn spelling(setting: &Setting) -> Option<String> {
    (setting.key() == "join_deadline").then(|| setting.as_flag("timeout"))
}

impl From<Error> for PyErr {
    fn from(Error(error): Error) -> Self {
        let diagnostic = error.diagnostic().spelt(spelling);
        let (code, location) = match &*error {
            ReportError::Comm(error) if error.kind() != CommErrorKind::Invalid => {
                (error.finding().code().to_owned(), None)
            }
            ReportError::Launch(_) => ("launch".to_owned(), None),
            ReportError::Job(error) => ("input".to_owned(), Some(error)),
            _ => ("input".to_owned(), None),
        };
        let fields = serde_json::json!({
            "message": error.to_text(spelling),
            "cause": diagnostic.cause().as_str(),
            "fix": diagnostic.fix().map(|fix| fix.as_str()),
            "settings": Vec::from_iter(diagnostic.settings().into_iter().map(Setting::key)),
            "ranks": Vec::from_iter(diagnostic.ranks().into_iter().map(|Rank(rank)| rank)),
            "hosts": diagnostic.hosts(),
            "sizes": BTreeMap::from_iter(diagnostic.sizes()),
            "file": location.and_then(|error| error.file()),
            "line": location.and_then(|error| error.line()),
        });
        Python::attach(|py| {
            let errors = py.import("meshplan._errors");
            let made =
                errors.and_then(|it| it.call_method1("from_native", (code, fields.to_string())));
            made.map_or_else(|failure| failure, PyErr::from_value)
        })
    }
}
