//! Checks a layer and stores it, uncompressed. Its files are only listed here, and never unpacked.

use std::fs::File;
use std::io::{
    BufRead, BufReader, Read, Seek, {self},
};

use belay_base::error::{Context, Error, ErrorKind, Result, reason};
use belay_store::Writer;
use sha2::{Digest as _, Sha256};

use super::{Blob, bad_image};
use crate::engine::Engine;

/// `e_machine` in an ELF header.
const X86_64: u16 = 62;

/// `sha256:` and 64 hexadecimal digits, and so safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Digest(String);

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_hash = |hex: &str| hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit());
        match text.strip_prefix("sha256:") {
            Some(hex) if is_hash(hex) => Ok(Self(text.to_ascii_lowercase())),
            _ => Err(format!("{text:?} is not a SHA-256 digest")),
        }
    }
}

impl Digest {
    pub(super) fn of(bytes: &[u8]) -> Self {
        Self::finish(Sha256::new_with_prefix(bytes))
    }

    fn finish(hasher: Sha256) -> Self {
        Self(format!("sha256:{}", hex::encode(hasher.finalize())))
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

/// Hashes what is read through it, and reports progress.
struct Hashing<R, F> {
    source: R,
    hasher: Sha256,
    done: u64,
    progress: F,
}

impl<R: Read, F: Fn(u64) -> Result<()>> Read for Hashing<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.hasher.update(&buffer[..length]);
        self.done += length as u64;
        (self.progress)(self.done)?;
        Ok(length)
    }
}

/// What an image says of one of its layers.
pub(super) struct Expected<'a> {
    /// Such as "layer 2 of 5".
    pub(super) title: String,
    pub(super) size: Option<u64>,
    /// Of the bytes as they come, and once they are uncompressed.
    pub(super) digests: [Option<&'a Digest>; 2],
}

pub(super) fn fetch(engine: &Engine, source: impl Read, expected: &Expected) -> Result<File> {
    let Expected { title, size, digests } = expected;
    let activity = format!("reading {title}");
    let progress = |done| engine.reporter.step(&activity, done, *size);
    let mut raw =
        Hashing { source: source.take(size.unwrap_or(u64::MAX)), hasher: Sha256::new(), done: 0, progress };
    let room = engine.store.room()?;
    let mut file = engine.store.scratch_file()?;
    let plain = decompress(BufReader::with_capacity(1 << 20, &mut raw)).and_then(|source| {
        let mut plain =
            Hashing { source: source.take(room), hasher: Sha256::new(), done: 0, progress: |_| Ok(()) };
        io::copy(&mut BufReader::with_capacity(1 << 20, &mut plain), &mut file)
            .map(|size| (size, plain.hasher))
    });
    let plain = match plain.map_err(io::Error::downcast::<Error>) {
        Ok((size, _)) if size == room => {
            let message = format!("{title} does not fit on the store's disk");
            return Err(
                Error::new(ErrorKind::StoreFull, message).with_hint("make room, or lower store.min_free")
            );
        }
        Ok((_, hasher)) => Ok(Digest::finish(hasher)),
        Err(Ok(ours)) => return Err(ours),
        Err(Err(error)) => Err(reason(&error)),
    };
    io::copy(&mut raw, &mut io::sink()).doing(format_args!("read {title}"))?;
    let differs =
        |expected: Option<&Digest>, found: &Digest| expected.is_some_and(|expected| expected != found);
    let (raw, damaged) =
        (Digest::finish(raw.hasher), |why: &str| Err(bad_image(format!("{title} is damaged: {why}"))));
    match plain {
        _ if differs(digests[0], &raw) => damaged("it does not match its digest"),
        Ok(plain) if differs(digests[1], &plain) => damaged("it does not match its digest"),
        Ok(_) => Ok(file),
        Err(why) => damaged(&why),
    }
}

/// Stores a layer that [`fetch`] has brought. Also says whether it has programs, and only for other processors.
pub(super) fn store(engine: &Engine, writer: &Writer, file: &File, title: &str) -> Result<(Blob, bool)> {
    let (mut native, mut foreign) = (false, false);
    each_entry(file, |entry| {
        let mut start = [0; 20];
        if entry.header().mode()? & 0o111 != 0
            && entry.read_exact(&mut start).is_ok()
            && start.starts_with(b"\x7fELF")
        {
            *(if u16::from_le_bytes([start[18], start[19]]) == X86_64 {
                &mut native
            } else {
                &mut foreign
            }) = true;
        }
        Ok(())
    })
    .map_err(|error| {
        bad_image(format!("{title} is not a whole tar archive: {}", reason(&error).escape_debug()))
    })?;
    engine.reporter.step(&format!("storing {title}"), 0, None)?;
    Ok((Blob::save(file, writer, &*engine.reporter).doing("store the image")?, foreign && !native))
}

pub(super) fn each_entry(
    mut file: &File,
    mut visit: impl FnMut(&mut tar::Entry<&File>) -> io::Result<()>,
) -> io::Result<()> {
    file.rewind()?;
    let size = file.metadata()?.len();
    tar::Archive::new(file).entries_with_seek()?.try_for_each(|entry| {
        let mut entry = entry?;
        match entry.raw_file_position().saturating_add(entry.size()) {
            end if end > size && !entry.header().entry_type().is_gnu_sparse() => {
                Err(io::Error::other("it is cut short"))
            }
            _ => visit(&mut entry),
        }
    })
}

/// By its first bytes, since names and media types are often wrong.
pub(super) fn decompress<'a>(mut source: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    source.by_ref().take(4).read_to_end(&mut start)?;
    let whole = io::Cursor::new(start.clone()).chain(source);
    Ok(match start[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd] => Box::new(zstd::Decoder::with_buffer(whole)?),
        [0xfd, b'7', b'z', b'X'] => Box::new(liblzma::bufread::XzDecoder::new(whole)),
        _ => Box::new(whole),
    })
}

/// For something of root's.
pub(super) fn header(kind: tar::EntryType, mode: u32, size: usize) -> tar::Header {
    crate::transfer::header(kind, mode, size as u64)
}
