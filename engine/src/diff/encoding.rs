//! Tells text from binary, and decodes it.

/// Where a zero byte makes a file binary, as for git.
pub(super) const SNIFFED: usize = 8000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    Utf8,
    Utf8WithMark,
    Utf16Little,
    Utf16Big,
    Latin1,
}

impl Encoding {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Utf8 => "UTF-8",
            Self::Utf8WithMark => "UTF-8 with a BOM",
            Self::Utf16Little => "UTF-16LE",
            Self::Utf16Big => "UTF-16BE",
            Self::Latin1 => "Latin-1",
        }
    }
}

/// Judges by a file's start alone.
pub(crate) fn is_binary(start: &[u8]) -> bool {
    let start = &start[..start.len().min(SNIFFED)];
    match start {
        [0xff, 0xfe, rest @ ..] | [0xfe, 0xff, rest @ ..] => rest.as_chunks().0.contains(&[0, 0]),
        _ => start.contains(&0),
    }
}

/// `None` for binary data.
pub(crate) fn decode_text(bytes: &[u8]) -> Option<(String, Encoding)> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, []) = rest.as_chunks() else { return None };
        char::decode_utf16(units.iter().copied().map(unit)).collect::<Result<String, _>>().ok()
    };
    match bytes {
        _ if is_binary(bytes) => None,
        [0xff, 0xfe, rest @ ..] => Some((utf16(rest, u16::from_le_bytes)?, Encoding::Utf16Little)),
        [0xfe, 0xff, rest @ ..] => Some((utf16(rest, u16::from_be_bytes)?, Encoding::Utf16Big)),
        _ => match str::from_utf8(bytes) {
            Ok(text) => Some(match text.strip_prefix('\u{feff}') {
                Some(text) => (text.to_owned(), Encoding::Utf8WithMark),
                None => (text.to_owned(), Encoding::Utf8),
            }),
            Err(_) => {
                // Any bytes are Latin-1, but compressed ones are one tenth control characters.
                let controls = bytes
                    .iter()
                    .filter(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace())
                    .count();
                (controls * 30 < bytes.len())
                    .then(|| (bytes.iter().map(|&byte| char::from(byte)).collect(), Encoding::Latin1))
            }
        },
    }
}
