//! The `history`, `blame` and `search` commands.

use std::ffi::OsString;
use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Result};
use belay_engine::file_history::{Author, Hit, Query, Scope, Version};
use belay_themes::Role;
use belay_view::words::count;
use belay_view::{Row, versions};
use jiff::tz::TimeZone;
use serde_json::json;

use super::Session;
use super::args::{Blame, Search};
use super::browse::terminal_line;

pub(super) fn history(session: &Session, operands: &[OsString]) -> Result<()> {
    let (of, mut operands) = session.split(operands, 1)?;
    let (console, path, zone) = (&session.console, of.path(operands.next("PATH")?)?, TimeZone::system());
    let all = belay_engine::file_history::versions(&of.sandbox, &path)?;
    let row = |version: &Version| {
        let [time, change, size, maker] = versions::cells(version, &path, &zone, &console.palette);
        [Row::plain(version.checkpoint.to_string()), time, change, size, maker.clip(200)]
    };
    console.result(&all, || {
        console.table(["CHECKPOINT", "SAVED", "CHANGE", "     SIZE", "BY"], all.iter().map(row))
    });
    Ok(())
}

pub(super) fn search(session: &Session, search: &Search) -> Result<()> {
    let (of, mut operands) = session.split(&search.operands, usize::MAX)?;
    let (console, palette, sandbox) = (&session.console, &session.console.palette, of.sandbox.clone());
    let mut query = Query::default();
    (query.pattern, query.ignore_case) = (operands.text("PATTERN")?, search.ignore_case);
    (query.paths, query.encoding) = (of.paths(&operands.rest())?, search.encoding);
    let scope = if search.all { Scope::All } else { Scope::At(session.moment(&sandbox, &search.at)?) };
    let row = |hit: &Hit| {
        let when = hit.checkpoint.as_ref().map_or_else(|| "now".to_owned(), ToString::to_string);
        let place = Row::of(if search.all { format!("{when}:") } else { String::new() }, palette[Role::Dim])
            .and(hit.path.to_string(), palette[Role::Accent]);
        let Some(line) = hit.line else { return place.and(": binary, and matches", palette[Role::Dim]) };
        place
            .and(format!(":{line}:"), palette[Role::Dim])
            .then(terminal_line(&hit.text[..hit.matched.start]))
            .and(hit.text[hit.matched.clone()].replace('\t', "    "), palette[Role::Changed])
            .then(terminal_line(&hit.text[hit.matched.end..]))
    };
    let (mut hits, mut has_any) = (Vec::new(), false);
    let searched = belay_engine::file_history::search(&sandbox, &query, scope, |hit| {
        has_any = true;
        if console.is_json() {
            hits.push(hit)
        } else {
            console.line(row(&hit))
        }
        if console.should_continue()? {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Cancelled, "nobody reads"))
        }
    });
    match searched {
        Err(_) if console.should_continue() == Ok(false) => {}
        Ok(contents) if !has_any => {
            console.warn(&format!("no match in {}", count(contents, "distinct file")))
        }
        searched => drop(searched?),
    }
    console.result(&hits, || ());
    Ok(())
}

pub(super) fn blame(session: &Session, args: &Blame) -> Result<()> {
    let (of, mut operands) = session.split(&args.operands, 1)?;
    let (console, path, at) =
        (&session.console, of.path(operands.next("PATH")?)?, session.moment(&of.sandbox, &args.at)?);
    let found = belay_engine::file_history::blame(
        &of.sandbox,
        &of.sandbox.timeline()?,
        &path,
        at,
        args.encoding,
        None,
    )?;
    let lines = || (1..).zip(found.text.lines().zip(found.authors.iter().flatten()));
    if console.is_json() {
        let entry = |(line, (text, author)): (u32, (&str, &Arc<Author>))| {
            let (run, prompt) = author.run.as_ref().map(|run| (&run.id, &run.prompt)).unzip();
            json!({"line": line, "text": text, "step": author.step, "run": run, "actor": author.actor, "prompt": prompt})
        };
        console.result(&Vec::from_iter(lines().map(entry)), || ());
        return Ok(());
    }
    let (palette, digits) = (&console.palette, found.authors.len().to_string().len());
    let label = |author: &Author| versions::author(author, palette).clip((console.columns() / 3).max(24));
    let width = lines().map(|(_, (_, author))| label(author).width()).max().unwrap_or(0);
    for (line, (text, author)) in lines() {
        console.line(
            label(author)
                .fit(width)
                .and(format!(" {line:>digits$} │ "), palette[Role::Dim])
                .then(terminal_line(text)),
        );
    }
    Ok(())
}
