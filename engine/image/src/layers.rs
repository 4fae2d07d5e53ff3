//! Checks an image's layer and stores it uncompressed. The layer's files are only listed here, never unpacked.

use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader, Read, Seek};

use belay_base::error::{Context, Error, ErrorKind, Result, reason};
use belay_history::sandbox::Engine;
use belay_store::Writer;
use sha2::{Digest as _, Sha256};

use crate::blob::{Blob, bad_image};

/// The value of `e_machine` in the ELF header of an x86-64 program.
const X86_64: u16 = 62;

/// A digest of the form `sha256:` and 64 hexadecimal digits, which is safe to use in a path or a URL.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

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
    pub fn of(bytes: &[u8]) -> Self {
        Self::finish(Sha256::new_with_prefix(bytes))
    }

    fn finish(hasher: Sha256) -> Self {
        Self(format!("sha256:{}", hex::encode(hasher.finalize())))
    }

    pub fn as_str(&self) -> &str {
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

/// The size and digests that an image declares for one of its layers.
pub struct Expected<'a> {
    /// The layer's name in messages, such as "layer 2 of 5".
    pub title: String,
    pub size: Option<u64>,
    /// The digest of the bytes as they are received, and the digest of the uncompressed bytes.
    pub digests: [Option<&'a Digest>; 2],
}

pub(crate) fn fetch(engine: &Engine, source: impl Read, expected: &Expected) -> Result<File> {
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

/// Stores a layer that [`fetch`] returned. Also returns whether the layer has programs for other processors only.
pub fn store(engine: &Engine, writer: &Writer, file: &File, title: &str) -> Result<(Blob, bool)> {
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

pub(crate) fn each_entry(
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

/// Decompresses `source`. The format is detected from the first bytes, since names and media types are often wrong.
pub(crate) fn decompress<'a>(mut source: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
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

/// A tar header for an entry that root owns.
pub fn header(kind: tar::EntryType, mode: u32, size: usize) -> tar::Header {
    crate::tar_header::header(kind, mode, size as u64)
}
