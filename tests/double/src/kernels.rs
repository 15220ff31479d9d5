//! Runs what is on the streams. Calls that do not match hang, as they do on GPUs.

use std::{collections::BTreeSet, ops::Range};

use nccl_model::{Kind, reduce};

use crate::{
    control::Fault,
    world::{REMOTE, World},
};

#[derive(Clone)]
pub struct Op {
    pub id: usize,
    pub comm: usize,
    pub clique: usize,
    pub rank: usize,
    pub size: usize,
    pub kind: Kind,
    pub dtype: i32,
    /// The count, in bytes.
    pub bytes: usize,
    pub send: Range<usize>,
    pub receive: Range<usize>,
}

pub enum Item {
    Copy { to: usize, from: usize, bytes: usize },
    Fill { to: usize, value: u8, bytes: usize },
    Free(usize),
    Record(usize),
    Wait(usize),
    Kernel { id: usize, ops: Vec<Op> },
}

impl Item {
    pub fn touches(&self, memory: &Range<usize>, outstanding: &BTreeSet<usize>) -> bool {
        match self {
            Self::Copy { to, from, .. } => memory.contains(to) || memory.contains(from),
            Self::Fill { to, .. } => memory.contains(to),
            Self::Kernel { ops, .. } => {
                let ranges = ops
                    .iter()
                    .filter(|op| outstanding.contains(&op.id))
                    .flat_map(|op| [&op.send, &op.receive]);
                ranges.filter(|range| !range.is_empty()).any(|range| memory.contains(&range.start))
            }
            Self::Free(_) | Self::Record(_) | Self::Wait(_) => false,
        }
    }
}

fn read(range: &Range<usize>) -> Vec<u8> {
    // SAFETY: the range is device memory, which is never freed while work refers to it, or host
    // memory that the C interface obliges its caller to keep until the stream is idle.
    unsafe { nccl_model::read(range) }
}

fn write(to: usize, bytes: &[u8]) {
    // SAFETY: as in `read`, and `bytes` is a copy.
    unsafe { nccl_model::write(to, bytes) }
}

impl World {
    pub fn launch(&mut self, device: i32, stream: usize, ops: Vec<Op>) {
        let id = self.new_id();
        self.device(device).latest_launch = id;
        self.outstanding.extend(ops.iter().map(|op| op.id).chain([id]));
        if self.has_fault(device, Fault::AsyncError) {
            self.comms.entry(ops[0].comm).and_modify(|comm| comm.error = REMOTE);
        }
        self.streams.entry(stream).and_modify(|stream| {
            stream.items.push_back(Item::Kernel { id, ops });
            (stream.follows, stream.launching) = (id, false);
        });
    }

    /// The ids of a communicator's unfinished operations.
    pub fn ops_of(&self, comm: usize) -> Vec<usize> {
        let ops = self.streams.values().flat_map(|stream| &stream.items).flat_map(ops_in);
        ops.filter(|op| op.comm == comm && self.outstanding.contains(&op.id))
            .map(|op| op.id)
            .collect()
    }

    pub fn run_kernels(&mut self) {
        while self.drain_streams() | self.match_ops() {}
        self.streams.retain(|_, stream| !(stream.destroyed && stream.items.is_empty()));
    }

    fn drain_streams(&mut self) -> bool {
        let mut moved = false;
        for stream in self.streams.values_mut() {
            while let Some(item) = stream.items.front() {
                match *item {
                    Item::Wait(record) if self.outstanding.contains(&record) => break,
                    Item::Kernel { ref ops, .. }
                        if ops.iter().any(|op| self.outstanding.contains(&op.id)) =>
                    {
                        break;
                    }
                    Item::Record(id) | Item::Kernel { id, .. } => _ = self.outstanding.remove(&id),
                    Item::Copy { to, from, bytes } => write(to, &read(&(from..from + bytes))),
                    Item::Fill { to, value, bytes } => write(to, &vec![value; bytes]),
                    Item::Free(address) => _ = self.allocations.remove(&address),
                    Item::Wait(_) => {}
                }
                stream.items.pop_front();
                moved = true;
            }
        }
        moved
    }

    /// Completes the operations whose partners are all at the head of their streams.
    fn match_ops(&mut self) -> bool {
        let fault = |device| self.devices.get(&device).and_then(|device| device.fault);
        let alive = self.streams.values().filter(|stream| {
            !matches!(fault(stream.device), Some(Fault::DeadKernels | Fault::AsyncError))
        });
        let heads = alive.flat_map(|stream| {
            stream.items.front().into_iter().flat_map(ops_in).map(|op| (op, fault(stream.device)))
        });
        let running: Vec<_> = heads.filter(|(op, _)| self.outstanding.contains(&op.id)).collect();

        let mut done: Vec<usize> = Vec::new();
        for &(op, fault) in &running {
            // Each member's earliest operation of a sort is the one that is matched.
            let first = |rank: usize, sort: &dyn Fn(Kind) -> bool| {
                let mut ops = running.iter().map(|(op, _)| *op);
                ops.find(|other| {
                    other.clique == op.clique
                        && other.rank == rank
                        && sort(other.kind)
                        && !done.contains(&other.id)
                })
            };
            let is_collective = |kind| !matches!(kind, Kind::Send(_) | Kind::Receive(_));
            let partners: Option<Vec<&Op>> = match op.kind {
                Kind::Send(peer) => {
                    let receive =
                        first(peer as usize, &|kind| kind == Kind::Receive(op.rank as i32));
                    first(op.rank, &|kind| kind == op.kind)
                        .zip(receive)
                        .map(|(send, receive)| vec![send, receive])
                }
                Kind::Receive(_) => None,
                _ => (0..op.size)
                    .map(|rank| first(rank, &is_collective).filter(|other| other.kind == op.kind))
                    .collect(),
            };
            let alike = |other: &&Op| (other.dtype, other.bytes) == (op.dtype, op.bytes);
            if let Some(partners) =
                partners.filter(|partners| partners[0].id == op.id && partners.iter().all(alike))
            {
                execute(&partners, fault);
                done.extend(partners.iter().map(|op| op.id));
            }
        }
        done.iter().for_each(|id| _ = self.outstanding.remove(id));
        !done.is_empty()
    }
}

fn ops_in(item: &Item) -> &[Op] {
    if let Item::Kernel { ops, .. } = item { ops } else { &[] }
}

fn execute(ops: &[&Op], fault: Option<Fault>) {
    let Op { kind, dtype, bytes, .. } = *ops[0];
    let inputs: Vec<Vec<u8>> = ops.iter().map(|op| read(&op.send)).collect();
    let order = |faulty| {
        let mut order: Vec<usize> = (0..ops.len()).collect();
        if fault == Some(faulty) && bytes * ops.len() > 1024 {
            order[1..].rotate_right(1);
        }
        order
    };
    let result = match kind {
        Kind::AllReduce(op) | Kind::Reduce(op, _) | Kind::ReduceScatter(op) => {
            reduce(dtype, op, &inputs)
        }
        Kind::AllGather => {
            order(Fault::GatherOrder).into_iter().flat_map(|rank| inputs[rank].clone()).collect()
        }
        Kind::Broadcast(root) => inputs[root as usize].clone(),
        Kind::Send(_) | Kind::Receive(_) => inputs[0].clone(),
    };
    for (op, block) in ops.iter().zip(order(Fault::ScatterOrder)) {
        let start = if matches!(kind, Kind::ReduceScatter(_)) { block * bytes } else { 0 };
        write(op.receive.start, &result[start..][..op.receive.len()]);
    }
}
