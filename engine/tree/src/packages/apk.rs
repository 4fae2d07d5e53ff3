//! Alpine's `installed` file: stanzas of one-letter fields.

use std::cmp::Ordering;

use super::{Database, Installed, Manager, Owned, Source, Unreadable, stanzas, version};
use crate::changes::FileChange;

pub(super) struct Apk;

impl Manager for Apk {
    fn recognize(&self, file: &FileChange, parts: &[&[u8]]) -> Option<Database> {
        match parts {
            [.., b"usr" | b"var", b"lib", b"apk", b"db", b"installed"] => Database::at(file, 5),
            [.., b"lib", b"apk", b"db", b"installed"] => Database::at(file, 4),
            _ => None,
        }
    }

    fn read(&self, source: &Source) -> Result<Vec<Installed>, Unreadable> {
        let package = |stanza: &str| {
            let (mut package, mut directory) = (Installed::default(), "");
            for (key, value) in stanza.lines().filter_map(|line| line.split_once(':')) {
                match key {
                    "P" => value.clone_into(&mut package.name),
                    "V" => value.clone_into(&mut package.version),
                    "F" => directory = value,
                    "R" => package.files.push(format!("{directory}/{value}")),
                    _ => {}
                }
            }
            if package.name.is_empty() { Err("an entry has no name".into()) } else { Ok(package) }
        };
        stanzas(&source.text()?.unwrap_or_default()).map(package).collect()
    }

    fn claim(&self, source: &Source, _: &Installed, owned: &mut Owned) {
        owned.trees.extend(source.database.path.parent());
    }

    fn compare(&self, old: &str, new: &str) -> Ordering {
        version::alpine(old, new)
    }
}
