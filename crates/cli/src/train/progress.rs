//! The step and the loss while training runs, on standard error.

use std::{
    io::{self, Write},
    sync::Mutex,
    time::{Duration, Instant},
};

use fsdp::Step;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Where standard error is no terminal, a line is written this often in place of the bar.
const LOG_INTERVAL: Duration = Duration::from_secs(2);

pub struct Progress {
    last_step: u64,
    /// Made at the first step, so that the other ranks draw no bar.
    shown: Mutex<Option<Shown>>,
}

struct Shown {
    bar: ProgressBar,
    last_logged: Instant,
}

impl Progress {
    pub fn new(last_step: u64) -> Self {
        Self { last_step, shown: Mutex::new(None) }
    }

    pub fn show(&self, step: &Step) {
        let Ok(mut shown) = self.shown.lock() else { return };
        let shown = shown.get_or_insert_with(|| self.start_at(step.number));
        let line = format!("step {}/{}  loss {:.4}", step.number, self.last_step, step.loss);
        shown.bar.set_message(line.clone());
        shown.bar.set_position(step.number);
        if shown.bar.is_hidden() && shown.last_logged.elapsed() >= LOG_INTERVAL {
            // Training goes on even if standard error is closed.
            let _ = io::stderr().write_all((line + "\n").as_bytes());
            shown.last_logged = Instant::now();
        }
    }

    fn start_at(&self, step: u64) -> Shown {
        let style = ProgressStyle::with_template("{msg}  {wide_bar} {eta}");
        let bar = ProgressBar::new(self.last_step)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_finish(ProgressFinish::AndClear)
            .with_position(step);
        // The steps before a resumed checkpoint must not count as made in no time.
        bar.reset_eta();
        Shown { bar, last_logged: Instant::now() }
    }
}
