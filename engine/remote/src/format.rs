//! The bytes of an archive.
//!
//! ```text
//! magic     "belay archive 2\n"
//! records   one zstd stream of: kind u8, length u32 little-endian, that many bytes
//! checksum  BLAKE3 of all before it
//! ```

use std::fs::File;
use std::io;
use std::io::{BufReader, BufWriter, Read, Seek, Write};

use belay_base::error::{Context, Error, ErrorKind, Result, reason};
use belay_base::progress::Reporter;
use belay_catalog::archive::Version;
use belay_store::MAX_OBJECT;

use crate::records::{Kind, Record};

const FAMILY: &[u8] = b"belay archive ";
const MAGIC_LENGTH: usize = 16;
const CHECKSUM: u64 = 32;
const MAX_TEXT: usize = 32 << 20;
const PIECE: u64 = 8 << 20;

pub(crate) struct Encoder<'a>(zstd::Encoder<'static, Hashing<'a>>);

struct Hashing<'a>(BufWriter<&'a File>, blake3::Hasher);

impl Write for Hashing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.update(bytes);
        self.0.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

const WRITING: &str = "write the archive";

impl<'a> Encoder<'a> {
    pub(crate) fn new(file: &'a File, version: Version) -> Result<Self> {
        let mut output = Hashing(BufWriter::with_capacity(256 << 10, file), blake3::Hasher::new());
        output.write_all(magic(version)).and_then(|()| zstd::Encoder::new(output, 1)).map(Self).doing(WRITING)
    }

    pub(crate) fn bytes(&mut self, kind: Kind, bytes: &[u8]) -> Result<()> {
        [&[kind as u8][..], &(bytes.len() as u32).to_le_bytes(), bytes]
            .into_iter()
            .try_for_each(|part| self.0.write_all(part))
            .doing(WRITING)
    }

    /// Returns the checksum.
    pub(crate) fn finish(self) -> Result<blake3::Hash> {
        let Hashing(mut output, hasher) = self.0.finish().doing(WRITING)?;
        output.write_all(hasher.finalize().as_bytes()).and_then(|()| output.flush()).doing(WRITING)?;
        Ok(hasher.finalize())
    }
}

fn magic(version: Version) -> &'static [u8; MAGIC_LENGTH] {
    match version {
        Version::One => b"belay archive 1\n",
        Version::Two => b"belay archive 2\n",
    }
}

/// Reads all of `file` to verify its checksum. Returns the checksum and the format version.
pub(crate) fn verify(mut file: &File, reporter: &dyn Reporter) -> Result<(blake3::Hash, Version)> {
    let (mut magic, mut sum) = ([0; MAGIC_LENGTH], [0; CHECKSUM as usize]);
    let version = match file.read_exact(&mut magic) {
        Ok(())
            if let Some(known) =
                [Version::One, Version::Two].into_iter().find(|own| *self::magic(*own) == magic) =>
        {
            known
        }
        Ok(()) if magic.starts_with(FAMILY) => {
            return Err(
                Error::new(ErrorKind::NewerStore, "a newer belay wrote it").with_hint("upgrade belay")
            );
        }
        _ => {
            return Err(
                Error::archive("it is not one of belay's archives").with_hint("`belay export` makes one")
            );
        }
    };
    let total = file.metadata().map_err(unreadable)?.len().saturating_sub(CHECKSUM + MAGIC_LENGTH as u64);
    let mut hasher = blake3::Hasher::new();
    hasher.update(&magic);
    for done in (0..total).step_by(PIECE as usize) {
        reporter.step("checking the archive", done, Some(total))?;
        hasher.update_reader(file.take(PIECE.min(total - done))).map_err(unreadable)?;
    }
    let is_whole = file.read_exact(&mut sum).is_ok() && hasher.finalize() == sum;
    if is_whole {
        Ok((hasher.finalize(), version))
    } else {
        Err(Error::archive("its checksum is wrong: it was cut short or changed"))
    }
}

pub(crate) struct Decoder<'a> {
    input: zstd::Decoder<'static, BufReader<&'a File>>,
    last: Kind,
    /// How many more bytes the records other than objects may take.
    budget: u64,
}

impl<'a> Decoder<'a> {
    /// Starts reading at the first record. The records other than objects may take `budget` bytes in total.
    pub(crate) fn new(mut file: &'a File, budget: u64) -> Result<Self> {
        let input =
            file.seek(io::SeekFrom::Start(MAGIC_LENGTH as u64)).and_then(|_| zstd::Decoder::new(file));
        Ok(Self { input: input.map_err(unreadable)?.single_frame(), last: Kind::Header, budget })
    }

    fn read(&mut self) -> Result<Option<Record>> {
        let (mut code, mut length) = ([0], [0; 4]);
        if self.input.read(&mut code).map_err(unreadable)? == 0 {
            return Ok(None);
        }
        self.input.read_exact(&mut length).map_err(unreadable)?;
        let kind = [Kind::Header, Kind::Row, Kind::Span, Kind::Object]
            .into_iter()
            .find(|kind| [*kind as u8] == code);
        self.last = kind
            .filter(|kind| *kind >= self.last)
            .ok_or_else(|| Error::archive("a record is out of place"))?;
        let length = u64::from(u32::from_le_bytes(length));
        let (most, cost) = if self.last == Kind::Object { (MAX_OBJECT, 0) } else { (MAX_TEXT, length) };
        let left = self.budget.checked_sub(cost).filter(|_| length <= most as u64);
        self.budget = left.ok_or_else(|| Error::archive("its records are too large for this store"))?;
        let mut bytes = Vec::with_capacity(length.min(PIECE) as usize);
        match self.input.by_ref().take(length).read_to_end(&mut bytes).map_err(unreadable)? as u64 == length {
            true => Ok(Some(Record { kind: self.last, bytes })),
            false => Err(Error::archive("a record is cut short")),
        }
    }
}

impl Iterator for Decoder<'_> {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

fn unreadable(error: io::Error) -> Error {
    Error::archive(format_args!("it cannot be read: {}", reason(&error)))
}
