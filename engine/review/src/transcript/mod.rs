//! Reads agents' transcripts, which have one JSON object per line. The formats change often, so unknown records are
//! ignored.

use belay_base::ids::StepNumber;
use belay_base::words::shortened;
mod claude;
mod codex;
mod patch;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use belay_agents::json::without_lone_surrogates;
use belay_backends::output::Excerpt;
use belay_base::error::{Context, Error, Result};
use belay_base::progress::Reporter;
use serde_json::Value;

use super::episode::{Act, Episode, Evidence};

/// The longest line that is parsed. Longer lines hold images.
const MAX_LINE: u64 = 16 << 20;
const MAX_TEXT: usize = 16 << 10;
/// How many of the latest episodes are held back until the file ends. A later record may show that the user went back
/// to an earlier point in the conversation.
const HELD_BACK: usize = 100;
const MAX_ACTS: usize = 10_000;

type Visit<'a> = dyn FnMut(Episode) -> Result<()> + 'a;

/// Reads all the transcripts in `paths`. A file that is named directly must be a transcript. In a directory, other
/// files are skipped with a notice.
pub(crate) fn read_all(paths: &[PathBuf], reporter: &dyn Reporter, visit: &mut Visit) -> Result<()> {
    let (mut seen, mut files) = (std::collections::HashSet::new(), 0);
    for top in paths {
        let action = format!("read {}", top.display());
        let is_directory = top.metadata().doing(&action)?.is_dir();
        for entry in ignore::WalkBuilder::new(top).standard_filters(false).sort_by_file_name(Ord::cmp).build()
        {
            let path = entry.map_err(std::io::Error::other).doing(&action)?.into_path();
            let is_named_so =
                [".jsonl", ".jsonl.zst"].iter().any(|ending| path.to_string_lossy().ends_with(ending));
            if (is_directory && !(is_named_so && path.is_file()))
                || !seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone()))
            {
                continue;
            }
            files += 1;
            reporter.step("reading transcripts", files, None)?;
            let problem = format!("{} is no transcript of Claude Code or Codex", path.display());
            match read_stream(&path, visit)? {
                true => {}
                false if is_directory => reporter.notice(&problem),
                false => {
                    return Err(Error::usage(problem)
                        .with_hint("they are in ~/.claude/projects and ~/.codex/sessions"));
                }
            }
        }
    }
    Ok(())
}

/// Reads a transcript whose path came from an agent. It must be a regular file, since a pipe might never end.
pub fn read(path: &Path, visit: &mut Visit) -> Result<bool> {
    if path.is_file() { read_stream(path, visit) } else { Ok(false) }
}

/// Reads one file. Returns false if the file has lines, but no transcript record.
fn read_stream(path: &Path, visit: &mut Visit) -> Result<bool> {
    let action = format!("read {}", path.display());
    let file = File::open(path).doing(&action)?;
    let is_packed = path.extension().is_some_and(|ending| ending == "zst");
    let mut source = BufReader::new(if is_packed {
        Box::new(zstd::Decoder::new(file).doing(&action)?)
    } else {
        Box::new(file) as Box<dyn Read>
    });
    let mut draft = Draft { path: path.display().to_string(), ..Draft::default() };
    let (mut claude, mut codex, mut bytes) =
        (claude::Reader::default(), codex::Reader::default(), Vec::new());
    let mut is_known = false;
    while source.by_ref().take(MAX_LINE).read_until(b'\n', &mut bytes).doing(&action)? > 0 {
        draft.line += 1;
        if !bytes.ends_with(b"\n") {
            source.skip_until(b'\n').doing(&action)?;
        }
        let text = String::from_utf8_lossy(&bytes);
        let record: Value =
            serde_json::from_str(&without_lone_surrogates(text.trim_start_matches('\u{feff}')))
                .unwrap_or_default();
        draft.time = record["timestamp"].as_str().and_then(|time| time.parse().ok()).or(draft.time);
        is_known |= claude.take(&record, &mut draft) || codex.take(&record, &mut draft);
        draft.done.drain(..draft.done.len().saturating_sub(HELD_BACK)).try_for_each(&mut *visit)?;
        bytes.clear();
    }
    draft.finish();
    draft.done.drain(..).try_for_each(visit).map(|()| is_known || draft.line == 0)
}

