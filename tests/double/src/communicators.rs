//! Init, split and polling.

use std::ffi::c_char;

use crate::{
    collectives::in_group,
    config::Config,
    control::Fault,
    kernels::Op,
    world::{CURRENT, IN_PROGRESS, World, call, put, require, world},
};

#[derive(Default)]
pub struct Comm {
    pub device: i32,
    /// Shared by the ranks of one communicator.
    pub clique: usize,
    pub rank: usize,
    pub size: usize,
    pub error: i32,
    pub pending: Option<Pending>,
    /// The thread whose job on this communicator is pending, or has ended but is not finished.
    pub job_of: Option<usize>,
    pub config: Config,
    pub finalized: bool,
    /// An abort has begun, and has not yet freed it.
    pub aborted: bool,
    /// How many calls are blocked on it.
    pub blocked_calls: u32,
}

pub enum Pending {
    Init,
    Split { out: usize, config: usize, colour: i32, key: i32, child: Option<usize> },
    Launch { stream: usize, ops: Vec<Op> },
    Finalize,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([usize; 16]);

impl World {
    /// A communicator that may start something.
    pub fn ready(&mut self, id: usize) -> Result<&mut Comm, String> {
        let comm = self.idle(id)?;
        require(!comm.finalized, "the communicator is finalized")?;
        Ok(comm)
    }

    /// A communicator with nothing pending. Like any call on it, this finishes its job.
    pub fn idle(&mut self, id: usize) -> Result<&mut Comm, String> {
        let comm = self.comms.get(&id).ok_or("no such communicator")?;
        require(comm.device == CURRENT.get(), "the communicator is not of the current device")?;
        require(comm.pending.is_none(), "another operation is pending")?;
        self.finish_job(id)?;
        Ok(self.comms.entry(id).or_default())
    }

    /// Ends what is pending on `id` if it can. Returns whether it has ended.
    fn advance(&mut self, id: usize) -> Result<bool, String> {
        let Comm { device, clique, size, .. } = self.comms[&id];
        match self.comms[&id].pending {
            Some(Pending::Init) if self.joined[&clique] < size => return Ok(false),
            Some(Pending::Finalize) if self.has_fault(device, Fault::StuckFinalize) => {
                return Ok(false);
            }
            Some(Pending::Split { child: None, .. }) => {
                self.form_children(clique, size);
                return Ok(false);
            }
            _ => {}
        }
        match self.comms.get_mut(&id).and_then(|comm| comm.pending.take()) {
            Some(Pending::Split { out, config, child, .. }) => {
                let (config, _) = Config::read(config, self.version())?;
                self.comms.entry(child.unwrap_or(0)).and_modify(|child| child.config = config);
                put(std::ptr::with_exposed_provenance_mut(out), child.unwrap_or(0));
            }
            Some(Pending::Launch { stream, ops }) => self.launch(device, stream, ops),
            _ => {}
        }
        Ok(true)
    }

    /// Once every member of `clique` has asked to split, decides their children.
    fn form_children(&mut self, clique: usize, size: usize) {
        let asking = self.comms.iter().filter(|(_, comm)| comm.clique == clique).filter_map(
            |(&id, comm)| match comm.pending {
                Some(Pending::Split { colour, key, child: None, .. }) => {
                    Some((colour, key, comm.rank, id, comm.device))
                }
                _ => None,
            },
        );
        let mut asking: Vec<_> = asking.collect();
        if asking.len() < size
            || asking.iter().any(|&(.., device)| self.has_fault(device, Fault::AbsentFromSplit))
        {
            return;
        }
        asking.sort_unstable();
        if asking.iter().any(|&(.., device)| self.has_fault(device, Fault::SplitOrder)) {
            asking.reverse();
        }
        for group in asking.chunk_by(|a, b| a.0 == b.0) {
            let clique = self.new_id();
            for (rank, &(colour, _, _, parent, device)) in group.iter().enumerate() {
                let id = if colour == -1 { 0 } else { self.new_id() };
                if id != 0 {
                    self.comms.insert(
                        id,
                        Comm { device, clique, rank, size: group.len(), ..Comm::default() },
                    );
                }
                if let Some(Pending::Split { child, .. }) =
                    self.comms.get_mut(&parent).and_then(|comm| comm.pending.as_mut())
                {
                    *child = Some(id);
                }
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: *mut i32) -> i32 {
    put(version, world().version())
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: *mut UniqueId) -> i32 {
    put(id, UniqueId([world().new_id(); 16]))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    out: *mut usize,
    size: i32,
    id: UniqueId,
    rank: i32,
    config: usize,
) -> i32 {
    call("ncclCommInitRankConfig", |world| {
        require(!in_group() && CURRENT.get() >= 0, "inside a group, or with no device")?;
        require(
            (0..size).contains(&rank) && id.0 == [id.0[0]; 16] && id.0[0] != 0,
            "a bad rank or id",
        )?;
        let (handle, clique) = (world.new_id(), id.0[0]);
        let clash = |comm: &Comm| {
            comm.clique == clique && (comm.device == CURRENT.get() || comm.rank == rank as usize)
        };
        require(!world.comms.values().any(clash), "a device or rank joins twice")?;
        let (config, settings) = Config::read(config, world.version())?;
        require(!config.blocking, "a blocking init has no deadline")?;
        world.log(format!("init {rank}/{size}{settings}"));
        *world.joined.entry(clique).or_default() += 1;
        world.comms.insert(
            handle,
            Comm {
                device: CURRENT.get(),
                clique,
                rank: rank as usize,
                size: size as usize,
                config,
                ..Comm::default()
            },
        );
        world.start(handle, Pending::Init);
        put(out, handle);
        Ok(IN_PROGRESS)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(
    parent: usize,
    colour: i32,
    key: i32,
    out: *mut usize,
    config: usize,
) -> i32 {
    call("ncclCommSplit", |world| {
        require(!in_group(), "inside a group")?;
        require(!world.ready(parent)?.config.blocking, "a blocking split has no deadline")?;
        let (_, settings) = Config::read(config, world.version())?;
        world.log(format!("split colour={colour} key={key}{settings}"));
        world.start(
            parent,
            Pending::Split { out: out.expose_provenance(), config, colour, key, child: None },
        );
        // Success and a null child, though the split has only begun.
        Ok(put(out, 0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: usize, state: *mut i32) -> i32 {
    call("ncclCommGetAsyncError", |world| {
        let error = world.comms.get(&comm).ok_or("no such communicator")?.error;
        Ok(put(state, if world.advance(comm)? { error } else { IN_PROGRESS }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(comm: usize, size: *mut i32) -> i32 {
    call("ncclCommCount", |world| Ok(put(size, world.idle(comm)?.size as i32)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(comm: usize, rank: *mut i32) -> i32 {
    call("ncclCommUserRank", |world| Ok(put(rank, world.ready(comm)?.rank as i32)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_: i32) -> *const c_char {
    c"the double's NCCL error".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: usize) -> *const c_char {
    c"".as_ptr()
}

macro_rules! never_called {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i32 {
            call(stringify!($name), |_| Err("it has no deadline, or is not modelled".to_owned()))
        }
    )*};
}

never_called!(ncclCommInitRank ncclCommInitAll ncclCommCuDevice ncclRedOpCreatePreMulSum ncclRedOpDestroy ncclBcast);
