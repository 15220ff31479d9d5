//! Stores on the network: PyTorch's TCPStore, and one that a rank hosts. Both speak PyTorch's
//! protocol, so one client serves. Their answers to its first request tell them apart.

mod channel;
mod client;
mod locate;
mod presence;
mod server;
mod standby;
mod table;
mod wire;

pub(crate) use client::{ServerKind, TcpStore};
pub(crate) use locate::resolve;
pub use locate::{Connection, Endpoint, any_address};
pub use server::Server;
pub use standby::StandbyAddress;
pub use wire::{Host, Token};
