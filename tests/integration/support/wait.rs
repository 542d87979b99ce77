//! Waiting: for a condition with a deadline, or for a future.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};

/// Only a failing test waits this long, so it allows for a very busy machine.
pub(super) const DEADLINE: Duration = Duration::from_secs(120);

pub(super) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(2).enable_all().build().unwrap()
});

/// Tasks that the future spawns go on in the background.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(future)
}

/// Polls until `attempt` succeeds. At the deadline, the failure shows its last error.
#[track_caller]
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        let attempted = Instant::now();
        let obstacle = match attempt() {
            Ok(value) => return value,
            Err(obstacle) => obstacle,
        };
        assert!(
            start.elapsed() < DEADLINE,
            "gave up waiting for {what}: {obstacle}"
        );
        // A costly check must leave the processor to the work that it waits for.
        let pause = attempted.elapsed().max(start.elapsed() / 20);
        std::thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_secs(1)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || {
        condition().then_some(()).ok_or("it never came".to_owned())
    });
}

/// Repeats `background` on another thread until `work` has returned or failed, and at least once.
pub fn while_repeating<T>(mut background: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    struct Raise<'a>(&'a AtomicBool);

    impl Drop for Raise<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _end = Raise(&is_over);
        scope.spawn(|| {
            background();
            while !is_over.load(Ordering::Relaxed) {
                // Leaves the processor to the work.
                std::thread::sleep(Duration::from_millis(10));
                background();
            }
        });
        work()
    })
}
