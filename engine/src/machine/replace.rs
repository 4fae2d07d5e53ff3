//! Puts a saved file or directory back on a running machine's disk.

use std::io;
use std::path::Path;

use belay_wire::{REPLACEMENT, REPLACEMENT_IS_WHOLE, Task};

use super::control::open_running;
use crate::copy::{Owners, header, pack_tree, through_pipe};
use crate::error::{Context, Result};
use crate::path::TreePath;
use crate::sandbox::Sandbox;
use crate::tree::Files;

/// The caller holds the sandbox's lock.
pub(crate) fn replace(sandbox: &Sandbox, source: &Files, path: &TreePath) -> Result<()> {
    let (node, reporter) = (source.get(path, false)?, &*sandbox.engine.reporter);
    let pack = |pipe: &mut _| {
        let mut archive = tar::Builder::new(pipe);
        let name = Path::new(REPLACEMENT);
        pack_tree(&mut archive, source, &node, name, Owners::Kept, reporter)?;
        archive.append_data(&mut header(tar::EntryType::Regular, 0o600, 0), REPLACEMENT_IS_WHOLE, io::empty())
    };
    through_pipe(pack, |archive| {
        let stream = open_running(sandbox, Task::Replace { path: path.as_bytes().to_vec().into() }, false)?;
        stream.feed(archive)?;
        Ok(stream.finish(&mut io::sink(), &mut io::sink(), &|_| ()).map(drop)?)
    })
    .doing(format_args!("restore {path}"))
}
