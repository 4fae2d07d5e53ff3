//! Homebrew's `Cellar` and `Caskroom`, where the path gives the name and the version.

use std::cmp::Ordering;

use super::{Database, Installed, Manager, Owned, Source, Unreadable, version};
use crate::changes::FileChange;

pub(super) struct Homebrew;

impl Manager for Homebrew {
    /// The directory of one installed version serves as the database.
    fn recognize(&self, file: &FileChange, parts: &[&[u8]]) -> Option<Database> {
        let room = parts.iter().position(|part| matches!(*part, b"Cellar" | b"Caskroom"))?;
        let below = match &parts[room..] {
            [b"Cellar", _, _, b"INSTALL_RECEIPT.json"] => 1,
            [b"Caskroom", _, version, below @ ..] if !below.is_empty() && !version.starts_with(b".") => {
                below.len()
            }
            _ => return None,
        };
        Some(Database {
            path: file.path.ancestors().nth(below)?,
            location: file.path.ancestors().nth(below + 3)?,
        })
    }

    fn read(&self, source: &Source) -> Result<Vec<Installed>, Unreadable> {
        let path = &source.database.path;
        let name = path.parent().unwrap_or_default().name().to_string();
        Ok(source
            .files
            .find(path, false)?
            .map(|_| Installed::new(&name, &path.name().to_string()))
            .into_iter()
            .collect())
    }

    fn claim(&self, source: &Source, package: &Installed, owned: &mut Owned) {
        owned.trees.insert(source.database.path.clone());
        owned.add_files(&source.database.location.join("opt"), [package.name.as_str()]);
    }

    fn compare(&self, old: &str, new: &str) -> Ordering {
        version::homebrew(old, new)
    }
}
