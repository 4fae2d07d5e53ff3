//! Crates installed by `cargo install`. Like Cargo, this reader prefers `.crates.toml` to `.crates2.json`.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::{Database, Installed, Manager, Owned, Source, Unreadable, parse_json, version};
use crate::changes::FileChange;

const TOML: &str = ".crates.toml";
const JSON: &str = ".crates2.json";

pub(super) struct Cargo;

#[derive(serde::Deserialize)]
struct Listing {
    /// Maps a crate's `name version (source)` to the names of its programs.
    #[serde(default)]
    v1: BTreeMap<String, Vec<String>>,
}

impl Manager for Cargo {
    fn recognize(&self, file: &FileChange, _: &[&[u8]]) -> Option<Database> {
        let location = file.path.parent().filter(|_| file.path.name() == TOML || file.path.name() == JSON)?;
        Some(Database { path: location.join(TOML), location })
    }

    fn read(&self, source: &Source) -> Result<Vec<Installed>, Unreadable> {
        let installs = match (source.text()?, source.text_at(&source.database.location.join(JSON))?) {
            (Some(text), _) => {
                toml::from_str::<Listing>(&text).map_err(|error| Unreadable(error.message().to_owned()))?.v1
            }
            (None, Some(text)) if !text.trim().is_empty() => {
                let listing = parse_json(&text)?;
                let programs = |install: &serde_json::Value| {
                    serde_json::from_value(install["bins"].clone()).unwrap_or_default()
                };
                listing["installs"]
                    .as_object()
                    .into_iter()
                    .flatten()
                    .map(|(key, install)| (key.clone(), programs(install)))
                    .collect()
            }
            _ => BTreeMap::new(),
        };
        let package = |(key, programs): (String, Vec<String>)| {
            let [name, version, ..] = key.split(' ').collect::<Vec<_>>()[..] else {
                return Err("an entry has no version".into());
            };
            Ok(Installed {
                files: programs.iter().map(|program| format!("bin/{program}")).collect(),
                ..Installed::new(name, version)
            })
        };
        installs.into_iter().map(package).collect()
    }

    fn claim(&self, source: &Source, _: &Installed, owned: &mut Owned) {
        owned.add_files(&source.database.location, [TOML, JSON]);
    }

    fn compare(&self, old: &str, new: &str) -> Ordering {
        version::semantic(old, new)
    }
}
