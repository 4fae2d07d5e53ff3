//! Counts, times and sizes in words.

use belay_backends::info::SandboxInfo;
pub use belay_base::words::{count, first_few};
use belay_catalog::retention::Retention;
use belay_catalog::steps::StepState;
use belay_themes::{Palette, Role};
use jiff::Timestamp;

use crate::Row;

/// Formats the time since `then`, such as "12s", "3m", "5h" or "2d".
pub fn age(then: Timestamp, now: Timestamp) -> String {
    match now.duration_since(then).as_secs().max(0) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m", seconds / 60),
        seconds @ ..86_400 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// Formats a duration, such as "840µs", "84ms", "1.31s" or "2m05s".
pub fn duration(milliseconds: f64) -> String {
    match milliseconds {
        ..=0.0 => "0ms".to_owned(),
        ..1.0 => format!("{:.0}µs", milliseconds * 1000.0),
        ..10.0 if milliseconds.fract() != 0.0 => format!("{milliseconds:.1}ms"),
        ..999.5 => format!("{milliseconds:.0}ms"),
        ..60_000.0 => format!("{:.2}s", milliseconds / 1000.0),
        _ => format!("{}m{:02}s", milliseconds as u64 / 60_000, milliseconds as u64 / 1000 % 60),
    }
}

/// Formats a size, such as "412 MiB".
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string().replace(".0 ", " ")
}

/// Returns an actor's name for display: "human" is shown as "you".
pub fn actor(name: &str) -> &str {
    if name == "human" { "you" } else { name }
}

/// A folder's path, or what a machine runs on.
pub fn place(info: &SandboxInfo) -> String {
    if let Some(mirror) = &info.mirror {
        return format!("pulled from {}", mirror.remote);
    }
    match info.hardware.zip(info.driver) {
        Some((hardware, driver)) => {
            let accelerator = match (driver, info.emulated) {
                ("kvm", _) => "",
                (_, Some(true)) => " emulated",
                _ => " on kvm",
            };
            format!("{driver}{accelerator} · {} cpu · {}", hardware.cpus, size(hardware.memory_bytes))
        }
        None => info.path.clone().unwrap_or_default(),
    }
}

/// Puts the first 500 words of `text` on one line, with a single space between them.
pub fn one_line(text: &str) -> String {
    text.split_whitespace().take(500).collect::<Vec<_>>().join(" ")
}

/// Describes how a command ended, or that it is still running. `None` if it succeeded and was saved.
pub fn result(command: &belay_catalog::steps::Step) -> Option<String> {
    match command.exit_code {
        _ if matches!(command.state, StepState::Running | StepState::Background | StepState::Interrupted) => {
            Some(command.state.to_string())
        }
        Some(code) if code != 0 => Some(format!("exit {code}")),
        _ if command.state == StepState::Unknown && command.saved => Some("no result".to_owned()),
        _ => command.after.is_none().then(|| "unsaved".to_owned()),
    }
}

/// Describes the retention schedule, without the separate periods for guards and runs.
pub fn retention(own: Retention) -> String {
    let [hours, hourly, daily] = [(own.all_hours, "hour"), (own.hourly_days, "day"), (own.daily_days, "day")]
        .map(|(n, unit)| count(n as usize, unit));
    format!("all for {hours}, hourly for {hourly}, daily for {daily}, and the last {}", own.last)
}

/// The result of an attempt, which has none while it runs.
pub fn verdict(passed: Option<bool>, palette: &Palette) -> Row {
    match passed {
        Some(true) => Row::of("✓ passed", palette[Role::Added]),
        Some(false) => Row::of("✗ failed", palette[Role::Error]),
        None => Row::of("… no result yet", palette[Role::Dim]),
    }
}
