//! The store of PyTorch or JAX, through a Python object that has the four calls of a [`Store`].

use std::{
    io, thread,
    time::{Duration, Instant},
};

use meshplan::Store;
use pyo3::{prelude::*, types::PyBytes};

const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct PythonStore(pub Py<PyAny>);

impl PythonStore {
    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> io::Result<T> {
        let called = Python::try_attach(|py| call(self.0.bind(py)).map_err(|it| it.to_string()));
        called.unwrap_or(Err("Python is exiting".to_owned())).map_err(io::Error::other)
    }
}

impl Store for PythonStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.call(|store| {
            store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop)
        })
    }

    fn set_if_absent(&self, key: &str, value: &[u8]) -> io::Result<bool> {
        self.call(|store| {
            store.call_method1("set_if_absent", (key, PyBytes::new(store.py(), value)))?.extract()
        })
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        let start = Instant::now();
        loop {
            let value: Option<Vec<u8>> =
                self.call(|store| store.call_method1("get", (key,))?.extract())?;
            let waited = start.elapsed();
            if value.is_some() || waited >= wait {
                return Ok(value);
            }
            thread::sleep(waited.max(POLL_INTERVAL));
        }
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        self.call(|store| store.call_method1("remove", (key,)).map(drop))
    }
}
