//! A TCP relay on loopback, whose replies can be held back and whose connections can be broken.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

/// It takes one connection, for a rank that is to reach its store through it.
pub struct Relay {
    pub address: String,
    delay: Arc<Mutex<Duration>>,
    sockets: Arc<Mutex<Vec<TcpStream>>>,
}

impl Relay {
    pub fn to(target: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let relay = Self { address, delay: Arc::default(), sockets: Arc::default() };
        let (target, delay, sockets) =
            (target.to_owned(), relay.delay.clone(), relay.sockets.clone());
        thread::spawn(move || {
            let near = listener.accept().unwrap().0;
            let far = connect(&target);
            let clone = |socket: &TcpStream| socket.try_clone().unwrap();
            sockets.lock().unwrap().extend([clone(&near), clone(&far)]);
            let (requests_from, requests_to) = (clone(&near), clone(&far));
            thread::spawn(move || pass(requests_from, requests_to, &Mutex::default()));
            pass(far, near, &delay)
        });
        relay
    }

    /// Holds back each reply from now on.
    pub fn delay_replies(&self, delay: Duration) {
        *self.delay.lock().unwrap() = delay;
    }

    pub fn break_connection(&self) {
        for socket in self.sockets.lock().unwrap().iter() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

/// Passes every connection to `address` on to `target`, or closes it while nothing listens there.
pub fn forward(address: &str, target: &str) -> ! {
    let listener = TcpListener::bind(address).unwrap();
    loop {
        let near = listener.accept().unwrap().0;
        let Ok(far) = TcpStream::connect(target) else { continue };
        for (from, to) in [(&near, &far), (&far, &near)] {
            let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
            thread::spawn(move || pass(from, to, &Mutex::default()));
        }
    }
}

/// Waits until something listens at `address`.
pub fn connect(address: &str) -> TcpStream {
    let attempt = |_| {
        TcpStream::connect(address).inspect_err(|_| thread::sleep(Duration::from_millis(5))).ok()
    };
    (0..12_000).find_map(attempt).expect("nothing listens there")
}

fn pass(mut from: TcpStream, mut to: TcpStream, delay: &Mutex<Duration>) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut chunk = [0; 4096];
    while let Ok(len @ 1..) = from.read(&mut chunk) {
        let delay = *delay.lock().unwrap();
        thread::sleep(delay);
        to.write_all(&chunk[..len])?;
    }
    to.shutdown(Shutdown::Both)
}
