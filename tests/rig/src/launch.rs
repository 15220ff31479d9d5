//! Collectives on their way to a stream. The relay notes each call and passes it on. The noted calls
//! reach their stream only when the real NCCL launches a kernel there.

use std::{
    cell::RefCell,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, ThreadId},
    time::Duration,
};

use nccl_model::Call;

use crate::{
    OK, communicators,
    real::{self, real},
    streams::{self, Item},
    transfer::Transfer,
};

const IN_PROGRESS: i32 = 7;

/// What one thread has called since its outermost `ncclGroupStart`.
#[derive(Default)]
struct Group {
    depth: u32,
    /// Each with the handle of its stream.
    transfers: Vec<(usize, Transfer)>,
}

thread_local!(static GROUP: RefCell<Group> = RefCell::default());

/// Calls that NCCL has been given and has not yet launched, with their threads and streams.
static UNLAUNCHED: Mutex<Vec<(ThreadId, usize, Transfer)>> = Mutex::new(Vec::new());
/// Unset where a program calls the real library directly, as the benchmark does.
static IS_RELAYING: AtomicBool = AtomicBool::new(false);

nccl_model::export_collectives!(issue);

fn issue<F: Copy>(call: Call, pass_on: impl FnOnce(F) -> i32) -> i32 {
    // NCCL launches no kernel for an empty call, and copies by itself in a group of one.
    if let Some((communicator, rank, size)) = communicators::find(call.comm)
        && call.count > 0
        && size > 1
        && let Some(transfer) = Transfer::new(&call, communicator, rank, size)
    {
        GROUP.with_borrow_mut(|group| group.transfers.push((call.stream, transfer)));
    }
    // SAFETY: `export_collectives` gives the signature that belongs to the name.
    hand_to_nccl(|| pass_on(unsafe { real::function(call.name) }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> i32 {
    GROUP.with_borrow_mut(|group| group.depth += 1);
    real!(ncclGroupStart())
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> i32 {
    GROUP.with_borrow_mut(|group| group.depth = group.depth.saturating_sub(1));
    hand_to_nccl(|| real!(ncclGroupEnd()))
}

/// Makes a real call, which outside a group starts all that this thread has called.
fn hand_to_nccl(call: impl FnOnce() -> i32) -> i32 {
    let caller = thread::current().id();
    IS_RELAYING.store(true, Ordering::Relaxed);
    GROUP.with_borrow_mut(|group| {
        if group.depth == 0 {
            let started = group.transfers.drain(..);
            let mut unlaunched = UNLAUNCHED.lock().unwrap();
            unlaunched.retain(|(.., transfer)| !transfer.is_aborted());
            unlaunched.extend(started.map(|(stream, transfer)| (caller, stream, transfer)));
        }
    });
    let code = call();
    if code != OK && code != IN_PROGRESS {
        UNLAUNCHED.lock().unwrap().retain(|&(thread, ..)| thread != caller);
    }
    code
}

/// `standin.c` calls this for each of NCCL's kernels. The first kernel of a group does all its work.
#[unsafe(no_mangle)]
extern "C" fn rig_launch_kernel(stream: usize) -> i32 {
    if !IS_RELAYING.load(Ordering::Relaxed) {
        return OK;
    }
    let mut unlaunched = UNLAUNCHED.lock().unwrap();
    let calls: Vec<_> = unlaunched.extract_if(.., |call| call.1 == stream).collect();
    drop(unlaunched);
    let Some(&(caller, ..)) = calls.first() else { return OK };
    if caller != thread::current().id() {
        // NCCL's own thread is held back, so that a caller that does not wait for it always loses.
        thread::sleep(Duration::from_millis(2));
    }
    streams::enqueue(stream, Item::Kernel(calls.into_iter().map(|call| call.2).collect()));
    OK
}
