//! Appends to a sandbox's hash chain, and verifies it.
//!
//! The hashes reveal an entry that was changed, removed or moved. Anyone can compute them, so they do not reveal that
//! the end of the log was cut off or rewritten. To detect that, the log's head (its length and last hash) is sealed
//! with a key that is kept outside the catalog.

use std::io::Write;
use std::path::Path;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::fault;
use belay_base::ids::SandboxId;
use belay_base::names::{SandboxName, random};
use belay_base::progress::Reporter;
use belay_base::sys::files::sync;
use belay_net::policy::Rule;
use belay_store::{Store, at};
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::entry::{Event, LogEntry, LogKind};
use crate::rows::{Rows, removed};

const KEY_FILE: &str = "log.key";
/// The `prev_hash` of the first entry.
const START: &str = "0000000000000000000000000000000000000000000000000000000000000000";
/// How many entries are read at a time, so that no reader holds the catalog for long.
const PAGE: u64 = 2000;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Verdict {
    pub ok: bool,
    pub entries: u64,
    /// The hash of the last entry. A copy kept elsewhere can later prove that the log is unchanged up to that entry.
    pub head: String,
    /// The `seq` of the first entry that cannot be trusted, if it can be determined.
    pub first_bad: Option<u64>,
    pub problem: Option<String>,
}

struct Row {
    seq: u64,
    body: String,
    hash: String,
}

struct Head {
    name: SandboxName,
    length: u64,
    hash: String,
    seal: String,
}

impl Head {
    fn read(db: &Connection, sandbox: SandboxId) -> Result<Self> {
        let mut query =
            db.prepare_cached("SELECT name, log_length, log_hash, log_seal FROM sandboxes WHERE id = ?")?;
        let (name, length, hash, seal): (String, _, _, _) =
            query.query_row([sandbox], |row| row.try_into()).optional()?.ok_or_else(removed)?;
        Ok(Self { name: name.parse()?, length, hash, seal })
    }

    fn write(&self, db: &Connection, sandbox: SandboxId) -> Result<()> {
        let mut update = db
            .prepare_cached("UPDATE sandboxes SET log_length = ?, log_hash = ?, log_seal = ? WHERE id = ?")?;
        Ok(update.execute((self.length, &self.hash, &self.seal, sandbox)).map(drop)?)
    }

    fn due_seal(&self, key: &[u8; 32], sandbox: SandboxId) -> String {
        blake3::keyed_hash(key, format!("{sandbox} {} {}", self.length, self.hash).as_bytes()).to_string()
    }
}

/// Gives a new sandbox its empty log.
pub(crate) fn begin(db: &Connection, sandbox: SandboxId) -> Result<()> {
    let head = Head { hash: START.to_owned(), ..Head::read(db, sandbox)? };
    Head { seal: head.due_seal(&key(db)?, sandbox), ..head }.write(db, sandbox)
}

/// A log's head as an archive holds it. The importing store has another key, so it must seal the head again.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ExportedLogHead {
    pub length: u32,
    hash: String,
    was_sealed: bool,
}

impl ExportedLogHead {
    pub fn read(db: &Connection, sandbox: SandboxId) -> Result<Self> {
        let head = Head::read(db, sandbox)?;
        let was_sealed = head.seal == head.due_seal(&key(db)?, sandbox);
        Ok(Self { length: head.length.try_into().map_err(Error::store)?, hash: head.hash, was_sealed })
    }

    /// Writes the head, sealed with this store's key. A seal that was broken before the export stays broken.
    pub fn write(&self, db: &Connection, sandbox: SandboxId) -> Result<()> {
        let head = Head { length: self.length.into(), hash: self.hash.clone(), ..Head::read(db, sandbox)? };
        let seal = if self.was_sealed { head.due_seal(&key(db)?, sandbox) } else { String::new() };
        Head { seal, ..head }.write(db, sandbox)
    }
}

