//! Validates and rebuilds imported snapshots, so that they are as safe to use as the snapshots that a scan makes.

use std::collections::{HashMap, HashSet};

use belay_base::error::{Error, Result};
use belay_base::path::TreePath;
use belay_base::progress::Reporter;
use belay_store::{Hash, Sink, Store, encode};
use belay_tree::files::MAX_DEPTH;
use belay_tree::snapshot::{Body, CAPABILITIES, Entry, Snapshot};

use crate::attributes::is_saved;

const SET_ID: u32 = 0o6000;
const MAX_NAME: usize = 255;
/// The most paths in a snapshot. A few listings that each refer twice to the next can expand to any number of paths.
const MAX_PATHS: u64 = 50_000_000;

/// How much a directory holds.
#[derive(Clone, Copy, Default)]
struct Extent {
    paths: u64,
    bytes: u64,
    depth: usize,
}

pub struct Sanitizer<'a> {
    store: &'a Store,
    sink: &'a dyn Sink,
    reporter: &'a dyn Reporter,
    /// The length of each object in the archive. A snapshot may refer only to these objects.
    brought: &'a HashMap<Hash, u64>,
    /// The objects that the sanitizer has written.
    pub built: HashSet<Hash>,
    listings: HashMap<Hash, (Body, Extent)>,
    /// A set-user-id bit, a set-group-id bit or capabilities were removed from some file.
    pub has_cleared_bits: bool,
}

impl<'a> Sanitizer<'a> {
    pub fn new(
        store: &'a Store,
        sink: &'a dyn Sink,
        reporter: &'a dyn Reporter,
        brought: &'a HashMap<Hash, u64>,
    ) -> Self {
        Self {
            store,
            sink,
            reporter,
            brought,
            built: HashSet::new(),
            listings: HashMap::new(),
            has_cleared_bits: false,
        }
    }

    /// Returns the hash of the rebuilt snapshot, and the number of bytes that a copy of its files takes.
    pub fn snapshot(&mut self, hash: Hash) -> Result<(Hash, u64)> {
        self.require(hash)?;
        let mut snapshot: Snapshot = self.store.get_value(hash)?;
        let extent = self.entry(&mut snapshot.root, 0)?;
        check(
            matches!(snapshot.root.body, Body::Dir { .. } | Body::LeftOut(_)),
            "a root that is no directory",
        )?;
        check(
            snapshot.left_out.iter().all(|(path, _)| is_clean(path)),
            "a path that leads out of its folder",
        )?;
        let sound = self.sink.put_node(&encode(&snapshot))?;
        self.built.insert(sound);
        Ok((sound, extent.bytes))
    }

    fn entry(&mut self, entry: &mut Entry, depth: usize) -> Result<Extent> {
        let meta = &mut entry.meta;
        self.has_cleared_bits |= meta.xattrs.iter().any(|(name, _)| name == CAPABILITIES);
        meta.xattrs.retain(|(name, _)| is_saved(name) && name != CAPABILITIES);
        check(
            meta.mode <= 0o7777 && meta.uid != u32::MAX && meta.gid != u32::MAX,
            "a mode or an owner that cannot be",
        )?;
        check(meta.mtime.nanoseconds < 1_000_000_000, "a time that cannot be")?;
        match &entry.body {
            Body::File { size, content, link } => {
                self.has_cleared_bits |= meta.mode & SET_ID != 0;
                meta.mode &= !SET_ID;
                check(link.iter().all(is_clean), "a link that leads out of its folder")?;
                self.require(content.hash())?;
                let pieces = content.pieces(self.store, *size)?;
                let total = pieces.iter().try_fold(0_u64, |total, piece| total.checked_add(piece.length));
                check(total == Some(*size), "a file of the wrong size")?;
                let mut bytes = 0;
                for piece in pieces.iter().filter(|piece| piece.hash != Hash::ZERO) {
                    check(self.require(piece.hash)? == piece.length, "a file of the wrong size")?;
                    bytes += piece.length;
                }
                Ok(Extent { bytes, ..Extent::default() })
            }
            &Body::Dir { listing, .. } => {
                check(depth <= MAX_DEPTH, "directories nested too deeply")?;
                let (body, extent) =
                    self.listings.get(&listing).cloned().map_or_else(|| self.listing(listing, depth), Ok)?;
                check(depth + extent.depth <= MAX_DEPTH + 1, "directories nested too deeply")?;
                entry.body = body;
                Ok(extent)
            }
            _ => Ok(Extent::default()),
        }
    }

    fn listing(&mut self, hash: Hash, depth: usize) -> Result<(Body, Extent)> {
        self.reporter.step("checking the archive", self.listings.len() as u64, None)?;
        self.require(hash)?;
        let (mut entries, mut extent) = (self.store.get_value::<Vec<Entry>>(hash)?, Extent::default());
        check(entries.is_sorted_by(|a, b| a.name < b.name), "a directory whose names are not in order")?;
        for entry in &mut entries {
            let path = TreePath::default().join(&entry.name);
            check(
                is_clean(&path) && path.parts().count() == 1 && entry.name.len() <= MAX_NAME,
                "a name that is no file's",
            )?;
            let below = self.entry(entry, depth + 1)?;
            extent = Extent {
                paths: extent.paths + 1 + below.paths,
                bytes: extent.bytes.saturating_add(below.bytes),
                depth: extent.depth.max(below.depth + 1),
            };
            check(extent.paths <= MAX_PATHS, "a folder with too many paths")?;
        }
        let body = Body::directory(&entries, self.sink)?;
        if let Body::Dir { listing, .. } = body {
            self.built.insert(listing);
        }
        self.listings.insert(hash, (body.clone(), extent));
        Ok((body, extent))
    }

    /// Returns the length of an object. Fails if the archive does not have the object.
    fn require(&self, hash: Hash) -> Result<u64> {
        self.brought
            .get(&hash)
            .copied()
            .ok_or_else(|| Error::archive("it has a reference to data that it lacks"))
    }
}

fn is_clean(path: &TreePath) -> bool {
    path.is_clean_below(&TreePath::default())
}

fn check(is_sound: bool, otherwise: &str) -> Result<()> {
    if is_sound { Ok(()) } else { Err(Error::archive(format_args!("it has {otherwise}"))) }
}
