//! pacman's `local` directory, with a `desc` file for each package.

use std::cmp::Ordering;

use super::{Database, Installed, Manager, Owned, Source, Unreadable, stanzas, version};
use crate::changes::FileChange;

pub(super) struct Pacman;

/// The lines under `%KEY%`.
fn section<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    stanzas(text)
        .map(str::lines)
        .find_map(|mut lines| (lines.next() == Some(key)).then_some(lines))
        .into_iter()
        .flatten()
}

impl Manager for Pacman {
    fn recognize(&self, file: &FileChange, parts: &[&[u8]]) -> Option<Database> {
        matches!(parts, [.., b"var", b"lib", b"pacman", b"local", _, b"desc"])
            .then(|| Database::at(file, 6))?
    }

    fn read(&self, source: &Source) -> Result<Vec<Installed>, Unreadable> {
        let Some(text) = source.text()? else { return Ok(Vec::new()) };
        let field = |key| section(&text, key).next().ok_or("it lacks a name or a version");
        Ok(vec![Installed::new(field("%NAME%")?, field("%VERSION%")?)])
    }

    fn claim(&self, source: &Source, _: &Installed, owned: &mut Owned) {
        let entry = source.database.path.parent().unwrap_or_default();
        owned.add_files(
            &source.database.location,
            section(&source.text_or_empty(&entry.join("files")), "%FILES%"),
        );
        owned.trees.insert(entry);
    }

    fn compare(&self, old: &str, new: &str) -> Ordering {
        version::pacman(old, new)
    }
}