/// Calls `visit` on each row after entry `after`, in order.
fn rows(
    store: &Store,
    sandbox: SandboxId,
    reporter: &dyn Reporter,
    mut after: u64,
    mut visit: impl FnMut(&Row) -> Result<()>,
) -> Result<()> {
    loop {
        let page: Vec<Row> = store.read(|db| {
            let mut query = db.prepare_cached(
                "SELECT seq, body, hash FROM log WHERE sandbox = ? AND seq > ? ORDER BY seq LIMIT ?",
            )?;
            // Read a value of the wrong type as empty, so that it counts as a bad entry and not as a read error.
            let text = |row: &rusqlite::Row, index| row.get(index).unwrap_or_default();
            let read =
                |row: &rusqlite::Row| Ok(Row { seq: row.get(0)?, body: text(row, 1), hash: text(row, 2) });
            Ok(query.query_map((sandbox, after, PAGE), read)?.collect::<Result<_, _>>()?)
        })?;
        page.iter().try_for_each(&mut visit)?;
        reporter.check_cancelled()?;
        match page.last() {
            Some(last) => after = last.seq,
            None => return Ok(()),
        }
    }
}

fn fault(row: &Row, seq: u64, previous: &str) -> Option<&'static str> {
    match serde_json::from_str::<LogEntry>(&row.body) {
        _ if row.seq != seq => Some("is missing"),
        Ok(_) if hash(&row.body) != row.hash => Some("was changed"),
        Ok(entry) if entry.seq != seq => Some("is out of its place"),
        Ok(entry) if entry.prev_hash != previous => Some("does not follow the one before it"),
        Ok(_) => None,
        Err(_) => Some("was changed"),
    }
}

fn hash(body: &str) -> String {
    hex::encode(Sha256::digest(body))
}

/// Reads the sealing key from its file beside the catalog. The file is created when it is first needed.
fn key(db: &Connection) -> Result<[u8; 32]> {
    // Read the catalog's path as bytes, since it may not be UTF-8.
    let name: Vec<u8> =
        db.query_row("SELECT CAST(file AS BLOB) FROM pragma_database_list WHERE name = 'main'", [], |row| {
            row.get(0)
        })?;
    let path = belay_base::path::host_path(&name).with_file_name(KEY_FILE);
    if !path.exists() {
        create_key(&path).map_err(at(&path))?;
    }
    Ok(*blake3::hash(&std::fs::read(&path).map_err(at(&path))?).as_bytes())
}

/// Writes and syncs a new key before giving the file its name. If several processes race, the first key is kept.
fn create_key(path: &Path) -> std::io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    let mut staged = tempfile::NamedTempFile::with_prefix_in(belay_store::TEMPORARY, directory)?;
    staged.write_all(&random::<32>())?;
    sync(staged.as_file())?;
    match staged.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != std::io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => sync(&std::fs::File::open(directory)?),
    }
}

/// Calls `visit` on the last `limit` entries, oldest first. The entries are not verified.
pub fn read_log(
    store: &Store,
    (sandbox, name): (SandboxId, &SandboxName),
    reporter: &dyn Reporter,
    limit: u64,
    mut visit: impl FnMut(LogEntry) -> Result<()>,
) -> Result<()> {
    let first = store.read(|db| Head::read(db, sandbox))?.length.saturating_sub(limit);
    rows(store, sandbox, reporter, first, |row| {
        let unreadable = |_| {
            Error::new(ErrorKind::Damaged, format!("entry {} of the log cannot be read", row.seq))
                .with_hint(format!("`belay log verify {name}` checks the others"))
        };
        visit(LogEntry { hash: row.hash.clone(), ..serde_json::from_str(&row.body).map_err(unreadable)? })
    })
}
/// Verifies the log. `known` is the hash of an earlier head, which the log must still contain.
pub fn verify_log(
    store: &Store,
    sandbox: SandboxId,
    reporter: &dyn Reporter,
    known: Option<&str>,
) -> Result<Verdict> {
    let known = known.map(|hash| hash.trim().to_ascii_lowercase());
    if known.as_ref().is_some_and(|hash| hash.len() != START.len() || hex::decode(hash).is_err()) {
        return Err(
            Error::usage("a head is 64 hexadecimal digits").with_hint("`belay log verify NAME` prints it")
        );
    }
    // Entries that are added meanwhile come after this head, and are not verified by this call.
    let (head, key, last) = store.read(|db| {
        let sql = "SELECT coalesce(max(seq), 0) FROM log WHERE sandbox = ?";
        Ok((Head::read(db, sandbox)?, key(db)?, db.query_row(sql, [sandbox], |row| row.get::<_, u64>(0))?))
    })?;
    let (mut entries, mut previous, mut has_known) = (0, START.to_owned(), known.is_none());
    let mut bad: Option<(u64, &str)> = None;
    rows(store, sandbox, reporter, 0, |row| {
        if row.seq <= last {
            entries += 1;
            bad = bad.or_else(|| fault(row, entries, &previous).map(|fault| (entries, fault)));
            has_known |= bad.is_none() && known.as_ref() == Some(&row.hash);
            previous.clone_from(&row.hash);
        }
        Ok(())
    })?;
    let bad = bad.or(match entries.cmp(&head.length) {
        std::cmp::Ordering::Less => Some((entries + 1, "is missing: the end was cut off")),
        std::cmp::Ordering::Greater => Some((head.length + 1, "was not written by belay")),
        std::cmp::Ordering::Equal => None,
    });
    let problem = match bad {
        Some((seq, fault)) => Some(format!("entry {seq} {fault}")),
        None if head.hash != previous || head.seal != head.due_seal(&key, sandbox) => Some(format!(
            "its head is not the sealed one: the end was cut off or written anew, or {KEY_FILE} was lost"
        )),
        None => (!has_known).then(|| "no entry has the head that was given".to_owned()),
    };
    Ok(Verdict {
        ok: problem.is_none(),
        entries,
        head: previous,
        first_bad: bad.map(|(seq, _)| seq),
        problem,
    })
}

