//! This process's heap.

use std::convert::Infallible;
use std::time::{Duration, Instant};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
const TRIM_INTERVAL: Duration = Duration::from_secs(30);

/// Returns the free pages in the middle of the heap, which glibc by itself never does.
#[allow(unsafe_code)]
pub fn trim_heap() {
    // SAFETY: it takes no pointer, and returns only free pages to the kernel.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

fn anonymous_pages() -> Option<u64> {
    let counts = std::fs::read_to_string("/proc/self/statm").ok()?;
    let count = |index| counts.split(' ').nth(index)?.parse::<u64>().ok();
    count(1)?.checked_sub(count(2)?)
}

/// A large chart, or a fleet that reconnects all at once, leaves holes all over the heap. Each
/// thread has its own part of that, so the holes add up unless they are returned as it grows.
pub async fn keep_heap_trimmed() -> Infallible {
    loop {
        let _ = tokio::task::spawn_blocking(trim_heap).await;
        let trimmed_at = Instant::now();
        let limit = anonymous_pages().map(|pages| pages + pages / 4);
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if anonymous_pages() > limit || trimmed_at.elapsed() >= TRIM_INTERVAL {
                break;
            }
        }
    }
}
