//! Formats each entry of the log as one row.

use belay_catalog::log::{LogEntry, LogKind, Verdict};
use belay_themes::{Palette, Role};
use jiff::tz::TimeZone;

use super::Row;
use super::words::{actor, one_line};

pub fn row(entry: &LogEntry, zone: &TimeZone, palette: &Palette) -> Row {
    let text = |name| entry.detail(name).unwrap_or_default();
    let is = |name: &str| entry.details.get(name).is_some_and(|value| value == true);
    let (checkpoint, line) =
        (entry.checkpoint.as_deref().unwrap_or_default(), entry.command.as_deref().unwrap_or_default());
    let remark = |when: bool, text: &str, role: Role| Row::of(if when { text } else { "" }, palette[role]);
    let parts = match entry.kind {
        LogKind::Checkpoint | LogKind::Label => {
            vec![
                Row::plain(checkpoint),
                Row::of(text("label"), palette[Role::Accent]),
                Row::of(text("cause"), palette[Role::Dim]),
            ]
        }
        LogKind::Start => vec![
            Row::plain(format!("$ {line}")),
            remark(is("destructive"), "destructive", Role::Error),
            remark(is("irreversible"), "cannot be undone", Role::Warning),
            remark(!is("saved"), "unsaved", Role::Warning),
        ],
        LogKind::Command => {
            let status = entry.exit_code.map(|code| {
                remark(true, &format!("exit {code}"), if code == 0 { Role::Dim } else { Role::Error })
            });
            vec![Row::plain(format!("$ {line}")), status.unwrap_or_default()]
        }
        LogKind::Prompt | LogKind::Message => {
            vec![Row::of(text("run"), palette[Role::Accent]), Row::plain(one_line(text("text")))]
        }
        LogKind::Decision => vec![
            Row::of(text("run"), palette[Role::Accent]),
            Row::plain(entry.detail("decision").unwrap_or("undecided again")),
            Row::of(text("note"), palette[Role::Changed]),
        ],
        LogKind::Denied => vec![
            Row::of(format!("$ {line}"), palette[Role::Warning]),
            Row::of(text("reason"), palette[Role::Dim]),
        ],
        LogKind::Network if is("allowed") => vec![Row::plain(format!("reached {}", text("host")))],
        LogKind::Network => {
            vec![
                Row::of(format!("refused {}", text("host")), palette[Role::Warning]),
                Row::of(text("reason"), palette[Role::Dim]),
            ]
        }
        LogKind::Secret => vec![
            Row::plain(format!("{} to {}", text("variable"), text("host"))),
            Row::of(text("request"), palette[Role::Dim]),
        ],
        LogKind::Rule => {
            vec![Row::plain(format!("{} {}", if is("allowed") { "allow" } else { "deny" }, text("host")))]
        }
        LogKind::Restore => vec![Row::plain(format!("{} from {}", text("paths"), text("from")))],
        LogKind::Prune => vec![Row::plain(format!("removed {}", text("removed")))],
        LogKind::Forget => vec![Row::of(format!("erased {}", text("paths")), palette[Role::Warning])],
        LogKind::Repair => {
            let count = entry.details.get("count").map(ToString::to_string).unwrap_or_default();
            vec![Row::of(
                format!("gave up what was lost from {count} of its checkpoints"),
                palette[Role::Warning],
            )]
        }
        LogKind::Import => {
            vec![Row::plain(format!("of {}", text("from"))), Row::of(text("checksum"), palette[Role::Dim])]
        }
        LogKind::Retention => {
            entry.details.iter().map(|(name, value)| Row::plain(format!("{name} {value}"))).collect()
        }
        _ => vec![
            Row::plain(format!("to {checkpoint}")),
            remark(!line.is_empty(), &format!("$ {line}"), Role::Dim),
            Row::of(text("note"), palette[Role::Changed]),
        ],
    };
    let time = entry.time.to_zoned_datetime(zone.clone()).strftime("%m-%d %H:%M:%S").to_string();
    Row::of(format!("{:>4} {time} ", entry.seq), palette[Role::Dim])
        .then(Row::plain(actor(&entry.actor)).fit(7))
        .and(format!("{:11}", entry.kind), palette[Role::Dim])
        .then(Row::join(parts, &Row::plain("  ")))
}

pub fn verdict(verdict: &Verdict, palette: &Palette) -> Row {
    match (&verdict.problem, verdict.entries) {
        (Some(problem), _) => Row::of(format!("✗ the log is not whole: {problem}"), palette[Role::Error]),
        (None, 1) => Row::of("✓ ", palette[Role::Added]).text("the log is intact, with 1 entry"),
        (None, entries) => {
            Row::of("✓ ", palette[Role::Added]).text(format!("the log is intact, with {entries} entries"))
        }
    }
}
