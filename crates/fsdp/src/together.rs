//! Small agreements among all ranks, so that they fail together and none is left waiting.

use meshplan::{Backend, CommErrorKind, Element, GroupRank, OpenMesh, ReduceOp};
use twox_hash::XxHash64;

use crate::{
    TrainError,
    error::{Result, require},
};

pub(crate) fn reduce<B: Backend, T: Element>(
    mesh: &OpenMesh<B>,
    values: &[T],
    op: ReduceOp,
) -> Result<Vec<T>> {
    let (stream, buffer) = (mesh.stream()?, mesh.allocate(values.len())?);
    mesh.upload(values, &buffer, &stream)?;
    mesh.communicator("world")?.all_reduce(&buffer, &buffer, op, &stream)?;
    Ok(mesh.download(&buffer, &stream)?)
}

/// The `bytes` of rank `root`. Other ranks' are ignored.
pub(crate) fn bytes_of<B: Backend>(mesh: &OpenMesh<B>, root: u32, bytes: &[u8]) -> Result<Vec<u8>> {
    let is_root = mesh.rank().0 == root;
    let len = reduce(mesh, &[if is_root { bytes.len() as u64 } else { 0 }], ReduceOp::Sum)?[0];
    if len == 0 {
        return Ok(Vec::new());
    }
    let (stream, buffer) = (mesh.stream()?, mesh.allocate(len as usize)?);
    if is_root {
        mesh.upload(bytes, &buffer, &stream)?;
    }
    mesh.communicator("world")?.broadcast(&buffer, GroupRank(root), &stream)?;
    Ok(mesh.download(&buffer, &stream)?)
}

/// This rank's `outcome` if no rank has an error, and else the error of the first that has one.
pub(crate) fn all_succeed<B: Backend, T>(mesh: &OpenMesh<B>, outcome: Result<T>) -> Result<T> {
    const KINDS: [fn(String) -> TrainError; 3] =
        [TrainError::Invalid, TrainError::Checkpoint, TrainError::Unavailable];
    let kind = |error: &TrainError| match error {
        TrainError::Checkpoint(_) => 1,
        TrainError::Unavailable(_) => 2,
        TrainError::Comm(error) if error.kind() == CommErrorKind::Unavailable => 2,
        _ => 0,
    };
    // The rank, then two bits for the kind of error, so that the least is the first rank's.
    let (own, message) = match &outcome {
        Ok(_) => (u64::MAX, String::new()),
        Err(error) => (u64::from(mesh.rank().0) << 2 | kind(error), error.to_string()),
    };
    let first = reduce(mesh, &[own], ReduceOp::Min)?[0];
    if first == u64::MAX {
        return outcome;
    }
    let message = bytes_of(mesh, (first >> 2) as u32, message.as_bytes())?;
    Err(KINDS[first as usize & 3](String::from_utf8_lossy(&message).into_owned()))
}

/// Refuses ranks whose `description` of `what` is not rank 0's. NCCL would not notice: it would hang,
/// or mix the weights of two models.
pub(crate) fn check_alike<B: Backend>(
    mesh: &OpenMesh<B>,
    what: &str,
    description: &str,
) -> Result<()> {
    let own = XxHash64::oneshot(0, description.as_bytes()).to_le_bytes();
    let alike = require(bytes_of(mesh, 0, &own)? == own, || {
        format!("ranks 0 and {} differ in {what}; give every rank the same", mesh.rank())
    });
    all_succeed(mesh, alike)
}
