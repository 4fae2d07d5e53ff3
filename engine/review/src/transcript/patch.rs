//! Parses the text of a patch into edits.

use crate::episode::{Edit, Line};

/// Parses a patch in Codex's own format, which has no line numbers.
pub(super) fn of_codex(patch: &str) -> Vec<Edit> {
    let edit = |section: &str| {
        let (heading, hunks) = section.split_once('\n').unwrap_or((section, ""));
        let (verb, path) = heading.split_once(" File: ")?;
        Some(Edit { is_deleted: verb == "Delete", ..of_hunks(path.trim(), hunks) })
    };
    patch.replace("\n*** Move to:", "\n@@").split("\n*** ").filter_map(edit).collect()
}

pub(super) fn of_hunks(path: &str, hunks: &str) -> Edit {
    let (mut edit, mut numbers) = (Edit::of(path), [None::<u32>; 2]);
    for line in hunks.lines().skip_while(|line| line.starts_with("--- ") || line.starts_with("+++ ")) {
        let mut next = |side: usize| {
            let own = numbers[side];
            numbers[side] = own.map(|number| number.saturating_add(1));
            own
        };
        match line.split_at_checked(1) {
            Some(("-", text)) => edit.removed.push(Line::new(next(0), text)),
            Some(("+", text)) => edit.added.push(Line::new(next(1), text)),
            Some(("@", ranges)) => {
                numbers =
                    [" -", " +"].map(|sign| ranges.split_once(sign)?.1.split([',', ' ']).next()?.parse().ok())
            }
            _ => _ = (next(0), next(1)),
        }
    }
    edit
}
