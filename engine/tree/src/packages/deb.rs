//! dpkg's `status` file, and the `status.d` directory of distroless images.

use std::cmp::Ordering;

use super::{
    Database, Installed, Manager, Owned, Source, Unreadable, header, mark_foreign, stanzas, version,
};
use crate::changes::FileChange;

const MANAGER_FILES: [&str; 5] =
    ["var/lib/dpkg", "var/lib/apt", "var/log/apt", "var/log/dpkg.log", "var/log/alternatives.log"];

pub(super) struct Dpkg;

impl Manager for Dpkg {
    fn recognize(&self, file: &FileChange, parts: &[&[u8]]) -> Option<Database> {
        let is_script = |name: &[u8]| {
            [".md5sums", ".list", ".preinst", ".postinst", ".prerm", ".postrm"]
                .iter()
                .any(|end| name.ends_with(end.as_bytes()))
        };
        match parts {
            [.., b"var", b"lib", b"dpkg", b"status"] => Database::at(file, 4),
            [.., b"var", b"lib", b"dpkg", b"status.d", name] if !is_script(name) => Database::at(file, 5),
            _ => None,
        }
    }

    fn read(&self, source: &Source) -> Result<Vec<Installed>, Unreadable> {
        let text = source.text()?.unwrap_or_default();
        if !text.trim().is_empty() && stanzas(&text).all(|stanza| header(stanza, "Package").is_none()) {
            return Err("it names no package".into());
        }
        let package = |stanza| {
            // `Status` has three words: the wanted state, an error flag and the actual state. Only the third matters.
            let state = header(stanza, "Status").and_then(|status| status.split_whitespace().nth(2));
            let is_there = !matches!(state, Some("not-installed" | "config-files"));
            let package = Installed::new(
                header(stanza, "Package").filter(|_| is_there)?,
                header(stanza, "Version").unwrap_or("unknown"),
            );
            let architecture = header(stanza, "Architecture").filter(|name| *name != "all");
            Some(Installed { architecture: architecture.unwrap_or_default().to_owned(), ..package })
        };
        Ok(mark_foreign(stanzas(&text).filter_map(package).collect(), "dpkg"))
    }

    fn claim(&self, source: &Source, package: &Installed, owned: &mut Owned) {
        let root = &source.database.location;
        owned.add_trees(root, MANAGER_FILES);
        for qualifier in ["", &format!(":{}", package.architecture)] {
            let Some(list) =
                root.resolve(format!("var/lib/dpkg/info/{}{qualifier}.list", package.name).as_bytes())
            else {
                continue;
            };
            let list = source.text_or_empty(&list);
            owned.add_files(root, list.lines());
            // With a merged /usr, the files that a package lists under /bin, /sbin or /lib are really under /usr.
            let merged = list
                .lines()
                .filter(|path| ["/bin/", "/sbin/", "/lib"].iter().any(|start| path.starts_with(start)));
            owned.add_files(&root.join("usr"), merged);
        }
    }

    fn compare(&self, old: &str, new: &str) -> Ordering {
        version::debian(old, new)
    }
}
