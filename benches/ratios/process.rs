//! A child process's time, CPU and memory, as Linux reports them.

use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

const TICKS_PER_SECOND: f64 = 100.0;

static PEAK_KILOBYTES: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
pub struct Usage {
    pub seconds: f64,
    pub cpu_seconds: f64,
}

/// Ended when dropped.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(
            command
                .stdin(Stdio::null())
                .spawn()
                .unwrap_or_else(|error| panic!("{command:?}: {error}")),
        )
    }

    fn stat(&self) -> Vec<String> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0.id())).unwrap();
        stat.rsplit_once(") ")
            .unwrap()
            .1
            .split(' ')
            .map(str::to_owned)
            .collect()
    }

    pub fn cpu_seconds(&self) -> f64 {
        self.stat()[11..13]
            .iter()
            .map(|ticks| ticks.parse::<f64>().unwrap())
            .sum::<f64>()
            / TICKS_PER_SECOND
    }

    /// Counts only for walroute, and only while the process lives.
    pub fn note_memory(&self) {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let peak = status.lines().find_map(|line| {
            line.strip_prefix("VmHWM:")?
                .trim()
                .strip_suffix(" kB")?
                .parse()
                .ok()
        });
        if let (true, Some(peak)) = (status.starts_with("Name:\twalroute\n"), peak) {
            PEAK_KILOBYTES.fetch_max(peak, Ordering::Relaxed);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn measure(command: &mut Command) -> Usage {
    let started = Instant::now();
    let mut running = Running::start(command.stdout(Stdio::null()));
    // A process that has ended keeps its CPU time until it is waited for.
    while running.stat()[0] != "Z" {
        running.note_memory();
        std::thread::sleep(Duration::from_millis(10));
    }
    let usage = Usage {
        seconds: started.elapsed().as_secs_f64(),
        cpu_seconds: running.cpu_seconds(),
    };
    assert!(running.0.wait().unwrap().success(), "{command:?} failed");
    usage
}

/// In megabytes, since the last call.
pub fn take_peak_memory() -> f64 {
    PEAK_KILOBYTES.swap(0, Ordering::Relaxed) as f64 * 1024.0 / 1e6
}
