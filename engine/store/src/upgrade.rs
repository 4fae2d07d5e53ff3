//! Upgrades a store to a newer format, once no older belay is using the store.
//!
//! Every process holds a shared lock on `format`. An upgrade first takes the lock `upgrade`, which tells helper
//! processes to exit if they can without losing anything. It then waits for an exclusive lock on `format`. Future
//! versions of belay must follow the same protocol.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::progress::Silent;
use rusqlite::{Connection, TransactionBehavior};

use super::catalog::format;
use crate::lock::{Access, Lock};

/// Upgrades the catalog by one format. All the steps of an upgrade run in one transaction.
pub(crate) type Step = fn(&Connection) -> Result<()>;

const IN_USE: &str = "locks/format";
const WANTED: &str = "locks/upgrade";
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// How long an upgrade waits for older processes to exit. This is enough time to save several machines.
const PATIENCE: Duration = Duration::from_secs(120);

pub(super) fn hold_off(store: &Path) -> Result<Lock> {
    Lock::take(&store.join(IN_USE), Access::Shared, &Silent)
}

/// Whether a newer belay is waiting to upgrade the store.
pub fn is_upgrade_wanted(store: &Path) -> bool {
    let wanted = store.join(WANTED);
    wanted.exists() && matches!(Lock::try_take(&wanted, Access::Shared), Ok(None))
}

/// Starts a thread that sends this helper process `SIGTERM` whenever a newer belay starts waiting to upgrade the store.
pub fn make_way_for_upgrades(store: PathBuf) {
    std::thread::spawn(move || {
        let mut was_wanted = false;
        loop {
            let is_wanted = is_upgrade_wanted(&store);
            if !std::mem::replace(&mut was_wanted, is_wanted) && is_wanted {
                // If the signal cannot be sent, the upgrade times out and tells the user.
                let _ = signal_hook::low_level::raise(signal_hook::consts::SIGTERM);
            }
            std::thread::sleep(LOOK_EVERY);
        }
    });
}

pub(super) fn run(store: &Path, catalog: &mut Connection, steps: &[Step]) -> Result<()> {
    let (_wanted, started) = (Lock::take(&store.join(WANTED), Access::Exclusive, &Silent)?, Instant::now());
    // Read the format each time, because another process may have upgraded the store meanwhile.
    while let Some(due) = steps.get(format(catalog)? - 1..).filter(|due| !due.is_empty()) {
        if let Some(_alone) = Lock::try_take(&store.join(IN_USE), Access::Exclusive)? {
            let transaction = catalog.transaction_with_behavior(TransactionBehavior::Immediate)?;
            due.iter().try_for_each(|step| step(&transaction))?;
            transaction.pragma_update(None, "user_version", steps.len() + 1)?;
            return Ok(transaction.commit()?);
        }
        if started.elapsed() > PATIENCE {
            return Err(Error::new(
                ErrorKind::InUse,
                "the store needs an upgrade, and an older belay is using it",
            )
            .with_hint(
                "end its dashboards, terminals and agents, and stop its machines; the store was not touched",
            ));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{NO_TABLES, scratch_store};
    use crate::{Limits, Schema, Store, catalog};

    #[test]
    fn an_upgrade_waits_for_older_processes_and_is_whole_or_absent() {
        let (directory, older) = scratch_store();
        let path = directory.path();
        let add: Step = |db| Ok(db.execute_batch("CREATE TABLE added (a)")?);
        let open = |upgrades: &[Step]| catalog::open(path, &Schema { upgrades, ..NO_TABLES });
        std::thread::scope(|scope| {
            let later = scope.spawn(|| open(&[add, |_| Err(Error::cancelled())]).err());
            while Lock::try_take(&path.join(WANTED), Access::Shared).unwrap().is_some() {
                std::thread::sleep(Duration::from_millis(1));
            }
            std::thread::sleep(Duration::from_millis(100));
            assert!(!later.is_finished());
            drop(older);
            assert_eq!(later.join().unwrap(), Some(Error::cancelled()));
        });
        assert_eq!(format(&open(&[]).unwrap().0), Ok(1));
        assert_eq!(format(&open(&[add]).unwrap().0), Ok(2));
        assert_eq!(
            Store::open(path, Limits::default(), &NO_TABLES).err().unwrap().kind(),
            ErrorKind::NewerStore
        );
    }
}
