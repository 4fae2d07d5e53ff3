//! Quoting for the commands that belay shows and runs.

use bstr::ByteSlice;

use crate::path::TreePath;

/// Quotes `word` so that a shell reads it as one word. The result has no control characters, so it is safe to print.
pub fn quote(word: &[u8]) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "_-+=./:,@%".contains(c);
    match word.to_str() {
        Ok(text) if !text.is_empty() && text.chars().all(is_plain) => text.to_owned(),
        Ok(text) if !text.chars().any(char::is_control) => {
            match text.contains('\'') && !text.contains(['"', '$', '`', '\\', '!']) {
                true => format!("\"{text}\""),
                false => format!("'{}'", text.replace('\'', r"'\''")),
            }
        }
        _ => format!("$'{}'", word.escape_ascii()),
    }
}

/// Quotes each path, and joins them with spaces. The empty path is written as `.`.
pub fn quote_all(paths: &[TreePath]) -> String {
    let word = |path: &TreePath| quote(if path.as_bytes().is_empty() { b"." } else { path.as_bytes() });
    paths.iter().map(word).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bash_reads_a_quoted_word_back() {
        for word in [
            &b"plain"[..],
            b"",
            b"a b",
            b"it's",
            b"it's $HOME",
            b"line\nbreak\x1b'",
            b"\xff*",
            "日本".as_bytes(),
        ] {
            let script = format!("printf %s {}", quote(word));
            let printed = std::process::Command::new("bash")
                .env_clear()
                .args(["--norc", "-c", &script])
                .output()
                .unwrap();
            assert_eq!(printed.stdout, word, "{script}");
        }
    }
}
