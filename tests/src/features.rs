//! What a trainer uses beyond plain collectives. Every rank calls each function, on a mesh of two
//! nodes with two ranks each. The suite runs them on every back end, and `nccl-check` on GPUs.

use std::{thread, time::Duration};

use meshplan::{
    Backend, CommError, CommErrorKind, GroupRank, OpenMesh, OwnedCommunicator, Rank, ReduceOp::Sum,
    Store,
};

type Outcome = Result<(), CommError>;

/// Lets rank 0 get ahead of the others, through a store, so that its collectives stay unfinished.
pub struct HeadStart<'a> {
    store: &'a dyn Store,
    key: &'a str,
    is_ahead: bool,
}

impl<'a> HeadStart<'a> {
    /// Blocks unless `is_ahead`, until those that are ahead [end](Self::end) it.
    pub fn begin(store: &'a dyn Store, key: &'a str, is_ahead: bool) -> Self {
        if !is_ahead {
            let ended = store.get(key, Duration::from_secs(30)).unwrap();
            assert!(ended.is_some(), "the rank that is ahead is blocked in {key}");
        }
        Self { store, key, is_ahead }
    }

    pub fn for_rank_0<B: Backend>(store: &'a dyn Store, key: &'a str, mesh: &OpenMesh<B>) -> Self {
        Self::begin(store, key, mesh.rank() == Rank(0))
    }

    pub fn end(self) {
        if self.is_ahead {
            self.store.set(self.key, b"").unwrap();
        }
    }
}

pub fn an_owned_communicator_moves_to_another_thread<B: Backend>(mesh: &OpenMesh<B>) -> Outcome {
    struct Layer<B: Backend>(OwnedCommunicator<B>);
    let layer = Layer(mesh.communicator("dp_replicate")?.owned());
    let group = layer.0.clone();
    let gather = move || {
        let mesh = group.mesh();
        let stream = mesh.stream()?;
        let ranks = mesh.allocate::<u32>(2)?;
        mesh.upload(&[mesh.rank().0], group.own_block(&ranks)?, &stream)?;
        let mut batch = mesh.batch();
        group.all_gather(group.own_block(&ranks)?, &ranks, &mut batch)?;
        batch.submit(&stream)?;
        mesh.download(&ranks, &stream)
    };
    let gathered = thread::spawn(gather).join().unwrap()?;
    let members = layer.0.borrowed().axis().group(mesh.rank())?;
    assert!(members.iter().map(|rank| rank.0).eq(gathered));
    drop(layer);
    mesh.health()
}

/// On NCCL 2.19 to 2.25 a job that is only polled crashes the next call on another communicator,
/// and any call once its thread has ended. Up to 2.23 a lone send hides that it is pending.
pub fn short_lived_threads_alternate_communicators<B: Backend>(mesh: &OpenMesh<B>) -> Outcome {
    let stream = mesh.stream()?;
    let value = mesh.allocate::<u32>(1)?;
    let pass_on = |axis: &str| {
        let group = mesh.communicator(axis)?;
        mesh.upload(&[mesh.rank().0 + 1], &value, &stream)?;
        match group.index() {
            GroupRank(0) => group.send(&value, GroupRank(1), &stream)?,
            _ => group.receive(&value, GroupRank(0), &stream)?,
        };
        let first = group.axis().group(mesh.rank())?.get(GroupRank(0)).unwrap();
        assert_eq!(mesh.download(&value, &stream)?, [first.0 + 1], "on {axis}");
        mesh.communicator("world")?.barrier(&stream)?.wait()
    };
    for axis in ["dp_shard", "dp_replicate", "dp_shard"] {
        thread::scope(|scope| scope.spawn(|| pass_on(axis)).join().unwrap())?;
    }
    Ok(())
}

pub fn a_stream_waits_for_another<B: Backend>(mesh: &OpenMesh<B>, store: &dyn Store) -> Outcome {
    let world = mesh.communicator("world")?;
    world.warm_up(4096)?;
    let (network, compute) = (mesh.stream_with_priority(-1)?, mesh.stream()?);
    let (sum, copy) = (mesh.allocate::<u32>(4)?, mesh.allocate::<u32>(4)?);
    mesh.upload(&[1; 4], &sum, &network)?;

    let head_start = HeadStart::for_rank_0(store, "wait-for", mesh);
    world.all_reduce(&sum, &sum, Sum, &network)?;
    compute.wait_for(&network)?;
    mesh.copy(&sum, &copy, &compute)?;
    head_start.end();
    assert_eq!(mesh.download(&copy, &compute)?, [4; 4]);
    Ok(())
}

