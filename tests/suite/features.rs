//! What a trainer uses beyond plain collectives, on every back end.
#![allow(unsafe_code, reason = "borrowing memory is unsafe")]

use std::{ptr, sync::Arc};

use meshplan::{
    CommErrorKind::{Disagreement, Invalid, RankFailed},
    F8E5M2, HostBackend, OpenMesh, Rank,
    ReduceOp::{Average, Sum},
};
use meshplan_tests::{features, plan};

use crate::rig::{OnThreads, Rig, failed, opened, options, run};

on_every_back_end!(
    communicators_work_from_other_threads,
    streams_and_memory_keep_their_order,
    an_owned_communicator_outlives_its_mesh_harmlessly,
    ranks_must_agree_on_overlap,
);

const TWO_BY_TWO: &str = "hosts=a,a,b,b";

fn communicators_work_from_other_threads<R: Rig>() {
    run::<R, _>(&plan(TWO_BY_TWO), |mesh| {
        features::short_lived_threads_alternate_communicators(mesh)?;
        features::an_owned_communicator_moves_to_another_thread(mesh)
    });
}

fn streams_and_memory_keep_their_order<R: Rig>() {
    let store = R::store();
    run::<R, _>(&plan(TWO_BY_TWO), |mesh| {
        features::a_stream_waits_for_another(mesh, &store)?;
        features::pooled_memory_follows_its_stream(mesh, &store)?;
        features::a_dropped_buffer_blocks_no_later_call(mesh, &store)?;
        features::registered_buffers_carry_collectives(mesh)?;
        let fp8 = mesh.allocate::<F8E5M2>(1)?;
        let average = mesh.communicator("world")?.all_reduce(&fp8, &fp8, Average, &mesh.stream()?);
        failed(average, Invalid, "would round the divisor of an average to f8e5m2");
        Ok(())
    });
}

fn an_owned_communicator_outlives_its_mesh_harmlessly<R: Rig>() {
    for is_closed in [true, false] {
        let outcomes = opened(&R::new(2), &plan("hosts=a,a"), &options(), |mesh| {
            let world = mesh.communicator("world")?.owned();
            let stream = mesh.stream()?;
            world.barrier(&stream)?.wait()?;
            if is_closed {
                mesh.close()?;
                failed(world.barrier(&stream), Invalid, "the mesh has been closed");
            } else {
                drop(mesh);
                failed(world.barrier(&stream), RankFailed, "dropped its mesh");
            }
            assert!(world.mesh().synchronize(&stream).is_err());
            Ok(())
        });
        assert_eq!(outcomes, [Ok(()), Ok(())]);
    }
}

fn ranks_must_agree_on_overlap<R: Rig>() {
    let (rig, plan, store) = (R::new(2), plan("hosts=a,a"), R::store());
    let outcomes = R::each_rank(2, |rank| {
        let options = options().overlap(rank == Rank(1));
        OpenMesh::open(rig.backend(rank), &plan, rank, store.clone(), &options).map(drop)
    });
    for outcome in outcomes {
        failed(outcome, Disagreement, "`overlap`");
    }
}

pub fn host_memory_is_used_in_place<R: Rig<Backend: HostBackend>>() {
    let seen = run::<R, _>(&plan("hosts=a,a"), |mesh| {
        let (world, stream) = (mesh.communicator("world")?, mesh.stream()?);
        let own = mesh.allocate::<u32>(4)?;
        mesh.write_in_place(own.slice(1..3), &stream, |values| values.fill(mesh.rank().0 + 1))?;

        let mut tensor = vec![0_u32; 4];
        let pointer = tensor.as_mut_ptr();
        let owner = Arc::new(tensor);
        let index = world.index().0 as usize;
        // SAFETY: the owner keeps the elements, and nothing else uses them until it is unwrapped.
        let (whole, own_block, empty) = unsafe {
            failed(mesh.borrow_buffer::<u32>(ptr::null_mut(), 1, ()), Invalid, "host pointer");
            (
                mesh.borrow_buffer(pointer, 4, Arc::clone(&owner))?,
                mesh.borrow_buffer(pointer.add(2 * index), 2, Arc::clone(&owner))?,
                mesh.borrow_buffer::<u64>(ptr::null_mut(), 0, ())?,
            )
        };
        world.all_reduce(&empty, &empty, Sum, &stream)?;
        mesh.copy(own.slice(..2), &own_block, &stream)?;
        // Two buffers over the same bytes, in place. It runs on a stream that is not waited for.
        world.all_gather(&own_block, &whole, &mesh.stream()?)?;
        mesh.read_in_place(&whole, &stream, |gathered| {
            assert_eq!(gathered.as_ptr(), pointer);
            failed(mesh.download(&whole, &stream), Invalid, "in use by the closure");
            failed(mesh.write_in_place(&whole, &stream, |_| ()), Invalid, "in use by the closure");
            mesh.write_in_place(&own, &stream, |values| values.copy_from_slice(gathered))
        })??;
        drop((whole, own_block));
        world.barrier(&stream)?.wait()?;
        Ok([Arc::into_inner(owner).unwrap(), mesh.download(&own, &stream)?])
    });
    assert_eq!(seen, [[[0, 1, 0, 2]; 2]; 2]);
}

#[test]
fn host_memory_is_used_in_place_on_threads() {
    host_memory_is_used_in_place::<OnThreads>();
}
