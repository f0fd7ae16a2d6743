//! Progress of long work: a bar on a terminal, a log line every few seconds elsewhere.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

const QUIET_START: Duration = Duration::from_millis(500);
const LOG_INTERVAL: Duration = Duration::from_secs(5);

static BARS: AtomicBool = AtomicBool::new(false);

/// Chooses bars over log lines, for the whole process.
pub fn draw_bars() {
    BARS.store(true, Ordering::Relaxed);
}

pub struct Progress {
    bar: ProgressBar,
    last_logged: Mutex<Instant>,
}

impl Progress {
    /// `activity` reads as "writing the db"; `total` is in any unit.
    pub fn new(activity: &str, total: u64) -> Self {
        let style = ProgressStyle::with_template("{msg} [{bar:30}] {percent}%").expect("a valid template");
        let bar = ProgressBar::with_draw_target(Some(total), ProgressDrawTarget::hidden())
            .with_style(style.progress_chars("=> "))
            .with_message(activity.to_owned())
            .with_finish(ProgressFinish::AndClear);
        Self { bar, last_logged: Mutex::new(Instant::now()) }
    }

    pub fn advance(&self, amount: u64) {
        self.bar.inc(amount);
        if BARS.load(Ordering::Relaxed) {
            if self.bar.is_hidden() && self.bar.elapsed() > QUIET_START {
                self.bar.set_draw_target(ProgressDrawTarget::stderr());
            }
        } else if let Ok(mut last) = self.last_logged.try_lock()
            && last.elapsed() > LOG_INTERVAL
        {
            *last = Instant::now();
            let percent = self.bar.position().saturating_mul(100) / self.bar.length().unwrap_or(0).max(1);
            tracing::info!("{}: {}%", self.bar.message(), percent.min(100));
        }
    }
}
