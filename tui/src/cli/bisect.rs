//! `belay bisect`.

use std::ffi::OsString;
use std::time::Duration;

use belay_engine::{Check, Health, Moment, Probe, Result, Sandbox};
use belay_themes::Role;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::args::{Bisect, Checking};
use super::{Session, agent};
use crate::environment;
use crate::view::words::{actor, count, one_line};
use crate::view::{Row, preview};

impl Checking {
    pub(super) fn check(&self, sandbox: &Sandbox, argv: &[OsString]) -> Result<Check> {
        let (mut check, here) =
            (Check::new(argv), agent::workdir(sandbox, &environment::current_directory()?)?);
        check.workdir = match (here, &self.workdir) {
            (Some(here), Some(given)) => Some(here.join(given)),
            (here, given) => given.clone().or(here),
        };
        (check.time_limit, check.network) = (Duration::from_secs(self.timeout), self.network);
        Ok(check)
    }
}

pub(super) fn tell(session: &Session, probe: &Probe) {
    let (console, palette) = (&session.console, &session.console.palette);
    let result = match probe.result {
        Health::Good => Row::of("passes", palette[Role::Added]),
        Health::Bad => Row::of(format!("fails, with exit code {}", probe.exit_code), palette[Role::Removed]),
        Health::Skipped => Row::of("is skipped", palette[Role::Warning]),
    };
    console.clear_progress();
    console.tell(Row::of(format!("  {} ", probe.checkpoint), palette[Role::Dim]).then(result));
}

pub(super) fn run(session: &Session, args: &Bisect) -> Result<()> {
    let (console, palette, sandbox) =
        (&session.console, &session.console.palette, session.open(&args.sandbox.name)?);
    let good = sandbox.resolve(&args.good, &TimeZone::system())?.id.number();
    let bad = match session.moment(&sandbox, &args.bad)? {
        Moment::Checkpoint(number) => number,
        Moment::Now => sandbox.save_changes()?.id.number(),
    };
    let found = sandbox
        .bisect(good, bad, &args.checking.check(&sandbox, &args.command)?, &|probe| tell(session, probe))?;
    let (name, first_bad) = (sandbox.name(), sandbox.checkpoint_at(found.first_bad.number())?);
    console.result(&found, || {
        let checks = count(found.checks.len(), "check");
        console.line(preview::target(&first_bad, Timestamp::now(), palette).text(format!(" is the first where it fails, by {checks}")));
        for command in &found.commands {
            console.line(Row::of(format!("  {} $ ", actor(&command.actor)), palette[Role::Dim]).text(one_line(&command.line)));
        }
        if found.commands.is_empty() {
            console.say("  no recorded command led there, so an outside edit or a background process did");
        }
        if !found.skipped.is_empty() {
            console.say(format!("  it may have begun in the {} before it that were skipped", count(found.skipped.len(), "checkpoint")));
        }
        let printed = found.checks.iter().filter(|probe| probe.checkpoint == found.first_bad);
        printed.flat_map(|probe| probe.output.lines()).for_each(|line| console.aside(format!("│ {line}")));
        let (good, bad) = (found.last_good.number(), found.first_bad.number());
        console.aside(format!("`belay diff {name} {good} {bad}` shows the change, and `belay rewind {name} --to {good}` goes to before it"));
    });
    Ok(())
}
