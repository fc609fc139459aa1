//! This process's heap.

/// Returns the free pages in the middle of the heap, which glibc by itself never does.
#[allow(unsafe_code)]
pub fn trim_heap() {
    // SAFETY: it takes no pointer, and returns only free pages to the kernel.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