pub fn pooled_memory_follows_its_stream<B: Backend>(
    mesh: &OpenMesh<B>,
    store: &dyn Store,
) -> Outcome {
    let world = mesh.communicator("world")?;
    let (home, other) = (mesh.stream()?, mesh.stream()?);
    let (sevens, kept) = (mesh.allocate::<u32>(4)?, mesh.allocate::<u32>(8)?);
    mesh.upload(&[7; 4], &sevens, &other)?;
    world.barrier(&home)?.wait()?;

    // Behind the barrier nothing is zeroed yet, and neither allocating nor freeing may wait for it.
    let head_start = HeadStart::for_rank_0(store, "pool", mesh);
    world.barrier(&home)?;
    drop(mesh.allocate_on::<u8>(1 << 16, &home)?);
    let pooled = mesh.allocate_on::<u32>(8, &home)?;
    mesh.copy(&sevens, pooled.slice(..4), &other)?;
    home.wait_for(&other)?;
    mesh.copy(&pooled, &kept, &home)?;
    drop(pooled);
    head_start.end();
    assert_eq!(mesh.download(&kept, &home)?, [7, 7, 7, 7, 0, 0, 0, 0]);
    Ok(())
}

/// Returns whether the buffers were registered.
pub fn registered_buffers_carry_collectives<B: Backend>(
    mesh: &OpenMesh<B>,
) -> Result<bool, CommError> {
    let stream = mesh.stream()?;
    let mut is_registered = false;
    // The second round frees the first one's buffer, and closing frees its own.
    for round in 1..=2 {
        let buffer = mesh.allocate_registrable::<u32>(256)?;
        assert_eq!(mesh.download(&buffer, &stream)?, [0; 256]);
        mesh.upload(&[round; 256], &buffer, &stream)?;
        assert!(!mesh.communicator("tp")?.register(&buffer)?);
        for axis in ["dp_shard", "dp_replicate"] {
            let group = mesh.communicator(axis)?;
            is_registered = group.register(&buffer)?;
            assert_eq!(group.register(&buffer)?, is_registered);
            group.all_reduce(&buffer, &buffer, Sum, &stream)?;
        }
        assert_eq!(mesh.download(&buffer, &stream)?, [4 * round; 256]);
    }
    Ok(is_registered)
}

/// Freeing device memory waits for every running collective, and so for the other ranks.
pub fn a_dropped_buffer_blocks_no_later_call<B: Backend>(
    mesh: &OpenMesh<B>,
    store: &dyn Store,
) -> Outcome {
    let world = mesh.communicator("world")?;
    let stream = mesh.stream()?;
    world.barrier(&stream)?.wait()?;
    let [first, second] = [mesh.allocate::<u8>(4)?, mesh.allocate::<u8>(4)?];

    if mesh.rank() != Rank(0) {
        for key in ["drop-1", "drop-2"] {
            HeadStart::for_rank_0(store, key, mesh);
            world.barrier(&stream)?.wait()?;
        }
        return world.barrier(&stream)?.wait();
    }

    // The copy holds the dropped buffers, and ends while the second barrier is still running.
    world.barrier(&stream)?;
    let copy = mesh.copy(&first, &second, &stream)?;
    drop((first, second));
    let unfinished = world.barrier(&stream)?;
    HeadStart::for_rank_0(store, "drop-1", mesh).end();
    while !copy.is_done()? {
        thread::sleep(Duration::from_millis(1));
    }
    let last = world.barrier(&stream)?;
    assert!(!unfinished.is_done()?);
    HeadStart::for_rank_0(store, "drop-2", mesh).end();
    last.wait()
}

/// The mesh was opened with `overlap`, on NCCL.
pub fn a_gather_overtakes_an_all_reduce<B: Backend>(
    mesh: &OpenMesh<B>,
    store: &dyn Store,
) -> Outcome {
    let (replicas, shards) = (mesh.communicator("dp_replicate")?, mesh.communicator("dp_shard")?);
    replicas.warm_up(4096)?;
    shards.warm_up(4096)?;
    let (reduce, gather) = (mesh.stream()?, mesh.stream_with_priority(-1)?);
    let (gradient, weights) = (mesh.allocate::<u32>(2)?, mesh.allocate::<u32>(2)?);
    mesh.upload(&[3, 3], &gradient, &reduce)?;
    mesh.upload(&[shards.index().0 + 5], shards.own_block(&weights)?, &gather)?;

    // The second replica has issued nothing when the first one's gather ends.
    let head_start = HeadStart::begin(store, "overlap", replicas.index() == GroupRank(0));
    replicas.all_reduce(&gradient, &gradient, Sum, &reduce)?;
    shards.all_gather(shards.own_block(&weights)?, &weights, &gather)?;
    assert_eq!(mesh.download(&weights, &gather)?, [5, 6]);
    head_start.end();
    assert_eq!(mesh.download(&gradient, &reduce)?, [6, 6]);
    Ok(())
}

#[track_caller]
pub fn failed<T>(outcome: Result<T, CommError>, kind: CommErrorKind, words: &str) -> CommError {
    let Err(error) = outcome else { panic!("no error, where one with {words:?} was due") };
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}
