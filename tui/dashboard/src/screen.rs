//! The user's terminal: sets its modes, reads its input, and notices when it closes.

use std::io;
use std::io::{BufWriter, Stdout, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use base64::Engine;
use belay_environment as environment;
use belay_themes::Rgb;
use crossterm::event::{
    DisableBracketedPaste, DisableMouseCapture, EnableBracketedPaste, KeyCode, KeyEvent, KeyModifiers,
};
use crossterm::terminal::{EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{cursor, event, execute, terminal};
use parking_lot::FairMutex;
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use rustix::event::{PollFd, PollFlags, poll};
use tokio::sync::mpsc::UnboundedSender;

use super::state::Event;

/// Enables reports of clicks and the wheel, in the SGR format, which has no limit on coordinates. Mouse motion stays
/// off, because it would wake the dashboard for nothing.
const ENABLE_CLICKS: &str = "\x1b[?1000h\x1b[?1006h";
const ASK_BACKGROUND: &str = "\x1b]11;?\x1b\\";

/// Whether the dashboard's terminal modes are set. This is a static because the panic hook must see it.
static IS_ENTERED: AtomicBool = AtomicBool::new(false);

/// Held by whoever reads the keyboard: the dashboard's own thread, or a program that the terminal is lent to.
static KEYBOARD: FairMutex<()> = FairMutex::new(());
/// How long the dashboard's thread holds [`KEYBOARD`] while it waits for a key.
const TURN: Duration = Duration::from_millis(100);

pub(super) fn is_entered() -> bool {
    IS_ENTERED.load(Ordering::Relaxed)
}

pub(super) fn stop_process() -> io::Result<()> {
    signal_hook::low_level::raise(signal_hook::consts::SIGSTOP)
}

pub(super) struct Screen {
    /// Never dropped: ratatui's drop panics if the terminal has closed, and [`leave`] does the same cleanup.
    pub(super) terminal: std::mem::ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>,
    mouse: bool,
}

impl Screen {
    pub(super) fn enter(mouse: bool) -> io::Result<Self> {
        // Under NO_COLOR crossterm writes resets that also clear bold and reverse. The theme handles NO_COLOR instead.
        crossterm::style::force_color_output(true);
        let (report, main) = (std::panic::take_hook(), std::thread::current().id());
        // Leave the terminal alone when a job's thread panics: that panic is caught and shown in the dashboard.
        std::panic::set_hook(Box::new(move |panic| {
            if std::thread::current().id() == main || !IS_ENTERED.load(Ordering::Relaxed) {
                leave();
                report(panic);
            }
        }));
        let terminal =
            Terminal::new(CrosstermBackend::new(BufWriter::with_capacity(64 << 10, io::stdout())))?;
        let mut screen = Self { terminal: std::mem::ManuallyDrop::new(terminal), mouse };
        screen.set_modes()?;
        Ok(screen)
    }

    fn set_modes(&mut self) -> io::Result<()> {
        IS_ENTERED.store(true, Ordering::Relaxed);
        terminal::enable_raw_mode()?;
        let mut output = io::stdout();
        output.write_all(if self.mouse { ENABLE_CLICKS.as_bytes() } else { b"" })?;
        // Ask for the background colour. The reply arrives among the keys, so the first frame does not wait for it. The
        // Linux console does not reply.
        output.write_all(if environment::terminal_type() == "linux" {
            b""
        } else {
            ASK_BACKGROUND.as_bytes()
        })?;
        execute!(output, EnterAlternateScreen, EnableBracketedPaste)?;
        // `resize` clears the screen without asking for the cursor's position, and forces a full redraw.
        let size = self.terminal.size()?;
        self.terminal.resize(size.into())
    }

    /// Suspends the process, and returns when the shell resumes it.
    pub(super) fn suspend(&mut self) -> io::Result<()> {
        leave();
        stop_process()?;
        self.set_modes()
    }

    /// Gives the terminal to the program that `work` runs, and takes it back afterwards.
    pub(super) async fn lend<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        let lent = move || {
            let _keyboard = KEYBOARD.lock();
            leave();
            work()
        };
        let outcome = tokio::task::spawn_blocking(lent).await?;
        self.set_modes().map(|()| outcome)
    }

    /// Copies `text` to the clipboard through the terminal (OSC 52), so that it works over SSH too.
    pub(super) fn copy(text: &str) -> io::Result<()> {
        write!(io::stdout(), "\x1b]52;c;{}\x07", base64::prelude::BASE64_STANDARD.encode(text))?;
        io::stdout().flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        leave();
    }
}

fn leave() {
    if IS_ENTERED.swap(false, Ordering::Relaxed) {
        // These calls fail only if the terminal has closed.
        let _ = execute!(
            io::stdout(),
            DisableBracketedPaste,
            DisableMouseCapture,
            LeaveAlternateScreen,
            cursor::Show
        );
        let _ = terminal::disable_raw_mode();
    }
}

/// Starts threads that send the terminal's input as events, until the terminal closes.
pub(super) fn listen(events: &UnboundedSender<Event>) {
    let (input, hang_up) = (events.clone(), events.clone());
    std::thread::spawn(move || {
        let mut answer = BackgroundAnswer::default();
        let take_turn = || {
            let _keyboard = KEYBOARD.lock();
            event::poll(TURN)?.then(event::read).transpose()
        };
        while let Ok(read) = take_turn() {
            let Some(read) = read else { continue };
            let event = match read {
                event::Event::Key(key) => answer.filter(key),
                event::Event::Mouse(mouse) => Some(Event::Mouse(mouse)),
                event::Event::Paste(text) => Some(Event::Paste(text)),
                event::Event::Resize(columns, rows) => Some(Event::Resize(columns, rows)),
                event::Event::FocusGained | event::Event::FocusLost => None,
            };
            event.and_then(|event| input.send(event).ok());
        }
        input.send(Event::Terminate).ok()
    });
    // Watch for a hang-up separately: crossterm's read never returns from a closed terminal, and SIGHUP may not come.
    std::thread::spawn(move || {
        let stdin = io::stdin();
        // On macOS a hang-up must be asked for, and any key uses the question up. So ask again every second.
        let ask = || {
            poll(
                &mut [PollFd::new(&stdin, PollFlags::HUP)],
                Some(&rustix::event::Timespec { tv_sec: 1, tv_nsec: 0 }),
            )
        };
        while rustix::io::retry_on_intr(ask).ok()? == 0 {}
        hang_up.send(Event::Terminate).ok()
    });
}

/// Picks the terminal's background colour reply out of the input, however late it comes. crossterm reads that reply,
/// `ESC ] 11;rgb:RRRR/GGGG/BBBB ESC \`, as key presses.
#[derive(Default)]
struct BackgroundAnswer(Option<String>);

impl BackgroundAnswer {
    fn filter(&mut self, key: KeyEvent) -> Option<Event> {
        match (self.0.take(), key.code, key.modifiers - KeyModifiers::SHIFT) {
            (_, KeyCode::Char(']'), KeyModifiers::ALT) => self.0 = Some(String::new()),
            (Some(text), KeyCode::Char('\\'), KeyModifiers::ALT)
            | (Some(text), KeyCode::Char('g'), KeyModifiers::CONTROL) => {
                return parse_background(&text).map(Event::Background);
            }
            (Some(text), KeyCode::Char(c), KeyModifiers::NONE)
                if text.len() < 40 && (text.len() >= 3 || "11;".starts_with(&format!("{text}{c}"))) =>
            {
                self.0 = Some(format!("{text}{c}"));
            }
            _ => return Some(Event::Key(key)),
        }
        None
    }
}

fn parse_background(answer: &str) -> Option<Rgb> {
    let channel = |digits: &str| {
        Some((u32::from_str_radix(digits, 16).ok()? * 255 / ((1 << (4 * digits.len())) - 1)) as u8)
    };
    let mut channels =
        answer.split_once(':')?.1.split('/').filter(|digits| (1..=4).contains(&digits.len())).map(channel);
    Some([channels.next()??, channels.next()??, channels.next()??])
}
