//! Stores on the network: PyTorch's TCPStore, and one that a rank hosts. Both speak PyTorch's
//! protocol, so one client serves. Ours adds a handshake that names the job.

mod client;
mod locate;
mod server;
mod wire;

pub(crate) use client::TcpStore;
pub(crate) use locate::resolve;
pub use locate::{Connection, Endpoint, any_address, listen};
pub use server::Server;
pub use wire::{Host, Token};
