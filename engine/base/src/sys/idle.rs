//! Remembers between commands which processes were of no concern, so that only those that have run since are read again.
//!
//! A process that has used no processor time has opened and mapped nothing. Asking for that time costs one system call.

use std::collections::HashMap;
use std::path::Path;

/// By process id: the processor time that it had used, and the inodes that it had mapped for writing.
#[derive(Default, PartialEq)]
pub(super) struct Idle(pub HashMap<u32, (u64, Vec<u64>)>);

impl Idle {
    /// The file has a line of numbers for each process. A line that was cut off does not count.
    pub(super) fn read(file: &Path) -> Self {
        let process = |line: &str| {
            let mut numbers = line.strip_suffix(" .")?.split(' ').map(|number| number.parse::<u64>().ok());
            Some((numbers.next()?? as u32, (numbers.next()??, numbers.collect::<Option<_>>()?)))
        };
        Self(std::fs::read_to_string(file).unwrap_or_default().lines().filter_map(process).collect())
    }

    /// A failure only makes the next survey slower.
    pub(super) fn write(&self, file: &Path) {
        let line = |(pid, (time, inodes)): (&u32, &(u64, Vec<u64>))| {
            inodes.iter().fold(format!("{pid} {time} "), |line, inode| format!("{line}{inode} ")) + ".\n"
        };
        // ext4 writes a file out at once if it replaces another, so the old one is removed first.
        let _ = std::fs::remove_file(file);
        let created = std::fs::File::create_new(file);
        let _ = created.and_then(|mut own| {
            std::io::Write::write_all(&mut own, String::from_iter(self.0.iter().map(line)).as_bytes())
        });
    }
}
