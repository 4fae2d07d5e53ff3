//! Verifies every pack against its hashes, and recovers the readable objects from a damaged pack.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use belay_base::error::Result;
use belay_base::progress::Reporter;
use belay_base::sys::files::sync;
use rayon::prelude::*;

use super::pack::{MAX_FRAME, NewPack, OpenFrame, Pack, PackId, Placed};
use super::transit::remove;
use super::{Hash, Store, at, private_directory};

/// The subdirectory of the store that keeps the damaged packs which a repair has replaced.
pub(super) const SET_ASIDE: &str = "damaged";
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const SECTOR: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Harm {
    Missing,
    /// The pack has lost its tables, or its size differs from the size in the catalog.
    Cut,
    /// This many of the pack's objects do not match their hashes.
    Altered(usize),
    /// The pack's file exists, but the catalog does not list it.
    Stray,
}

#[derive(Debug, PartialEq)]
pub struct DamagedPack {
    id: PackId,
    pub path: PathBuf,
    pub harm: Harm,
}

#[derive(Default)]
pub struct Survey {
    pub packs: usize,
    /// The objects in the packs that are intact.
    whole: HashSet<Hash>,
    pub harmed: Vec<DamagedPack>,
}

impl Survey {
    /// Whether an object can be read. An object that is in no intact pack is read to find out, because it may be newer
    /// than the survey, or lie in the good part of a damaged pack.
    pub fn can_read(&self, store: &Store, hash: Hash) -> bool {
        self.whole.contains(&hash) || store.get(hash).is_ok()
    }
}

impl Store {
    /// Verifies every pack. The caller must hold the locks from [`hold_packs`](Self::hold_packs).
    pub fn survey(&self, reporter: &dyn Reporter) -> Result<Survey> {
        let named: Vec<(i64, u64)> = self.read(|db| {
            let mut query = db.prepare("SELECT id, bytes FROM packs ORDER BY id")?;
            Ok(query.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?)
        })?;
        let (directory, total) = (self.pack_directory(), named.iter().map(|(_, bytes)| bytes).sum());
        let (mut survey, mut done) = (Survey { packs: named.len(), ..Survey::default() }, 0);
        for (id, bytes) in named {
            reporter.step("reading packs", done, Some(total))?;
            done += bytes;
            let path = PackId(id).path(&directory);
            let harm = match Pack::open(&directory, PackId(id)) {
                Ok(pack) if pack.bytes == bytes => match altered(&pack, reporter)? {
                    0 => {
                        survey.whole.extend(pack.objects().map(|(_, object)| object.hash));
                        continue;
                    }
                    count => Harm::Altered(count),
                },
                Err(error) if error.kind() == io::ErrorKind::NotFound => Harm::Missing,
                Err(error) if error.kind() != io::ErrorKind::InvalidData => return Err(at(&path)(error)),
                _ => Harm::Cut,
            };
            survey.harmed.push(DamagedPack { id: PackId(id), path, harm });
        }
        let stray = |id: PackId| DamagedPack { id, path: id.path(&directory), harm: Harm::Stray };
        survey.harmed.extend(self.stray_packs()?.into_iter().map(stray));
        Ok(survey)
    }

