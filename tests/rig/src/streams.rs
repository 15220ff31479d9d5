//! Streams and events. A thread of its own plays the GPU, and runs each stream's items in order.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Condvar, Mutex, MutexGuard, Once,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use crate::transfer::Transfer;

pub enum Item {
    /// A copy, a fill or a free, which waits for nobody.
    Local(Box<dyn FnOnce() + Send>),
    Wait(Position),
    Kernel(Vec<Transfer>),
}

/// The end of what a stream had been given at some moment.
#[derive(Clone, Copy)]
pub struct Position {
    stream: usize,
    items: usize,
}

#[derive(Default)]
struct Stream {
    items: VecDeque<Item>,
    ended: usize,
}

/// Has only the streams that have ever had to queue something.
struct Device {
    streams: BTreeMap<usize, Stream>,
    events: BTreeMap<usize, Position>,
}

static DEVICE: Mutex<Device> =
    Mutex::new(Device { streams: BTreeMap::new(), events: BTreeMap::new() });
static CHANGED: Condvar = Condvar::new();
/// The items on all streams. With none, no call takes the lock, which keeps the rig's own cost out
/// of benchmarks.
static QUEUED: AtomicUsize = AtomicUsize::new(0);

/// `None` while the whole device is idle.
fn busy_device() -> Option<MutexGuard<'static, Device>> {
    (QUEUED.load(Ordering::Acquire) > 0).then(|| DEVICE.lock().unwrap())
}

pub fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

/// The stream that `handle` means on this thread.
fn resolve(handle: usize) -> usize {
    const LEGACY: usize = 1;
    const PER_THREAD: usize = 2;
    thread_local!(static OWN: usize = new_handle());
    match handle {
        LEGACY => 0,
        PER_THREAD => OWN.with(|own| *own),
        _ => handle,
    }
}

impl Device {
    fn end_of(&self, stream: usize) -> Position {
        let items = self.streams.get(&stream).map_or(0, |queue| queue.ended + queue.items.len());
        Position { stream, items }
    }

    fn has_passed(&self, position: Position) -> bool {
        self.streams.get(&position.stream).is_none_or(|queue| queue.ended >= position.items)
    }

    /// Runs the first item of `stream` if it can end, and says whether it has.
    fn step(&mut self, stream: usize) -> bool {
        if let Some(&Item::Wait(position)) = self.streams[&stream].items.front()
            && !self.has_passed(position)
        {
            return false;
        }
        let queue = self.streams.get_mut(&stream).unwrap();
        if let Some(Item::Kernel(transfers)) = queue.items.front_mut() {
            transfers.retain_mut(|transfer| !transfer.progress());
            if !transfers.is_empty() {
                return false;
            }
        }
        match queue.items.pop_front() {
            None => return false,
            Some(Item::Local(work)) => work(),
            Some(_) => {}
        }
        queue.ended += 1;
        QUEUED.fetch_sub(1, Ordering::Release);
        true
    }
}

fn play_the_gpu() {
    let mut device = DEVICE.lock().unwrap();
    let mut latest_progress = Instant::now();
    loop {
        let busy = device.streams.iter().filter(|(_, queue)| !queue.items.is_empty());
        let busy: Vec<usize> = busy.map(|(&stream, _)| stream).collect();
        let ended = busy.iter().filter(|&&stream| device.step(stream)).count();
        if ended > 0 {
            latest_progress = Instant::now();
            CHANGED.notify_all();
        } else if busy.is_empty() {
            device = CHANGED.wait(device).unwrap();
            latest_progress = Instant::now();
        } else {
            let pause = (latest_progress.elapsed() / 8).min(Duration::from_millis(2));
            device = CHANGED.wait_timeout(device, pause).unwrap().0;
        }
    }
}

pub fn enqueue(handle: usize, item: Item) {
    static START: Once = Once::new();
    START.call_once(|| drop(thread::spawn(play_the_gpu)));
    let mut device = DEVICE.lock().unwrap();
    device.streams.entry(resolve(handle)).or_default().items.push_back(item);
    QUEUED.fetch_add(1, Ordering::Release);
    CHANGED.notify_all();
}

/// Runs `work` in stream order, which on an idle stream is at once.
pub fn run_on(handle: usize, work: impl FnOnce() + Send + 'static) {
    if is_idle(handle) { work() } else { enqueue(handle, Item::Local(Box::new(work))) }
}

pub fn is_idle(handle: usize) -> bool {
    busy_device().is_none_or(|device| device.has_passed(device.end_of(resolve(handle))))
}

pub fn record(event: usize, handle: usize) {
    // On an idle device, the event's earlier record has passed too.
    if let Some(mut device) = busy_device() {
        let position = device.end_of(resolve(handle));
        device.events.insert(event, position);
    }
}

/// Where `event` was recorded, unless it has passed.
pub fn unreached(event: usize) -> Option<Position> {
    let device = busy_device()?;
    device.events.get(&event).copied().filter(|&position| !device.has_passed(position))
}

pub fn forget_event(event: usize) {
    DEVICE.lock().unwrap().events.remove(&event);
}

pub fn wait_for(position: Position) {
    drop(CHANGED.wait_while(DEVICE.lock().unwrap(), |device| !device.has_passed(position)));
}

pub fn wait_for_stream(handle: usize) {
    if let Some(position) = busy_device().map(|device| device.end_of(resolve(handle))) {
        wait_for(position);
    }
}

pub fn wait_for_device() {
    let ends = busy_device()
        .map(|device| Vec::from_iter(device.streams.keys().map(|&stream| device.end_of(stream))));
    ends.into_iter().flatten().for_each(wait_for);
}
