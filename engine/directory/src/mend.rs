//! Rewrites snapshots in a damaged store, marking the paths that cannot be read as lost.

use std::collections::HashMap;

use belay_base::error::{ErrorKind, Result};
use belay_base::path::TreePath;
use belay_store::{Hash, Sink, Store, Survey, encode};
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::{Body, Entry, Meta, Snapshot};

const LOST: Body = Body::LeftOut(LeftOutReason::Lost);

pub struct Mender<'a> {
    store: &'a Store,
    survey: &'a Survey,
    sink: &'a dyn Sink,
    /// For each directory listing that has been mended: its new body, and the lost paths below it.
    done: HashMap<Hash, (Body, Vec<TreePath>)>,
}

impl<'a> Mender<'a> {
    pub fn new(store: &'a Store, survey: &'a Survey, sink: &'a dyn Sink) -> Self {
        Self { store, survey, sink, done: HashMap::new() }
    }

    /// Returns the hash of the mended snapshot, and the paths that were lost from it.
    pub fn snapshot(&mut self, hash: Hash) -> Result<(Hash, Vec<TreePath>)> {
        let nothing = Snapshot {
            root: Entry { name: "".into(), meta: Meta::default(), body: LOST },
            exists: true,
            has_rights: true,
            left_out: Vec::new(),
        };
        let (mut snapshot, lost) = match readable(self.store.get_value::<Snapshot>(hash))? {
            Some(mut snapshot) => self.entry(&mut snapshot.root).map(|lost| (snapshot, lost))?,
            None => (nothing, vec![TreePath::default()]),
        };
        snapshot.left_out.extend(lost.iter().map(|path| (path.clone(), LeftOutReason::Lost)));
        Ok((self.sink.put_node(&encode(&snapshot))?, lost))
    }

    /// Mends `entry` in place. Returns the lost paths, relative to `entry`.
    fn entry(&mut self, entry: &mut Entry) -> Result<Vec<TreePath>> {
        let mended = match entry.body {
            Body::File { content, size, .. } => readable(content.pieces(self.store, size))?
                .filter(|pieces| {
                    pieces
                        .iter()
                        .all(|piece| piece.hash == Hash::ZERO || self.survey.can_read(self.store, piece.hash))
                })
                .map(|_| (entry.body.clone(), Vec::new())),
            Body::Dir { listing, .. } if self.done.contains_key(&listing) => self.done.get(&listing).cloned(),
            Body::Dir { listing, .. } => {
                let mended = readable(entry.children(self.store))?.map(|children| self.directory(children));
                mended.transpose()?.inspect(|mended| _ = self.done.insert(listing, mended.clone()))
            }
            _ => return Ok(Vec::new()),
        };
        let lost;
        (entry.body, lost) = mended.unwrap_or_else(|| (LOST, vec![TreePath::default()]));
        Ok(lost)
    }

    fn directory(&mut self, mut children: Vec<Entry>) -> Result<(Body, Vec<TreePath>)> {
        let mut lost = Vec::new();
        for child in &mut children {
            let place = TreePath::default().join(&child.name);
            lost.extend(self.entry(child)?.iter().map(|path| place.below(path)));
        }
        Ok((Body::directory(&children, self.sink)?, lost))
    }
}

fn readable<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.kind() == ErrorKind::Damaged => Ok(None),
        read => read.map(Some),
    }
}
