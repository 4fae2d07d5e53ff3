//! Keeps a remote or a mirror up to date until the user cancels.

use std::time::{Duration, Instant};

use belay_base::error::{ErrorKind, Result};
use belay_history::sandbox::Sandbox;

use super::open::{Remote, Transferred};
use super::pull::pull;
use super::push::{PushOptions, push_saved};

const MIN_REST: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(50);

/// Pushes whenever the sandbox's history has changed. `options` is asked each time, and `tell` hears of each push.
pub fn follow_pushes(
    sandbox: &Sandbox,
    remote: &Remote,
    options: &dyn Fn() -> Result<PushOptions>,
    tell: &dyn Fn(&Transferred),
) -> Result<()> {
    let (engine, mut pushed) = (&sandbox.engine, None);
    repeat(remote, || {
        let now = Some((engine.timeline_version()?, engine.span_version()?));
        if now != pushed {
            Some(push_saved(sandbox, remote, &options()?)?).filter(|done| done.changed).iter().for_each(tell);
            pushed = now;
        }
        Ok(())
    })
}

/// Pulls whenever the remote's sandbox `name` has changed. `tell` hears of each pull.
pub fn follow_pulls(
    mirror: &Sandbox,
    remote: &Remote,
    name: &str,
    tell: &dyn Fn(&Transferred),
) -> Result<()> {
    let (place, mut pulled) = (remote.place(name), None);
    repeat(remote, || {
        // This ends the loop once the mirror has been removed, which a pull would make again.
        mirror.current()?;
        let newest = remote.manifest_numbers(place)?.pop_last();
        if newest != pulled {
            Some(pull(remote, name, &mirror.name)?.1).filter(|done| done.changed).iter().for_each(tell);
            pulled = newest;
        }
        Ok(())
    })
}

/// Calls `round` again and again. A remote that is out of reach is reported once, and waited for.
fn repeat(remote: &Remote, mut round: impl FnMut() -> Result<()>) -> Result<()> {
    let (reporter, mut is_away) = (&*remote.engine.reporter, false);
    loop {
        let started = Instant::now();
        match round() {
            Ok(()) if std::mem::take(&mut is_away) => {
                reporter.notice(&format!("{} answers again", remote.name))
            }
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::Cancelled => return Ok(()),
            Err(error) if error.kind() != ErrorKind::Remote => return Err(error),
            Err(_) if std::mem::replace(&mut is_away, true) => {}
            Err(error) => reporter.notice(&format!("{error}; belay keeps trying")),
        }
        // Resting for as long as the round took leaves a slow host half of its time.
        let due = Instant::now() + started.elapsed().clamp(MIN_REST, 10 * MIN_REST);
        while Instant::now() < due {
            if reporter.is_cancelled() {
                return Ok(());
            }
            std::thread::sleep(POLL);
        }
    }
}
