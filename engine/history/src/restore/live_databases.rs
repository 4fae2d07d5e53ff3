//! Changes live SQLite databases through SQLite, so that the programs which have them open keep working.

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::fault;
use belay_base::path::TreePath;
use belay_tree::sqlite::{Copy, Parts, Pending};
use belay_tree::view::FolderView;

use super::transition::Transition;

/// One open transaction for each database. Each holds its database's write lock, and is rolled back when dropped.
#[derive(Default)]
pub(super) struct Transactions {
    pending: Vec<(TreePath, Pending)>,
    /// A database whose transaction has been committed, if there is one.
    committed: Option<TreePath>,
}

impl Transactions {
    /// Changes the database at `path` to match the transition's target, in a transaction that is not yet committed.
    pub(super) fn begin(&mut self, transition: &Transition, path: &TreePath) -> Result<()> {
        let shown = transition.folder.place.below(path);
        let copy = |view: &FolderView| {
            Copy::of(view, &Parts::find(path, |part| view.entry(part))?)?
                .map_err(|error| failed(&shown, &error))
        };
        let (from, to) = (copy(&transition.live)?, copy(&transition.target)?);
        fault::point("database.write").doing(format_args!("write to {shown}"))?;
        let on_host = transition.folder.spec.root.path().join(path.relative());
        let pending = Pending::transfer(&on_host, &from, &to).map_err(|error| failed(&shown, &error))?;
        self.pending.push((shown.clone(), pending.ok_or_else(|| overtaken(&shown))?));
        Ok(())
    }

    pub(super) fn commit(&mut self) -> Result<()> {
        for (path, pending) in self.pending.drain(..) {
            fault::point("database.commit").doing(format_args!("write to {path}"))?;
            pending.commit().map_err(|error| failed(&path, &error))?;
            self.committed = Some(path);
        }
        Ok(())
    }

    /// Rolls back the open transactions. Fails if a transaction has been committed already.
    pub(super) fn roll_back(self) -> Result<()> {
        self.committed
            .map_or(Ok(()), |path| Err(Error::new(ErrorKind::Io, format!("{path} has gone back already"))))
    }
}

fn failed(path: &TreePath, error: &rusqlite::Error) -> Error {
    Error::new(ErrorKind::FileInUse, format!("cannot change the database {path} through SQLite: {error}"))
        .with_hint("stop the program that uses it, and try again")
}

pub(super) fn overtaken(path: &TreePath) -> Error {
    Error::new(
        belay_base::error::ErrorKind::Overtaken,
        format!("{path} keeps being written to just as it is to go back"),
    )
    .with_hint("stop what writes to it, and try again")
}
