//! What ranks post to each other while they join and agree. One rank of two runs against a store
//! that answers each read with the input's next line, or with nothing for an empty line.
#![no_main]

use std::{io, time::Duration};

use meshplan::{CommError, Launch, Rendezvous, Request, Store};
use parking_lot::Mutex;

const DEADLINE: Duration = Duration::from_secs(3600);

/// The lines that are left, last first. A read past them fails, so nothing ever waits.
struct Script(Mutex<Vec<Vec<u8>>>);

impl Store for Script {
    fn set(&self, _: &str, _: &[u8]) -> io::Result<()> {
        Ok(())
    }

    fn set_if_absent(&self, _: &str, _: &[u8]) -> io::Result<bool> {
        Ok(true)
    }

    fn get(&self, _: &str, _: Duration) -> io::Result<Option<Vec<u8>>> {
        let line = self.0.lock().pop().ok_or_else(|| io::Error::other("the script has ended"))?;
        Ok(Some(line).filter(|line| !line.is_empty()))
    }

    fn remove(&self, _: &str) -> io::Result<()> {
        Ok(())
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut lines: Vec<_> = bytes.rsplit(|&byte| byte == b'\n').map(<[u8]>::to_vec).collect();
    let rank = if lines.pop().is_some_and(|line| line == b"0") { "0" } else { "1" };
    if let Err(error) = run(rank, Script(lines.into())) {
        assert!(error.ranks().len() <= meshplan::MAX_RANKS as usize, "{error}");
    }
});

fn run(rank: &str, script: Script) -> Result<(), CommError> {
    let launch = Launch::detect([("RANK", rank), ("WORLD_SIZE", "2")])?;
    let job = Rendezvous::new(launch).store(script).join(DEADLINE)?;
    assert_eq!(job.cluster().world(), 2);
    job.findings();
    job.hosts()?;
    job.agree(&Request::default().resolve(job.cluster())?)
}
