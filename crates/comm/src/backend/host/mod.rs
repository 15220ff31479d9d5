//! What the back ends on host memory share: buffers, and a queue of work with one worker.

pub(crate) mod access;
pub(crate) mod engine;
pub(crate) mod memory;
mod storage;
pub(crate) mod sync;
pub(crate) mod task;
