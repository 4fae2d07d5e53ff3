//! rpm's SQLite database, whose rows are package headers. rpm's two older database formats are reported as unread.

use std::cmp::Ordering;
use std::time::{Duration, Instant};

use super::{Database, Installed, Manager, Owned, Source, Unreadable, mark_foreign, version};
use crate::changes::FileChange;
use crate::foreign_sqlite::{DatabaseCopy, Failure};

const FILE: &str = "rpmdb.sqlite";
const TIME_LIMIT: Duration = Duration::from_secs(20);
const NAME: u32 = 1000;
const VERSION: u32 = 1001;
const RELEASE: u32 = 1002;
const EPOCH: u32 = 1003;
const ARCHITECTURE: u32 = 1022;
const DIRECTORY_INDEXES: u32 = 1116;
const BASE_NAMES: u32 = 1117;
const DIRECTORY_NAMES: u32 = 1118;

pub(super) struct Rpm;

impl Manager for Rpm {
    fn recognize(&self, file: &FileChange, parts: &[&[u8]]) -> Option<Database> {
        let levels = match parts {
            [.., b"usr", b"lib", b"sysimage", b"rpm", _] => 5,
            [.., b"var", b"lib", b"rpm", _] | [.., b"usr", b"share", b"rpm", _] => 4,
            _ => 1,
        };
        let database = Database::at(file, levels)?;
        match *parts.last()? {
            b"rpmdb.sqlite" | b"rpmdb.sqlite-wal" => {
                Some(Database { path: file.path.parent()?.join(FILE), ..database })
            }
            b"Packages" | b"Packages.db" if levels > 1 => Some(database),
            _ => None,
        }
    }

    fn read(&self, source: &Source) -> Result<Vec<Installed>, Unreadable> {
        let path = &source.database.path;
        if path.name() != FILE {
            return Err("only rpm's SQLite format is read".into());
        }
        if source.files.find(path, true)?.is_none() {
            return Ok(Vec::new());
        }
        let headers = || -> Result<Vec<Option<Installed>>, Failure> {
            let copy = DatabaseCopy::new(source.store, Instant::now() + TIME_LIMIT)?;
            copy.attach("rpm", source.files, path)?;
            let mut query = copy.connection.prepare("SELECT blob FROM rpm.Packages")?;
            Ok(query
                .query_map([], |row| Ok(package_of(row.get_ref(0)?.as_blob()?)))?
                .collect::<Result<_, _>>()?)
        };
        let packages: Option<Vec<Installed>> =
            headers().map_err(|failure| Unreadable(failure.to_string()))?.into_iter().collect();
        let mut packages = packages.ok_or("a package's header is malformed")?;
        packages.retain(|package| package.name != "gpg-pubkey");
        Ok(mark_foreign(packages, "rpm"))
    }

    fn claim(&self, source: &Source, _: &Installed, owned: &mut Owned) {
        owned.add_files(
            &source.database.path.parent().unwrap_or_default(),
            [FILE, "rpmdb.sqlite-wal", "rpmdb.sqlite-shm", ".rpm.lock"],
        );
    }

    fn compare(&self, old: &str, new: &str) -> Ordering {
        version::rpm(old, new)
    }
}

pub(super) fn package_of(header: &[u8]) -> Option<Installed> {
    Header::new(header)?.package()
}

/// An rpm package header. Its big-endian layout is the number of entries, the length of the data, the entries, and the
/// data. Each entry is a tag, a type, an offset and a count.
struct Header<'a> {
    entries: &'a [[u8; 16]],
    data: &'a [u8],
}

fn number(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.as_chunks().0.get(index).copied().map(u32::from_be_bytes)
}

impl<'a> Header<'a> {
    fn new(blob: &'a [u8]) -> Option<Self> {
        let (entries, data) = blob.get(8..)?.split_at_checked(number(blob, 0)? as usize * 16)?;
        Some(Self { entries: entries.as_chunks().0, data })
    }

    /// Returns the data that starts at a tag's offset, and the tag's number of values.
    fn field(&self, tag: u32) -> Option<(&'a [u8], usize)> {
        let entry = self.entries.iter().find(|entry| number(*entry, 0) == Some(tag))?;
        Some((self.data.get(number(entry, 2)? as usize..)?, number(entry, 3)? as usize))
    }

    fn strings(&self, tag: u32) -> Vec<String> {
        let (data, count) = self.field(tag).unwrap_or_default();
        data.split(|&byte| byte == 0)
            .take(count)
            .map(|text| String::from_utf8_lossy(text).into_owned())
            .collect()
    }

    fn package(self) -> Option<Installed> {
        let text = |tag| self.strings(tag).pop();
        let epoch = self
            .field(EPOCH)
            .and_then(|(data, _)| number(data, 0))
            .map(|epoch| format!("{epoch}:"))
            .unwrap_or_default();
        let (directories, (indexes, _)) =
            (self.strings(DIRECTORY_NAMES), self.field(DIRECTORY_INDEXES).unwrap_or_default());
        let path = |(file, name): (usize, String)| {
            Some(format!("{}{name}", directories.get(number(indexes, file)? as usize)?))
        };
        Some(Installed {
            name: text(NAME)?,
            version: format!("{epoch}{}-{}", text(VERSION)?, text(RELEASE)?),
            variant: String::new(),
            architecture: text(ARCHITECTURE).filter(|name| name != "noarch").unwrap_or_default(),
            files: self.strings(BASE_NAMES).into_iter().enumerate().filter_map(path).collect(),
        })
    }
}
