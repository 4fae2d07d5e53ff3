//! `belay watch`: starts or stops watching a sandbox, or watches it in the foreground.

use std::time::Duration;

use belay_backends::info::info;
use belay_base::error::Result;
use belay_base::progress::Reporter;
use belay_catalog::checkpoints::Checkpoint;
use belay_engine::watching::{unwatch, watch_meanwhile};
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_history::watch_link::Watched;
use belay_themes::Role;
use belay_view::Row;
use belay_view::changes::Tally;
use jiff::tz::TimeZone;

use super::Session;
use super::args::Watch;

const LOOK_EVERY: Duration = Duration::from_millis(250);

pub(super) fn run(session: &Session, watch: &Watch) -> Result<()> {
    let (console, sandbox) = (&session.console, session.open(&watch.sandbox.name)?);
    match (watch.detach, watch.stop) {
        (true, _) => belay_engine::watching::watch(&sandbox)?,
        (_, true) => unwatch(&sandbox)?,
        _ => return follow(session, &sandbox),
    }
    let (info, name) = (info(&sandbox)?, sandbox.name());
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
    let (console, mut watching) = (&session.console, watch_meanwhile(sandbox)?);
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
