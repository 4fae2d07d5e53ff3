//! Ruby gems, read from a gem home's `specifications` directory. The files there are Ruby programs, so only their stub
//! comment and file name are read.

use std::cmp::Ordering;

use super::{Database, Installed, Manager, Owned, Source, Unreadable, version};
use crate::changes::FileChange;

pub(super) struct Gems;

impl Manager for Gems {
    fn recognize(&self, file: &FileChange, parts: &[&[u8]]) -> Option<Database> {
        match parts {
            [.., b"specifications", name] if name.ends_with(b".gemspec") => Database::at(file, 2),
            [.., b"specifications", b"default", name] if name.ends_with(b".gemspec") => Database::at(file, 3),
            _ => None,
        }
    }

    fn read(&self, source: &Source) -> Result<Vec<Installed>, Unreadable> {
        let Some(text) = source.text()? else { return Ok(Vec::new()) };
        let stem = stem(source);
        let stub = text.lines().find_map(|line| line.strip_prefix("# stub: ")?.split_once(' '));
        let by_name = || {
            let dash = stem
                .match_indices('-')
                .find(|(at, _)| stem[at + 1..].starts_with(|c: char| c.is_ascii_digit()))?
                .0;
            Some((&stem[..dash], &stem[dash + 1..]))
        };
        let (name, rest) =
            stub.or_else(by_name).ok_or("it has neither a stub line nor a version in its name")?;
        Ok(vec![Installed::new(name, rest.split([' ', '-']).next().unwrap_or(rest))])
    }

    fn claim(&self, source: &Source, _: &Installed, owned: &mut Owned) {
        let stem = stem(source);
        owned.files.insert(source.database.path.clone());
        owned.add_trees(
            &source.database.location,
            [&*format!("gems/{stem}"), &format!("doc/{stem}"), &format!("cache/{stem}.gem")],
        );
    }

    fn compare(&self, old: &str, new: &str) -> Ordering {
        version::gem(old, new)
    }
}

fn stem(source: &Source) -> String {
    source.database.path.name().to_string().trim_end_matches(".gemspec").to_owned()
}
