//! A file's bytes as objects. Large files are cut by content, so an edit stores only the pieces around it.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;

use fastcdc::v2020::StreamCDC;
use rayon::prelude::*;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{Hash, Live, Sink, Store, encode};
use crate::error::Result;
use crate::report::Reporter;

const MIN_PIECE: usize = 16 << 10;
const AVERAGE_PIECE: usize = 64 << 10;
const MAX_PIECE: usize = 256 << 10;
/// Pieces that are hashed and compressed side by side.
const BATCH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Content {
    Whole(Hash),
    /// Names a list of [`Piece`]s.
    Pieces(Hash),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Piece {
    /// [`Hash::ZERO`] for a hole.
    pub(crate) hash: Hash,
    pub(crate) length: u64,
}

impl Content {
    /// Saves as much of `file` as `metadata` says it has, so that a growing file ends. Returns that size.
    pub(crate) fn save(
        mut file: &File,
        metadata: &std::fs::Metadata,
        sink: &dyn Sink,
        reporter: &dyn Reporter,
    ) -> io::Result<(Self, u64)> {
        let size = metadata.len();
        let has_holes =
            metadata.blocks() * 512 < size && seek(file, SeekFrom::Hole(0)).is_ok_and(|hole| hole < size);
        file.rewind()?;
        if !has_holes && size <= MAX_PIECE as u64 {
            let mut bytes = Vec::with_capacity(size as usize);
            file.take(size).read_to_end(&mut bytes)?;
            return Ok((Self::Whole(sink.put(&bytes)?), bytes.len() as u64));
        }
        let mut pieces = Vec::new();
        let mut position = 0;
        while position < size {
            let (start, end) = if has_holes { next_data(file, position, size)? } else { (0, size) };
            if start > position {
                pieces.push(Piece { hash: Hash::ZERO, length: start - position });
            }
            file.seek(io::SeekFrom::Start(start))?;
            let mut chunks = StreamCDC::new(file.take(end - start), MIN_PIECE, AVERAGE_PIECE, MAX_PIECE);
            loop {
                reporter.go_on()?;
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

    pub(crate) fn hash(self) -> Hash {
        let (Self::Whole(hash) | Self::Pieces(hash)) = self;
        hash
    }

    pub(crate) fn pieces(self, store: &Store, size: u64) -> Result<Vec<Piece>> {
        match self {
            Self::Whole(hash) => Ok(vec![Piece { hash, length: size }]),
            Self::Pieces(list) => store.get_value(list),
        }
    }

    /// The bytes in order, with holes as zeros.
    pub(crate) fn chunks(
        self,
        store: &Store,
        size: u64,
    ) -> Result<impl Iterator<Item = Result<Vec<u8>>> + Send> {
        Ok(self.pieces(store, size)?.into_iter().flat_map(move |piece| {
            let step = if piece.hash == Hash::ZERO { MAX_PIECE as u64 } else { piece.length.max(1) };
            (0..piece.length).step_by(step as usize).map(move |offset| match piece.hash {
                Hash::ZERO => Ok(vec![0; step.min(piece.length - offset) as usize]),
                hash => store.get(hash),
            })
        }))
    }

    /// Fails unless every byte can be read.
    pub(crate) fn verify(self, store: &Store) -> Result<()> {
        let stored = self.pieces(store, 0)?.into_par_iter().filter(|piece| piece.hash != Hash::ZERO);
        stored.try_for_each(|piece| store.get(piece.hash).map(drop))
    }

    pub(crate) fn mark(self, store: &Store, live: &mut Live) -> Result<()> {
        match self {
            Self::Pieces(list) if live.enter(list) => {
                self.pieces(store, 0)?.iter().for_each(|piece| live.keep(piece.hash))
            }
            _ => live.keep(self.hash()),
        }
        Ok(())
    }
}

/// The next run of data at or after `position`, as offsets. Empty, at `size`, if only a hole is left.
pub(crate) fn next_data(file: &File, position: u64, size: u64) -> io::Result<(u64, u64)> {
    match seek(file, SeekFrom::Data(position))
        .and_then(|start| Ok((start, seek(file, SeekFrom::Hole(start))?)))
    {
        Ok((start, end)) => Ok((start.min(size), end.min(size))),
        Err(Errno::NXIO) => Ok((size, size)),
        Err(error) => Err(error.into()),
    }
}
