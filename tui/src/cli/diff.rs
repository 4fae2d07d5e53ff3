//! `belay diff`: prints changes as a list, as statistics, as a patch or side by side.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::sync::Arc;

use belay_agents::runs::find_run;
use belay_base::error::{Error, ErrorKind, Result};
use belay_base::path::TreePath;
use belay_engine::diff_drivers::Assigned;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_themes::Role;
use belay_tree::changes::FileChange;
use belay_tree::diff::{ContentDiff, Diff, DiffOptions, PatchOptions};
use belay_tree::files::FileKind;
use belay_undo::steps::{diff_of_steps, find_step};
use belay_view::changes::Tally;
use belay_view::document::{Document, Look, Shape};
use belay_view::words::count;
use belay_view::{Row, changes, syntax};
use jiff::tz::TimeZone;
use serde_json::json;

use super::console::Console;
use super::operands::Addressed;
use super::{Session, args, browse};

const CONTEXT: usize = 3;
const MAX_BAR: usize = 30;
/// Only this many lines of a file get syntax colour, so that a huge file prints without delay.
const COLOURED_LINES: usize = 5000;

type ContentOf<'a> = &'a dyn Fn(&FileChange) -> Result<ContentDiff>;

pub(super) fn run(session: &Session, args: &args::Diff) -> Result<()> {
    let console = &*session.console;
    let (of, mut diff) = compare(session, args)?;
    let paths = of.paths(&args.paths)?;
    if !paths.is_empty() {
        diff.limit_to(&paths);
    }
    args.relative.iter().try_for_each(|directory| diff.relative_to(&of.path(directory)?))?;
    let options = DiffOptions { encoding: args.encoding, ..DiffOptions::default() };
    if console.is_json() {
        return print_json(
            session,
            &of.sandbox,
            (diff, &paths),
            (args.stat || args.side_by_side).then_some(options),
        );
    }
    // A patch must apply, so it is of the files themselves.
    let drivers = if args.patch || args.binary || args.all {
        Assigned::new()
    } else {
        session.config.drivers.assign(&mut diff, &paths)?
    };
    let content = |file: &FileChange| match drivers.get(&file.path) {
        // One file that its driver cannot read must not hide the others.
        Some(driver) => driver
            .compare(&of.sandbox, &diff, file, options)
            .or_else(|error| console.should_continue().map(|_| ContentDiff::not_compared(error.to_string()))),
        None => diff.content(file, options),
    };

    let (files, folded): (Vec<&FileChange>, Vec<_>) =
        diff.files.iter().partition(|file| args.all || !diff.is_folded(file));
    let folded = Vec::from_iter(
        changes::noise_counts(folded).iter().map(|(noise, number)| format!("{number} {noise}")),
    );
    let folded = (!folded.is_empty()).then(|| format!("folded: {}; --all shows them", folded.join(", ")));
    let left_out = diff.left_out.iter().map(|left| format!("not compared: {} ({})", left.path, left.reason));
    let notes: Vec<String> = folded.into_iter().chain(left_out).chain(changes::beyond(&diff, None)).collect();
    if args.patch || args.binary {
        notes.iter().for_each(|note| console.warn(note));
        return patch(console, &diff, files, args.binary);
    }

    let palette = &console.palette;
    console.line(
        Row::of(format!("{} → {}", diff.from, diff.to), palette[Role::Accent])
            .text(format!(": {}", Tally::of(&diff).in_words())),
    );
    let listed = |file: &FileChange| {
        let driver = drivers
            .get(&file.path)
            .map(|driver| format!("  --side-by-side shows it through the {} driver", driver.name));
        Row::plain("  ")
            .then(changes::file(file, palette))
            .and(driver.unwrap_or_default(), palette[Role::Dim])
    };
    let with_lines = Vec::from_iter(
        files.iter().copied().filter(|file| file.kind != FileKind::Dir || drivers.contains_key(&file.path)),
    );
    match args {
        args::Diff { stat: true, .. } => stat(console, &with_lines, &content)?,
        args::Diff { side_by_side: true, .. } => side_by_side(console, &files, &content)?,
        _ => files.iter().for_each(|file| console.line(listed(file))),
    }
    notes.iter().for_each(|note| console.aside(note));
    for (title, rows) in
        [("packages", changes::packages(&diff, palette)), ("processes", changes::processes(&diff, palette))]
    {
        if !rows.is_empty() {
            console.line(Row::of(title, palette[Role::Accent]));
            rows.into_iter().for_each(|row| console.line(Row::plain("  ").then(row)));
        }
    }
    Ok(())
}

