//! The NCCL back end. Init and split are non-blocking, and are polled under a deadline. A collective
//! may block, and the watchdog's abort is then the way out.
#![allow(unsafe_code, reason = "this module is the FFI edge")]

#[cfg(feature = "cudarc")]
mod cudarc;
mod device;
mod engine;
mod exit;
mod handles;
mod in_flight;
mod interop;
mod launch;
mod library;
mod memory;
mod mode;
mod open;
mod poll;
mod queue;
mod registration;
mod release;
mod state;
mod watchdog;

use std::{ffi::c_void, path::PathBuf, sync::Arc};

use device::Device;
use handles::Handles;
use library::Library;
use mode::Mode;
use open::ForeignParent;
use rendezvous::agree::Field;
use topo::Settings;

use crate::{
    Backend,
    backend::{BackendImpl, Identity},
    context::Context,
    error::Result,
};

/// Every rank receives each root's id, so this bounds the bytes at the store.
const MAX_ROOTS: u32 = 32;

/// The back end for GPUs: NCCL 2.18 or newer on one CUDA device. Give it to
/// [`OpenMesh::join`](crate::OpenMesh::join), which loads the libraries.
///
/// Calls on the mesh make its device the calling thread's current one.
#[derive(Debug)]
#[must_use]
pub struct Nccl {
    ordinal: Option<u32>,
    ranks_per_root: u32,
    library: Option<PathBuf>,
    cuda_runtime: Option<PathBuf>,
    parent: Option<ForeignParent>,
}

impl Nccl {
    /// NCCL on the device that the launcher's variables give this process.
    pub fn new() -> Self {
        Self { ordinal: None, ranks_per_root: 128, library: None, cuda_runtime: None, parent: None }
    }

    /// NCCL on the device with this CUDA ordinal.
    pub fn on_device(ordinal: u32) -> Self {
        Self { ordinal: Some(ordinal), ..Self::new() }
    }

    /// From NCCL 2.23, a world larger than this starts from several ranks at once, at most 32
    /// (`ncclCommInitRankScalable`). The default is 128.
    pub fn ranks_per_root(self, ranks: u32) -> Self {
        Self { ranks_per_root: ranks.max(1), ..self }
    }

    /// Loads the libraries and finds the device, without any other rank. Returns NCCL's version.
    ///
    /// # Errors
    /// Why a mesh could not open on this back end.
    pub fn probe(&self) -> Result<(u32, u32, u32)> {
        let nccl_sys::Version(major, minor, patch) =
            self.load(&Settings::of_this_process())?.0.version();
        Ok((major, minor, patch))
    }

    fn load(&self, settings: &Settings) -> Result<(Library, Device)> {
        mode::check(settings)?;
        let library = Library::load(self.library.as_deref())?;
        let ordinal = self.ordinal.map_or_else(|| ::launch::Launch::from_env()?.device(), Ok)?;
        Ok((library, Device::open(self.cuda_runtime.as_deref(), ordinal)?))
    }

    /// Loads this `libnccl` instead of searching for one.
    pub fn library(self, path: impl Into<PathBuf>) -> Self {
        Self { library: Some(path.into()), ..self }
    }

    /// Loads this `libcudart` instead of searching for one.
    pub fn cuda_runtime(self, path: impl Into<PathBuf>) -> Self {
        Self { cuda_runtime: Some(path.into()), ..self }
    }

    /// Splits the world's communicator from another library's `ncclComm_t` instead of creating
    /// one. It is only borrowed: never configured, aborted or destroyed. Every rank must do so.
    ///
    /// # Safety
    /// `parent` must be a live communicator on this device, made by the NCCL library that gets
    /// loaded. Nothing else may use or free it until `open` returns. If `open` fails, a split may
    /// still be pending on it, and the only sound call on it is `ncclCommAbort`.
    pub unsafe fn split_from(self, parent: *mut c_void) -> Self {
        Self { parent: Some(ForeignParent(parent.cast())), ..self }
    }
}

impl Default for Nccl {
    fn default() -> Self {
        Self::new()
    }
}

impl Backend for Nccl {}

pub struct Prepared {
    library: Arc<Library>,
    device: Arc<Device>,
    parent: Option<ForeignParent>,
    ranks_per_root: u32,
    settings: Settings,
}

impl BackendImpl for Nccl {
    type Engine = engine::NcclEngine;
    type Prepared = Prepared;
    const NAME: &'static str = "nccl";
    const PROOF_BYTES: usize = 32 << 20;

    fn chosen_device(&self) -> Option<u32> {
        self.ordinal
    }

    fn prepare(self) -> Result<(Prepared, Identity)> {
        let settings = Settings::of_this_process();
        let (library, device) = self.load(&settings)?;
        exit::install_handler();
        let mut fields = vec![
            (Field::Version("NCCL".to_owned()), library.version().to_string()),
            (Field::property("split_from"), self.parent.is_some().to_string()),
            (Field::property("ranks_per_root"), self.ranks_per_root.to_string()),
        ];
        fields.extend(mode::shared_settings(&settings));
        // NCCL lets ranks share a device if they claim different hosts.
        let host = settings
            .get("NCCL_HOSTID")
            .map_or(String::new(), |host| format!(" on {}", util::text::shown(host)));
        let identity = Identity { fields, device: device.uuid().map(|uuid| uuid + &host) };
        let prepared = Prepared {
            library: Arc::new(library),
            device: Arc::new(device),
            parent: self.parent,
            ranks_per_root: self.ranks_per_root,
            settings,
        };
        Ok((prepared, identity))
    }

    /// The foreign parent still has the ranks that are gone, so the next mesh does without it.
    fn prepare_again(prepared: &Prepared) -> Prepared {
        Prepared {
            library: Arc::clone(&prepared.library),
            device: Arc::clone(&prepared.device),
            parent: None,
            ranks_per_root: prepared.ranks_per_root,
            settings: prepared.settings.clone(),
        }
    }

    fn roots(prepared: &Prepared, plan: &mesh::Plan) -> u32 {
        let roots = plan.cluster().world().div_ceil(prepared.ranks_per_root).min(MAX_ROOTS);
        if prepared.library.scalable_init().is_some() { roots } else { 1 }
    }

    fn unique_id(prepared: &Prepared, plan: &mesh::Plan) -> Result<Vec<u8>> {
        // An id starts a listener that lives until all ranks have used it.
        let used = prepared.parent.is_none() && !plan.communicators().is_empty();
        if used { prepared.library.unique_id() } else { Ok(Vec::new()) }
    }

    fn open(prepared: Prepared, unique_ids: &[u8], context: Arc<Context>) -> Result<Self::Engine> {
        let Prepared { library, device, parent, settings, .. } = prepared;
        let mode = Mode::new(library.version(), &settings, context.overlap);
        let handles = Handles::new(library, device, context, mode);
        engine::NcclEngine::start(handles.open(unique_ids.to_vec(), parent)?)
    }
}
