//! A thread that frees our own memory where its last holder was queued work. Freeing can wait for
//! the whole device, and so for a peer. No call that only queues may do that, nor may the watchdog.

use std::{
    sync::{Arc, mpsc},
    thread,
};

use rendezvous::spawn;

use super::{
    device::Device,
    exit::Teardown,
    memory::{DeviceMemory, Origin},
    poll::TICK,
};
use crate::error::Result;

enum Request {
    Free(DeviceMemory),
    /// Dropped once all earlier requests are done.
    Flush(mpsc::Sender<()>),
}

/// The thread ends when this is dropped.
pub(super) struct Releaser(mpsc::Sender<Request>);

impl Releaser {
    pub fn start(device: Arc<Device>) -> Result<Self> {
        let (sender, requests) = mpsc::channel();
        spawn("meshplan-release", move || {
            let _ = device.bind();
            let _relaxed = device.relax_capture_mode();
            for request in requests {
                match request {
                    Request::Free(memory) => free(memory),
                    Request::Flush(done) => drop(done),
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn free(&self, memory: DeviceMemory) {
        let _ = self.0.send(Request::Free(memory));
    }

    /// Waits until all that was handed over has been freed.
    pub fn flush(&self) {
        let (done, wait) = mpsc::channel();
        let _ = self.0.send(Request::Flush(done));
        let _ = wait.recv();
    }
}

fn free(memory: DeviceMemory) {
    // A free on a capturing stream would become part of the user's graph.
    while matches!(&memory.origin, Origin::Pool { stream, .. } if stream.is_capturing()) {
        thread::sleep(TICK);
    }
    let _teardown = Teardown::begin();
    drop(memory);
}
