//! From a process that a launcher started to a job whose ranks know where they all are.

mod census;
mod joined;
mod layout;
mod venue;

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use census::Machine;
pub use joined::Joined;
use launch::Launch;
use mesh::Request;
use venue::Place;
pub(crate) use venue::Venue;

use crate::{Backend, CommError, OpenMesh, OpenOptions, Store, error::Result, open::Seat};

/// How long rank 0 waits, once all ranks have come, for one that was started twice. A second
/// rank 0 needs up to 50 ms to notice the first.
const SETTLE: Duration = Duration::from_millis(100);

/// Where and as whom this process meets the other ranks. By default the launcher's variables decide.
///
/// ```
/// # use meshplan_comm::*;
/// use std::time::Duration;
///
/// # let launch = launch::Launch::detect([("RANK", "0"), ("WORLD_SIZE", "1")])?;
/// let job = Rendezvous::new(launch).join(Duration::from_secs(60))?;
/// let plan = mesh::Request::default().resolve(job.cluster())?;
/// let mesh = job.open(Threads, &plan, &OpenOptions::new())?;
/// # mesh.close()?;
/// # Ok::<(), CommError>(())
/// ```
#[must_use]
pub struct Rendezvous {
    launch: Launch,
    place: Option<Place>,
    chosen_device: Option<u32>,
}

impl Rendezvous {
    /// As the rank that this process's environment describes.
    ///
    /// # Errors
    /// As [`Launch::from_env`].
    pub fn from_env() -> Result<Self> {
        Ok(Self::new(Launch::from_env()?))
    }

    /// As the rank that `launch` describes.
    pub fn new(launch: Launch) -> Self {
        Self { launch, place: None, chosen_device: None }
    }

    /// Meets where `place` says, in the form of `MESHPLAN_STORE`: `HOST:PORT` for a store that a
    /// rank on that host opens, `file:FOLDER`, or `mpi`. `tcp://HOST:PORT`, `file://FOLDER` and a
    /// bare path that starts with `/` or `.` work too.
    ///
    /// # Errors
    /// It has none of these forms.
    pub fn at(self, place: &str) -> Result<Self> {
        Ok(Self { place: Some(Place::parse(place)?), ..self })
    }

    /// Meets in a folder that all ranks share.
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { place: Some(Place::Folder(folder.into())), ..self }
    }

    /// Meets in a store of your own.
    pub fn store(self, store: impl Store) -> Self {
        Self { place: Some(Place::Given(Arc::new(store))), ..self }
    }

    /// Waits up to `deadline` for every rank, and learns which node and NVLink domain each is on.
    ///
    /// # Errors
    /// The variables name no place to meet, the store is out of reach, or a rank is missing, is
    /// claimed twice, or has another world size. All ranks that came get the same error.
    pub fn join(self, deadline: Duration) -> Result<Joined> {
        let Self { launch, place, chosen_device } = self;
        let _span = tracing::info_span!("join", rank = launch.rank().0).entered();
        let (start, machine) = (std::time::Instant::now(), Machine::this(&launch, chosen_device));
        let place = place.map_or_else(|| Place::of(&launch), Ok)?;
        let (venue, board) = Venue::enter(place, &launch, &machine.name, deadline)
            .map_err(|error| error.during("join", "world"))?;
        let (rank, world, host) = (launch.rank(), launch.world(), Some(machine.label().to_owned()));
        let seat = Seat { board, rank, world, host };

        let mut attendee = seat.attendee("join", deadline);
        (attendee.since, attendee.settle) = (start, SETTLE);
        let (_, census) = attendee
            .meet(machine, |_| Ok(()), |cards| census::take(cards, &seat.board))
            .map_err(|error| venue.locate(error))?;
        venue.seal();
        let seat = Seat { board: seat.board.within(&census.name), ..seat };
        Joined::new(launch, seat, venue, census, deadline)
    }
}

impl<B: Backend> OpenMesh<B> {
    /// Takes a process that torchrun, srun or mpirun started to an open mesh: it joins the job,
    /// resolves `request` against the nodes that the ranks are really on, and opens the plan.
    ///
    /// To choose the store, or to see the cluster first, use [`Rendezvous`]. Read
    /// [`findings`](Self::findings) before you train: it warns of odd hosts, and of an order of
    /// devices in which NCCL's all-gather goes wrong.
    ///
    /// # Errors
    /// As [`Rendezvous::join`] and [`Joined::open`], and a request that does not fit the cluster.
    ///
    /// # Examples
    /// With no launcher, the world is this one process.
    /// ```
    /// # use meshplan_comm::*;
    /// let mesh = OpenMesh::join(Threads, &mesh::Request::default(), &OpenOptions::new())?;
    /// assert_eq!(mesh.plan().cluster().world(), 1);
    /// # mesh.close()?;
    /// # Ok::<(), CommError>(())
    /// ```
    pub fn join(backend: B, request: &Request, options: &OpenOptions) -> Result<Self> {
        let rendezvous =
            Rendezvous { chosen_device: backend.chosen_device(), ..Rendezvous::from_env()? };
        let job = rendezvous.join(options.join_deadline)?;
        let plan =
            request.resolve(job.cluster()).inspect_err(|error| job.abort(&error.to_string()));
        job.open(backend, &plan.map_err(CommError::from)?, options)
    }
}

impl fmt::Debug for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rendezvous(rank {} of {})", self.launch.rank(), self.launch.world())
    }
}
