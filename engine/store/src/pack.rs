//! The pack file: compressed frames of objects, followed by tables that locate each object.
//! docs/store-format.md describes the layout.
//!
//! Each frame also ends with the lengths of its objects. Only [`salvage`](super::salvage) reads those, because a
//! damaged pack may have lost its tables.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use belay_base::fault;
use belay_base::names::random;
use belay_base::sys::files::sync;
use zstd::bulk::{Compressor, Decompressor};

use super::Hash;
use super::mapping::Mapping;
use super::transit::Transit;

const MAGIC: &[u8; 8] = b"belaypk1";
const FOOTER: u64 = 24;
const TABLE_ROW: usize = 16;
const INDEX_ROW: usize = 44;
/// The largest size of a frame, which is more than any directory listing or list of pieces needs. It limits how much
/// memory a damaged table can make belay allocate.
pub const MAX_FRAME: usize = 1 << 30;

thread_local! {
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::new(Compressor::new(1).unwrap_or_default());
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PackId(pub(super) i64);

impl PackId {
    pub(super) fn path(self, directory: &Path) -> PathBuf {
        directory.join(format!("{:016x}.pack", self.0))
    }
}

/// Where an object lies within its frame.
#[derive(Clone, Copy)]
pub(super) struct Placed {
    pub(super) hash: Hash,
    pub(super) offset: u32,
    pub(super) length: u32,
}

impl Placed {
    pub(super) fn within<'a>(&self, plain: &'a [u8]) -> Option<&'a [u8]> {
        plain.get(self.offset as usize..)?.get(..self.length as usize)
    }
}

/// A frame that is still being filled with objects, and is not yet compressed.
#[derive(Default)]
pub(super) struct OpenFrame {
    plain: Vec<u8>,
    objects: Vec<Placed>,
}

impl OpenFrame {
    pub(super) fn push(&mut self, hash: Hash, bytes: &[u8]) {
        self.objects.push(Placed { hash, offset: self.plain.len() as u32, length: bytes.len() as u32 });
        self.plain.extend_from_slice(bytes);
    }

    pub(super) fn len(&self) -> usize {
        self.plain.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.objects.is_empty()
    }

    /// Splits the decompressed bytes of a frame into its objects, using the lengths at the frame's end.
    pub(super) fn split(plain: &[u8]) -> Option<Vec<&[u8]>> {
        let (rest, count) = plain.split_last_chunk()?;
        let (mut objects, lengths) =
            rest.split_at(rest.len().checked_sub(u32::from_le_bytes(*count) as usize * 4)?);
        let take = |length: &[u8; 4]| objects.split_off(..u32::from_le_bytes(*length) as usize);
        lengths.as_chunks().0.iter().map(take).collect()
    }

    pub(super) fn close(mut self) -> io::Result<(Frame, Vec<Placed>)> {
        let lengths = self.objects.iter().map(|object| object.length).chain([self.objects.len() as u32]);
        self.plain.extend(lengths.flat_map(u32::to_le_bytes));
        if self.plain.len() > MAX_FRAME {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let stored = COMPRESSOR.with_borrow_mut(|zstd| zstd.compress(&self.plain))?;
        Ok((Frame { stored, plain_length: self.plain.len() as u32 }, self.objects))
    }
}

pub(super) struct Frame {
    stored: Vec<u8>,
    plain_length: u32,
}

impl Frame {
    /// The size of a pack that holds only this frame, including the tables and the footer.
    pub(super) fn bytes_in_pack(&self, objects: usize) -> u64 {
        (self.stored.len() + TABLE_ROW + objects * INDEX_ROW) as u64 + FOOTER
    }

    pub(super) fn expand(&self) -> io::Result<Vec<u8>> {
        DECOMPRESSOR.with_borrow_mut(|zstd| {
            zstd.decompress(&self.stored, (self.plain_length as usize).min(MAX_FRAME))
        })
    }
}

pub(super) struct Pack {
    pub(super) id: PackId,
    pub(super) bytes: u64,
    inode: u64,
    file: File,
    tables: Mapping,
    frames: usize,
}

impl Pack {
    pub(super) fn open(directory: &Path, id: PackId) -> io::Result<Self> {
        let file = File::open(id.path(directory))?;
        let (bytes, inode) = file.metadata().map(|found| (found.len(), found.ino()))?;
        let mut footer = [0; FOOTER as usize];
        file.read_exact_at(&mut footer, bytes.checked_sub(FOOTER).ok_or(io::ErrorKind::InvalidData)?)?;
        let (frames, objects) =
            (u64::from_le_bytes(field(&footer, 0)), u64::from_le_bytes(field(&footer, 8)));
        let length =
            frames.saturating_mul(TABLE_ROW as u64).saturating_add(objects.saturating_mul(INDEX_ROW as u64));
        let start = (bytes - FOOTER).checked_sub(length).filter(|_| footer.ends_with(MAGIC));
        let tables = Mapping::new(&file, start.ok_or(io::ErrorKind::InvalidData)?, length as usize)?;
        Ok(Self { id, bytes, inode, file, tables, frames: frames as usize })
    }

    /// False if the pack's file has been deleted, truncated or replaced since it was opened.
    pub(super) fn is_in(&self, directory: &Path) -> bool {
        let found = self.id.path(directory).metadata();
        found.is_ok_and(|found| (found.ino(), found.len()) == (self.inode, self.bytes))
    }

