//! A call that has left its caller, and whether two members' calls fit together.

use std::{fmt, ops::Range};

use super::memory::{HostMemory, Span};
use crate::{
    call::Tag,
    call::{Call, Kind, shares},
    element::DType,
};

pub(crate) struct Task {
    pub tag: Tag,
    pub dtype: DType,
    pub input: Option<Span>,
    pub output: Option<Span>,
    /// In an all-to-all, the bytes for each member.
    pub sent: Vec<Range<usize>>,
    pub received: Vec<Range<usize>>,
}

impl Task {
    pub fn new(call: &Call<'_, HostMemory>, members: u32) -> Self {
        let spans = [call.input, call.output].map(|region| region.map(Span::from));
        let [sent, received] = [0, 1].map(|side| match (call.tag.kind, &spans[side]) {
            (Kind::AllToAll, Some(span)) => shares(
                call.counts.map(|counts| counts[side]),
                call.dtype,
                span.len,
                members as usize,
            )
            .collect(),
            _ => Vec::new(),
        });
        let [input, output] = spans;
        Self { tag: call.tag, dtype: call.dtype, input, output, sent, received }
    }

    pub fn copy_locally(&self) {
        self.output.iter().zip(&self.input).for_each(|(output, input)| output.copy_from(input));
    }

    pub fn bytes(&self) -> usize {
        self.input.as_ref().or(self.output.as_ref()).map_or(0, |span| span.len)
    }

    /// Whether the collective of member `own` can run with that of member `theirs`.
    pub fn fits(&self, own: usize, other: &Self, theirs: usize) -> bool {
        self.tag.kind == other.tag.kind
            && match self.tag.kind {
                Kind::AllToAll => {
                    self.dtype == other.dtype
                        && self.received[theirs].len() == other.sent[own].len()
                }
                _ => self.carries_the_same_as(other),
            }
    }

    pub fn carries_the_same_as(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.bytes() == other.bytes()
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = |shares: &[Range<usize>]| {
            shares.iter().map(|share| share.len() / self.dtype.size()).collect::<Vec<_>>()
        };
        let detail = match self.tag.kind {
            Kind::Barrier => return f.write_str("barrier()"),
            Kind::AllReduce(op) | Kind::ReduceScatter(op) => format!(", {op:?}"),
            Kind::Reduce(op, root) => format!(", {op:?}, root {root}"),
            Kind::Broadcast(root) => format!(", root {root}"),
            Kind::Send(peer) | Kind::Receive(peer) => format!(", peer {peer}"),
            Kind::AllToAll => format!(
                ", sending {:?}, receiving {:?}",
                counts(&self.sent),
                counts(&self.received)
            ),
            Kind::AllGather | Kind::Copy => String::new(),
        };
        write!(
            f,
            "{}({} × {}{detail})",
            self.tag.kind.name(),
            self.bytes() / self.dtype.size(),
            self.dtype
        )
    }
}