/// The episodes that have been read from a file so far.
#[derive(Default)]
struct Draft {
    path: String,
    line: u64,
    time: Option<jiff::Timestamp>,
    directory: String,
    count: usize,
    current: Option<Episode>,
    done: Vec<Episode>,
}

impl Draft {
    fn place(&self) -> Evidence {
        Evidence { transcript: Some(self.path.clone()), line: Some(self.line), ..Evidence::default() }
    }

    /// Starts an episode. An episode that is still empty is reused, since a prompt may be recorded twice.
    fn begin(&mut self, prompt: &str) {
        let prompt = shortened(prompt.trim(), MAX_TEXT);
        if self.current.as_ref().is_none_or(|own| !own.acts.is_empty() || !own.last_message.is_empty()) {
            self.finish();
        }
        self.episode().prompt = prompt;
    }

    /// Drops the last `count` episodes, because the conversation has gone back to before them.
    fn abandon(&mut self, count: usize) {
        self.finish();
        let count = count.min(self.done.len());
        self.done.truncate(self.done.len() - count);
        self.count -= count;
    }

    /// The current episode, which is created if needed, since a file may begin in the middle of an episode.
    fn episode(&mut self) -> &mut Episode {
        self.current.get_or_insert_with(|| {
            self.count += 1;
            Episode {
                id: format!("{}:{}", self.path, self.line),
                started: self.time,
                is_first: self.count == 1,
                ..Episode::default()
            }
        })
    }

    fn finish(&mut self) {
        let project = if self.directory.is_empty() { &self.path } else { &self.directory };
        let Some(mut episode) = self.current.take() else { return };
        episode.project.clone_from(project);
        episode.acts.iter_mut().zip(1..).for_each(|(act, step)| act.place.step = Some(StepNumber(step)));
        let inside = format!("{project}/");
        for edit in episode.acts.iter_mut().flat_map(|act| act.edits.iter_mut().flatten()) {
            edit.path = edit.path.strip_prefix(&inside).unwrap_or(&edit.path).to_owned();
        }
        self.done.push(episode);
    }

    /// Adds a tool call, and clears the last message: what the agent said before a call is not its final message.
    fn act(&mut self, act: Act) {
        let place = self.place();
        let episode = self.episode();
        episode.last_message.clear();
        if episode.acts.len() < MAX_ACTS {
            episode.acts.push(Act { place, line: shortened(&act.line, MAX_TEXT), ..act });
        }
    }

    fn called(&mut self, call: &Value) -> Option<&mut Act> {
        self.current.as_mut()?.acts.iter_mut().rfind(|act| *call == *act.call)
    }

    fn say(&mut self, message: &str) {
        let (place, message) = (self.place(), shortened(message.trim(), MAX_TEXT));
        if !message.is_empty() && self.episode().last_message != message {
            (self.episode().last_message, self.episode().ending) = (message, place);
        }
    }
}

/// The text of `content`, which is a string or a list of blocks.
fn text_of(content: &Value) -> String {
    match content {
        Value::Array(blocks) => {
            blocks.iter().filter_map(|block| block["text"].as_str()).collect::<Vec<_>>().join("\n")
        }
        other => string(other).to_owned(),
    }
}

fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Shortens and masks output in the same way as for a recorded step.
fn kept(output: &str) -> String {
    belay_base::escapes::strip(&Excerpt::of(output).into_text(|text| text))
}

/// The text that the user wrote, without the blocks that an editor puts before it. `None` if the agent's program wrote
/// the whole message.
fn prompt_of(content: &Value) -> Option<String> {
    let whole = text_of(content);
    let mut text = whole.trim_start();
    while let Some((tag, rest)) = text.strip_prefix('<').and_then(|rest| rest.split_once('>'))
        && is_injected(text)
        && let Some((_, after)) = rest.split_once(&format!("</{tag}>"))
        && (tag.starts_with("ide_") || tag == "system-reminder")
    {
        text = after.trim_start();
    }
    (!is_injected(text) && (!text.is_empty() || whole.is_empty())).then(|| text.to_owned())
}

/// Whether `text` is a message that the agent's program wrote in the user's role.
fn is_injected(text: &str) -> bool {
    let tag = text.trim_start().strip_prefix('<').and_then(|rest| rest.split_once('>')).map(|(tag, _)| tag);
    tag.is_some_and(|tag| tag.contains(['_', '-']) && !tag.contains(' ') && !tag.starts_with("command-"))
        || text.starts_with("[Request interrupted")
        || text.starts_with("# AGENTS.md instructions")
}
