//! Reverses a change to an SQLite database: row by row where possible, and otherwise by replacing the whole database.

use std::sync::Arc;

use belay_base::error::Result;
use belay_tree::editor::PathState;
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::Entry;
use belay_tree::sqlite;
use belay_tree::sqlite::{Additions, Copy, Parts};
use belay_tree::view::FolderView;

use crate::change::Change;
use crate::planner::Planner;
use crate::request::Kept;
use crate::subject::Subject;

/// One version of a database. `copy` is set if SQLite can read that version.
struct Version {
    parts: Parts,
    copy: Option<Copy>,
}

impl Version {
    fn new(view: &FolderView, parts: Parts) -> Result<Self> {
        let copy = parts.is_database(view)?.then(|| Copy::of(view, &parts)).transpose()?.and_then(Result::ok);
        Ok(Self { parts, copy })
    }

    fn around(change: &Change) -> Result<[Self; 2]> {
        let read =
            |view: &FolderView| Self::new(view, Parts::find(change.subject.path(), |path| view.entry(path))?);
        Ok([read(&change.old)?, read(&change.new)?])
    }

    /// Whether two versions have the same contents.
    /// Their bytes may differ, because closing a database changes its bytes but not its rows.
    fn is_like(&self, other: &Self) -> bool {
        match (&self.copy, &other.copy) {
            _ if self.parts.has_same_bytes(&other.parts) => true,
            (Some(own), Some(other)) => sqlite::have_same_contents(own, other).unwrap_or(false),
            _ => self.parts.main().is_none() && other.parts.main().is_none(),
        }
    }
}

impl Change {
    /// False for a database whose bytes changed, and whose rows and schema did not.
    pub(crate) fn is_real(&self) -> Result<bool> {
        let Subject::Database(_) = self.subject else { return Ok(true) };
        Version::around(self).map(|[old, new]| !old.is_like(&new))
    }
}

impl Planner<'_> {
    pub fn database(&mut self, change: &Change, additions: Additions) -> Result<()> {
        let (path, editor) = (change.subject.path(), self.editor(change.area));
        let view = Arc::clone(editor.view());
        let live = match editor.look(path)? {
            PathState::Unknown(why) if why != LeftOutReason::Discarded => {
                self.keep(Kept::unsaved(self.shown(change), why));
                return Ok(());
            }
            PathState::Unknown(_) => None,
            _ => Some(Version::new(&view, Parts::find(path, |part| editor.get(part))?)?),
        };
        let [old, new] = Version::around(change)?;
        let Some(live) = live else { return self.put_parts(change, &old.parts) };
        if live.parts.has_same_bytes(&old.parts) {
            return Ok(());
        }
        if let (Some(before), Some(after), Some(copy)) = (&old.copy, &new.copy, &live.copy) {
            let rules = sqlite::Rules {
                overwrite: self.rules.choice.overwrite,
                additions,
                is_exact: self.rules.is_recovery,
            };
            if let Ok(reversal) = sqlite::reverse(copy, [before, after], rules) {
                let is_unchanged = live.parts.has_same_bytes(&new.parts);
                let has_effect = !reversal.changes.is_empty() || !reversal.conflicts.is_empty();
                if !self.note_reversal(change, reversal) {
                    return Ok(());
                }
                let is_as_before = sqlite::have_same_contents(copy, before).unwrap_or(false);
                let is_at_rest = !old.parts.has_pending_writes() && !live.parts.has_pending_writes();
                if !(has_effect || is_unchanged && is_at_rest) {
                    return Ok(());
                }
                if !is_as_before || !is_at_rest {
                    self.findings.databases.insert((change.area, path.clone()));
                }
                if is_as_before {
                    return self.put_parts(change, &old.parts);
                }
                let main = live.parts.main().map(|main| {
                    Ok::<_, belay_base::error::Error>(Entry {
                        body: view.adopt_file(copy.file()?)?,
                        ..main.clone()
                    })
                });
                return self.put_parts(change, &Parts([main.transpose()?, None, None, None]));
            }
        }
        let reason = match (new.parts.main(), live.parts.main()) {
            (None, _) => "it was created again since",
            (_, None) => "it was deleted since",
            _ => "it has changed since, and can only go back whole",
        };
        if live.is_like(&new)
            || self.rules.is_recovery
            || (!live.is_like(&old) && self.conflict(change, reason))
        {
            self.findings.databases.remove(&(change.area, path.clone()));
            self.put_parts(change, &old.parts)?;
        }
        Ok(())
    }

    fn put_parts(&mut self, change: &Change, parts: &Parts) -> Result<()> {
        for (path, entry) in Parts::paths(change.subject.path()).iter().zip(&parts.0) {
            self.editor(change.area).set(path, entry.clone(), &change.old)?;
        }
        self.note_reversed(change);
        Ok(())
    }
}
