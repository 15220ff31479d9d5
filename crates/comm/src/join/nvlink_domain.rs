//! Which NVLink domain NCCL will put this machine in.

/// A name that all machines of the domain share. NCCL's variables can replace what NVML says.
#[cfg(all(feature = "nccl", unix))]
pub(super) fn of_this_machine() -> Option<String> {
    const UNSET: &str = "-1";
    const BY_RACK: &str = "-2";
    let settings = topo::Settings::of_this_process();
    let variable = |name| settings.get(name).map(str::trim).filter(|&value| value != UNSET);
    if variable("NCCL_MNNVL_ENABLE") == Some("0") {
        return None;
    }
    static FABRIC: std::sync::OnceLock<Option<nccl_sys::Fabric>> = std::sync::OnceLock::new();
    let fabric = (*FABRIC.get_or_init(nccl_sys::nvlink_fabric))?;
    let hex = |bytes| format!("{:032x}", u128::from_be_bytes(bytes));
    let cluster = match variable("NCCL_MNNVL_UUID") {
        Some("0") => return None,
        Some(uuid) => uuid.to_owned(),
        None if fabric.cluster == [0; 16] => return None,
        None => hex(fabric.cluster),
    };
    let clique = match variable("NCCL_MNNVL_CLIQUE_ID") {
        Some(BY_RACK) => hex(fabric.rack?),
        Some(clique) => clique.to_owned(),
        None => fabric.clique.to_string(),
    };
    Some(format!("{cluster}/{clique}"))
}

#[cfg(not(all(feature = "nccl", unix)))]
pub(super) fn of_this_machine() -> Option<String> {
    None
}
