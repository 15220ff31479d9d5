//! A checked call, in the one form that all back ends take.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{ReduceOp, element::DType};

/// Roots and peers are indices in the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    AllReduce(ReduceOp),
    Reduce(ReduceOp, u32),
    ReduceScatter(ReduceOp),
    AllGather,
    Broadcast(u32),
    AllToAll,
    Send(u32),
    Receive(u32),
    Barrier,
    Copy,
}

impl Kind {
    /// Whether every member of the group makes this call.
    #[inline]
    pub(crate) fn is_collective(self) -> bool {
        !matches!(self, Self::Send(_) | Self::Receive(_) | Self::Copy)
    }

    /// The reduction, if it is one.
    #[inline]
    pub(crate) fn op(self) -> Option<ReduceOp> {
        match self {
            Self::AllReduce(op) | Self::Reduce(op, _) | Self::ReduceScatter(op) => Some(op),
            _ => None,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all_reduce",
            Self::Reduce(..) => "reduce",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllGather => "all_gather",
            Self::Broadcast(_) => "broadcast",
            Self::AllToAll => "all_to_all",
            Self::Send(_) => "send",
            Self::Receive(_) => "receive",
            Self::Barrier => "barrier",
            Self::Copy => "copy",
        }
    }
}

/// Which call a piece of work is, small enough to keep with it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tag {
    /// The position in the list of routes.
    pub(crate) route: usize,
    pub(crate) kind: Kind,
}

/// Bytes that lie within `memory`.
#[derive(Debug)]
pub struct Region<'a, M> {
    pub(crate) memory: &'a Arc<M>,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

#[derive(Debug)]
pub struct Call<'a, M> {
    pub(crate) tag: Tag,
    pub(crate) dtype: DType,
    pub(crate) input: Option<Region<'a, M>>,
    pub(crate) output: Option<Region<'a, M>>,
    /// The elements that an uneven all-to-all sends to, and receives from, each member.
    pub(crate) counts: Option<[&'a [usize]; 2]>,
}

impl<M> Call<'_, M> {
    /// The larger of the input and the output.
    pub(crate) fn bytes(&self) -> usize {
        self.input.iter().chain(&self.output).map(|region| region.len).max().unwrap_or(0)
    }
}

/// The call that stands for a batch: its first collective, which all members have in common.
#[inline]
pub(crate) fn leading<M>(calls: &[Call<'_, M>]) -> Tag {
    calls.iter().find(|call| call.tag.kind.is_collective()).unwrap_or(&calls[0]).tag
}

/// The bytes of `len` that go to, or come from, each of `members` in an all-to-all.
pub(crate) fn shares(
    counts: Option<&[usize]>,
    dtype: DType,
    len: usize,
    members: usize,
) -> impl Iterator<Item = Range<usize>> {
    (0..members).scan(0, move |start, member| {
        let share =
            *start..*start + counts.map_or(len / members, |counts| counts[member] * dtype.size());
        *start = share.end;
        Some(share)
    })
}

impl<M> Clone for Region<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for Region<'_, M> {}
