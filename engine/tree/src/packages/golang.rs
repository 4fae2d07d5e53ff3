//! Go programs. Go keeps no package database, but each binary that it builds records its own module and version.

use std::cmp::Ordering;
use std::io::Read;

use belay_base::error::Context;
use bstr::ByteSlice;

use super::{Database, Installed, Manager, Owned, Source, Unreadable, version};
use crate::changes::FileChange;
use crate::files::FileKind;

/// A smaller file cannot be a Go program, because Go's runtime alone is larger.
const MIN_PROGRAM_BYTES: u64 = 512 << 10;
const MAX_PROGRAM_BYTES: u64 = 1 << 30;
/// The type and owner of the ELF note that holds Go's build id. The note is in the first pages of the file.
const BUILD_NOTE: &[u8] = b"\x04\0\0\0Go\0\0";
const MAGIC: &[u8] = b"\xff Go buildinf:";
const HEADER: usize = 32;
const HAS_INLINE_STRINGS: u8 = 0x2;
/// How many bytes of the build information to read. The main module is named near the start.
const WANTED: usize = 4096;
const STEP: u64 = 1 << 20;

pub(super) struct Go;

impl Manager for Go {
    fn recognize(&self, file: &FileChange, _: &[&[u8]]) -> Option<Database> {
        let mut nodes = file.old.iter().chain(&file.new);
        nodes
            .any(|node| node.mode & 0o111 != 0 && (MIN_PROGRAM_BYTES..MAX_PROGRAM_BYTES).contains(&node.size))
            .then(|| Database::at(file, 1))?
    }

    fn read(&self, source: &Source) -> Result<Vec<Installed>, Unreadable> {
        let Some(node) =
            source.files.find(&source.database.path, false)?.filter(|node| node.kind == FileKind::File)
        else {
            return Ok(Vec::new());
        };
        let start = source.files.read(&node, 8192)?;
        if !start.starts_with(b"\x7fELF") || !start.contains_str(BUILD_NOTE) {
            return Ok(Vec::new());
        }
        let (mut program, mut window) = (source.files.open(&node)?.take(MAX_PROGRAM_BYTES), Vec::new());
        loop {
            let is_last = program.by_ref().take(STEP).read_to_end(&mut window).doing("read a program")? == 0;
            // Bytes are dropped in multiples of 16, so an aligned offset in the window is also aligned in the file.
            let searched = if is_last { window.len() } else { window.len().saturating_sub(WANTED) / 16 * 16 };
            if let Some(at) = memchr::memmem::find_iter(&window, MAGIC)
                .find(|&at| at < searched && at % 16 == 0 && window.get(at + 14) == Some(&8))
            {
                return main_module(&window[at..]).map(|module| module.into_iter().collect());
            }
            if is_last {
                return Ok(Vec::new());
            }
            window.drain(..searched);
        }
    }

    fn claim(&self, source: &Source, package: &Installed, owned: &mut Owned) {
        // A program built from a working copy is the user's own work, so the diff does not fold it.
        if package.version != "(devel)" {
            owned.files.insert(source.database.path.clone());
        }
    }

    fn compare(&self, old: &str, new: &str) -> Ordering {
        version::semantic(old, new)
    }
}

/// Reads the main module from a program's build information. After the header come Go's version and the module text,
/// each prefixed with its length.
pub(super) fn main_module(info: &[u8]) -> Result<Option<Installed>, Unreadable> {
    if info.get(15).is_none_or(|flags| flags & HAS_INLINE_STRINGS == 0) {
        return Err("it was built by a Go older than 1.18".into());
    }
    let string = |bytes: &'_ [u8]| {
        postcard::take_from_bytes::<usize>(bytes)
            .ok()
            .map(|(length, rest)| (bytes.len() - rest.len(), length))
    };
    let text = || {
        let (prefix, length) = string(info.get(HEADER..)?)?;
        let rest = info.get(HEADER + prefix..)?.get(length..)?;
        let (prefix, length) = string(rest)?;
        // The module text has a 16-byte marker at each end.
        rest.get(prefix + 16..prefix.saturating_add(length).min(rest.len()))
    };
    let text = text().unwrap_or_default().to_str_lossy();
    let field =
        |key: &str, index| text.lines().find_map(|line| line.strip_prefix(key)?.split('\t').nth(index));
    Ok(field("path\t", 0).zip(field("mod\t", 1)).map(|(name, version)| Installed::new(name, version)))
}
