//! Standard output and error: results, notices, progress and questions.

use std::io;
use std::io::{BufWriter, IsTerminal, Stdout, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::progress::{Progress, Reporter};
use belay_environment as environment;
use belay_themes::{Palette, Role, Terminal, Theme};
use belay_view::Row;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use ratatui::backend::IntoCrossterm;
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::args::Consent;

/// How long work runs before a progress bar appears.
const PROGRESS_DELAY: Duration = Duration::from_millis(700);
const DEFAULT_COLUMNS: usize = 120;

pub(super) struct Console {
    json: bool,
    /// Uses the terminal's own colours, because this output appears among the shell's, unlike the dashboard.
    pub(super) palette: Palette,
    /// Standard output. After a write fails, this holds that error instead.
    output: Mutex<io::Result<BufWriter<Stdout>>>,
    progress: Mutex<Option<(Instant, Option<ProgressBar>)>>,
    shows_progress: bool,
    writes_to_terminal: bool,
    colours: [bool; 2],
    /// Set by the first signal, to cancel the work. While it is set, another signal ends the process.
    cancelled: Arc<AtomicBool>,
}

pub(super) fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

impl Console {
    pub(super) fn new(json: bool) -> Self {
        Self {
            json,
            palette: Theme::default()
                .palette(Terminal { depth: environment::colour_depth(), background: None }),
            output: Mutex::new(Ok(BufWriter::new(io::stdout()))),
            progress: Mutex::default(),
            writes_to_terminal: io::stdout().is_terminal(),
            shows_progress: io::stderr().is_terminal() && environment::terminal_type() != "dumb",
            colours: [io::stdout().is_terminal(), io::stderr().is_terminal()]
                .map(|is_terminal| is_terminal && !environment::wants_no_colour()),
            cancelled: Arc::default(),
        }
    }

    /// Makes Ctrl-C or a closed terminal stop work at the next safe point. A second signal ends belay at once.
    pub(super) fn cancel_on_signals(&self) -> Result<()> {
        for signal in [SIGINT, SIGTERM]
            .into_iter()
            .chain((!belay_base::sys::processes::ignores_signal(SIGHUP)).then_some(SIGHUP))
        {
            signal_hook::flag::register_conditional_default(signal, Arc::clone(&self.cancelled))
                .and_then(|_| signal_hook::flag::register(signal, Arc::clone(&self.cancelled)))
                .doing("handle signals")?;
        }
        Ok(())
    }

    pub(super) fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_json(&self) -> bool {
        self.json
    }

    pub(super) fn has_colour(&self) -> bool {
        self.colours[0]
    }

    pub(super) fn columns(&self) -> usize {
        let measured = io::stdout().is_terminal().then(crossterm::terminal::size).and_then(Result::ok);
        measured
            .map(|(columns, _)| columns.into())
            .filter(|&columns| columns > 0)
            .or_else(environment::columns)
            .unwrap_or(DEFAULT_COLUMNS)
    }

    /// Prints `value` under `--json`, and otherwise calls `describe`.
    pub(super) fn result(&self, value: &impl Serialize, describe: impl FnOnce()) {
        if !self.json {
            return describe();
        }
        self.with_output(|output| {
            serde_json::to_writer_pretty(&mut *output, value)
                .map_err(io::Error::from)
                .and_then(|()| writeln!(output))
        });
    }

    pub(super) fn line(&self, row: Row) {
        self.write(render(row, self.colours[0]).as_bytes());
    }

    pub(super) fn say(&self, text: impl AsRef<str>) {
        self.line(Row::plain(text));
    }

    /// Prints an indented, dimmed line under a result.
    pub(super) fn aside(&self, text: impl AsRef<str>) {
        self.line(Row::plain("  ").and(text, self.palette[Role::Dim]));
    }

    /// Prints rows in aligned columns. The header row is left out if all headers are empty.
    pub(super) fn table<const N: usize>(&self, headers: [&str; N], rows: impl IntoIterator<Item = [Row; N]>) {
        let headers = headers
            .iter()
            .any(|header| !header.is_empty())
            .then(|| headers.map(|header| Row::of(header, self.palette[Role::Dim])));
        let rows: Vec<[Row; N]> = headers.into_iter().chain(rows).collect();
        let widths: [usize; N] =
            std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
        for row in rows {
            self.line(Row::join(
                row.into_iter().zip(widths).map(|(cell, width)| cell.fit(width)),
                &Row::plain("  "),
            ));
        }
    }

    pub(super) fn write(&self, bytes: &[u8]) {
        self.with_output(|output| output.write_all(bytes));
    }

    pub(super) fn flush(&self) {
        self.with_output(Write::flush);
    }

    /// Returns whether to keep working: false once output cannot be written, and an error if the user cancelled.
    pub(super) fn should_continue(&self) -> Result<bool> {
        if self.is_cancelled() {
            Err(Error::new(ErrorKind::Cancelled, "cancelled"))
        } else {
            Ok(self.output.lock().is_ok())
        }
    }

    /// Prints a line on standard error.
    pub(super) fn tell(&self, row: Row) {
        self.to_stderr(&render(row, self.colours[1]));
    }

    pub(super) fn warn(&self, text: &str) {
        self.tell(Row::of("note: ", self.palette[Role::Warning]).text(text));
    }

    pub(super) fn fail(&self, error: &Error) {
        self.fail_with(error, serde_json::json!({}));
    }

    /// Reports an error. `value` is a JSON object with extra fields to print under `--json`.
    pub(super) fn fail_with(&self, error: &Error, mut value: serde_json::Value) {
        value["error"] =
            serde_json::json!({"kind": error.kind(), "message": error.to_string(), "hint": error.hint()});
        self.result(&value, || {
            self.tell(Row::of("error: ", self.palette[Role::Error]).text(error.to_string()));
            error
                .hint()
                .into_iter()
                .for_each(|hint| self.tell(Row::of("  hint: ", self.palette[Role::Dim]).text(hint)));
        });
    }

    /// Shows `question`, and fails unless the user agrees or passed `-y`. The answer is typed on the last row.
    pub(super) fn confirm(
        &self,
        consent: Consent,
        action: &str,
        question: impl FnOnce() -> Vec<Row>,
    ) -> Result<()> {
        let refused = |message: String| Error::new(ErrorKind::NotConfirmed, message);
        if consent.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return Err(refused(format!("there is no terminal to ask whether to {action}"))
                .with_hint("pass -y to agree"));
        }
        if self.ask(question(), false)? { Ok(()) } else { Err(refused("nothing was changed".to_owned())) }
    }

    /// Asks a yes-or-no question. An empty answer means `default`.
    pub(super) fn ask(&self, question: Vec<Row>, default: bool) -> Result<bool> {
        let text: String = question.into_iter().map(|row| render(row, self.colours[1])).collect();
        self.should_continue()?;
        self.to_stderr(&format!("{} {} ", text.trim_end(), if default { "[Y/n]" } else { "[y/N]" }));
        let mut answer = String::new();
        // Nothing needs cleaning up during a question, so set the flag that lets Ctrl-C end the process at once.
        self.cancel();
        let read = io::stdin().read_line(&mut answer);
        self.cancelled.store(false, Ordering::Relaxed);
        let is_answered = read.doing("read the answer")? > 0;
        Ok(match answer.trim().to_lowercase().as_str() {
            "" => default && is_answered,
            answer => matches!(answer, "y" | "yes"),
        })
    }

    pub(super) fn clear_progress(&self) {
        if let Some((_, Some(bar))) = self.progress.lock().take() {
            bar.finish_and_clear();
        }
    }

    /// Flushes the output, and returns any write error. A closed pipe or terminal does not count as an error.
    pub(super) fn finish(&self) -> Result<()> {
        self.flush();
        match &*self.output.lock() {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe && !self.writes_to_terminal => {
                Err(Error::new(ErrorKind::Io, format!("cannot write the output: {error}")))
            }
            _ => Ok(()),
        }
    }

    fn with_output(&self, write: impl FnOnce(&mut BufWriter<Stdout>) -> io::Result<()>) {
        self.clear_progress();
        let mut output = self.output.lock();
        if let Ok(Err(error)) = output.as_mut().map(write) {
            *output = Err(error);
        }
    }

    fn to_stderr(&self, text: &str) {
        self.flush();
        // While a machine's program uses the terminal, it is in raw mode, where `\n` does not return to column 0.
        let is_raw = crossterm::terminal::is_raw_mode_enabled().unwrap_or(false);
        // If standard error cannot be written, there is nowhere to report that.
        let _ = io::stderr().write_all(text.replace('\n', if is_raw { "\r\n" } else { "\n" }).as_bytes());
    }
}

