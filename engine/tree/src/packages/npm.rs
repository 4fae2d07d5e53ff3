//! `node_modules`, as npm, pnpm, Yarn, Bun and Deno lay it out. Links are not followed, so each real copy counts once.

use std::cmp::Ordering;

use super::{Database, Installed, Manager, Owned, Source, Unreadable, parse_json, version};
use crate::changes::FileChange;
use crate::files::FileKind;

/// The directories where isolated layouts keep the real packages. `.store` is used by both Yarn and npm.
const STORES: [&str; 4] = [".pnpm", ".store", ".bun", ".deno"];
const MANAGER_FILES: [&str; 7] = [
    ".bin",
    ".package-lock.json",
    ".package-map.json",
    ".modules.yaml",
    ".pnpm-workspace-state-v1.json",
    ".yarn-integrity",
    ".yarn-state.yml",
];

pub(super) struct Npm;

impl Manager for Npm {
    fn recognize(&self, file: &FileChange, parts: &[&[u8]]) -> Option<Database> {
        let [directories @ .., b"package.json"] = parts else { return None };
        let outermost = directories.iter().position(|part| part == b"node_modules")?;
        is_package(&directories[outermost..]).then(|| Database::at(file, parts.len() - outermost - 1))?
    }

    fn read(&self, source: &Source) -> Result<Vec<Installed>, Unreadable> {
        let directory = source.database.path.parent().unwrap_or_default();
        let is_link =
            source.files.find(&directory, false)?.is_some_and(|node| node.kind == FileKind::Symlink);
        let Some(text) = source.text()?.filter(|_| !is_link) else { return Ok(Vec::new()) };
        let manifest = parse_json(&text)?;
        let folder = directory.name().to_string();
        Ok(vec![Installed::new(
            manifest["name"].as_str().unwrap_or(&folder),
            manifest["version"].as_str().unwrap_or("unknown"),
        )])
    }

    fn claim(&self, source: &Source, package: &Installed, owned: &mut Owned) {
        owned.trees.extend(source.database.path.parent());
        owned.add_trees(&source.database.location, MANAGER_FILES.into_iter().chain(STORES));
        // In an isolated layout, this path is the symlink to the package.
        owned.add_files(&source.database.location, [package.name.as_str()]);
    }

    fn compare(&self, old: &str, new: &str) -> Ordering {
        version::semantic(old, new)
    }
}

/// Whether this path from `node_modules` consists only of package directories. A `package.json` anywhere else is one of
/// a package's stubs or test data.
fn is_package(directories: &[&[u8]]) -> bool {
    let below = match directories {
        [b"node_modules", b".store", _, b"package", below @ ..] => below,
        [b"node_modules", store, _, below @ ..] if STORES.iter().any(|own| own.as_bytes() == *store) => {
            return is_package(below);
        }
        [b"node_modules", [b'@', ..], _, below @ ..] => below,
        [b"node_modules", [first, ..], below @ ..] if !b".@".contains(first) => below,
        _ => return false,
    };
    below.is_empty() || is_package(below)
}
