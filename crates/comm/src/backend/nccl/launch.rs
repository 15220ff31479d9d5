//! From checked calls to NCCL's.

use std::{ffi::c_void, ptr};

use nccl_sys::{
    Version,
    bindings::{self as sys, cudaStream_t, ncclComm_t},
};

use super::{
    handles::Handles,
    library::{Library, Progress},
    memory::DeviceMemory,
    queue::CudaStream,
};
use crate::{
    ReduceOp,
    call::{Call, Kind, Region, shares},
    element::DType,
    error::Result,
    error::require,
};

type DeviceCall<'a> = Call<'a, DeviceMemory>;

/// Hopper.
const FIRST_GENERATION_WITH_FP8: i32 = 9;

/// Refuses what this NCCL or this GPU cannot do. NCCL's own refusal would ruin the communicator.
#[inline]
pub(super) fn check(handles: &Handles, calls: &[DeviceCall<'_>]) -> Result<()> {
    let reduces_fp8 = |call: &&DeviceCall<'_>| call.dtype.is_fp8() && call.tag.kind.op().is_some();
    let Some(call) = calls.iter().find(reduces_fp8) else { return Ok(()) };
    let version = handles.library.version();
    let generation = handles.device.generation;
    require(version >= Version::FP8 && generation >= FIRST_GENERATION_WITH_FP8, || {
        (
            format!(
                "reducing {} needs NCCL 2.24 and compute capability 9, but this is NCCL {version} on capability {generation}",
                call.dtype
            ),
            "reduce in bf16",
        )
    })
}

/// The calls that go to NCCL, each with the position of its communicator.
#[inline]
pub(super) fn for_nccl<'a, 'm>(
    handles: &'a Handles,
    calls: &'a [DeviceCall<'m>],
) -> impl Iterator<Item = (&'a DeviceCall<'m>, usize)> {
    let calls = calls.iter().filter(|call| call.tag.kind != Kind::Copy);
    calls.filter_map(|call| Some((call, handles.context.routes[call.tag.route].communicator?)))
}

/// Puts `calls` on `stream`, and returns once NCCL has launched their kernels.
///
/// # Safety
/// The caller holds the engine's lock, has seen the mesh healthy, and keeps the calls' memory and
/// `scratch` alive until the stream has run them.
#[inline]
pub(super) unsafe fn launch(
    handles: &Handles,
    calls: &[DeviceCall<'_>],
    scratch: &DeviceMemory,
    stream: &CudaStream,
) -> Result<()> {
    let library = &*handles.library;
    for call in calls.iter().filter(|call| call.tag.kind == Kind::Copy) {
        if let (Some(input), Some(output)) = (call.input, call.output) {
            // SAFETY: the ranges were checked to be equally long, and the caller keeps them alive.
            unsafe { stream.copy(output.pointer(), input.pointer(), input.len) }?;
        }
    }
    let grouped = calls.len() > 1 || calls[0].tag.kind == Kind::AllToAll;
    if grouped {
        // SAFETY: it has no preconditions, and is ended below whatever happens.
        library.check("ncclGroupStart", unsafe { library.ncclGroupStart() })?;
    }
    let mut progress = for_nccl(handles, calls).try_fold(Progress::Done, |_, (call, at)| {
        let target = Target {
            library,
            handle: handles.get(at)?,
            members: handles.context.routes[call.tag.route].axis.size() as usize,
            stream: stream.raw,
        };
        // SAFETY: this function's own contract.
        unsafe { target.issue(call, scratch.pointer) }
    });
    if grouped {
        // SAFETY: this thread started the group.
        progress = progress.and(library.check("ncclGroupEnd", unsafe { library.ncclGroupEnd() }));
    }
    // Up to 2.23 a non-blocking call can return success before its launch, so always poll those.
    if progress? == Progress::Done && handles.mode.blocking {
        return Ok(());
    }
    for_nccl(handles, calls).try_for_each(|(_, at)| handles.settle("the launch", handles.get(at)?))
}

struct Target<'a> {
    library: &'a Library,
    handle: ncclComm_t,
    members: usize,
    stream: cudaStream_t,
}

