//! Which store the launcher's variables mean.

use std::{net::IpAddr, path::PathBuf, sync::Arc};

use launch::Launch;
use twox_hash::XxHash64;
use util::text::quoted;

use crate::{BuildError, CommError, MemoryStore, Result, Store, tcp::resolve};

/// Derived ports lie below the kernel's ephemeral range, and below PyTorch's defaults.
const DERIVED_PORTS: std::ops::Range<u16> = 20_000..29_000;
const DERIVED_CHOICES: u64 = 3;

/// Where the ranks meet.
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum StoreLocation {
    /// A store that a rank on `address` opens, at the first of the ports that it can have.
    Hosted { address: String, ports: Vec<u16> },
    /// The store of torchrun's agent.
    Torchrun { address: String, port: u16 },
    /// A folder that all ranks share.
    Folder(PathBuf),
    /// A store that rank 0 opens, and whose address it broadcasts through MPI.
    Mpi,
    /// The user's own store.
    Given(Arc<dyn Store>),
}

impl StoreLocation {
    /// Reads the form that `MESHPLAN_STORE` takes.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let folder = text.strip_prefix("file://").or(text.strip_prefix("file:"));
        if let Some(folder) =
            folder.or(text.starts_with(['/', '.']).then_some(text)).filter(|it| !it.is_empty())
        {
            return Ok(Self::Folder(folder.into()));
        }
        if text.eq_ignore_ascii_case("mpi") {
            return Ok(Self::Mpi);
        }
        let hosted = text.trim_start_matches("tcp://").rsplit_once(':').and_then(|(host, port)| {
            let bracketed_if_need_be = !host.contains(':') || host.starts_with('[');
            Some(Self::Hosted {
                address: address(host).filter(|_| bracketed_if_need_be)?,
                ports: vec![port_number(port)?],
            })
        });
        hosted.ok_or_else(|| {
            CommError::invalid(format!("the store {} is no place to meet", quoted(text)))
                .with_fix("write HOST:PORT, [IPV6]:PORT, file:FOLDER or mpi")
        })
    }

    pub(super) fn from_launch(launch: &Launch, has_mpi: bool) -> Result<Self> {
        let contact = launch.contact();
        if let Some(store) = &contact.store {
            return Self::parse(store).map_err(|error| error.with_note("from MESHPLAN_STORE"));
        }
        if launch.world() == 1 {
            return Ok(Self::Given(Arc::new(MemoryStore::new())));
        }
        let stated = checked(
            "MASTER_ADDR",
            &contact.address,
            address,
            "a host name or an IP address, without a port",
        )?;
        let port = checked("MASTER_PORT", &contact.port, port_number, "a number from 1 to 65535")?;
        if let (true, Some(address), Some(port)) = (contact.agent_store, stated.clone(), port) {
            return Ok(Self::Torchrun { address, port });
        }
        let derived = identity(launch).map(|job| derived_ports(&job));
        let ports: Vec<u16> = port.into_iter().chain(derived.into_iter().flatten()).collect();
        let is_loopback =
            |address: &String| address.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let address = match stated {
            stated if contact.one_node => {
                stated.filter(is_loopback).or(Some("localhost".to_owned()))
            }
            None if has_mpi && contact.by_mpirun => return Ok(Self::Mpi),
            stated => stated.or_else(|| likely_host(launch)),
        };
        let lacking = match address {
            Some(address) if !ports.is_empty() => return Ok(Self::Hosted { address, ports }),
            Some(_) => "MASTER_PORT (a free port)",
            None if ports.is_empty() => {
                "MASTER_ADDR (the host of any rank) and MASTER_PORT (a free port there)"
            }
            None => "MASTER_ADDR (the host of any rank)",
        };
        Err(CommError::invalid(format!(
            "the {} launcher does not say where the {} ranks meet",
            launch.launcher(),
            launch.world()
        ))
        .with_fix(format!(
            "export {lacking} on every rank, or name a shared folder in MESHPLAN_STORE"
        )))
    }
}

fn likely_host(launch: &Launch) -> Option<String> {
    let contact = launch.contact();
    let name = contact.likely_host.clone()?;
    // A Slurm node's name need not be a host name. In a batch job, srun runs on the first node.
    let fallback = contact.launching_host.clone().filter(|_| resolve(&name).is_err());
    Some(fallback.unwrap_or(name))
}

