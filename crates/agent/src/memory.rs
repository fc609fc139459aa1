//! An agent that has finished its stages is idle for months, and its memory is the workloads'.

/// Gives back freed heap, and unmaps the pages of code that it has run. Those that it runs again
/// come back from the page cache.
#[allow(unsafe_code)]
pub(crate) fn shrink() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    for line in maps.lines().filter(|line| line.contains(" r-xp ") && line.contains(" /")) {
        let mut bounds = line.split(['-', ' ']).map(|bound| usize::from_str_radix(bound, 16));
        if let (Some(Ok(start)), Some(Ok(end))) = (bounds.next(), bounds.next()) {
            // SAFETY: the range is code mapped from a file and never written, so it reads the same after.
            unsafe { libc::madvise(start as *mut _, end - start, libc::MADV_DONTNEED) };
        }
    }
    // SAFETY: it takes no pointer, and returns only free pages to the kernel.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
