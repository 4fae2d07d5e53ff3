//! The dashboard.
//!
//! Each event updates the [`state`], which returns effects. [`workers`] run the effects that are [`jobs`], and send the
//! results back as events. [`draw`] only reads the state, and runs when the state has changed. The terminal pane has
//! its own connection, in [`link`].

use belay_engine::diff_drivers::Drivers;
use belay_engine::lookup::sandbox_holding;
use belay_themes::Theme;
mod draw;
mod jobs;
mod keys;
mod layout;
mod link;
mod screen;
mod state;
#[cfg(test)]
mod tests;
mod workers;

use std::io;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use belay_backends::program::Exec;
use belay_base::error::{Context, Result};
use belay_base::names::SandboxName;
use belay_environment as environment;
use belay_history::sandbox::Engine;
use jiff::Timestamp;
pub use keys::Keymap;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::{Instant, MissedTickBehavior, timeout_at};

use self::screen::Screen;
use self::state::{App, Effect, Event, Exit, Setup};
use self::workers::Workers;

/// How long drawing waits for pending results, to avoid a frame that would be replaced at once.
const GRACE: Duration = Duration::from_millis(1);
/// Like [`GRACE`], for the first frame, which would otherwise be empty.
const FIRST_GRACE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Start {
    /// The sandbox to select. By default the one that holds the current directory, or else the one saved last.
    pub sandbox: Option<SandboxName>,
    pub greeting: Option<String>,
    pub readonly: bool,
    /// Whether to start in the list of sandboxes, to go from one attempt to the next.
    pub is_comparing: bool,
    /// An agent to start in the terminal pane, unless it is already running there.
    pub agent: Option<Exec>,
}

/// The user's settings for the dashboard.
pub struct Settings {
    /// Every theme, with the one to start in first.
    pub themes: Vec<Theme>,
    pub keymap: Keymap,
    pub mouse: bool,
    pub drivers: Drivers,
}

pub fn run(engine: &Engine, settings: Settings, mut start: Start) -> Result<()> {
    // The command line's reporter would draw over the dashboard. Each job brings a reporter of its own.
    let engine = &engine.with_reporter(std::sync::Arc::new(belay_base::progress::Silent));
    let directory = environment::current_directory().ok();
    start.sandbox =
        start.sandbox.or_else(|| Some(sandbox_holding(engine, directory.as_ref()?).ok()?.name().clone()));
    let setup = Setup {
        themes: settings.themes,
        keymap: settings.keymap,
        depth: environment::colour_depth(),
        zone: jiff::tz::TimeZone::system(),
        directory,
        home: etcetera::home_dir().ok(),
    };
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().doing("start the dashboard")?;
    let exit = runtime.block_on(show(
        engine,
        App::new(setup, start, Timestamp::now()),
        settings.mouse,
        settings.drivers,
    ));
    // There is no need to wait for jobs: queries only read, and no operation is left at this point.
    runtime.shutdown_background();
    match exit.doing("draw the dashboard")? {
        Exit::Quit => Ok(()),
        // Replace this process, so that none of the dashboard's threads keeps reading the keyboard.
        Exit::Demo => {
            Err(std::process::Command::new(belay_base::sys::processes::own_program()).arg("demo").exec())
                .doing("start the demo")
        }
    }
}

async fn show(engine: &Engine, mut app: App, mouse: bool, drivers: Drivers) -> io::Result<Exit> {
    let (sender, mut events) = unbounded_channel();
    forward_signals_and_time(&sender)?;
    let mut screen = Screen::enter(mouse)?;
    screen::listen(&sender);
    let mut workers = Workers::start(engine, drivers, &sender);
    let size = screen.terminal.size()?;
    let mut next = Some(Event::Resize(size.width, size.height));
    loop {
        let started = Instant::now();
        while let Some(event) = next {
            for effect in app.update(event) {
                match effect {
                    Effect::Query(query) => workers.query(query),
                    Effect::Operate(operation) => workers.operate(*operation),
                    Effect::Cancel => workers.cancel_operation(),
                    Effect::Terminal(order) => workers.order(order),
                    Effect::Copy(text) => Screen::copy(&text)?,
                    Effect::Suspend => screen.suspend()?,
                    Effect::Errand(sandbox, errand) => workers.queue(sandbox, errand),
                    Effect::Outing(sandbox, outing) => {
                        _ = sender.send(Event::Returned(screen.lend(move || outing.run(&sandbox)).await?))
                    }
                    Effect::Exit(exit) => {
                        workers.finish();
                        return Ok(exit);
                    }
                }
            }
            let deadline = started + if app.is_starting() { FIRST_GRACE } else { GRACE };
            next = match events.try_recv() {
                Err(_) if app.is_waiting() => timeout_at(deadline, events.recv()).await.ok().flatten(),
                received => received.ok(),
            };
        }
        // If the terminal has closed, quit through an event, because an operation may have to finish first.
        if app.take_dirty() && screen.terminal.draw(|frame| draw::draw(frame, &app)).is_err() {
            let _ = sender.send(Event::Terminate);
        }
        next = events.recv().await;
    }
}

fn forward_signals_and_time(events: &UnboundedSender<Event>) -> io::Result<()> {
    let (mut terminate, mut hang_up, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?, signal(SignalKind::interrupt())?);
    let mut stop = signal(SignalKind::from_raw(signal_hook::consts::SIGTSTP))?;
    let mut clock = tokio::time::interval(Duration::from_millis(250));
    clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let events = events.clone();
    tokio::spawn(async move {
        loop {
            let event = tokio::select! {
                _ = terminate.recv() => Event::Terminate,
                _ = hang_up.recv() => Event::Terminate,
                // While another program has the terminal, Ctrl-C is meant for that program, and Ctrl-Z stops both.
                _ = interrupt.recv() => if screen::is_entered() { Event::Terminate } else { continue },
                _ = stop.recv() => if screen::is_entered() { Event::Suspend } else { _ = screen::stop_process(); continue },
                _ = clock.tick() => Event::Tick(Timestamp::now()),
            };
            if events.send(event).is_err() {
                return;
            }
        }
    });
    Ok(())
}
