//! Buffers that are registered with communicators. NCCL must forget a buffer before it is freed, so
//! each stays alive here until it has been deregistered.

use std::{collections::BTreeMap, ffi::c_void, ptr, sync::Arc};

use super::{device::refused, handles::Handles, memory::DeviceMemory};
use crate::error::Result;

/// NCCL's handle on one registration.
struct Handle(*mut c_void);

// SAFETY: any thread may deregister, and the engine's lock lets only one do so at a time.
unsafe impl Send for Handle {}

struct Registered {
    memory: Arc<DeviceMemory>,
    /// By the communicator's position in the plan.
    handles: BTreeMap<usize, Handle>,
}

/// Every method needs the engine's lock, and a healthy mesh.
#[derive(Default)]
pub(super) struct Registrations(Vec<Registered>);

impl Registrations {
    /// Whether the first `bytes` of `memory` are now registered with communicator `at`.
    pub fn register(
        &mut self,
        handles: &Handles,
        at: usize,
        memory: &Arc<DeviceMemory>,
        bytes: usize,
    ) -> Result<bool> {
        let Some(calls) = handles.library.registration() else { return Ok(false) };
        let known = self.0.iter().position(|other| Arc::ptr_eq(&other.memory, memory));
        if known.is_some_and(|known| self.0[known].handles.contains_key(&at)) {
            return Ok(true);
        }
        let mut handle = ptr::null_mut();
        // SAFETY: the communicator is live, the bytes are kept until they are deregistered, and
        // this writes one pointer.
        let code = unsafe {
            calls.ncclCommRegister(handles.get(at)?, memory.pointer, bytes, &raw mut handle)
        };
        handles.library.check("ncclCommRegister", code).map_err(refused)?;
        // NCCL gives no handle where registering is switched off, or would gain nothing.
        if handle.is_null() {
            return Ok(false);
        }
        let known = known.unwrap_or_else(|| {
            self.0.push(Registered { memory: Arc::clone(memory), handles: BTreeMap::new() });
            self.0.len() - 1
        });
        self.0[known].handles.insert(at, Handle(handle));
        Ok(true)
    }

    /// For when an abort has freed the communicators, and their registrations with them.
    pub fn forget_all(&mut self) -> impl Iterator<Item = Arc<DeviceMemory>> {
        self.0.drain(..).map(|registered| registered.memory)
    }

    /// How many references to `memory` are held here.
    #[cfg(feature = "cudarc")]
    pub fn references_to(&self, memory: &Arc<DeviceMemory>) -> usize {
        self.0.iter().filter(|other| Arc::ptr_eq(&other.memory, memory)).count()
    }

    /// Deregisters each buffer that `is_chosen`, which no queued work may use. Memory that nothing
    /// else holds goes to `release`.
    pub fn deregister(
        &mut self,
        handles: &Handles,
        is_chosen: impl Fn(&Arc<DeviceMemory>) -> bool,
        mut release: impl FnMut(DeviceMemory),
    ) -> Result<()> {
        let Some(calls) = handles.library.registration() else { return Ok(()) };
        while let Some(chosen) = self.0.iter().position(|other| is_chosen(&other.memory)) {
            while let Some((at, handle)) = self.0[chosen].handles.pop_first() {
                // SAFETY: the communicator is live, and gave this handle, which is used only once.
                let code = unsafe { calls.ncclCommDeregister(handles.get(at)?, handle.0) };
                handles.library.check("ncclCommDeregister", code)?;
            }
            if let Some(memory) = Arc::into_inner(self.0.swap_remove(chosen).memory) {
                release(memory);
            }
        }
        Ok(())
    }
}
