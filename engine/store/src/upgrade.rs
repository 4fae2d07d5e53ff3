//! Takes a store to a later format, once no older belay is using it.
//!
//! Every process shares the lock `format`. An upgrade first takes `upgrade`, which tells helpers to
//! end if that loses nothing, and then waits to have `format` alone. Later versions must keep to this.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::progress::Silent;
use rusqlite::{Connection, TransactionBehavior};

use super::catalog::format;
use crate::lock::{Access, Lock};

/// From one format to the next. It is part of one transaction.
pub(super) type Step = fn(&Connection) -> Result<()>;

pub(super) const STEPS: &[Step] = &[super::format_2::upgrade];
pub const FORMAT: usize = STEPS.len() + 1;
const IN_USE: &str = "locks/format";
const WANTED: &str = "locks/upgrade";
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Enough for several machines to be saved.
const PATIENCE: Duration = Duration::from_secs(120);

pub(super) fn hold_off(store: &Path) -> Result<Lock> {
    Lock::take(&store.join(IN_USE), Access::Shared, &Silent)
}

/// Whether a later belay is waiting.
pub fn is_upgrade_wanted(store: &Path) -> bool {
    let wanted = store.join(WANTED);
    wanted.exists() && matches!(Lock::try_take(&wanted, Access::Shared), Ok(None))
}

/// For a helper: it sends itself `SIGTERM` each time that a later belay begins to wait.
pub fn make_way_for_upgrades(store: PathBuf) {
    std::thread::spawn(move || {
        let mut was_wanted = false;
        loop {
            let is_wanted = is_upgrade_wanted(&store);
            if !std::mem::replace(&mut was_wanted, is_wanted) && is_wanted {
                // The upgrade then gives up, and says so.
                let _ = signal_hook::low_level::raise(signal_hook::consts::SIGTERM);
            }
            std::thread::sleep(LOOK_EVERY);
        }
    });
}

pub(super) fn run(store: &Path, catalog: &mut Connection, steps: &[Step]) -> Result<()> {
    let (_wanted, started) = (Lock::take(&store.join(WANTED), Access::Exclusive, &Silent)?, Instant::now());
    // Another process may have done it meanwhile.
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
    use crate::testing::scratch_store;
    use crate::{Limits, Store, catalog};

    #[test]
    fn an_upgrade_waits_for_older_processes_and_is_whole_or_absent() {
        let (directory, older) = scratch_store();
        let path = directory.path();
        let add: Step = |db| Ok(db.execute_batch("CREATE TABLE added (a)")?);
        std::thread::scope(|scope| {
            let later = scope
                .spawn(|| catalog::open(path, &[STEPS, &[add, |_| Err(Error::cancelled())]].concat()).err());
            while Lock::try_take(&path.join(WANTED), Access::Shared).unwrap().is_some() {
                std::thread::sleep(Duration::from_millis(1));
            }
            std::thread::sleep(Duration::from_millis(100));
            assert!(!later.is_finished());
            drop(older);
            assert_eq!(later.join().unwrap(), Some(Error::cancelled()));
        });
        assert_eq!(format(&catalog::open(path, STEPS).unwrap().0), Ok(FORMAT));
        assert_eq!(format(&catalog::open(path, &[STEPS, &[add]].concat()).unwrap().0), Ok(FORMAT + 1));
        assert_eq!(Store::open(path, Limits::default()).err().unwrap().kind(), ErrorKind::NewerStore);
    }
}