    /// What SQLite finds wrong with the catalog.
    pub fn catalog_problems(&self) -> Result<Vec<String>> {
        self.read(|db| {
            let mut query =
                db.prepare("SELECT * FROM pragma_integrity_check(10) WHERE integrity_check != 'ok'")?;
            Ok(query.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
        })
    }

    /// Replaces a damaged pack with a new pack of all its readable objects. Returns where the old file is kept. Like a
    /// merge, this removes no object that a writer could be relying on.
    pub fn salvage(&self, harmed: &DamagedPack, reporter: &dyn Reporter) -> Result<Option<PathBuf>> {
        let (directory, DamagedPack { id, path, harm }) = (self.pack_directory(), harmed);
        let (mut rescued, mut kept) = (None, None);
        if path.exists() {
            rescued = Some(rescue(&directory, *id, reporter).map_err(at(path))?);
            let aside = self.directory.join(SET_ASIDE);
            private_directory(&aside)?;
            let copy = kept.insert(aside.join(path.file_name().unwrap_or_default()));
            remove(copy)?;
            let linked = fs::hard_link(path, &copy).or_else(|_| fs::copy(path, &copy).map(drop));
            linked.and_then(|()| sync(&File::open(&aside)?)).map_err(at(copy))?;
        }
        if *harm == Harm::Stray {
            // Give a stray pack no transit marker. A sweep would then delete it, even if its replacement
            // never reached the catalog.
            self.replace_packs(&[], rescued, |_| Ok(()))?;
            remove(path)?;
        } else {
            self.replace_packs(&[*id], rescued, |_| Ok(()))?;
        }
        self.refresh().map(|_| kept)
    }
}

fn is_intact(object: &Placed, plain: &[u8]) -> bool {
    object.within(plain).is_some_and(|bytes| Hash::of(bytes) == object.hash)
}

fn expanded(pack: &Pack, frame: u32) -> Vec<u8> {
    pack.frame(frame).and_then(|frame| frame.expand()).unwrap_or_default()
}

pub(super) fn altered(pack: &Pack, reporter: &dyn Reporter) -> Result<usize> {
    let count = |(frame, objects): (u32, Vec<Placed>)| {
        let plain = expanded(pack, frame);
        reporter
            .check_cancelled()
            .map(|()| objects.iter().filter(|object| !is_intact(object, &plain)).count())
    };
    pack.by_frame().into_par_iter().map(count).sum()
}

/// Copies whatever can be read from a damaged pack into a new pack. Each object is hashed again, so an altered object
/// gets a hash that nothing refers to, and becomes garbage.
fn rescue(directory: &Path, id: PackId, reporter: &dyn Reporter) -> io::Result<NewPack> {
    let (mut new, mut seen) = (NewPack::create(directory)?, HashSet::new());
    let mut add = |objects: Vec<&[u8]>| {
        reporter.step("salvaging a pack", seen.len() as u64, None)?;
        let mut frame = OpenFrame::default();
        for (hash, bytes) in objects.into_iter().map(|bytes| (Hash::of(bytes), bytes)) {
            if seen.insert(hash) {
                frame.push(hash, bytes);
            }
        }
        if frame.is_empty() {
            Ok(())
        } else {
            frame.close().and_then(|(frame, objects)| new.append(&frame, objects))
        }
    };
    // Find objects both through the tables and through the lengths in each frame, because either may be damaged.
    if let Ok(pack) = Pack::open(directory, id) {
        for (frame, objects) in pack.by_frame() {
            let plain = expanded(&pack, frame);
            add(objects.iter().filter_map(|object| object.within(&plain)).collect())?;
        }
    }
    let file = File::open(id.path(directory))?;
    let (end, mut input, mut position) = (file.metadata()?.len(), BufReader::new(file), 0);
    while position < end {
        input.seek(SeekFrom::Start(position))?;
        position = match input.fill_buf().map(|bytes| (memchr::memmem::find(bytes, &ZSTD_MAGIC), bytes.len()))
        {
            Err(_) => position + SECTOR,
            Ok((None, length)) => position + length.saturating_sub(ZSTD_MAGIC.len()).max(1) as u64,
            Ok((Some(offset @ 1..), _)) => position + offset as u64,
            Ok((Some(0), _)) => {
                let (frame, mut plain) = (zstd::Decoder::with_buffer(&mut input)?.single_frame(), Vec::new());
                let read = frame.take(MAX_FRAME as u64).read_to_end(&mut plain);
                match read.ok().and_then(|_| OpenFrame::split(&plain)) {
                    Some(objects) => add(objects).and_then(|()| input.stream_position())?,
                    None => position + 1,
                }
            }
        };
    }
    new.seal().map(|()| new)
}

#[cfg(test)]
mod tests {
    use belay_base::progress::Silent;

    use super::*;
    use crate::testing::{NO_TABLES, save, scratch_store};
    use crate::tests::{noise, pack_files};
    use crate::{Limits, Sink};

    #[test]
    fn damage_anywhere_in_a_pack_costs_at_most_one_frame() {
        const OBJECTS: u32 = 40;
        // Its frames, its index, its footer, and its end.
        for (from_end, is_cut) in [
            (200_000, false),
            (399_000, false),
            (900, false),
            (20, false),
            (3, false),
            (900, true),
            (30_000, true),
        ] {
            let (directory, store) = scratch_store();
            let hashes = save(&store, |writer| {
                Vec::from_iter((0..OBJECTS).map(|seed| writer.put(&noise(seed, 10_000)).unwrap()))
            });
            let path = pack_files(&store).remove(0);
            let mut bytes = fs::read(&path).unwrap();
            let place = bytes.len() - from_end;
            if is_cut {
                bytes.truncate(place)
            } else {
                bytes[place] ^= 4
            }
            fs::write(&path, &bytes).unwrap();

            let store = Store::open(directory.path(), Limits::default(), &NO_TABLES).unwrap();
            let [harmed] = store.survey(&Silent).unwrap().harmed.try_into().unwrap();
            assert_eq!(fs::read(store.salvage(&harmed, &Silent).unwrap().unwrap()).unwrap(), bytes);
            assert_eq!(store.survey(&Silent).unwrap().harmed, []);
            let lost = hashes.iter().filter(|&&hash| store.get(hash).is_err()).count();
            assert_eq!(
                lost,
                if from_end < 1000 {
                    0
                } else if is_cut {
                    5
                } else {
                    1
                },
                "{from_end}"
            );
        }
    }
}
