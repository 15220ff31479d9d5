//! The CUDA runtime's devices, streams and events.

use std::{ffi::c_char, thread, time::Duration};

use crate::{
    kernels::Item,
    world::{CURRENT, Event, OK, call, put},
};

const NOT_READY: i32 = 600;
const DEVICES: i32 = 1 << 20;

#[unsafe(no_mangle)]
pub extern "C" fn cudaSetDevice(device: i32) -> i32 {
    CURRENT.set(device);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceCount(count: *mut i32) -> i32 {
    put(count, DEVICES)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(_: i32) -> *const c_char {
    c"the double's CUDA error".as_ptr()
}

/// The only attribute that meshplan asks for is the compute capability.
#[unsafe(no_mangle)]
extern "C" fn cudaDeviceGetAttribute(value: *mut i32, _: i32, _: i32) -> i32 {
    put(value, 9)
}

fn enqueue(name: &str, stream: usize, item: Item) -> i32 {
    call(name, |world| {
        world.stream(stream)?.items.push_back(item);
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaMemcpyAsync(
    to: usize,
    from: usize,
    bytes: usize,
    _: i32,
    stream: usize,
) -> i32 {
    enqueue("cudaMemcpyAsync", stream, Item::Copy { to, from, bytes })
}

#[unsafe(no_mangle)]
extern "C" fn cudaMemsetAsync(to: usize, value: i32, bytes: usize, stream: usize) -> i32 {
    enqueue("cudaMemsetAsync", stream, Item::Fill { to, value: value as u8, bytes })
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaStreamCreateWithFlags(out: *mut usize, _: u32) -> i32 {
    call("cudaStreamCreateWithFlags", |world| Ok(put(out, world.new_stream())))
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamCreateWithPriority(out: *mut usize, _: u32, priority: i32) -> i32 {
    call("cudaStreamCreateWithPriority", |world| {
        world.log(format!("stream priority={priority}"));
        Ok(put(out, world.new_stream()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaStreamDestroy(stream: usize) -> i32 {
    call("cudaStreamDestroy", |world| {
        world
            .streams
            .get_mut(&stream)
            .filter(|stream| !stream.destroyed)
            .ok_or("no such stream")?
            .destroyed = true;
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamQuery(stream: usize) -> i32 {
    call("cudaStreamQuery", |world| {
        world.run_kernels();
        Ok(if world.stream(stream)?.items.is_empty() { OK } else { NOT_READY })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaStreamSynchronize(stream: usize) -> i32 {
    loop {
        match cudaStreamQuery(stream) {
            NOT_READY => thread::sleep(Duration::from_micros(200)),
            code => return code,
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaStreamWaitEvent(stream: usize, event: usize, _: u32) -> i32 {
    call("cudaStreamWaitEvent", |world| {
        let event = *world.events.get(&event).ok_or("no such event")?;
        let stream = world.stream(stream)?;
        stream.items.push_back(Item::Wait(event.record));
        stream.follows = stream.follows.max(event.follows);
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaEventCreateWithFlags(out: *mut usize, _: u32) -> i32 {
    call("cudaEventCreateWithFlags", |world| {
        let id = world.new_id();
        world.events.insert(id, Event::default());
        Ok(put(out, id))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaEventRecord(event: usize, stream: usize) -> i32 {
    call("cudaEventRecord", |world| {
        let record = world.new_id();
        let stream = world.stream(stream)?;
        stream.items.push_back(Item::Record(record));
        let follows = stream.follows;
        *world.events.get_mut(&event).ok_or("no such event")? = Event { record, follows };
        world.outstanding.insert(record);
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaEventQuery(event: usize) -> i32 {
    call("cudaEventQuery", |world| {
        world.check_capture_allows()?;
        world.run_kernels();
        let record = world.events.get(&event).ok_or("no such event")?.record;
        Ok(if world.outstanding.contains(&record) { NOT_READY } else { OK })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaEventDestroy(event: usize) -> i32 {
    call("cudaEventDestroy", |world| {
        world.events.remove(&event).map(|_| OK).ok_or("no such event".to_owned())
    })
}
