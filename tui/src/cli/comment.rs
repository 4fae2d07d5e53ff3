//! `belay comment`.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use belay_base::error::{Error, Result};
use belay_engine::comments::{self, Lines, PlacedComment};
use belay_history::view::Moment;
use belay_themes::Role;
use belay_view::Row;
use bstr::ByteSlice;
use serde_json::json;

use super::Session;
use super::args::{Comment, CommentCommand};
use super::browse::terminal_line;
use super::console::Console;

pub(super) fn run(session: &Session, Comment { command, operands }: Comment) -> Result<()> {
    let console = &session.console;
    match command {
        None => add(session, &operands),
        Some(CommentCommand::Ls(named)) => comments::list(&session.open(&named.name)?).map(|all| {
            console.result(&all, || match &all[..] {
                [] => console.say("no comments; `belay comment PATH:LINE TEXT` writes one"),
                all => all.iter().for_each(|comment| print(console, comment)),
            })
        }),
        Some(CommentCommand::Rm { operands }) => {
            let (of, mut operands) = session.split(&operands, 1)?;
            let text = operands.text("ID")?;
            let id = text.parse().map_err(|_| {
                Error::usage(format!("{text:?} is not a comment's number"))
                    .with_hint("`belay comment ls` lists them")
            })?;
            comments::remove(&of.sandbox, id)?;
            console.result(&json!({"removed": id}), || console.say(format!("removed comment {id}")));
            Ok(())
        }
    }
}

fn add(session: &Session, operands: &[OsString]) -> Result<()> {
    // Without this, a text of several words that is not quoted would make the place look like a sandbox's name.
    if operands.len() > 2 && parse_place(&operands[0]).is_some() {
        return Err(Error::usage("the comment must be one argument").with_hint("put its text in quotes"));
    }
    let (of, mut operands) = session.split(operands, 2)?;
    let place = operands.next("PATH:LINE")?;
    let (path, range) = parse_place(&place).ok_or_else(|| {
        Error::usage(format!("{place:?} names no lines")).with_hint("write src/app.py:12 or src/app.py:12-14")
    })?;
    let lines =
        Lines { path: of.path(path)?, at: Moment::Now, shown: None, range, encoding: Default::default() };
    let comment = comments::add(&of.sandbox, &lines, &operands.text("TEXT")?)?;
    let (console, comment) = (&session.console, comments::place(&of.sandbox, vec![comment])?.remove(0));
    console.result(&comment, || print(console, &comment));
    Ok(())
}

/// Splits `PATH:LINE[-LINE]` into the path and the indices of the lines.
fn parse_place(text: &OsStr) -> Option<(&OsStr, Range<u32>)> {
    let (path, lines) = text.as_bytes().rsplit_once_str(":")?;
    let lines = lines.to_str().ok()?;
    let (first, last) = lines.split_once('-').unwrap_or((lines, lines));
    let (first, last): (u32, u32) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    Some((OsStr::from_bytes(path), first.checked_sub(1).filter(|&start| start < last)?..last))
}

fn print(console: &Console, comment: &PlacedComment) {
    let palette = &console.palette;
    let standing =
        if comment.delivered { "the agent has it" } else { "waits for the agent's next prompt or call" };
    let outdated = if comment.outdated { "; its code has changed since" } else { "" };
    console.line(
        Row::of(format!("{} {}", comment.id, comment.place()), palette[Role::Accent])
            .and(format!("  {standing}{outdated}"), palette[Role::Dim]),
    );
    comment
        .code
        .lines()
        .for_each(|line| console.line(terminal_line(&format!("  │ {line}")).on(palette[Role::Dim])));
    comment.text.lines().for_each(|line| console.line(terminal_line(&format!("  {line}"))));
}
