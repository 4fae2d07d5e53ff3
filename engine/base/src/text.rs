//! Decodes bytes as text. The encoding is UTF-8 unless a byte order mark or the user says
//! otherwise. It is never guessed.

use std::io::Read;

use encoding_rs::DecoderResult;

use crate::error::Error;

/// A file is binary if it has a NUL within this many bytes of its start. Git has the same rule.
pub const SNIFFED: usize = 8000;

/// One of the encodings that browsers know, parsed from a label such as `latin1` or `shift_jis`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding(&'static encoding_rs::Encoding);

impl Default for Encoding {
    fn default() -> Self {
        Self(encoding_rs::UTF_8)
    }
}

impl std::str::FromStr for Encoding {
    type Err = Error;

    fn from_str(label: &str) -> Result<Self, Error> {
        encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).map(Self).ok_or_else(|| {
            Error::usage(format!("{label:?} is not the name of an encoding"))
                .with_hint("try utf-8, latin1, windows-1251, shift_jis, gbk, euc-kr or utf-16le")
        })
    }
}

impl std::fmt::Display for Encoding {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(self.0.name())
    }
}

#[derive(Debug, Default)]
pub struct Text {
    /// The decoded text, with each invalid byte written as an escape such as `\xE9`.
    pub string: String,
    /// The offset in `string` of each escape for an invalid byte.
    pub escapes: Vec<usize>,
    /// The encoding that was used to decode the text.
    pub encoding: Encoding,
    pub has_mark: bool,
}

impl Text {
    /// Decodes `bytes` as UTF-8, or as their byte order mark says. Used where the user has not chosen an encoding.
    pub fn of(bytes: &[u8]) -> Self {
        Encoding::default().decode(bytes)
    }

    /// The number of the first line that has an invalid byte and that `counts` accepts. `counts` gets the text from
    /// the start of that line on.
    pub fn invalid_line(&self, counts: impl Fn(&str) -> bool) -> Option<usize> {
        let start_of_line = |at: usize| self.string[..at].rfind(['\r', '\n']).map_or(0, |end| end + 1);
        let start =
            self.escapes.iter().map(|&at| start_of_line(at)).find(|&at| counts(&self.string[at..]))?;
        Some(1 + with_line_feeds(&self.string[..start]).matches('\n').count())
    }
}

impl Encoding {
    pub fn decode(self, bytes: &[u8]) -> Text {
        let has_mark = encoding_rs::Encoding::for_bom(bytes).is_some();
        Text { has_mark, ..decode_with(self.0.new_decoder(), bytes) }
    }

    /// Whether a file is binary, judging only by its first [`SNIFFED`] bytes.
    pub fn is_binary(self, start: &[u8]) -> bool {
        self.0.decode(&start[..start.len().min(SNIFFED)]).0.contains('\0')
    }

    /// Converts `file` to UTF-8 while reading. If the file is already UTF-8, its invalid bytes pass through unchanged.
    pub fn reader(self, file: impl Read) -> impl Read {
        encoding_rs_io::DecodeReaderBytesBuilder::new()
            .encoding(Some(self.0).filter(|&own| own != encoding_rs::UTF_8))
            .bom_override(true)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(file)
    }
}

/// Decodes part of a UTF-8 file, writing each invalid byte as an escape such as `\xE9`.
pub fn escaped(bytes: &[u8]) -> String {
    decode_with(encoding_rs::UTF_8.new_decoder_without_bom_handling(), bytes).string
}

pub fn with_line_feeds(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

fn decode_with(mut decoder: encoding_rs::Decoder, bytes: &[u8]) -> Text {
    let (mut text, mut done) = (Text::default(), 0);
    // Keep the buffer small, because on every call the decoder touches each memory page of its output buffer.
    let mut piece = String::with_capacity(4096);
    loop {
        let (result, read) = decoder.decode_to_string_without_replacement(&bytes[done..], &mut piece, true);
        text.string.push_str(&piece);
        piece.clear();
        done += read;
        match result {
            DecoderResult::InputEmpty => return Text { encoding: Encoding(decoder.encoding()), ..text },
            DecoderResult::OutputFull => {}
            DecoderResult::Malformed(length, read_beyond) => {
                let end = done - usize::from(read_beyond);
                for byte in &bytes[end - usize::from(length)..end] {
                    text.escapes.push(text.string.len());
                    text.string += &format!("\\x{byte:02X}");
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_a_mark_or_the_user_changes_the_encoding_and_an_invalid_byte_spoils_nothing_else() {
        for (label, bytes, expected) in [
            ("utf-8", &b"Gr\xc3\xb6\xc3\x9fe\ncut \xe4\xbe"[..], "Größe\ncut \\xE4\\xBE"),
            ("utf-8", b"caf\xe9 \xc3\xa9", "caf\\xE9 é"),
            ("utf-8", b"\xef\xbb\xbfa\xff", "a\\xFF"),
            ("utf-8", b"\xff\xfea\0\0\xd8b\0c", "a\\x00\\xD8b\\x63"),
            ("Latin1", b"caf\xe9 \x80", "café €"),
            ("latin1", b"\xfe\xff\0\xe9", "é"),
            ("shift_jis", b"\x89\xbf\x8a\x69", "価格"),
            ("utf-16le", b"a\0", "a"),
        ] {
            let encoding: Encoding = label.parse().unwrap();
            assert_eq!(encoding.decode(bytes).string, expected);
            assert!(!encoding.is_binary(bytes), "{expected}");
        }
        assert!(Encoding::default().is_binary(b"a\0"));
    }

    proptest! {
        #[test]
        fn any_bytes_can_be_read_in_any_encoding(
            bytes in prop::collection::vec(prop::sample::select(&b"a\n\0\x1b$B\x81\xbb\xbf\xd8\xdc\xe4\xef\xfe\xff"[..]), 0..12),
            label in prop::sample::select(&["utf-8", "utf-16be", "gb18030", "iso-2022-jp", "big5"][..]),
        ) {
            let text = label.parse::<Encoding>().unwrap().decode(&bytes);
            prop_assert!(text.escapes.iter().all(|&at| text.string[at..].starts_with("\\x")));
        }
    }
}
