//! Queries about the files of the diff that is in view.

use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_base::error::Result;
use belay_catalog::comments::Comment;
use belay_engine::comments::{follow, line_hashes};
use belay_engine::file_history::blame;
use belay_history::view::Moment;
use belay_tree::changes::FileChange;
use belay_tree::diff::moved::MoveFinder;
use belay_tree::diff::{ContentDiff, DiffOptions, TextDiff};
use belay_view::document::{NEW, OLD};
use belay_view::{Needle, syntax};

use crate::state::{Event, Loaded, ShownComment, Source, Wanted};

const DIFF_TIME_LIMIT: Duration = Duration::from_secs(3);
/// After this long, the rest of a file is left without syntax colour.
const COLOUR_TIME_LIMIT: Duration = Duration::from_secs(8);
const COLOUR_BATCH: usize = 300;
/// The search for moved blocks takes in no more files once it has this many lines, or has run this long.
const MOVE_LINE_LIMIT: usize = 200_000;
const MOVE_TIME_LIMIT: Duration = Duration::from_secs(5);

impl Source {
    /// Yields `all`, until the query is cancelled.
    fn each<T>(&self, all: Vec<T>) -> impl Iterator<Item = T> {
        all.into_iter().take_while(|_| !self.sandbox.engine.is_cancelled())
    }

    fn content(&self, wanted: &Wanted) -> Result<ContentDiff> {
        let file = &self.diff.files[wanted.file];
        let options = DiffOptions {
            ignore_whitespace: self.key.ignore_whitespace,
            encoding: self.key.encoding,
            time_limit: DIFF_TIME_LIMIT,
        };
        let since = |number| self.diff.of_file_since(file, &self.sandbox.files(Moment::Checkpoint(number))?);
        match (&wanted.driver, wanted.since.map(since).transpose()?.flatten()) {
            (Some(driver), _) => driver.compare(&self.sandbox, &self.diff, file, options),
            (_, Some(newer)) => newer.content(&newer.files[0], options),
            _ => self.diff.content(file, options),
        }
    }

    pub(super) fn load(&self, files: Vec<Wanted>, send: &dyn Fn(Event)) {
        for wanted in self.each(files) {
            let loaded = self.content(&wanted).map(|content| {
                let text = content.text.as_ref().filter(|_| !content.is_converted);
                let comments = text
                    .map(|text| self.comments_on(&self.diff.files[wanted.file], text))
                    .unwrap_or_default();
                Loaded { content: Arc::new(content), comments }
            });
            send(Event::Content(self.key.clone(), wanted.file, loaded));
        }
    }

    /// Places each comment on the side that has its lines. A comment whose lines have changed goes where they were,
    /// unless this diff is older than the comment.
    fn comments_on(&self, file: &FileChange, text: &TextDiff) -> Vec<ShownComment> {
        let hashes = std::cell::LazyCell::new(|| [&text.old, &text.new].map(|side| line_hashes(side.text())));
        let place = |comment: &Comment| {
            let [old, new] = hashes.each_ref().map(|hashes| follow(&comment.anchor, hashes));
            let is_older =
                self.key.diff.pair.to.checkpoint().is_some_and(|to| to < comment.anchor.checkpoint);
            let (side, (lines, is_intact)) = if old.1 && !new.1 { (OLD, old) } else { (NEW, new) };
            (is_intact || (!is_older && text.new.line_count() > 0)).then(|| ShownComment {
                number: comment.number,
                side,
                lines,
                text: comment.text.clone(),
                is_outdated: !is_intact,
                is_delivered: comment.is_delivered,
            })
        };
        self.comments
            .iter()
            .filter(|comment| [&file.path, file.source()].contains(&&comment.path))
            .filter_map(place)
            .collect()
    }

    /// Sends the files' syntax colours in batches.
    pub(super) fn colour(&self, files: Vec<(usize, Arc<ContentDiff>)>, send: &dyn Fn(Event)) {
        for (file, content) in self.each(files) {
            let Some(text) = &content.text else { continue };
            let name = if content.is_converted {
                "text.sql".to_owned()
            } else {
                self.diff.files[file].path.name().to_string()
            };
            let (mut sides, deadline) = (
                [&text.old, &text.new].map(|side| syntax::colour(&name, side)),
                Instant::now() + COLOUR_TIME_LIMIT,
            );
            let goes_on = || !self.sandbox.engine.is_cancelled() && Instant::now() < deadline;
            for first in (0..).step_by(COLOUR_BATCH) {
                let lines = sides.each_mut().map(|lines| {
                    Vec::from_iter((0..COLOUR_BATCH).map_while(|_| goes_on().then(|| lines.next())?))
                });
                let is_last = lines.iter().all(|lines| lines.len() < COLOUR_BATCH);
                send(Event::Colours { key: self.key.clone(), file, first, lines, is_last });
                if is_last {
                    break;
                }
            }
        }
    }

    pub(super) fn blame(&self, files: Vec<Wanted>, send: &dyn Fn(Event)) {
        let pair = self.key.diff.pair;
        for Wanted { file, since, .. } in self.each(files) {
            let change = &self.diff.files[file];
            let old = since.map_or((change.source(), pair.from), |number| (&change.path, number));
            // A side that has no such file, or no text in it, has no authors.
            let authors = [(old.0, Moment::Checkpoint(old.1)), (&change.path, pair.to)].map(|(path, at)| {
                blame(&self.sandbox, &self.timeline, path, at, self.key.encoding, None)
                    .ok()
                    .filter(|_| pair.against.is_none() || at == pair.to)
            });
            send(Event::Blame(self.key.clone(), file, authors));
        }
    }

    pub(super) fn find_moves(&self, files: Vec<Wanted>, send: &dyn Fn(Event)) {
        let (mut finder, deadline) = (MoveFinder::default(), Instant::now() + MOVE_TIME_LIMIT);
        for wanted in self.each(files) {
            if finder.lines() > MOVE_LINE_LIMIT || Instant::now() > deadline {
                break;
            }
            self.content(&wanted)
                .ok()
                .and_then(|content| content.text)
                .iter()
                .for_each(|text| finder.add(wanted.file, text));
        }
        send(Event::Moves(self.key.diff.clone(), finder.finish()));
    }

    /// Sends the first of `files` that has a match.
    pub(super) fn search(
        &self,
        files: Vec<Wanted>,
        (needle, backwards): (Needle, bool),
        send: &dyn Fn(Event),
    ) {
        let has_match = |wanted: &Wanted| {
            let text = self.content(wanted).ok().and_then(|content| content.text);
            text.is_some_and(|text| needle.is_in(text.new.text()) || needle.is_in(text.old.text()))
        };
        send(Event::Found {
            key: self.key.diff.clone(),
            file: self.each(files).find(has_match).map(|wanted| wanted.file),
            backwards,
        });
    }
}