impl Target<'_> {
    /// # Safety
    /// As [`launch`].
    #[inline]
    unsafe fn issue(&self, call: &DeviceCall<'_>, scratch: *mut c_void) -> Result<Progress> {
        let Self { library, handle, members, stream } = *self;
        let [input, output] =
            [call.input, call.output].map(|region| region.map_or(ptr::null_mut(), Region::pointer));
        let [input_bytes, output_bytes] =
            [call.input, call.output].map(|region| region.map_or(0, |region| region.len));
        // Releases without 8-bit floats can still move them as bytes.
        let moves_fp8 = call.dtype.is_fp8() && call.tag.kind.op().is_none();
        let dtype = (if moves_fp8 { DType::U8 } else { call.dtype }) as sys::ncclDataType_t;
        let count = |bytes: usize| bytes / call.dtype.size();
        let (inputs, outputs) = (count(input_bytes), count(output_bytes));
        // SAFETY: for each call, `Communicator` has checked that the ranges hold what NCCL reads
        // and writes for this count, and that the root or peer is a member. The caller vouches for
        // the handle and the memory.
        let (name, code) = unsafe {
            match call.tag.kind {
                Kind::AllReduce(op) => (
                    "ncclAllReduce",
                    library.ncclAllReduce(input, output, inputs, dtype, raw(op), handle, stream),
                ),
                Kind::Reduce(op, root) => (
                    "ncclReduce",
                    library.ncclReduce(
                        input,
                        output,
                        inputs,
                        dtype,
                        raw(op),
                        root.cast_signed(),
                        handle,
                        stream,
                    ),
                ),
                Kind::ReduceScatter(op) => (
                    "ncclReduceScatter",
                    library.ncclReduceScatter(
                        input,
                        output,
                        outputs,
                        dtype,
                        raw(op),
                        handle,
                        stream,
                    ),
                ),
                Kind::AllGather => (
                    "ncclAllGather",
                    library.ncclAllGather(input, output, inputs, dtype, handle, stream),
                ),
                Kind::Broadcast(root) => (
                    "ncclBroadcast",
                    library.ncclBroadcast(
                        input,
                        output,
                        inputs,
                        dtype,
                        root.cast_signed(),
                        handle,
                        stream,
                    ),
                ),
                Kind::Send(peer) => (
                    "ncclSend",
                    library.ncclSend(input, inputs, dtype, peer.cast_signed(), handle, stream),
                ),
                Kind::Receive(peer) => (
                    "ncclRecv",
                    library.ncclRecv(output, outputs, dtype, peer.cast_signed(), handle, stream),
                ),
                Kind::Barrier => (
                    "ncclAllReduce",
                    library.ncclAllReduce(scratch, scratch, 1, dtype, sys::ncclSum, handle, stream),
                ),
                Kind::Copy => return Ok(Progress::Done),
                // Sends and receives serve every version, and uneven counts too.
                Kind::AllToAll => {
                    let side = |side: usize, bytes| {
                        shares(call.counts.map(|counts| counts[side]), call.dtype, bytes, members)
                    };
                    for (peer, (sent, received)) in
                        (0..).zip(side(0, input_bytes).zip(side(1, output_bytes)))
                    {
                        let (from, to) = (
                            input.wrapping_byte_add(sent.start),
                            output.wrapping_byte_add(received.start),
                        );
                        library.check(
                            "ncclSend",
                            library.ncclSend(from, count(sent.len()), dtype, peer, handle, stream),
                        )?;
                        library.check(
                            "ncclRecv",
                            library.ncclRecv(
                                to,
                                count(received.len()),
                                dtype,
                                peer,
                                handle,
                                stream,
                            ),
                        )?;
                    }
                    return Ok(Progress::Done);
                }
            }
        };
        library.check(name, code)
    }
}

fn raw(op: ReduceOp) -> sys::ncclRedOp_t {
    match op {
        ReduceOp::Sum => sys::ncclSum,
        ReduceOp::Average => sys::ncclAvg,
        ReduceOp::Product => sys::ncclProd,
        ReduceOp::Min => sys::ncclMin,
        ReduceOp::Max => sys::ncclMax,
    }
}
