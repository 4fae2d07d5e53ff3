//! `belay watch`: starts or stops watching a sandbox, or watches it in the foreground.
use std::time::Duration;

use belay_engine::{Checkpoint, Moment, Reporter, Result, Sandbox, Watched};
use belay_themes::Role;
use jiff::tz::TimeZone;

use super::Session;
use super::args::Watch;
use crate::view::Row;
use crate::view::changes::Tally;

const LOOK_EVERY: Duration = Duration::from_millis(250);

pub(super) fn run(session: &Session, watch: &Watch) -> Result<()> {
    let (console, sandbox) = (&session.console, session.open(&watch.sandbox.name)?);
    match (watch.detach, watch.stop) {
        (true, _) => sandbox.watch()?,
        (_, true) => sandbox.unwatch()?,
        _ => return follow(session, &sandbox),
    }
    let (info, name) = (sandbox.info()?, sandbox.name());
    info.watch_problem.iter().for_each(|problem| console.warn(problem));
    console.result(&info, || match info.watched {
        Watched::Nothing => console.say(format!("{name} is not watched")),
        _ if watch.stop => {
            console.say(format!("{name} is watched until the `belay watch` that is running ends"))
        }
        _ => {
            console.say(format!("{name} is watched: a checkpoint follows each burst of writes"));
            console.aside(format!("end that with `belay watch {name} --stop`"));
        }
    });
    Ok(())
}

/// Watches until Ctrl-C, and prints each new checkpoint. Under `--json`, prints them all at the end.
fn follow(session: &Session, sandbox: &Sandbox) -> Result<()> {
    let (console, mut watching) = (&session.console, sandbox.watch_meanwhile()?);
    console.tell(Row::of(format!("watching {} until Ctrl-C", sandbox.name()), console.palette[Role::Dim]));
    let (mut taken, mut told) = (Vec::new(), Vec::new());
    while !console.is_cancelled() && console.should_continue() != Ok(false) {
        let (news, problem) = (watching.news()?, watching.problem());
        let mut warnings: Vec<String> =
            news.iter().flat_map(|one| one.warnings.clone()).chain(problem).collect();
        warnings.dedup();
        if !news.is_empty() || !warnings.is_empty() {
            warnings
                .iter()
                .filter(|warning| !told.contains(*warning))
                .for_each(|warning| console.warn(warning));
            told = warnings;
        }
        match console.is_json() {
            true => taken.extend(news),
            false => news.iter().for_each(|checkpoint| console.line(row(session, sandbox, checkpoint))),
        }
        console.flush();
        std::thread::sleep(LOOK_EVERY);
    }
    console.result(&taken, || ());
    Ok(())
}

fn row(session: &Session, sandbox: &Sandbox, checkpoint: &Checkpoint) -> Row {
    let [from, to] = [checkpoint.parent.as_ref().unwrap_or(&checkpoint.id), &checkpoint.id]
        .map(|id| Moment::Checkpoint(id.number()));
    let changes = sandbox.diff(from, to).map(|diff| Tally::of(&diff).in_words()).unwrap_or_default();
    let time = TimeZone::system().to_datetime(checkpoint.created_at).strftime("%T  ").to_string();
    Row::of(time, session.console.palette[Role::Dim]).text(format!("{}  {changes}", checkpoint.id))
}
