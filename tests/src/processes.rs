//! Starting processes, and seeing how they end.

use std::{
    net::TcpListener,
    os::unix::{fs::FileExt, process::CommandExt},
    process::{self, Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::{Duration, Instant},
};

const PATIENCE: Duration = Duration::from_secs(240);

/// Below the range that the kernel gives to outgoing connections, so that it stays free.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidate =
        || 10_000 + ((process::id() * 101 + NEXT.fetch_add(1, Ordering::Relaxed)) % 10_000) as u16;
    std::iter::repeat_with(candidate)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

/// Variables, then a program and its arguments, split at white space.
pub fn command(line: &str) -> Command {
    let mut command = Command::new("env");
    command.args(line.split_whitespace());
    command
}

/// A process in a group of its own, which is ended when this is dropped.
pub struct Process {
    child: Child,
    outputs: [std::fs::File; 2],
}

#[derive(Debug)]
pub struct Ended {
    /// `None` after a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn start(mut command: Command) -> Self {
        let outputs = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let [stdout, stderr] = [0, 1].map(|at| outputs[at].try_clone().unwrap());
        let child =
            command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).process_group(0).spawn();
        Self {
            child: child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")),
            outputs,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Its standard output and its standard error so far.
    pub fn printed(&self) -> [String; 2] {
        self.outputs.each_ref().map(|file| {
            let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
            file.read_exact_at(&mut bytes, 0).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        })
    }

    pub fn wait(self) -> Ended {
        self.wait_or_until(|_| false)
    }

    /// Ends the process a second after its standard output `is_whole`, if it has not ended by then.
    pub fn wait_or_until(mut self, is_whole: impl Fn(&str) -> bool) -> Ended {
        let (start, mut whole_since) = (Instant::now(), None);
        loop {
            let status = self.child.try_wait().unwrap();
            let [stdout, stderr] = self.printed();
            whole_since = whole_since.or_else(|| is_whole(&stdout).then(Instant::now));
            if status.is_some() || whole_since.is_some_and(|since| since.elapsed().as_secs() >= 1) {
                return Ended { code: status.and_then(|status| status.code()), stdout, stderr };
            }
            assert!(start.elapsed() < PATIENCE, "a process hangs; it printed:\n{stdout}{stderr}");
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            #[allow(unsafe_code, reason = "std can signal only one process")]
            // SAFETY: the group is this child's, which has not been reaped.
            unsafe {
                libc::killpg(self.child.id().cast_signed(), libc::SIGKILL)
            };
            let _ = self.child.wait();
        }
    }
}

/// Sends `signal` to a process that the caller has started, itself or through a launcher.
pub fn signal(process: u32, signal: i32) {
    #[allow(unsafe_code, reason = "std can only kill, and only its own children")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::kill(process.cast_signed(), signal)
    };
}

/// Runs the command lines at once.
pub fn run_all(lines: impl IntoIterator<Item = String>) -> Vec<Ended> {
    let started: Vec<_> = lines.into_iter().map(|line| Process::start(command(&line))).collect();
    started.into_iter().map(Process::wait).collect()
}
