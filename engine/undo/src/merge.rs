//! Reverses a change to a text file and keeps later edits, with a three-way merge by lines.
//!
//! Lines are matched as git matches them, and edits that touch count as a conflict, as they do in `git merge-file`.

use std::ops::Range;

use belay_base::text::Text;
use belay_tree::snapshot::{Body, Entry};
use gix_imara_diff::{Algorithm, Diff, InternedInput};

/// Larger files are not merged: they are restored whole or not at all.
const MAX_BYTES: u64 = 32 << 20;

/// Whether `entry` is a file that is small enough to be merged.
pub(crate) fn is_small_file(entry: &Entry) -> bool {
    matches!(entry.body, Body::File { size: ..=MAX_BYTES, .. })
}

#[derive(Debug, PartialEq)]
pub enum Merged {
    Clean(Vec<u8>),
    /// Later edits touch the same lines. Holds the text in which the reversal overwrites those edits.
    Conflict(Vec<u8>),
    NotText,
    /// The change has no hunk at the line that was asked for.
    NoSuchHunk,
}

/// A place where a reversal and a later edit disagree.
#[derive(Clone, Debug, PartialEq)]
pub struct Clash {
    /// The number of the first line in the live file.
    pub line: usize,
    pub live: Vec<String>,
    /// The lines that the reversal would put there.
    pub reversed: Vec<String>,
}

/// Which parts of a change are reversed.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    /// The hunks at these line numbers of the live file, or all hunks if there are none.
    Hunks(&'a [u32]),
    /// All of it. The user has picked its lines one by one, so a later edit beside them is no conflict.
    PickedLines,
}

/// Lines of the base that one side has replaced.
struct Edit {
    base: Range<usize>,
    side: Range<usize>,
}

/// Reverses, in `live`, the change from `old` to `new`.
/// If `only` is not empty, reverses just the hunks at those line numbers of `live`.
pub fn reverse(texts: [&[u8]; 3], only: &[u32]) -> Merged {
    reverse_noting(texts, Scope::Hunks(only), &mut Vec::new())
}

/// Like [`reverse`], and adds each conflict to `clashes`.
pub fn reverse_noting([old, new, live]: [&[u8]; 3], scope: Scope, clashes: &mut Vec<Clash>) -> Merged {
    let (only, joins_neighbours) = match scope {
        Scope::Hunks(only) => (only, true),
        Scope::PickedLines => (&[][..], false),
    };
    let mark = byte_order_mark(live);
    let Some(newline) = newline_of(live)
        .filter(|own| [old, new].iter().all(|text| text.is_empty() || newline_of(text) == Some(own)))
    else {
        return Merged::NotText;
    };
    let [old, base, live] = [old, new, live].map(|text| lines(text, newline));
    let (mut back, mut later) =
        (edits(&base, &old).into_iter().peekable(), edits(&base, &live).into_iter().peekable());
    let (mut merged, mut has_conflict, mut has_hunk) = (Vec::<&[u8]>::new(), false, only.is_empty());
    // How many lines of the base, of `old` and of `live` have been processed.
    let (mut done, mut done_old, mut done_live) = (0, 0, 0);
    while let Some(start) =
        [back.peek(), later.peek()].into_iter().flatten().map(|edit| edit.base.start).min()
    {
        merged.extend(&base[done..start]);
        let (from_old, from_live) = (done_old + start - done, done_live + start - done);
        let (mut end, mut last_back, mut last_later) = (start, None, None);
        loop {
            let is_joined = move |edit: &Edit| {
                edit.base.start < end
                    || edit.base.start == start
                    || (joins_neighbours && edit.base.start == end)
            };
            if let Some(edit) = back.next_if(is_joined) {
                end = end.max(last_back.insert(edit).base.end);
            } else if let Some(edit) = later.next_if(is_joined) {
                end = end.max(last_later.insert(edit).base.end);
            } else {
                break;
            }
        }
        let until = |from: usize, last: &Option<Edit>| {
            last.as_ref().map_or(from + end - start, |edit| edit.side.end + end - edit.base.end)
        };
        (done, done_old, done_live) = (end, until(from_old, &last_back), until(from_live, &last_later));
        let (was, is) = (&old[from_old..done_old], &live[from_live..done_live]);
        // Deleted lines have no number in the live file, so the line on either side of the gap selects them.
        let numbers = if is.is_empty() { from_live..=from_live + 1 } else { from_live + 1..=done_live };
        let is_wanted = last_back.is_some()
            && (only.is_empty() || only.iter().any(|&line| numbers.contains(&(line as usize))));
        has_hunk |= is_wanted;
        if is_wanted && last_later.is_some() && was != is {
            let shown = |lines: &[&[u8]]| {
                let bytes = lines.concat();
                Text::of(&[mark, bytes.strip_prefix(mark).unwrap_or(&bytes)].concat())
                    .string
                    .lines()
                    .map(str::to_owned)
                    .collect()
            };
            clashes.push(Clash { line: from_live + 1, live: shown(is), reversed: shown(was) });
            has_conflict = true;
        }
        merged.extend(if is_wanted { was } else { is });
    }
    merged.extend(&base[done..]);
    match (has_hunk, has_conflict) {
        (false, _) => Merged::NoSuchHunk,
        (_, false) => Merged::Clean(merged.concat()),
        (_, true) => Merged::Conflict(merged.concat()),
    }
}