impl Rows<'_> {
    /// Appends an entry. It chains to the recorded head and not to the last row, and a broken seal stays broken, so that
    /// appending cannot hide damage.
    pub fn log(&self, event: Event) -> Result<()> {
        let Self { db, id: sandbox, .. } = *self;
        let (mut head, key) = (Head::read(db, sandbox)?, key(db)?);
        let is_sealed = head.seal == head.due_seal(&key, sandbox);
        let details = event.details.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let last: Option<u64> = db
            .prepare_cached("SELECT max(seq) FROM log WHERE sandbox = ?")?
            .query_row([sandbox], |row| row.get(0))?;
        head.length = head.length.max(last.unwrap_or(0)) + 1;
        let entry = LogEntry {
            actor: event.actor.to_owned(),
            checkpoint: event.checkpoint.map(|number| head.name.checkpoint(number).to_string()),
            command: event.command.map(str::to_owned),
            details: details.map(|(name, value)| (name.clone(), value.clone())).collect(),
            exit_code: event.exit_code,
            hash: String::new(),
            kind: event.kind,
            prev_hash: head.hash,
            sandbox: head.name.to_string(),
            seq: head.length,
            time: Timestamp::now(),
            trace_id: event.trace_id,
        };
        let body = serde_json::to_string(&entry).map_err(Error::store)?;
        head.hash = hash(&body);
        if is_sealed {
            head.seal = head.due_seal(&key, sandbox);
        }
        fault::point("log.append").map_err(Error::store)?;
        db.prepare_cached("INSERT INTO log VALUES (?, ?, ?, ?)")?.execute((
            sandbox,
            head.length,
            body,
            &head.hash,
        ))?;
        head.write(db, sandbox)
    }

    /// Whether this log has the entry that `head` ends with, so that it continues that log.
    pub fn log_continues(&self, head: &ExportedLogHead) -> Result<bool> {
        let query = "SELECT 1 FROM log WHERE sandbox = ? AND seq = ? AND hash = ?";
        crate::sql::exists(self.db, query, (self.id, head.length, &head.hash))
    }

    /// The number of the last entry that records a removal from history, or 0.
    pub fn last_removal(&self) -> Result<u32> {
        let query = r#"SELECT coalesce(max(seq), 0) FROM log WHERE sandbox = ?
            AND (instr(body, '"kind":"forget"') OR instr(body, '"kind":"prune"'))"#;
        Ok(self.db.query_row(query, [self.id], |row| row.get(0))?)
    }

    /// A value that only this sandbox in this store has. A remote knows its writer by it.
    pub fn owner_mark(&self) -> Result<String> {
        Ok(blake3::keyed_hash(&key(self.db)?, format!("owner of {}", self.id).as_bytes()).to_string())
    }

    /// `request` is the method and the path.
    pub fn log_secret(&self, variable: &str, host: &str, request: &str) -> Result<()> {
        let details = serde_json::json!({"variable": variable, "host": host, "request": request});
        self.log(Event::new(LogKind::Secret, "belay", details))
    }

    pub fn log_rule(&self, rule: &Rule, actor: &str) -> Result<()> {
        let details =
            serde_json::json!({"host": rule.target, "allowed": rule.allowed, "preset": rule.preset});
        self.log(Event::new(LogKind::Rule, actor, details))
    }
}