    pub(super) fn find(&self, hash: &Hash) -> Option<(u32, Placed)> {
        let index = self.index();
        // Hashes are uniformly distributed, so the row is almost always within a few standard deviations of this guess.
        let guess = ((u128::from(hash.prefix()) * index.len() as u128) >> 64) as usize;
        let reach = 2 * index.len().isqrt() + 1;
        let near = &index[guess.saturating_sub(reach)..(guess + reach).min(index.len())];
        let key = |row: &[u8; INDEX_ROW]| Hash(field(row, 0));
        let rows = if key(near.first()?) <= *hash && *hash <= key(near.last()?) { near } else { index };
        rows.binary_search_by_key(hash, key).ok().map(|found| read_row(&rows[found]))
    }

    /// Every object, with the number of its frame.
    pub(super) fn objects(&self) -> impl Iterator<Item = (u32, Placed)> {
        self.index().iter().map(read_row)
    }

    /// The objects grouped by frame number. Frames without objects are left out.
    pub(super) fn by_frame(&self) -> BTreeMap<u32, Vec<Placed>> {
        let mut frames = BTreeMap::<u32, Vec<Placed>>::new();
        self.objects().for_each(|(frame, object)| frames.entry(frame).or_default().push(object));
        frames
    }

    /// The disk space that an object takes: its share of its compressed frame, plus its row in the index.
    pub(super) fn stored_share(&self, frame: u32, object: &Placed) -> u64 {
        let length =
            |at| self.table_row(frame).map_or(0, |row| u64::from(u32::from_le_bytes(field(row, at))));
        u64::from(object.length) * length(8) / length(12).max(1) + INDEX_ROW as u64
    }

    fn table_row(&self, frame: u32) -> Option<&[u8; TABLE_ROW]> {
        self.tables[..self.frames * TABLE_ROW].as_chunks().0.get(frame as usize)
    }

    pub(super) fn frame(&self, number: u32) -> io::Result<Frame> {
        let row = self.table_row(number).ok_or(io::ErrorKind::InvalidData)?;
        let mut stored = vec![0; u64::from(u32::from_le_bytes(field(row, 8))).min(self.bytes) as usize];
        self.file.read_exact_at(&mut stored, u64::from_le_bytes(field(row, 0)))?;
        Ok(Frame { stored, plain_length: u32::from_le_bytes(field(row, 12)) })
    }

    fn index(&self) -> &[[u8; INDEX_ROW]] {
        self.tables[self.frames * TABLE_ROW..].as_chunks().0
    }
}

fn read_row(row: &[u8; INDEX_ROW]) -> (u32, Placed) {
    let number = |at| u32::from_le_bytes(field(row, at));
    (number(32), Placed { hash: Hash(field(row, 0)), offset: number(36), length: number(40) })
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

/// A pack being written.
pub(super) struct NewPack {
    pub(super) id: PackId,
    path: PathBuf,
    file: BufWriter<File>,
    written: u64,
    table: Vec<u8>,
    index: Vec<(u32, Placed)>,
    /// The pack's marker file, until [`keep`](Self::keep) takes it. While it is here, dropping
    /// the pack deletes the file.
    transit: Option<Transit>,
}

impl NewPack {
    pub(super) fn create(directory: &Path) -> io::Result<Self> {
        let id = PackId(i64::from_le_bytes(random()) & i64::MAX);
        let (path, transit) = (id.path(directory), Some(Transit::begin(directory, id)?));
        fault::point("pack.create")?;
        let file = BufWriter::with_capacity(256 << 10, File::create_new(&path)?);
        Ok(Self { id, path, file, written: 0, table: Vec::new(), index: Vec::new(), transit })
    }

    pub(super) fn append(&mut self, frame: &Frame, objects: Vec<Placed>) -> io::Result<()> {
        let number = (self.table.len() / TABLE_ROW) as u32;
        fault::point("pack.append")?;
        self.file.write_all(&frame.stored)?;
        self.table.extend(self.written.to_le_bytes());
        self.table.extend((frame.stored.len() as u32).to_le_bytes());
        self.table.extend(frame.plain_length.to_le_bytes());
        self.index.extend(objects.into_iter().map(|object| (number, object)));
        self.written += frame.stored.len() as u64;
        Ok(())
    }

    /// The size of the file if it were sealed now.
    pub(super) fn bytes(&self) -> u64 {
        self.written + (self.table.len() + self.index.len() * INDEX_ROW) as u64 + FOOTER
    }

    /// Writes the tables, then syncs the file and its directory.
    pub(super) fn seal(&mut self) -> io::Result<()> {
        self.index.sort_unstable_by_key(|(_, object)| object.hash);
        fault::point("pack.tables")?;
        self.file.write_all(&self.table)?;
        for (frame, object) in &self.index {
            self.file.write_all(&object.hash.0)?;
            self.file
                .write_all([*frame, object.offset, object.length].map(u32::to_le_bytes).as_flattened())?;
        }
        let counts =
            [self.table.len() / TABLE_ROW, self.index.len()].map(|count| (count as u64).to_le_bytes());
        self.file.write_all(counts.as_flattened())?;
        self.file.write_all(MAGIC)?;
        self.file.flush()?;
        fault::point("pack.sync")?;
        belay_base::sys::files::sync_data(self.file.get_ref())?;
        fault::point("pack.sync_name")?;
        self.path.parent().map_or(Ok(()), |directory| sync(&File::open(directory)?))
    }

    /// Stops a drop from deleting the pack. After this call the catalog may list the pack, so only
    /// [`Store::sweep`](super::Store::sweep) can tell whether deleting it is safe.
    pub(super) fn keep(&mut self) -> Option<Transit> {
        self.transit.take()
    }
}

impl Drop for NewPack {
    fn drop(&mut self) {
        self.transit.iter().filter(|_| fs::remove_file(&self.path).is_ok()).for_each(Transit::end);
    }
}
