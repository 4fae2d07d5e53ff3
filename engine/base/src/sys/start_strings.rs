//! Parses a process's arguments and environment as macOS gives them. This is apart from `macos` so that Linux tests it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

pub(super) struct StartStrings {
    pub arguments: Vec<OsString>,
    pub variables: Vec<OsString>,
}

impl StartStrings {
    /// `bytes` has the count of arguments, the program's path, some zeros, and then the arguments and the variables. Each
    /// string ends with a zero.
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let (count, rest) = bytes.split_first_chunk()?;
        let strings = rest.split(|byte| *byte == 0).skip(1).skip_while(|text| text.is_empty());
        let mut strings = strings.map(|text| OsString::from_vec(text.to_vec()));
        let arguments = strings.by_ref().take(u32::from_ne_bytes(*count) as usize).collect();
        Some(Self { arguments, variables: strings.take_while(|text| !text.is_empty()).collect() })
    }
}

#[test]
fn an_empty_argument_is_kept_and_padding_is_not() {
    let parsed = StartStrings::parse(
        &[&3_u32.to_ne_bytes()[..], b"/bin/sh\0\0\0sh\0\0a b\0A=1\0\0\0other=2\0"].concat(),
    )
    .unwrap();
    assert_eq!(
        (parsed.arguments, parsed.variables),
        (vec!["sh".into(), "".into(), "a b".into()], vec!["A=1".into()])
    );
    assert!(StartStrings::parse(b"ab").is_none());
}
