//! Python packages, read from the metadata directly inside any `site-packages`: the system's, a venv's, uv's or pipx's.

use std::cmp::Ordering;
use std::str::FromStr;

use pep440_rs::Version;

use super::{Database, Installed, Manager, Owned, Source, Unreadable, header, version};
use crate::changes::FileChange;

pub(super) struct Python;

impl Manager for Python {
    fn recognize(&self, file: &FileChange, parts: &[&[u8]]) -> Option<Database> {
        let ends = |name: &[u8], end: &str| name.to_ascii_lowercase().ends_with(end.as_bytes());
        let site = parts.iter().rposition(|part| matches!(*part, b"site-packages" | b"dist-packages"))?;
        // Skip conda's `pkgs` cache. conda unpacks its downloads there, and installs them by linking.
        if matches!(&parts[..site], [.., b"pkgs", _] | [.., b"pkgs", _, b"lib", _]) {
            return None;
        }
        let is_metadata = match &parts[site + 1..] {
            [directory, b"METADATA"] => ends(directory, ".dist-info"),
            [directory, b"PKG-INFO"] => ends(directory, ".egg-info"),
            [directory, info, b"PKG-INFO"] => ends(directory, ".egg") && ends(info, "egg-info"),
            [name] => ends(name, ".egg-info"),
            _ => false,
        };
        is_metadata.then(|| Database::at(file, parts.len() - site - 1))?
    }

    fn read(&self, source: &Source) -> Result<Vec<Installed>, Unreadable> {
        let Some(text) = source.text()? else { return Ok(Vec::new()) };
        // If the metadata is empty or incomplete, take the name and version from a name like `name-1.0.dist-info`.
        let entry = source.entry().name().to_string();
        let mut from_entry = entry.rsplit_once('.').map_or("", |(stem, _)| stem).split('-');
        let (name, version) = (
            from_entry.next(),
            from_entry.next().filter(|text| text.starts_with(|c: char| c.is_ascii_digit())),
        );
        let name = header(&text, "Name").or(name).filter(|name| !name.is_empty()).ok_or("it has no name")?;
        let words: Vec<String> =
            name.split(['-', '_', '.']).filter(|word| !word.is_empty()).map(str::to_lowercase).collect();
        Ok(vec![Installed::new(&words.join("-"), header(&text, "Version").or(version).unwrap_or("unknown"))])
    }

    fn claim(&self, source: &Source, _: &Installed, owned: &mut Owned) {
        let entry = source.entry();
        // Each line of RECORD is a path, a hash and a size.
        let record = source.text_or_empty(&entry.join("RECORD"));
        owned.add_files(
            &source.database.location,
            record.lines().filter_map(|line| Some(line.rsplitn(3, ',').nth(2)?.trim_matches('"'))),
        );
        owned.add_files(&entry, source.text_or_empty(&entry.join("installed-files.txt")).lines());
        owned.trees.insert(entry);
    }

    fn compare(&self, old: &str, new: &str) -> Ordering {
        match (Version::from_str(old), Version::from_str(new)) {
            (Ok(old), Ok(new)) => old.cmp(&new),
            _ => version::loose(old, new),
        }
    }
}

impl Source<'_> {
    /// The entry of `site-packages` that holds the metadata, such as `name-1.0.dist-info`.
    fn entry(&self) -> belay_base::path::TreePath {
        let Database { location, path } = self.database;
        path.ancestors().find(|path| path.parent().as_ref() == Some(location)).unwrap_or_else(|| path.clone())
    }
}