pub(crate) fn byte_order_mark(text: &[u8]) -> &'static [u8] {
    [&b"\xef\xbb\xbf"[..], b"\xff\xfe", b"\xfe\xff"]
        .into_iter()
        .find(|mark| text.starts_with(mark))
        .unwrap_or_default()
}

/// The bytes that end a line in `text`. `None` if `text` is binary.
pub(crate) fn newline_of(text: &[u8]) -> Option<&'static [u8]> {
    match text {
        [0xff, 0xfe, ..] => Some(b"\n\0"),
        [0xfe, 0xff, ..] => Some(b"\0\n"),
        _ => (!text.contains(&0)).then_some(b"\n"),
    }
}

/// Splits `text` into lines, each with its line ending.
pub(crate) fn lines<'a>(text: &'a [u8], newline: &[u8]) -> Vec<&'a [u8]> {
    let ends = text.chunks(newline.len()).enumerate().filter(|(_, unit)| *unit == newline);
    let ends = ends.map(|(index, _)| (index + 1) * newline.len()).chain([text.len()]);
    let lines = ends.scan(0, |start, end| Some(&text[std::mem::replace(start, end)..end]));
    lines.filter(|line| !line.is_empty()).collect()
}

fn edits(base: &[&[u8]], side: &[&[u8]]) -> Vec<Edit> {
    let mut input = InternedInput::default();
    input.update_before(base.iter().copied());
    input.update_after(side.iter().copied());
    let mut diff = Diff::compute(Algorithm::Myers, &input);
    diff.postprocess_no_heuristic(&input);
    let range = |lines: Range<u32>| lines.start as usize..lines.end as usize;
    diff.hunks().map(|hunk| Edit { base: range(hunk.before), side: range(hunk.after) }).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn text(words: &str) -> Vec<u8> {
        words.split_whitespace().flat_map(|word| [word.as_bytes(), b"\n"].concat()).collect()
    }

    fn reversed(old: &str, new: &str, live: &str, only: &[u32]) -> Merged {
        reverse([&text(old), &text(new), &text(live)], only)
    }

    #[test]
    fn later_edits_stay_unless_they_touch_the_change() {
        assert_eq!(reversed("a b c d", "a B c d", "0 a B c D", &[]), Merged::Clean(text("0 a b c D")));
        assert_eq!(reversed("a b c d", "a B c d", "a b c D", &[]), Merged::Clean(text("a b c D")));
        assert_eq!(reversed("a b c d e", "a B c d e", "a X c d E", &[]), Merged::Conflict(text("a b c d E")));
        assert_eq!(reverse([b"a\0", b"b\0", b"c\0"], &[]), Merged::NotText);
    }

    #[test]
    fn a_line_of_the_live_file_chooses_a_hunk() {
        let (old, new, live) = ("a b c d e f g", "a B c d f g", "0 a B c d f g");
        assert_eq!(reversed(old, new, live, &[3]), Merged::Clean(text("0 a b c d f g")));
        assert_eq!(reversed(old, new, live, &[6]), Merged::Clean(text("0 a B c d e f g")));
        assert_eq!(reversed(old, new, live, &[1]), Merged::NoSuchHunk);
    }

    #[test]
    fn line_ends_and_encodings_are_kept() {
        let crlf = |words: &str| words.replace(' ', "\r\n").into_bytes();
        let latin =
            |words: &str| words.replace(' ', "\u{e9}\n").chars().map(|c| c as u8).collect::<Vec<u8>>();
        let wide = |words: &str| {
            format!("\u{feff}{}", words.replace(' ', "\u{a0a}\n"))
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<u8>>()
        };
        for encode in [&crlf as &dyn Fn(&str) -> Vec<u8>, &latin, &wide] {
            let [old, new, live, expected] = ["a b c d", "a B c d", "a B c D", "a b c D"].map(encode);
            assert_eq!(reverse([&old, &new, &live], &[]), Merged::Clean(expected));
        }
    }

    /// The result of `git merge-file`, or `None` if git reports a conflict.
    fn merged_by_git([old, new, live]: [&[u8]; 3]) -> Option<Vec<u8>> {
        let directory = tempfile::tempdir().unwrap();
        [("old", old), ("new", new), ("live", live)]
            .iter()
            .for_each(|(name, text)| std::fs::write(directory.path().join(name), text).unwrap());
        let mut git = std::process::Command::new("git");
        git.args(["merge-file", "-p", "live", "new", "old"]).current_dir(&directory);
        let output = git.env("GIT_CONFIG_NOSYSTEM", "1").env("HOME", directory.path()).output().unwrap();
        assert!(output.status.code().is_some_and(|code| code < 128), "{output:?}");
        output.status.success().then_some(output.stdout)
    }

    /// Generates a text and two edited versions. With few distinct lines, a diff can match them up in many ways.
    fn versions() -> impl Strategy<Value = [Vec<u8>; 3]> {
        prop_oneof![Just(3_u32), Just(8), Just(1000)].prop_flat_map(|kinds| {
            let lines = move |most| prop::collection::vec(0..kinds, 0..most);
            let edits = move || {
                (
                    prop::collection::vec((any::<prop::sample::Index>(), 0..3_usize, lines(3)), 1..4),
                    prop::bool::weighted(0.05),
                )
            };
            (lines(60), edits(), edits()).prop_map(|(base, back, later)| {
                [back, (Vec::new(), false), later].map(|(edits, lacks_last_newline)| {
                    let mut lines = base.clone();
                    for (place, removed, added) in edits {
                        let start = place.index(lines.len() + 1);
                        lines.splice(start..lines.len().min(start + removed), added);
                    }
                    let mut text =
                        Vec::from_iter(lines.iter().flat_map(|line| format!("{line}\n").into_bytes()));
                    text.truncate(text.len().saturating_sub(lacks_last_newline.into()));
                    text
                })
            })
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::with_cases(std::env::var("BELAY_ROUNDS").map_or(1000, |rounds| rounds.parse().unwrap()))
        })]

        #[test]
        fn it_merges_just_what_git_merges(versions in versions()) {
            let versions = versions.each_ref().map(Vec::as_slice);
            let own = if let Merged::Clean(text) = reverse(versions, &[]) { Some(text) } else { None };
            let shown = |text: Option<Vec<u8>>| text.map(bstr::BString::from);
            prop_assert_eq!(shown(own), shown(merged_by_git(versions)), "{:?}", versions.map(bstr::BStr::new));
        }
    }
}
