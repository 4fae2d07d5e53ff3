//! The `ls`, `cat` and `cp` commands.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, IsTerminal, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::names::{CheckpointId, SandboxName};
use belay_base::path::TreePath;
use belay_engine::file_history::{Deleted, deleted};
use belay_engine::transfer::{copy_in, copy_out};
use belay_history::view::Moment;
use belay_themes::Role;
use belay_tree::files::{FileKind, Files, Node};
use belay_view::Row;
use belay_view::words::size;
use bstr::ByteSlice;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::Session;

const MAX_JSON_BYTES: u64 = 256 << 20;
const MAX_LINE_BYTES: u64 = 1 << 20;

#[derive(Serialize)]
struct Listed {
    #[serde(flatten, serialize_with = "TreePath::as_path_field")]
    path: TreePath,
    name: String,
    #[serde(flatten)]
    node: Node,
    target: Option<String>,
    deleted: bool,
    /// For a deleted path, the newest checkpoint that contains it.
    last_in: Option<CheckpointId>,
}

pub(super) fn list(session: &Session, operands: &[OsString], at: &str, with_deleted: bool) -> Result<()> {
    let (of, mut operands) = session.split(operands, 1)?;
    let here = if of.is_named { "" } else { "." };
    let (console, path, sandbox) =
        (&session.console, of.path(operands.optional().unwrap_or(here.into()))?, of.sandbox);
    let moment = session.moment(&sandbox, at)?;
    let files = sandbox.files(moment)?;
    let describe = |files: &Files, path: TreePath, node: Node, last_in: Option<CheckpointId>| {
        let target = (node.kind == FileKind::Symlink).then(|| files.link_target(&node)).transpose()?;
        let (name, target) = (path.name().to_string(), target.map(|target| target.to_string()));
        Ok(Listed { name, path, node, target, deleted: last_in.is_some(), last_in })
    };
    let mut deleted = if with_deleted { deleted(&sandbox, &path, moment)? } else { Vec::new() };
    let present = match files.find(&path, true)? {
        Some(directory) if directory.kind == FileKind::Dir => {
            files.list(&directory)?.into_iter().map(|(name, node)| (path.join(name), node)).collect()
        }
        _ => {
            if with_deleted && deleted.is_empty() {
                deleted = belay_engine::file_history::deleted(
                    &sandbox,
                    &path.parent().unwrap_or_default(),
                    moment,
                )?;
                deleted.retain(|gone| gone.path == path);
            }
            if deleted.is_empty() { vec![(path.clone(), files.get(&path, false)?)] } else { Vec::new() }
        }
    };
    let gone = |Deleted { path, node, last_in, .. }| {
        describe(&sandbox.files(Moment::Checkpoint(last_in.number()))?, path, node, Some(last_in))
    };
    let present = present.into_iter().map(|(path, node)| describe(&files, path, node, None));
    let mut entries = present.chain(deleted.into_iter().map(gone)).collect::<Result<Vec<_>>>()?;
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    let zone = TimeZone::system();
    let row = |Listed { name, node, target, last_in, .. }: &Listed| {
        let dim = |text: String| Row::of(text, console.palette[Role::Dim]);
        if let Some(reason) = node.left_out {
            return [
                Row::new(),
                Row::new(),
                Row::new(),
                Row::plain(name).then(dim(format!("  not saved: {reason}"))),
            ];
        }
        let name = match node.kind {
            FileKind::Dir => Row::of(format!("{name}/"), console.palette[Role::Accent]),
            _ => Row::plain(name)
                .then(dim(target.as_ref().map(|target| format!(" → {target}")).unwrap_or_default())),
        };
        let size = if node.kind == FileKind::File { size(node.size) } else { String::new() };
        [
            dim(format!("{:04o}", node.mode)),
            Row::plain(format!("{size:>10}")),
            dim(zone.to_datetime(node.modified).strftime("%F %R").to_string()),
            name.and(
                last_in.as_ref().map(|id| format!("  deleted; last in {id}")).unwrap_or_default(),
                console.palette[Role::Removed],
            ),
        ]
    };
    console.result(&entries, || console.table([""; 4], entries.iter().map(row)));
    Ok(())
}

