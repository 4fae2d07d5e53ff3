//! An environment's `conda-meta`, with a JSON record for each package.

use std::cmp::Ordering;

use super::{Database, Installed, Manager, Owned, Source, Unreadable, parse_json, version};
use crate::changes::FileChange;

pub(super) struct Conda;

impl Manager for Conda {
    fn recognize(&self, file: &FileChange, parts: &[&[u8]]) -> Option<Database> {
        matches!(parts, [.., b"conda-meta", name] if name.ends_with(b".json"))
            .then(|| Database::at(file, 2))?
    }

    fn read(&self, source: &Source) -> Result<Vec<Installed>, Unreadable> {
        let Some(text) = source.text()? else { return Ok(Vec::new()) };
        let record = parse_json(&text)?;
        let field = |key: &str| record[key].as_str().ok_or("it lacks a name or a version");
        let files = record["files"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|file| Some(file.as_str()?.to_owned()));
        Ok(vec![Installed { files: files.collect(), ..Installed::new(field("name")?, field("version")?) }])
    }

    fn claim(&self, source: &Source, _: &Installed, owned: &mut Owned) {
        owned.trees.extend(source.database.path.parent());
    }

    fn compare(&self, old: &str, new: &str) -> Ordering {
        version::conda(old, new)
    }
}
