//! Tuning for the C library's allocator. Each function does nothing unless that library is glibc.

/// Returns freed memory to the system. glibc keeps what each thread has freed, so the memory used by the largest
/// checkpoint so far would stay resident.
pub fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes an integer, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Makes all threads share one heap. By default glibc gives each thread its own heap, and keeps freed memory there.
/// Jobs run on whichever thread is free, so every large diff would stay resident.
pub fn share_memory_between_threads() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 256 << 10)] {
        // SAFETY: `mallopt` takes two integers, and only tunes the allocator.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Makes heaps grow 16 MiB at a time. By default each thread's heap grows by a page, with a system call for each page.
pub fn grow_in_large_steps() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes two integers, and only tunes the allocator.
    unsafe {
        libc::mallopt(libc::M_TOP_PAD, 16 << 20);
    }
}