/// Prints the diff, with the paths that have a driver. Given `options`, it runs those drivers and adds the changed lines.
fn print_json(
    session: &Session,
    sandbox: &Sandbox,
    (mut diff, paths): (Diff, &[TreePath]),
    options: Option<DiffOptions>,
) -> Result<()> {
    let (mut value, drivers, mut converted) =
        (json!(diff), session.config.drivers.assign(&mut diff, paths)?, Vec::new());
    for (file, driver) in diff.files.iter().filter_map(|file| Some((file, drivers.get(&file.path)?))) {
        let compared = options.map(|options| driver.compare(sandbox, &diff, file, options));
        session.console.should_continue()?;
        let error = compared.as_ref().and_then(|own| Some(own.as_ref().err()?.to_string()));
        let text = compared.and_then(|own| own.ok()?.text);
        let changed = || {
            text.iter()
                .flat_map(|text| text.rows.iter().filter(|row| row.changed).map(move |row| (text, row)))
        };
        let removed = Vec::from_iter(changed().filter_map(|(text, row)| Some(text.old.line(row.old?))));
        let added = Vec::from_iter(changed().filter_map(|(text, row)| Some(text.new.line(row.new?))));
        converted.push(json!({"path": file.path.to_string(), "driver": driver.name, "removed": text.as_ref().map(|_| removed), "added": text.as_ref().map(|_| added), "error": error}));
    }
    value["converted"] = converted.into();
    session.console.result(&value, || ());
    Ok(())
}

fn compare(session: &Session, args: &args::Diff) -> Result<(Addressed, Diff)> {
    let run = args.run.as_deref().map(|id| find_run(&session.engine, id)).transpose()?;
    let is_of_steps = run.is_some() || args.step.is_some();
    if let Some([(old, from), (new, to)]) = two_sandboxes(session, &args.operands).filter(|_| !is_of_steps) {
        let (old, new) = (session.open(old)?, session.address(new)?);
        let diff =
            old.diff_with(session.moment(&old, from)?, &new.sandbox, session.moment(&new.sandbox, to)?)?;
        return Ok((new, diff));
    }
    let (of, references) = match &run {
        Some((sandbox, _)) if args.operands.is_empty() => {
            (Addressed { sandbox: sandbox.clone(), is_named: false }, Vec::new())
        }
        _ => session
            .split(&args.operands, if is_of_steps { 0 } else { 2 })
            .map(|(of, rest)| (of, rest.rest()))?,
    };
    let sandbox = &of.sandbox;
    let diff = if is_of_steps {
        let timeline = sandbox.timeline()?;
        let steps = match (&run, args.step) {
            (Some((_, run)), _) if run.sandbox != *sandbox.name() => {
                return Err(Error::new(
                    ErrorKind::UnknownRun,
                    format!("{} is not a run of {}", run.id, sandbox.name()),
                ));
            }
            (_, Some(number)) => vec![find_step(sandbox, &timeline, number)?],
            _ => timeline
                .steps
                .iter()
                .filter(|step| step.run == run.as_ref().map(|(_, run)| run.number))
                .collect(),
        };
        diff_of_steps(sandbox, &timeline, &steps)?
    } else {
        let moment =
            |index: usize| references.get(index).map(|text| session.moment(sandbox, &text.to_string_lossy()));
        let from =
            moment(0).unwrap_or_else(|| Ok(Moment::Checkpoint(sandbox.default_target()?.id.number())))?;
        sandbox.diff(from, moment(1).unwrap_or_else(|| session.moment(sandbox, "now"))?)?
    };
    Ok((of, diff))
}

/// Reads `NAME:REF OTHER:REF` as two names, each with its REF. A name alone stands for that sandbox as it is now.
fn two_sandboxes<'a>(session: &Session, operands: &'a [OsString]) -> Option<[(&'a str, &'a str); 2]> {
    let [first, second] = operands else { return None };
    let (first, second) = (first.to_str()?, second.to_str()?);
    let side = |word: &'a str| {
        Some(word.split_once(':').unwrap_or((word, "now"))).filter(|(name, _)| session.find(name).is_ok())
    };
    // `belay diff web v2` means web's label v2, even if a sandbox has that name too.
    let is_reference =
        session.find(first).is_ok_and(|sandbox| sandbox.resolve_moment(second, &TimeZone::system()).is_ok());
    Some([side(first)?, side(second)?]).filter(|_| !is_reference)
}

