//! Reads one file for a scan, again if it changes meanwhile.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use belay_base::path::TreePath;
use belay_base::sys::files::device_of;
use belay_store::Content;
use belay_tree::handles;
use belay_tree::left_out::LeftOutReason;
use belay_tree::view::unsaved::Source;
use bstr::BStr;
use rustix::fs::{FileType, Stat, fstat};
use rustix::io::Errno;

use super::{ATTEMPTS, Place, Scanner, databases};
use crate::attributes;
use crate::found::{Found, FoundFile, Stamp, What};
use crate::scan::mixed_copy;

impl Scanner<'_> {
    /// `earlier` is the content that the file had, and whether it has only been appended to since.
    pub(super) fn read_file(
        &self,
        parent: Place,
        name: &BStr,
        path: &TreePath,
        earlier: Option<(Content, bool)>,
    ) -> io::Result<Found> {
        self.read.fetch_add(1, Ordering::Relaxed);
        self.show_progress()?;
        let file = handles::open_file(parent.handle, name)?;
        if let Some(databases) = parent.databases
            && let Some(database) = databases::database_name(parent.handle, name, &file)
        {
            databases.lock().insert(database);
            // A placeholder, until `add_database` reads this file together with the database's other files.
            return Ok(Found::left_out(name, LeftOutReason::Unreadable));
        }
        let mut attempts_left = ATTEMPTS;
        loop {
            let stat = fstat(&file)?;
            if handles::kind(&stat) != FileType::RegularFile {
                return Err(Errno::INVAL.into());
            }
            let saved = match earlier {
                Some(earlier) => Content::save_again(
                    (&file, &file.metadata()?),
                    earlier,
                    self.store,
                    self.sink,
                    self.reporter,
                )?,
                None => self.save_content(&file)?,
            };
            let later = fstat(&file)?;

            let held_still = Stamp::of(&stat) == Stamp::of(&later);
            attempts_left -= 1;
            if !held_still && attempts_left > 0 {
                continue;
            }
            self.check_settled(parent, Some(&later));
            if !held_still {
                self.warn_of_mixed_copy(path);
            }
            let found = self.found_file(path, (&file, &stat), saved, held_still, None)?;
            return Ok(Found { name: name.into(), ..found });
        }
    }

    pub(crate) fn save_content(&self, file: &File) -> io::Result<(Content, u64)> {
        Content::save(file, &file.metadata()?, self.sink, self.reporter)
    }

    pub(crate) fn warn_of_mixed_copy(&self, path: &TreePath) {
        let mut notes = self.notes.lock();
        notes.warnings.push(mixed_copy(path));
        notes.has_mixed_file = true;
    }

    /// Records a file that has just been read, and returns its [`Found`]. `copy` is set if the bytes came from a copy.
    pub(crate) fn found_file(
        &self,
        path: &TreePath,
        (file, stat): (&File, &Stat),
        (content, size): (Content, u64),
        held_still: bool,
        copy: Option<File>,
    ) -> io::Result<Found> {
        let (meta, stamp) = (handles::meta(stat, attributes::read(file)?), Stamp::of(stat));
        let source = copy.map_or_else(|| Source::Live(path.clone()), |copy| Source::Copy(Arc::new(copy)));
        let mut notes = self.notes.lock();
        notes.read.push((content, source));
        notes.bytes_read += size;
        let is_settled = held_still && self.is_settled(stamp) && !self.mapped.contains(&stamp.inode);
        let file = FoundFile {
            size,
            content,
            stamp,
            is_settled,
            has_other_names: stat.st_nlink > 1,
            device: device_of(stat),
        };
        Ok(Found { name: path.name().into(), meta, what: What::File(file) })
    }
}