impl Reporter for Console {
    fn notice(&self, text: &str) {
        self.warn(text);
    }

    fn progress(&self, progress: Progress<'_>) {
        let Some(mut slot) = self.progress.try_lock().filter(|_| self.shows_progress) else { return };
        let (since, bar) = slot.get_or_insert_with(|| (Instant::now(), None));
        // Work with a total of 100 or more is likely to be long, so it gets a bar at once. Other work waits.
        if since.elapsed() < PROGRESS_DELAY && bar.is_none() && progress.total.is_none_or(|total| total < 100)
        {
            return;
        }
        let bar = bar.get_or_insert_with(ProgressBar::no_length);
        if bar.message() != progress.activity {
            let template = match progress.total {
                Some(_) => "{spinner} {msg} {bar:30} {percent:>3}% {elapsed}",
                None if progress.done > 0 => "{spinner} {msg} {human_pos} {elapsed}",
                None => "{spinner} {msg} {elapsed}",
            };
            bar.set_style(
                ProgressStyle::with_template(template)
                    .expect("the templates are valid")
                    .progress_chars("━╸─"),
            );
            bar.set_message(progress.activity.to_owned());
            bar.enable_steady_tick(Duration::from_millis(100));
        }
        bar.update(|state| {
            state.set_len(progress.total.unwrap_or(0));
            state.set_pos(progress.done);
        });
    }

    fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }
}

/// Turns a row into text that ends in a newline, without trailing spaces.
fn render(row: Row, colour: bool) -> String {
    let styled = |span: &ratatui::text::Span| match span.style {
        style if style == ratatui::style::Style::new() || !colour => span.content.to_string(),
        style => style.into_crossterm().apply(&span.content).to_string(),
    };
    row.spans().iter().map(styled).collect::<String>().trim_end_matches(' ').to_owned() + "\n"
}
