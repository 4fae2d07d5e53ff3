//! Falls back to QEMU on KVM for new machines, on a host where belay's own monitor has failed to boot one.

use std::path::PathBuf;

use belay_base::error::{Error, ErrorKind, Result};
use belay_history::sandbox::Engine;

use super::driver::Accelerator;
use super::options::MachineOptions;

/// A file in the store with the versions of belay and the host's kernel under which the monitor failed. The monitor is
/// tried again once either version changes.
const NOTE: &str = "monitor-failed";

fn failure_note(engine: &Engine) -> (PathBuf, String) {
    let versions = format!("{} {:?}", env!("CARGO_PKG_VERSION"), rustix::system::uname().release());
    (engine.store.directory().join(NOTE), versions)
}

pub(crate) fn accelerator_for(engine: &Engine, options: &MachineOptions) -> Result<Accelerator> {
    let (wish, (path, versions)) = (options.driver.or(engine.host.driver), failure_note(engine));
    let has_failed = wish.is_none() && std::fs::read_to_string(path).is_ok_and(|noted| noted == versions);
    Accelerator::choose(wish).map(|chosen| chosen.or_qemu(has_failed))
}

/// Runs `build` with the best accelerator. If no driver was chosen and belay's monitor fails, retries with QEMU.
pub(crate) fn with_accelerator<T>(
    engine: &Engine,
    options: &MachineOptions,
    build: impl Fn(Accelerator) -> Result<T>,
) -> Result<T> {
    let (first, is_free) =
        (accelerator_for(engine, options)?, options.driver.or(engine.host.driver).is_none());
    let fell_back = |error: &Error| {
        engine.reporter.notice(&format!("belay's own monitor failed, so QEMU runs machines here: {error}"));
    };
    let (value, used) = try_in_turn(first, is_free, build, fell_back)?;
    if used != first {
        let (path, versions) = failure_note(engine);
        // Ignore errors: without this file, creating the next machine only takes longer.
        let _ = std::fs::write(path, versions);
    }
    Ok(value)
}

impl Accelerator {
    fn or_qemu(self, has_failed: bool) -> Self {
        if self == Self::Own && has_failed { Self::Kvm } else { self }
    }
}

fn try_in_turn<T>(
    first: Accelerator,
    may_change: bool,
    build: impl Fn(Accelerator) -> Result<T>,
    fell_back: impl FnOnce(&Error),
) -> Result<(T, Accelerator)> {
    let second = first.or_qemu(may_change);
    match build(first) {
        Err(error)
            if second != first && matches!(error.kind(), ErrorKind::Machine | ErrorKind::Incompatible) =>
        {
            fell_back(&error);
            build(second).map(|value| (value, second))
        }
        outcome => outcome.map(|value| (value, first)),
    }
}

#[test]
fn qemu_on_kvm_follows_only_a_monitor_that_nobody_asked_for() {
    let used = |first, may_change, kind| {
        let build = |own| if own == Accelerator::Kvm { Ok(()) } else { Err(Error::new(kind, "no boot")) };
        try_in_turn(first, may_change, build, |_| ()).ok().map(|((), used)| used)
    };
    assert_eq!(used(Accelerator::Own, true, ErrorKind::Machine), Some(Accelerator::Kvm));
    assert_eq!(used(Accelerator::Own, false, ErrorKind::Machine), None);
    assert_eq!(used(Accelerator::Own, true, ErrorKind::Cancelled), None);
    assert_eq!(used(Accelerator::Emulation, true, ErrorKind::Machine), None);
}
