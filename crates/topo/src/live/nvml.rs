//! The GPUs, from the driver.

use nvml_wrapper::{Device, Nvml, error::NvmlError, struct_wrappers::device::PciInfo};

use super::DriverGpu;

const MAX_NVLINKS: u32 = 36;

/// The GPUs that NVML describes, or none if there is no driver.
pub(super) fn gpus() -> Vec<DriverGpu> {
    let Ok(nvml) = Nvml::init() else { return Vec::new() };
    let gpu = |dev| describe(dev, &nvml.device_by_index(dev)?);
    (0..nvml.device_count().unwrap_or(0)).filter_map(|dev| gpu(dev).ok()).collect()
}

fn describe(dev: u32, device: &Device) -> Result<DriverGpu, NvmlError> {
    let capability = device.cuda_compute_capability()?;
    let links = (0..MAX_NVLINKS).map(|link| device.link_wrapper_for(link));
    let active = links.filter(|link| link.is_active().unwrap_or(false));
    Ok(DriverGpu {
        dev,
        bus_id: bus_id(&device.pci_info()?),
        sm: 10 * capability.major.unsigned_abs() + capability.minor.unsigned_abs(),
        is_geforce: device.name().is_ok_and(|name| name.contains("GeForce")),
        nvlinks: active
            .map(|link| link.remote_pci_info().map(|far| bus_id(&far)).unwrap_or_default())
            .collect(),
    })
}

/// The bus id as sysfs spells it.
fn bus_id(pci: &PciInfo) -> String {
    format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device)
}
