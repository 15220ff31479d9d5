//! Which store a launch means, and this rank's stay there.

use std::{net::IpAddr, path::PathBuf, process, sync::Arc, time::Duration};

use launch::Launch;
use mesh::text::quoted;
use twox_hash::XxHash64;

use crate::{
    CommError, CommErrorKind, FolderStore, MemoryStore, Store,
    error::Result,
    store::{
        Board,
        tcp::{Found, Host, Server, Site, TcpStore, Token, resolve},
    },
};

/// Derived ports lie below the kernel's ephemeral range, and below PyTorch's defaults.
const DERIVED_PORTS: std::ops::Range<u16> = 20_000..29_000;
const DERIVED_CHOICES: u64 = 3;

pub(super) enum Place {
    /// A store that a rank on `address` opens, at the first of the ports that it can have.
    Hosted {
        address: String,
        ports: Vec<u16>,
    },
    Torchrun {
        address: String,
        port: u16,
    },
    Folder(PathBuf),
    Mpi,
    Given(Arc<dyn Store>),
}

impl Place {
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
            CommError::invalid(format!(
                "the store {} is no place to meet; write HOST:PORT, [IPV6]:PORT, file:FOLDER or mpi",
                quoted(text)
            ))
        })
    }

    pub fn of(launch: &Launch) -> Result<Self> {
        let contact = launch.contact();
        if let Some(store) = &contact.store {
            return Self::parse(store).map_err(|error| error.noting("from MESHPLAN_STORE"));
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
            None if cfg!(feature = "mpi") && contact.by_mpirun => return Ok(Self::Mpi),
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
            "the {} launcher does not say where the {} ranks meet; export {lacking} on every rank, or name a shared folder in MESHPLAN_STORE",
            launch.launcher(),
            launch.world()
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
    let refusal =
        |value| CommError::invalid(format!("{variable} is {}; make it {expected}", quoted(value)));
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

/// Some MPI launchers name no job, but start a node's ranks from one parent.
fn identity(launch: &Launch) -> Option<String> {
    let contact = launch.contact();
    #[cfg(unix)]
    if contact.job.is_none() && contact.port.is_none() && contact.one_node && contact.by_mpirun {
        return Some(format!("parent {}", std::os::unix::process::parent_id()));
    }
    contact.job.clone()
}

fn derived_ports(job: &str) -> Vec<u16> {
    let port = |seed| {
        DERIVED_PORTS.start
            + (XxHash64::oneshot(seed, job.as_bytes()) % DERIVED_PORTS.len() as u64) as u16
    };
    (1..=DERIVED_CHOICES).map(port).collect()
}

/// Ends this rank's use of the store when dropped, though background threads may still hold it.
pub(crate) struct Venue {
    stay: Stay,
    process: u32,
}

enum Stay {
    Tcp(Arc<TcpStore>, Option<Server>),
    Folder(FolderStore),
    Given,
}

impl Venue {
    /// The board holds only this job's keys.
    pub(super) fn enter(
        place: Place,
        launch: &Launch,
        name: &str,
        deadline: Duration,
    ) -> Result<(Self, Board)> {
        let token: Token =
            XxHash64::oneshot(0, launch.contact().job.as_deref().unwrap_or_default().as_bytes());
        let own = Host { rank: launch.rank(), name: name.to_owned() };
        let find = |address, ports, token| {
            Site { address, ports, token }.find(&own, launch.world(), deadline)
        };
        let on_tcp = |Found { store, server }| {
            let (host, store) = (store.host.as_ref().map(|host| host.rank), Arc::new(store));
            (Stay::Tcp(Arc::clone(&store), server), Board::new(store, host))
        };
        let (stay, board) = match place {
            Place::Hosted { address, ports } => on_tcp(find(address, ports, Some(token))?),
            Place::Torchrun { address, port } => on_tcp(find(address, vec![port], None)?),
            #[cfg(feature = "mpi")]
            Place::Mpi => on_tcp(crate::mpi::rendezvous(launch, &own, deadline)?),
            #[cfg(not(feature = "mpi"))]
            Place::Mpi => {
                return Err(CommError::invalid(
                    "this build cannot meet through MPI; build it with the feature `mpi`, or name another store",
                ));
            }
            Place::Folder(folder) => {
                let store = FolderStore::new(folder).map_err(|error| {
                    CommError::new(
                        CommErrorKind::Store,
                        format!("{error}; name a folder that every rank can write"),
                    )
                })?;
                (Stay::Folder(store.clone()), Board::new(Arc::new(store), None))
            }
            Place::Given(store) => (Stay::Given, Board::new(store, None)),
        };
        Ok((Self { stay, process: process::id() }, board.within(&format!("{token:016x}"))))
    }

    /// Says where this rank waited, which shows a typing error in one rank's address.
    pub(super) fn locate(&self, error: CommError) -> CommError {
        let place = match &self.stay {
            _ if error.kind() != CommErrorKind::Timeout => return error,
            Stay::Tcp(store, _) => store.address.to_string(),
            Stay::Folder(store) => quoted(&store.folder().to_string_lossy()),
            Stay::Given => return error,
        };
        error.explained(&format!("this rank waited at {place}"))
    }

    /// Once all ranks have come, whoever else connects is of another job.
    pub(super) fn seal(&self) {
        if let Stay::Tcp(_, Some(server)) = &self.stay {
            server.seal();
        }
    }
}

impl Drop for Venue {
    fn drop(&mut self) {
        match &self.stay {
            // The connection and the server's thread are the parent's.
            _ if self.process != process::id() => {
                std::mem::forget(std::mem::replace(&mut self.stay, Stay::Given))
            }
            Stay::Tcp(store, server) => {
                store.hang_up();
                server.as_ref().inspect(|server| server.close());
            }
            Stay::Folder(store) => store.release(),
            Stay::Given => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(vars: &str) -> String {
        let launch =
            Launch::detect(vars.split(' ').filter_map(|pair| pair.split_once('='))).unwrap();
        match Place::of(&launch) {
            Ok(Place::Hosted { address, ports }) => format!("hosted {address} {ports:?}"),
            Ok(Place::Torchrun { address, port }) => format!("torchrun {address} {port}"),
            Ok(Place::Folder(folder)) => format!("folder {}", folder.display()),
            Ok(Place::Mpi | Place::Given(_)) => "other".to_owned(),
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
