//! Which NVLink fabric this machine's GPUs are on, from NVML.

use std::{
    ffi::{c_int, c_uint, c_void},
    path::Path,
    ptr,
};

use libloading::os::unix::Library;

use crate::search::open;

/// `nvmlGpuFabricInfo_v2_t`.
#[repr(C)]
#[derive(Default)]
struct FabricInfo {
    version: c_uint,
    cluster: [u8; 16],
    status: c_int,
    clique: c_uint,
    state: u8,
    health: c_uint,
}

/// `nvmlPlatformInfo_v2_t`.
#[repr(C)]
#[derive(Default)]
struct PlatformInfo {
    version: c_uint,
    guid: [u8; 16],
    rack: [u8; 16],
    place_in_rack: [u8; 5],
}

/// What NVML says of the NVLink fabric that a machine's GPUs are on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fabric {
    /// The cluster's UUID. A lone NVSwitch machine has zeros.
    pub cluster: [u8; 16],
    /// The clique within the cluster.
    pub clique: u32,
    /// The serial number of the rack, where the driver tells it.
    pub rack: Option<[u8; 16]>,
}

const PLATFORM_INFO_VERSION: c_uint = 2 << 24 | size_of::<PlatformInfo>() as c_uint;
const FABRIC_INFO_VERSION: c_uint = 2 << 24 | size_of::<FabricInfo>() as c_uint;
const STATE_COMPLETED: u8 = 3;

/// The fabric that all GPUs of this machine share. `None` without NVML, without NVSwitch, or where
/// its GPUs differ.
pub fn nvlink_fabric() -> Option<Fabric> {
    let nvml = open(Path::new("libnvidia-ml.so.1"), 0).ok()?;
    type Plain = unsafe extern "C" fn() -> c_int;
    // SAFETY: these are NVML's signatures, and it counts inits against shutdowns.
    unsafe {
        let (init, shutdown) =
            (nvml.get::<Plain>("nvmlInit_v2").ok()?, nvml.get::<Plain>("nvmlShutdown").ok()?);
        (init() == 0).then_some(())?;
        let fabric = common_fabric(&nvml);
        shutdown();
        fabric
    }
}

/// # Safety
/// `nvml` is NVML, and is initialised.
unsafe fn common_fabric(nvml: &Library) -> Option<Fabric> {
    type Count = unsafe extern "C" fn(*mut c_uint) -> c_int;
    type Handle = unsafe extern "C" fn(c_uint, *mut *mut c_void) -> c_int;
    type Info = unsafe extern "C" fn(*mut c_void, *mut FabricInfo) -> c_int;
    type Platform = unsafe extern "C" fn(*mut c_void, *mut PlatformInfo) -> c_int;
    // SAFETY: these are NVML's signatures. Each call writes one value, and the version tells it
    // the size of the struct.
    unsafe {
        let get_count = nvml.get::<Count>("nvmlDeviceGetCount_v2").ok()?;
        let get_handle = nvml.get::<Handle>("nvmlDeviceGetHandleByIndex_v2").ok()?;
        let get_info = nvml.get::<Info>("nvmlDeviceGetGpuFabricInfoV").ok()?;
        let get_platform = nvml.get::<Platform>("nvmlDeviceGetPlatformInfo").ok();
        let mut count = 0;
        (get_count(&raw mut count) == 0).then_some(())?;
        let mut fabrics = (0..count).map(|index| {
            let mut device = ptr::null_mut();
            let mut info = FabricInfo { version: FABRIC_INFO_VERSION, ..FabricInfo::default() };
            let read =
                get_handle(index, &raw mut device) == 0 && get_info(device, &raw mut info) == 0;
            if !read || info.state != STATE_COMPLETED || info.status != 0 {
                return None;
            }
            let mut platform =
                PlatformInfo { version: PLATFORM_INFO_VERSION, ..PlatformInfo::default() };
            let has_rack =
                get_platform.as_ref().is_some_and(|get| get(device, &raw mut platform) == 0);
            let rack = has_rack.then_some(platform.rack);
            Some(Fabric { cluster: info.cluster, clique: info.clique, rack })
        });
        let first = fabrics.next()??;
        fabrics.all(|other| other == Some(first)).then_some(first)
    }
}

const _: () = assert!(FABRIC_INFO_VERSION == 0x0200_0024 && PLATFORM_INFO_VERSION == 0x0200_002c);
