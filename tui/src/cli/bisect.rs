//! `belay bisect`.

use std::ffi::OsString;
use std::time::Duration;

use belay_agents::placement::workdir;
use belay_base::error::Result;
use belay_engine::checkpoint::save_changes;
use belay_environment as environment;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_review::test_command::{Check, Health, Probe, bisect};
use belay_themes::Role;
use belay_view::words::{actor, count, one_line};
use belay_view::{Row, preview};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::Session;
use super::args::{Bisect, Checking};

impl Checking {
    pub(super) fn check(&self, sandbox: &Sandbox, argv: &[OsString]) -> Result<Check> {
        let (mut check, here) = (Check::new(argv), workdir(sandbox, &environment::current_directory()?)?);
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
        Moment::Now => save_changes(&sandbox)?.id.number(),
    };
    let found = bisect(&sandbox, good, bad, &args.checking.check(&sandbox, &args.command)?, &|probe| {
        tell(session, probe)
    })?;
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
