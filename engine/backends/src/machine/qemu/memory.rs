//! Guest memory under QEMU, and the scan that finds the changed pages.
//!
//! QEMU provides no dirty log, so a fast hash of each touched page is kept for comparison. The hash is keyed with a
//! secret, so that a guest cannot hide a change behind a collision.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use belay_base::names::random;
use belay_store::{BLOCK, Hash, Store, next_data};
use memmap2::Mmap;
use rayon::prelude::*;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use twox_hash::XxHash3_128;

use crate::machine::layer::Layer;

/// The number of pages that one thread handles at a time.
const BATCH: usize = 256;

pub(super) struct Memory {
    file: File,
    mapping: Mmap,
    secret: [u8; 192],
    /// The hash of a page of zeros. It is XORed into every page's fingerprint, so untouched pages have fingerprint 0.
    blank: u128,
    baseline: Vec<u128>,
    scanned: Vec<(usize, u128)>,
}

impl Memory {
    pub(super) fn new(bytes: u64) -> io::Result<Self> {
        let file = File::from(memfd_create("belay-machine", MemfdFlags::CLOEXEC)?);
        file.set_len(bytes)?;
        // SAFETY: the file never changes size, and belay reads the mapping only while the guest is paused.
        let mapping = unsafe { Mmap::map(&file) }?;
        let mut memory = Self {
            file,
            mapping,
            secret: random(),
            blank: 0,
            baseline: vec![0; bytes as usize / BLOCK],
            scanned: Vec::new(),
        };
        memory.blank = memory.print(&[0; BLOCK]);
        Ok(memory)
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    fn print(&self, page: &[u8]) -> u128 {
        XxHash3_128::oneshot_with_secret(&self.secret, page).expect("the secret is long enough") ^ self.blank
    }

    /// Copies the pages that differ from the baseline.
    pub(super) fn scan(&mut self, changed: &Layer) -> io::Result<()> {
        let scan = |pages: Range<usize>| {
            let (mut found, mut data) = (Vec::new(), Vec::new());
            for index in pages {
                let page = &self.mapping[index * BLOCK..][..BLOCK];
                let print = self.print(page);
                if print != self.baseline[index] {
                    found.push((index, print));
                    data.extend_from_slice(page);
                }
            }
            changed.write(found.iter().map(|(index, _)| *index as u64), &data).map(|()| found)
        };
        let found: io::Result<Vec<_>> = self.touched()?.into_par_iter().map(scan).collect();
        self.scanned = found?.concat();
        Ok(())
    }

    pub(super) fn accept_scan(&mut self) {
        for (index, print) in std::mem::take(&mut self.scanned) {
            self.baseline[index] = print;
        }
    }

    pub(super) fn forget_baseline(&mut self) {
        self.baseline = vec![0; self.baseline.len()];
    }

    /// The pages that hold data, in batches. Skips holes, since reading a hole through the mapping allocates it.
    fn touched(&self) -> io::Result<Vec<Range<usize>>> {
        let (mut batches, mut position, size) = (Vec::new(), 0, self.mapping.len() as u64);
        while position < size {
            let (start, end) = next_data(&self.file, position, size)?;
            let pages = start as usize / BLOCK..(end as usize).div_ceil(BLOCK);
            batches.extend(pages.clone().step_by(BATCH).map(|first| first..(first + BATCH).min(pages.end)));
            position = end;
        }
        Ok(batches)
    }

    pub(super) fn overwrite(&mut self, store: &Store, pages: &[(u64, Hash)]) -> io::Result<()> {
        let write = |batch: &[(u64, Hash)]| -> io::Result<Vec<(usize, u128)>> {
            let mut prints = Vec::with_capacity(batch.len());
            for run in batch.chunk_by(|a, b| a.0 + 1 == b.0 && (a.1 == Hash::ZERO) == (b.1 == Hash::ZERO)) {
                let (offset, length) = (run[0].0 * BLOCK as u64, run.len() * BLOCK);
                if run[0].1 == Hash::ZERO {
                    // Punching a hole returns the memory to the host, and lets later scans skip these pages.
                    fallocate(
                        &self.file,
                        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                        offset,
                        length as u64,
                    )?;
                    prints.extend(run.iter().map(|(index, _)| (*index as usize, 0)));
                    continue;
                }
                let mut data = Vec::with_capacity(length);
                for &(index, hash) in run {
                    let page = store.block(hash)?;
                    prints.push((index as usize, self.print(&page)));
                    data.extend(page);
                }
                self.file.write_all_at(&data, offset)?;
            }
            Ok(prints)
        };
        let prints: io::Result<Vec<_>> = pages.par_chunks(BATCH).map(write).collect();
        self.scanned = prints?.concat();
        self.accept_scan();
        Ok(())
    }
}
