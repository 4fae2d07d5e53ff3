//! Formats counts and lists for messages.

/// A number with its noun in the singular or plural: "1 file", "2 processes".
pub fn count<N: std::fmt::Display + PartialEq + From<u8>>(number: N, noun: &str) -> String {
    let ending = match noun {
        _ if number == N::from(1) => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{number} {noun}{ending}")
}

/// Lists the first `most` items and counts the rest: "a, b, c and 2 more".
pub fn first_few<T: std::fmt::Display>(all: impl IntoIterator<Item = T>, most: usize) -> String {
    let mut all = all.into_iter();
    let named = Vec::from_iter(all.by_ref().take(most).map(|one| one.to_string())).join(", ");
    match all.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// Up to `limit` bytes from the start of `text`, followed by an ellipsis if the text was longer.
pub fn shortened(text: &str, limit: usize) -> String {
    let end = text.floor_char_boundary(limit);
    format!("{}{}", &text[..end], if end < text.len() { "…" } else { "" })
}