fn checked<T>(
    variable: &str,
    value: &Option<String>,
    parse: fn(&str) -> Option<T>,
    expected: &str,
) -> Result<Option<T>> {
    let refusal = |value| {
        CommError::invalid(format!("{variable} is {}", quoted(value)))
            .with_fix(format!("make it {expected}"))
    };
    value.as_deref().map(|value| parse(value).ok_or_else(|| refusal(value))).transpose()
}

fn port_number(text: &str) -> Option<u16> {
    text.parse().ok().filter(|&port| port > 0)
}

fn address(text: &str) -> Option<String> {
    let text = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let is_name =
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    (is_name || text.parse::<IpAddr>().is_ok()).then(|| text.to_owned())
}

/// What tells this job from others. Some MPI launchers name no job, but start a node's ranks from one parent.
fn identity(launch: &Launch) -> Option<String> {
    let contact = launch.contact();
    #[cfg(unix)]
    if contact.job_id.is_none() && contact.port.is_none() && contact.one_node && contact.by_mpirun {
        return Some(format!("parent {}", std::os::unix::process::parent_id()));
    }
    contact.job_id.clone()
}

fn derived_ports(job: &str) -> Vec<u16> {
    let port = |seed| {
        DERIVED_PORTS.start
            + (XxHash64::oneshot(seed, job.as_bytes()) % DERIVED_PORTS.len() as u64) as u16
    };
    (1..=DERIVED_CHOICES).map(port).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(vars: &str) -> String {
        let launch =
            Launch::detect(vars.split(' ').filter_map(|pair| pair.split_once('='))).unwrap();
        match StoreLocation::from_launch(&launch, false) {
            Ok(StoreLocation::Hosted { address, ports }) => format!("hosted {address} {ports:?}"),
            Ok(StoreLocation::Torchrun { address, port }) => format!("torchrun {address} {port}"),
            Ok(StoreLocation::Folder(folder)) => format!("folder {}", folder.display()),
            Ok(StoreLocation::Mpi | StoreLocation::Given(_)) => "other".to_owned(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn the_variables_choose_the_place() {
        let slurm = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2";
        let (plain, master) = ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR=gpu1 MASTER_PORT=7");
        for (vars, words) in [
            (format!("{plain} {master}"), "hosted gpu1 [7]"),
            (format!("{plain} {master} LOCAL_WORLD_SIZE=2"), "hosted localhost [7]"),
            (format!("{plain} MASTER_ADDR=[::1] MASTER_PORT=7"), "hosted ::1 [7]"),
            (
                format!(
                    "{plain} {master} TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True"
                ),
                "torchrun gpu1 7",
            ),
            (format!("{plain} {master} TORCHELASTIC_RUN_ID=none"), "hosted gpu1 [7, 2"),
            (format!("{slurm} SLURM_STEP_NODELIST=gpu[08-09]"), "hosted gpu08 [2"),
            (
                format!("{slurm} SLURM_STEP_NODELIST=gpu08 SLURM_STEP_NUM_NODES=1"),
                "hosted localhost [2",
            ),
            (format!("{plain} {master} MESHPLAN_STORE=file:/a"), "folder /a"),
            (format!("{plain} MESHPLAN_STORE=tcp://[fd00::1]:9"), "hosted fd00::1 [9]"),
            (format!("{plain} MESHPLAN_STORE=fd00::1"), "no place to meet"),
            (format!("{plain} MASTER_ADDR=gpu1"), "export MASTER_PORT"),
            (format!("{plain} MASTER_ADDR=gpu1:7"), "without a port"),
            (format!("{plain} MASTER_ADDR=gpu1 MASTER_PORT=70000"), "from 1 to 65535"),
            (plain.to_owned(), "export MASTER_ADDR"),
        ] {
            assert!(place(&vars).contains(words), "{vars}: {}", place(&vars));
        }
    }

    #[test]
    fn steps_of_one_job_get_different_ports() {
        assert_ne!(derived_ports("7/0"), derived_ports("7/1"));
    }
}
