//! Stores a file's bytes as objects. A large file is split by content-defined chunking, so an edit stores only the
//! pieces around it. An SQLite database is split into its pages.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};

use belay_base::error::{Error, Result};
use belay_base::progress::Reporter;
use fastcdc::v2020::StreamCDC;
use rayon::prelude::*;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{Hash, Live, Sink, Store, encode};
use crate::sqlite_pages::Layout;

const MIN_PIECE: usize = 16 << 10;
const AVERAGE_PIECE: usize = 64 << 10;
const MAX_PIECE: usize = 256 << 10;
/// How many pieces are hashed and compressed in parallel.
const BATCH: usize = 32;
/// A smaller file is saved anew, whatever it had before.
const MIN_REUSED: u64 = 8 << 20;
/// How many pieces of a file that is only appended to are compared.
const SAMPLES: usize = 16;
const PAGE_BATCH: usize = 512;
/// The most entries in one list of a tree of pages. Changing a page stores one new list at each level.
const LIST_LENGTH: usize = 16;
/// Limits the memory for a file's list of pieces. A database with too many pages is split like any other file.
const MAX_PAGES: u64 = 1 << 24;
const MAX_HEIGHT: u8 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Content {
    Whole(Hash),
    /// The hash of a list of [`Piece`]s.
    Pieces(Hash),
    /// A tree of lists of [`Piece`]s. At height 0 each piece is a page. Above that, each piece
    /// is a list one level lower.
    Pages {
        list: Hash,
        height: u8,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Piece {
    /// [`Hash::ZERO`] for a hole.
    pub hash: Hash,
    pub length: u64,
}

impl Content {
    /// Saves `file` up to the size in `metadata`, so that saving ends even if the file keeps growing. Returns the
    /// content and the number of bytes saved.
    pub fn save(
        mut file: &File,
        metadata: &std::fs::Metadata,
        sink: &dyn Sink,
        reporter: &dyn Reporter,
    ) -> io::Result<(Self, u64)> {
        let size = metadata.len();
        let layout = (size > MIN_PIECE as u64).then(|| Layout::of(file)).flatten();
        if let Some(layout) = layout.filter(|layout| size / layout.page_size < MAX_PAGES / 2) {
            file.rewind()?;
            return Self::save_pages(file.take(size), layout, sink, reporter);
        }
        let has_holes = belay_base::sys::files::TELLS_HOLES
            && metadata.blocks() * 512 < size
            && seek(file, SeekFrom::Hole(0)).is_ok_and(|hole| hole < size);
        file.rewind()?;
        if !has_holes && size <= MAX_PIECE as u64 {
            let mut bytes = Vec::with_capacity(size as usize);
            file.take(size).read_to_end(&mut bytes)?;
            return Ok((Self::Whole(sink.put(&bytes)?), bytes.len() as u64));
        }
        Self::save_after(Vec::new(), (file, size), has_holes, sink, reporter)
    }

    /// Like [`save`](Self::save), for a file whose `earlier` content may be its start. Pieces that are still the same are
    /// only hashed, and neither cut nor compressed. If the file `is_appended` to, only some are even read.
    pub fn save_again(
        (file, metadata): (&File, &std::fs::Metadata),
        (earlier, is_appended): (Self, bool),
        store: &Store,
        sink: &dyn Sink,
        reporter: &dyn Reporter,
    ) -> io::Result<(Self, u64)> {
        let size = metadata.len();
        let is_plain = size >= MIN_REUSED && metadata.blocks() * 512 >= size && Layout::of(file).is_none();
        let pieces =
            (is_plain && matches!(earlier, Self::Pieces(_))).then(|| earlier.pieces(store, 0).ok()).flatten();
        // The last piece was cut by the file's end, and so is not cut the same now.
        let Some(mut pieces) = pieces.and_then(|mut all| all.pop().map(|_| all)) else {
            return Self::save(file, metadata, sink, reporter);
        };
        let starts = Vec::from_iter(
            pieces.iter().scan(0, |end, piece| Some(std::mem::replace(end, *end + piece.length))),
        );
        let is_same = |buffer: &mut Vec<u8>, index: usize| {
            let Piece { hash, length } = pieces[index];
            buffer.resize(length.min(MAX_PIECE as u64) as usize, 0);
            starts[index] + length < size
                && !reporter.is_cancelled()
                && file.read_exact_at(buffer, starts[index]).is_ok()
                && Hash::of(buffer) == hash
        };
        // A log may have been emptied and filled again.
        let mut samples = (0..pieces.len()).rev().step_by(pieces.len() / SAMPLES + 1);
        let is_trusted = is_appended && samples.all(|index| is_same(&mut Vec::new(), index));
        let is_kept = |buffer: &mut Vec<u8>, index: usize| {
            sink.has(pieces[index].hash) && (is_trusted || is_same(buffer, index))
        };
        let differing =
            (0..pieces.len()).into_par_iter().map_init(Vec::new, is_kept).position_first(|is_kept| !is_kept);
        pieces.truncate(differing.unwrap_or(pieces.len()));
        Self::save_after(pieces, (file, size), false, sink, reporter)
    }

    /// Saves the part of the file that follows `pieces`.
    fn save_after(
        mut pieces: Vec<Piece>,
        (mut file, size): (&File, u64),
        has_holes: bool,
        sink: &dyn Sink,
        reporter: &dyn Reporter,
    ) -> io::Result<(Self, u64)> {
        let mut position = pieces.iter().map(|piece| piece.length).sum();
        while position < size {
            let (start, end) = if has_holes { next_data(file, position, size)? } else { (position, size) };
            if start > position {
                pieces.push(Piece { hash: Hash::ZERO, length: start - position });
            }
            file.seek(io::SeekFrom::Start(start))?;
            let mut chunks = StreamCDC::new(file.take(end - start), MIN_PIECE, AVERAGE_PIECE, MAX_PIECE);
            loop {
                reporter.check_cancelled()?;
                let batch = chunks.by_ref().take(BATCH).collect::<Result<Vec<_>, _>>()?;
                let save = |data: &[u8]| Ok(Piece { hash: sink.put(data)?, length: data.len() as u64 });
                pieces.extend(batch.par_iter().map(|chunk| save(&chunk.data)).collect::<Result<Vec<_>>>()?);
                if batch.len() < BATCH {
                    break;
                }
            }
            position = end;
        }
        Ok((Self::Pieces(sink.put_node(&encode(&pieces))?), pieces.iter().map(|piece| piece.length).sum()))
    }

    fn save_pages(
        source: impl Read,
        layout: Layout,
        sink: &dyn Sink,
        reporter: &dyn Reporter,
    ) -> io::Result<(Self, u64)> {
        let mut source = io::BufReader::with_capacity(MAX_PIECE, source);
        let (mut lengths, mut pieces) = (layout.lengths(), Vec::new());
        loop {
            reporter.check_cancelled()?;
            let read = |length| {
                let mut page = Vec::with_capacity(length as usize);
                source.by_ref().take(length).read_to_end(&mut page).map(|_| page)
            };
            let mut batch = lengths.by_ref().take(PAGE_BATCH).map(read).collect::<io::Result<Vec<_>>>()?;
            batch.retain(|page| !page.is_empty());
            let save = |page: &Vec<u8>| Ok(Piece { hash: sink.put_page(page)?, length: page.len() as u64 });
            pieces.extend(batch.par_iter().map(save).collect::<Result<Vec<_>>>()?);
            if batch.len() < PAGE_BATCH {
                break;
            }
        }
        let list_of = |pieces: &[Piece]| {
            let length = pieces.iter().map(|piece| piece.length).sum();
            sink.put_node(&encode(pieces)).map(|hash| Piece { hash, length })
        };
        let mut height = 0;
        while pieces.len() > LIST_LENGTH {
            pieces = pieces.chunks(LIST_LENGTH).map(list_of).collect::<Result<_>>()?;
            height += 1;
        }
        let top = list_of(&pieces)?;
        Ok((Self::Pages { list: top.hash, height }, top.length))
    }

    /// Whether both were split the same way, so that equal bytes give equal hashes. Format 1 split SQLite databases
    /// like any other file, not into pages.
    pub fn is_cut_like(self, other: Self) -> bool {
        matches!(self, Self::Pages { .. }) == matches!(other, Self::Pages { .. })
    }

    pub fn hash(self) -> Hash {
        let (Self::Whole(hash) | Self::Pieces(hash) | Self::Pages { list: hash, .. }) = self;
        hash
    }

    pub fn pieces(self, store: &Store, size: u64) -> Result<Vec<Piece>> {
        match self {
            Self::Whole(hash) => Ok(vec![Piece { hash, length: size }]),
            Self::Pieces(list) => store.get_value(list),
            Self::Pages { list, height } => {
                let mut pieces = page_list(store, list, height)?;
                for level in (0..height).rev() {
                    if pieces.len() as u64 > MAX_PAGES / LIST_LENGTH as u64 {
                        return Err(Error::damaged("a file has too many pages"));
                    }
                    let lists = pieces.iter().map(|list| page_list(store, list.hash, level));
                    pieces = lists.collect::<Result<Vec<_>>>()?.concat();
                }
                Ok(pieces)
            }
        }
    }

    /// The bytes in order, with holes as zeros.
    pub fn chunks(self, store: &Store, size: u64) -> Result<impl Iterator<Item = Result<Vec<u8>>> + Send> {
        Ok(self.pieces(store, size)?.into_iter().flat_map(move |piece| {
            let step = if piece.hash == Hash::ZERO { MAX_PIECE as u64 } else { piece.length.max(1) };
            (0..piece.length).step_by(step as usize).map(move |offset| match piece.hash {
                Hash::ZERO => Ok(vec![0; step.min(piece.length - offset) as usize]),
                hash => store.get(hash),
            })
        }))
    }

    /// Fails unless every byte can be read.
    pub fn verify(self, store: &Store) -> Result<()> {
        let stored = self.pieces(store, 0)?.into_par_iter().filter(|piece| piece.hash != Hash::ZERO);
        stored.try_for_each(|piece| store.get(piece.hash).map(drop))
    }

    pub fn mark(self, store: &Store, live: &mut Live) -> Result<()> {
        match self {
            Self::Pieces(list) if live.enter(list) => {
                self.pieces(store, 0)?.iter().for_each(|piece| live.keep(piece.hash))
            }
            Self::Pages { list, height } if live.enter(list) => {
                for Piece { hash, .. } in page_list(store, list, height)? {
                    let below = height.checked_sub(1).map(|height| Self::Pages { list: hash, height });
                    below.unwrap_or(Self::Whole(hash)).mark(store, live)?;
                }
            }
            _ => live.keep(self.hash()),
        }
        Ok(())
    }
}

/// Reads one list of a tree of pages. Its size is checked, because an imported archive may hold a forged list.
fn page_list(store: &Store, list: Hash, height: u8) -> Result<Vec<Piece>> {
    let pieces: Vec<Piece> = store.get_value(list)?;
    let is_sound = pieces.len() <= LIST_LENGTH && height <= MAX_HEIGHT;
    if is_sound { Ok(pieces) } else { Err(Error::damaged("a list of pages is too long")) }
}

/// The start and end of the next range of data at or after `position`. `(size, size)` if only a hole is left.
pub fn next_data(file: &File, position: u64, size: u64) -> io::Result<(u64, u64)> {
    match seek(file, SeekFrom::Data(position))
        .and_then(|start| Ok((start, seek(file, SeekFrom::Hole(start))?)))
    {
        Ok((start, end)) => Ok((start.min(size), end.min(size))),
        Err(Errno::NXIO) => Ok((size, size)),
        Err(error) => Err(error.into()),
    }
}
