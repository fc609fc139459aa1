//! An agent that has finished its stages is idle for months, and its memory is the workloads'.

use std::ops::Range;

/// The read-only file mappings that have no anonymous page, as relocated data would.
fn clean_mappings(smaps: &str) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    let mut mapping = None;
    for line in smaps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [bounds, "r--p" | "r-xp", _, _, _, file, ..] if file.starts_with('/') => {
                let address = |hex| usize::from_str_radix(hex, 16).ok();
                mapping = bounds
                    .split_once('-')
                    .and_then(|(start, end)| Some(address(start)?..address(end)?));
            }
            ["Anonymous:", size, ..] => found.extend(mapping.take().filter(|_| size == "0")),
            _ => {}
        }
    }
    found
}

/// Gives back freed heap, and unmaps the code and constants that it has read. Those that it needs
/// again come back from the page cache.
#[allow(unsafe_code)]
pub(crate) fn release_unused() {
    for range in clean_mappings(&std::fs::read_to_string("/proc/self/smaps").unwrap_or_default()) {
        // SAFETY: the range is read-only and equal to its file, so it reads the same afterwards.
        unsafe { libc::madvise(range.start as *mut _, range.len(), libc::MADV_DONTNEED) };
    }
    farside_node::trim_heap();
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_clean_file_mappings_are_unmapped() {
        let mappings = [
            ("10-20 r--p", "/a", 0),
            ("20-30 r-xp", "/a", 0),
            ("30-40 r--p", "/a", 4),
            ("40-50 rw-p", "/a", 0),
            ("50-60 r-xp", "[vdso]", 0),
        ];
        let smaps = mappings.map(|(head, file, anonymous)| {
            format!("{head} 0 08:01 7  {file}\nRss: 8 kB\nAnonymous:  {anonymous} kB\n")
        });
        assert_eq!(super::clean_mappings(&smaps.concat()), [0x10..0x20, 0x20..0x30]);
    }
}
