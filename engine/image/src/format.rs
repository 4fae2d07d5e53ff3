//! Creates an empty ext4 filesystem in the store.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use belay_base::error::{Context, Error, Result};
use belay_base::sys;
use belay_history::sandbox::Engine;
use belay_store::{BLOCK, Blocks, Hash, Writer, next_data};
use rayon::prelude::*;

use crate::tools;

/// The features are listed in full, so that the host's `mke2fs.conf` cannot add one that belay's reader lacks.
/// Checksums are off: the store has its own, and the guest would have to compute them under emulation.
const FEATURES: &str = "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,large_file,huge_file,dir_nlink,extra_isize";
/// Turns off lazy initialisation, which would keep writing in every machine and show up in every checkpoint.
const EXTENDED: &str = "lazy_itable_init=0,lazy_journal_init=0,root_owner=0:0";

/// Formats an empty disk and stores it. Nothing refers to the disk yet, so it can be garbage collected.
pub fn empty_disk(engine: &Engine, bytes: u64) -> Result<Blocks> {
    let file = engine.store.scratch_file()?;
    file.set_len(bytes).doing("size the disk")?;
    let output = Command::new(tools::MKE2FS.find(engine.host())?)
        .args([
            "-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0", "-J", "size=64",
            "-O", FEATURES, "-E", EXTENDED,
        ])
        .arg(sys::linux::path_for_others(&file))
        .stdin(Stdio::null())
        .output()
        .doing("start mke2fs")?;
    if !output.status.success() {
        return Err(Error::machine(format!(
            "mke2fs failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    let writer = Writer::new(&engine.store, &*engine.reporter)?;
    let disk = import(&file, bytes, &engine.store, &writer).doing("store the empty disk")?;
    writer.commit(|_, _| Ok(disk))
}

/// Stores a disk image file.
pub fn import(file: &File, bytes: u64, store: &belay_store::Store, writer: &Writer) -> io::Result<Blocks> {
    let mut changes: Vec<(u64, Hash)> = Vec::new();
    let mut position = 0;
    while position < bytes {
        let (start, end) = next_data(file, position, bytes)?;
        let save = |index: u64| {
            let mut block = [0; BLOCK];
            file.read_exact_at(&mut block, index * BLOCK as u64)?;
            Ok((index, writer.put_block(&block)?))
        };
        let blocks = start / BLOCK as u64..end.div_ceil(BLOCK as u64);
        position = blocks.end * BLOCK as u64;
        changes.extend(blocks.into_par_iter().map(save).collect::<io::Result<Vec<_>>>()?);
    }
    Ok(Blocks::zeros(bytes / BLOCK as u64).with(store, writer, &changes)?)
}
