//! `belay explore`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use belay_base::error::{Error, Result};
use belay_base::progress::{Progress, Reporter};
use belay_base::sys::abilities::Ability;
use belay_dashboard as dashboard;
use belay_engine::lookup::sandboxes_holding;
use belay_environment as environment;
use belay_history::sandbox::Sandbox;
use belay_review::explore::{AttemptResult, Exploration, Job};
use belay_themes::Role;
use belay_view::Row;
use belay_view::words::{count, duration, verdict};

use super::Session;
use super::args::Explore;
use super::console::{Console, is_interactive};

/// Shows nothing while the dashboard has the screen.
struct BehindDashboard {
    console: Arc<Console>,
    is_covered: AtomicBool,
}

impl Reporter for BehindDashboard {
    fn notice(&self, text: &str) {
        if !self.is_covered.load(Ordering::Relaxed) {
            self.console.notice(text);
        }
    }

    /// The progress of attempts that run side by side would be noise.
    fn progress(&self, _: Progress<'_>) {}

    fn is_cancelled(&self) -> bool {
        self.console.is_cancelled()
    }
}

fn origin(session: &Session, name: &str) -> Result<Sandbox> {
    let holders = if name == "." {
        sandboxes_holding(&session.engine, &environment::current_directory()?)?
    } else {
        Vec::new()
    };
    let isolated = holders.iter().find(|own| own.capabilities().isolates_programs);
    let sandbox = session.open(isolated.map_or(name, |own| own.name.as_str()))?;
    if sandbox.capabilities().isolates_programs {
        return Ok(sandbox);
    }
    Ability::Containers.check().map_err(|error| {
        error.within("attempts need a container or a machine").with_hint("try each in a `belay fork`")
    })?;
    Err(Error::usage(format!(
        "{} is a folder, whose attempts would share this host's ports, home and processes",
        sandbox.name
    ))
    .with_hint("make a container for it with `belay sandbox create NAME --container .`, and explore in that"))
}

pub(super) fn run(session: &Session, args: &Explore) -> Result<()> {
    let (console, palette, origin) =
        (&session.console, &session.console.palette, origin(session, &args.sandbox.name)?);
    let keys = args.keys.read(session, Some(&origin), &args.command)?;
    let job = Job {
        argv: args.command.clone(),
        env: keys.env,
        profile: keys.profile,
        secrets: keys.secrets,
        real_credentials: keys.real_credentials,
        directory: environment::current_directory()?,
        time_limit: args.agent_timeout.map_or(Duration::MAX, Duration::from_secs),
        check: args.checking.check(&origin, &["sh".into(), "-c".into(), args.check.clone()])?,
    };
    let mut exploration = Exploration::prepare(&origin, &job, args.attempts.into())?;
    let shows_dashboard = is_interactive() && !console.is_json();
    let reporter =
        Arc::new(BehindDashboard { console: Arc::clone(console), is_covered: shows_dashboard.into() });
    exploration
        .attempts
        .iter_mut()
        .for_each(|(fork, _)| *fork = fork.with_reporter(Arc::<BehindDashboard>::clone(&reporter)));

    let (first, ended) = (exploration.attempts[0].0.name.clone(), std::sync::atomic::AtomicU64::new(0));
    let explored = std::thread::scope(|scope| {
        let parallel = args.parallel.unwrap_or(args.attempts).into();
        let (exploration, ended) = (&exploration, &ended);
        let attempts =
            scope.spawn(move || exploration.run(parallel, &|_| _ = ended.fetch_add(1, Ordering::Relaxed)));
        if shows_dashboard {
            let shown = session.dashboard(dashboard::Start {
                sandbox: Some(first),
                is_comparing: true,
                ..Default::default()
            });
            shown.unwrap_or_else(|error| console.warn(&error.to_string()));
            reporter.is_covered.store(false, Ordering::Relaxed);
        }
        while !attempts.is_finished() {
            console.progress(Progress {
                activity: "the attempts run",
                done: ended.load(Ordering::Relaxed),
                total: Some(args.attempts.into()),
            });
            std::thread::sleep(Duration::from_millis(20));
        }
        attempts.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;

    let row = |own: &AttemptResult| {
        let [files, took] =
            [count(own.files.len(), "file"), duration(own.duration_ms as f64)].map(Row::plain);
        [
            Row::plain(own.sandbox.as_str()),
            verdict(Some(own.passed), palette),
            files,
            took,
            Row::of(&own.remark, palette[Role::Dim]).clip(100),
        ]
    };
    console.result(&explored, || {
        console.table([""; 5], explored.attempts.iter().map(row));
        match &explored.best {
            Some(best) => console.say(format!(
                "`belay diff {best} 0 now` shows the best, and `belay apply {best}` brings it to {}",
                origin.name
            )),
            None => console.say("no attempt passed"),
        }
        console.aside("the forks stay until `belay sandbox rm NAME`");
    });
    Ok(())
}
