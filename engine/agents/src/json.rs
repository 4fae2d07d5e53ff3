//! Reads JSON as agents write it.

use std::borrow::Cow;

use serde_json::Value;

/// Returns the first of the named fields that holds a non-empty string.
pub fn text<'a>(object: &'a Value, names: &[&str]) -> Option<&'a str> {
    names.iter().find_map(|name| object[name].as_str().filter(|text| !text.is_empty()))
}

/// Replaces each lone UTF-16 surrogate with U+FFFD. JavaScript writes them where it cuts a string, and serde refuses
/// them.
pub fn without_lone_surrogates(json: &str) -> Cow<'_, str> {
    let unit = |at: usize| u16::from_str_radix(json.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let (mut mended, mut from) = (Cow::Borrowed(json), 0);
    while let Some(at) =
        json.as_bytes().get(from..).and_then(|rest| memchr::memchr(b'\\', rest)).map(|at| from + at)
    {
        from = match (unit(at), unit(at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at + 12,
            (Some(0xd800..0xe000), _) => {
                mended.to_mut().replace_range(at..at + 6, "\\ufffd");
                at + 6
            }
            _ => at + 2,
        };
    }
    mended
}
