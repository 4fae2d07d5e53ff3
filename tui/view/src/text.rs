//! Makes text from a sandbox safe to show: a terminal cannot take it for commands, and its width is predictable.

use std::borrow::Cow;
use std::ops::Range;

use unicode_segmentation::UnicodeSegmentation;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

pub(super) fn is_plain(text: &str) -> bool {
    // A fold has no early exit, so the compiler can vectorise it. That matters for lines of several megabytes.
    text.bytes().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~'))
}

/// Replaces control and invisible characters with visible ones.
pub fn visible(text: &str) -> Cow<'_, str> {
    if is_plain(text) {
        text.into()
    } else {
        text.graphemes(true).map(visible_grapheme).collect::<String>().into()
    }
}

pub(super) fn visible_grapheme(grapheme: &str) -> Cow<'_, str> {
    let spell = |c: char| match c {
        '\0'..='\x1f' => char::from_u32(0x2400 + u32::from(c)).unwrap_or(c).to_string(),
        '\x7f' => "␡".to_owned(),
        _ => format!("<U+{:04X}>", u32::from(c)),
    };
    let Some(first) = grapheme.chars().next() else { return "".into() };
    if grapheme.contains(|c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}'))
        || first.width() == Some(0)
    {
        return grapheme.chars().map(spell).collect();
    }
    // Terminals disagree on the width of joined emoji and variation selectors, so show only the first character.
    let is_disputed = grapheme.chars().filter_map(UnicodeWidthChar::width).sum::<usize>() != grapheme.width()
        || grapheme.len() > 32;
    if is_disputed { grapheme[..first.len_utf8()].into() } else { grapheme.into() }
}

/// Returns the width in columns of text that has already been through [`visible`].
pub fn width(text: &str) -> usize {
    if text.is_ascii() { text.len() } else { text.graphemes(true).map(UnicodeWidthStr::width).sum() }
}

/// The text to search for. Unless it contains a capital letter, ASCII letters match in either case.
#[derive(Clone, Debug, PartialEq)]
pub struct Needle(String);

impl Needle {
    pub fn new(text: &str) -> Option<Self> {
        (!text.is_empty()).then(|| Self(text.to_owned()))
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    pub fn find(&self, haystack: &str) -> Vec<Range<usize>> {
        let has_capital = |text: &str| text.bytes().any(|byte| byte.is_ascii_uppercase());
        let haystack: Cow<str> = if has_capital(&self.0) || !has_capital(haystack) {
            haystack.into()
        } else {
            haystack.to_ascii_lowercase().into()
        };
        haystack.match_indices(&self.0).map(|(start, found)| start..start + found.len()).collect()
    }

    pub fn is_in(&self, haystack: &str) -> bool {
        !self.find(haystack).is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_a_terminal_would_obey_gets_through() {
        assert_eq!(visible("a\x1b[2J\r\n\u{9b}b\u{202e}c\x7f"), "a␛[2J␍␊<U+009B>b<U+202E>c␡");
        assert_eq!(visible("e\u{301}日本 ❤\u{fe0f} 👩\u{200d}💻"), "e\u{301}日本 ❤ 👩");
    }
}
