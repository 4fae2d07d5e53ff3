//! Terminal escape codes in what a program printed.

use std::collections::HashMap;

use crate::masking::mask;

/// Returns `text` without its escape codes.
pub fn strip(text: &str) -> String {
    anstream::adapter::strip_str(text).to_string()
}

/// Masks the credentials in `printed` with `hide`, and keeps the escape codes of every line that holds none.
///
/// `hide` gets the text without escape codes, because a colour in the middle of a credential would disguise it.
pub fn masked(printed: &str, hide: impl FnOnce(String) -> String) -> String {
    let hidden = hide(strip(printed));
    if !printed.contains('\x1b') {
        return hidden;
    }
    // An escape code can hold a credential itself, as in the address of a link.
    let intact = mask(printed);
    let mut originals = HashMap::<String, Vec<&str>>::new();
    intact.split_inclusive('\n').rev().for_each(|line| originals.entry(strip(line)).or_default().push(line));
    let original = |line| originals.get_mut(line).and_then(Vec::pop).unwrap_or(line);
    hidden.split_inclusive('\n').map(original).collect()
}

#[test]
fn colours_stay_unless_their_line_holds_a_credential() {
    let printed = "\x1b[31mFAIL\x1b[0m\n\x1b[1mpassword\x1b[0m = \"correct-\x1b[1mhorse\"\n\x1b[32mFAIL\x1b[0m\n\
        \x1b]8;;https://user:battery-staple@example.com\x1b\\link\n";
    let kept = masked(printed, |text| mask(&text));
    assert!(
        kept.starts_with("\x1b[31mFAIL\x1b[0m\npassword = ") && kept.contains("\x1b[32mFAIL"),
        "{kept:?}"
    );
    assert!(!kept.contains("horse") && !kept.contains("staple"), "{kept:?}");
}
