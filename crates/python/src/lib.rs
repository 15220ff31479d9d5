//! `meshplan._native`. The package's Python code gives it its types and its documentation, and
//! `_native.pyi` describes it. Reports cross as JSON text.
#![cfg(feature = "module")]
#![forbid(unsafe_code)]
#![allow(missing_debug_implementations, reason = "only Python sees these types")]

mod error;
mod job;
mod join;
mod plan;
mod reports;
mod store;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        job::JobSource,
        join::{Member, join_devices, join_processes},
        plan::Plan,
        reports::{doctor, estimate, search, strategy_rules},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the command, and returns its exit code.
    #[pyfunction]
    fn run(py: Python<'_>, args: Vec<OsString>) -> u8 {
        py.detach(|| cli::run(args))
    }
}
