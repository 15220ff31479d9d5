//! Explores schedules of the buffer hand-off with shuttle. Its timed waits never time out, so a
//! lost wake-up shows as a deadlock instead of hiding behind a tick.

use std::{sync::Arc, time::Duration};

use mesh::{Cluster, GroupRank, Rank, Request};
use rendezvous::{Generation, JsonStore, Participant};
use shuttle::{
    Config, Runner,
    scheduler::{PctScheduler, RandomScheduler},
    thread,
};

use super::{Threads, shared_state::SharedState, worker};
use crate::{
    MemoryStore, OpenMesh, ReduceOp, context::Context, error::Result, health::Health, route,
};

const WORLD: u32 = 3;

fn explore(work: fn(&OpenMesh<Threads>) -> Result<()>) {
    let scenario = move || {
        let plan = Request::default()
            .resolve(&Cluster::from_hosts(["a"; WORLD as usize]).unwrap())
            .unwrap();
        let shared = SharedState::new(WORLD);
        let start = |rank| {
            let routes = route::routes(&plan, rank).unwrap();
            let store = JsonStore::new(Arc::new(MemoryStore::new()));
            let participant = Participant::new(store, rank, WORLD);
            let generation = Generation::first(
                &participant,
                String::new(),
                plan.clone(),
                Vec::new(),
                Duration::MAX,
            );
            let context = Arc::new(Context {
                routes: Arc::clone(&routes),
                plan: plan.clone(),
                rank,
                session: String::new(),
                overlap: false,
                configs: Vec::new(),
                open_deadline: Duration::MAX,
                health: Health::new(generation, routes),
                is_worker_abandoned: false.into(),
            });
            let engine = worker::start(Arc::clone(&shared), Arc::clone(&context)).unwrap();
            let mesh = OpenMesh::new(engine, context, Duration::MAX);
            thread::spawn(move || work(&mesh).and_then(|()| mesh.close()).unwrap())
        };
        (0..WORLD)
            .map(Rank)
            .map(start)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|rank| rank.join().unwrap());
    };
    let config = || {
        let mut config = Config::new();
        config.stack_size = 1 << 18;
        config
    };
    Runner::new(RandomScheduler::new_from_seed(3, 200), config()).run(scenario);
    Runner::new(PctScheduler::new_from_seed(3, 4, 200), config()).run(scenario);
}

#[test]
fn a_buffer_is_free_for_reuse_once_its_collective_ends() {
    explore(|mesh| {
        let (world, stream, rank) = (mesh.communicator("world")?, mesh.stream()?, mesh.rank().0);
        let data = mesh.allocate::<u32>(3)?;
        mesh.upload(&[rank, 10 * rank, 1], &data, &stream)?;
        world.all_reduce(&data, &data, ReduceOp::Sum, &stream)?;
        assert_eq!(mesh.download(&data, &stream)?, [3, 30, 3]);

        mesh.upload(&[rank + 5], world.own_block(&data)?, &stream)?;
        world.all_gather(world.own_block(&data)?, &data, &stream)?;
        assert_eq!(mesh.download(&data, &stream)?, [5, 6, 7]);
        mesh.upload(&[0; 3], &data, &stream)
    });
}

#[test]
fn a_dropped_buffer_still_reaches_its_receiver() {
    explore(|mesh| {
        let (world, stream, rank) = (mesh.communicator("world")?, mesh.stream()?, mesh.rank().0);
        let (sent, received) = (mesh.allocate::<u32>(1)?, mesh.allocate::<u32>(1)?);
        mesh.upload(&[rank], &sent, &stream)?;
        let mut batch = mesh.batch();
        world.receive(&received, GroupRank((rank + 2) % WORLD), &mut batch)?;
        world.send(&sent, GroupRank((rank + 1) % WORLD), &mut batch)?;
        let work = batch.submit(&stream)?;
        drop(sent);

        let other = mesh.stream()?;
        work.before(&other)?;
        assert_eq!(mesh.download(&received, &other)?, [(rank + 2) % WORLD]);
        Ok(())
    });
}