pub(super) fn cat(session: &Session, operands: &[OsString], at: &str) -> Result<()> {
    let (of, mut operands) = session.split(operands, 1)?;
    let (console, path, sandbox) = (&session.console, of.path(operands.next("PATH")?)?, of.sandbox);
    let files = sandbox.files(session.moment(&sandbox, at)?)?;
    let node = files.get(&path, true)?;
    if node.kind != FileKind::File {
        return Err(Error::new(ErrorKind::UnknownPath, format!("{path} is not a file"))
            .with_hint(format!("`belay ls {}` lists directories", sandbox.name())));
    }
    if console.is_json() {
        if node.size > MAX_JSON_BYTES {
            return Err(Error::new(ErrorKind::Usage, format!("{path} is too large for JSON"))
                .with_hint("leave out --json to stream it"));
        }
        let bytes = files.read(&node, MAX_JSON_BYTES)?;
        let mut result = serde_json::json!(Listed {
            name: path.name().to_string(),
            path,
            node,
            target: None,
            deleted: false,
            last_in: None
        });
        result["content"] = bytes.to_str().ok().into();
        if !bytes.is_utf8() {
            result["content_base64"] = BASE64_STANDARD.encode(bytes).into();
        }
        console.result(&result, || ());
        return Ok(());
    }
    let is_terminal = std::io::stdout().is_terminal();
    let (mut source, mut piece) = (BufReader::new(files.open(&node)?), Vec::new());
    while console.should_continue()? {
        piece.clear();
        let mut bounded = source.by_ref().take(MAX_LINE_BYTES);
        if if is_terminal { bounded.read_until(b'\n', &mut piece) } else { bounded.read_to_end(&mut piece) }
            .doing("read the file")?
            == 0
        {
            break;
        }
        if is_terminal {
            console.line(terminal_line(piece.to_str_lossy().trim_end_matches(['\r', '\n'])))
        } else {
            console.write(&piece)
        }
    }
    Ok(())
}

/// Prepares a line of a file for a terminal: tabs become spaces, and escape sequences are shown as text.
pub(super) fn terminal_line(line: &str) -> Row {
    Row::plain(line.replace('\t', "    "))
}

pub(super) fn copy(session: &Session, source: &OsStr, destination: &OsStr, at: Option<&str>) -> Result<()> {
    let usage = |message: &str| {
        Error::new(ErrorKind::Usage, message).with_hint("write ./a:b for a host path with a colon")
    };
    let (from, to) = match (in_sandbox(source), in_sandbox(destination)) {
        (Some((name, path)), None) => {
            let of = session.address(name)?;
            let (path, moment, sandbox) =
                (of.path(path)?, session.moment(&of.sandbox, at.unwrap_or("now"))?, of.sandbox);
            (
                format!("{}:{path}", sandbox.name()),
                copy_out(&sandbox, &path, moment, Path::new(destination))?.display().to_string(),
            )
        }
        (None, Some(_)) if at.is_some() => return Err(usage("--at is for copying out of a sandbox")),
        (None, Some((name, path))) => {
            let of = session.address(name)?;
            let (path, sandbox) = (of.path(path)?, of.sandbox);
            let copied = copy_in(&sandbox, Path::new(source), &path, destination.as_bytes().ends_with(b"/"))?;
            (source.display().to_string(), format!("{}:{copied}", sandbox.name()))
        }
        _ => return Err(usage("exactly one side must be NAME:PATH")),
    };
    let console = &session.console;
    console.result(&serde_json::json!({"from": from, "to": to}), || {
        console.say(format!("copied {from} to {to}"))
    });
    Ok(())
}

fn in_sandbox(operand: &OsStr) -> Option<(&str, &Path)> {
    let (name, path) = operand.as_bytes().split_once_str(":")?;
    let name = name.to_str().ok().filter(|name| *name == "." || name.parse::<SandboxName>().is_ok())?;
    Some((name, Path::new(OsStr::from_bytes(path))))
}