fn patch(console: &Console, diff: &Diff, mut files: Vec<&FileChange>, binary: bool) -> Result<()> {
    let mut options = PatchOptions::default();
    options.binary = binary;
    // Sort by bytes as git does, so that `a.txt` comes before `a/b`.
    files.sort_by_key(|file| file.path.as_bytes());
    for file in files {
        if !console.should_continue()? {
            break;
        }
        let patch = diff.patch(file, options)?.bytes;
        if !std::io::stdout().is_terminal() {
            console.write(&patch);
            continue;
        }
        for line in String::from_utf8_lossy(&patch).lines() {
            let role = match line.bytes().next() {
                Some(b'+') => Role::Added,
                Some(b'-') => Role::Removed,
                Some(b' ') => Role::Text,
                _ => Role::Accent,
            };
            console.line(browse::terminal_line(line).on(console.palette[role]));
        }
    }
    Ok(())
}

fn stat(console: &Console, files: &[&FileChange], content_of: ContentOf) -> Result<()> {
    let palette = &console.palette;
    let mut counted = Vec::new();
    for file in files {
        console.should_continue()?;
        let content = content_of(file)?;
        let lines = content.text.as_ref().map_or([0; 2], |text| [text.added, text.removed]);
        counted.push((changes::file(file, palette), lines, remarks(&content)));
    }
    let most = counted.iter().map(|(_, [added, removed], _)| added + removed).max().unwrap_or(0).max(MAX_BAR);
    let [added, removed] = [0, 1].map(|side| counted.iter().map(|(_, lines, _)| lines[side]).sum::<usize>());
    let row = |(name, [added, removed], remarks): (Row, [usize; 2], String)| {
        let bar = |lines: usize, sign: &str, role| {
            Row::of(sign.repeat((lines * MAX_BAR).div_ceil(most)), palette[role])
        };
        let bar = bar(added, "+", Role::Added).then(bar(removed, "-", Role::Removed));
        [
            Row::plain("  ").then(name),
            changes::line_counts(added, removed, palette),
            Row::join([bar, Row::of(remarks, palette[Role::Dim])], &Row::plain(" ")),
        ]
    };
    console.table([""; 3], counted.into_iter().map(row));
    if added + removed > 0 {
        console.aside(format!("{} added, {removed} removed", count(added, "line")));
    }
    Ok(())
}

fn remarks(content: &ContentDiff) -> String {
    let details = content
        .details
        .iter()
        .filter(|detail| detail.subject != "renamed")
        .map(|detail| format!("{}: {}", detail.subject, detail.description));
    let tables = content
        .tables
        .iter()
        .map(|table| format!("{}: +{} ~{} −{} rows", table.name, table.added, table.changed, table.removed));
    let invalid = content.invalid_in.map(|encoding| format!("not {encoding}"));
    details.chain(invalid).chain(tables).collect::<Vec<_>>().join("; ")
}

fn side_by_side(console: &Console, files: &[&FileChange], content_of: ContentOf) -> Result<()> {
    let (palette, width) = (&console.palette, console.columns());
    for file in files {
        if !console.should_continue()? {
            break;
        }
        let content = Arc::new(content_of(file)?);
        let text = content.text.as_ref();
        let counts =
            text.map(|text| changes::line_counts(text.added, text.removed, palette)).unwrap_or_default();
        console.line(Row::of("─".repeat(width), palette[Role::Border]));
        console.line(changes::file(file, palette).text("  ").then(counts));
        let colour =
            |side| syntax::colour(&file.path.name().to_string(), side).take(COLOURED_LINES).collect();
        let colours = text
            .filter(|_| console.has_colour())
            .map(|text| [&text.old, &text.new].map(colour))
            .unwrap_or_default();
        let document = Document::new(
            Arc::clone(&content),
            &Shape {
                split: true,
                context: CONTEXT,
                unfolded: Default::default(),
                recode_with: "--encoding".to_owned(),
            },
            Default::default(),
            palette,
        );
        let look = Look { width, wrap: true, pan: 0, colours: &colours, needle: None, palette };
        for item in 0..document.len() {
            document
                .rows(item, 0..document.height(item, look), look)
                .into_iter()
                .for_each(|row| console.line(row));
        }
    }
    Ok(())
}
